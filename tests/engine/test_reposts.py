"""Deduplication and eligibility of reposts."""

import pytest

from feedloom import Event, Item
from tests.helpers import NOW, make_ids, make_items, make_like_events

NEWEST = {"nominators": {"fresh": {}}, "ranker": {"kind": "newest"}}


@pytest.fixture
def reposts():
    """p0 reposts p1, which reposts p2. p3 is unrelated."""
    return make_items(4, author=lambda n: f"a{n}", original=lambda n: f"p{n + 1}" if n < 2 else None)


def test_repost_and_original_are_deduplicated_on_a_page_and_in_the_exposure_filter(make_engine, reposts):
    engine = make_engine(**NEWEST, fallback=["fresh"])
    engine.add_items(reposts)
    assert engine.feed("bob").ids == ["p0", "p3"]
    assert engine.seen("bob", ["p0", "p1", "p2"]) == [True] * 3
    engine.add_items([Item("late", original="p2")])
    assert engine.feed("bob").ids == []


@pytest.mark.parametrize("shown", ["p0", "p2"])
def test_impression_of_repost_or_original_excludes_both(make_engine, reposts, shown):
    engine = make_engine(**NEWEST)
    engine.add_items(reposts)
    engine.record([Event("bob", shown, "impression")])
    assert engine.feed("bob").ids == ["p3"]


def test_cursor_pagination_returns_one_item_per_repost_chain(make_engine, reposts):
    engine = make_engine(nominators={"fresh": {}})
    engine.add_items(reposts)
    first = engine.feed(None, limit=1)
    assert first.ids + engine.feed(None, cursor=first.cursor).ids == ["p0", "p3"]


def test_ineligible_original_makes_its_reposts_ineligible(make_engine, reposts):
    for n, hide_original in enumerate(
        [
            lambda engine: engine.remove_items(["p2"]),
            lambda engine: engine.update_item("p2", expires=NOW),
            lambda engine: engine.block("a2", "bob"),
            lambda engine: engine.set_audience("a2", "followers"),
            lambda engine: engine.forget_user("a2"),
            lambda engine: engine.record(make_like_events("bob", "p2")),
        ]
    ):
        engine = make_engine(namespace=f"case{n}", **NEWEST)
        engine.add_items(reposts)
        hide_original(engine)
        assert engine.feed("bob").ids == ["p3"], n


def test_removing_a_repost_leaves_its_original(make_engine, reposts):
    engine = make_engine(**NEWEST)
    engine.add_items(reposts)
    engine.remove_items(["p1"])
    assert engine.feed("bob").ids == ["p2", "p3"]


def test_an_original_need_not_be_in_the_catalogue(make_engine):
    engine = make_engine(**NEWEST)
    engine.add_items(make_items(2, original="a story elsewhere"))
    assert engine.feed(None).ids == ["p0"]
    engine.remove_items(["a story elsewhere"])
    assert engine.feed(None).ids == []


def test_repost_cycle_terminates(make_engine):
    engine = make_engine(**NEWEST)
    engine.add_items(make_items(3, original=lambda n: f"p{1 - n}" if n < 2 else None))
    assert "p2" in engine.feed("bob").ids
    assert engine.feed("bob").ids == []


def test_removal_propagates_to_the_maximum_depth_and_deeper_reposts_are_not_served(make_engine):
    engine = make_engine(**NEWEST)
    engine.add_items(make_items(70, original=lambda n: f"p{n + 1}" if n < 69 else None))
    assert engine.feed(None).ids == ["p5"]
    assert engine.why(None, "p4").rule == "repost_chain"
    engine.remove_items(["p69"])
    assert engine.feed(None).ids == []


def test_event_on_or_exclusion_of_a_repost_applies_to_its_original(make_engine, reposts):
    engine = make_engine(**NEWEST)
    engine.add_items([*reposts, Item("sibling", original="p2")])
    dislike = [Event("bob", "p0", "dislike", NOW)]
    engine.record(dislike)
    pages = engine.feed("bob", peek=True), engine.feed(None, exclude=["p0"]), engine.feed(None, items=["p1"])
    assert [page.ids for page in pages] == [["p3"]] * 3
    engine.undo(dislike)
    assert engine.feed("bob").ids == ["sibling", "p3"]


def test_an_item_stays_seen_when_it_becomes_a_repost(make_engine):
    engine = make_engine(**NEWEST)
    engine.record([Event("bob", "p0", "impression")])
    engine.add_items(make_items(1, original="a story elsewhere"))
    assert (engine.seen("bob", ["p0"]), engine.feed("bob").ids) == ([True], [])


@pytest.mark.parametrize("newest", ["p0", "p2"])
def test_chronological_pagination_returns_one_item_per_repost_chain(make_engine, reposts, newest):
    engine = make_engine()
    engine.add_items(reposts)
    engine.update_item(newest, created=NOW)
    engine.follow("bob", *make_ids(range(4), "a"))
    first = engine.feed("bob", "following", limit=1)
    second = engine.feed("bob", "following", limit=1, cursor=first.cursor)
    assert first.ids + second.ids + engine.feed("bob", "following", cursor=second.cursor).ids == [newest, "p3"]


@pytest.mark.parametrize("limit", [1, 2])
def test_fallback_returns_a_repost_when_the_original_author_is_capped(make_engine, limit):
    engine = make_engine(
        nominators={"subscribed_author": {"limit": limit}}, fallback=["fresh"], rerank={"max_per_author": 1}
    )
    engine.add_items([*make_items(2, author="ann"), Item("again", "cy", original="p1")])
    engine.follow("bob", "ann")
    assert engine.why("bob", "again").position == 2
    assert engine.feed("bob").ids == ["p0", "again"]
