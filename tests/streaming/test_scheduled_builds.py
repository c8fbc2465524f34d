"""Scheduled builds in workers that do not consume from Kafka."""

import os
import re
import signal
import threading
import time
from contextlib import ExitStack
from itertools import count, pairwise

import pytest

from feedloom import Engine, Event
from feedloom.storage.generations import GenerationReader, GenerationWriter
from feedloom.streaming.settings import WorkerSettings
from feedloom.streaming.worker import Worker
from tests.kafka import run_worker_process
from tests.servers import wait_until

SIMILARITY_CONFIG = {"surfaces": {"similar": {"exposure": "off", "nominators": {"item_similarity": {}}}}}


def record_common_likes(engine, *items):
    engine.record(Event(f"{items[0]}-fan-{n}", item, "like") for n in range(5) for item in items)


def get_neighbours(server, item):
    with Engine(server.url, config=SIMILARITY_CONFIG) as engine:
        return engine.feed(None, "similar", items=[item]).ids


def test_build_starts_when_due_and_the_lease_is_free(server, engine, caplog):
    caplog.set_level("INFO")
    record_common_likes(engine, "a", "b")
    competing_build = GenerationWriter(engine.service.runtime.keys)

    def has_built():
        worker.run_maintenance()
        return metrics.registry.get_sample_value("feedloom_worker_builds_total", {"outcome": "built"})

    with Worker(WorkerSettings(redis_url=server.url), threading.Event()) as worker:
        metrics = worker.metrics
        engine.executor.run(competing_build.acquire_lease(wait=False))
        worker.run_maintenance()
        assert "Building" not in caplog.text
        engine.executor.run(competing_build.release_lease())
        wait_until(has_built, seconds=300)
    assert caplog.text.count("Building") == 1
    assert get_neighbours(server, "a") == ["b"]
    assert metrics.registry.get_sample_value("feedloom_last_build_timestamp_seconds") > time.time() - 300


def is_alive(pid):
    try:
        with open(f"/proc/{pid}/stat") as status:
            return status.read().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.servers
@pytest.mark.skipif(not os.path.isdir("/proc/self"), reason="it reads /proc")
def test_workers_build_one_at_a_time_and_take_over_after_a_crash(server, engine, tmp_path):
    def get_builder_pids(n):
        return [int(pid) for pid in re.findall(r"Building, in process (\d+)", log_paths[n].read_text())]

    def get_manifest():
        return engine.executor.run(GenerationReader(engine.service.runtime.keys).read_manifest())

    def record_new_visitor():
        """Make a build due. Repeated events of one user and item stop changing the counts, so each user is new."""
        engine.record([Event(f"visitor-{next(visitor_numbers)}", "e")])

    def pause_during_build():
        """Pause Redis writes and return the generation being built. If there is none, unpause and return None."""
        server.client.client_pause(60_000, all=False)
        holder = server.client.get(f"{engine.service.runtime.keys.shared_prefix}builder")
        if holder and holder.decode() != get_manifest().name:
            return holder.decode()
        server.client.client_unpause()
        if not holder:
            record_new_visitor()
        return None

    visitor_numbers = count()
    record_common_likes(engine, "a", "b")
    log_paths = [tmp_path / f"{n}.log" for n in range(3)]
    with ExitStack() as stack:

        def start_worker(n):
            log = stack.enter_context(log_paths[n].open("w"))
            return stack.enter_context(run_worker_process("--redis", server.url, "--build-every", "1s", stderr=log))

        first_worker = start_worker(0)
        interrupted_generation = wait_until(pause_during_build, seconds=300)
        first_worker.kill()
        wait_until(lambda: not is_alive(get_builder_pids(0)[-1]))
        server.client.client_unpause()

        record_common_likes(engine, "c", "d")
        monitor = stack.enter_context(server.client.monitor())
        other_workers = [start_worker(1), start_worker(2)]
        written_generations = []
        deadline = time.monotonic() + 600
        while len(set(written_generations)) < 4:
            assert time.monotonic() < deadline, f"only the generations {set(written_generations)} were written"
            if name := re.match(r"HSET \S+build:(\w+)", monitor.next_command()["command"]):
                if name[1] not in written_generations:
                    record_new_visitor()
                written_generations.append(name[1])
        for worker in other_workers:
            worker.send_signal(signal.SIGTERM)
        assert [worker.wait(60) for worker in other_workers] == [0, 0]

    assert sum(a != b for a, b in pairwise(written_generations)) == 3, "the writes of two builds were interleaved"
    assert not any("ERROR" in log.read_text() for log in log_paths), "a builder lost its lease"
    assert not any(is_alive(pid) for n in range(3) for pid in get_builder_pids(n))
    assert not server.client.keys(f"*build:{interrupted_generation}")
    assert (get_neighbours(server, "a"), get_neighbours(server, "c")) == (["b"], ["d"])
