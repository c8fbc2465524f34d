"""The `exploration` nominator."""

from collections import Counter

import pytest

from feedloom import Engine, Event, Item
from tests.helpers import DAY, HOUR, NOW, get_source_scores, make_items


def make_exploring_engine(make_engine, exposure="served", **options):
    nominators = {"trending": {}, "exploration": {"slots": [2, 4], "weight": 0.001, **options}}
    engine = make_engine(exposure=exposure, nominators=nominators)
    engine.add_items(make_items(10, "old", created=NOW - 2 * DAY))
    engine.record(Event("fan", f"old{i}", "like", NOW - HOUR) for i in range(10))
    return engine


@pytest.mark.parametrize("exposure", ["served", "impressed"])
def test_each_new_item_gets_its_impressions_in_turn_and_no_more(make_engine, exposure):
    engine = make_exploring_engine(make_engine, exposure, min_impressions=3)
    engine.add_items(make_items(10, "new", author=lambda i: f"author{i}"))
    counts = Counter()
    for page_number in range(1, 19):
        user = f"user{page_number}"
        ids = engine.feed(user, limit=5).ids
        if exposure == "impressed":
            engine.record(Event(user, item, "impression") for item in ids)
        counts.update(item for item in ids if item.startswith("new"))
        if page_number == 8:
            assert len(counts) == 10
    assert counts == {f"new{i}": 3 for i in range(10)}


def test_bulk_upload_waits_for_other_authors(make_engine):
    engine = make_exploring_engine(make_engine, min_impressions=2)
    engine.add_items(make_items(200, "bulk", author="uploader"))
    engine.add_items(make_items(5, "single", author=lambda i: f"author{i}"))
    counts = Counter(item for i in range(12) for item in engine.feed(f"user{i}", limit=5).ids)
    assert [counts[f"single{i}"] for i in range(5)] == [2] * 5
    assert any(item.startswith("bulk") for item in counts)


def test_item_near_the_end_of_its_window_comes_first(make_engine):
    engine = make_exploring_engine(make_engine, max_age="10h")
    engine.add_items(Item(f"hours{age}", created=NOW - age * HOUR) for age in (-1, 0, 5, 9, 11))
    engine.add_items([Item("repost", original="old1")])
    scores = get_source_scores(engine.feed(None), "exploration")
    assert scores == pytest.approx({"hours9": 10, "hours5": 2, "hours0": 1})


def test_two_slots_on_the_built_in_home_give_50_posts_8_impressions_in_300_pages(server, clock):
    nominators = {"exploration": {"slots": [3, 7], "min_impressions": 8}}
    home = {"extends": "home", "nominators": nominators}
    with Engine(server.url, config={"surfaces": {"home": home}}, clock=clock) as engine:
        engine.add_items(make_items(200, "old", author=lambda i: f"author{i % 40}", created=NOW - 2 * DAY))
        engine.record(Event(f"fan{n}", f"old{i}", "like", NOW - HOUR) for i in range(200) for n in range(i % 9 + 1))
        engine.build()
        engine.add_items(make_items(50, "new", author=lambda i: f"author{i % 25}"))
        for page_number in range(300):
            clock.now += 10
            user = f"user{page_number % 120}"
            ids = engine.feed(user, limit=10).ids
            engine.record([*(Event(user, item, "impression") for item in ids), Event(user, ids[0], "click")])
        stats = engine.get_item_stats(f"new{i}" for i in range(50))
    assert min(item_stats.impression_count for item_stats in stats) >= 8
