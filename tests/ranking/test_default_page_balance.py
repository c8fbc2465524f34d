"""The built-in `home` balances authors and interests."""

import random
from collections import Counter

import pytest

from feedloom import Engine, Event
from tests.helpers import DAY, HOUR, MINUTE, NOW, make_ids, make_items, make_like_events


@pytest.fixture
def engine():
    with Engine("memory://", clock=lambda: NOW) as engine:
        yield engine


def count_prefixes(item_ids):
    return Counter(item_id.rstrip("0123456789") for item_id in item_ids)


def add_liked_items(engine, prefix, count, like_count, age=HOUR, **fields):
    """Add items a second apart. Each has its own author by default, and likes from users who like nothing else."""
    fields.setdefault("author", lambda i: f"{prefix}-author{i}")
    items = make_items(count, prefix, created=lambda i: NOW - age - i, **fields)
    engine.add_items(items)
    engine.record(
        Event(f"{item.id}-user{i}", item.id, "like", NOW - age / 2) for item in items for i in range(like_count)
    )


@pytest.mark.parametrize(("item_count", "like_count"), [(12, 6), (250, 2), (3000, 0)])
def test_one_author_has_at_most_a_quarter_of_a_page(engine, item_count, like_count):
    add_liked_items(engine, "other", 90, min(like_count, 1), age=5 * HOUR)
    add_liked_items(engine, "prolific", item_count, like_count, age=MINUTE, author="prolific", tags=["news"])
    engine.build()
    for limit in (3, 10, 20, 100):
        for interests in ([], ["news"]):
            counts = count_prefixes(engine.feed(None, limit=limit, interests=interests).ids)
            assert counts.total() == limit
            assert counts["prolific"] <= max(limit // 4, 1)


@pytest.mark.parametrize("author_count", [1, 2, 3])
def test_few_authors_divide_a_full_page_equally(engine, author_count):
    for index in range(author_count):
        add_liked_items(engine, "abc"[index], 200, 0, age=(1 + index) * HOUR, author=f"author{index}")
    counts = count_prefixes(engine.feed(None, limit=24).ids)
    assert list(counts.values()) == [24 // author_count] * author_count


def test_the_author_share_rises_when_other_constraints_reject_the_alternatives(make_engine):
    rerank = {"max_author_share": 0.25, "max_per_tag": 1}
    engine = make_engine(nominators={"fresh": {}}, ranker={"kind": "newest"}, rerank=rerank)
    engine.add_items(make_items(30, author=lambda i: f"author{max(i, 9)}", tags=lambda i: ["x"] * (i > 9)))
    assert engine.feed(None, limit=8).ids == make_ids([0, 1, 10, 2, 3, 4, 5, 6])
    assert engine.why(None, "p7", limit=8).rule == "max_author_share"


@pytest.mark.parametrize("history_counts", [(12, 6, 2), (10, 10), (40, 20, 10), (5, 5, 5, 5)])
def test_learned_interests_appear_in_proportion(engine, history_counts):
    topics = dict(zip("abcd", history_counts, strict=False))
    add_liked_items(engine, "popular", 60, 4)
    for topic, history_count in topics.items():
        add_liked_items(engine, topic, 150, int(topic == "a"), age=DAY, tags=[topic])
        engine.record(
            make_like_events("ann", *make_ids(range(history_count), topic), time=NOW - history_count * MINUTE)
        )
    engine.build()
    for limit in (10, 20, 50):
        counts = count_prefixes(engine.feed("ann", limit=limit, peek=True).ids)
        for topic, history_count in topics.items():
            assert counts[topic] >= max(int(0.6 * limit * history_count / sum(history_counts)), 1), (limit, counts)


@pytest.mark.parametrize("quiet_tags", ["a", "abcd"])
def test_a_busy_declared_tag_leaves_positions_for_the_others(engine, quiet_tags):
    add_liked_items(engine, "busy", 600, 1, age=MINUTE, tags=["busy"])
    for tag in quiet_tags:
        add_liked_items(engine, tag, 30, 0, age=2 * DAY, tags=[tag])
    engine.set_interests("ann", ["busy", *quiet_tags])
    engine.build()
    for limit in (10, 20, 50):
        counts = count_prefixes(engine.feed("ann", limit=limit, peek=True).ids)
        assert min(counts[tag] for tag in quiet_tags) >= limit // (len(quiet_tags) + 1) // 2, (limit, counts)


def add_news_items(engine, like_count):
    """Add 300 items from the last three days, with likes soon after their creation."""
    generator = random.Random(0)
    items = make_items(300, "news", created=lambda i: NOW - (i + 1) * 15 * MINUTE, tags=["news"])
    engine.add_items(items)
    engine.record(
        Event(f"user{generator.randrange(100)}", item.id, "like", item.created + generator.uniform(1, 10 * MINUTE))
        for item in items * like_count
    )


@pytest.mark.parametrize("like_count", [0, 4])
def test_an_inactive_tag_brings_no_old_items_to_a_news_site(engine, like_count):
    add_news_items(engine, like_count)
    add_liked_items(engine, "old", 100, 0, age=700 * DAY, tags=["inactive"])
    engine.record(make_like_events("ann", *make_ids(range(10), "old"), time=NOW - 699 * DAY))
    engine.record(make_like_events("ann", *make_ids(range(100, 110), "news")))
    engine.build()
    for interests in (["inactive"], ["inactive", "news"]):
        assert count_prefixes(engine.feed(None, interests=interests).ids) == {"news": 20}
    assert count_prefixes(engine.feed("ann").ids)["old"] <= 2


def test_a_minor_interest_has_candidates_when_every_other_source_prefers_the_major_one(engine):
    add_liked_items(engine, "major", 500, 1, tags=["major"])
    add_liked_items(engine, "minor", 500, 0, age=2 * DAY, tags=["minor"])
    engine.record(make_like_events("ann", *make_ids(range(20), "minor"), time=NOW - DAY))
    engine.record(make_like_events("ann", *make_ids(range(60), "major")))
    engine.build()
    assert count_prefixes(engine.feed("ann").ids)["minor"] >= 3


def test_a_bulk_upload_does_not_fill_nearby(engine):
    add_liked_items(engine, "other", 30, 0, age=DAY, lat=1.0, lon=1.0)
    add_liked_items(engine, "hidden", 30, 0, lat=1.0, lon=1.0, quality=0.1)
    add_liked_items(engine, "bulk", 800, 0, age=MINUTE, author="uploader", lat=1.0, lon=1.0)
    assert count_prefixes(engine.feed(None, "nearby", location=(1.0, 1.0)).ids) == {"bulk": 5, "other": 15}


def test_declared_interests_reach_old_items_of_an_old_catalogue(engine):
    add_liked_items(engine, "other", 300, 0, age=400 * DAY)
    add_liked_items(engine, "mug", 20, 0, age=700 * DAY, tags=["mugs"])
    assert count_prefixes(engine.feed(None, interests=["mugs"]).ids)["mug"] >= 8


@pytest.mark.parametrize(("frequent_count", "age"), [(0, 5 * HOUR), (1, 5 * HOUR), (40, 4 * DAY)])
def test_an_infrequent_followed_author_is_on_the_first_page(engine, frequent_count, age):
    add_liked_items(engine, "popular", 60, 3)
    add_liked_items(engine, "frequent", 20 * frequent_count, 0, author=lambda i: f"frequent{i % frequent_count}")
    add_liked_items(engine, "weekly", 12, 0, age=DAY, author=lambda i: f"weekly{i % 4}")
    add_liked_items(engine, "rare", 1, 0, age=age, author="rare")
    weekly_authors = make_ids(range(4), "weekly")
    engine.follow("ann", "rare", *make_ids(range(frequent_count), "frequent"))
    engine.follow("bob", "rare", *weekly_authors)
    engine.build()
    for limit in (5, 10, 20, 100):
        assert "rare0" in engine.feed("ann", limit=limit, peek=True).ids[:20]
    assert "rare0" in engine.feed("bob").ids


@pytest.mark.parametrize(("limit", "expected"), [(10, [0, 1, 2, 3, 30, 4, 5, 6, 7, 31]), (3, [0, 1, 30]), (2, [0, 1])])
def test_min_share_takes_the_latest_positions_that_satisfy_it(make_engine, limit, expected):
    nominators = {"fresh": {}, "subscribed_author": {"min_share": 0.2}}
    engine = make_engine(nominators=nominators, ranker={"kind": "newest"})
    engine.add_items(make_items(40, author=lambda i: "bob" if i >= 30 else None))
    engine.follow("ann", "bob")
    assert engine.feed("ann", limit=limit).ids == make_ids(expected)
