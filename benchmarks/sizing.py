"""Measures bytes per item, event, follow and active user, and extrapolates:  ./dev bench sizing   (Linux only)"""

import multiprocessing
import os
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks import workload
from feedloom import Engine, Event
from tests.servers import start_redis_server

ITEM_COUNT = 100_000
EVENT_COUNT = 3_000_000
ACTIVE_USER_COUNT = 500
FOLLOWS_PER_USER = 20
EXPOSURES_PER_USER = 1000
# The number of each unit per user in the extrapolated dataset.
UNITS_PER_USER = {"item": 0.1, "event": 50, "follow": FOLLOWS_PER_USER, "active user": 0.2}


def open_engine(url):
    """Return an engine whose clock is fixed at the end of the dataset."""
    return Engine(url, clock=lambda: workload.NOW)


def get_resident_bytes(field="VmRSS", pid="self"):
    """Return a memory field of /proc/`pid`/status in bytes."""
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(status[field].split()[0]) * 1024


def measure_task_memory(url, task):
    """Return [RSS before `task`, its increase] in bytes. "trace" uses tracemalloc."""
    with open_engine(url) as engine:
        with Engine(url, namespace="warm-up") as warm_up_engine:
            warm_up_engine.record([Event(user="a", item="b"), Event(user="a", item="c")])
            warm_up_engine.build()
            warm_up_engine.feed("a")
        initial_bytes = get_resident_bytes()
        if task == "trace":
            tracemalloc.start()
            engine.feed(None)
            return np.array([initial_bytes, tracemalloc.get_traced_memory()[0]])
        engine.feed(None)
        if task == "neighbours":
            for start in range(0, ITEM_COUNT, 20):
                engine.feed(None, "related", items=[f"item-{index}" for index in range(start, start + 20)])
        return np.array([initial_bytes, get_resident_bytes() - initial_bytes])


def measure_in_subprocess(url, task):
    """Return `measure_task_memory(url, task)` from a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure_task_memory, url, task).result()


def measure_unit_costs(server, engine):
    """Return an idle process's RSS, and rows of (label, unit, Redis bytes, serving bytes)."""
    dataset = workload.generate_dataset(ITEM_COUNT, EVENT_COUNT, ACTIVE_USER_COUNT)
    client = server.client
    rng = dataset.rng
    used_bytes = 0

    def measure_redis_growth():
        """Return the bytes added since the last call, excluding the bounded change log and expiring generations."""
        nonlocal used_bytes
        expiring_keys = [key for key in client.scan_iter("*:build:*", 10_000) if client.ttl(key) > 0]
        client.delete("none", *expiring_keys, *client.keys("feedloom:warm-up:*"))
        memory = client.info("memory")
        log_bytes = client.memory_usage("feedloom:feedloom:{c}:changes", 0) or 0
        initial_bytes = used_bytes
        used_bytes = memory["used_memory"] - memory["mem_clients_normal"] - log_bytes
        return used_bytes - initial_bytes

    def get_generation_bytes():
        """Return the size of the current generation in Redis."""
        return sum(client.memory_usage(key, 0) for key in client.keys("*:feedloom:*:build:*") if client.ttl(key) < 0)

    measure_redis_growth()
    engine.add_items(
        replace(item, tags=[f"tag-{index}" for index in rng.integers(3000, size=3)], title="t" * 40)
        for item in dataset.iter_items()
    )
    record_bytes = measure_redis_growth()
    engine.build()
    item_serving_bytes = measure_in_subprocess(server.url, "feed")
    neighbour_bytes = measure_redis_growth()
    neighbour_cache_bytes = measure_in_subprocess(server.url, "neighbours")[1] - item_serving_bytes[1]

    def add_events(mask):
        """Record the likes in `mask` and build. Return Redis growth before and during the build, and two totals."""
        engine.record(replace(dataset, likes=[column[mask] for column in dataset.likes]).iter_events())
        growth_before_build = measure_redis_growth()
        engine.build()
        return (
            growth_before_build,
            measure_redis_growth(),
            get_generation_bytes(),
            measure_in_subprocess(server.url, "trace")[1],
        )

    # Use the slope between two dataset sizes, because the first events reuse memory freed after loading items.
    second_batch_mask = dataset.likes[0] % 3 > 0
    first_batch_sizes = add_events(~second_batch_mask)
    growth_before_build, growth_during_build, *totals = add_events(second_batch_mask)
    added_count = second_batch_mask.sum()
    derived_bytes, event_serving_bytes = (np.array(totals) - first_batch_sizes[2:]) / added_count
    event_bytes = (growth_before_build + growth_during_build) / added_count - derived_bytes
    users = np.unique(dataset.likes[0]).tolist()
    engine.follow_many(
        (f"user-{index}", f"author-{author}")
        for index in users
        for author in rng.choice(ITEM_COUNT // 10, FOLLOWS_PER_USER, replace=False)
    )
    follow_bytes = measure_redis_growth()
    for user in dataset.active_users:
        timestamps = workload.NOW - 30 * 86400 * rng.random(EXPOSURES_PER_USER)
        engine.record(
            Event(user=user, item=f"item-{index}", type="impression", time=timestamp)
            for index, timestamp in enumerate(timestamps.tolist())
        )
        engine.feed(user)
    return item_serving_bytes[0], [
        (
            "An item's record",
            "item",
            record_bytes / ITEM_COUNT,
            item_serving_bytes[1] / ITEM_COUNT,
        ),
        ("Its neighbours", "item", neighbour_bytes / ITEM_COUNT, neighbour_cache_bytes / ITEM_COUNT),
        ("An event", "event", event_bytes, 0),
        ("Its counts, and its author's neighbours", "event", derived_bytes, event_serving_bytes),
        ("Its delta, until the next build", None, growth_before_build / added_count - event_bytes, 0),
        ("A follow", "follow", follow_bytes / len(users) / FOLLOWS_PER_USER, 0),
        (
            "An active user's exposure filter and unserved candidates",
            "active user",
            measure_redis_growth() / ACTIVE_USER_COUNT,
            0,
        ),
    ]


def main():
    os.environ["FEEDLOOM_SNAPSHOT_DIR"] = "off"  # the serving figures are those of a private copy
    with start_redis_server() as server, open_engine(server.url) as engine:
        base_bytes, rows = measure_unit_costs(server, engine)
    print("| Bytes of | Redis | Each serving process |\n|---|---|---|")
    for label, _, *sizes in rows:
        print(f"| {label} | {' | '.join(f'{size:,.0f}' if size else '' for size in sizes)} |")
    print(f"\nA process with an empty namespace takes {base_bytes / 1e6:.0f} MB.\n")
    bytes_per_user = sum(UNITS_PER_USER[unit] * np.array(sizes) for _, unit, *sizes in rows if unit)
    print("| Users | Items | Events | Redis | Each serving process |\n|---|---|---|---|---|")
    for users in (1e6, 1e7, 1e8):
        count_cells = [f"{users * share / 1e6:,g}M" for share in (1, UNITS_PER_USER["item"], UNITS_PER_USER["event"])]
        totals = users * bytes_per_user + [0, base_bytes]
        size_cells = [f"{size / 1e9:,.1f} GB" for size in totals]
        print(f"| {' | '.join(count_cells + size_cells)} |")


if __name__ == "__main__":
    main()
