"""After a killed writer, a lost reply or a Redis restart, the state equals that of a run with no failure."""

import multiprocessing
import os
import random
import signal
from itertools import count

import pytest
import redis

from feedloom import Engine
from feedloom.operations import export, restore
from feedloom.storage import generations
from tests import sample_dataset
from tests.servers import start_redis_server

pytestmark = pytest.mark.servers


def make_killing_caller(engine, rng, killed_methods):
    """Return a caller that repeats a call in forked processes, each killed in a later batch, until one finishes."""

    def run_in_child(method, arguments, kill_index):
        send = engine.executor.send
        batch_indices = count()

        def send_or_kill(batch):
            if (
                next(batch_indices) == kill_index
            ):  # a cluster keeps no order, so any subset of the batch may have been executed
                send(type(batch)(command for command in batch if rng.random() < 0.5))
                os.kill(os.getpid(), signal.SIGKILL)
            return send(batch)

        engine.executor.send = send_or_kill
        method(*arguments)

    def call_until_finished(method, *arguments):
        kill_index = 0
        while True:
            kill_index += rng.randint(1, 3 + kill_index // 2)
            child = multiprocessing.get_context("fork").Process(
                target=run_in_child, args=(method, arguments, kill_index)
            )
            child.start()
            child.join()
            if child.exitcode != -signal.SIGKILL:
                assert child.exitcode == 0
                return
            killed_methods.append(method)

    return call_until_finished


@pytest.mark.parametrize("seed", [0, 1])
def test_retries_after_killed_writers_and_builders_give_the_expected_state(
    expected_results, server, clock, monkeypatch, seed
):
    monkeypatch.setattr(generations, "LEASE_TTL_SECONDS", 0.05)
    with Engine(server.url, clock=clock) as engine:
        killed_methods = []
        assert (
            sample_dataset.run_scenario(engine, make_killing_caller(engine, random.Random(seed), killed_methods))
            == expected_results
        )
    assert len(killed_methods) > 20 and killed_methods.count(engine.build) > 4
    assert len({key.rpartition(b":")[2] for key in server.client.scan_iter("*:build:*")}) <= 2  # none unpublished


def test_a_killed_restore_can_be_run_again(server, clock, tmp_path):
    with Engine(server.url, clock=clock) as source, Engine(server.url, namespace="copy", clock=clock) as copy:
        export(sample_dataset.apply_writes(source), tmp_path)
        make_killing_caller(copy, random.Random(0), killed_methods := [])(restore, copy, tmp_path)
        copy.build()
        assert len(killed_methods) > 4
        assert sample_dataset.read_state(copy) == sample_dataset.read_state(source)


class ReplyDroppingConnection(redis.Connection):
    """Raises ConnectionError after Redis has executed a batch with a write, so that each such batch is sent twice."""

    last_batch = None
    lost_count = 0

    def send_packed_command(self, command, *arguments, **options):
        super().send_packed_command(command, *arguments, **options)
        sent_bytes = b"".join(command)
        if sent_bytes != ReplyDroppingConnection.last_batch and any(
            command_name in sent_bytes for command_name in (b"\nEVALSHA\r", b"\nHSET\r", b"\nSADD\r")
        ):
            ReplyDroppingConnection.last_batch = sent_bytes
            ReplyDroppingConnection.lost_count += 1
            super().send_packed_command([b"ECHO done\r\n"])
            while self.read_response(disable_decoding=True) != b"done":
                pass
            raise redis.ConnectionError("the reply was lost")


def test_a_write_that_is_resent_counts_once(expected_results, server, clock):
    pool = redis.ConnectionPool.from_url(server.url, connection_class=ReplyDroppingConnection)
    with Engine(redis.Redis(connection_pool=pool), clock=clock) as engine:
        assert sample_dataset.run_scenario(engine) == expected_results
    assert ReplyDroppingConnection.lost_count > 40


def test_flushed_scripts_are_sent_again(expected_results, server, open_engine):
    def call_without_scripts(method, *arguments):
        server.client.script_flush()
        method(*arguments)
        server.client.script_flush()

    assert sample_dataset.run_scenario(open_engine(server.url), call_without_scripts) == expected_results


def test_a_restart_from_the_append_only_file_loses_nothing(expected_results, exit_stack, open_engine):
    server = exit_stack.enter_context(start_redis_server("--appendonly", "yes", "--appendfsync", "always"))
    rng = random.Random(0)

    def call_then_restart(method, *arguments):
        method(*arguments)
        if rng.random() < 0.4 or not arguments:
            server.kill()
            server.start()

    assert sample_dataset.run_scenario(open_engine(server.url), call_then_restart) == expected_results
