import pytest

from feedloom import ConfigError
from feedloom.engine.compiled_config import compile_config


def test_every_error_is_listed_with_its_path_and_the_nearest_name(tmp_path):
    (path := tmp_path / "feed.toml").write_text("""
        [exposure]
        window = "30 days"
        [surfaces.home]
        exposure = "serve"
        candidats = 10
        fallback = ["trendng"]
        nominators = { frsh = {}, trending = { wieght = 1, limit = 0 } }
        [surfaces.other]
        extends = "hme"
    """)
    with pytest.raises(ConfigError) as error_info:
        compile_config(path)
    heading, *lines = str(error_info.value).splitlines()
    errors = dict(line.strip().split(": ", 1) for line in lines)
    hints = {
        "exposure.window": '"6h"',
        "surfaces.home.exposure": "served",
        "surfaces.home.candidats": "candidates",
        "surfaces.home.fallback": "trending",
        "surfaces.home.nominators.frsh": "fresh",
        "surfaces.home.nominators.trending.wieght": "weight",
        "surfaces.home.nominators.trending.limit": "greater than or equal to 1",
        "surfaces.other.extends": "home",
    }
    assert heading == f"{path} has 8 errors:"
    assert all(hint in errors[field_path] for field_path, hint in hints.items())


def test_a_surface_runs_only_what_it_lists_unless_it_extends_another():
    overrides = {"nominators": {"trending": {"half_life": "90m"}}}
    surfaces = compile_config({"surfaces": {"alone": overrides, "more": {"extends": "home", **overrides}}}).surfaces
    assert (surfaces["alone"].names, surfaces["alone"].fallbacks) == (["trending"], [])
    assert surfaces["more"].names == surfaces["home"].names
    assert surfaces["more"].nominators[surfaces["more"].names.index("trending")].half_life == 5400


def test_surfaces_that_extend_each_other_are_refused():
    with pytest.raises(ConfigError, match="a → b → a"):
        compile_config({"surfaces": {"a": {"extends": "b"}, "b": {"extends": "a"}}})


def test_dumped_config_round_trips():
    effective = compile_config({"events": {"boo": -1}}).dump_config()
    assert {"boo", "like"} <= set(effective["events"])
    assert compile_config(effective).dump_config() == effective


@pytest.mark.parametrize(
    ("content", "message"), [(None, "cannot read"), (b"[a", "not valid TOML"), ("[a]".encode("utf-16"), "not UTF-8")]
)
def test_unreadable_file_reports_the_cause(tmp_path, content, message):
    if content:
        (tmp_path / "feed.toml").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        compile_config(tmp_path / "feed.toml")


@pytest.mark.parametrize("option", ["weight", "shrink", "min_common"])
def test_similarity_matrix_options_are_bounded(option):
    with pytest.raises(ConfigError, match=rf"similarity\.items\.users\.{option}: should be less"):
        compile_config({"similarity": {"items": {"users": {option: 10**7}}}})
