"""Each test runs on the mock cluster, and with -m servers on a real broker."""

import time
from urllib.request import ProxyHandler, build_opener

import pytest
from prometheus_client.parser import text_string_to_metric_families

from feedloom import Engine, Item
from feedloom.engine.build_scheduler import BuildScheduler
from feedloom.errors import StorageError
from feedloom.streaming.dead_letters import DeadLetterProducer
from tests.servers import HOST, find_free_port, start_redis_server, wait_until
from tests.streaming.sample_messages import (
    INVALID_MESSAGES,
    assert_dead_letters,
    assert_recorded_once,
    make_events,
    mix_with_invalid_messages,
)


def get_metric(worker, name, **labels):
    return worker.metrics.registry.get_sample_value(f"feedloom_worker_{name}", labels) or 0


def test_impression_removes_the_item_from_the_feed(kafka, topic, run_worker, engine):
    engine.add_items([Item("a"), Item("b")])
    assert sorted(engine.feed("bob", peek=True).ids) == ["a", "b"]
    with run_worker():
        kafka.send_messages(topic, [{"user": "bob", "item": "a", "type": "impression"}])
        wait_until(lambda: engine.feed("bob", peek=True).ids == ["b"])


def test_duplicate_late_and_unordered_events_count_once(kafka, topic, run_worker, server):
    events = make_events(2000)
    with run_worker():
        kafka.send_messages(topic, sorted(events[:1500], key=lambda event: -event["time"]))
        kafka.wait_until_consumed(topic, topic)
        kafka.send_messages(topic, events)
        kafka.wait_until_consumed(topic, topic)
    assert_recorded_once(server.url, events)


def test_time_is_unix_seconds_or_iso_8601_or_the_record_timestamp(kafka, topic, run_worker, engine):
    timestamp_ms = int(time.time() * 1000) - 5000
    times = [{"time": 1700000000.25}, {"time": "2023-11-14T23:13:21+01:00"}, {}, {"time": None}, {}]
    kafka.send_messages(topic, [{"user": 2**63 + 1, "item": "007", **time} for time in times], timestamp=timestamp_ms)
    with run_worker():
        kafka.wait_until_consumed(topic, topic)
    expected = [
        {"item": "007", "type": "view", "time": seconds} for seconds in (1700000000.25, 1700000001, timestamp_ms / 1000)
    ]
    assert engine.export_user("9223372036854775809")["events"] == expected


def test_invalid_messages_are_dead_lettered_and_valid_ones_recorded(kafka, topic, run_worker, server):
    events = make_events(300)
    kafka.send_messages(topic, mix_with_invalid_messages(events), key="one partition", headers={"trace-id": "7"})
    with run_worker() as worker:
        kafka.wait_until_consumed(topic, topic)
        assert (get_metric(worker, "events_total"), get_metric(worker, "dead_letters_total")) == (
            300,
            len(INVALID_MESSAGES),
        )
    assert_recorded_once(server.url, events)
    assert_dead_letters(kafka, topic)


def test_null_type_is_a_view_and_rfc_3339_letters_may_be_lower_case(kafka, topic, run_worker, engine):
    kafka.send_messages(topic, [{"user": "bob", "item": "a", "type": None, "time": "2023-11-14t22:13:20z"}])
    with run_worker():
        kafka.wait_until_consumed(topic, topic)
    assert engine.export_user("bob")["events"] == [{"item": "a", "type": "view", "time": 1700000000}]


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ([("a", b"1"), ("b", None), ("a", b"\xff")], [("a", b"1"), ("b", None), ("a", b"\xff")]),
        ([("feedloom.reason", b"old"), ("a", b"1"), ("feedloom.source", b"old")], [("a", b"1")]),
        ([("large", b"x" * 999_800), ("a", b"1")], [("a", b"1")]),
    ],
    ids=["duplicate and null", "replayed", "oversized"],
)
def test_dead_letter_keeps_the_original_headers(kafka, topic, run_worker, headers, expected):
    kafka.send_messages(topic, [b"invalid"], headers=headers, partition=0)
    with run_worker():
        kafka.wait_until_consumed(topic, topic)
    (dead_letter,) = kafka.read_messages(f"{topic}.dead")
    *original_headers, reason, source = dead_letter.headers()
    assert original_headers == expected
    assert reason[0] == "feedloom.reason"
    assert b"not JSON" in reason[1]
    assert source == ("feedloom.source", f"{topic}/0/0".encode())


def test_offset_is_not_committed_until_its_dead_letter_is_delivered(kafka, topic, run_worker, monkeypatch):
    def fail_send(*_):
        raise StorageError("the topic is full")

    monkeypatch.setattr(DeadLetterProducer, "send", fail_send)
    kafka.send_messages(topic, [b"bad"])
    with run_worker() as worker:
        wait_until(lambda: get_metric(worker, "retries_total", to="kafka"))
    assert sum(kafka.get_committed_offsets(topic, topic)) == 0


def test_offsets_are_not_committed_and_lag_grows_while_redis_rejects_writes(kafka, topic, run_worker):
    def scrape_lag():
        text = build_opener(ProxyHandler({})).open(f"http://{HOST}:{port}/metrics").read().decode()
        (family,) = [f for f in text_string_to_metric_families(text) if f.name == "feedloom_worker_lag_records"]
        assert len(family.samples) == 4
        return sum(partition.value for partition in family.samples)

    events = make_events(500)
    port = find_free_port()
    with start_redis_server() as redis, run_worker(redis.url, metrics_address=(HOST, port)) as worker:
        redis.client.config_set("maxmemory", 1)
        kafka.send_messages(topic, events)
        wait_until(lambda: get_metric(worker, "retries_total", to="redis") >= 5)  # longer than the commit interval
        assert scrape_lag() == 500
        redis.client.config_set("maxmemory", 0)
        wait_until(lambda: scrape_lag() == 0)
        assert_recorded_once(redis.url, events)


def test_worker_stopped_while_redis_rejects_writes_commits_nothing(kafka, topic, run_worker, server):
    try:
        with run_worker() as worker:
            server.client.config_set("maxmemory", 1)
            kafka.send_messages(topic, make_events(50))
            wait_until(lambda: get_metric(worker, "retries_total", to="redis"))
    finally:
        server.client.config_set("maxmemory", 0)
    assert sum(kafka.get_committed_offsets(topic, topic)) == 0


def test_config_reload_applies_a_new_event_type_and_ignores_an_invalid_file(
    kafka, topic, run_worker, server, tmp_path, caplog
):
    config = tmp_path / "feed.toml"
    config.write_text("")
    with run_worker(config_path=str(config)) as worker:
        config.write_text("[events]\nwatch = 2\n")
        wait_until(lambda: "watch" in worker.engine.config.events)
        config.write_text("[events\n")
        wait_until(lambda: "keeping the previous configuration" in caplog.text)
        kafka.send_messages(topic, [{"user": "bob", "item": "a", "type": "watch"}])
        kafka.wait_until_consumed(topic, topic)
    with Engine(server.url) as engine:
        assert [event["type"] for event in engine.export_user("bob")["events"]] == ["watch"]


def test_event_type_added_during_retries_applies_to_the_backlog(kafka, topic, run_worker, tmp_path):
    (config := tmp_path / "feed.toml").write_text("")
    with start_redis_server() as redis, run_worker(redis.url, config_path=str(config)) as worker:
        redis.client.config_set("maxmemory", 1)
        kafka.send_messages(topic, [{"user": "bob", "item": "a"}])
        wait_until(lambda: get_metric(worker, "retries_total", to="redis"))
        config.write_text("[events]\nwatch = 2\n")
        wait_until(lambda: "watch" in worker.engine.config.events, seconds=15)
        kafka.send_messages(topic, [{"user": "bob", "item": "a", "type": "watch"}])
        redis.client.config_set("maxmemory", 0)
        kafka.wait_until_consumed(topic, topic)
        assert (get_metric(worker, "events_total"), get_metric(worker, "dead_letters_total")) == (2, 0)


def test_builds_are_scheduled_while_a_dead_letter_is_retried(kafka, topic, run_worker, monkeypatch):
    def fail_send(*_):
        raise StorageError("the topic is full")

    polled_engines = []
    monkeypatch.setattr(DeadLetterProducer, "send", fail_send)
    monkeypatch.setattr(BuildScheduler, "poll", lambda _, engine: polled_engines.append(engine))
    kafka.send_messages(topic, [b"bad"])
    with run_worker() as worker:
        wait_until(lambda: get_metric(worker, "retries_total", to="kafka"))
        polled_engines.clear()
        wait_until(lambda: polled_engines, seconds=15)
