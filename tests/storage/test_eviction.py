"""A Redis that can evict source data is refused, unless the caller opts out."""

import json
import math
import time

import pytest
import redis
from starlette.testclient import TestClient

from feedloom import ConfigError, Engine, Item, Matrix, Predictor, StorageError
from feedloom.cli import main
from feedloom.operations import examine, export
from feedloom.server import create_app
from feedloom.server.settings import ServerSettings
from feedloom.storage import eviction
from feedloom.storage.backoff import Backoff
from feedloom.storage.executor import RedisExecutor
from tests.servers import HOST, start_redis_server

MEMORY_LIMIT = "--maxmemory", "1gb"


@pytest.fixture
def evicting_server(exit_stack):
    """A server with the policy allkeys-lru, which holds the item p1."""
    server = exit_stack.enter_context(start_redis_server(*MEMORY_LIMIT, "--maxmemory-policy", "allkeys-lru"))
    with Engine(server.url, allow_eviction=True) as engine:
        engine.add_items([Item("p1", created=0)])
    return server


@pytest.fixture
def check_every_batch(monkeypatch):
    monkeypatch.setattr(eviction, "CHECK_INTERVAL_SECONDS", 0)


@pytest.mark.parametrize("policy", ["allkeys-lru", "allkeys-lfu", "allkeys-random"])
def test_reads_and_writes_are_refused_before_any_key_is_written(exit_stack, open_engine, policy):
    server = exit_stack.enter_context(start_redis_server(*MEMORY_LIMIT, "--maxmemory-policy", policy))
    engine = open_engine(server.url)
    for call in (lambda: engine.block("bob", "ann"), lambda: engine.feed("bob"), lambda: engine.get_items(["p1"])):
        with pytest.raises(StorageError, match=f"{policy}.*allow_eviction"):
            call()
    assert server.client.dbsize() == 0


@pytest.mark.parametrize(
    "options", [(*MEMORY_LIMIT, "--maxmemory-policy", "volatile-lru"), ("--maxmemory-policy", "allkeys-lru")]
)
def test_settings_that_cannot_evict_source_data_are_accepted(exit_stack, open_engine, options):
    engine = open_engine(exit_stack.enter_context(start_redis_server(*options)).url)
    engine.add_items([Item("p1")])
    assert engine.feed("bob").ids == ["p1"]


def test_url_option_and_argument_opt_out(evicting_server, open_engine):
    def create_client(module):
        return module.Redis(host=HOST, port=evicting_server.port)

    assert open_engine(evicting_server.url + "?allow_eviction=true&socket_timeout=9").get_items(["p1"])
    assert open_engine(create_client, allow_eviction=True).get_items(["p1"])
    for target in (create_client, evicting_server.url + "?allow_eviction=false"):
        with pytest.raises(StorageError, match="allkeys-lru"):
            open_engine(target).get_items(["p1"])
    with pytest.raises(ConfigError, match="allow_eviction"):
        open_engine(evicting_server.url, allow_eviction="false")


def test_predictor_is_refused_unless_it_opts_out(evicting_server):
    matrices = {"users": Matrix()}
    with Predictor(evicting_server.url, matrices=matrices) as predictor:
        with pytest.raises(StorageError, match="allkeys-lru"):
            predictor.add_to_matrix("users", "ann", "a", "b")
        with pytest.raises(StorageError, match="allkeys-lru"):
            predictor.similarities_for("a")
    with Predictor(evicting_server.client, matrices=matrices, allow_eviction=True) as predictor:
        predictor.add_to_matrix("users", "ann", "a", "b")
        assert sorted(predictor.all_items()) == ["a", "b"]


def test_cli_refuses_but_doctor_and_export_work(evicting_server, tmp_path, capsys):
    url = evicting_server.url
    assert main(["build", "--redis", url]) == 1
    assert "allkeys-lru" in capsys.readouterr().err
    assert main(["doctor", "--json", "--redis", url]) == 1
    assert "allkeys-lru" in repr(json.loads(capsys.readouterr().out)["findings"])
    assert not main(["export", "--redis", url, "--out", str(tmp_path / "backup")])
    assert not main(["build", "--redis", url + "?allow_eviction=true"])


def test_engine_stays_refused_after_examine_and_export(evicting_server, tmp_path):
    with Engine(evicting_server.url) as engine:
        assert not examine(engine).healthy
        assert export(engine, tmp_path)["items"] == 1
        with pytest.raises(StorageError, match="allkeys-lru"):
            engine.feed("bob")


@pytest.mark.parametrize(("query", "expected_status"), [("", 503), ("?allow_eviction=true", 200)])
def test_server_is_not_ready_unless_it_opts_out(evicting_server, query, expected_status):
    with TestClient(create_app(ServerSettings(redis=evicting_server.url + query)), "http://localhost") as client:
        assert client.get("/readyz").status_code == expected_status
        assert client.post("/v1/feed", json={"user": "bob"}).status_code == expected_status


def test_policy_change_is_detected_and_reverted(exit_stack, open_engine):
    server = exit_stack.enter_context(start_redis_server(*MEMORY_LIMIT))
    engine = open_engine(server.url)
    engine.add_items([Item("p1")])
    server.client.config_set("maxmemory-policy", "allkeys-lfu")
    time.sleep(eviction.CHECK_INTERVAL_SECONDS)
    for _ in range(2):
        with pytest.raises(StorageError, match="allkeys-lfu"):
            engine.feed("bob")
    server.client.config_set("maxmemory-policy", "noeviction")
    assert engine.feed("bob").ids == ["p1"]


def test_check_adds_no_round_trip_to_a_warm_feed(server, clock, check_every_batch):
    writes = []

    class RecordingConnection(redis.Connection):
        def send_packed_command(self, command, *arguments, **options):
            writes.append(b"".join(command))
            super().send_packed_command(command, *arguments, **options)

    pool = redis.ConnectionPool.from_url(server.url, connection_class=RecordingConnection)
    with Engine(redis.Redis(connection_pool=pool), clock=clock) as engine:
        engine.add_items([Item("p1")])
        engine.feed("ann")
        writes.clear()
        assert engine.feed("bob").ids == ["p1"]
    assert [b"\r\nINFO\r\n" in write for write in writes] == [True, True]


def test_policy_is_queried_once_per_interval(server, monkeypatch):
    monkeypatch.setattr(eviction, "CHECK_INTERVAL_SECONDS", math.inf)
    server.client.config_resetstat()
    executor = RedisExecutor(server.client)
    assert [executor.send([("INCR", "count")]) for _ in range(3)] == [[1], [2], [3]]
    assert server.client.info("commandstats")["cmdstat_info"]["calls"] == 1


@pytest.mark.parametrize("denied", ["info", "config"])
@pytest.mark.parametrize("protocol", [2, 3])
def test_either_query_suffices(evicting_server, open_engine, denied, protocol):
    evicting_server.client.execute_command("ACL", "SETUSER", "default", f"-{denied}")
    with pytest.raises(StorageError, match="allkeys-lru"):
        open_engine(f"{evicting_server.url}?protocol={protocol}").feed("bob")


def test_server_without_either_query_is_accepted_with_one_warning(exit_stack, open_engine, caplog, monkeypatch):
    monkeypatch.setattr(eviction, "CHECK_BACKOFF", Backoff(initial_seconds=0, max_seconds=0))
    server = exit_stack.enter_context(
        start_redis_server("--rename-command", "INFO", "", "--rename-command", "CONFIG", "")
    )
    engine = open_engine(server.url)
    engine.add_items([Item("p1")])
    assert engine.feed("bob").ids == ["p1"]
    assert caplog.text.count("maxmemory-policy") == 1


@pytest.mark.servers
@pytest.mark.parametrize("node_index", range(3))
def test_any_cluster_primary_causes_refusal(cluster, exit_stack, open_engine, check_every_batch, node_index):
    running_engine = open_engine(cluster.url)
    running_engine.add_items([Item("p1")])
    node = cluster.nodes[node_index]
    exit_stack.callback(node.client.config_set, "maxmemory", 0, "maxmemory-policy", "noeviction")
    node.client.config_set("maxmemory", "1gb", "maxmemory-policy", "allkeys-lru")
    for engine in (running_engine, open_engine(cluster.url)):
        with pytest.raises(StorageError, match=f"{node.port} has maxmemory-policy allkeys-lru"):
            engine.get_items(["p1"])
    assert open_engine(cluster.url + "?allow_eviction=true").get_items(["p1"])


@pytest.mark.servers
def test_unresponsive_primary_does_not_fail_calls_to_other_primaries(cluster, open_engine, check_every_batch):
    engine = open_engine(cluster.url + "?socket_timeout=0.5")
    engine.add_items([Item("p1")])
    catalogue_node = cluster.get_slot_owner(cluster.client.keyslot("{c}"))
    with next(node for node in cluster.nodes if node is not catalogue_node).suspend_process():
        assert engine.get_items(["p1"])
        assert engine.get_items(["p1"])
