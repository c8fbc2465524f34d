"""One engine under threads and across a fork, and the modules that it imports."""

import asyncio
import json
import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest

from feedloom import AsyncEngine, ConfigError, Engine, Item
from tests.helpers import make_ids, make_items, make_like_events

FRESH = {"surfaces": {"home": {"nominators": {"fresh": {}, "trending": {}, "item_similarity": {}}}}}
requires_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")


@pytest.fixture
def short_switch_interval():
    original_interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(original_interval)


@pytest.fixture
def engine(server, clock):
    with Engine(server.url, config=FRESH, clock=clock) as engine:
        engine.add_items(make_items(200, author=lambda n: f"a{n % 20}"))
        engine.record(like for n in range(20) for like in make_like_events(f"u{n}", *make_ids(range(n, n + 5))))
        engine.build()
        yield engine


def run_in_children(count, function, on_started=lambda: None):
    """What `function` returns in each of results forked processes."""
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    children = [context.Process(target=lambda: results.put(function()), daemon=True) for _ in range(count)]
    for child in children:
        child.start()
    on_started()
    try:
        return [results.get(timeout=120) for _ in children]
    finally:
        for child in children:
            child.kill()
            child.join()


def test_threads_serve_while_others_write_build_and_reload(engine, server, clock, short_switch_interval):
    def write_items():
        for n in range(6):  # enough to outgrow the local arrays
            engine.add_items(make_items(400, f"new{n}-", author=lambda k, n=n: f"b{n}-{k}"))
            engine.record(make_like_events(f"u{n}", *make_ids(range(50), f"new{n}-")))

    def rebuild():
        for n in range(3):
            engine.build()
            engine.reload(FRESH | {"events": {"like": 3 + n % 2}})

    def read_pages(user):
        return [engine.feed(user, limit=4) for _ in range(20)]

    with ThreadPoolExecutor(8) as pool:
        writers = [pool.submit(write_items), pool.submit(rebuild)]
        pages = [page for results in pool.map(read_pages, ["u1", "u1", "u2", "u2", "bob", "bob"]) for page in results]
        for writer in writers:
            writer.result()
    served = [(page.user, item) for page in pages for item in page.ids]
    assert len(set(served)) == len(served) == 4 * len(pages)
    assert not any(page.degraded for page in pages)
    clock.now += 2
    with Engine(server.url, config=FRESH, clock=clock) as cold:
        assert engine.feed("u3", peek=True).ids == cold.feed("u3", peek=True).ids


@requires_fork
def test_forked_workers_and_parent_serve_no_duplicate(engine):
    served = engine.feed("bob", limit=5).ids

    def serve_pages():
        engine.add_items([Item(f"from-{os.getpid()}", "ann")])
        engine.build()
        return [item for _ in range(6) for item in engine.feed("bob", limit=5).ids]

    child_results = run_in_children(3, serve_pages, lambda: served.extend(serve_pages()))
    all_served = served + [item for results in child_results for item in results]
    assert len(set(all_served)) == len(all_served) == 5 + 4 * 30
    engine.follow("cy", "ann")
    assert len(engine.feed("cy", "following").ids) == 4


@requires_fork
def test_child_can_serve_after_a_fork_during_a_load(engine, server, clock):
    cold = Engine(server.url, config=FRESH, clock=clock)
    loading = threading.Event()
    forked = threading.Event()
    parent = os.getpid()
    send = cold.executor.send

    def send_with_pause(batch):
        if batch and batch[0][0] == "HSCAN" and os.getpid() == parent:
            loading.set()
            forked.wait(120)
        return send(batch)

    cold.executor.send = send_with_pause
    with cold, ThreadPoolExecutor(1) as pool:
        parent_future = pool.submit(cold.feed, None)
        assert loading.wait(120)
        assert run_in_children(1, lambda: cold.feed(None).ids, forked.set) == [parent_future.result().ids]


@requires_fork
def test_async_engine_used_by_the_parent_works_after_a_fork(engine, server, clock):
    async_engine = AsyncEngine(server.url, config=FRESH, clock=clock)
    loop = asyncio.new_event_loop()
    served = loop.run_until_complete(async_engine.feed("bob")).ids
    for child_results in run_in_children(2, lambda: asyncio.run(async_engine.feed("bob")).ids):
        served += child_results
    served += loop.run_until_complete(async_engine.feed("bob")).ids
    loop.run_until_complete(async_engine.close())
    loop.close()
    assert len(set(served)) == 80


def test_import_and_serving_load_only_required_dependencies(server):
    program = f"""
import json, sys
def print_modules():
    print(json.dumps(sorted({{name.partition(".")[0] for name in sys.modules}} | set(sys.modules))))
import feedloom
print_modules()
engine = feedloom.Engine({server.url!r})
engine.add_items([feedloom.Item("p1")])
engine.record([feedloom.Event("ann", "p1")])
assert engine.feed("bob").ids == ["p1"]
print_modules()
"""
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    imported, serving = (set(json.loads(line)) for line in output.splitlines())
    assert not imported & {"numpy", "numba", "redis", "pydantic", "asyncio"}
    extras = {"lightgbm", "optuna", "duckdb", "pandas", "rich", "fastapi", "starlette", "uvicorn", "confluent_kafka"}
    packages = {f"feedloom.{name}" for name in ("cli", "server", "replay", "ingest", "streaming")}
    unexpected = extras | packages | {"fakeredis", "prometheus_client"}
    assert [name for name in unexpected if find_spec(name) is None] == []
    assert not serving & unexpected


def test_python_without_the_gil_is_rejected(monkeypatch):
    monkeypatch.setattr(sys, "_is_gil_enabled", lambda: False)
    with pytest.raises(ConfigError, match="PYTHON_GIL=1"):
        Engine("memory://")
