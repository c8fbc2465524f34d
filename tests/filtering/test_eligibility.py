"""The eligibility rules apply to every nominator."""

import pytest

from feedloom import Event, Item
from tests.helpers import HOUR, NOW, make_ids, make_items, make_like_events

NOMINATOR_KINDS = [
    "item_similarity",
    "geohash",
    "subscribed_author",
    "interacted_author",
    "similar_author",
    "cache",
    "trending",
    "fresh",
]
FEED_OPTIONS = {"location": (10, 20), "peek": True, "limit": 100}


@pytest.fixture(params=NOMINATOR_KINDS)
def engine(request, make_engine):
    """An engine whose only nominator returns p0 to p9, by authors a0 to a9, for ann."""
    settings = {"similar_author": {"similar": 20}}.get(request.param, {})
    engine = make_engine(nominators={request.param: settings})
    engine.add_items(make_items(10, author=lambda i: f"a{i}", lat=10, lon=20))
    engine.add_items(make_items(10, "old", author=lambda i: f"a{i}", created=NOW - 100 * HOUR))
    engine.record(
        make_like_events("ann", *make_ids(range(10), "old")) + make_like_events("bob", "old0", *make_ids(range(10)))
    )
    engine.follow("ann", *make_ids(range(10), "a"))
    engine.build()
    if request.param == "cache":
        make_engine(exposure="off", nominators={"cache": {}, "fresh": {}}).feed("ann", limit=0)
    assert sorted(engine.feed("ann", **FEED_OPTIONS).ids) == make_ids(range(10))
    return engine


def test_no_nominator_returns_an_ineligible_item(engine):
    engine.remove_items(["p0"])
    engine.update_item("p1", author="ann")
    engine.block("ann", "a2")
    engine.block("a3", "ann")
    engine.set_audience("a4", "nobody")
    engine.update_item("p5", created=NOW + 1)
    engine.record([Event("ann", "p6", "view"), Event("ann", "p7", "impression")])
    assert engine.feed("ann", exclude=["p8"], **FEED_OPTIONS).ids == ["p9"]

    engine.restore_items(["p0"])
    engine.unblock("ann", "a2")
    engine.unblock("ann", "a3")  # a3 created this block, so ann cannot remove it
    engine.set_audience("a4", "public")
    assert sorted(engine.feed("ann", **FEED_OPTIONS).ids) == make_ids([0, 2, 4, 8, 9])


def test_followers_audience_excludes_other_users(make_engine):
    engine = make_engine(nominators={"fresh": {}})
    engine.set_audience("cy", "followers")
    engine.add_items(make_items(1, author="cy"))
    engine.follow("ann", "cy")
    assert [engine.feed(user, peek=True).ids for user in ("ann", "bob", None)] == [["p0"], [], []]
    engine.unfollow("ann", "cy")
    assert engine.feed("ann").ids == []


def test_item_has_the_audience_of_its_current_author(make_engine):
    engine = make_engine(nominators={"fresh": {}})
    engine.add_items(make_items(2, author=lambda i: f"a{i}"))
    engine.set_audience("a0", "nobody")
    assert engine.feed(None).ids == ["p1"]
    engine.update_item("p0", quality=0.5)
    assert engine.feed(None).ids == ["p1"]
    engine.update_item("p0", author=None)
    engine.update_item("p1", author="a0")
    assert engine.feed(None).ids == ["p0"]
    engine.set_audience("a0", "public")
    assert sorted(engine.feed(None).ids) == ["p0", "p1"]


def test_removal_persists_when_the_item_is_added_later_or_again(make_engine):
    engine = make_engine(nominators={"fresh": {}})
    engine.remove_items(["p0"])
    engine.add_items(make_items(2))
    engine.add_items(make_items(2))
    assert engine.feed("ann").ids == ["p1"]


def test_future_item_becomes_eligible_at_its_creation_time(make_engine, clock):
    engine = make_engine(nominators={"fresh": {}})
    engine.add_items([Item("later", created=NOW + HOUR)])
    assert engine.feed("ann").ids == []
    clock.now += HOUR
    assert engine.feed("ann").ids == ["later"]


def test_a_surface_may_allow_repeats_but_never_returns_its_context(make_engine):
    engine = make_engine(repeats=True, nominators={"fresh": {}})
    engine.add_items(make_items(3))
    engine.record(make_like_events("ann", "p0"))
    assert engine.feed("ann", items=["p1"]).ids == ["p0", "p2"]


def test_items_known_only_from_events_are_served_until_there_is_a_catalogue(make_engine):
    engine = make_engine(nominators={"trending": {}, "fresh": {}})
    engine.record(make_like_events("bob", "draft"))
    assert engine.feed(None).ids == ["draft"]
    engine.add_items(make_items(1))
    assert engine.feed(None).ids == ["p0"]


def test_tag_filter_matches_any_of_its_tags(make_engine):
    engine = make_engine(nominators={"fresh": {}})
    engine.add_items(make_items(4, tags=lambda i: [f"t{i}"]))
    assert engine.feed("ann", tags=["t1", "t3", "unknown"]).ids == ["p1", "p3"]
    assert engine.feed("bob", tags=["unknown"]).ids == []
