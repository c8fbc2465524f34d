import pytest

from feedloom import Engine, Event
from feedloom.operations import examine
from feedloom.storage import inspection
from tests import sample_dataset
from tests.helpers import DAY, make_items, make_like_events
from tests.servers import SERVER_PATH, start_redis_server


@pytest.fixture
def private_server(clock):
    """A client of a server whose settings the test may change, and an engine on that server."""
    if SERVER_PATH is None:
        pytest.skip("redis-server is not on the PATH")
    with start_redis_server("--appendonly", "yes") as server, Engine(server.url, clock=clock) as engine:
        engine.add_items(make_items(3))
        engine.build()
        yield server.client, engine


def get_failed_checks(engine):
    return {finding.check: finding.level for finding in examine(engine).findings if finding.level != "ok"}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {}),
        ({"maxmemory": "1gb", "maxmemory-policy": "volatile-lru"}, {"eviction": "problem"}),
        ({"maxmemory-policy": "allkeys-lru"}, {"eviction": "warning"}),
        ({"maxmemory": "100kb"}, {"memory": "problem"}),
        ({"appendonly": "no"}, {"persistence": "problem"}),
        ({"appendonly": "no", "save": "60 1"}, {"persistence": "warning"}),
    ],
)
def test_settings_that_lose_data_are_reported(private_server, settings, expected):
    client, engine = private_server
    for setting in settings.items():
        client.config_set(*setting)
    assert get_failed_checks(engine) == expected
    assert examine(engine).healthy == ("problem" not in expected.values())


def test_build_is_stale_only_when_events_are_pending(private_server, clock):
    _, engine = private_server
    clock.now += 2 * DAY
    assert get_failed_checks(engine) == {}
    engine.record(make_like_events("ann", "p0"))
    assert get_failed_checks(engine) == {"neighbours": "warning"}
    engine.build()
    assert get_failed_checks(engine) == {}


def test_missing_keys_and_unconfigured_types_are_reported(private_server):
    client, engine = private_server
    with Engine(client, config={"events": {"wave": 1}}) as earlier:
        earlier.record([Event(user, "p0", "wave") for user in sample_dataset.USERS])
    client.delete(*client.keys("*:people"), *client.keys("*:build:*"))
    assert get_failed_checks(engine) == {"namespace": "problem", "neighbours": "problem", "event types": "warning"}


def test_server_that_denies_info_and_config_is_still_checked(private_server):
    client, engine = private_server
    client.execute_command("ACL SETUSER default -info -config -memory -time")
    assert get_failed_checks(engine) == {"server": "warning"}


def test_memory_by_index_sums_to_the_namespace_total(server, clock, monkeypatch):
    engine = sample_dataset.apply_writes(Engine(server.client, clock=clock))
    engine.record(Event(n, "p0") for n in range(3000))
    actual = sum(server.client.memory_usage(key, 0) for key in server.client.scan_iter())
    Engine(server.client, namespace="other").record(Event(n, "p0") for n in range(3000))
    changes = server.client.info("persistence")["rdb_changes_since_last_save"]
    report = examine(engine)
    assert server.client.info("persistence")["rdb_changes_since_last_save"] == changes
    assert sum(index["bytes"] for index in report.memory.values()) == pytest.approx(actual, rel=0.02)
    assert {"items", "exposure", "baskets", "neighbours and counts"} < set(report.memory)
    monkeypatch.setattr(inspection, "SAMPLE_SIZE", 2000)
    estimate = examine(engine)
    assert (report.sampled, estimate.sampled) == (False, True)
    assert estimate.memory[inspection.USER_DATA]["keys"] == pytest.approx(3040, rel=0.15)


def test_one_missing_user_document_is_reported(private_server):
    client, engine = private_server
    engine.record([Event(user, "p0") for user in sample_dataset.USERS])
    assert get_failed_checks(engine) == {}
    client.delete(client.keys("*:u:*")[0])
    assert get_failed_checks(engine) == {"namespace": "problem"}
