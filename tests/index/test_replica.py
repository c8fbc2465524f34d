"""A replica that is kept current by deltas equals a newly loaded one."""

import random

import pytest

from feedloom import Event, Item
from tests.helpers import HOUR, NOW, make_ids, make_items

SURFACES = {
    name: {"nominators": {name: {"limit": 1000}}, "ranker": {"kind": "merged"}, "candidates": 1000}
    for name in ("fresh", "geohash", "subscribed_author", "trending", "item_similarity")
}


def read_all_pages(engine):
    return [
        [
            (entry.id, entry.title)
            for entry in engine.feed("ann", name, location=(10, 20), limit=1000, peek=True, **options).entries
        ]
        for name in SURFACES
        for options in ({}, {"tags": ["t0"]})
    ]


@pytest.mark.parametrize("seed", range(3))
def test_a_running_engine_agrees_with_a_new_one_after_any_changes(make_engine, clock, seed):
    rng, (reader, writer) = random.Random(seed), (make_engine({"surfaces": SURFACES}) for _ in range(2))

    def sample_ids():
        return make_ids(rng.sample(range(60), rng.randint(1, 20)))

    def make_random_item(name):
        location = rng.choice([(None, None), (10, 20), (10.02, 20), (50, 50)])
        created = rng.choice([None, NOW - HOUR, NOW - HOUR * rng.random()])
        return Item(
            name, f"a{rng.randrange(4)}", created, *location, rng.sample(["t0", "t1"], 1), title=str(rng.random())
        )

    changes = [
        lambda: writer.add_items(map(make_random_item, sample_ids())),
        lambda: writer.add_items(map(make_random_item, sample_ids())),
        lambda: writer.remove_items(sample_ids()),
        lambda: writer.restore_items(sample_ids()),
        lambda: writer.record(Event(rng.choice(["ann", *"uvwxyz"]), name, "like") for name in sample_ids()),
        lambda: writer.undo(Event(rng.choice(["ann", *"uvwxyz"]), name, "like") for name in sample_ids()),
        lambda: writer.set_audience(f"a{rng.randrange(4)}", rng.choice(["public", "followers", "nobody"])),
        writer.build,
    ]
    writer.follow("ann", "a0", "a1")
    for step in range(30):
        rng.choice(changes)()
        clock.now += 1
        reader.feed(None)
        if step % 5 == 4:
            assert read_all_pages(reader) == read_all_pages(make_engine({"surfaces": SURFACES}))


def test_a_catalogue_outgrows_its_arrays_under_a_running_engine(make_engine):
    reader, writer = (make_engine(nominators={"fresh": {}}) for _ in range(2))
    for batch in range(4):
        writer.add_items(
            make_items(900, f"{batch}-", author=lambda n: f"a{n}", created=lambda n, b=batch: NOW - 9999 + 900 * b + n)
        )
        assert reader.feed(None, limit=1).ids == [f"{batch}-899"]
    assert reader.feed(None, exclude=make_ids(range(900), "3-"), limit=1).ids == ["2-899"]


@pytest.fixture
def writer_and_reader(make_engine, monkeypatch):
    """Return a writer, and a function that returns another engine's page ids and round trip count."""
    writer, reader, round_trips = make_engine(), make_engine(nominators={"fresh": {}}), []
    writer.add_items(make_items(2))
    reader.warm()
    send = reader.executor.send
    monkeypatch.setattr(reader.executor, "send", lambda batch: round_trips.append(batch) or send(batch))

    def read_page():
        round_trips.clear()
        return set(reader.feed(None, limit=100).ids), len(round_trips)

    read_page()
    return writer, read_page


def test_one_small_change_costs_no_round_trip(writer_and_reader):
    writer, read_page = writer_and_reader
    writer.add_items([Item("with spaces", title="a b c")])
    assert read_page() == ({"p0", "p1", "with spaces"}, 1)
    writer.remove_items(["p0"])
    assert read_page() == ({"p1", "with spaces"}, 1)


def test_several_changes_or_a_large_one_are_read_from_the_log(writer_and_reader):
    writer, read_page = writer_and_reader
    writer.remove_items(["p0"])
    writer.remove_items(["p1"])
    assert read_page() == (set(), 2)
    writer.add_items(make_items(50, "q"))
    assert read_page() == (set(make_ids(range(50), "q")), 2)


def test_the_copy_of_the_last_change_may_be_lost_or_stale(writer_and_reader, client):
    writer, read_page = writer_and_reader
    key = writer.service.runtime.items.latest_change_key
    writer.remove_items(["p0"])
    assert 0 < client.ttl(key) <= 60
    stale = client.get(key)
    writer.remove_items(["p1"])
    client.set(key, stale)  # as a writer that does not know of the copy leaves it
    assert read_page() == (set(), 2)
    writer.restore_items(["p1"])
    client.delete(key)
    assert read_page() == ({"p1"}, 2)


def test_single_changes_also_enlarge_the_catalogue(writer_and_reader):
    writer, read_page = writer_and_reader
    round_trips = set()
    for n in range(60):  # each brings many new groups
        writer.add_items([Item(f"q{n}", tags=[f"{n}.{tag}" for tag in range(100)])])
        ids, round_trip_count = read_page()
        assert f"q{n}" in ids
        round_trips.add(round_trip_count)
    assert round_trips == {1, 2}
