"""Measures the CPU time that each re-ranking feature adds to a page of 20 from 500 candidates."""

import argparse
import asyncio
import time

import numpy as np

from feedloom import AsyncEngine, Engine, Event, Item
from tests.servers import start_redis_server

REQUEST_COUNT = 300
FRESH = {"limit": 500}
SURFACES = {
    "plain": {},
    "author_share": {"rerank": {"max_author_share": 0.25}},
    "interest_share": {"rerank": {"interest_share": 0.7}},
    "deduplicate": {"rerank": {"deduplicate": True}},
    "attribute_cap": {"rerank": {"max_per_attribute": {"family": 1}}},
    "mmr": {"rerank": {"diversity": 0.5}},
    "dpp": {"rerank": {"diversity": 0.5, "diversity_method": "dpp"}},
    "bulk_upload": {"nominators": {"fresh": FRESH | {"max_author_share": 0.1}}},
}
CONFIG = {"surfaces": {name: {"nominators": {"fresh": FRESH}} | table for name, table in SURFACES.items()}}


def populate(engine, item_count):
    """Add items with 128-dimensional embeddings. One author has the older half, and the newest fifth."""
    random = np.random.default_rng(0)
    now = time.time()
    engine.add_items(
        Item(
            f"item-{index}",
            author=f"author-{index % 500}" if 0.2 < index / item_count < 0.5 or index % 100 == 0 else "uploader",
            created=now - index - 1,
            tags=[f"tag-{index % 7}"],
            attributes={"family": index // 5},
            embedding=random.normal(size=128),
        )
        for index in range(item_count)
    )
    engine.record(Event("user", f"item-{index}", "like", now) for index in random.choice(item_count, 200))


def measure_added_microseconds(feed):
    """Return by surface the median paired difference in CPU time from the surface `plain`."""
    seconds = {name: [] for name in SURFACES}
    for _ in range(REQUEST_COUNT):
        for name in SURFACES:
            start = time.process_time()
            feed("user", name, peek=True)
            seconds[name].append(time.process_time() - start)
    return {name: round(1e6 * np.median(np.subtract(values, seconds["plain"]))) for name, values in seconds.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=50_000)
    item_count = parser.parse_args().items
    with start_redis_server() as server, Engine(server.url, config=CONFIG) as engine, asyncio.Runner() as runner:
        populate(engine, item_count)
        print("Engine, added µs:", measure_added_microseconds(engine.feed))
        async_engine = AsyncEngine(server.url, config=CONFIG)
        added = measure_added_microseconds(lambda *args, **kwargs: runner.run(async_engine.feed(*args, **kwargs)))
        print("AsyncEngine, added µs:", added)
        runner.run(async_engine.close())


if __name__ == "__main__":
    main()
