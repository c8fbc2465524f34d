"""Redis loses data under a running engine, whose replica must never make it serve the wrong item."""

import random

import pytest

from feedloom import Engine, Event, Item
from feedloom.operations import examine, export, restore
from tests import sample_dataset
from tests.helpers import make_items, make_like_events
from tests.servers import start_redis_server

pytestmark = pytest.mark.servers


@pytest.fixture
def server(exit_stack):
    return exit_stack.enter_context(start_redis_server())


@pytest.fixture
def create_engine(server, exit_stack, clock):
    return lambda: exit_stack.enter_context(Engine(server.url, clock=clock))


def test_replica_reloads_after_flushall(server, create_engine, clock):
    running_engine = sample_dataset.apply_writes(create_engine())
    sample_dataset.read_pages(running_engine)
    server.client.flushall()
    assert not any(sample_dataset.read_pages(running_engine))
    sample_dataset.apply_writes(running_engine)
    sample_dataset.read_pages(running_engine)
    server.client.flushall()
    # The same number of changes and the same ids, with other fields.
    sample_dataset.apply_writes(create_engine(), sample_dataset.generate_writes(seed=1))
    clock.now += 1
    assert sample_dataset.read_pages(running_engine) == sample_dataset.read_pages(create_engine())


@pytest.mark.parametrize("has_new_writes", [False, True])
def test_replica_reloads_after_a_restart_from_an_older_snapshot(server, create_engine, clock, has_new_writes):
    def write_and_build(prefix):
        writer = create_engine()
        writer.add_items(make_items(30, prefix, author="u1"))
        writer.record([event for user in sample_dataset.USERS for event in make_like_events(user, f"{prefix}1", "p20")])
        writer.add_baskets({"late": [sample_dataset.ITEMS[-1], f"{prefix}2"]})
        writer.build()
        writer.record(make_like_events("u2", f"{prefix}3"))
        clock.now += 1

    running_engine = sample_dataset.apply_writes(create_engine())
    server.client.save()
    write_and_build("lost")
    assert "lost" in repr(sample_dataset.read_pages(running_engine))
    server.kill()
    server.start()
    if has_new_writes:
        write_and_build("kept")
    served = sample_dataset.read_pages(running_engine)
    assert served == sample_dataset.read_pages(create_engine())
    assert ("lost" in repr(served), "kept" in repr(served)) == (False, has_new_writes)


def assert_valid_entries(engine):
    for user in sample_dataset.USERS[::4]:
        for surface, items in (("home", []), ("following", []), ("related", ["p100"])):
            page = engine.feed(user, surface, items=items)
            assert not page.degraded and len(set(page.ids)) == len(page.ids)
            assert all(
                entry.title == f"Title of {entry.id}" or entry.id in sample_dataset.EXTRA_ITEM_IDS
                for entry in page.entries
            )


@pytest.mark.parametrize(
    "key_pattern", ["*", "*:head", "*:changes", "*:outbox", "*:build:*", "*:people", "*:feedback-users"]
)
def test_pages_and_export_survive_deleted_keys(server, create_engine, clock, tmp_path, key_pattern):
    running_engine = sample_dataset.apply_writes(create_engine())
    rng = random.Random(key_pattern)
    expected = sample_dataset.read_pages(running_engine)
    views = [Event(user, "p0", "view", clock.now - 1) for user in sample_dataset.USERS]
    running_engine.record(views)  # a build deletes the outboxes, so fill them again
    running_engine.undo(views)
    keys = sorted(server.client.scan_iter(key_pattern))
    server.client.delete(*rng.sample(keys, (len(keys) + 1) // 2))
    sample_dataset.read_pages(running_engine)
    sample_dataset.read_pages(create_engine())
    sample_dataset.apply_writes(running_engine)
    assert sample_dataset.read_pages(running_engine) == sample_dataset.read_pages(create_engine())
    export(running_engine, tmp_path)
    assert_valid_entries(running_engine)
    running_engine.get_item_stats(["p0"])  # stores the last page, which would otherwise outlive the flush
    server.client.flushall()
    restore(running_engine, tmp_path)
    running_engine.build()
    assert sample_dataset.read_pages(running_engine) == expected


def test_pages_stay_valid_while_keys_are_evicted(server, exit_stack, clock):
    running_engine = sample_dataset.apply_writes(
        exit_stack.enter_context(Engine(server.url, clock=clock, allow_eviction=True))
    )
    server.client.config_set("maxmemory-policy", "allkeys-random")
    server.client.config_set("maxmemory", server.client.info("memory")["used_memory"] + 600_000)
    for iteration in range(12):
        running_engine.add_items(
            Item(name := f"new {iteration} {index}", "u1", title=f"Title of {name}") for index in range(300)
        )
        running_engine.record(make_like_events(f"u{iteration}", *sample_dataset.ITEMS[:20]))
        assert_valid_entries(running_engine)
    assert server.client.info("stats")["evicted_keys"] > 20
    assert not examine(running_engine).healthy
