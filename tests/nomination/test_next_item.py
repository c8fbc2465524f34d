import pytest

from feedloom import Event
from tests.helpers import NOW, get_source_scores, make_items


def test_next_item_has_full_weight_and_previous_item_half(make_engine):
    engine = make_engine(nominators={"next_item": {}})
    engine.add_items(make_items(4, created=NOW - 100))
    engine.record(Event("ann", f"p{n}", "view", NOW - 50 + n) for n in range(4))
    engine.build()
    engine.record([Event("bob", "p1")])
    expected = pytest.approx({"p2": 1 / 6, "p3": 0.5 / 6, "p0": 0.5 / 6})
    assert get_source_scores(engine.feed("bob"), "next_item") == expected
    assert get_source_scores(engine.feed(None, items=["p1"]), "next_item") == expected
