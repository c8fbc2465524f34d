"""Measures the CPU time of filtered feeds on the built-in `home`, relative to a plain feed, in paired requests."""

import argparse
import gc
import time

import numpy as np

from benchmarks import workload
from feedloom import Engine
from tests.servers import start_redis_server

VOCABULARY_SIZE = 50_000
WORDS_PER_TITLE = 12
TAG_COUNT = 200
EDIT_COUNT = 2000


def generate_items(dataset):
    """Yield the dataset's items with a distinct price from 0 to 100, a tag, and a title of Zipf-distributed words."""
    item_count = len(dataset.created)
    prices = (100 * dataset.rng.random(item_count)).tolist()
    ranks = (VOCABULARY_SIZE ** dataset.rng.random((item_count, WORDS_PER_TITLE))).astype(np.int32)
    for index, item in enumerate(dataset.iter_items()):
        item.title = " ".join([f"word{rank}" for rank in ranks[index].tolist()])
        item.tags = [f"tag{index % TAG_COUNT}"]
        item.attributes = {"price": prices[index], "in_stock": True}
        yield item


def measure_feed(engine, user, **options):
    """Return the CPU time of one feed in milliseconds, and the page's length."""
    start = time.process_time()
    page = engine.feed(user, **options)
    return 1000 * (time.process_time() - start), len(page.entries)


def compare_filters(engine, dataset):
    """Print the median cost of each case. Each request has its own bounds, and the cases run in random order."""
    rng = dataset.rng
    samples = {}
    for user in dataset.active_users:
        low = 50 * rng.random()
        words = [f"word{rank}" for rank in rng.integers(100, VOCABULARY_SIZE, 200)]
        cases = {
            "Plain": {},
            "Price range, 1% pass": {"where": {"price": {"gte": low, "lt": low + 1}}},
            "Price range, 10% pass": {"where": {"price": {"gte": low, "lt": low + 10}}},
            "One tag, 0.5% pass": {"tags": [f"tag{rng.integers(TAG_COUNT)}"]},
            "1,000 unknown tags": {"tags": [f"unknown{n}" for n in range(1000)]},
            "200 muted words": {},
        }
        location = dataset.sample_location()
        for name in rng.permutation(list(cases)).tolist():
            (engine.mute if name == "200 muted words" else engine.unmute)(user, words=words)
            samples.setdefault(name, []).append(measure_feed(engine, user, location=location, **cases[name]))
    plain_times = np.array(samples["Plain"])[:, 0]
    print("| Feed | Median CPU time, ms | Median ratio | Slowest, ms | Shortest page |\n|---|---|---|---|---|")
    for name in cases:
        times, lengths = np.array(samples[name]).T
        ratio = np.median(times / plain_times)
        print(f"| {name} | {np.median(times):.2f} | {ratio:.2f}× | {times.max():.0f} | {lengths.min():.0f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=1_000_000)
    parser.add_argument("--events", type=int, default=300_000)
    arguments = parser.parse_args()
    dataset = workload.generate_dataset(
        arguments.items, arguments.events, active_user_count=200, exposures_per_user=100
    )
    with start_redis_server() as server, Engine(server.url, clock=lambda: dataset.now) as engine:
        engine.add_items(generate_items(dataset))
        engine.record(dataset.iter_events())
        engine.build()
        dataset.load_active_users(engine)
        engine.warm()
        gc.freeze()
        compare_filters(engine, dataset)
        engine.update_attributes({f"item-{n}": {"in_stock": False, "price": n / 7} for n in range(EDIT_COUNT)})
        print(f"The first feed after {EDIT_COUNT:,} attribute edits: {measure_feed(engine, None)[0]:.0f} ms")


if __name__ == "__main__":
    main()
