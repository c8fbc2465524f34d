"""Measures the time and peak memory of validating a large file, writing it to Redis, and building."""

import resource
import sys
import time
from argparse import ArgumentParser
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb

from tests.servers import start_redis_server

USER_SQL = "'user-' || hash(n, 1) % (rows // 50) AS user_id"
# Item popularity is long-tailed.
ITEM_SQL = "'item-' || floor(rows // 50 * ((hash(n, 2) % 1000000) / 1e6) ** 3)::INT AS item_id"
TIME_SQL = "make_timestamp(((1767225600 + hash(n, 3) % 604800) * 1000000)::BIGINT) AS timestamp"
COLUMNS_BY_KIND = {
    "events": f"{USER_SQL}, {ITEM_SQL}, ['view', 'view', 'click', 'like'][n % 4 + 1] AS type, {TIME_SQL}",
    "items": f"'item-' || n AS item_id, {USER_SQL}, {TIME_SQL}, 'tag-' || n % 97 || '|news' AS tags, "
    "md5(n::TEXT) AS title",
    "follows": f"{USER_SQL}, 'author-' || hash(n, 2) % (rows // 50) AS author_id",
    "baskets": f"n // 5 AS order_id, {ITEM_SQL}",
}


def generate_file(path, kind, row_count):
    """Write `row_count` synthetic rows of `kind` to `path`, in the format of its extension."""
    with duckdb.connect(config={"memory_limit": "512MB"}) as database:
        database.execute("SET enable_progress_bar = false")
        source = f"SELECT range AS n, {row_count} AS rows FROM range({row_count})"
        database.execute(f"COPY (SELECT {COLUMNS_BY_KIND[kind]} FROM ({source})) TO '{path}'")


def measure_stages(url, path, kind, stages):
    """Validate the file, run the optional `stages`, and print the duration and peak RSS after each."""
    from feedloom import Engine, ingest

    def report_stage(stage):
        nonlocal stage_start
        peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        now = time.monotonic()
        print(f"  {stage}: {now - stage_start:.0f} s; peak RSS {peak_mb:,.0f} MB", flush=True)
        stage_start = now

    stage_start = time.monotonic()
    with Engine(url, clock=lambda: 1767225600.0 + 604800) as engine:
        report_stage("start")
        with ingest.read(**{kind: path}) as log:
            report_stage("validate")
            if "write" in stages:
                ingest.load(log, engine)
                report_stage("write")
        if "build" in stages:
            engine.build()
            report_stage("build")


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--kind", choices=COLUMNS_BY_KIND, default="events")
    parser.add_argument("--format", choices=("csv", "csv.gz", "jsonl", "parquet"), default="csv")
    parser.add_argument("--stages", nargs="*", choices=("write", "build"), default=["write", "build"])
    args = parser.parse_args()
    for row_count in args.rows:
        # Run each task in a new process, because peak RSS cannot be reset.
        executor = ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1)
        with executor, TemporaryDirectory() as directory, start_redis_server() as redis:
            path = Path(directory, f"{args.kind}.{args.format}")
            executor.submit(generate_file, path, args.kind, row_count).result()
            print(f"{row_count:,} rows in {path.name}, {path.stat().st_size / 2**20:,.0f} MB", flush=True)
            executor.submit(measure_stages, redis.url, path, args.kind, args.stages).result()


if __name__ == "__main__":
    main()
