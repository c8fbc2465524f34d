"""Popularity counts a user once for an item, by their strongest event, and never counts its author."""

from collections import defaultdict

import fakeredis
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feedloom import Engine, Event, Item
from feedloom.index import contributions
from feedloom.storage import summaries
from tests.helpers import DAY, HOUR, NOW, get_source_scores

WEIGHTS = {"view": 1, "like": 3, "comment": 3, "purchase": 5, "dislike": -3, "listen": 2, "skip": -1}
HALF_LIFE = 1000
CONFIG = {
    "events": WEIGHTS,
    "surfaces": {
        count: {"exposure": "off", "nominators": {"trending": {"count": count, "half_life": HALF_LIFE}}}
        for count in ("events", "people")
    },
}
USERS, ITEMS = ["ann", "bob"], ["p0", "p1"]
EVENT_TYPES = [*WEIGHTS, "like", "dislike"]
# Each type has its own millisecond, so that the oracle needs no rule for ties.
EVENTS = st.builds(
    lambda user, item, kind, offset: (user, item, kind, NOW + offset + EVENT_TYPES.index(kind) / 1000),
    st.sampled_from(USERS),
    st.sampled_from([*ITEMS, "p0"]),
    st.sampled_from(EVENT_TYPES),
    st.sampled_from([-30, -20, -10, 10, 20]),
)
OPERATIONS = st.one_of(
    st.tuples(st.just("record"), st.lists(EVENTS, min_size=1, max_size=6)),
    st.tuples(st.just("undo"), st.integers(0, 50)),
    st.tuples(st.just("add"), st.sampled_from([("p0", "ann"), ("p1", "cy")])),
    st.tuples(st.just("build"), st.none()),
)


def compute_expected_popularity(events, authors, now, count):
    """Brute force: each event adds what it changes in the user's largest weight plus their most negative one."""
    histories, totals = defaultdict(list), dict.fromkeys(ITEMS, 0.0)
    for user, item, kind, time in sorted(events, key=lambda event: event[3]):
        history = histories[user, item]
        if time <= now and authors.get(item) != user:
            opposite = {"like": "dislike", "dislike": "like"}.get(kind)
            history[:] = [*(event for event in history if event[0] != opposite), (kind, time)]
    for (_, item), history in histories.items():
        weights = [0]
        for index, (kind, time) in enumerate(history):
            before = max(weights) + min(weights)
            weights.append(WEIGHTS[kind])
            gain = max(weights) + min(weights) - before if count == "events" else index == 0 and WEIGHTS[kind] > 0
            totals[item] += gain * 2 ** ((time - now) / HALF_LIFE)
    return totals


def get_popularity(engine, item_ids=ITEMS, count="events"):
    """Read the table itself, since a page leaves out negative values and items that were not added."""
    runtime = engine.service.runtime
    view = engine.executor.run(runtime.replica.get_current_view(runtime.now()))
    table = view.counters.get_popularity_table(HALF_LIFE, runtime.now(), count == "people")
    return dict(zip(item_ids, table.get_values(view.catalogue.find(item_ids), runtime.now()).tolist(), strict=True))


@settings(max_examples=60)
@given(st.lists(OPERATIONS, min_size=3, max_size=10))
def test_popularity_matches_brute_force_after_each_operation(operations):
    client, now = fakeredis.FakeRedis(server=fakeredis.FakeServer()), NOW
    engine = Engine(client, config=CONFIG, clock=lambda: now)
    recorded, undone, authors = [], set(), {}

    def assert_popularity(reader):
        for count in ("events", "people"):
            expected = compute_expected_popularity(set(recorded) - undone, authors, now, count)
            assert get_popularity(reader, count=count) == pytest.approx(expected, abs=0.02)

    for operation, argument in operations:
        if operation == "record":
            recorded += argument
            engine.record([Event(*event) for event in argument])
        elif operation == "undo" and recorded:
            undone.add(event := recorded[argument % len(recorded)])
            engine.undo([Event(*event)])
        elif operation == "add":
            authors.update([argument])
            engine.add_items([Item(*argument)])
        elif operation == "build":
            engine.build()
        assert_popularity(engine)
    for now in (NOW + 15, NOW + 25):  # noqa: B007 (the clock reads it)
        assert_popularity(engine)
        assert_popularity(Engine(client, config=CONFIG, clock=engine.service.runtime.clock))
    engine.forget_user("bob")
    undone.update(event for event in recorded if event[0] == "bob")
    assert_popularity(engine)


@pytest.mark.parametrize("interval", [1, HOUR, 7 * DAY])
def test_one_user_with_every_type_ranks_below_two_likes(make_engine, interval):
    custom_types = {f"custom{index}": 2 for index in range(30)}
    surface = {"exposure": "off", "nominators": {"trending": {"half_life": "3650d"}}}
    engine = make_engine({"events": custom_types, "surfaces": {"home": surface}})
    types = [*custom_types, "view", "click", "like", "save", "share", "comment", "purchase"] * 4
    engine.record(Event("ann", "repeated", kind, NOW - interval * index) for index, kind in enumerate(types))
    engine.record(Event(user, "liked", "like", NOW - 60) for user in ("bob", "cy"))
    assert engine.feed(None).ids == ["liked", "repeated"]
    engine.build()
    assert engine.feed(None).ids == ["liked", "repeated"]


@pytest.mark.parametrize("build_first", [False, True])
def test_author_events_stop_counting_when_the_item_arrives(make_engine, build_first):
    engine = make_engine(CONFIG)
    engine.add_items([Item("control", "cy")])
    engine.record(Event(user, item, "comment", NOW) for user, item in [("ann", "late"), ("ann", "control")])
    if build_first:
        engine.build()
    engine.feed(None, "events")
    engine.add_items([Item("late", "ann")])
    assert get_source_scores(engine.feed(None, "events"), "trending") == pytest.approx({"control": 3})
    engine.update_item("late", author="bob")
    assert get_source_scores(engine.feed(None, "events"), "trending") == pytest.approx({"control": 3, "late": 3})


def test_build_limits_the_entries_that_keep_their_user(make_engine, monkeypatch):
    monkeypatch.setattr(contributions, "MAX_UNLISTED_ENTRIES", 2)
    engine = make_engine(CONFIG)
    engine.record(Event(f"u{index}", "p0", "view", NOW - index / 100) for index in range(5))
    engine.build()
    (table, _) = engine.executor.run(engine.service.runtime.replica.get_current_view(NOW)).counters.get_count_tables()
    assert (table.users != 0).sum() == 2
    assert get_popularity(engine)["p0"] == pytest.approx(5, rel=1e-3)


def test_build_batches_do_not_split_a_user(make_engine, monkeypatch):
    monkeypatch.setattr(summaries, "_BATCH_SIZE", 4)
    engine = make_engine(CONFIG)
    engine.record(Event(f"u{user}", "p0", "view", NOW - age / 1000) for user in range(7) for age in range(user + 1))
    engine.build()
    assert get_popularity(engine)["p0"] == pytest.approx(7, rel=1e-3)


def test_undo_is_exact_when_weights_changed_after_the_build(make_engine):
    builder, reader = make_engine(CONFIG), make_engine(CONFIG | {"events": WEIGHTS | {"view": 9}})
    events = [Event("ann", "p0", "like", NOW - 20), Event("ann", "p0", "view", NOW - 10)]
    builder.record(events)
    builder.build()
    reader.undo(events)
    assert get_popularity(reader)["p0"] == 0


def test_retention_promotes_the_earliest_remaining_event(make_engine, clock):
    engine = make_engine(CONFIG | {"retention": {"events": 100}})
    engine.record([Event("ann", "p0", "purchase", NOW - 90), Event("ann", "p0", "view", NOW)])
    assert get_popularity(engine)["p0"] == pytest.approx(5 * 2 ** (-90 / HALF_LIFE))
    clock.now += 50
    engine.build()
    assert get_popularity(engine)["p0"] == pytest.approx(2 ** (-50 / HALF_LIFE), rel=1e-3)


def test_outbox_entries_do_not_split_a_summary(server):
    with Engine(server.url, config=CONFIG, clock=lambda: NOW) as engine:
        item_ids = [f"p{index}" for index in range(7000)]
        for types in (["view", "listen"], ["purchase"]):  # the second call writes 5 rows an item, over one entry
            engine.record(Event("ann", item, kind, NOW) for item in item_ids for kind in types)
        assert set(get_popularity(engine, item_ids).values()) == {5}
    (stream,) = server.client.keys("*:outbox")
    payloads = [payload for _, fields in server.client.xrange(stream) for payload in fields.values()]
    assert len(payloads) == 3
    assert all(payload[8] & 2 for payload in payloads)
