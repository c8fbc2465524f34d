"""Measures a large build's time and peak memory:  ./dev bench build_scale [--events N] [--workers N]   (Linux only)"""

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from itertools import batched, groupby

import numpy as np

from benchmarks import workload
from benchmarks.sizing import get_resident_bytes, open_engine
from feedloom.storage.documents import USER_DOCUMENT, VersionedHash, make_commit_command
from feedloom.storage.events import EVENTS_FIELD
from feedloom.storage.keys import get_partition, hash_item_ids, hash_user_id
from feedloom.storage.stamps import COUNTED, LIKE, TIME_SHIFT, TYPE_SHIFT
from tests.dask_cluster import start_dask_cluster
from tests.servers import start_redis_server

EVENTS_PER_USER = 50
_USERS_PER_BATCH = 10_000


def add_items(engine, item_count):
    """Add items with three tags and a title. Returns their keys and creation times."""
    dataset = workload.generate_dataset(item_count, 1000, 1)
    rng = np.random.default_rng(0)
    words = rng.zipf(1.3, (item_count, 6)) % 30_000
    engine.add_items(
        replace(item, tags=[f"tag-{tag}" for tag in tags], title=" ".join(f"w{word}" for word in title))
        for item, tags, title in zip(dataset.iter_items(), rng.integers(3000, size=(item_count, 3)), words, strict=True)
    )
    return hash_item_ids(f"item-{index}" for index in range(item_count)), dataset.created


def add_likes(engine, item_keys, created, users):
    """Store the likes of `users` as they are after a build, with no deltas. `record` would take many times as long."""
    keys = engine.service.runtime.keys
    appeal = np.cumsum(1 / (np.arange(len(item_keys)) + 20) ** 0.95)
    for batch in batched(users, _USERS_PER_BATCH):
        rng = np.random.default_rng(batch[0])
        items = appeal.searchsorted(rng.random((len(batch), EVENTS_PER_USER)) * appeal[-1])
        times_ms = (rng.uniform(created[items], workload.NOW) * 1000).astype(np.int64)
        pairs = np.stack([item_keys[items], times_ms << TIME_SHIFT | LIKE << TYPE_SHIFT | COUNTED], axis=2)
        pairs = np.take_along_axis(pairs, times_ms.argsort(axis=1)[:, :, None], axis=1)
        documents = []
        digests = sorted((hash_user_id(f"user-{user}") for user in batch), key=get_partition)
        for digest, events in zip(digests, pairs, strict=True):
            documents.append(VersionedHash(keys.get_user_key(digest, USER_DOCUMENT), digest, USER_DOCUMENT, []))
            documents[-1].put(EVENTS_FIELD, events.tobytes())
        partitions = groupby(documents, lambda document: get_partition(document.user_digest))
        engine.executor.send([make_commit_command(keys, list(group)) for _, group in partitions])


def measure_build(url, scheduler):
    """Return the elapsed seconds, this process's CPU seconds and its peak bytes."""
    with open_engine(url) as engine:
        start_time, start_cpu_time = time.perf_counter(), time.process_time()
        engine.build(scheduler=scheduler)
    return time.perf_counter() - start_time, time.process_time() - start_cpu_time, get_resident_bytes("VmHWM")


def print_build_costs(url, worker_count):
    """Build in a new process, on a new cluster unless `worker_count` is 0."""
    with ExitStack() as stack:
        cluster = stack.enter_context(start_dask_cluster(worker_count)) if worker_count else None
        pool = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        seconds, cpu_seconds, peak_bytes = pool.submit(measure_build, url, cluster and cluster.address).result()
        print(f"{seconds:.0f} s; the builder used {cpu_seconds:.0f} s of CPU and at most {peak_bytes / 1e6:.0f} MB")
        if cluster:
            peaks = [
                get_resident_bytes("VmHWM", process.pid) / 1e6 for process in (cluster.scheduler, *cluster.workers)
            ]
            print(f"The scheduler's peak was {peaks[0]:.0f} MB, and the largest worker's {max(peaks[1:]):.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=50_000_000)
    parser.add_argument("--items", type=int, default=100_000)
    parser.add_argument("--workers", type=int, default=0, help="Dask workers; 0 builds in one process")
    args = parser.parse_args()
    with start_redis_server() as server, open_engine(server.url) as engine:
        add_likes(engine, *add_items(engine, args.items), range(args.events // EVENTS_PER_USER))
        print_build_costs(server.url, args.workers)


if __name__ == "__main__":
    main()
