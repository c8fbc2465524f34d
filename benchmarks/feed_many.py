"""Measures `feed_many` against a loop over `feed`, on a local Redis, in paired runs."""

import argparse
import gc
import time

import numpy as np

from benchmarks import workload
from feedloom import Engine
from tests.servers import start_redis_server

DIGEST = {"exposure_scope": "email", "nominators": {"subscribed_author": {"limit": 50}, "trending": {"limit": 50}}}
PAGE_SIZES = {"home": 20, "digest": 10}


def measure_run(engine, users, surface, is_batched):
    """Return the wall time and the client's CPU time for each page, in milliseconds."""
    limit = PAGE_SIZES[surface]
    start = np.array([time.perf_counter(), time.process_time()])
    if is_batched:
        pairs = engine.feed_many(users, surface, limit=limit)
    else:
        pairs = ((user, engine.feed(user, surface, limit=limit)) for user in users)
    page_count = sum(len(page.entries) == limit for _, page in pairs)
    assert page_count == len(users)
    return 1000 * ([time.perf_counter(), time.process_time()] - start) / page_count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=25_000)
    parser.add_argument("--events", type=int, default=200_000)
    parser.add_argument("--rounds", type=int, default=10)
    arguments = parser.parse_args()
    dataset = workload.generate_dataset(
        arguments.items, arguments.events, active_user_count=256, exposures_per_user=100
    )
    config = {"surfaces": {"digest": DIGEST}}
    with start_redis_server() as server, Engine(server.url, config=config, clock=lambda: dataset.now) as engine:
        engine.add_items(dataset.iter_items())
        engine.record(dataset.iter_events())
        engine.build()
        dataset.load_active_users(engine)
        engine.warm()
        gc.freeze()
        print("| Surface | Loop, ms | feed_many, ms | Speed-up | By client CPU time |\n|---|---|---|---|---|")
        for surface in PAGE_SIZES:
            times = np.empty((arguments.rounds, 2, 2))  # by round, method and clock
            for index in range(arguments.rounds):
                for method in (index % 2, 1 - index % 2):
                    times[index, method] = measure_run(engine, dataset.active_users, surface, is_batched=method)
            loop_ms, batch_ms = np.median(times[:, :, 0], axis=0)
            wall_ratio, cpu_ratio = np.median(times[:, 0] / times[:, 1], axis=0)
            print(f"| {surface} | {loop_ms:.2f} | {batch_ms:.2f} | {wall_ratio:.2f}× | {cpu_ratio:.2f}× |")


if __name__ == "__main__":
    main()
