"""The read model that ranking uses: counts by row, rates by position, and a user's recent trials."""

from typing import ClassVar

import numpy as np
import pytest

from feedloom import Event, Item
from feedloom.components.base import FeedbackReads
from feedloom.components.registry import register_temporarily
from feedloom.index.feedback_counts import (
    ENGAGED_COLUMN,
    EXAMINATION_COLUMN,
    EXAMINATION_SCALE,
    SURPLUS_COLUMN,
    TRIAL_COLUMN,
)
from feedloom.operations import export, restore
from feedloom.plugins import Ranker
from feedloom.storage.keys import hash_item_ids
from tests.helpers import NOW

contexts = []


class ContextCapture(Ranker):
    inline: ClassVar[bool] = True
    reads_feedback: ClassVar[FeedbackReads] = FeedbackReads.IMMEDIATE

    def score(self, context, candidates):
        contexts.append(context)
        return candidates.merged


@pytest.fixture
def make_feed_engine(make_engine, clock):
    def make_feed_engine(exposure, author=None, namespace="test"):
        options = {"exposure": exposure, "repeats": exposure == "off", "include_own": True}
        engine = make_engine(namespace=namespace, **options, nominators={"fresh": {}}, ranker={"kind": kind})
        engine.add_items(Item(f"i{i}", author, created=NOW - i) for i in range(30))
        return engine

    with register_temporarily(ContextCapture) as kind:
        yield make_feed_engine
    contexts.clear()


def capture_context(engine, user="ann"):
    engine.feed(user, peek=True)
    return contexts[-1]


def get_column(engine, column, ids=("i0", "i1", "i2")):
    context = capture_context(engine)
    return context.feedback.counts[context.catalogue.find(ids), column].tolist()


@pytest.mark.parametrize(("exposure", "trials"), [("impressed", [1, 1, 0]), ("served", [1, 1, 1]), ("off", [1, 1, 1])])
def test_trials_and_engagements_are_live_and_survive_redelivery_and_builds(make_feed_engine, clock, exposure, trials):
    engine = make_feed_engine(exposure)
    assert engine.feed("ann", limit=3).ids == ["i0", "i1", "i2"]
    events = [Event("ann", item, "impression", clock.now) for item in ("i0", "i1")]
    events += [Event("ann", "i1", name, clock.now) for name in ("click", "like")]
    events.append(Event("ann", "i0", "dislike", clock.now))
    for _ in range(2):
        engine.record(events)
        for reader in (engine, make_feed_engine(exposure)):
            assert get_column(reader, TRIAL_COLUMN) == trials
            assert get_column(reader, ENGAGED_COLUMN) == [0, 1, 0]
        counts, rates = capture_context(engine).feedback.get_position_rates(exposure)
        assert counts[:4].tolist() == [0, *trials]
        assert rates[1:3].tolist() == [0, 1]
        engine.build()
    engine.undo([Event("ann", "i1", "click"), Event("ann", "i1", "like")])
    assert get_column(engine, ENGAGED_COLUMN) == [0, 0, 0]
    engine.forget_user("ann")
    assert get_column(engine, TRIAL_COLUMN) == [0, 0, 0]


@pytest.mark.parametrize("order", [1, -1])
def test_an_impression_without_a_page_is_engaged_in_either_order(make_feed_engine, clock, order):
    engine = make_feed_engine("served")
    for event in [Event("ann", "late", "impression", clock.now - 9), Event("ann", "late", "click", clock.now)][::order]:
        engine.record([event])
        capture_context(engine)
    engine.add_items(Item(item_id) for item_id in ["late", *range(3000)])  # more than the catalogue's capacity
    assert get_column(engine, ENGAGED_COLUMN, ["late"]) == [1]
    assert get_column(engine, EXAMINATION_COLUMN, ["late"]) == [EXAMINATION_SCALE]


@pytest.mark.parametrize(("exposure", "ids"), [("impressed", ["i1"]), ("served", ["i0", "i1"])])
def test_recent_trials_are_those_of_the_requesting_user(make_feed_engine, clock, exposure, ids):
    engine = make_feed_engine(exposure)
    engine.feed("ann", limit=2)
    engine.record([Event("ann", "i1", "impression"), Event("ann", "i1", "click"), Event("bob", "i5", "impression")])
    trials = capture_context(engine).get_recent_trials()
    expected = {key: item_id == "i1" for key, item_id in zip(hash_item_ids(ids).tolist(), ids, strict=True)}
    assert dict(zip(trials.keys.tolist(), trials.is_engaged.tolist(), strict=True)) == expected
    assert np.array_equal(trials.times, [clock.now] * len(ids))


def test_polling_steady_traffic_adds_no_round_trip(make_feed_engine, clock, monkeypatch):
    engine = make_feed_engine("served")
    engine.feed("ann", limit=1)
    batches = []
    send = engine.executor.send
    monkeypatch.setattr(engine.executor, "send", lambda batch: batches.append(batch) or send(batch))
    for user in range(10):
        clock.now += 5
        engine.feed(user, limit=1)
    assert len(batches) == 20
    assert get_column(engine, TRIAL_COLUMN) == [11, 0, 0]


def reload_and_click(engine, clock, page_count):
    """Serve i0 to ann `page_count` times, and record a click after each page. Returns the clicks."""
    clicks = []
    for _ in range(page_count):
        clock.now += 10
        assert engine.feed("ann", limit=1).ids == ["i0"]
        clicks.append(Event("ann", "i0", "click", clock.now))
        engine.record(clicks[-1:])
    return clicks


def get_rate_counts(engine, item_id="i0"):
    return [get_column(engine, column, [item_id])[0] for column in (TRIAL_COLUMN, ENGAGED_COLUMN)]


@pytest.mark.parametrize("is_built", [False, True])
def test_reloads_are_capped_in_rates_but_not_in_counts_or_reports(make_feed_engine, clock, is_built):
    engine = make_feed_engine("off")
    reload_and_click(engine, clock, 8)
    engine.feed("bob", limit=1)
    if is_built:
        engine.build()
    assert engine.get_item_stats(["i0"])[0].served_count == 9
    (row,) = engine.get_report().rows.values()
    assert (row.served_count, row.event_counts) == (9, {"click": 8})
    for reader in (engine, make_feed_engine("off")):
        assert get_rate_counts(reader) == [4, 3]
        assert capture_context(reader).feedback.totals == [4, 3]
    engine.forget_user("ann")
    assert get_rate_counts(engine) == [1, 0]


def test_reloads_after_a_build_are_capped_until_the_next_recounts_them(make_feed_engine, clock):
    engine = make_feed_engine("off")
    for expected in ([3, 3], [6, 3], [6, 3]):
        reload_and_click(engine, clock, 5)
        assert get_rate_counts(engine) == expected
        engine.build()
        assert get_rate_counts(engine) == [3, 3]


def test_undo_replaces_a_counted_engagement_with_a_capped_one(make_feed_engine, clock):
    engine = make_feed_engine("off")
    for click, expected in zip(reload_and_click(engine, clock, 5), [3, 3, 2, 1, 0], strict=True):
        engine.undo([click])
        assert get_rate_counts(engine) == [3, expected]


def test_restore_keeps_capped_rows_and_their_caps(make_feed_engine, make_engine, clock, tmp_path):
    engine = make_feed_engine("off")
    clicks = reload_and_click(engine, clock, 5)
    engine.record(Event("bob", "i1", name, clock.now - i) for i in range(6) for name in ("impression", "click"))
    export(engine, tmp_path / "backup")
    restore(make_engine(namespace="restored"), tmp_path / "backup")
    restored = make_feed_engine("off", namespace="restored")
    for item_id in ("i0", "i1"):
        assert get_rate_counts(restored, item_id) == get_rate_counts(engine, item_id) == [3, 3]
    stats = restored.get_item_stats(["i0", "i1"])
    assert (stats[0].served_count, stats[1].impression_count) == (5, 6)
    restored.undo(clicks[:3])
    assert get_rate_counts(restored) == [3, 2]


@pytest.mark.parametrize("is_added_late", [False, True])
def test_authors_own_trials_and_engagements_count_in_no_rate(make_feed_engine, is_added_late):
    engine = make_feed_engine("impressed")
    items = [Item("own", "ann")]
    engine.add_items([] if is_added_late else items)
    engine.record(Event(user, "own", name) for user in ("ann", "bob") for name in ("impression", "click"))
    capture_context(engine)
    engine.add_items(items)
    for _ in range(2):
        assert engine.get_item_stats(["own"])[0].impression_count == 2
        for reader in (engine, make_feed_engine("impressed")):
            assert get_rate_counts(reader, "own") == capture_context(reader).feedback.totals == [1, 1]
        engine.build()
    engine.undo([Event("ann", "own", "click")])
    assert get_rate_counts(engine, "own") == [1, 1]


def test_authors_own_page_is_served_but_is_no_trial(make_feed_engine):
    engine = make_feed_engine("off", author="ann")
    assert engine.feed("ann", limit=1).ids == ["i0"]
    for _ in range(2):
        assert engine.get_item_stats(["i0"])[0].served_count == 1
        assert get_rate_counts(engine) == [0, 0]
        engine.build()


def test_one_user_adds_three_engagements_to_an_authors_rate(make_feed_engine):
    engine = make_feed_engine("impressed", author="cat")
    ids = [f"i{i}" for i in range(8)]
    engine.record(Event("ann", item_id, name) for item_id in ids for name in ("impression", "click"))
    for _ in range(2):
        assert get_column(engine, ENGAGED_COLUMN, ids) == [1] * 8
        assert sum(get_column(engine, SURPLUS_COLUMN, ids)) == 5
        engine.build()
    engine.undo(Event("ann", item_id, "click") for item_id in ids)
    assert sum(get_column(engine, ENGAGED_COLUMN, ids)) == sum(get_column(engine, SURPLUS_COLUMN, ids)) == 0
