"""A Redis that is down, unresponsive or out of memory raises StorageError within a timeout, and the engine recovers."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from redis.backoff import NoBackoff

from feedloom import Engine, Item, StorageError
from feedloom.storage.retry import TIMEOUT_SECONDS
from tests import sample_dataset
from tests.helpers import make_items, make_like_events
from tests.servers import HOST, start_redis_server

pytestmark = pytest.mark.servers


@contextmanager
def assert_fails_within(seconds, match):
    start_time = time.monotonic()
    with pytest.raises(StorageError, match=match):
        yield
    assert time.monotonic() - start_time < seconds


@pytest.fixture
def server(exit_stack):
    return exit_stack.enter_context(start_redis_server("--appendonly", "yes", "--appendfsync", "always"))


@pytest.mark.parametrize("is_own_client", [False, True])
def test_calls_fail_while_redis_is_down_and_then_recover(server, open_engine, is_own_client):
    def create_client(module):
        return module.Redis(host=HOST, port=server.port, retry=module.retry.Retry(NoBackoff(), 0))

    engine = open_engine(create_client if is_own_client else server.url)
    engine.add_items(make_items(4))
    first_ids = engine.feed("ann", limit=2).ids
    server.kill()
    for call in (lambda: engine.feed("ann"), lambda: engine.record(make_like_events("ann", "p3")), engine.build):
        with assert_fails_within(TIMEOUT_SECONDS, "Redis is unavailable"):
            call()
    server.start()
    assert sorted(first_ids + engine.feed("ann").ids) == ["p0", "p1", "p2", "p3"]


def test_calls_time_out_and_late_replies_are_discarded(server, open_engine):
    engine = open_engine(server.url + "?socket_timeout=0.5")
    engine.add_items(make_items(4))
    engine.record(make_like_events("bob", "p1"))
    with server.suspend_process():
        with assert_fails_within(TIMEOUT_SECONDS, "Redis is unavailable"):
            engine.export_user("bob")
        with assert_fails_within(TIMEOUT_SECONDS, "Redis is unavailable"):
            engine.get_items(["p0"])
    assert engine.export_user("ann")["events"] == []  # and not the late reply about bob
    assert len(engine.feed("ann").ids) == 4


def test_concurrent_requests_time_out_together(server, clock):
    def request_feed(user):
        with assert_fails_within(2 * TIMEOUT_SECONDS, "Redis is unavailable"):
            engine.feed(user)

    with Engine(server.url, clock=clock) as engine, ThreadPoolExecutor(16) as pool:
        engine.add_items(make_items(4))
        with server.suspend_process():
            list(pool.map(request_feed, range(16)))
        assert len(engine.feed("ann").ids) == 4


def test_writes_fail_and_reads_succeed_when_redis_is_out_of_memory(expected_results, server, open_engine):
    engine = open_engine(server.url)
    peeked_pages = []

    def call_without_memory(method, *arguments):
        server.client.config_set("maxmemory", 1)
        with assert_fails_within(TIMEOUT_SECONDS, "maxmemory"):
            method(*arguments)
        peeked_pages.append(engine.feed("u1", peek=True).ids)
        server.client.config_set("maxmemory", 0)
        method(*arguments)

    assert sample_dataset.run_scenario(engine, call_without_memory) == expected_results
    assert len(peeked_pages[-1]) == 20  # reads still succeed


def test_build_that_exceeds_maxmemory_deletes_its_keys(server, clock):
    with Engine(server.url, clock=clock) as engine:
        engine.add_items(make_items(12_000, tags=lambda index: [index % 200]))
        used_bytes = server.client.info("memory")["used_memory"]
        server.client.config_set("maxmemory", used_bytes + 1_500_000)
        with pytest.raises(StorageError, match="maxmemory"):
            engine.build()
        assert not list(server.client.scan_iter("*:build:*"))
        server.client.config_set("maxmemory", 0)
        engine.add_items([Item("new")])
        assert engine.build(wait=False)
