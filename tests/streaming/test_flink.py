"""The Flink job: its functions against an in-process server, and with -m servers the whole job on a mini-cluster."""

import json
import subprocess
import time

import pytest

from feedloom.server import ServerSettings, create_app
from flink import job
from tests.kafka import JAAS_CONFIG, run_flink_job
from tests.server.live_server import serve_in_thread
from tests.servers import wait_until
from tests.streaming.sample_messages import (
    INVALID_MESSAGES,
    assert_dead_letters,
    assert_recorded_once,
    make_events,
    mix_with_invalid_messages,
)

API_KEY = "a-key-for-the-tests"
SASL_PROPERTIES = "security.protocol=SASL_PLAINTEXT\nsasl.mechanism=PLAIN\n"


@pytest.fixture
def url(server, monkeypatch):
    monkeypatch.setenv("FEEDLOOM_API_KEY", API_KEY)
    # A build rounds event times, so its counters would differ from those of the reference namespace.
    with serve_in_thread(create_app(ServerSettings(server.url, api_keys=[API_KEY], build_every=None))) as url:
        yield url


def test_invalid_messages_get_reasons_and_valid_ones_are_recorded(url, server):
    values = mix_with_invalid_messages(events := make_events(300))
    reasons = dict(zip(values, job.deliver_messages(url, values, [1_700_000_000_000] * len(values)), strict=True))
    assert {value for value, reason in reasons.items() if reason} == set(INVALID_MESSAGES)
    assert all(substring in reasons[value] for value, substring in INVALID_MESSAGES.items())
    assert_recorded_once(server.url, events)


def test_batch_too_large_for_the_server_is_split(url, engine):
    oversized_value = json.dumps({"user": "bob", "item": "x" * (9 << 20)}).encode()
    assert job.deliver_messages(url, [b'{"user": "bob", "item": "a"}', oversized_value], [1500, 1500]) == [
        None,
        "the message is too large",
    ]
    assert engine.export_user("bob")["events"] == [{"item": "a", "type": "view", "time": 1.5}]


@pytest.mark.parametrize(("path", "key", "status"), [("", "the-wrong-key-entirely", 401), ("/elsewhere", API_KEY, 404)])
def test_configuration_error_raises_instead_of_rejecting_messages(url, monkeypatch, path, key, status):
    monkeypatch.setenv("FEEDLOOM_API_KEY", key)
    monkeypatch.setattr(job, "RETRY_TIMEOUT_SECONDS", 0)
    with pytest.raises(job.JobError, match=f"HTTP status {status}"):
        job.deliver_messages(url + path, [b'{"user": "bob", "item": "a"}'], [0])


def test_null_type_is_a_view_and_rfc_3339_letters_may_be_lower_case(url, engine):
    value = b'{"user": "bob", "item": "a", "type": null, "time": "2023-11-14t22:13:20z"}'
    assert job.deliver_messages(url, [value], [0]) == [None]
    assert engine.export_user("bob")["events"] == [{"item": "a", "type": "view", "time": 1700000000}]


def test_dead_letter_headers_omit_oversized_ones_and_replace_an_earlier_reason():
    original_headers = {"large": b"x" * 999_000, "trace-id": b"7", "feedloom.reason": b"old"}
    expected = {"trace-id": b"7", "feedloom.reason": b"new", "feedloom.source": b"events/0/1"}
    assert job.build_dead_letter_headers(original_headers, "new", "events/0/1") == expected


def test_kafka_class_names_are_shaded_once_and_passwords_are_unchanged():
    properties = {
        "sasl.jaas.config": 'org.apache.kafka.Login required password="org.apache.kafka.x";',
        "sasl.login.callback.handler.class": "org.apache.kafka.Handler",
        "interceptor.classes": "com.example.First, org.apache.kafka.Second",
        "ssl.key.password": "org.apache.kafka.x",
    }
    prefix = "org.apache.flink.kafka.shaded."
    expected = {
        "sasl.jaas.config": f'{prefix}org.apache.kafka.Login required password="org.apache.kafka.x";',
        "sasl.login.callback.handler.class": f"{prefix}org.apache.kafka.Handler",
        "interceptor.classes": f"com.example.First, {prefix}org.apache.kafka.Second",
        "ssl.key.password": "org.apache.kafka.x",
    }
    assert job.shade_class_names(properties) == expected
    assert job.shade_class_names(expected) == expected


@pytest.mark.servers
@pytest.mark.parametrize(
    ("jaas_config", "expected"),
    [
        ("com.example.AbsentLogin required;", "No LoginModule found for com.example.AbsentLogin"),
        ("com.example.Login required password=a hunter2;", "Value not specified for key '[redacted]'"),
    ],
)
def test_sasl_error_reports_its_root_cause_without_secrets(broker, url, tmp_path, jaas_config, expected):
    properties = tmp_path / "kafka.properties"
    properties.write_text(f"{SASL_PROPERTIES}sasl.jaas.config={jaas_config}")
    arguments = "--server", url, "--kafka", broker.sasl_address, "--topic", "events", "--kafka-config", properties
    with run_flink_job(*arguments, stderr=subprocess.PIPE, text=True) as process:
        _, stderr = process.communicate(timeout=300)
    assert process.returncode == 1
    assert expected in stderr
    assert "hunter2" not in stderr


@pytest.mark.servers
@pytest.mark.parametrize("kafka", ["broker"], indirect=True)
def test_job_commits_only_recorded_events_and_resumes_after_a_kill(kafka, topic, url, server, engine, tmp_path):
    def run_job():
        options = "--topic", topic, "--group", topic, "--checkpoint-every", "0.2", "--kafka-config", properties
        return run_flink_job("--server", url, "--kafka", kafka.sasl_address, *options)

    properties = tmp_path / "kafka.properties"
    properties.write_text(f"fetch.max.wait.ms=50\n{SASL_PROPERTIES}sasl.jaas.config={JAAS_CONFIG}")
    events = make_events(3000)
    timestamp_ms = int(time.time()) * 1000 - 123  # recent, or the broker's retention would delete it
    kafka.send_messages(topic, mix_with_invalid_messages(events[:2000]), key="one partition", headers={"trace-id": "7"})
    kafka.send_messages(topic, [{"user": "bob", "item": "p1"}], timestamp=timestamp_ms)
    try:
        with run_job() as process:
            wait_until(lambda: process.poll() is not None or engine.is_known("bob"), seconds=300)
            assert process.poll() is None
            kafka.wait_until_consumed(topic, topic)
            committed_offsets = kafka.get_end_offsets(topic)
            server.client.config_resetstat()
            server.client.config_set("maxmemory", 1)
            kafka.send_messages(topic, events[1500:])
            wait_until(lambda: "errorstat_OOM" in server.client.info("errorstats"))
            time.sleep(1.5)  # several checkpoint intervals
            assert kafka.get_committed_offsets(topic, topic) == committed_offsets
    finally:
        server.client.config_set("maxmemory", 0)
    with run_job():
        kafka.wait_until_consumed(topic, topic, 300)
    assert_recorded_once(
        server.url, [*events, {"user": "bob", "item": "p1", "type": "view", "time": timestamp_ms / 1000}]
    )
    assert_dead_letters(kafka, topic)
