"""Recall, latency and memory of `embedding_similarity` on clustered vectors, beside faiss alone and exact search.

Run `python -m benchmarks.embeddings --items 1000000` from the repository's root.
"""

import argparse
import time
from functools import partial

import numpy as np

from benchmarks.timing import measure_seconds
from feedloom import Engine, Event, Item
from feedloom.index.embedding_index import search_index
from tests.servers import start_redis_server

DEPTH = 50
BATCH_SIZE = 50_000
HISTORY_LENGTH = 20
FILTERS = {"1 in 10": {"tenth": True}, "1 in 1,000": {"thousandth": True}}


def generate_vectors(args):
    """Return unit vectors from a Gaussian mixture, and the cluster of each. `args.noise` is relative to a centre."""
    generator = np.random.default_rng(args.seed)
    centres = generator.standard_normal((args.clusters, args.dimension), np.float32)
    clusters = generator.integers(args.clusters, size=args.items)
    vectors = generator.standard_normal((args.items, args.dimension), np.float32)
    vectors *= args.noise
    vectors += centres[clusters]
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors, clusters


def make_config():
    """Return the surfaces `baseline` and `hybrid`, which differ in the nominator, and `search`, with it alone."""
    common = {"exposure": "off", "ranker": {"kind": "merged"}}
    nominator = {"embedding_similarity": {"limit": DEPTH}}
    return {
        "surfaces": {
            "baseline": common | {"nominators": {"fresh": {}}},
            "hybrid": common | {"nominators": {"fresh": {}} | nominator},
            "search": common | {"nominators": nominator},
        }
    }


def add_items(engine, vectors, first_id=0):
    for start in range(0, len(vectors), BATCH_SIZE):
        engine.add_items(
            Item(i, embedding=vector, attributes={"tenth": i % 10 == 0, "thousandth": i % 1000 == 0})
            for i, vector in enumerate(vectors[start : start + BATCH_SIZE], first_id + start)
        )


def add_users(engine, clusters, user_count, generator):
    """Give each user a history in three clusters."""
    for user in range(user_count):
        members = np.flatnonzero(np.isin(clusters, generator.choice(clusters, 3)))
        items = generator.choice(members, HISTORY_LENGTH).tolist()
        engine.record(Event(user, item, "like", time.time() - age) for age, item in enumerate(items))


def measure_recall(engine, vectors, seeds, step=1, where=None):
    """Return the mean recall against float32 exact search among every `step`-th item, which `where` selects."""
    hit_count = 0
    for seed_batch in np.array_split(seeds, len(seeds) // 25 + 1):
        for seed, cosines in zip(seed_batch.tolist(), vectors[seed_batch] @ vectors[::step].T, strict=True):
            if seed % step == 0:
                cosines[seed // step] = -np.inf
            expected = np.argpartition(-cosines, DEPTH)[:DEPTH] * step
            page = engine.feed(None, "search", items=[seed], limit=DEPTH, where=where)
            hit_count += len(set(map(int, page.ids)) & set(expected.tolist()))
    return hit_count / (DEPTH * len(seeds))


def measure_cpu_milliseconds(function, *args, **kwargs):
    start = time.thread_time()
    function(*args, **kwargs)
    return 1000 * (time.thread_time() - start)


def print_added_time(label, requests):
    """Print the paired difference in CPU time between the surfaces. Each request is a function of the surface."""
    added = [measure_cpu_milliseconds(run, "hybrid") - measure_cpu_milliseconds(run, "baseline") for run in requests]
    print(f"{label}: adds {np.median(added):.2f} ms (95th percentile {np.percentile(added, 95):.2f})")


def run_benchmark(server, args):
    vectors, clusters = generate_vectors(args)
    generator = np.random.default_rng(args.seed + 1)
    seeds = generator.choice(args.items, args.queries, replace=False)
    with Engine(server.url, config=make_config()) as engine:

        def make_requests(**options):
            return [partial(engine.feed, None, items=[seed], **options) for seed in seeds.tolist()]

        def get_redis_bytes():
            return server.client.info("memory")["used_memory"] / args.items

        print(f"write: {measure_seconds(add_items, engine, vectors):.0f} s, {get_redis_bytes():.0f} B/item in Redis")
        add_users(engine, clusters, args.queries, generator)
        print(f"load: {measure_seconds(engine.warm):.0f} s")
        print_added_time("exact search", make_requests()[:30])
        start = time.process_time()
        engine.build()
        print(f"build: {time.process_time() - start:.0f} s of CPU time, {get_redis_bytes():.0f} B/item in Redis")
        engine.warm()
        view = engine.service.runtime.replica.view
        table = view.catalogue.embeddings
        if index := view.artifacts["embeddings"]:
            print(f"index: {index.faiss_index.nlist} lists, {index.probe_count} probed")
            queries = table.codes[view.catalogue.find(map(str, seeds))]
            search = partial(measure_cpu_milliseconds, search_index, index.faiss_index)
            print(f"faiss alone: {np.median([search(query, DEPTH, index.probe_count) for query in queries]):.2f} ms")
        print_added_time("one item", make_requests())
        print_added_time("three interests", [partial(engine.feed, user) for user in range(args.queries)])
        print(f"recall@{DEPTH}: {measure_recall(engine, vectors, seeds):.3f}")
        for (label, where), step in zip(FILTERS.items(), (10, 1000), strict=True):
            print_added_time(f"where matches {label}", make_requests(where=where))
            print(f"  recall@{DEPTH}: {measure_recall(engine, vectors, seeds, step, where):.3f}")
        add_items(engine, vectors[: args.items // 200], first_id=args.items)
        engine.warm()
        print_added_time(f"{args.items // 200:,} items added after the build", make_requests())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=100_000)
    parser.add_argument("--dimension", type=int, default=128)
    parser.add_argument("--clusters", type=int, default=1000)
    parser.add_argument("--noise", type=float, default=1.0, help="1 gives a cosine of 0.5 within a cluster")
    parser.add_argument("--queries", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    with start_redis_server() as server:
        run_benchmark(server, parser.parse_args())


if __name__ == "__main__":
    main()
