"""Measures the text index: its build, load and memory, and the CPU time that `text_similarity` adds to a request."""

import argparse
import asyncio
import time

import numpy as np

from feedloom import AsyncEngine, Engine, Event, Item
from feedloom.index.text_index import TextIndex, build_text_arrays
from tests.servers import start_redis_server

USER_COUNT = 300
VOCABULARY_SIZE = 100_000


def measure_cpu_seconds(function, *args, **kwargs):
    """Return the result of `function(*args, **kwargs)`, and the CPU time that it took."""
    start = time.process_time()
    result = function(*args, **kwargs)
    return result, time.process_time() - start


def generate_items(random, item_count, word_count):
    """Yield items whose words follow Zipf's law. One in 10,000 has the attribute `rare`."""
    frequencies = 1 / np.arange(1, VOCABULARY_SIZE + 1)
    words = random.choice(VOCABULARY_SIZE, (item_count, word_count), p=frequencies / frequencies.sum())
    now = time.time()
    for index, item_words in enumerate(words):
        yield Item(
            f"item-{index}",
            author=f"author-{index % 1000}",
            created=now - index - 1,
            text=" ".join(f"w{word}" for word in item_words.tolist()),
            attributes={"rare": True} if index % 10_000 == 0 else None,
        )


def measure_index(catalogue):
    """Return the costs of building and loading the index of `catalogue`, by label."""
    row_count = len(catalogue.row_index)
    arrays, build_seconds = measure_cpu_seconds(
        build_text_arrays, catalogue.items[:row_count], catalogue.records[:row_count]
    )
    return {
        "Build, s": build_seconds,
        "Load from a build, s": measure_cpu_seconds(TextIndex, catalogue, arrays)[1],
        "Load with no build, s": measure_cpu_seconds(TextIndex, catalogue, {})[1],
        "Stored bytes for each item": sum(array.nbytes for array in arrays.values()) / row_count,
    }


def measure_added_milliseconds(feed, requests):
    """Return the median paired difference in CPU time between requests with and without `text_similarity`."""
    differences = []
    for index, request in enumerate(requests):
        weights = (1, 0) if index % 2 else (0, 1)
        seconds = {
            weight: measure_cpu_seconds(feed, **request, peek=True, weights={"text_similarity": weight})[1]
            for weight in weights
        }
        differences.append(seconds[1] - seconds[0])
    return 1000 * np.median(differences)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=500_000)
    parser.add_argument("--words", type=int, default=8, help="in each item's text")
    options = parser.parse_args()
    random = np.random.default_rng(0)
    histories = random.integers(options.items, size=(USER_COUNT, 30)).tolist()
    home = [{"user": user} for user in range(USER_COUNT)]
    related = [{"user": None, "surface": "related", "items": [f"item-{history[0]}"]} for history in histories]
    filtered = [request | {"where": {"rare": True}} for request in related[:30]]
    with start_redis_server() as server, Engine(server.url) as engine, asyncio.Runner() as runner:
        engine.add_items(generate_items(random, options.items, options.words))
        engine.record(Event(user, f"item-{item}", "like") for user, history in enumerate(histories) for item in history)
        engine.build()
        engine.warm()
        rows = measure_index(engine.service.runtime.replica.view.catalogue)
        for label, requests in {
            "`home`": home,
            "`related`": related,
            "`related`, 1 in 10,000 eligible": filtered,
        }.items():
            rows[f"Added to {label}, ms"] = measure_added_milliseconds(engine.feed, requests)
        async_engine = AsyncEngine(server.url)
        runner.run(async_engine.warm())
        rows["Added to `related` with `AsyncEngine`, ms"] = measure_added_milliseconds(
            lambda **request: runner.run(async_engine.feed(**request)), related
        )
        runner.run(async_engine.close())
    for label, value in rows.items():
        print(f"| {label} | {value:.3g} |")


if __name__ == "__main__":
    main()
