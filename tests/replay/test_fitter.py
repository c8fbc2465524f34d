import tomllib
from dataclasses import replace

import pytest

from feedloom import ConfigError, Engine, InputError, Item, ingest
from feedloom.engine import compile_config
from feedloom.plugins import Feature, register
from feedloom.replay import fit, replay
from feedloom.replay.fitter import _get_optional_nominators
from tests.helpers import MINUTE, NOW
from tests.replay.logs import make_basket_records, make_home_config, make_social_records

FAST_OPTIONS = {"trials": 10, "requests": 450}
GIVEN = {
    "events": {"odd type": 2},
    "exposure": {"window": "7d"},
    "surfaces": {
        "home": {
            "exposure": "impressed",
            "rerank": {"max_per_author": 3, "boosts": [{"tag": 'a "b"\n', "factor": 2.0}]},
            "nominators": {"fresh": {"reason": "Just in"}, "interests": {"weight": 2.0}},
        },
        "digest": {"extends": "home", "candidates": 50},
    },
}


@register("own_tag")
class PreferredTagFeature(Feature):
    """Whether the item has the tag that the user prefers in the synthetic log."""

    def values(self, context, candidates):
        items = context.catalogue.items[candidates.rows]
        tag = f"t{int(context.user[1:]) % 4}"
        return context.catalogue.memberships[items["membership_offset"]] == context.catalogue.tags([tag])[0]


@register("broken_feature")
class FailingFeature(Feature):
    def values(self, context, candidates):
        return 1 / 0


@pytest.fixture(scope="module")
def fitted(log, shared_server):
    return fit(log, GIVEN, features=["own_tag"], new_nominators=False, redis=shared_server.url, **FAST_OPTIONS)


@pytest.fixture
def path(fitted, tmp_path):
    return fitted.save(tmp_path / "fitted")


def test_ranker_with_custom_feature_beats_the_given_surface_on_held_out_data(fitted, path, log, server):
    assert fitted.choice == "learned"
    model = fitted.models["home.ranker.json"]
    assert model.features.index("own_tag") in {feature for tree in model.trees for _, feature, _ in tree.splits}
    report = replay(log, [path, GIVEN], requests=120, builds=1, baselines=False, redis=server.url)
    assert report.comparisons[0].real and report.comparisons[0].difference > 0
    names = (path, "configuration 2")
    note = "the log has no interests, so these nominators could not be evaluated: interests."
    assert report.notes == [f"{name}: {note}" for name in names]
    assert fitted.report.end < fitted.until <= report.start


def test_untuned_settings_are_preserved(fitted, path):
    assert tomllib.loads(path.read_text(encoding="utf-8")) == fitted.config
    before, after = (compile_config(source).dump_config() for source in (GIVEN, path))
    old, new = (table["surfaces"].pop("home") for table in (before, after))
    assert after == before
    assert (new["exposure"], new["rerank"]) == (old["exposure"], old["rerank"])
    assert new["nominators"]["interests"] == old["nominators"]["interests"]
    assert new["nominators"].keys() == old["nominators"].keys()
    assert new["nominators"]["fresh"]["reason"] == "Just in"


def test_output_directory_is_relocatable(path):
    moved = path.parent.rename(path.parent.with_name("elsewhere")) / "feed.toml"
    with Engine("memory://", config=moved) as engine:
        engine.add_items([Item("a", tags=["t0"]), Item("b", tags=["t1"])])
        pages = [engine.feed(user) for user in ("u0", "u1")]
    assert [(page.ids, page.degraded) for page in pages] == [(["a", "b"], []), (["b", "a"], [])]


def test_test_window_starts_after_the_training_cutoff(fitted, path, log):
    report = replay(log, [None, path], start=NOW, requests=3, builds=1, baselines=False)
    assert report.start >= fitted.until
    assert "was fitted to the log up to" in report.notes[0]
    only_model = make_home_config(ranker={"kind": "learned", "model": str(path.with_name("home.ranker.json"))})
    for config in (path, only_model):
        with pytest.raises(InputError, match="nothing later is left to test it on"):
            replay(log, config, until=fitted.until)


def test_fit_is_deterministic_and_ignores_records_after_the_cutoff(fitted, records, server):
    past = {
        kind: [row for row in rows if row.get("time", row.get("created")) < fitted.until]
        for kind, rows in records.items()
    }
    with ingest.read(**past) as log:
        options = {"features": ["own_tag"], "new_nominators": False, "until": fitted.until}
        again = fit(log, GIVEN, redis=server.url, **options, **FAST_OPTIONS)
    assert again.models["home.ranker.json"].trees == fitted.models["home.ranker.json"].trees
    assert again.config["surfaces"]["home"]["nominators"] == fitted.config["surfaces"]["home"]["nominators"]
    assert server.client.dbsize() == 0


def test_tuning_improves_poor_weights_and_adds_only_useful_nominators(log, server):
    config = make_home_config(nominators={"trending": {"half_life": "180d", "limit": 10}})
    result = fit(log, config, trials=40, requests=150, redis=server.url)
    given, tuned = result.report.results
    assert (result.choice, result.models) == ("tuned", {})
    assert "No ranker was trained" in result.report.notes[-1]
    assert tuned.ndcg > 1.5 * given.ndcg
    nominators = result.config["surfaces"]["home"]["nominators"]
    assert len(nominators) > 1 and "friends" not in nominators


def test_unbeaten_surface_is_kept_and_existing_models_are_copied(path, server, tmp_path):
    with ingest.read(**make_basket_records(900)) as log:
        result = fit(log, path, surface="cart", redis=server.url, trials=4, requests=100)
    again = result.save(tmp_path / "again")
    before, after = (compile_config(source) for source in (path, again))
    assert result.choice == "given"
    assert after.surfaces["cart"].dump_config() == before.surfaces["cart"].dump_config() | {
        "fitted_until": result.until
    }
    assert after.surfaces["home"].ranker.trained_model == before.surfaces["home"].ranker.trained_model


def test_user_written_config_is_not_overwritten(fitted, path):
    assert replace(fitted, models={}).save(path.parent) == path
    path.write_text("# mine\n")
    with pytest.raises(InputError, match="was not written by `fit`"):
        fitted.save(path.parent)
    assert path.read_text() == "# mine\n"


def test_edited_config_is_backed_up(fitted, tmp_path):
    path = fitted.save(tmp_path)
    written = path.read_text()
    fitted.save(tmp_path)
    assert list(tmp_path.glob("*.toml")) == [path]
    edits = {f"{written}# {note}\n" for note in ("one", "two")}
    for edit in edits:
        path.write_text(edit)
        assert fitted.save(tmp_path).read_text() == written
    assert {copy.read_text() for copy in tmp_path.glob("feed.edited-*.toml")} == edits


def test_small_log_is_rejected_with_request_counts():
    with (
        ingest.read(**make_social_records(200)) as log,
        pytest.raises(InputError, match=r"too small to learn from: it gives \d+ req"),
    ):
        fit(log)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"features": ["own_tags"]}, InputError, "no feature 'own_tags' is registered"),
        ({"features": ["broken_feature"]}, ConfigError, "'broken_feature' failed: ZeroDivisionError"),
        ({"trials": 0}, InputError, "trials: should be greater"),
        ({"until": NOW + MINUTE}, InputError, "too small"),
        ({"config": make_home_config(extends="home", variants={"a": {}})}, InputError, "has variants"),
        ({"config": make_home_config(nominators={"interests": {}})}, InputError, "nothing to learn from"),
    ],
)
def test_invalid_options_are_rejected(log, options, error, message):
    with pytest.raises(error, match=message):
        fit(log, **{"trials": 1, "requests": 10} | options)


def test_surface_with_only_shares_gets_no_new_nominators(log, server):
    config = make_home_config(nominators={"item_similarity": {"share": 3}, "geohash": {"order": "popular", "share": 1}})
    result = fit(log, config, trials=10, requests=60, redis=server.url)
    assert result.config["surfaces"]["home"]["nominators"].keys() == {"item_similarity", "geohash"}


def test_disabled_friends_nominator_with_another_name_is_not_added():
    surface = compile_config(
        make_home_config(nominators={"fresh": {}, "pals": {"kind": "friends", "weight": 0}})
    ).surfaces["home"]
    assert "trending" in _get_optional_nominators(surface) and "friends" not in _get_optional_nominators(surface)


def test_cutoff_of_undated_baskets_is_not_printed_as_a_date(server, tmp_path):
    with ingest.read(**make_basket_records(900, dated=False)) as log:
        path = fit(log, surface="cart", redis=server.url, trials=4, requests=100).save(tmp_path)
        report = replay(log, path, surface="cart", redis=server.url, start=0, requests=3, baselines=False)
    assert "cart has seen the log before a random split of its baskets." in path.read_text()
    assert any("up to a random split of its baskets" in note for note in report.notes)
