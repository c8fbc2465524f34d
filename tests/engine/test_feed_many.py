"""`feed_many` returns the pages of a loop over `feed`."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice

import pytest

from feedloom import AsyncEngine, Engine, Event, InputError, Item
from feedloom.engine import batch_serving
from tests.helpers import NOW

FRESH = {"nominators": {"fresh": {}}}
CONFIG = {
    "surfaces": {
        "digest": FRESH | {"exposure_scope": "email", "exposure": "impressed"},
        "capped": FRESH | {"exposure": "off", "frequency_cap": {"count": 2, "window": "1d"}},
        "friends": {"nominators": {"friends": {"fewest": 1}, "fresh": {}}},
        "explore": {"nominators": {"exploration": {"min_impressions": 1}}},
        "split": FRESH | {"variants": {"a": {}, "b": {"where": {"price": {"lt": 9}}}}},
    }
}
USERS = ["ann", 7, "ann", None, "bob", "ann", "7", "cat", "ann", "dan"]
ITEMS = [Item(f"p{n}", f"author{n % 9}", NOW - 60 - n, attributes={"price": n}) for n in range(40)]


def populate(engine):
    engine.add_items(ITEMS)
    engine.record([Event("ann", "p1", "like", NOW - 5), Event("bob", "p9", "like", NOW - 9)])
    engine.follow("ann", "author2", "bob")
    engine.follow("bob", "ann")
    engine.mute("bob", authors=["author0"])
    return engine


@pytest.mark.parametrize(
    ("surface", "options"),
    [
        ("home", {}),
        ("home", {"weights": {"trending": 0}, "exclude": ["p0"]}),
        ("home", {"peek": True}),
        ("home", {"items": ["p3"], "pins": {"p20": 2}}),
        ("friends", {}),
        ("digest", {"request_id": "monday"}),
        ("following", {}),
        ("capped", {}),
        ("explore", {}),
        ("split", {}),
    ],
)
def test_pages_equal_those_of_a_loop(make_engine, monkeypatch, surface, options):
    monkeypatch.setattr(batch_serving, "BATCH_SIZE", 7)
    looped, batched = (populate(make_engine(CONFIG, namespace=name)) for name in ["looped", "batched"])
    for _ in range(2):
        expected = [(user, looped.feed(user, surface, limit=3, **options)) for user in USERS]
        assert any(page.entries for _, page in expected)
        assert list(batched.feed_many(USERS, surface, limit=3, **options)) == expected
    assert batched.export_user("ann") == looped.export_user("ann")


def test_concurrent_calls_never_repeat_an_item(make_engine):
    engine = populate(make_engine(CONFIG))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: dict(engine.feed_many(["cat", "dan"], "digest", limit=5)), range(4)))
    assert len({item_id for pages in results for item_id in pages["cat"].ids}) == 20


def test_users_are_read_lazily_and_observers_get_each_page():
    pages = []
    engine = populate(Engine("memory://", observers=[pages.append], clock=lambda: NOW))
    assert [user for user, _ in islice(engine.feed_many(count()), 3)] == [0, 1, 2]
    assert all(stage.seconds >= 0 for page in pages for stage in page.stages)
    assert len(pages) == batch_serving.BATCH_SIZE


@pytest.mark.parametrize(
    ("users", "options", "message"),
    [
        ("ann", {}, "users"),
        ([*["ann"] * 99, 1.5], {}, r"users\[99\]"),
        (["ann"], {"limt": 1}, "limit"),
        (["ann"], {"surface": "hom"}, "no surface"),
    ],
)
def test_invalid_call_serves_nothing(users, options, message):
    engine = populate(Engine("memory://", clock=lambda: NOW))
    with pytest.raises(InputError, match=message):
        list(engine.feed_many(users, **options))
    assert engine.export_user("ann")["exposures"] == 0


def test_async_engine_returns_an_async_iterator(server, clock):
    with Engine(server.url, clock=clock, namespace="looped") as looped, Engine(server.url, clock=clock) as writer:
        populate(writer)
        populate(looped)
        expected = [(user, looped.feed(user, limit=3)) for user in USERS]

    async def collect_pages():
        async with AsyncEngine(server.url, clock=clock) as engine:
            return [pair async for pair in engine.feed_many(USERS, limit=3)]

    assert asyncio.run(collect_pages()) == expected
