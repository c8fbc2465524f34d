"""Frequency caps on surfaces and nominators."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from feedloom import ConfigError, Engine, Item
from feedloom.filtering import serving_log
from feedloom.operations import export, restore
from tests.helpers import NOW

IDS = [f"p{index}" for index in range(4)]
CAP = {"count": 2, "window": "1d"}
SURFACE = {"exposure": "off", "nominators": {"fresh": {"limit": 1}}, "ranker": {"kind": "newest"}}
CONFIG = {
    "surfaces": {
        "banner": SURFACE | {"frequency_cap": CAP},
        "sidebar": SURFACE | {"frequency_cap": CAP},
        "weekly": SURFACE | {"frequency_cap": {"count": 3, "window": "7d"}},
        "promoted": SURFACE | {"nominators": {"fresh": {"limit": 1, "frequency_cap": CAP}}},
        "mixed": SURFACE | {"nominators": {"ads": {"kind": "fresh", "limit": 1, "frequency_cap": CAP}, "fresh": {}}},
        "uncapped": SURFACE,
    }
}


@pytest.fixture
def engine(make_engine):
    engine = make_engine(CONFIG)
    engine.add_items(Item(item_id, created=NOW - 1 - index) for index, item_id in enumerate(IDS))
    return engine


def serve_first_items(engine, *surfaces, **options):
    return [engine.feed("ann", surface, limit=1, **options).ids[0] for surface in surfaces]


def test_cap_holds_across_surfaces_until_its_window_ends(engine, clock):
    assert serve_first_items(engine, "banner", "banner", "banner", peek=True) == ["p0"] * 3
    assert serve_first_items(engine, "banner", "sidebar", "promoted", "banner") == ["p0", "p0", "p1", "p1"]
    assert serve_first_items(engine, "uncapped") == engine.feed("bob", "banner").ids == ["p0"]
    for surface, stage in [("banner", "exposure"), ("promoted", "nomination")]:
        explanation = engine.why("ann", "p0", surface)
        assert (explanation.stage, explanation.rule) == (stage, "frequency_cap")
    clock.now += 86400
    assert serve_first_items(engine, "banner", "weekly") == ["p0", "p1"]


def test_nominator_cap_leaves_other_nominators_unrestricted(engine):
    serve_first_items(engine, "mixed", "mixed")
    first, second, *_ = engine.feed("ann", "mixed").entries
    assert (first.id, set(first.sources)) == ("p0", {"fresh"})
    assert (second.id, set(second.sources)) == ("p1", {"ads", "fresh"})


def test_reposts_share_a_count_and_retries_add_none(engine):
    assert serve_first_items(engine, "banner", "banner", "banner", request_id="same") == ["p0"] * 3
    engine.add_items([Item("repost", original="p0", created=NOW)])
    assert serve_first_items(engine, "banner", "banner") == ["repost", "p1"]


def test_concurrent_requests_do_not_exceed_the_cap(engine):
    with ThreadPoolExecutor(6) as pool:
        pages = pool.map(lambda surface: engine.feed("ann", surface).ids, ["banner", "sidebar", "promoted"] * 4)
        assert sorted(item_id for page in pages for item_id in page) == sorted(IDS * 2)


def test_counts_are_restored_once_and_erased(engine, make_engine, tmp_path):
    serve_first_items(engine, "banner", "banner", "banner")
    export(engine, tmp_path / "backup")
    target = make_engine(CONFIG, namespace="target")
    for _ in range(2):
        restore(target, tmp_path / "backup")
    assert serve_first_items(target, "banner", "banner") == ["p1", "p2"]
    target.forget_user("ann")
    assert serve_first_items(target, "banner") == ["p0"]


def test_full_log_drops_its_oldest_servings(engine, monkeypatch):
    monkeypatch.setattr(serving_log, "MAX_LOG_LENGTH", 3)
    assert serve_first_items(engine, *["banner"] * 5) == ["p0", "p0", "p1", "p1", "p0"]


@pytest.mark.parametrize("cap", [{"count": 0, "window": "1d"}, {"count": 1}, {"count": 1, "window": "soon"}, 3])
def test_invalid_cap_is_rejected(cap):
    with pytest.raises(ConfigError, match=r"surfaces\.home\.frequency_cap"):
        Engine("memory://", config={"surfaces": {"home": {"frequency_cap": cap}}})
