"""Worker crashes, rebalances and transactions, on a real broker."""

import random
import signal
from contextlib import ExitStack
from functools import partial

import pytest
from confluent_kafka import KafkaException, Producer
from confluent_kafka.admin import AdminClient

from tests.kafka import run_worker_process
from tests.servers import wait_until
from tests.streaming.sample_messages import (
    assert_dead_letters,
    assert_recorded_once,
    make_events,
    mix_with_invalid_messages,
)

pytestmark = [pytest.mark.servers, pytest.mark.parametrize("kafka", ["broker"], indirect=True)]


@pytest.fixture
def start_worker(kafka, topic, server, tmp_path):
    """Starts a worker. `name` is a static group member id, so a restarted worker gets its partitions immediately."""
    with ExitStack() as stack:

        def start_worker(name=None):
            properties_path = tmp_path / f"{name}.properties"
            properties_path.write_text("heartbeat.interval.ms=200\n" + (f"group.instance.id={name}" if name else ""))
            stream = "--kafka", kafka.address, "--topic", topic, "--group", topic, "--kafka-config", properties_path
            return stack.enter_context(run_worker_process("--redis", server.url, "--build-every", "never", *stream))

        yield start_worker


def test_worker_killed_during_a_write_then_restarted_matches_a_clean_run(kafka, topic, start_worker, server):
    rng = random.Random(1)
    events = make_events(12_000, user_count=1000)
    messages = mix_with_invalid_messages(events)
    for first in range(0, len(events), 3000):
        kafka.send_messages(topic, messages[first : first + 3000])
        with server.client.monitor() as monitor:
            worker = start_worker("one")
            remaining_writes = rng.randrange(1, 800)
            while remaining_writes:
                remaining_writes -= monitor.next_command()["command"].startswith("HSET")
            worker.kill()
            worker.wait()
        assert kafka.get_committed_offsets(topic, topic) != kafka.get_end_offsets(topic)
    kafka.send_messages(topic, messages[len(events) :])
    worker = start_worker("one")
    kafka.wait_until_consumed(topic, topic)
    worker.send_signal(signal.SIGTERM)
    assert worker.wait(60) == 0
    assert_recorded_once(server.url, events)
    assert_dead_letters(kafka, topic)


def test_no_event_is_lost_during_rebalances_or_a_broker_restart(kafka, topic, start_worker, server):
    events = []
    admin = AdminClient(kafka.client_config)

    def send_until_group_size_is(count):
        def is_balanced():
            events.extend(batch := make_events(50, seed=len(events)))
            kafka.send_messages(topic, batch)
            members = admin.describe_consumer_groups([topic])[topic].result().members
            return len(members) == count and all(member.assignment.topic_partitions for member in members)

        wait_until(is_balanced, KafkaException, 120)

    first = start_worker()
    send_until_group_size_is(1)
    start_worker()
    send_until_group_size_is(2)
    first.send_signal(signal.SIGTERM)
    send_until_group_size_is(1)
    assert first.wait(60) == 0
    kafka.kill()
    kafka.start()
    events += make_events(500, seed=-1)
    kafka.send_messages(topic, events[-500:])
    kafka.wait_until_consumed(topic, topic, 120)
    assert_recorded_once(server.url, events)


def test_lag_reaches_zero_after_each_transaction_and_aborted_events_are_skipped(kafka, topic, run_worker, engine):
    producer = Producer(kafka.client_config | {"transactional.id": topic})
    producer.init_transactions(60)

    def is_caught_up(end_offset):
        labels = {"topic": topic, "partition": "0"}
        committed_offset = kafka.get_committed_offsets(topic, topic)[0]
        lag = worker.metrics.registry.get_sample_value("feedloom_worker_lag_records", labels)
        return committed_offset == end_offset and lag == 0

    with run_worker() as worker:
        for i, commit in enumerate([False, True, True, False]):
            producer.begin_transaction()
            producer.produce(topic, f'{{"user": "bob", "item": "p{i}"}}', partition=0)
            producer.flush(60)
            if commit:
                producer.commit_transaction(60)
            else:
                producer.abort_transaction(60)
            wait_until(partial(is_caught_up, 2 * (i + 1)))  # each transaction has one record and one marker
    assert [event["item"] for event in engine.export_user("bob")["events"]] == ["p1", "p2"]
