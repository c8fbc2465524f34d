"""A history in segments behaves like one in its document, and a call transfers only a bounded part of it."""

import random

import numpy as np
import pytest

from feedloom import Engine, Event
from feedloom.operations import export, restore
from feedloom.storage import documents, event_segments, migration, segments
from feedloom.storage import feedback as stored_feedback
from feedloom.storage.documents import FEEDBACK_DOCUMENT, USER_DOCUMENT, VersionedHash, read_documents
from feedloom.storage.keys import hash_user_id
from feedloom.storage.segmented_fields import MAX_INLINE_ROWS
from tests.helpers import DAY, NOW, get_source_scores, make_items
from tests.interleaving import run_interleaved
from tests.traffic import measure_traffic

CONFIG = {
    "retention": {"events": "30d"},
    "surfaces": {
        "home": {"nominators": {"fresh": {}}, "exposure": "off", "ranker": {"kind": "merged"}},
        "shelf": {"nominators": {"fresh": {}}, "exposure": "off", "repeats": True},
        "popular": {"nominators": {"trending": {"half_life": "9d"}}, "exposure": "off"},
        "again": {"nominators": {"history": {}}, "exposure": "off"},
    },
}
ON_REDIS = pytest.mark.parametrize("client", ["redis"], indirect=True)
LONG = MAX_INLINE_ROWS + 100


def make_events(count, item_count, event_type="view", user="ann", end=NOW - 60):
    return [Event(user, f"p{n % item_count}", event_type, end - n / 10) for n in range(count)]


def read_rows(engine, user="ann"):
    """Return the user's stored events, values, impressions and engagements."""
    keys = engine.service.runtime.keys
    (events,), (feedback,) = (
        engine.executor.run(read_documents(keys, [hash_user_id(user)], kind))
        for kind in (USER_DOCUMENT, FEEDBACK_DOCUMENT)
    )
    return [events.get(b"e"), events.get(b"ev"), feedback.get(b"i"), feedback.get(b"g")]


def read_state(engine):
    return (
        read_rows(engine),
        read_rows(engine, "bob"),
        engine.feed("ann", limit=100, peek=True).ids,
        {item: round(score, 6) for item, score in get_source_scores(engine.feed(None, "popular"), "trending").items()},
        engine.get_item_stats([f"p{n}" for n in range(12)]),
    )


def list_segment_keys(client, namespace="test"):
    return sorted(set(client.scan_iter(f"feedloom:{namespace}:*:[ui]s:*", count=1000)))


def run_scenario(engine, clock, seed, step_count):
    """Return the state after each of some random changes to a long history."""
    generator, states = random.Random(seed), []
    clock.now = NOW
    engine.add_items(make_items(40))
    engine.record(make_events(LONG, 3, end=NOW - 2 * DAY) + make_events(LONG, 3, "impression", end=NOW - 2 * DAY))

    def make_event(types, user="ann"):
        event_type = generator.choice(types)
        value = generator.choice([None, 1, 5]) if event_type == "rating" else None
        time = NOW + generator.choice([-2 * DAY, -600, 0, 600]) + generator.randrange(4) * 100
        return Event(user, f"p{generator.randrange(12)}", event_type, time, value)

    types = ["view", "view", "like", "dislike", "save", "rating", "rating"]
    for _ in range(step_count):
        clock.now += 20
        match generator.randrange(8):
            case 0:
                engine.undo([make_event(types) for _ in range(8)])
            case 1:
                event = make_event(types)
                engine.undo([Event(event.user, event.item, event.type)])
            case 2:
                engine.feed("ann", "shelf", limit=generator.randrange(1, 12))
                # The page can precede future-dated events. In a long history, only a write on an item attributes those.
                engine.record(Event("ann", f"p{n}", "dislike", NOW - 999) for n in range(12))
            case _:
                engine.record([make_event([*types, "impression"]) for _ in range(generator.choice([1, 2, 30]))])
        states.append(read_state(engine))
    engine.record(make_event(types, "bob") for _ in range(50))
    for change in (
        lambda: engine.suspend_user("ann"),
        lambda: engine.reinstate_user("ann"),
        lambda: engine.merge_users("ann", "bob"),
        engine.build,
        lambda: engine.forget_user("bob"),
    ):
        change()
        states.append(read_state(engine))
    return states


def test_segmented_history_has_the_same_effects_as_an_inline_one(make_engine, clock, client, monkeypatch, request):
    monkeypatch.setattr(segments, "MAX_SEGMENT_ROWS", 64 if "fakeredis" in request.node.name else 8)
    monkeypatch.setattr(stored_feedback, "MAX_UNFILTERED_PAGES", 2)
    step_count = 8 if "fakeredis" in request.node.name else 50
    actual = run_scenario(make_engine(CONFIG), clock, 0, step_count)
    assert list_segment_keys(client) == []  # each was moved or erased
    monkeypatch.undo()
    monkeypatch.setattr(documents, "prepare_segments", lambda *_: iter(()))
    expected = run_scenario(make_engine(CONFIG, "inline"), clock, 0, step_count)
    assert any(state[0][3] for state in expected)
    for step, (actual_state, expected_state) in enumerate(zip(actual, expected, strict=True)):
        assert (step, actual_state) == (step, expected_state)


@ON_REDIS
@pytest.mark.parametrize(
    ("event_type", "item_count"), [("view", 1), ("view", 100), ("view", 10**9), ("like", 1), ("impression", 10**9)]
)
def test_traffic_of_a_write_is_independent_of_the_history(make_engine, event_type, item_count):
    engine, byte_counts = make_engine(CONFIG), []
    for user, count in (("ann", LONG), ("bob", 5 * LONG)):
        engine.record(make_events(count, item_count, event_type, user, end=NOW - 2 * DAY))
        calls = [
            engine.service.record([Event(user, "p0", "view", NOW), Event(user, "p0", "like", NOW)]),
            engine.service.record([Event(user, "p0", "view", NOW - 2 * DAY - 9.95)]),
            engine.service.set_interests(user, ["jazz"]),
        ]
        byte_counts.append(np.array([measure_traffic(engine, call).byte_count for call in calls]))
    assert (byte_counts[1] < 1.5 * byte_counts[0]).all()


@ON_REDIS
def test_feed_reads_recent_events_and_excludes_all_acted_items(make_engine):
    engine = make_engine(CONFIG)
    engine.add_items(make_items(103))
    engine.record([Event("bob", "p100", "purchase", NOW - 9 * DAY), Event("bob", "p101", "view", NOW - 9 * DAY)])
    engine.record(make_events(2000, 100) + make_events(5 * LONG, 100, user="bob"))
    assert (engine.feed("bob").ids, engine.feed("bob", "again").ids) == (["p102"], ["p100"])
    ordinary, long = (measure_traffic(engine, engine.service.feed(user, peek=True)) for user in ("ann", "bob"))
    assert long.byte_count < ordinary.byte_count
    assert long.round_trip_count == ordinary.round_trip_count + 1
    engine.undo([Event("bob", "p101", "view")])
    assert engine.feed("bob").ids == ["p101", "p102"]


@ON_REDIS
def test_history_is_unchanged_by_segments_and_by_future_events(make_engine):
    engine = make_engine(CONFIG)
    engine.record(make_events(LONG, 1, end=NOW + DAY) + make_events(LONG, 7))
    (window,) = engine.executor.run(
        read_documents(engine.service.runtime.keys, [hash_user_id("ann")], USER_DOCUMENT, segments.select_no_rows)
    )
    count = event_segments.RECENT_EVENTS_PER_TYPE
    all_events = read_rows(engine)[0]
    assert window.get(b"e") == all_events[16 * (LONG - count) : 16 * LONG] + all_events[-16 * count :]


@ON_REDIS
def test_record_reads_only_the_pages_with_its_items(make_engine):
    engine, byte_counts = make_engine(CONFIG), []
    engine.add_items(make_items(21))
    for user, page_count in (("ann", 300), ("bob", 900)):
        engine.feed(user, "shelf", limit=21)
        for _ in range(page_count):
            engine.feed(user, "shelf")
        engine.record([Event(user, "p1", "view")])
        byte_counts.append(measure_traffic(engine, engine.service.record([Event(user, "p20", "like")])).byte_count)
        assert len(read_rows(engine, user)[3]) == 2 * 16
    assert byte_counts[1] < 1.1 * byte_counts[0]


@ON_REDIS
@pytest.mark.parametrize("item_count", [100, 10**9])
def test_traffic_of_a_bulk_load_is_linear(make_engine, monkeypatch, item_count):
    monkeypatch.setattr("feedloom.engine.events.MAX_EVENTS_PER_COMMIT", 2048)
    byte_counts = []
    for count in (10_000, 40_000):
        engine = make_engine(CONFIG, f"load{count}")
        byte_counts.append(measure_traffic(engine, engine.service.record(make_events(count, item_count))).byte_count)
    assert byte_counts[1] < 4.5 * byte_counts[0]


@ON_REDIS
def test_concurrent_writers_and_readers_lose_nothing(make_engine):
    engine, generator = make_engine(CONFIG), random.Random(0)
    engine.record(make_events(LONG, 50))
    for n in range(20):
        calls = [engine.service.record([Event("ann", f"p{n + i}", "view", NOW - DAY + n)]) for i in range(3)]
        run_interleaved(engine, generator, engine.service.export_user("ann"), *calls)
    assert len(engine.export_user("ann")["events"]) == LONG + 60


@ON_REDIS
def test_segments_are_exported_and_expire(make_engine, clock, client, tmp_path):
    engine, copy = make_engine(CONFIG), make_engine(CONFIG, "copy")
    engine.record(make_events(LONG, 50) + make_events(LONG, 50, "impression"))
    assert sorted(client.ttl(key) > 0 for key in list_segment_keys(client)) == [False, True]
    export(engine, tmp_path)
    restore(copy, tmp_path)
    assert read_rows(copy) == read_rows(engine)
    clock.now += 31 * DAY
    engine.build()
    assert list_segment_keys(client) == []
    engine.build()
    assert list(client.scan_iter("feedloom:test:*:[ui]:*", count=1000)) == []


def test_long_history_of_format_1_moves_to_segments(server, clock, monkeypatch):
    monkeypatch.setattr(migration, "FORMAT_CHECK_SECONDS", 0)
    engine = Engine(server.client, config=CONFIG, namespace="test", clock=clock)
    engine.record(make_events(LONG, 50))
    expected = read_rows(engine)
    old_document = VersionedHash("", b"", USER_DOCUMENT, {b"v": b"12345678", b"n": b"ann"})
    old_document.put(b"e", expected[0])
    keys = engine.service.runtime.keys
    server.client.delete(
        key := keys.get_user_key(hash_user_id("ann"), USER_DOCUMENT), *list_segment_keys(server.client)
    )
    server.client.hset(key, mapping=old_document.fields)
    server.client.set(keys.format_key, 1)
    engine = Engine(server.client, config=CONFIG, namespace="test", clock=clock)
    assert engine.feed("ann").ids == []
    assert (read_rows(engine), len(list_segment_keys(server.client))) == (expected, 1)
