"""Concurrent calls of one engine share round trips and writes, and keep their own results."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis.asyncio

from feedloom import AsyncEngine, Engine, Event, InputError, StorageError
from feedloom.engine import event_batching, serving
from feedloom.storage import async_executor, keyed_queue
from feedloom.storage.documents import USER_DOCUMENT
from feedloom.storage.keys import hash_user_id
from feedloom.storage.pipelining import MAX_SHARED_BYTES
from tests.helpers import NOW, make_items

FRESH = {"surfaces": {"home": {"nominators": {"fresh": {"limit": 200}}, "ranker": {"kind": "newest"}}}}
STORES = ["server", pytest.param("cluster", marks=pytest.mark.servers)]


@pytest.fixture(autouse=True)
def disable_timeouts(monkeypatch):
    """On a loaded machine, these timeouts would change the counts that the tests assert."""
    monkeypatch.setattr(keyed_queue, "LEASE_SECONDS", 60)
    monkeypatch.setattr(event_batching, "BATCH_TIMEOUT_SECONDS", 60)


@pytest.fixture
def round_trips(monkeypatch):
    """The commands of each pipeline that an asyncio executor writes."""
    pipelines = []
    send_and_receive = async_executor._send_and_receive

    def record_pipeline(connection, commands, *arguments):
        pipelines.append(commands)
        return send_and_receive(connection, commands, *arguments)

    monkeypatch.setattr(async_executor, "_send_and_receive", record_pipeline)
    return pipelines


def run_with_engine(target, test, **options):
    async def run_test():
        async with asyncio.timeout(60), AsyncEngine(target, config=FRESH, **options) as engine:
            await engine.add_items(make_items(100))
            await engine.record([Event("first", "p0")])
            await engine.feed("first")
            return await test(engine)

    return asyncio.run(run_test())


async def count_events(engine, user):
    return len((await engine.export_user(user))["events"])


def send_batch(*commands):
    return (yield list(commands))


@pytest.mark.parametrize("is_async", [False, True])
def test_concurrent_feeds_of_one_user_commit_once_each(server, clock, monkeypatch, is_async):
    attempts = []
    prepare_commit = serving.prepare_commit
    monkeypatch.setattr(serving, "prepare_commit", lambda *arguments: attempts.append(1) or prepare_commit(*arguments))
    with Engine(server.url, config=FRESH, clock=clock) as engine, ThreadPoolExecutor(50) as pool:
        if is_async:

            async def serve_pages(async_engine):
                attempts.clear()
                return await asyncio.gather(*(async_engine.feed("bob", limit=2) for _ in range(50)))

            pages = run_with_engine(server.url, serve_pages, clock=clock)
        else:
            engine.add_items(make_items(100))
            pages = list(pool.map(lambda _: engine.feed("bob", limit=2), range(50), timeout=60))
    assert len({item for page in pages for item in page.ids}) == 100
    assert len(attempts) == 50


def test_concurrent_feeds_share_their_round_trips(server, clock, round_trips):
    async def serve_pages(engine):
        round_trips.clear()
        return await asyncio.gather(*(engine.feed(user, limit=2) for user in range(20)))

    assert [page.ids for page in run_with_engine(server.url, serve_pages, clock=clock)] == [["p0", "p1"]] * 20
    assert len(round_trips) < 10


@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize("task_factory", [None, asyncio.eager_task_factory])
def test_a_shared_pipeline_gives_each_call_its_own_replies_and_errors(store, request, task_factory):
    async def run_calls(engine):
        asyncio.get_running_loop().set_task_factory(task_factory)
        run = engine.executor.run
        await run(send_batch(*[("SET", f"k{index}", index) for index in range(9)]))
        batches = [send_batch(("GET", f"k{index}"), ("STRLEN", f"k{index}")) for index in range(9)]
        batches[3] = send_batch(("HGETALL", "k3"))
        batches[4] = send_batch(("GET", object()))
        tasks = [asyncio.create_task(run(batch)) for batch in batches]
        await asyncio.sleep(0)
        tasks[1].cancel()
        return await asyncio.gather(*tasks, return_exceptions=True)

    results = run_with_engine(request.getfixturevalue(store).url, run_calls)
    assert isinstance(results[1], asyncio.CancelledError)
    assert isinstance(results[3], StorageError) and "WRONGTYPE" in str(results[3])
    assert isinstance(results[4], Exception)
    assert all(results[index] == [b"%d" % index, 1] for index in (0, 2, 5, 6, 7, 8))


def test_a_large_batch_shares_no_pipeline(server, round_trips):
    large_command = ("SET", "large", bytes(MAX_SHARED_BYTES))

    async def run_calls(engine):
        commands = [("GET", "a"), ("GET", "b"), large_command, ("GET", "c")]
        await asyncio.gather(*(engine.executor.run(send_batch(command)) for command in commands))

    run_with_engine(server.url, run_calls)
    (pipeline,) = [commands for commands in round_trips if large_command in commands]
    assert not any(command[0] == "GET" for command in pipeline)


def test_concurrent_records_are_one_write_that_precedes_their_return(server, clock, round_trips):
    async def record_events(engine):
        async def record_and_check(user):
            await engine.record([Event(user, "p1", "like")])
            return server.client.exists(engine.service.runtime.keys.get_user_key(hash_user_id(user), USER_DOCUMENT))

        round_trips.clear()
        assert await asyncio.gather(*(record_and_check(f"u{index % 50}") for index in range(200))) == [1] * 200
        assert len(round_trips) < 10

    run_with_engine(server.url, record_events, clock=clock)


@pytest.mark.parametrize("store", STORES)
def test_a_failing_record_fails_no_other_and_none_is_stored_twice(store, request):
    store = request.getfixturevalue(store)
    times = iter(range(10**6))

    async def record_events(engine):
        store.client.set(engine.service.runtime.keys.get_user_key(hash_user_id("damaged"), USER_DOCUMENT), "text")
        for bad_event, error_class, message in [
            (Event("bad", "p1", "unknown"), InputError, "events[1]"),
            ("text", InputError, "events[1] must be an Event"),
            (Event("damaged", "p1"), StorageError, "WRONGTYPE"),
        ]:
            calls = [[Event("ann", "p1")], [Event("bad", "p2"), bad_event], [Event("bob", "p1")]]
            first, error, last = await asyncio.gather(*map(engine.record, calls), return_exceptions=True)
            assert (first, type(error), last) == (None, error_class, None)
            assert message in str(error)
            if error_class is InputError:
                assert await count_events(engine, "bad") == 0
        assert [await count_events(engine, user) for user in ("ann", "bob")] == [3, 3]

    run_with_engine(store.url, record_events, clock=lambda: NOW + next(times))


def test_a_stalled_or_cancelled_record_delays_no_other_and_none_is_stored_twice(server, monkeypatch):
    monkeypatch.setattr(event_batching, "BATCH_TIMEOUT_SECONDS", 0.05)
    times = iter(range(10**6))

    async def record_events(engine):
        write_events = engine._event_batcher._write_events
        release = asyncio.Event()

        async def write_and_stall(events):
            await write_events(events)
            if any(event.user == "slow" for event in events):
                await release.wait()

        engine._event_batcher._write_events = write_and_stall
        users = "cancelled", "slow", "ann"
        cancelled, slow, other = (asyncio.create_task(engine.record([Event(user, "p1")])) for user in users)
        await asyncio.sleep(0)
        cancelled.cancel()
        await other
        await engine.record([Event("bob", "p1")])
        assert not slow.done()
        release.set()
        await slow
        assert [await count_events(engine, user) for user in ("slow", "ann", "bob")] == [1, 1, 1]

    run_with_engine(server.url, record_events, clock=lambda: NOW + next(times))


def test_every_concurrent_record_reports_a_write_that_redis_rejects(server, clock):
    async def record_events(engine):
        async with redis.asyncio.from_url(server.url) as client:
            await client.config_set("min-replicas-to-write", 1)
            try:
                calls = (engine.record([Event(user, "p1")]) for user in range(5))
                return await asyncio.gather(*calls, return_exceptions=True)
            finally:
                await client.config_set("min-replicas-to-write", 0)

    assert [type(result) for result in run_with_engine(server.url, record_events, clock=clock)] == [StorageError] * 5
