import pytest

from feedloom.engine import compile_config
from feedloom.replay import fit
from feedloom.replay.fitter import _get_optional_nominators
from tests.replay.logs import make_home_config


def test_learned_blend_is_kept_and_gains_only_useful_nominators(log, server):
    given = {"trending": {"half_life": "180d", "limit": 10}}
    config = make_home_config(nominators=given, ranker={"kind": "blend", "learn": True})
    result = fit(log, config, requests=150, redis=server.url)
    assert result.choice == "tuned"
    surface = result.config["surfaces"]["home"]
    assert surface["ranker"] == {"kind": "blend", "learn": True}
    added = surface["nominators"].copy()
    assert added.pop("trending") == given["trending"]
    assert {table["weight"] for table in added.values()} == {1}
    assert "friends" not in added


@pytest.mark.parametrize(
    ("options", "expected_count"), [({}, 3), ({"types": ["like"]}, 0), ({"min_users": 9}, 0), ({"weight": 0}, 0)]
)
def test_no_session_knn_is_added_to_a_restricted_one(options, expected_count):
    nominators = {"trending": {}, "similar": {"kind": "session_knn", **options}}
    tables = _get_optional_nominators(compile_config(make_home_config(nominators=nominators)).surfaces["home"])
    kinds = [table.get("kind", name) for name, table in tables.items()]
    assert "ease" in kinds
    assert kinds.count("session_knn") == expected_count
