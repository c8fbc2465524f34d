"""The cost of counts and attribution, in a paired run:  ./dev bench attribution [--pairs N] [--exposure MODE]

Two engines, with `attribution.enabled` on and off, alternate on their own namespaces of one Redis.
"""

import argparse
import gc
import time

import numpy as np

from benchmarks.timing import measure_seconds
from benchmarks.workload import CONFIG, NOW, generate_dataset
from feedloom import Engine, Event
from tests.servers import start_redis_server

CALLS_PER_BATCH = 10


def measure_batch(client, calls):
    """Return the wall-clock, client CPU and Redis CPU seconds per call."""

    def get_redis_seconds():
        usage = client.info("cpu")
        return usage["used_cpu_user"] + usage["used_cpu_sys"]

    redis_start = get_redis_seconds()
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    for call in calls:
        call()
    seconds = time.perf_counter() - wall_start, time.process_time() - cpu_start, get_redis_seconds() - redis_start
    return np.array(seconds) / len(calls)


def compare_engines(name, client, engines, make_calls, pair_count, rng):
    """Print the median time of each engine's calls, and the median paired increase."""
    samples = np.empty((pair_count, 2, 3))
    for batch_index in range(pair_count):
        for index in rng.permutation(2):
            samples[batch_index, index] = measure_batch(client, make_calls(engines[index], batch_index))
    samples[:, :, 2] += samples[:, :, 1]
    medians = 1e3 * np.median(samples, axis=0)
    increases = np.median(samples[:, 1] / samples[:, 0], axis=0) - 1
    cells = [
        f"{off:.2f} → {on:.2f} ms ({increase:+.1%})" for off, on, increase in zip(*medians, increases, strict=True)
    ]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=300)
    parser.add_argument("--exposure", choices=("served", "impressed", "off"), default="served")
    args = parser.parse_args()
    dataset = generate_dataset(item_count=25_000, event_count=100_000, active_user_count=300, exposures_per_user=500)
    users = dataset.active_users
    locations = [dataset.sample_location() for _ in users]
    surfaces = {"home": CONFIG["surfaces"]["home"] | {"exposure": args.exposure}}
    start = time.monotonic()
    last_ids = {}

    def get_clock():
        return NOW + time.monotonic() - start

    def list_indices(batch_index):
        return [(batch_index * CALLS_PER_BATCH + i) % len(users) for i in range(CALLS_PER_BATCH)]

    def make_feeds(engine, batch_index):
        def request_page(i):
            last_ids[engine, i] = engine.feed(users[i], location=locations[i])

        return [lambda i=i: request_page(i) for i in list_indices(batch_index)]

    def make_recorder(*type_counts):
        def make_records(engine, batch_index):
            batches = [
                [Event(users[i], item, name) for name, count in type_counts for item in last_ids[engine, i].ids[:count]]
                for i in list_indices(batch_index)
            ]
            return [lambda batch=batch: engine.record(batch) for batch in batches]

        return make_records

    with start_redis_server() as server:
        engines = []
        for is_enabled in (False, True):
            config = {"attribution": {"enabled": is_enabled}, "surfaces": surfaces}
            engines.append(Engine(server.url, config=config, namespace=str(is_enabled), clock=get_clock))
            dataset.load_into(engines[-1])
            engines[-1].warm()
        gc.freeze()
        print("| Call | Wall clock | Client CPU | Client and Redis CPU |\n|---|---|---|---|")
        compare_engines("`feed`", server.client, engines, make_feeds, args.pairs, dataset.rng)
        for name, type_counts in {"a click": [("click", 1)], "5 impressions": [("impression", 5)]}.items():
            make_records = make_recorder(*type_counts)
            compare_engines(f"`record` {name}", server.client, engines, make_records, args.pairs // 3, dataset.rng)
        seconds = measure_seconds(engines[1].get_report, by="position")
        seconds = min(seconds, measure_seconds(engines[1].get_report, by="position"))
        print(f"\nA report on {args.pairs * CALLS_PER_BATCH:,} pages of {len(users)} users takes {seconds:.2f} s.")
        for engine in engines:
            engine.close()


if __name__ == "__main__":
    main()
