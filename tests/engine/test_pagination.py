import multiprocessing
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

import feedloom
from benchmarks.workload import CONFIG, generate_dataset
from feedloom import Event
from tests.helpers import NOW, make_ids, make_items, make_like_events

EXACT_EXPOSURE = {"exposure": {"error_rate": 1e-9}}


@pytest.mark.parametrize(("user", "surface"), [("ann", "home"), (None, "home"), ("ann", "following")])
def test_pages_partition_the_catalogue(make_engine, user, surface):
    engine, pages, cursor = make_engine(EXACT_EXPOSURE), [], None
    engine.add_items(make_items(25, author=lambda n: f"a{n % 2}", created=lambda n: NOW - n // 7))
    engine.follow("ann", "a0", "a1")
    for _ in range(4):
        page = engine.feed(user, surface, limit=10, cursor=cursor)
        pages.append(page.ids)
        cursor = page.cursor
    assert list(map(len, pages)) == [10, 10, 5, 0]
    assert {item for ids in pages for item in ids} == set(make_ids(range(25)))


def test_feed_continues_past_two_thousand_impressions(make_engine):
    engine = make_engine(EXACT_EXPOSURE)
    engine.add_items(make_items(2100))
    engine.record(Event("ann", item, "impression") for item in make_ids(range(2000)))
    assert engine.feed("ann").ids == make_ids(range(2000, 2020))


@pytest.mark.parametrize("user", ["newcomer", None])
def test_a_new_or_anonymous_user_gets_a_full_page_with_reasons(make_engine, user):
    engine = make_engine()
    engine.add_items(make_items(30, author="cy"))
    engine.record(make_like_events("bob", "p9"))
    entries = engine.feed(user).entries
    assert len(entries) == 20
    assert {entry.reason for entry in entries} == {"New", "Trending"}


@pytest.mark.parametrize("exposure", ["served", "impressed"])
def test_sixteen_threads_get_disjoint_pages(make_engine, exposure):
    engine = make_engine(extends="home", exposure=exposure)
    engine.add_items(make_items(400))
    with ThreadPoolExecutor(16) as pool:
        pages = list(pool.map(lambda _: engine.feed("ann", limit=10).ids, range(32)))
    assert len({item for ids in pages for item in ids}) == 320


def test_sixteen_processes_get_disjoint_pages(server):
    fork_context = multiprocessing.get_context("fork")
    barrier, pages = fork_context.Barrier(16), fork_context.Queue()

    def request_page():
        with feedloom.Engine(server.url) as child_engine:
            child_engine.warm()
            barrier.wait(60)
            pages.put(child_engine.feed("ann", limit=10).ids)

    with feedloom.Engine(server.url) as engine:
        engine.add_items(make_items(400, created=None))
    children = [fork_context.Process(target=request_page) for _ in range(16)]
    for child in children:
        child.start()
    assert len({item for _ in children for item in pages.get(timeout=60)}) == 160
    for child in children:
        child.join()


def test_pages_are_independent_of_write_order(make_engine):
    dataset = generate_dataset(
        item_count=300, event_count=3000, active_user_count=5, follows_per_user=5, exposures_per_user=0
    )
    pages = []
    for seed in range(2):
        engine, items, events = (
            make_engine(namespace=f"copy{seed}"),
            list(dataset.iter_items()),
            list(dataset.iter_events()),
        )
        random.Random(seed).shuffle(items)
        random.Random(seed).shuffle(events)
        for offset in range(3):
            engine.record(events[offset::3])
            engine.add_items(items[offset::3])
            engine.feed(None)
        engine.build()
        dataset.load_active_users(engine)
        pages.append([engine.feed(user, location=(40.75, -73.98)).ids for user in dataset.active_users * 3])
    assert pages[0] == pages[1]


def test_a_warm_feed_takes_at_most_four_round_trips_while_others_write(server, clock, monkeypatch):
    dataset = generate_dataset(item_count=1000, event_count=10_000, active_user_count=10, exposures_per_user=100)
    round_trips = []
    writer, reader = (feedloom.Engine(server.client, config=CONFIG, clock=clock) for _ in range(2))
    dataset.load_into(writer)
    reader.warm()
    send = reader.executor.send
    monkeypatch.setattr(reader.executor, "send", lambda batch: round_trips.append(batch) or send(batch))
    for n, user in enumerate(dataset.active_users):
        writer.add_items(make_items(1, f"new{n}-"))
        writer.record(make_like_events(user, f"new{n}-0"))
        clock.now += 1
        for max_round_trips in (4, 2):
            round_trips.clear()
            assert len(reader.feed(user, location=dataset.sample_location()).ids) == 20
            assert 2 <= len(round_trips) <= max_round_trips
