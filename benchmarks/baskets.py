"""Basket recommendations: `quality FILE`, `speed` against SINTER and ZUNIONSTORE, and `scale` at a million baskets."""

import argparse
import csv
import gzip
import random

import numpy as np

from benchmarks.timing import measure_seconds
from feedloom import Engine
from tests.servers import start_redis_server


def make_config(**nominators):
    """Return a configuration with one single-nominator surface for each keyword."""
    surfaces = {name: {"exposure": "off", "nominators": {name: settings}} for name, settings in nominators.items()}
    return {"surfaces": surfaces}


def read_baskets(path):
    """Return item ids by basket id from a CSV file, optionally gzipped, with the columns `basket` and `item`."""
    baskets = {}
    open_file = gzip.open if str(path).endswith(".gz") else open
    with open_file(path, "rt") as file:
        for row in csv.DictReader(file):
            baskets.setdefault(row["basket"], []).append(row["item"])
    return baskets


def compute_hit_rate(engine, surface, test_baskets, seeds, max_cart_size=5, limit=10):
    """Return the leave-one-out hit rate at `limit`, averaged over the random `seeds`.

    One item of each test basket is held out, and up to `max_cart_size` of the others form the cart.
    """
    hits = []
    for seed in seeds:
        rng = random.Random(seed)
        for held_out, *cart in (rng.sample(items, len(items)) for items in test_baskets if len(items) > 1):
            hits.append(held_out in engine.feed(None, surface, items=cart[:max_cart_size], limit=limit).ids)
    return np.mean(hits)


def run_quality(url, args):
    """Print each variant's hit rate on the last 20% of the baskets in `args.file`."""
    baskets = list(read_baskets(args.file).items())
    training_count = len(baskets) * 4 // 5
    test_baskets = [items for _, items in baskets[training_count:]]
    shortlist_variants = {
        f"shortlist_{size}": {"kind": "bought_together", "shortlist": size} for size in (5, 10, 20, 40, 100_000)
    }
    cart_variants = {
        "strict": {"kind": "cart", "backoff": False},
        "cube_over_root": {"kind": "cart", "overlap_power": 3, "size_power": 0.5},
        "backoff": {"kind": "cart"},
        "best_sellers": {},
    }
    with Engine(url, config=make_config(**cart_variants, **shortlist_variants, bought_together={})) as engine:
        engine.add_baskets(baskets[:training_count])
        print("hit rate at 10, carts of up to five items")
        for name in (*cart_variants, "cart"):
            print(f"  {name:18} {compute_hit_rate(engine, name, test_baskets, range(5)):.3f}")
        print("hit rate at 5, 10 and 20, one context item")
        for name in (*shortlist_variants, "bought_together", "related"):
            rates = [compute_hit_rate(engine, name, test_baskets, range(2), 1, limit) for limit in (5, 10, 20)]
            print(f"  {name:18}", *(f"{rate:.3f}" for rate in rates))


def generate_baskets(basket_count, item_count, mean_size, seed):
    """Return item ids by basket id. Sizes are geometric, and item popularity follows Zipf's law."""
    rng = np.random.default_rng(seed)
    weights = 1 / np.arange(1, item_count + 1)
    ends = np.cumsum(1 + rng.geometric(1 / (mean_size - 1), basket_count))
    items = [f"i{index}" for index in rng.choice(item_count, ends[-1], p=weights / weights.sum()).tolist()]
    spans = zip([0, *ends[:-1].tolist()], ends.tolist(), strict=True)
    return {f"b{index}": list(dict.fromkeys(items[start:stop])) for index, (start, stop) in enumerate(spans)}


def load_baseline(client, baskets):
    """Write one Redis set for each basket and one for each item."""
    basket_ids_by_item = {}
    pipeline = client.pipeline(transaction=False)
    for basket_id, items in baskets.items():
        pipeline.sadd(f"basket:{basket_id}", *items)
        for item in items:
            basket_ids_by_item.setdefault(item, []).append(basket_id)
    for item, basket_ids in basket_ids_by_item.items():
        pipeline.sadd(f"item:{item}", *basket_ids)
    pipeline.execute()


def query_baseline(client, cart):
    """Return the ten most frequent (item, count) pairs in the baskets that contain all of `cart`."""
    basket_ids = client.sinter([f"item:{item}" for item in cart])
    if not basket_ids:
        return []
    pipeline = client.pipeline()
    pipeline.zunionstore("sum", [b"basket:" + basket_id for basket_id in basket_ids]).zrem("sum", *cart)
    return pipeline.zrevrange("sum", 0, 9, withscores=True).execute()[-1]


def measure_latencies(query, carts):
    """Return the latency of `query(cart)` for each cart, in milliseconds."""
    return 1000 * np.array([measure_seconds(query, cart) for cart in carts])


def run_speed(url, args):
    """Print the comparison with the baseline for each catalogue size in `args.items`."""
    for item_count in args.items or (200, 10_000):
        print(f"150,000 baskets of {item_count:,} items")
        compare_with_baseline(url, generate_baskets(150_000, item_count, mean_size=8, seed=1))


def compare_with_baseline(url, baskets):
    """Print the latency of Redis sets and of two surfaces, by cart size."""
    with Engine(url, config=make_config(strict={"kind": "cart", "backoff": False})) as engine:
        engine.add_baskets(baskets)
        engine.warm()
        client = engine.executor.client
        load_baseline(client, baskets)
        queries = {
            "sets": lambda cart: query_baseline(client, cart),
            "strict": lambda cart: engine.feed(None, "strict", items=cart, limit=10),
            "cart": lambda cart: engine.feed(None, "cart", items=cart, limit=10),
        }
        population = list(baskets.values())
        rng = random.Random(2)
        carts_by_size = {
            size: [rng.sample(items, size) for items in rng.sample(population, 1000) if len(items) >= size][:80]
            for size in range(1, 6)
        }
        latencies = {
            name: {size: measure_latencies(query, carts) for size, carts in carts_by_size.items()}
            for name, query in queries.items()
        }
        client.flushall()
    for by_size in latencies.values():
        by_size["1 to 5"] = np.concatenate(list(by_size.values()))
    print("ms, p50 / mean", *(f"{name:>18}" for name in (*queries, "sets / strict", "sets / cart")))
    for size in latencies["sets"]:
        statistics = np.array([(np.median(by_size[size]), by_size[size].mean()) for by_size in latencies.values()])
        ratios = statistics[0] / statistics[1:]
        print(f"{size!s:>8} items", *(f"{p50:9.2f} /{mean:7.2f}" for p50, mean in (*statistics, *ratios)))


def run_scale(url, args):
    """Print load time, memory and latency for a million baskets that all share one item."""
    generated = generate_baskets(1_000_000, 10_000, mean_size=5, seed=1)
    baskets = {basket_id: ["bag", *items] for basket_id, items in generated.items()}
    del generated
    line_count = sum(map(len, baskets.values()))
    with Engine(url) as engine:
        write_seconds = measure_seconds(engine.add_baskets, baskets)
        load_seconds = measure_seconds(engine.warm)
        print(f"{len(baskets):,} baskets, {line_count:,} lines, one item in all of them")
        print(f"  written in {write_seconds:.1f} s, loaded in {load_seconds:.1f} s")
        process_bytes = engine.service.runtime.replica.live_replicas["baskets"].value.nbytes
        redis_bytes = engine.executor.client.info()["used_memory"]
        print(f"  {redis_bytes / 1e6:.0f} MB in Redis, {process_bytes / 1e6:.0f} MB in the process")

        def query_related(cart):
            engine.feed(None, "related", items=cart)

        def query_cart(cart):
            engine.feed(None, "cart", items=cart)

        def write_then_query(cart):
            engine.add_baskets({f"new{random.random()}": ["bag", "i0", "i7"]})
            query_cart(cart)

        for label, query, cart in [
            ("related", query_related, ["bag"]),
            ("cart of the five most frequent items", query_cart, ["bag", "i0", "i1", "i2", "i3"]),
            ("a new basket, then a cart", write_then_query, ["bag", "i0"]),
        ]:
            latencies = measure_latencies(query, [cart] * 300)
            print(f"  {label}: p50 {np.median(latencies):.2f} ms, p99 {np.percentile(latencies, 99):.2f} ms")


def main():
    benchmarks = {"quality": run_quality, "speed": run_speed, "scale": run_scale}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("file", nargs="?", help="for quality: a CSV of basket, item, oldest basket first")
    parser.add_argument("--items", type=int, nargs="+", help="for speed: sizes of the generated catalogue")
    args = parser.parse_args()
    if args.benchmark == "quality" and not args.file:
        parser.error("quality needs a file")
    with start_redis_server() as server:
        benchmarks[args.benchmark](server.url, args)


if __name__ == "__main__":
    main()
