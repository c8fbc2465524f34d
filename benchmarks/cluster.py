"""Times the same feeds on one Redis and on a cluster of three primaries:  ./dev bench cluster [--seed N]"""

import argparse
import time

import numpy as np

from benchmarks import workload
from feedloom import Engine, Event
from tests.servers import start_redis_cluster, start_redis_server

ROUND_COUNTS = {"first page of each user": 1, "later pages": 4, "later pages, with concurrent likes": 2}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    dataset = workload.generate_dataset(seed=parser.parse_args().seed)
    now = workload.NOW
    options = {"config": workload.CONFIG, "clock": lambda: now}
    with (
        start_redis_server() as server,
        start_redis_cluster() as cluster,
        Engine(server.url, **options) as server_engine,
        Engine(cluster.url, **options) as cluster_engine,
    ):
        for engine in (server_engine, cluster_engine):
            dataset.rng = np.random.default_rng(0)
            dataset.load_into(engine)
            engine.warm()
        print("| Requests | One server, p50 / p99 | Cluster, p50 / p99 | Ratio |\n|---|---|---|---|")
        for label, round_count in ROUND_COUNTS.items():
            latencies = {server_engine: [], cluster_engine: []}
            for index, user in enumerate(dataset.active_users * round_count):
                location = dataset.sample_location()
                pages = []
                now += 0.002
                engines = [server_engine, cluster_engine]
                if index % 2 == 0:  # alternate the order, so that neither engine always has warm CPU caches
                    engines.reverse()
                for engine in engines:
                    start = time.perf_counter()
                    pages.append(engine.feed(user, location=location).ids)
                    latencies[engine].append(time.perf_counter() - start)
                    if "likes" in label:
                        engine.record([Event(user=user, item=pages[-1][0], type="like")])
                assert pages[0] == pages[1], "the cluster served a different page"
            server_ms, cluster_ms = (np.percentile(samples, [50, 99]) * 1000 for samples in latencies.values())
            cells = [
                " / ".join(f"{value:.2f}" for value in pair) for pair in (server_ms, cluster_ms, cluster_ms / server_ms)
            ]
            print(f"| {label} | {cells[0]} ms | {cells[1]} ms | {cells[2]} |", flush=True)


if __name__ == "__main__":
    main()
