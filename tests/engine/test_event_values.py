"""Event values, and the table forms of `[events]`."""

import json
import math
from random import Random

import numpy as np
import pytest

from feedloom import ConfigError, Event, InputError, Item
from feedloom.config import load
from feedloom.config.toml_writer import format_config
from feedloom.engine import compile_config
from feedloom.engine.arguments import parse_request
from feedloom.engine.context_loader import load_context, resolve_surface
from feedloom.operations import export, restore
from feedloom.storage.documents import USER_DOCUMENT
from feedloom.storage.keys import hash_user_id

NO_DECAY_SECONDS = 1e10
EVENT_TYPES = {
    "upvote": {"weight": 2, "once": True},
    "dwell": {"weight": 0.5, "weights_by_value": [[0, -1], [10, 4]], "once": False},
}


def get_context_values(engine, user, item_ids):
    """Return the popularity of `item_ids`, and the user's interest in each, without decay."""
    runtime = engine.service.runtime
    runtime.replica.expect_events()
    request = parse_request(user, "home", {})
    context, _ = engine.executor.run(load_context(runtime, request, resolve_surface(runtime, request)))
    rows = context.catalogue.find(item_ids)
    interests = dict(zip(*[array.tolist() for array in context.recent_items(1000, NO_DECAY_SECONDS)], strict=True))
    popularity = runtime.replica.view.counters.get_popularity_table(NO_DECAY_SECONDS, context.now)
    return popularity.get_values(rows, context.now).tolist(), [interests.get(row, 0) for row in rows.tolist()]


def compute_expected_weights(events, now):
    """Return one user's contribution to one item's popularity, and their interest in it, by brute force."""
    values = {}
    for event in events:
        if event.time <= now:
            values.setdefault((event.time, event.type), []).extend([] if event.value is None else [event.value])
    counted = []
    interest = 0
    for name in ("view", "upvote", "rating", "dwell"):
        points = {"rating": ([1, 3, 5], [-3, 0, 3]), "dwell": ([0, 10], [-1, 4])}.get(name)
        default = {"view": 1, "upvote": 2, "rating": 0, "dwell": 0.5}[name]
        deliveries = [values[key] for key in sorted(values) if key[1] == name]
        valued = [np.interp(max(numbers), *points) for numbers in deliveries if numbers and points]
        if deliveries:
            counted.append(valued[-1] if valued else default)
            is_once = name in ("upvote", "rating")
            interest += counted[-1] if is_once else sum(valued) + default * (len(deliveries) - len(valued))
    return max([0, *counted]) + min([0, *counted]), interest


@pytest.mark.parametrize("seed", range(4))
def test_weights_match_brute_force_for_any_delivery_order(make_engine, clock, seed):
    random = Random(seed)
    engine = make_engine({"events": EVENT_TYPES})
    item_ids = ["a", "b", "c"]
    engine.add_items([Item(item_id) for item_id in item_ids])
    start = clock()
    events = [
        Event(
            user=random.choice(["ann", "bob"]),
            item=random.choice(item_ids),
            type=random.choice(["view", "upvote", "rating", "rating", "dwell"]),
            time=start + 10 * random.randint(-5, 2),
            value=random.choice([None, 0.5, 1, 2.25, 4, 7.1]),
        )
        for _ in range(70)
    ]
    delivered = []
    undone = set()
    for step in range(7):
        batch = events[10 * step : 10 * step + 10]
        engine.record(batch + random.sample(delivered, min(3, len(delivered))))
        delivered += batch
        target = random.choice(delivered)
        engine.undo([Event(target.user, target.item, target.type, target.time)])
        undone.add((target.user, target.item, target.type, target.time))
        if step in (2, 5):
            engine.build()
        if step in (3, 5):
            clock.now += 10
        live = [event for event in delivered if (event.user, event.item, event.type, event.time) not in undone]
        expected = {
            user: [
                compute_expected_weights([e for e in live if (e.user, e.item) == (user, item_id)], clock())
                for item_id in item_ids
            ]
            for user in ("ann", "bob")
        }
        popularity, interests = get_context_values(engine, "ann", item_ids)
        assert popularity == pytest.approx(np.sum(list(expected.values()), axis=0)[:, 0].tolist(), abs=1e-5)
        assert interests == pytest.approx([interest for _, interest in expected["ann"]], abs=1e-5)
    engine.forget_user("ann")
    engine.forget_user("bob")
    assert get_context_values(engine, "ann", item_ids) == ([0, 0, 0], [0, 0, 0])


@pytest.mark.parametrize("nominator", ["item_similarity", "session_knn", "trending"])
def test_a_low_rating_or_re_rating_is_not_interest(make_engine, clock, nominator):
    engine = make_engine({"surfaces": {"home": {"nominators": {nominator: {}}}}})
    engine.add_items([Item(item_id) for item_id in ("seed", "good", "bad", "re-rated")])
    for user in ("bob", "cy", "di"):
        ratings = [("seed", 5), ("re-rated", 5), ("good", 4.5), ("bad", 1), ("re-rated", 2)]
        engine.record(Event(user, item, "rating", clock() - 60 + i, stars) for i, (item, stars) in enumerate(ratings))
    engine.record([Event("ann", "seed", "rating", clock() - 9, 5)])
    if nominator != "item_similarity":
        assert engine.feed("ann", peek=True).ids == ["good"]
    engine.build()
    assert engine.feed("ann", peek=True).ids == ["good"]


def test_values_survive_export_and_restore_exactly(make_engine, clock, tmp_path):
    values = [0.1 + 0.2, -1.7e308, 5e-324, None, 0.0]
    source = make_engine()
    source.record(Event("ann", "a", "purchase", clock() - 9 + i, value) for i, value in enumerate(values))
    assert [event.get("value") for event in source.export_user("ann")["events"]] == values
    export(source, tmp_path / "export")
    target = make_engine(namespace="restored")
    restore(target, tmp_path / "export")
    assert json.dumps(target.export_user("ann")) == json.dumps(source.export_user("ann"))


@pytest.mark.parametrize("removal", ["undo", "forget_user", "retention"])
def test_removed_events_leave_no_value_in_the_document(make_engine, client, clock, removal):
    engine = make_engine({"retention": {"events": "1h"}})
    key = engine.service.runtime.keys.get_user_key(hash_user_id("ann"), USER_DOCUMENT)
    engine.record([Event("ann", "a", "view", clock() + 7200)])
    assert not client.hexists(key, "ev")
    engine.record([Event("ann", "a", "purchase", clock() - 1, 1234.5)])
    assert client.hexists(key, "ev")
    if removal == "undo":
        engine.undo([Event("ann", "a", "purchase")])
    elif removal == "forget_user":
        engine.forget_user("ann")
    else:
        clock.now += 3601
        engine.build()
    assert not client.hexists(key, "ev")


@pytest.mark.parametrize("value", [math.nan, math.inf, 10**400, "4", True, [1]])
def test_invalid_value_is_located_and_nothing_is_written(make_engine, value):
    engine = make_engine()
    with pytest.raises(InputError, match=r"events\[1\].*value must be a"):
        engine.record([Event("ann", "a", "rating", value=4), Event("ann", "b", "rating", value=value)])
    assert not engine.is_known("ann")


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"once": True}, "events.x: give weight, weights_by_value or both"),
        ({"wieght": 1}, "events.x.wieght: unknown key; did you mean 'weight'"),
        ({"weights_by_value": [[2, 1], [2, 3]]}, "must ascend, but 2 follows 2"),
        ({"weights_by_value": [[1, 2, 3]]}, "events.x.weights_by_value.0"),
        ({"weights_by_value": [[1, 1e9]]}, "must be within"),
        ("3", "events.x: should be a valid number"),
    ],
)
def test_invalid_event_table_is_reported(entry, message):
    with pytest.raises(ConfigError, match=message):
        load({"events": {"x": entry}})


def test_event_tables_inherit_built_in_weights_and_are_printed_as_valid_toml(tmp_path):
    compiled_config = compile_config({"events": EVENT_TYPES | {"share": {"once": True}}})
    assert compiled_config.config.events["share"].weight == 4
    (tmp_path / "feed.toml").write_text(format_config(compiled_config.dump_config()))
    assert load(tmp_path / "feed.toml").events == compiled_config.config.events
