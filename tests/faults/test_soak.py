import gc
import tracemalloc
from itertools import islice

import pytest

from benchmarks import soak
from feedloom import Engine, Event, Item
from feedloom.index import neighbour_index, replica
from feedloom.storage import catalogue

pytestmark = pytest.mark.servers
MEASURE_MEMORY_SCRIPT = """local total = 0
for _, key in ipairs(redis.call('KEYS', '*')) do total = total + redis.call('MEMORY', 'USAGE', key, 'SAMPLES', 0) end
return total"""


def test_memory_is_bounded_under_steady_traffic(server, monkeypatch):
    monkeypatch.setattr(catalogue, "LOGGED_CHANGES", 500)  # so that these bounds are reached within days
    monkeypatch.setattr(replica, "_MIN_UNUSED_ROWS", 0)
    # Below its capacity, each neighbour cache reserves 8 kB per catalogue row, and the row count varies between loads.
    monkeypatch.setattr(neighbour_index, "CAPACITY", 1 << 18)
    days = soak.simulate_days(server.url, 10)
    redis_bytes = []
    process_bytes = []
    list(islice(days, 8))
    tracemalloc.start()
    try:
        for _ in islice(days, 22):
            gc.collect()  # a full collection also empties the free lists, whose size varies
            process_bytes.append(tracemalloc.get_traced_memory()[0])
            redis_bytes.append(server.client.eval(MEASURE_MEMORY_SCRIPT, 0))
    finally:
        tracemalloc.stop()
    assert max(redis_bytes[15:]) < 1.05 * max(redis_bytes[:7])
    assert max(process_bytes[15:]) < max(process_bytes[:10]) + 120_000  # bounded caches are still filling
    assert all(server.client.ttl(key) > 0 for key in server.client.scan_iter("*:[xrpi]:*"))  # inactive users expire


def test_memory_is_bounded_when_users_only_read(server, clock):
    """No event is recorded and no source data expires, so only the feedback retention bounds the pages."""
    home = {"nominators": {"fresh": {}}, "exposure": "off"}
    engine = Engine(server.client, config={"retention": {"feedback": "3d"}, "surfaces": {"home": home}}, clock=clock)
    engine.add_items(Item(i) for i in range(20))
    redis_bytes = []
    for day in range(14):
        clock.now += 86400
        for user in [*range(20), *(f"visitor {day} {i}" for i in range(40))]:
            engine.record(Event(user, item, "impression") for item in engine.feed(user).ids[:5])
        engine.build()
        # Exposure documents expire by the real clock, which this test does not advance.
        server.client.delete(*server.client.keys("*:x:*"))
        redis_bytes.append(server.client.eval(MEASURE_MEMORY_SCRIPT, 0))
    assert redis_bytes[0] * 1.5 < max(redis_bytes[9:]) < 1.05 * max(redis_bytes[4:9])
    assert {stats.served_count for stats in engine.get_item_stats(range(20))} == {14 * 60}
