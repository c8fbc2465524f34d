"""The `history` nominator."""

import pytest

from feedloom import ConfigError, Engine, Event, Item
from tests.helpers import NOW

DAY = 86400


def create_shop(make_engine, **surface):
    engine = make_engine({"surfaces": {"again": {"exposure": "off", **surface}}})
    engine.add_items(Item(name, created=NOW - 999 * DAY) for name in ["milk", "tea", "sofa", "hat", "mug", "new"])
    purchases = [("milk", 10), ("milk", 20), ("tea", 1), ("sofa", 180), ("sofa", 270), ("mug", 2), ("hat", -5)]
    engine.record([Event("ann", item, "purchase", NOW - days * DAY) for item, days in purchases])
    engine.record([Event("ann", "hat", "view", NOW - DAY)])
    engine.undo([Event("ann", "mug", "purchase")])
    return engine


@pytest.mark.parametrize("repeats", [False, True])
def test_purchases_rank_by_frequency_and_recency(make_engine, repeats):
    engine = create_shop(make_engine, nominators={"history": {}}, repeats=repeats)
    scores = {entry.id: entry.sources["history"] for entry in engine.feed("ann", "again").entries}
    expected = {"milk": 2 ** (-10 / 90) + 2 ** (-20 / 90), "tea": 2 ** (-1 / 90), "sofa": 0.375}
    assert scores == pytest.approx(expected)
    assert engine.why("ann", "milk", "again").stage == "served"
    assert engine.feed("ann", "again", exclude=["milk", "sofa"]).ids == ["tea"]
    assert engine.feed("bob", "again").ids == engine.feed(None, "again").ids == []


@pytest.mark.parametrize("surface", [{"nominators": {"fresh": {}}}, {"nominators": {}, "fallback": ["fresh"]}])
def test_other_nominators_do_not_repeat_items(make_engine, surface):
    nominators = surface["nominators"] | {"history": {"limit": 1}}
    engine = create_shop(make_engine, **surface | {"nominators": nominators})
    sources = {entry.id: list(entry.sources) for entry in engine.feed("ann", "again").entries}
    assert sources == {"milk": ["history"], "mug": ["fresh"], "new": ["fresh"]}


def test_unknown_type_is_rejected():
    with pytest.raises(ConfigError, match=r"history\.types.*'purchse' is not in \[events\].*purchase"):
        Engine("memory://", config={"surfaces": {"again": {"nominators": {"history": {"types": ["purchse"]}}}}})
