"""A build on a real Dask scheduler with worker processes."""

import asyncio
import os
import sys
from pathlib import Path

import pytest

from feedloom import AsyncEngine, ConfigError, Engine, InputError, StorageError
from feedloom.builder import dask_executor, training_requests
from feedloom.cli import main
from tests.builder.generation_dump import (
    CONFIG,
    dump_generation,
    unpublish_generation,
    use_small_partitions,
    write_dataset,
)
from tests.dask_cluster import start_dask_cluster
from tests.helpers import make_like_events
from tests.servers import HOST, find_free_port, wait_until


@pytest.fixture(scope="module")
def dask_cluster():
    with start_dask_cluster(3) as cluster:
        yield cluster


def list_spill_files(cluster):
    """Return the workers' open files that have no name."""
    descriptors = [
        path for worker in cluster.workers if worker.poll() is None for path in Path(f"/proc/{worker.pid}/fd").iterdir()
    ]
    return [
        target
        for path in descriptors
        if (target := os.readlink(path)).startswith(cluster.directory) and "(deleted)" in target
    ]


@pytest.mark.servers
def test_cluster_gives_the_local_generation_even_if_a_worker_is_killed(
    dask_cluster, server, clock, monkeypatch, caplog
):
    def kill_worker(stage, completed_count, _):
        if (stage, completed_count) == ("building artifacts", 1) and dask_cluster.workers[0].poll() is None:
            dask_cluster.workers[0].kill()
            dask_cluster.workers[0].wait()

    monkeypatch.setattr(training_requests, "MAX_REQUESTS", 60)
    with Engine(server.url, config=CONFIG, clock=clock) as engine:
        write_dataset(engine, 3000)
        engine.build()
        expected = dump_generation(engine, server.client)
        unpublish_generation(engine, server.client)
    use_small_partitions(monkeypatch, 1000)
    with Engine(server.url, config=CONFIG, clock=clock) as builder:
        commands = set()
        send = builder.executor.send
        monkeypatch.setattr(builder.executor, "send", lambda batch: commands.update(c[0] for c in batch) or send(batch))
        assert builder.build(scheduler=dask_cluster.address, progress=kill_worker)
        assert "SSCAN" not in commands  # only the workers list users
        assert dump_generation(builder, server.client) == expected
    assert caplog.text.count("The build starts again") == 1
    assert len({key.rpartition(b":")[2] for key in server.client.scan_iter("*:build:*")}) == 1


@pytest.mark.servers
@pytest.mark.skipif(not Path("/proc/self/fd").is_dir(), reason="needs procfs")
@pytest.mark.parametrize("is_closed", [True, False], ids=["failure", "disconnection"])
def test_workers_free_their_spill_files(dask_cluster, server, monkeypatch, is_closed):
    def fail_after_scan(stage, completed_count, total_count):
        if completed_count == total_count:
            assert wait_until(lambda: list_spill_files(dask_cluster), FileNotFoundError)
            raise LookupError

    def set_memory_limit(byte_count):
        with dask_executor.Client(dask_cluster.address, set_as_default=False) as client:
            client.run(exec, f"from feedloom.builder import spill; spill.MAX_MEMORY_BYTES = {byte_count}", {})

    if not is_closed:  # as when the builder is killed
        monkeypatch.setattr(dask_executor.DaskExecutor, "close", lambda self: self._client.close())
    set_memory_limit(1)
    with Engine(server.url) as engine:
        engine.record(make_like_events("ann", "a", "b"))
        with pytest.raises(LookupError):
            engine.build(scheduler=dask_cluster.address, progress=fail_after_scan)
    wait_until(lambda: not list_spill_files(dask_cluster), FileNotFoundError)


@pytest.mark.servers
def test_command_and_async_engine_build_on_the_cluster(dask_cluster, server):
    async def build_and_get_related():
        async with AsyncEngine(server.url) as engine:
            await engine.record(make_like_events("ann", "a", "b", time=1000))
            assert await engine.build(scheduler=dask_cluster.address)
            return (await engine.feed(None, "related", items=["a"])).entries[0].sources

    assert "item_similarity" in asyncio.run(build_and_get_related())
    generation = server.client.get("feedloom:feedloom:{c}:generation")
    assert main(["build", "--redis", server.url, "--scheduler", dask_cluster.address]) == 0
    assert server.client.get("feedloom:feedloom:{c}:generation") != generation


def test_unreachable_scheduler_fails_the_build_and_releases_its_lease(server, monkeypatch):
    monkeypatch.setattr(dask_executor, "CONNECT_TIMEOUT_SECONDS", 0.1)
    with Engine(server.url) as engine:
        with pytest.raises(StorageError, match=rf"the Dask scheduler 'tcp://{HOST}:\d+' is unavailable"):
            engine.build(scheduler=f"tcp://{HOST}:{find_free_port()}")
        assert engine.build(wait=False)


@pytest.mark.parametrize("scheduler", ["", " ", 8786, "tcp://", "ftp://127.0.0.1:1", "tcp://127.0.0.1:port"])
def test_malformed_address_is_an_input_error(server, scheduler):
    with Engine(server.url) as engine, pytest.raises(InputError, match="scheduler must be an address such as"):
        engine.build(scheduler=scheduler)


def test_workers_need_a_redis_url(server):
    for redis in ("memory://", server.client):
        with Engine(redis) as engine, pytest.raises(ConfigError, match="created from the URL of a Redis server"):
            engine.build(scheduler=f"tcp://{HOST}:{find_free_port()}")


def test_missing_extra_is_named(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with Engine(server.url) as engine, pytest.raises(ConfigError, match=r"feedloom\[dask\]"):
        engine.build(scheduler=f"tcp://{HOST}:{find_free_port()}")
