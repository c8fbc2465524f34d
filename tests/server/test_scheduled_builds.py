"""`feedloom serve` builds when a build is due."""

import time

import httpx2
import pytest

from feedloom import Engine, Event
from feedloom.cli import main
from feedloom.engine.build_scheduler import POLL_SECONDS, get_build_status
from feedloom.server import runner
from tests.server.live_server import get_metric_value, run_server_process
from tests.servers import wait_until

BLOCKING_PLUGIN = """
import time
from pathlib import Path

import numpy as np

from feedloom.plugins import Artifact, Nominator, register


class BlockingArtifact(Artifact):
    name: str = "blocking"

    def build(self, dataset):
        marker = Path(__file__).with_name("building")
        marker.touch()
        deadline = time.monotonic() + 300
        while marker.exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        return {"values": np.zeros(1)}


@register("blocking")
class BlockingNominator(Nominator):
    def list_artifacts(self):
        return [BlockingArtifact()]

    def nominate(self, context):
        return {}
"""


@pytest.mark.parametrize("worker_count", [None, 2], ids=["memory", "redis"])
def test_new_namespace_gets_neighbours_without_a_build_call(server, worker_count):
    options = ("--redis", server.url, "--workers", worker_count) if worker_count else ("--redis", "memory://")
    with (
        run_server_process("serve", *options) as (process, url),
        httpx2.Client(base_url=url, trust_env=False, timeout=60) as client,
    ):

        def get_similar_ids():
            entries = client.post("/v1/feed", json={"user": "bob", "peek": True}).json()["entries"]
            return [entry["id"] for entry in entries if "item_similarity" in entry["sources"]]

        client.post("/v1/items", json=[{"id": item} for item in "abc"])
        wait_until(lambda: get_metric_value(client, "builds_total", outcome="built"), seconds=300)
        pairs = [("ann", "a"), ("ann", "b"), ("bob", "a")]
        client.post("/v1/events", json=[{"user": user, "item": item, "type": "like"} for user, item in pairs])
        assert wait_until(get_similar_ids, seconds=300) == ["b"]
        assert get_metric_value(client, "builds_total", outcome="failed") == 0
        process.terminate()
        assert process.wait(60) == 0


@pytest.mark.parametrize("is_in_memory", [True, False], ids=["memory", "redis"])
def test_requests_complete_during_a_build(server, tmp_path, is_in_memory):
    (tmp_path / "blocking_plugin.py").write_text(BLOCKING_PLUGIN)
    (tmp_path / "feed.toml").write_text("[surfaces.home]\nnominators = { fresh = {}, blocking = {} }")
    options = "--redis", "memory://" if is_in_memory else server.url, "--config", tmp_path / "feed.toml"
    with (
        run_server_process("serve", *options, path=tmp_path, FEEDLOOM_PLUGINS="blocking_plugin") as (_, url),
        httpx2.Client(base_url=url, trust_env=False, timeout=60) as client,
    ):
        client.post("/v1/items", json=[{"id": "earlier"}]).raise_for_status()
        wait_until((tmp_path / "building").exists, seconds=300)
        client.post("/v1/items", json=[{"id": "later"}]).raise_for_status()
        client.post("/v1/events", json=[{"user": "ann", "item": "earlier", "type": "like"}]).raise_for_status()
        assert [entry["id"] for entry in client.post("/v1/feed", json={"user": "ann"}).json()["entries"]] == ["later"]
        assert get_metric_value(client, "builds_total") == 0
        (tmp_path / "building").unlink()
        wait_until(lambda: get_metric_value(client, "builds_total", outcome="built"), seconds=300)


def test_no_build_leaves_a_due_build_unclaimed(server):
    with Engine(server.url) as engine:
        engine.record([Event("ann", "a", "like")])
        with run_server_process("serve", "--redis", server.url, "--no-build"):
            time.sleep(2 * POLL_SECONDS)  # a scheduler would claim the build at its first poll
            assert not server.client.exists(engine.service.runtime.keys.shared_prefix + "build-claim")
        assert engine.executor.run(get_build_status(engine.service.runtime, 600)) == (0, True)


@pytest.mark.parametrize(("options", "expected"), [([], 600), (["--build-every", "90s"], 90), (["--no-build"], None)])
def test_options_set_the_build_interval(monkeypatch, options, expected):
    intervals = []
    monkeypatch.setattr(runner, "run_server", lambda settings: intervals.append(settings.build_every))
    assert main(["serve", "--redis", "memory://", *options]) == 0
    assert intervals == [expected]
