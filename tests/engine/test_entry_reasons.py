import pytest

from tests.helpers import make_ids, make_items, make_like_events


def read_reasons(make_engine, sponsored, **request):
    sponsored = {"kind": "fresh", "weight": 0.001, "reason": "Sponsored"} | sponsored
    nominators = {"trending": {"weight": 10}, "second": {"kind": "trending", "reason": "Other"}, "ads": sponsored}
    engine = make_engine(nominators=nominators)
    engine.add_items(make_items(8))
    engine.record(make_like_events("cy", *make_ids(range(8))))
    return [entry.reason for entry in engine.feed("bob", limit=4, **request).entries]


@pytest.mark.parametrize("slots", [[1], [2, 4]])
def test_reserved_slot_shows_its_nominators_reason(make_engine, slots):
    expected = ["Sponsored" if position in slots else "Trending" for position in range(1, 5)]
    assert read_reasons(make_engine, {"slots": slots}) == expected


def test_unfilled_slot_shows_the_reason_of_the_item_that_takes_it(make_engine):
    assert read_reasons(make_engine, {"slots": [1], "max_age": "1s"}) == ["Trending"] * 4


def test_share_shows_its_nominators_reason(make_engine):
    assert sorted(read_reasons(make_engine, {"share": 0.5})) == ["Sponsored", "Sponsored", "Trending", "Trending"]


def test_pin_shows_pinned_although_a_nominator_scores_the_item_higher(make_engine):
    assert read_reasons(make_engine, {}, pins={"p3": 2}) == ["Trending", "Pinned", "Trending", "Trending"]
