"""Measures the similarity kernel and Predictor on generated data:  ./dev bench similarity [BENCHMARK ...] [--seed N]"""

import argparse
import multiprocessing
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks.timing import measure_seconds
from feedloom import Matrix, Predictor
from feedloom.similarity.top_k import compute_neighbours, get_cpu_count
from feedloom.similarity.types import IncidenceMatrix
from tests.servers import start_redis_server


class DatasetSize(NamedTuple):
    user_count: int
    item_count: int
    pair_count: int


LIMIT = 128
DENSE = DatasetSize(user_count=6_000, item_count=3_700, pair_count=1_000_000)
SPARSE = DatasetSize(user_count=100_000, item_count=50_000, pair_count=3_000_000)
LARGE = DatasetSize(user_count=1_000_000, item_count=500_000, pair_count=30_000_000)
TAGGED = DatasetSize(user_count=300_000, item_count=1_000_000, pair_count=10_000_000)


def generate_pairs(rng, size):
    """Return the users and items of distinct, shuffled pairs, with log-normal activity and long-tailed popularity."""
    activity = rng.lognormal(0, 1.1, size.user_count)
    popularity = rng.permutation(1 / (np.arange(size.item_count) + 20) ** 0.95)
    pair_keys = np.zeros(0, np.int64)
    while (missing_count := size.pair_count - len(pair_keys)) > 0:
        users = np.repeat(np.arange(size.user_count), rng.multinomial(missing_count, activity / activity.sum()))
        items = np.repeat(np.arange(size.item_count), rng.multinomial(missing_count, popularity / popularity.sum()))
        new_keys = users * size.item_count + rng.permutation(items)
        pair_keys = np.sort(np.concatenate([pair_keys, new_keys]), kind="stable")
        pair_keys = pair_keys[np.r_[True, pair_keys[1:] != pair_keys[:-1]]]
    rng.shuffle(pair_keys)
    return (pair_keys // size.item_count).astype(np.int32), (pair_keys % size.item_count).astype(np.int32)


def measure_min_seconds(function, *arguments, **options):
    """Return the shortest duration of three calls."""
    return min(measure_seconds(function, *arguments, **options) for _ in range(3))


def get_peak_gigabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)


def run_in_new_process(function, *arguments):
    """Return the call's result. It uses a fork server, because on Linux a child inherits its parent's peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(function, *arguments).result()


def make_library_calls(users, items):
    """Return a callable for each library, on a prebuilt sparse matrix. Each counts an item as its own neighbour."""
    import implicit.nearest_neighbours
    import scipy.sparse
    import similaripy
    import sparse_dot_topn

    by_item = scipy.sparse.csr_matrix((np.ones(len(users), np.float32), (items, users)))
    by_user = by_item.T.tocsr()
    k = LIMIT + 1
    thread_count = get_cpu_count()
    all_pairs_knn = implicit.nearest_neighbours.all_pairs_knn
    by_user_float64 = by_user.astype(np.float64)
    return {
        "similaripy": partial(similaripy.jaccard, by_item, k=k, verbose=False, num_threads=thread_count),
        "implicit": partial(all_pairs_knn, by_user_float64, k, num_threads=thread_count, show_progress=False),
        "sparse_dot_topn": partial(sparse_dot_topn.sp_matmul_topn, by_item, by_user, k, n_threads=thread_count),
    }


def benchmark_kernel(rng):
    for name, size in {"dense": DENSE, "sparse": SPARSE}.items():
        users, items = generate_pairs(rng, size)
        matrices = [IncidenceMatrix(sets=users, items=items)]
        duration = measure_min_seconds(compute_neighbours, matrices, size.item_count, LIMIT)
        baselines = {library: measure_min_seconds(call) for library, call in make_library_calls(users, items).items()}
        summary = ", ".join(f"{library} {baseline:.3f} s" for library, baseline in baselines.items())
        print(f"kernel, {name}: {duration:.3f} s; {summary}; {min(baselines.values()) / duration:.1f}x the fastest")


def load_predictor(url, users, items):
    """Return a Predictor to which the pairs have been added, but not processed."""
    predictor = Predictor(url, "bench", matrices={"users": Matrix()})
    pairs = ((f"user-{user}", f"item-{item}") for user, item in zip(users, items, strict=True))
    duration = measure_seconds(predictor.add_pairs, "users", pairs)
    print(f"add_pairs: {len(users):,} pairs in {duration:.1f} s", flush=True)
    return predictor


def get_used_bytes(client):
    return client.info("memory")["used_memory"]


def print_slowest_command(client):
    """Print and reset Redis's latency statistics. They are wall-clock times, so they include waiting for a CPU."""
    latencies = client.info("latencystats")
    client.config_resetstat()
    command = max(latencies, key=lambda name: latencies[name]["p99"])
    p50_ms = latencies[command]["p50"] / 1000
    p99_ms = latencies[command]["p99"] / 1000
    max_ms = max(percentiles["p100"] for percentiles in latencies.values()) / 1000
    print(f"  {command.split('_')[-1]}: p50 {p50_ms:.1f} ms, p99 {p99_ms:.1f} ms; longest of any {max_ms:.1f} ms")


def benchmark_predictor(rng):
    users, items = generate_pairs(rng, SPARSE)
    with start_redis_server() as server:
        client = server.client
        client.config_set("latency-tracking-info-percentiles", "50 99 100")
        empty_bytes = get_used_bytes(client)
        predictor = load_predictor(server.url, users.tolist(), items.tolist())
        print_slowest_command(client)
        loaded_bytes = get_used_bytes(client)
        duration = measure_min_seconds(predictor.process)
        print_slowest_command(client)
        bytes_per_pair = (loaded_bytes - empty_bytes) / SPARSE.pair_count
        bytes_per_list = (get_used_bytes(client) - loaded_bytes) / SPARSE.item_count
        print(f"memory: {bytes_per_pair:.1f} bytes per pair, {bytes_per_list:.0f} bytes per list")
        baseline = measure_min_seconds(make_library_calls(users, items)["similaripy"])
        speedup = baseline / duration
        print(f"process, with Redis: {duration:.3f} s; similaripy in memory {baseline:.3f} s; {speedup:.1f}x")

        changed_pairs = rng.integers(SPARSE.item_count, size=(40, 2))
        changes = [("users", f"user-{user}", f"item-{item}") for user, item in changed_pairs]
        add_ms = (
            np.median([measure_seconds(predictor.add_to_matrix, *change, process=True) for change in changes]) * 1e3
        )
        delete_ms = np.median([measure_seconds(predictor.delete_pair_from_matrix, *change) for change in changes]) * 1e3
        print(f"one pair, processed: add p50 {add_ms:.0f} ms, delete {delete_ms:.0f} ms")
        print_slowest_command(client)
        sampled_users = rng.choice(np.unique(users), 400, replace=False)
        benchmark_predictions(predictor, client, [f"user-{user}" for user in sampled_users])


def benchmark_predictions(predictor, client, users):
    """Compare with the gem's algorithm on the same lists as sorted sets: SMEMBERS, then one transaction."""
    histories = {user: predictor.items_for("users", user) for user in users}
    with client.pipeline(transaction=False) as pipeline:
        for user, history in histories.items():
            pipeline.sadd(f"gem:{user}", *history)
        for item in set().union(*histories.values()):
            pipeline.zadd(f"gem:{item}", dict(predictor.similarities_for(item, with_scores=True)))
        pipeline.execute()

    def predict_with_sorted_sets(user, limit):
        history = client.smembers(f"gem:{user}")
        with client.pipeline() as transaction:
            transaction.zunionstore("temp", [b"gem:" + item for item in history]).zrem("temp", *history)
            return transaction.zrevrange("temp", 0, limit - 1 if limit else -1).delete("temp").execute()[2]

    for limit in (10, None):
        durations = [
            (
                measure_seconds(predictor.predictions_for, user, matrix_label="users", limit=limit),
                measure_seconds(predict_with_sorted_sets, user, limit),
            )
            for user in users * 3
        ]
        metrics = {
            "p50": np.median(durations, 0),
            "mean": np.mean(durations, 0),
            "p99": np.quantile(durations, 0.99, 0),
        }
        for name, metric in metrics.items():
            duration_us, baseline_us = metric * 1e6
            print(
                f"predictions_for, limit={limit}, {name}: {duration_us:.0f} µs; gem {baseline_us:.0f} µs; "
                f"{baseline_us / duration_us:.1f}x"
            )


def measure_large_kernel(seed):
    """Return the kernel's seconds and peak gigabytes on the large dataset."""
    users, items = generate_pairs(np.random.default_rng(seed), LARGE)
    matrices = [IncidenceMatrix(sets=users, items=items)]
    return measure_seconds(compute_neighbours, matrices, LARGE.item_count, LIMIT), get_peak_gigabytes()


def measure_tagged_kernel(seed):
    """Return the same for items with three samples each from 1,000 tags. The most common tag is on about half."""
    rng = np.random.default_rng(seed)
    popularity = 1 / np.arange(1, 1001) ** 1.2
    tags = rng.choice(1000, 3 * TAGGED.item_count, p=popularity / popularity.sum())
    users, items = generate_pairs(rng, TAGGED)
    matrices = [
        IncidenceMatrix(sets=users, items=items, max_set_size=500),
        IncidenceMatrix(sets=tags, items=np.arange(TAGGED.item_count).repeat(3), weight=0.1, max_set_size=500),
    ]
    return measure_seconds(compute_neighbours, matrices, TAGGED.item_count, 50), get_peak_gigabytes()


def benchmark_scale(rng):
    measurements = {
        "30M pairs, 500,000 items": measure_large_kernel,
        "10M pairs and tags, 1M items": measure_tagged_kernel,
    }
    for name, measure_kernel in measurements.items():
        duration, peak_gb = run_in_new_process(measure_kernel, rng.integers(2**32))
        print(f"kernel, {name}: {duration:.1f} s, peak {peak_gb:.2f} GB with the inputs")


def measure_process(url):
    """Return the seconds and peak gigabytes of `process()` on the Predictor stored at `url`."""
    return measure_seconds(Predictor(url, "bench", matrices={"users": Matrix()}).process), get_peak_gigabytes()


def benchmark_large_predictor(rng):
    with start_redis_server() as server:
        load_predictor(server.url, *generate_pairs(rng, LARGE))
        duration, peak_gb = run_in_new_process(measure_process, server.url)
        redis_gb = server.client.info("memory")["used_memory_peak"] / 1e9
        print(f"process, 30M pairs, 500,000 items: {duration:.1f} s, peak {peak_gb:.2f} GB; Redis {redis_gb:.2f} GB")


BENCHMARKS = {
    "kernel": benchmark_kernel,
    "predictor": benchmark_predictor,
    "scale": benchmark_scale,
    "large": benchmark_large_predictor,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmarks", nargs="*", help=f"any of {', '.join(BENCHMARKS)} (default: all but large)")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if unknown := set(arguments.benchmarks) - set(BENCHMARKS):
        parser.error(f"unknown benchmark: {', '.join(unknown)}")
    for benchmark in arguments.benchmarks or ("kernel", "predictor", "scale"):
        BENCHMARKS[benchmark](np.random.default_rng(arguments.seed))
