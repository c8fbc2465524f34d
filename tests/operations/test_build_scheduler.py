"""When a build is due, and which scheduler starts it."""

from functools import partial

import pytest

from feedloom import Event, Item
from feedloom.engine.build_scheduler import BuildScheduler, get_build_status

INTERVAL = 600


def is_due(engine):
    return engine.executor.run(get_build_status(engine.service.runtime, INTERVAL)).is_due


@pytest.fixture
def built_engine(make_engine):
    engine = make_engine()
    engine.add_items([Item("p", "ann")])
    engine.record([Event("bob", "p")])
    engine.build()
    return engine


def test_empty_or_unchanged_namespace_is_not_due(make_engine, built_engine, clock):
    assert not is_due(make_engine(namespace="empty"))
    built_engine.feed("cy", peek=True)
    clock.now += 100 * INTERVAL
    assert not is_due(built_engine)


@pytest.mark.parametrize(
    "change",
    [
        lambda engine: engine.record([Event("cy", "p")]),
        lambda engine: engine.undo([Event("bob", "p")]),
        lambda engine: engine.update_item("p", tags=["food"]),
        lambda engine: engine.forget_user("ann"),
        lambda engine: engine.forget_user("bob"),
        lambda engine: engine.reload({"events": {"view": 2}}),
        lambda engine: engine.feed("cy"),
    ],
    ids=["event", "undo", "item", "forgotten_author", "forgotten_user", "settings", "page"],
)
def test_change_makes_one_build_due(built_engine, clock, change):
    change(built_engine)
    assert not is_due(built_engine)
    clock.now += INTERVAL
    assert is_due(built_engine)
    built_engine.build()
    clock.now += INTERVAL
    assert not is_due(built_engine)


def test_retention_makes_a_build_due_without_a_change(make_engine, built_engine, clock):
    engine = make_engine({"retention": {"events": "1d"}})
    engine.build()
    clock.now += INTERVAL
    assert is_due(engine)


def test_event_dated_after_a_build_makes_another_due(built_engine, clock):
    built_engine.record([Event("cy", "p", time=clock.now + 30)])
    built_engine.build()
    clock.now += 20
    assert not is_due(built_engine)
    clock.now += INTERVAL
    assert is_due(built_engine)


def test_interval_doubles_from_the_first_events_up_to_its_setting(make_engine, clock):
    engine = make_engine()
    engine.add_items([Item("p")])
    assert is_due(engine)
    for _ in range(12):
        engine.build()
    for index, expected in enumerate((2, 2, 4, 8, 16, 32, 64, 128, 256, 512, INTERVAL, INTERVAL)):
        engine.record([Event(f"u{index}", "p")])
        clock.now += expected - 1
        assert not is_due(engine)
        clock.now += 1
        assert is_due(engine)
        engine.build()


class FakeBuild:
    def __init__(self, started):
        self.outcome = None
        started.append(self)

    def get_outcome(self):
        return self.outcome

    def close(self):
        pass


def test_one_scheduler_starts_the_build_and_another_retries_a_failure(make_engine):
    engine, started, outcomes = make_engine(), [], []
    engine.add_items([Item("p")])
    first, second = (BuildScheduler(INTERVAL, partial(FakeBuild, started), outcomes.append) for _ in range(2))
    for scheduler in (first, second, first, second):
        scheduler.poll(engine)
    assert len(started) == 1
    started[0].outcome = "failed"
    first.poll(engine)
    assert (len(started), outcomes) == (1, ["failed"])
    second.poll(engine)
    assert len(started) == 2
