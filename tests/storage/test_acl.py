"""The ACL user in the manual can run every operation, and cannot touch other keys."""

import re
from pathlib import Path

import pytest
import redis

from feedloom import Engine, Matrix, Predictor
from feedloom.operations import examine, export, restore
from tests import sample_dataset
from tests.servers import HOST

MANUAL = Path(__file__).parents[2] / "docs" / "operations.md"


@pytest.fixture(params=["server", pytest.param("cluster", marks=pytest.mark.servers)])
def restricted_url(request, exit_stack):
    """A URL for the documented user. The test fails if Redis denies that user anything but CONFIG GET."""
    store = request.getfixturevalue(request.param)
    nodes = getattr(store, "nodes", [store])
    (command,) = re.findall(r"^ACL SETUSER feedloom .*", MANUAL.read_text(encoding="utf-8"), re.MULTILINE)
    for node in nodes:
        node.client.execute_command(*command.split())
        node.client.acl_log_reset()
        node.client.script_flush()
        exit_stack.callback(node.client.acl_deluser, "feedloom")
    yield store.url.replace("://", "://feedloom:PASSWORD@")
    assert {entry["object"] for node in nodes for entry in node.client.acl_log(128)} <= {"config|get"}


def test_engine_scenario_is_permitted(expected_results, restricted_url, open_engine):
    assert sample_dataset.run_scenario(open_engine(restricted_url)) == expected_results


def test_doctor_export_restore_and_retention_are_permitted(restricted_url, clock, tmp_path):
    with Engine(restricted_url, clock=clock) as source, Engine(restricted_url, namespace="copy", clock=clock) as copy:
        sample_dataset.apply_writes(source)
        assert source.feed("u1", request_id="r").ids == source.feed("u1", request_id="r").ids
        source.reset_exposure("u1")
        report = examine(source)
        assert report.memory["items"]["bytes"] > 0
        assert {finding.level for finding in report.findings if finding.check == "eviction"} == {"ok"}
        export(source, tmp_path)
        restore(copy, tmp_path)
        assert sample_dataset.read_user_data(copy) == sample_dataset.read_user_data(source)
        copy.reload({"retention": {"events": "1d", "items": "1d"}})
        clock.now += 10 * 86400
        copy.build()
        assert copy.export_user("u1")["events"] == []


def test_predictor_is_permitted(restricted_url):
    with Predictor(restricted_url, matrices={"users": Matrix()}) as predictor:
        predictor.add_pairs("users", [("ann", "a"), ("ann", "b"), ("ann", "c"), ("bob", "a")], process=True)
        predictor.delete_item("c")
        predictor.process()
        assert predictor.predictions_for("bob", matrix_label="users") == ["b"]
        predictor.clean()
        assert predictor.all_items() == []


@pytest.mark.parametrize("restricted_url", ["server"], indirect=True)
def test_other_keys_and_administration_are_denied(restricted_url, server):
    with redis.Redis(HOST, server.port, username="feedloom", password="PASSWORD") as client:
        for command in (["GET", "session:1"], ["FLUSHALL"], ["CONFIG", "SET", "maxmemory", 0]):
            with pytest.raises(redis.exceptions.NoPermissionError):
                client.execute_command(*command)
    server.client.acl_log_reset()
