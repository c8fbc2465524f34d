"""Waiting for a pooled connection, stale connections, interrupted calls and relaxed timeouts."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import redis.asyncio
from redis.maint_notifications import MaintNotificationsConfig

from feedloom import AsyncEngine, Engine, Item, StorageError
from feedloom.storage import retry
from feedloom.storage.async_executor import AsyncRedisExecutor
from feedloom.storage.executor import RedisExecutor
from feedloom.storage.steps import ErrorTolerantBatch, OverlappedBatch
from tests.servers import HOST, start_redis_server, wait_until

LONG_TIMEOUTS = "socket_timeout=60&socket_connect_timeout=60"
KEYS = "abc"  # one on each primary of the test cluster


@pytest.fixture(params=["server", pytest.param("cluster", marks=pytest.mark.servers)])
def store(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def no_retry_period(monkeypatch):
    """Makes a checkout from an exhausted pool fail at once, so that only queueing can pass a test."""
    monkeypatch.setattr(retry, "TIMEOUT_SECONDS", 0)


def test_3000_concurrent_feeds_wait_for_a_connection(store, monkeypatch):
    async def request_feeds():
        async with AsyncEngine(f"{store.url}?{LONG_TIMEOUTS}") as engine:
            await engine.add_items([Item("p1")])
            await engine.warm()
            monkeypatch.setattr(retry, "TIMEOUT_SECONDS", 0)
            return await asyncio.gather(*(engine.feed(f"u{index}") for index in range(3000)))

    assert [page.ids for page in asyncio.run(request_feeds())] == [["p1"]] * 3000


def test_threads_wait_for_a_connection(store, no_retry_period):
    with Engine(f"{store.url}?max_connections=2&{LONG_TIMEOUTS}") as engine, ThreadPoolExecutor(100) as threads:
        engine.add_items([Item("p1")])
        assert [page.ids for page in threads.map(engine.feed, range(300))] == [["p1"]] * 300


def test_threads_wait_for_a_connection_of_the_applications_client(store, no_retry_period):
    node = getattr(store, "nodes", [store])[0]
    with (
        type(store.client)(host=HOST, port=node.port, max_connections=2) as client,
        Engine(client) as engine,
        ThreadPoolExecutor(30) as threads,
    ):
        engine.add_items([Item("p1")])
        assert [page.ids for page in threads.map(engine.feed, range(90))] == [["p1"]] * 90


def test_queued_tasks_fail_with_the_first_timeout(exit_stack):
    server = exit_stack.enter_context(start_redis_server())

    async def collect_errors():
        async with AsyncEngine(f"{server.url}?max_connections=2&socket_timeout=0.5") as engine:
            await engine.add_items([Item("p1")])
            with server.suspend_process():
                errors = await asyncio.gather(*(engine.get_items(["p1"]) for _ in range(50)), return_exceptions=True)
            assert await engine.get_items(["p1"])
            return errors

    errors = asyncio.run(collect_errors())
    assert all(isinstance(error, StorageError) for error in errors)
    assert sum("waited for a connection" in str(error) for error in errors) == 48


def test_queued_threads_fail_with_the_first_timeout(exit_stack):
    server = exit_stack.enter_context(start_redis_server())
    with (
        closing(RedisExecutor(f"{server.url}?max_connections=1&socket_timeout=1")) as executor,
        ThreadPoolExecutor(10) as threads,
    ):
        with server.suspend_process():
            futures = [threads.submit(executor.send, [("PING",)]) for _ in range(10)]
            errors = [future.exception() for future in futures]
        assert executor.send([("PING",)]) == [b"PONG"]
    assert all(isinstance(error, StorageError) for error in errors)
    assert any("waited for a connection" in str(error) for error in errors)


@pytest.mark.parametrize("is_own_client", [False, True])
def test_async_call_succeeds_after_the_idle_timeout(store, exit_stack, is_own_client):
    nodes = getattr(store, "nodes", [store])
    commands = [("EXISTS", key) for key in KEYS]

    async def send_after_idle_timeout():
        client_class = redis.asyncio.RedisCluster if len(nodes) > 1 else redis.asyncio.Redis
        async with client_class(host=HOST, port=nodes[0].port) as client:
            executor = AsyncRedisExecutor(client if is_own_client else store.url)
            await executor.send(commands)
            await asyncio.gather(*(executor.send(commands) for _ in range(60)))
            for node in nodes:
                exit_stack.callback(node.client.config_set, "timeout", 0)
                node.client.config_set("timeout", 1)
            wait_until(lambda: all(len(node.client.client_list()) == 1 for node in nodes))
            replies = await executor.send(commands)
            await executor.close()
            return replies

    assert asyncio.run(send_after_idle_timeout()) == [0, 0, 0]


def raise_interrupt():
    raise InterruptedCall


class InterruptedCall(BaseException):
    """Like KeyboardInterrupt, but it does not stop the test runner."""


def test_interrupted_blocking_call_releases_its_connections(store):
    with closing(RedisExecutor(f"{store.url}?max_connections=1")) as executor:
        executor.send([("SET", key, key) for key in KEYS])
        interrupted = OverlappedBatch(("STRLEN", key) for key in KEYS)
        interrupted.on_sent = raise_interrupt
        for _ in range(3):
            with pytest.raises(InterruptedCall):
                executor.send(interrupted)
            assert executor.send([("GET", key) for key in KEYS]) == [b"a", b"b", b"c"]


def test_interrupted_or_cancelled_async_call_releases_its_connections(store):
    async def interrupt_and_cancel():
        executor = AsyncRedisExecutor(f"{store.url}?max_connections=1")
        await executor.send([("SET", key, key) for key in KEYS])
        interrupted = OverlappedBatch(("STRLEN", key) for key in KEYS)
        interrupted.on_sent = raise_interrupt
        for yield_count in range(12):
            with pytest.raises(InterruptedCall):
                await executor.send(interrupted)
            task = asyncio.create_task(executor.send(list(interrupted)))
            for _ in range(yield_count):
                await asyncio.sleep(0)
            while task.cancel():
                await asyncio.sleep(0)
            assert await executor.send([("GET", key) for key in KEYS]) == [b"a", b"b", b"c"]
        await executor.close()

    asyncio.run(interrupt_and_cancel())


def test_maintenance_notification_relaxes_the_async_timeout():
    """The mock server announces a migration, and then answers each GET later than `socket_timeout`."""

    async def serve(reader, writer):
        is_announced = False
        while header := await reader.readline():
            lines = [await reader.readline() for _ in range(2 * int(header[1:]))]
            if lines[1] == b"HELLO\r\n":
                writer.write(b"%1\r\n+proto\r\n:3\r\n")
            elif lines[1] == b"GET\r\n":
                if not is_announced:
                    writer.write(b">3\r\n$9\r\nMIGRATING\r\n:1\r\n:30\r\n")
                    is_announced = True
                await asyncio.sleep(0.8)
                writer.write(b"$5\r\nvalue\r\n")
            else:
                writer.write(b"+OK\r\n")
        writer.close()

    async def send_during_maintenance():
        async with await asyncio.start_server(serve, HOST, 0) as mock:
            config = MaintNotificationsConfig(enabled=True, relaxed_timeout=30)
            address = {"host": HOST, "port": mock.sockets[0].getsockname()[1]}
            options = {"protocol": 3, "socket_timeout": 0.4, "maint_notifications_config": config}
            async with redis.asyncio.Redis(**address, **options) as client:
                executor = AsyncRedisExecutor(client, allow_eviction=True)
                return [await executor.send([("GET", "key")]) for _ in range(2)]

    assert asyncio.run(send_during_maintenance()) == [[b"value"], [b"value"]]


@pytest.mark.parametrize("query", ["", "?decode_responses=True", "?protocol=3"])
def test_replies_are_raw_whatever_the_clients_options(server, query):
    value = bytes(range(256)) * 40_000  # more than one socket write
    with closing(RedisExecutor(server.url + query)) as executor:
        *replies, error = executor.send(ErrorTolerantBatch([("SET", "a", value), ("MGET", "a", "b"), ("HGETALL", "a")]))
    assert replies == [b"OK", [value, None]]
    assert isinstance(error, redis.ResponseError)
