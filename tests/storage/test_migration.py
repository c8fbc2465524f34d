"""A format 1 namespace converts itself, whichever call comes first and wherever the conversion is interrupted."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from feedloom import AsyncEngine, Engine, Event, Item, StorageError
from feedloom.operations import restore
from feedloom.storage import migration
from feedloom.storage.generations import GenerationWriter
from feedloom.storage.keys import Keyspace, hash_user_id
from feedloom.storage.stamps import COUNTED
from tests.helpers import NOW, get_source_scores
from tests.storage.test_format import CONFIG, load_dump, open_engine_and_predictor

KEYS = Keyspace("feedloom")


@pytest.fixture(autouse=True)
def skip_wait_for_old_writers(monkeypatch):
    monkeypatch.setattr(migration, "FORMAT_CHECK_SECONDS", 0)


def round_counts(page):
    return {item: round(score, 3) for item, score in get_source_scores(page, "trending").items()}


def get_counts(engine):
    return round_counts(engine.feed(None, "trending", limit=200))


def truncate_steps(steps, count):
    """Run only the first `count` of `steps`, and lose the last one's reply."""
    reply = None
    for _ in range(count):
        reply = yield steps.send(reply)


@pytest.mark.parametrize("step_count", [2, 5, 9, 40, 101])
def test_interrupted_migration_resumes(server, step_count):
    expected = load_dump(server.client, 1)["answers"]["counts"]
    engine, _ = open_engine_and_predictor(server.client)
    engine.executor.run(truncate_steps(migration.migrate_namespace(KEYS, b"1"), step_count))
    assert server.client.get(KEYS.format_key).startswith(b"2-migrating-")  # 0.2.1 refuses any marker but "1"
    assert get_counts(engine) == expected
    assert server.client.get(KEYS.format_key) == b"2"


def test_concurrent_and_stale_migrations_count_each_event_once(server):
    expected = load_dump(server.client, 1)["answers"]["counts"]
    engines = [open_engine_and_predictor(server.client)[0] for _ in range(3)]
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(get_counts, engines)) == [expected] * 3
    engines[0].record([Event("newcomer", "p40", "like", NOW)])
    engines[1].executor.run(migration.migrate_namespace(KEYS, b"2-migrating-0"))
    assert get_counts(open_engine_and_predictor(server.client)[0]) == expected | {"p40": expected["p40"] + 3}


def test_async_engine_migrates(server):
    async def fetch_counts():
        async with AsyncEngine(server.url, config=CONFIG, clock=lambda: NOW) as engine:
            return round_counts(await engine.feed(None, "trending", limit=200))

    expected = load_dump(server.client, 1)["answers"]["counts"]
    assert asyncio.run(fetch_counts()) == expected


def test_first_write_raises_the_format_and_revokes_a_running_build(server):
    load_dump(server.client, 1)
    engine = open_engine_and_predictor(server.client)[0]
    writer = GenerationWriter(KEYS)
    assert engine.executor.run(writer.acquire_lease(False))
    engine.follow("u1", "u2")
    assert server.client.get(KEYS.format_key) == b"2"
    with pytest.raises(StorageError, match="another builder took over"):
        engine.executor.run(writer.publish(engine.executor.run(writer.read_manifest())))


def test_vote_that_format_1_ignored_counts_after_migration(server):
    engine = Engine(server.client, config=CONFIG, clock=lambda: NOW)
    engine.add_items([Item("p0")])
    engine.record(Event("ann", "p0", kind, NOW - age) for kind, age in [("like", 2), ("dislike", 1), ("like", 0)])
    key = KEYS.get_user_key(hash_user_id("ann"), "u")
    expected = server.client.hget(key, "e")
    events = np.frombuffer(expected, np.int64).copy()
    events[-1] &= ~COUNTED  # format 1 counted only the first like
    server.client.hset(key, "e", events.tobytes())
    server.client.set(KEYS.format_key, 1)
    assert get_counts(engine) == {"p0": 3}
    assert server.client.hget(key, "e") == expected


def test_unknown_manifest_and_profile_keys_are_ignored(client):
    engine, _ = open_engine_and_predictor(client)
    engine.record([Event("ann", "p0", "like", NOW)])
    engine.build()
    key = GenerationWriter(KEYS).get_shard_key(client.get(KEYS.generation_key).decode(), 0)
    manifest = json.loads(client.hget(key, "manifest"))
    manifest["unknown"] = manifest["profile"]["unknown"] = 1
    client.hset(key, "manifest", json.dumps(manifest))
    assert get_counts(open_engine_and_predictor(client)[0]) == {"p0": 3}


def test_export_of_version_1_restores(client):
    """Release 0.2.1 wrote `export1`: ann's 3 views and changed vote, bob's undone like, and the author's comment."""
    engine, _ = open_engine_and_predictor(client)
    restore(engine, Path(__file__).parent / "export1")
    assert get_counts(engine) == {"p0": 3}
    engine.record([Event("bob", "p0", "like", NOW)])
    engine.build()
    assert get_counts(engine) == {"p0": 3}
    assert len(engine.export_user("ann")["events"]) == 5
