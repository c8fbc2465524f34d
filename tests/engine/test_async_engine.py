import asyncio
import inspect
import threading
from functools import partial

import fakeredis
import pytest
import redis.asyncio

from feedloom import AsyncEngine, ConfigError, Engine, InputError, Item, StorageError
from feedloom.engine.service import EngineService
from feedloom.storage import generations
from feedloom.storage.steps import OverlappedBatch
from tests.helpers import NOW, make_ids, make_items, make_like_events

FRESH = {"surfaces": {"home": {"nominators": {"fresh": {}}, "ranker": {"kind": "newest"}}}}
CALLS = [
    ("add_items", make_items(300, author=lambda n: f"a{n % 9}", tags=lambda n: [f"t{n % 3}"])),
    ("record", [like for n in range(30) for like in make_like_events(f"u{n}", *make_ids(range(n, n + 12)))]),
    ("add_baskets", {"1": ["p1", "p2"]}),
    ("follow", "u1", "a3"),
    ("block", "u1", "a4"),
    ("build",),
    ("feed", "u1"),
    ("remove_items", ["p40"]),
    ("undo", make_like_events("u1", "p1")),
    ("feed", "u1"),
    ("feed", None, "cart"),
    ("rank", "u2", make_ids(range(30, 50))),
    ("why", "u1", "p40"),
    ("seen", "u1", make_ids(range(60))),
    ("export_user", "u1"),
    ("forget_user", "u1"),
    ("reload", FRESH),
    ("feed", "u1"),
]


def test_both_engines_expose_every_service_method():
    calls = {name for name in vars(EngineService) if not name.startswith("_")}
    calls.remove("plan_feed_batches")  # the engines iterate over it in `feed_many`
    for engine in (Engine, AsyncEngine):
        assert {name for name in vars(engine) if not name.startswith("_")} == calls | {"close", "feed_many"}
    assert all(inspect.iscoroutinefunction(getattr(AsyncEngine, name)) for name in calls)


@pytest.mark.parametrize("target", ["memory", "url", "client", "decoding client"])
def test_results_equal_those_of_the_blocking_engine(server, clock, target):
    async def main():
        client = redis.asyncio.from_url(server.url, decode_responses=target.startswith("decoding"))
        async with (
            client,
            AsyncEngine({"memory": "memory://", "url": server.url}.get(target, client), clock=clock) as engine,
        ):
            return [await getattr(engine, call)(*arguments) for call, *arguments in CALLS]

    with Engine(server.url, namespace="blocking", clock=clock) as engine:
        assert asyncio.run(main()) == [getattr(engine, call)(*arguments) for call, *arguments in CALLS]


@pytest.mark.parametrize("store", ["server", pytest.param("cluster", marks=pytest.mark.servers)])
def test_on_sent_callback_runs_once_per_batch(store, request):
    url = request.getfixturevalue(store).url
    callback_calls = []
    batch = OverlappedBatch(("INCR", key) for key in "abc")
    batch.on_sent = lambda: callback_calls.append(True)

    async def main():
        async with AsyncEngine(url) as engine:
            await engine.warm()
            return await engine.executor.send(batch)

    assert (asyncio.run(main()), callback_calls) == ([1, 1, 1], [True])


def test_concurrent_requests_beyond_the_pool_size_serve_no_duplicate(server, clock):
    async def main():
        async with AsyncEngine(f"{server.url}?max_connections=20", config=FRESH, clock=clock) as engine:
            await engine.add_items(make_items(40))
            return await asyncio.gather(*[engine.feed(f"u{n % 10}", limit=5) for n in range(80)])

    served = [(page.user, item) for page in asyncio.run(main()) for item in page.ids]
    assert len(served) == len(set(served)) == 400


def test_feeds_are_served_during_a_build_or_bulk_write(server, clock):
    async def main():
        async with AsyncEngine(server.url, config=FRESH, clock=clock) as engine:
            loop = asyncio.get_running_loop()
            served = []

            def serve_feed(*_):
                """Deadlocks if it is called on the event loop."""
                served.append(asyncio.run_coroutine_threadsafe(engine.feed(None), loop).result(60).ids)

            await engine.add_items(make_items(1))
            await engine.add_items(serve_feed() or item for item in [Item("late", created=NOW - 999)])
            await engine.record(serve_feed() or like for like in make_like_events("bob", "p0"))
            assert await engine.build(progress=serve_feed)
            return served

    served = asyncio.run(main())
    assert served[:3] == [["p0"], ["p0", "late"], ["p0", "late"]]


def test_request_cancelled_at_any_point_leaves_consistent_state(server, clock):
    async def main():
        for sleep_count in range(0, 60, 3):
            async with AsyncEngine(server.url, config=FRESH, clock=clock) as engine:
                await engine.add_items(make_items(4))
                request = asyncio.create_task(engine.feed(sleep_count, limit=2, request_id="r"))
                for _ in range(sleep_count):
                    await asyncio.sleep(0.0002)
                request.cancel()
                await asyncio.wait([request])
                assert (await engine.feed(sleep_count, limit=2, request_id="r")).ids == ["p0", "p1"]
                assert (await engine.feed(sleep_count)).ids == ["p2", "p3"]

    asyncio.run(main())


def test_cancelled_build_publishes_nothing_and_releases_its_lease(server, monkeypatch):
    monkeypatch.setattr(generations, "LEASE_TTL_SECONDS", 0.2)

    async def main():
        async with AsyncEngine(server.url) as engine:
            await engine.add_items(make_items(3))
            started = threading.Event()
            cancelled = threading.Event()
            build = asyncio.create_task(engine.build(progress=lambda *_: started.set() or cancelled.wait(60)))
            await asyncio.to_thread(started.wait, 60)
            build.cancel()
            await asyncio.sleep(0)
            cancelled.set()
            await asyncio.wait([build])
            get_generation = partial(server.client.get, engine.service.runtime.keys.generation_key)
            assert build.cancelled() and not get_generation()
            assert await engine.build() and get_generation()

    asyncio.run(main())


def test_engine_is_reusable_across_event_loops(server, clock):
    engine = AsyncEngine(server.url, config=FRESH, clock=clock)
    asyncio.run(engine.add_items(make_items(2)))
    assert [asyncio.run(engine.feed("bob", limit=1)).ids for _ in range(2)] == [["p0"], ["p1"]]
    asyncio.run(engine.close())
    with pytest.raises(StorageError, match="closed"):
        asyncio.run(engine.feed("bob"))


def test_errors_match_the_blocking_engine_and_name_a_wrong_client_type():
    with pytest.raises(InputError, match=r"items\[299\]"):
        asyncio.run(AsyncEngine("memory://").add_items([*make_items(299), Item("")]))
    with pytest.raises(ConfigError, match=r"redis\.asyncio client"):
        AsyncEngine(fakeredis.FakeRedis())
    with pytest.raises(ConfigError, match="blocking"):
        Engine(fakeredis.FakeAsyncRedis())
