"""Times each of the engine's calls through each interface, at three sizes, and prints the tables of docs/speed.md."""

import argparse
import itertools
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, nullcontext
from pathlib import Path

import numpy as np

from benchmarks import interfaces, workload
from benchmarks.timing import measure_seconds
from feedloom import Engine, Event
from feedloom.config.toml_writer import format_config
from tests.servers import start_redis_cluster, start_redis_server

SIZES = {"small": (1000, 20_000), "medium": (50_000, 1_000_000), "large": (1_000_000, 10_000_000)}
INTERFACES = ("library", "async", "HTTP", "cluster", "embedded", "CLI")
CONFIG = {"surfaces": {"eight": workload.CONFIG["surfaces"]["home"]}}
TIME_BUDGET_SECONDS = 0.7  # for each call through each interface, at each size


class Scenario:
    """A dataset, and a generator of random request bodies for it."""

    def __init__(self, item_count, event_count, seed):
        self.dataset = workload.generate_dataset(item_count, event_count, seed=seed, now=time.time())
        self.item_count = item_count
        self.counter = itertools.count()
        self.rng = self.dataset.rng

    def load_into(self, engine):
        """Write the dataset and two heavy users to `engine`. Return the seconds that each bulk step took."""
        dataset = self.dataset
        liked_items = dataset.likes[1].tolist()
        baskets = (
            (index, [f"item-{item}" for item in liked_items[index : index + 5]])
            for index in range(0, len(liked_items) // 10, 5)
        )
        steps = {
            "add all items": lambda: engine.add_items(dataset.iter_items()),
            "record all events": lambda: engine.record(dataset.iter_events()),
            "add all baskets": lambda: engine.add_baskets(baskets),
            "build": engine.build,
        }
        durations = {name: measure_seconds(step) for name, step in steps.items()}
        dataset.load_active_users(engine)
        engine.follow("many-follows", *(f"author-{index}" for index in range(min(5000, self.item_count // 10))))
        engine.record(
            Event(
                user="many-exposures",
                item=f"item-{index}",
                type="impression",
                time=dataset.now - 30 * 86400 * self.rng.random(),
            )
            for index in self.rng.choice(self.item_count, min(50_000, self.item_count // 2), replace=False).tolist()
        )
        return durations

    def next_user(self):
        """Return the next active user, round robin."""
        return self.dataset.active_users[next(self.counter) % len(self.dataset.active_users)]

    def sample_items(self, count):
        """Return `count` item ids, sampled in proportion to their likes."""
        return [f"item-{index}" for index in self.rng.choice(self.dataset.likes[1], count)]

    def make_feed_call(self, surface="eight", **options):
        """Return the method name and body of a feed request."""
        return "feed", {
            "user": self.next_user(),
            "surface": surface,
            "location": self.dataset.sample_location(),
            **options,
        }

    def make_events(self, count, event_type="like"):
        """Return the fields of `count` random events."""
        return [
            {"user": f"writer-{self.rng.integers(400)}", "item": item, "type": event_type}
            for item in self.sample_items(count)
        ]

    def make_posts(self, count):
        """Return the fields of `count` new items."""
        locations = (dict(zip(("lat", "lon"), self.dataset.sample_location(), strict=True)) for _ in range(count))
        return [{"id": f"new-{next(self.counter)}", "author": "author-1", **location} for location in locations]


CALLS = {
    "feed": lambda scenario: scenario.make_feed_call(),
    "feed after a new item and a like": lambda scenario: scenario.make_feed_call(),
    "feed with a request id": lambda scenario: scenario.make_feed_call(request_id=next(scenario.counter)),
    "feed, 1% of items pass a filter": lambda scenario: scenario.make_feed_call(where={"rare": True}, peek=True),
    "feed, 5,000 follows": lambda scenario: scenario.make_feed_call(user="many-follows", peek=True),
    "feed, 50,000 exposures": lambda scenario: scenario.make_feed_call(user="many-exposures"),
    "built-in `home`": lambda scenario: scenario.make_feed_call("home"),
    "`home`, anonymous": lambda scenario: scenario.make_feed_call("home", user=None),
    "`nearby`": lambda scenario: scenario.make_feed_call("nearby"),
    "`following`": lambda scenario: scenario.make_feed_call("following"),
    "`related`": lambda scenario: scenario.make_feed_call("related", items=scenario.sample_items(1)),
    "`cart`": lambda scenario: scenario.make_feed_call("cart", items=scenario.sample_items(3)),
    "rank 100 items": lambda scenario: ("rank", {"user": scenario.next_user(), "ids": scenario.sample_items(100)}),
    "why": lambda scenario: ("why", {"user": scenario.next_user(), "item": scenario.sample_items(1)[0]}),
    "seen, 100 items": lambda scenario: ("seen", {"user": scenario.next_user(), "ids": scenario.sample_items(100)}),
    "export_user": lambda scenario: ("export_user", {"user": scenario.next_user()}),
    "record an event": lambda scenario: ("record", scenario.make_events(1)),
    "record an impression": lambda scenario: ("record", scenario.make_events(1, "impression")),
    "record 1,000 events": lambda scenario: ("record", scenario.make_events(1000)),
    "undo": lambda scenario: ("undo", scenario.make_events(1)),
    "add an item": lambda scenario: ("add_items", scenario.make_posts(1)),
    "add 100 items": lambda scenario: ("add_items", scenario.make_posts(100)),
    "update_item": lambda scenario: (
        "update_item",
        {"id": scenario.sample_items(1)[0], "quality": 0.5 + scenario.rng.random() / 2},
    ),
    "remove_items": lambda scenario: ("remove_items", {"ids": [f"new-{next(scenario.counter)}"]}),
    "add a basket": lambda scenario: ("add_baskets", {f"order-{next(scenario.counter)}": scenario.sample_items(5)}),
    "follow": lambda scenario: ("follow", {"user": f"fan-{next(scenario.counter)}", "authors": ["author-1"]}),
    "block": lambda scenario: ("block", {"user": f"fan-{next(scenario.counter)}", "authors": ["author-2"]}),
    "forget_user": lambda scenario: ("forget_user", {"user": f"writer-{next(scenario.counter) % 400}"}),
}


def time_calls(scenarios, clients, table, labels):
    """Store median seconds in `table[label][size]`. Sizes are interleaved, so that noise affects them equally."""
    for size, scenario in scenarios.items():
        table["first feed of a process"][size] = clients[size](*scenario.make_feed_call())
    for label in labels:
        latencies = defaultdict(list)
        deadline = time.monotonic() + TIME_BUDGET_SECONDS * len(scenarios)
        max_repetitions = 15 if label.endswith((" events", "add 100 items", "forget_user")) else 200
        for index in range(max_repetitions):
            for size, scenario in scenarios.items():
                if "after" in label:
                    clients[size]("add_items", scenario.make_posts(1))
                    clients[size]("record", scenario.make_events(1))
                latencies[size].append(clients[size](*CALLS[label](scenario)))
            if index >= 4 and time.monotonic() > deadline:
                break
        table[label].update({size: np.median(samples) for size, samples in latencies.items()})


def time_commands(scenarios, urls, config, table, directory):
    """Store the seconds that each CLI command takes in `table[label][size]`."""
    for size, scenario in scenarios.items():
        options = ["--redis", urls[size], "--config", config]
        arguments_by_command = {
            "--help": [],
            "config": [config],
            "feed": [scenario.next_user(), *options],
            "why": [scenario.next_user(), *scenario.sample_items(1), *options],
            "doctor": options,
            "export": ["--out", Path(directory, size), *options],
        }
        for name, arguments in arguments_by_command.items():
            command_line = [sys.executable, "-m", "feedloom.cli", name, *arguments]
            table[f"`feedloom {name}`"][size] = measure_seconds(
                subprocess.run, command_line, capture_output=True, check=name != "doctor"
            )


def print_table(title, columns, scale):
    """Print a Markdown table of durations multiplied by `scale`, to two significant digits."""

    def format_cell(by_size):
        return " / ".join(f"{float(f'{duration * scale:.2g}'):,g}" for duration in by_size.values())

    print(f"\n| {title} | {' | '.join(columns)} |\n|---{'|---' * len(columns)}|")
    for label in dict.fromkeys(label for table in columns.values() for label in table):
        print(
            f"| {label} | {' | '.join(format_cell(table.get(label, {})) for table in columns.values())} |", flush=True
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=INTERFACES)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    scenarios = {size: Scenario(*SIZES[size], args.seed) for size in args.sizes}
    call_tables = defaultdict(lambda: defaultdict(dict))
    job_tables = defaultdict(lambda: defaultdict(dict))
    client_factories = {
        "library": interfaces.open_sync_client,
        "async": interfaces.open_async_client,
        "HTTP": interfaces.open_http_client,
    }
    backends = {"library": start_redis_server, "cluster": start_redis_cluster, "embedded": nullcontext}

    for backend, start_backend in backends.items():
        supported = [*client_factories, "CLI"] if backend == "library" else [backend]
        selected = [name for name in supported if name in args.interfaces]
        if not selected:
            continue
        with ExitStack() as stack:
            directory = stack.enter_context(tempfile.TemporaryDirectory())
            urls = {}
            loaders = {}
            config = Path(directory, "feed.toml")
            config.write_text(format_config(CONFIG))
            for size, scenario in scenarios.items():
                urls[size] = getattr(stack.enter_context(start_backend()), "url", "memory://")
                loaders[size] = stack.enter_context(Engine(urls[size], config=config))
                for step, duration in scenario.load_into(loaders[size]).items():
                    job_tables[backend][step][size] = duration
            for name in selected:
                with ExitStack() as client_stack:
                    if name == "CLI":
                        time_commands(scenarios, urls, config, job_tables[name], directory)
                        continue
                    clients = {}
                    for size in scenarios:
                        if name == "embedded":
                            clients[size] = interfaces.make_timed_client(loaders[size])
                        else:
                            open_client = client_factories.get(name, interfaces.open_sync_client)
                            clients[size] = client_stack.enter_context(open_client(urls[size], config))
                    time_calls(scenarios, clients, call_tables[name], CALLS)
    print_table("Milliseconds", call_tables, 1000)
    print_table("Seconds", job_tables, 1)
    if {"medium", "large"} <= set(scenarios):
        ratios = (
            f"{name} {table['feed']['large'] / table['feed']['medium']:.2f}" for name, table in call_tables.items()
        )
        print(f"\nFeed latency, large / medium: {', '.join(ratios)}")


if __name__ == "__main__":
    main()
