"""Show a personalised feed on synthetic data, without Redis."""

import shlex
import time
from argparse import ArgumentParser, Namespace
from collections import Counter
from random import Random

lazy import fakeredis

lazy from feedloom.cli import engine_setup, terminal
lazy from feedloom.config.schema import IMPRESSION
lazy from feedloom.engine import AsyncEngine, Engine, Page
lazy from feedloom.ingest import Log
lazy from feedloom.ingest.sample import World
lazy from feedloom.records import Event
lazy from feedloom.replay import replay, tables

PAGE_SIZE = 10
RELATED_PAGE_SIZE = 5
REPLAY_REQUEST_COUNT = 200
SIMULATED_USER_COUNT = 60
WEIGHTINGS = {
    "personal": {"item_similarity": 1.0, "subscribed_author": 1.0, "trending": 0.1},
    "popular": {"item_similarity": 0.1, "subscribed_author": 0.1, "trending": 1.0},
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, default=1, metavar="N", help="the random seed of the dataset")
    parser.add_argument("--save", metavar="DIRECTORY", help="also write the dataset there as CSV files")
    parser.add_argument("--serve", action="store_true", help="serve the dataset over HTTP, with the console")
    parser.add_argument("--port", type=int, default=8000, metavar="N", help="for --serve (default: 8000)")


def run_command(args: Namespace) -> None:
    world = World(args.seed)
    saved_paths = world.save(args.save) if args.save else {}
    if args.serve:
        _serve_dataset(args, world)
        return
    user = world.get_median_user()
    with world.read() as log, engine_setup.open_engine(args, "memory://", log.last_moment) as engine:
        _import_world(engine, world, log)
        _print_dataset_summary(world, log)
        terminal.print_result(f"{user.id} lives in {user.city} and is keen on {' and '.join(user.interests)}.")
        first_page = engine.feed(user.id, limit=PAGE_SIZE, location=user.location)
        _print_page(f"{user.id}'s home feed", first_page, world)
        second_page = engine.feed(user.id, limit=PAGE_SIZE, location=user.location)
        _print_page("The next page", second_page, world)
        terminal.print_result(f"Repeated from the first page: {len(set(first_page.ids) & set(second_page.ids))}")
        _print_page("For comparison, a visitor who is not signed in", engine.feed(None, limit=PAGE_SIZE), world)
        _show_content_retrieval(engine, world, user.interests[0])
        _compare_weightings(log)

    if saved_paths:
        file_options = " ".join(f"--{kind} {shlex.quote(str(path))}" for kind, path in saved_paths.items())
        terminal.print_result(f"\nNext: feedloom feed {user.id} {file_options}")
    else:
        terminal.print_result("\nNext: feedloom feed USER --events YOUR_LOG.csv")


def _serve_dataset(args: Namespace, world: World) -> None:
    """Serve `world` from an in-memory store, with a clock that starts at its latest timestamp."""
    with terminal.show_loading_status():
        from feedloom.server import ServerSettings, create_app
        from feedloom.server.runner import run_server

    settings = ServerSettings(redis="memory://", config=args.config, namespace=args.namespace, port=args.port)
    store = fakeredis.FakeServer()
    with world.read() as log:
        clock_offset = time.time() - (log.last_moment or 0)
        engine_options = {
            "config": args.config,
            "namespace": args.namespace,
            "clock": lambda: time.time() - clock_offset,
        }
        with Engine(fakeredis.FakeRedis(server=store), **engine_options) as engine:
            _import_world(engine, world, log)
            _simulate_visits(engine, world, Random(args.seed))
    user_locations = {user.id: user.location for user in (world.get_median_user(), *world.users)}
    app = create_app(settings, AsyncEngine(fakeredis.FakeAsyncRedis(server=store), **engine_options), user_locations)
    _print_dataset_summary(world, log)
    run_server(settings, app)


def _import_world(engine: Engine, world: World, log: Log) -> None:
    """Declare each user's interests, which a `Log` cannot hold, then import `log` and build the indexes."""
    for user in world.users:
        engine.set_interests(user.id, user.interests)
    engine_setup.import_log(engine, log)


def _simulate_visits(engine: Engine, world: World, random: Random) -> None:
    """Serve a page to some users and record their responses, so that the console has exposures and a report."""
    events = []
    for user in dict.fromkeys([world.get_median_user(), *random.sample(world.users, SIMULATED_USER_COUNT)]):
        page = engine.feed(user.id, limit=PAGE_SIZE, location=user.location)
        for position, item in enumerate(page.ids, 1):
            events.append(Event(user.id, item, IMPRESSION, page.time))
            probability = (0.4 if world.item_topics[item] in user.interests else 0.05) / position**0.5
            if random.random() < probability:
                events.append(Event(user.id, item, random.choice(["view", "view", "like"]), page.time))
    engine.record(event for event in events if event.type == IMPRESSION or event.type in engine.config.events)


def _print_dataset_summary(world: World, log: Log) -> None:
    terminal.print_result(f"A made-up world of {len(world.users)} people, with {terminal.format_counts(log.counts)}.")


def _print_page(heading: str, page: Page, world: World) -> None:
    """Print `page` with each item's topic instead of its id, score and sources, followed by the topic counts."""
    topics = [world.item_topics[item] for item in page.ids]
    hidden_column = [""] * len(topics)
    terminal.print_result(f"\n{heading}", "bold")
    terminal.print_entries(page.entries, Item=hidden_column, Score=hidden_column, Sources=hidden_column, Topic=topics)
    topic_counts = ", ".join(f"{count} {topic}" for topic, count in Counter(topics).most_common())
    terminal.print_result(f"Topics: {topic_counts}")


def _show_content_retrieval(engine: Engine, world: World, topic: str) -> None:
    """Add an item on `topic`, and print the items that its text and embedding retrieve, with no event and no build."""
    item = world.make_new_item(topic)
    engine.add_items([item])
    page = engine.feed(None, "related", items=[item.id], limit=RELATED_PAGE_SIZE)
    _print_page(f'Related by text and embedding to a post that was just added: "{item.title}"', page, world)


def _compare_weightings(log: Log) -> None:
    """Replay `log` with each of WEIGHTINGS and print their accuracy."""
    terminal.print_result("\nWhich weighting would have found what people went on to like?", "bold")
    for name, weights in WEIGHTINGS.items():
        terminal.print_result(f"{name}: " + ", ".join(f"{source} {weight}" for source, weight in weights.items()))
    surfaces = [
        {"nominators": {name: {"weight": weight} for name, weight in weights.items()}}
        for weights in WEIGHTINGS.values()
    ]
    configs = [{"surfaces": {"home": surface}} for surface in surfaces]
    with terminal.show_progress() as progress:
        report = replay(
            log,
            configs,
            names=list(WEIGHTINGS),
            requests=REPLAY_REQUEST_COUNT,
            builds=1,
            baselines=False,
            progress=progress,
        )
    table = tables.build_accuracy_table(report)
    terminal.print_result(f"A replay of {tables.format_heading(report)}\n")
    terminal.print_table({name: table[name] for name in list(table)[:4]}, numeric=list(table)[1:])
    terminal.print_result(tables.format_comparison(report.comparisons[0], report))
