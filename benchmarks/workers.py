"""Measures three workers' start and memory, with and without a snapshot:  ./dev bench workers   (Linux only)"""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path

from benchmarks import workload
from feedloom import Engine
from tests.servers import start_redis_server

WORKER_COUNT = 3
EVENTS_PER_ITEM = 10
PAGE_COUNT = 300


@cache
def get_engine(url):
    """Return this process's engine, which stays open between tasks."""
    return Engine(url, clock=lambda: workload.NOW)


def get_proportional_bytes():
    """Return this process's PSS, which divides each shared page among the processes that map it."""
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("Pss:")) * 1024


def serve_pages(url, snapshot_directory):
    """Serve PAGE_COUNT pages, and return the CPU seconds of the first."""
    os.environ["FEEDLOOM_SNAPSHOT_DIR"] = snapshot_directory
    start_time = time.process_time()
    get_engine(url).feed("user-0", peek=True)
    first_seconds = time.process_time() - start_time
    for index in range(PAGE_COUNT):
        get_engine(url).feed(f"user-{index}", location=workload.CITY_CENTRE, peek=True)
    return first_seconds


def measure_workers(url, snapshot_directory):
    """Start the workers in turn. Returns the CPU seconds of each one's first page, and their total PSS."""
    with ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        workers = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in range(WORKER_COUNT)]
        seconds = [worker.submit(serve_pages, url, snapshot_directory).result() for worker in workers]
        return seconds, sum(worker.submit(get_proportional_bytes).result() for worker in workers)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=100_000)
    item_count = parser.parse_args().items
    dataset = workload.generate_dataset(item_count, item_count * EVENTS_PER_ITEM, 1)
    with start_redis_server() as server, tempfile.TemporaryDirectory() as directory:
        _, empty_bytes = measure_workers(server.url, "off")
        with get_engine(server.url) as engine:
            engine.add_items(
                replace(item, tags=[f"tag-{index % 300}"], title=f"word{index % 5000} word{index % 701} term{index}")
                for index, item in enumerate(dataset.iter_items())
            )
            engine.record(dataset.iter_events())
            engine.build()
        print("| | First page of the first worker | Of a later one | Bytes an item in all workers | On disk |")
        print("|---|---|---|---|---|")
        for label, snapshot_directory in (("Private copies", "off"), ("A shared snapshot", directory)):
            seconds, total_bytes = measure_workers(server.url, snapshot_directory)
            disk_bytes = sum(path.stat().st_blocks * 512 for path in Path(directory).rglob("*.snapshot"))
            sizes = f"{(total_bytes - empty_bytes) / item_count:,.0f} | {disk_bytes / item_count:,.0f}"
            print(f"| {label} | {seconds[0]:.2f} s | {seconds[-1]:.2f} s | {sizes} |")


if __name__ == "__main__":
    main()
