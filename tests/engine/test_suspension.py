import random

import pytest

from feedloom import Event, InputError, Item
from feedloom.operations import export, restore
from feedloom.storage import events as stored_events
from tests.helpers import DAY, NOW, get_source_scores, make_items, make_like_events
from tests.interleaving import PausedCall, run_interleaved

TRENDING = {"nominators": {"trending": {"half_life": "1d"}}, "exposure": "off"}


@pytest.fixture
def engine(make_engine):
    engine = make_engine(**TRENDING)
    engine.add_items([*make_items(6, author=lambda n: f"a{n}"), Item("spam", "bot"), Item("rt", "a0", original="spam")])
    engine.record(make_like_events("ann", "p0", "p1"))
    return engine


def get_popularity(engine):
    return get_source_scores(engine.feed(None), "trending")


def test_items_and_their_reposts_are_hidden_and_the_audience_is_kept(engine):
    engine.follow("fan", "bot")
    engine.set_audience("bot", "followers")
    engine.suspend_user("bot")
    assert engine.rank("fan", ["spam", "rt", "p0"]).ids == ["p0"]
    assert [engine.why("fan", item).rule for item in ("spam", "rt")] == ["suspended"] * 2
    assert (engine.export_user("bot")["suspended"], engine.export_user("bot")["audience"]) == (True, "followers")
    engine.reinstate_user("bot")
    assert engine.rank("fan", ["spam"]).ids == ["spam"]
    assert engine.why("ann", "spam").rule == "audience"
    engine.suspend_user("bot")
    engine.set_audience("bot", "public")
    assert engine.why("ann", "spam").rule == "suspended"
    engine.reinstate_user("bot")
    assert engine.rank("ann", ["spam"]).ids == ["spam"]


@pytest.mark.parametrize("has_build", [False, True])
def test_events_stop_counting_until_reinstatement(engine, has_build, monkeypatch):
    monkeypatch.setattr(stored_events, "MAX_EVENTS_PER_COMMIT", 1)
    without_bot = get_popularity(engine)
    engine.record([*make_like_events("bot", "p0", "p2", "p4"), Event("bot", "p3", "rating", NOW, 5)])
    with_bot = get_popularity(engine)
    engine.undo([Event("bot", "p2", "like")])
    engine.record(make_like_events("bot", "p5"))
    for _ in range(2):
        engine.suspend_user("bot")
    engine.record(make_like_events("bot", "p2", time=NOW - 1))
    engine.undo([Event("bot", "p5", "like")])
    if has_build:
        engine.build()
    assert get_popularity(engine) == pytest.approx(without_bot, rel=0.01)
    assert engine.get_item_stats(["p0"])[0].event_counts["like"] == 1
    for _ in range(2):
        engine.reinstate_user("bot")
    assert get_popularity(engine) == pytest.approx(with_bot, rel=0.01)
    assert engine.get_item_stats(["p0"])[0].event_counts["like"] == 2


def test_builds_omit_neighbours_and_impressions(make_engine):
    engine = make_engine(nominators={"item_similarity": {}}, exposure="off")
    engine.add_items(make_items(2))
    engine.record([Event("bot", "p1", "impression", NOW), *make_like_events("bot", "p0", "p1")])
    for change_user, expected in ((engine.suspend_user, []), (engine.reinstate_user, ["p1"])):
        change_user("bot")
        engine.build()
        assert engine.feed(None, items=["p0"]).ids == expected
        assert engine.get_item_stats(["p1"])[0].impression_count == len(expected)


def test_friends_ignores_a_suspended_friend(make_engine):
    engine = make_engine(nominators={"friends": {"fewest": 1}}, exposure="off")
    engine.add_items(make_items(1))
    engine.follow_many([("ann", "bot"), ("bot", "ann")])
    engine.record(make_like_events("bot", "p0"))
    assert engine.feed("ann").ids == ["p0"]
    engine.suspend_user("bot")
    assert engine.feed("ann").ids == []


def test_retention_keeps_the_ids_of_discounted_events(make_engine):
    engine = make_engine({"retention": {"items": "1d"}})
    engine.add_items([Item("old", created=NOW - 2 * DAY), Item("new")])
    engine.record(make_like_events("bot", "old"))
    engine.suspend_user("bot")
    engine.build()
    assert [event["item"] for event in engine.export_user("bot")["events"]] == ["old"]


def test_forgetting_retracts_nothing_twice(engine):
    expected = get_popularity(engine)
    engine.record([*make_like_events("bot", "p0"), Event("bot", "p0", "impression"), Event("ann", "p0", "impression")])
    engine.suspend_user("bot")
    engine.build()
    engine.forget_user("bot")
    assert get_popularity(engine) == pytest.approx(expected, rel=0.01)
    assert engine.get_item_stats(["p0"])[0].impression_count == 1
    exported = engine.export_user("bot")
    assert (exported["suspended"], exported["events"], exported["impressions"]) == (False, [], [])


def test_export_restores_the_suspension(engine, make_engine, tmp_path):
    expected = get_popularity(engine)
    engine.record(make_like_events("bot", "p2"))
    engine.suspend_user("bot")
    export(engine, tmp_path / "export")
    restored = make_engine(namespace="restored", **TRENDING)
    restore(restored, tmp_path / "export")
    assert restored.why("ann", "spam").rule == "suspended"
    assert get_popularity(restored) == pytest.approx(expected, rel=0.01)
    restored.reinstate_user("bot")
    assert "p2" in get_popularity(restored)


def test_crashes_and_races_converge(engine):
    engine.record(make_like_events("bot", "p2"))
    for seed in range(10):
        PausedCall(engine, engine.service.suspend_user("bot")).run_trips(seed)
        calls = engine.service.suspend_user("bot"), engine.service.reinstate_user("bot")
        run_interleaved(engine, random.Random(seed), *calls)
        is_suspended = engine.export_user("bot")["suspended"]
        assert (engine.why("ann", "spam").rule == "suspended") == is_suspended
        assert engine.get_item_stats(["p2"])[0].event_counts.get("like", 0) == (not is_suspended)


def test_invalid_user_is_rejected(engine):
    with pytest.raises(InputError, match="user"):
        engine.suspend_user(None)
