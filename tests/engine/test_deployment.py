"""Deploying and rolling back configurations, and following them."""

import asyncio
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import model_validator

from feedloom import AsyncEngine, ConfigError, Engine, Event, InputError
from feedloom.components import registry
from feedloom.engine import deployment_follower
from feedloom.engine.compiled_config import compile_config
from feedloom.models.model_file import RankerModel
from feedloom.plugins import Nominator, register
from feedloom.storage.deployments import MAX_HISTORY_LENGTH, DeploymentStore
from tests.helpers import make_items, make_like_events
from tests.servers import wait_until

BUILTIN_VERSION = compile_config().version


def make_config(limit, **tables):
    return {"surfaces": {"latest": {"nominators": {"fresh": {"limit": limit}}}}, **tables}


def get_version(engine):
    return engine.feed("bob", peek=True).config_version


def make_check_due(engine, overdue_seconds=30):
    engine.service.follower.next_check_time = deployment_follower.monotonic() - overdue_seconds


@pytest.fixture
def plugin_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registry", dict(registry._registry))
    return registry._registry


def test_engines_without_a_configuration_follow_deploy_and_rollback(make_engine):
    deployer = make_engine()
    follower = make_engine()
    configured = make_engine({})
    deployer.add_items(make_items(5))
    assert get_version(follower) == BUILTIN_VERSION
    first = deployer.deploy(make_config(1))
    assert make_engine().feed("bob", "latest", peek=True).ids == ["p0"]
    second = deployer.deploy(make_config(2))
    assert deployer.deploy(make_config(2)) == second
    assert [deployment.version for deployment in follower.list_deployments()] == [second, first]
    for expected, next_version in [(second, first), (first, None)]:
        make_check_due(follower)
        assert get_version(deployer) == get_version(follower) == expected
        assert deployer.rollback() == next_version
    make_check_due(follower)
    assert get_version(follower) == get_version(configured) == BUILTIN_VERSION
    with pytest.raises(InputError, match="no deployment to roll back"):
        deployer.rollback()


def test_reload_with_a_configuration_stops_following(make_engine):
    engine = make_engine()
    engine.reload(make_config(1))
    version = get_version(engine)
    assert engine.deploy(make_config(2)) != version == get_version(engine)


def test_model_is_served_without_its_file_and_stored_in_small_values(make_engine, client, tmp_path):
    trees = [{"splits": [], "leaves": [0.0]}]
    model = {"sources": [os.urandom(1_500_000).hex()], "custom": [], "features": [], "trees": trees}
    (tmp_path / "model.json").write_text(RankerModel.model_validate_json(json.dumps(model)).model_dump_json())
    (path := tmp_path / "feed.toml").write_text('[surfaces.home]\nranker = { kind = "learned", model = "model.json" }')
    local_version = compile_config(path).version
    assert make_engine({}).deploy(path) == local_version
    (tmp_path / "model.json").unlink()
    follower = make_engine()
    assert get_version(follower) == local_version == compile_config(follower.get_deployed_config()).version
    (key,) = client.scan_iter("*:bundle:*")
    assert client.ttl(key) == -1
    assert client.hlen(key) > 1
    assert max(map(len, client.hvals(key))) < 1_000_000


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (make_config(0), "limit"),
        (None, "not None"),
        ({"surfaces": {"home": {"ranker": {"kind": "learned", "model": "missing.json"}}}}, "cannot read the model"),
    ],
)
def test_invalid_configuration_stores_nothing(make_engine, client, config, message):
    with pytest.raises(ConfigError, match=message):
        make_engine().deploy(config)
    assert not list(client.scan_iter())


def test_option_that_is_not_data_is_rejected(make_engine, plugin_registry):
    @register("custom")
    class CustomNominator(Nominator):
        function: object

        def nominate(self, context):
            return {}

    with pytest.raises(ConfigError, match="holds only strings, numbers"):
        make_engine().deploy({"surfaces": {"home": {"nominators": {"custom": {"function": print}}}}})


def test_writer_accepts_a_deployed_event_type_at_once(make_engine):
    writer = make_engine()
    writer.record(make_like_events("ann", "p0"))
    make_engine().deploy({"events": {"upvote": 2}})
    writer.record([Event("ann", "p1", "upvote")])
    assert {event["type"] for event in writer.export_user("ann")["events"]} == {"like", "upvote"}


def test_builder_follows_and_forgets_the_deployed_weights(make_engine):
    builder = make_engine()
    builder.record(make_like_events("ann", "p0"))
    deployer = make_engine()
    deployer.deploy({"events": {"like": 9}})
    deployer.record(make_like_events("bob", "p0"))
    for expected_weight in (9, 3):
        builder.build()
        builder.warm()
        assert builder.service.runtime.replica.view.manifest.settings["event_weights"]["like"] == expected_weight
        if expected_weight == 9:
            deployer.rollback()


def test_process_without_a_plugin_keeps_the_previous_version(make_engine, plugin_registry, caplog, clock):
    @register("custom")
    class CustomNominator(Nominator):
        def nominate(self, context):
            return {}

    follower = make_engine()
    follower.record(make_like_events("ann", "p0", time=clock() - 7200))
    previous = follower.deploy({"retention": {"events": "1h"}})
    current = make_engine({}).deploy({"surfaces": {"home": {"nominators": {"custom": {}}}}})
    del plugin_registry["nominator", "custom"]
    follower.reload()
    assert get_version(follower) == get_version(make_engine()) == previous
    assert f"Cannot load the deployed version {current}, so keeping {previous}" in caplog.text
    assert "there is no nominator 'custom'" in caplog.text
    follower.build()  # must not apply the retention that the current version removed
    assert follower.export_user("ann")["events"]
    register("custom")(CustomNominator)
    follower.service.follower._retry_time = 0
    follower.reload()
    assert get_version(follower) == current


def test_history_is_bounded(make_engine, client):
    engine = make_engine({})
    versions = [engine.deploy(make_config(limit)) for limit in range(1, MAX_HISTORY_LENGTH + 3)]
    assert sum(client.ttl(key) == -1 for key in client.scan_iter("*:bundle:*")) == MAX_HISTORY_LENGTH
    assert [engine.rollback() for _ in range(MAX_HISTORY_LENGTH - 1)] == versions[-2:1:-1]
    with pytest.raises(InputError, match="no longer stored"):
        engine.rollback()


def test_concurrent_calls_each_apply_once(make_engine):
    engine = make_engine({})
    with ThreadPoolExecutor(6) as pool:
        versions = list(pool.map(lambda limit: engine.deploy(make_config(limit)), range(1, 7)))
        history = [deployment.version for deployment in engine.list_deployments()]
        assert sorted(history) == sorted(versions)
        assert set(pool.map(lambda _: engine.rollback(), range(4))) == set(history[1:5])
    with pytest.raises(InputError, match=f"but the deployed version is '{history[4]}'"):
        engine.rollback(expected_version=history[0])
    with pytest.raises(InputError, match="expected_version is ''"):
        engine.deploy(make_config(9), expected_version="")
    assert get_version(make_engine()) == history[4]


def test_resent_rollback_applies_once(make_engine, monkeypatch):
    engine = make_engine({})
    versions = [engine.deploy(make_config(limit)) for limit in (1, 2, 3)]
    send = engine.executor.send
    monkeypatch.setattr(engine.executor, "send", lambda batch: [send(batch), send(batch)][1])
    assert engine.rollback() == versions[1] == engine.list_deployments()[0].version


def test_due_check_adds_no_round_trip_to_a_feed(make_engine, monkeypatch):
    engine = make_engine()
    engine.add_items(make_items(50))
    engine.deploy(make_config(5))
    engine.feed("bob", "latest")
    batches = []
    send = engine.executor.send
    monkeypatch.setattr(engine.executor, "send", lambda batch: batches.append(batch) or send(batch))
    make_check_due(engine)
    engine.feed("bob", "latest")
    assert len(batches) == 2
    assert DeploymentStore(engine.service.runtime.keys).version_command in batches[0]


@pytest.mark.parametrize("is_async", [False, True])
def test_busy_engine_serves_the_previous_version_during_a_slow_load(server, plugin_registry, is_async):
    can_load = threading.Event()

    @register("slow")
    class SlowNominator(Nominator):
        @model_validator(mode="after")
        def wait_for_test(self):
            assert can_load.wait(30)
            return self

        def nominate(self, context):
            return {}

    with asyncio.Runner() as runner, Engine(server.url, config={}) as deployer:
        engine = AsyncEngine(server.url) if is_async else Engine(server.url)
        run = runner.run if is_async else lambda result: result
        run(engine.warm())
        can_load.set()
        version = deployer.deploy({"events": {"like": 9}, "surfaces": {"home": {"nominators": {"slow": {}}}}})
        can_load.clear()
        for _ in range(2):
            make_check_due(engine, overdue_seconds=0)
            assert run(engine.feed("bob")).config_version == BUILTIN_VERSION
        can_load.set()
        wait_until(lambda: run(engine.feed("bob")).config_version == version)
        run(engine.close())
