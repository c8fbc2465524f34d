"""Every test that takes the fixture `client` also runs on a cluster. These are about the cluster itself."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle

import pytest
from redis.crc import key_slot

from feedloom import Engine, Event, StorageError
from feedloom.operations import examine, export
from feedloom.storage.keys import HASH_TAGS, hash_user_id
from feedloom.storage.retry import TIMEOUT_SECONDS
from tests import sample_dataset
from tests.helpers import NOW, make_ids, make_items, make_like_events
from tests.servers import HOST, start_redis_cluster, wait_until

pytestmark = pytest.mark.servers
SLOTS = [key_slot(str(tag).encode()) for tag in ("c", "b", *HASH_TAGS[:4])]


@pytest.fixture(scope="module")
def mutable_cluster(shared_server):
    """A cluster whose topology the tests may change."""
    with start_redis_cluster() as cluster:
        yield cluster


def call_with_retries(method, *arguments):
    wait_until(lambda: [method(*arguments)], StorageError)


@contextmanager
def repeat_in_background(action):
    """Repeat `action` on a thread, at least once, until the block ends. Yields the list of its results."""
    stop = threading.Event()
    results = []

    def repeat_action():
        while not (stop.is_set() and results):
            results.append(action())

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(repeat_action)
        try:
            yield results
        finally:
            stop.set()
            future.result()


@pytest.mark.parametrize("is_own_client", [False, True])
def test_the_same_log_gives_the_same_pages(expected_results, cluster, open_engine, is_own_client):
    def create_client(module):
        return module.RedisCluster(HOST, cluster.nodes[0].port, decode_responses=True)

    assert sample_dataset.run_scenario(open_engine(create_client if is_own_client else cluster.url)) == expected_results
    assert all(node.client.dbsize() > 20 for node in cluster.nodes)


def test_standalone_url_to_a_cluster_raises_a_clear_error(cluster):
    with Engine(cluster.nodes[0].url) as engine, pytest.raises(StorageError, match=r"use a redis\+cluster:// URL"):
        engine.feed("ann")


def test_no_value_exceeds_a_megabyte(cluster, clock):
    with Engine(cluster.url, clock=clock, config={"exposure": {"error_rate": 1e-9}}) as engine:
        engine.add_items(make_items(500, author="star", title="long " * 800))
        engine.follow_many((index, "star") for index in range(3000))
        engine.record(Event("star", f"p{index % 500}", "view", NOW - index) for index in range(70_000))
        engine.record(Event("star", index, "impression") for index in range(160_000))
        engine.add_baskets(dict.fromkeys(range(300), make_ids(range(500))))
        sizes = measure_longest_values(cluster)
        engine.build()
        assert len(engine.feed(1, "following").ids) == 20
    assert max((sizes | measure_longest_values(cluster)).values()) < 1_000_000
    assert sizes["followers"] == 16  # an author's followers are a set, with one small member each
    assert set(sizes) >= {"u", "x", "items", "baskets", "changes", "outbox"}
    assert max(node.client.memory_usage(key, 0) for node in cluster.nodes for key in node.client.keys("*:x:*")) > 1e6


def measure_longest_values(cluster):
    """Return the bytes of the longest string, field, member or stream entry in each kind of key."""
    script = """
    local readers = {hash = 'HVALS', set = 'SMEMBERS', string = 'GET'}
    local function get_max_length(value)
      if type(value) ~= 'table' then return #value end
      local max_length = 0
      for _, element in ipairs(value) do max_length = math.max(max_length, get_max_length(element)) end
      return max_length
    end
    local kind = redis.call('TYPE', KEYS[1]).ok
    if kind == 'stream' then return get_max_length(redis.call('XRANGE', KEYS[1], '-', '+')) end
    if kind == 'zset' then return get_max_length(redis.call('ZRANGE', KEYS[1], 0, -1)) end
    if kind == 'list' then return get_max_length(redis.call('LRANGE', KEYS[1], 0, -1)) end
    return get_max_length(redis.call(readers[kind], KEYS[1]))
    """
    sizes = Counter()
    for node in cluster.nodes:
        keys = node.client.keys()
        measured_keys = [key for key in keys if key.split(b":")[3] not in (b"u", b"followers")]
        measured_keys += [key for key in keys if key.endswith(hash_user_id("star").hex().encode())]
        for key in measured_keys:
            kind = key.split(b":")[3].decode()
            sizes[kind] = max(sizes[kind], node.client.eval(script, 1, key))
    return sizes


def test_event_writes_have_no_hot_key(server, exit_stack, clock):
    engine = exit_stack.enter_context(Engine(server.url, clock=clock))
    engine.add_items(make_items(1, author="star"))
    server.client.config_set("notify-keyspace-events", "KA")
    exit_stack.callback(server.client.config_set, "notify-keyspace-events", "")
    listener = exit_stack.enter_context(server.client.pubsub())
    listener.psubscribe("__keyspace@*")
    listener.get_message(timeout=30)
    for user in range(400):
        engine.record([*make_like_events(user, "p0"), Event(user, "p0", "impression")])
    server.client.set("end", 1)
    write_counts = Counter(iter(lambda: listener.get_message(timeout=30)["channel"], b"__keyspace@0__:end"))
    assert write_counts.total() > 800 and max(write_counts.values()) < 40


def test_slots_move_under_load(server, mutable_cluster, open_engine):
    """A page whose slot is moving is not counted, so scores must not use counts, and `served` may lack rows."""
    config = {"surfaces": {"home": {"extends": "home", "ranker": {"rates": 0.0, "exploration": 0.0}}}}
    expected = sample_dataset.run_scenario(open_engine(server.url, config=config))
    mutable_cluster.client.flushall()
    slots = cycle(SLOTS)

    def move_next_slot():
        source = mutable_cluster.get_slot_owner(slot := next(slots))
        target = next(node for node in mutable_cluster.nodes[:3] if node is not source)
        for _ in mutable_cluster.migrate_slot(slot, source, target):
            time.sleep(0.001)
        time.sleep(0.01)

    with repeat_in_background(move_next_slot) as moves:
        actual = sample_dataset.run_scenario(open_engine(mutable_cluster.url, config=config), call_with_retries)
    (actual_exports, _, _), (expected_exports, _, _) = actual[-1], expected[-1]
    assert any(data["served"] for data in actual_exports.values())
    for user, data in actual_exports.items():
        expected_rows = expected_exports[user].pop("served")
        assert [row for row in data.pop("served") if row not in expected_rows] == []
    assert actual == expected
    assert len(moves) > 2


def test_migrating_slot_serves_pages_and_blocks_export(mutable_cluster, clock, tmp_path):
    mutable_cluster.client.flushall()
    with Engine(mutable_cluster.url, clock=clock) as engine:
        expected = sample_dataset.read_pages(sample_dataset.apply_writes(engine))
        moves = []
        for slot in SLOTS:
            source = mutable_cluster.get_slot_owner(slot)
            moves.append(
                mutable_cluster.migrate_slot(
                    slot, source, next(node for node in mutable_cluster.nodes if node is not source)
                )
            )
            for _ in zip(range(4), moves[-1], strict=False):
                pass
        with Engine(mutable_cluster.url, clock=clock) as cold_engine:
            assert sample_dataset.read_pages(engine) == sample_dataset.read_pages(cold_engine) == expected
        assert all(engine.feed(user).ids for user in sample_dataset.USERS)
        with pytest.raises(StorageError, match="slots are moving"):
            export(engine, tmp_path)
        for move in moves:
            list(move)
        assert export(engine, tmp_path)["exposures"] == len(sample_dataset.USERS)
        assert len({finding.server for finding in examine(engine).findings}) == 4


def test_error_names_a_slot_with_inconsistent_owners(exit_stack):
    cluster = exit_stack.enter_context(start_redis_cluster())
    engine = exit_stack.enter_context(Engine(cluster.url))
    owner = cluster.get_slot_owner(SLOTS[0])
    owner.cluster("SETSLOT", SLOTS[0], "NODE", next(node for node in cluster.nodes if node is not owner).name)
    with pytest.raises(StorageError, match=f"disagree on the owner of slot {SLOTS[0]}"):
        engine.add_items(make_items(1))


def test_failover_under_load_then_timeout_and_crash(expected_results, exit_stack, open_engine):
    cluster = exit_stack.enter_context(start_redis_cluster())
    primary = cluster.get_slot_owner(SLOTS[0])
    replica = cluster.add_replica(primary)
    engine = open_engine(cluster.url)
    call_indices = iter(range(100))

    def call_with_failover(method, *arguments):
        if next(call_indices) == 3:
            replica.cluster("FAILOVER")
        call_with_retries(method, *arguments)
        if not arguments:
            wait_until(lambda: primary.has_caught_up_with(replica))

    assert sample_dataset.run_scenario(engine, call_with_failover) == expected_results
    wait_until(lambda: primary.has_caught_up_with(replica))
    start_time = time.monotonic()
    with replica.suspend_process(), pytest.raises(StorageError, match="Redis is unavailable"):
        engine.feed("u1")
    assert time.monotonic() - start_time < 2 * TIMEOUT_SECONDS
    replica.kill()
    primary.cluster("FAILOVER", "TAKEOVER")
    assert wait_until(lambda: sample_dataset.read_state(engine), StorageError) == expected_results[-1]
