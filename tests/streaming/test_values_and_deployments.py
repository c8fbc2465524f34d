"""Event values from Kafka and the Flink job, and a worker that follows deployments."""

import json

from feedloom.server import ServerSettings, create_app
from flink import job
from tests.server.live_server import serve_in_thread

MESSAGES = [
    {"user": "bob", "item": "a", "type": "watch", "time": 1e9, "value": 0.1 + 0.2},
    {"user": "bob", "item": "b", "type": "watch", "time": 1e9, "value": "long"},
]


def list_values(engine):
    return [event["value"] for event in engine.export_user("bob")["events"]]


def test_worker_records_values_of_a_type_that_was_just_deployed(kafka, topic, run_worker, engine):
    with run_worker():
        engine.deploy({"events": {"watch": 1}})
        kafka.send_messages(topic, MESSAGES)
        kafka.wait_until_consumed(topic, topic)
    assert list_values(engine) == [0.1 + 0.2]


def test_flink_job_forwards_values(server, engine):
    engine.deploy({"events": {"watch": 1}})
    with serve_in_thread(create_app(ServerSettings(server.url, build_every=None))) as url:
        reasons = job.deliver_messages(url, [json.dumps(message).encode() for message in MESSAGES], [0, 0])
    assert reasons[0] is None
    assert reasons[1].startswith("value")
    assert list_values(engine) == [0.1 + 0.2]
