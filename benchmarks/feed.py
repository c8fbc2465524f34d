"""Compares feed latency with a sorted-set baseline, in paired requests, while a second engine writes."""

import argparse
import gc
import time

import numpy as np

from benchmarks import workload
from benchmarks.sorted_sets import SortedSetBaseline
from benchmarks.timing import measure_seconds
from feedloom import Engine, Event, Item
from tests.servers import start_redis_server


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    dataset = workload.generate_dataset(seed=parser.parse_args().seed, now=time.time())
    with (
        start_redis_server() as engine_server,
        start_redis_server() as baseline_server,
        Engine(engine_server.url, config=workload.CONFIG) as writer,
        Engine(engine_server.url, config=workload.CONFIG) as reader,
    ):
        baseline = SortedSetBaseline(baseline_server.url, dataset.now)
        events = list(dataset.iter_events())
        for system in (writer, baseline):
            system.add_items(dataset.iter_items())
        gc.freeze()
        record_seconds = [measure_seconds(system.record, events) for system in (writer, baseline)]
        writer.build()
        dataset.load_active_users(writer)
        baseline.load_active_users(dataset)

        latencies = []
        for index, user in enumerate(dataset.active_users * 3):
            location = dataset.sample_location()
            if index % 5 == 0:
                lat, lon = location
                for system in (writer, baseline):
                    system.add_items([Item(id=f"new-{index}", author=f"author-{index}", lat=lat, lon=lon, quality=0.8)])
                    system.record([Event(user="visitor", item=f"new-{index}", type="like")])
            latencies.append(
                [1000 * measure_seconds(system.feed, user, location=location) for system in (reader, baseline)]
            )
        rows = {
            "Feed p50, ms": np.median(latencies, axis=0),
            "Feed p99, ms": np.percentile(latencies, 99, axis=0),
            "Recording 1M events, s": record_seconds,
            "Redis memory, MB": [
                server.client.info("memory")["used_memory"] / 1e6 for server in (engine_server, baseline_server)
            ],
        }
    print("| | feedloom | Sorted sets | Ratio |\n|---|---|---|---|")
    for label, (engine_value, baseline_value) in rows.items():
        print(f"| {label} | {engine_value:.3g} | {baseline_value:.3g} | {baseline_value / engine_value:.1f}× |")


if __name__ == "__main__":
    main()
