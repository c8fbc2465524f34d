"""Neighbour lists are prefetched up to the cache's capacity, and the rest are read while the other nominators run."""

import pytest

from feedloom import Engine
from feedloom.index import neighbour_index
from tests import sample_dataset
from tests.helpers import get_source_scores, make_ids, make_items, make_like_events


def record_commands(engine, monkeypatch):
    commands = []
    send = engine.executor.send
    monkeypatch.setattr(
        engine.executor, "send", lambda batch: commands.extend(name for name, *_ in batch) or send(batch)
    )
    return commands


def test_lists_read_on_demand_give_the_same_pages(make_engine, monkeypatch):
    expected = sample_dataset.read_pages(sample_dataset.apply_writes(make_engine()))
    monkeypatch.setattr(neighbour_index, "CAPACITY", 2500)  # more than one request reads, and less than the index
    reader = make_engine()
    reader.warm()
    commands = record_commands(reader, monkeypatch)
    assert sample_dataset.read_pages(reader) == expected
    assert "HMGET" in commands


@pytest.mark.parametrize("kind", ["item_similarity", "similar_author"])
def test_most_active_seeds_are_prefetched_when_the_index_exceeds_the_cache(make_engine, monkeypatch, kind):
    engine = make_engine(nominators={kind: {}})
    engine.add_items(make_items(40, author=lambda n: f"a{n}"))
    engine.record(make_like_events("all", *make_ids(range(40))) + make_like_events("rare", "p7"))
    engine.record([like for n in range(9) for like in make_like_events(f"fan{n}", f"p{20 + n % 2}")])
    engine.build()
    expected = [engine.feed(user, peek=True) for user in ("fan0", "rare")]
    monkeypatch.setattr(neighbour_index, "CAPACITY", 70)  # half of it holds one or two lists
    reader = make_engine(nominators={kind: {}})
    reader.warm()
    commands = record_commands(reader, monkeypatch)
    assert (reader.feed("fan0", peek=True), "HMGET" in commands) == (expected[0], False)
    assert (reader.feed("rare", peek=True), "HMGET" in commands) == (expected[1], True)
    assert all(page.ids for page in expected)


def test_an_item_newer_than_the_build_costs_no_read(make_engine, monkeypatch):
    engine = make_engine(nominators={"item_similarity": {}})
    engine.add_items(make_items(3))
    engine.record(make_like_events("ann", "p0", "p1") + make_like_events("bob", "p0"))
    engine.build()
    reader = make_engine(nominators={"item_similarity": {}})
    reader.warm()
    engine.add_items(make_items(1, "new"))
    engine.record(make_like_events("bob", "new0"))
    commands = record_commands(reader, monkeypatch)
    assert reader.feed("bob").ids == ["p1"]
    assert "HMGET" not in commands


def test_an_embedded_engine_prefetches_an_index_of_any_size(clock, monkeypatch):
    monkeypatch.setattr(neighbour_index, "CAPACITY", 1)
    with Engine("memory://", clock=clock) as engine:
        engine.add_items(make_items(3))
        engine.record(make_like_events("ann", "p0", "p1") + make_like_events("bob", "p0"))
        engine.build()
        engine.warm()
        commands = record_commands(engine, monkeypatch)
        assert get_source_scores(engine.feed("bob"), "item_similarity").keys() == {"p1"}
        assert "HMGET" not in commands
