"""Reloading the configuration of a running engine."""

import pytest

from feedloom import ConfigError, Event
from tests.helpers import get_source_scores, make_items, make_like_events

CONFIG_TOML = "[surfaces.home]\nnominators = { fresh = { limit = 2 } }\n"


def test_reload_keeps_the_previous_config_if_the_file_is_invalid(make_engine, tmp_path):
    (path := tmp_path / "feed.toml").write_text(CONFIG_TOML)
    engine = make_engine(path)
    engine.add_items(make_items(6))
    assert engine.feed("bob").ids == ["p0", "p1"]
    path.write_text(CONFIG_TOML.replace("2", "3"))
    engine.reload()
    assert engine.feed("bob", peek=True).ids == ["p2", "p3", "p4"]
    for text, message in [
        (CONFIG_TOML.replace("limit", "limti"), "did you mean 'limit'"),
        ("[surfaces", "not valid TOML"),
    ]:
        path.write_text(text)
        with pytest.raises(ConfigError, match=message):
            engine.reload()
    path.unlink()
    with pytest.raises(ConfigError, match="cannot read"):
        engine.reload()
    assert engine.feed("bob", peek=True).ids == ["p2", "p3", "p4"]


def test_reload_resolves_a_relative_path_after_chdir(make_engine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "feed.toml").write_text(CONFIG_TOML)
    engine = make_engine("feed.toml")
    monkeypatch.chdir(tmp_path.parent)  # as a daemon does
    (tmp_path / "feed.toml").write_text(CONFIG_TOML.replace("home", "added"))
    engine.reload()
    assert "added" in engine.config.surfaces


def test_reloaded_event_weights_and_geohash_precisions_apply_to_stored_data(make_engine):
    engine = make_engine(nominators={"trending": {"half_life": "1d"}})
    engine.add_items(make_items(2, lat=48.0, lon=11.0))
    engine.record(make_like_events("cy", "p1"))
    before = get_source_scores(engine.feed(None), "trending")["p1"]
    nominators = {"trending": {"half_life": "1d"}, "geohash": {"precision": 9, "widest": 9}}
    config = {"events": {"like": 6, "clap": 1}, "surfaces": {"home": {"nominators": nominators}}}
    engine.reload(config)
    engine.record([Event("cy", "p0", "clap")])
    page = engine.feed(None, location=(48.0, 11.0))
    assert get_source_scores(page, "trending")["p1"] == pytest.approx(2 * before)
    assert page == make_engine(config).feed(None, location=(48.0, 11.0))
    assert len(get_source_scores(page, "geohash")) == 2
