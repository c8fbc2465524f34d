import numpy as np
import pytest

from feedloom import Event, Item
from tests.helpers import DAY, NOW, get_source_scores, make_ids, make_items, make_like_events

MERGED_ORDER = {"ranker": {"kind": "merged"}, "exposure": "off"}


def test_subscribed_author_returns_the_newest_items_of_each_followed_author(make_engine):
    engine = make_engine(nominators={"subscribed_author": {"per_author": 2}}, **MERGED_ORDER)
    engine.add_items(make_items(12, author=lambda n: "abc"[n % 3]))
    engine.follow("ann", "a", "c", "silent")
    assert engine.feed("ann").ids == make_ids([0, 2, 3, 5])
    engine.unfollow("ann", "a")
    engine.add_items([Item("new", "c")])
    assert engine.feed("ann").ids == ["new", "p2"]


def test_subscribed_author_is_exact_for_5000_follows(make_engine):
    engine = make_engine()
    authors = np.random.default_rng(0).integers(6000, size=8000).tolist()
    engine.add_items(make_items(8000, author=lambda n: f"a{authors[n]}"))
    engine.follow("ann", *make_ids(range(5000), "a"))
    first = engine.feed("ann", "following", limit=700)
    second = engine.feed("ann", "following", limit=700, cursor=first.cursor)
    assert first.ids + second.ids == make_ids(n for n, author in enumerate(authors) if author < 5000)[:1400]


def test_interacted_author_uses_new_events_immediately_and_decays_them(make_engine):
    engine = make_engine(nominators={"interacted_author": {"half_life": "1d"}}, **MERGED_ORDER)
    engine.add_items([Item(f"{author}{n}", author, NOW - 9 * DAY) for author in "abc" for n in (0, 1)])
    assert engine.feed("ann").ids == []
    engine.record(
        make_like_events("ann", "a0", time=NOW - 2 * DAY)
        + make_like_events("ann", "b0")
        + [Event("ann", "c0", "dislike")]
    )
    scores = get_source_scores(engine.feed("ann"), "interacted_author")
    assert list(scores) == ["b1", "a1"]
    assert scores["b1"] == pytest.approx(4 * scores["a1"])


def test_similar_author_finds_overlapping_audiences_and_excludes_disliked_authors(make_engine):
    engine = make_engine(nominators={"similar_author": {}}, **MERGED_ORDER)
    engine.add_items([Item(f"{author}{n}", author) for author in "abcde" for n in (0, 1)])
    engine.record(
        make_like_events("ann", "a0")
        + make_like_events("u", "a1", "b0", "c0", "e0")
        + make_like_events("v", "a0", "b0")
        + make_like_events("w", "d0")
    )
    engine.record([Event("ann", "e1", "dislike")])
    engine.build()
    assert [item[0] for item in engine.feed("ann").ids] == ["b", "b", "c", "c"]
