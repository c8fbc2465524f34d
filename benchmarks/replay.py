"""What `replay` and `fit` cost, and what the learned ranker adds to a feed. Uses a generated log unless given files.

`growth` always generates its logs: one of --size events, and one ten times as large.
"""

import argparse
import time
from contextlib import contextmanager
from dataclasses import replace
from itertools import batched, product

import numpy as np

from benchmarks.workload import generate_dataset
from feedloom import ingest
from feedloom.engine import compile_config
from feedloom.ingest.options import ignore_progress
from feedloom.replay import fit, replay
from feedloom.replay.protocol import EvaluationProtocol
from feedloom.replay.simulator import Simulator
from feedloom.replay.timeline import Timeline
from tests.servers import start_redis_server


def generate_log(events):
    dataset = generate_dataset(
        item_count=events // 10,
        event_count=events,
        active_user_count=events // 500,
        follows_per_user=20,
        exposures_per_user=0,
    )
    return ingest.read(
        items=(
            {"item": i.id, "author": i.author, "created": i.created, "lat": i.lat, "lon": i.lon}
            for i in dataset.iter_items()
        ),
        events=({"user": e.user, "item": e.item, "type": e.type, "time": e.time} for e in dataset.iter_events()),
        follows=({"user": user, "author": author} for user, authors in dataset.follows.items() for author in authors),
    )


def read_log(args):
    files = {kind: path for kind in ("events", "items", "follows") if (path := getattr(args, kind))}
    return ingest.read(**files) if files else generate_log(args.size)


@contextmanager
def print_duration(label):
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    yield
    wall_seconds = time.perf_counter() - wall_start
    cpu_seconds = time.process_time() - cpu_start
    print(f"{label}: {wall_seconds:.1f} s ({cpu_seconds:.1f} s of CPU in this process)", flush=True)


def measure_speed(url, args):
    for backend, redis in (("on Redis", url), ("embedded", None)):
        with print_duration(f"replay {backend}"), read_log(args) as log:
            replay(log, args.config, redis=redis)


def measure_growth(url, args):
    for size in (args.size, 10 * args.size):
        with generate_log(size) as log:
            with print_duration(f"replay of {size:,} events"):
                replay(log, redis=url)
            if args.fit:
                with print_duration(f"fit to {size:,} events"):
                    fit(log, redis=url)


def measure_quality(url, args):
    with read_log(args) as log:
        with print_duration("fit"):
            path = fit(log, args.config, redis=url).save(args.out)
        for result in replay(log, [path, args.config], redis=url).results:
            print(f"{result.name}: NDCG {result.ndcg:.4f}")


def measure_latency(url, args):
    """Time feeds at the end of the log: the fitted surface, the same with the blend as ranker, and the built-in one."""
    plan = compile_config(args.config)
    with read_log(args) as log:
        protocol = EvaluationProtocol.from_options(log, plan)
        timeline = Timeline(log)
    sampler = protocol.create_sampler(timeline, plan)
    requests = sampler.sample_requests(*protocol.get_test_window(sampler), max_requests=1000)
    with Simulator(timeline, args.config, url) as simulator:
        built_in = compile_config().surfaces["home"]
        simulator.surfaces.update(blend=replace(simulator.surfaces["home"], ranker=built_in.ranker), built_in=built_in)
        stop = len(sampler.times)
        schedule = sampler.create_schedule(stop - 50, stop, max_requests=1, build_count=1)
        next(simulator.play_schedule(schedule, ignore_progress, ""))  # loads the log and builds the indexes
        for peek in (True, False):
            latencies = {name: [] for name in ("home", "blend", "built_in")}
            for batch, name in product(batched(requests, 50), latencies):
                for request in batch:
                    start_time = time.perf_counter()
                    simulator.get_page(request, name, 20, peek)
                    latencies[name].append(time.perf_counter() - start_time)
            learned, blend, default = (1e6 * np.median(seconds) for seconds in latencies.values())
            summary = f"learned {learned:.0f}, blend {blend:.0f} ({learned / blend - 1:+.0%}), built-in {default:.0f}"
            print(f"p50 of a {'peek' if peek else 'feed'}, µs: {summary}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    tasks = {"speed": measure_speed, "growth": measure_growth, "quality": measure_quality, "latency": measure_latency}
    parser.add_argument("task", choices=tasks)
    for option in ("events", "items", "follows", "config"):
        parser.add_argument(f"--{option}", metavar="FILE")
    parser.add_argument("--size", type=int, default=100_000, help="events to generate")
    parser.add_argument("--fit", action="store_true", help="growth: time fit too")
    parser.add_argument("--out", default="fitted", help="quality: the directory for the fitted configuration")
    args = parser.parse_args()
    if args.task == "latency" and not args.config:
        parser.error("latency needs --config, the feed.toml that quality wrote")
    with start_redis_server() as server:
        tasks[args.task](server.url, args)


if __name__ == "__main__":
    main()
