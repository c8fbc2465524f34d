from itertools import count

import pytest

from feedloom import Engine, Event, InputError, Item
from feedloom.engine import user_merge
from feedloom.operations import export, restore
from tests.helpers import DAY, NOW, get_source_scores, make_items, make_like_events
from tests.interleaving import PausedCall

FRESH = {"nominators": {"fresh": {}}, "ranker": {"kind": "newest"}}
CONFIG = {
    "surfaces": {
        "home": FRESH,
        "email": FRESH | {"exposure_scope": "email"},
        "popular": {"nominators": {"trending": {"half_life": "1d"}}, "exposure": "off"},
    }
}
GUEST_EVENTS = [*make_like_events("guest", "p7", "p8"), Event("guest", "p9", "rating", NOW, 5)]


def populate(engine):
    engine.add_items(make_items(12, author=lambda n: f"a{n}"))
    engine.feed("guest", limit=2)
    engine.feed("guest", "email", limit=1)
    engine.feed("ann", limit=1)
    engine.record([*GUEST_EVENTS, Event("guest", "p2", "impression", NOW), *make_like_events("ann", "p6", "p7")])
    engine.undo(make_like_events("guest", "p6"))
    engine.follow("guest", "a1", "ann")
    engine.block("guest", "a3")
    engine.block("a4", "guest")
    engine.mute("guest", authors=["a5"], words=["cat"])
    engine.set_interests("guest", ["tea", "art"])
    engine.set_interests("ann", ["art"])
    engine.set_user_attributes("guest", {"lang": "de", "age": 30})
    engine.set_user_attributes("ann", {"lang": "en"})
    return engine


@pytest.fixture
def engine(make_engine):
    return populate(make_engine(CONFIG))


def assert_merged(engine):
    assert engine.export_user("guest") == engine.export_user("unknown") | {"user": "guest"}
    ann = engine.export_user("ann")
    events = {event["item"]: event.get("value") for event in ann["events"]}
    assert (events, len(ann["events"])) == ({"p7": None, "p8": None, "p9": 5}, 3)
    assert (ann["follows"], ann["blocks"], ann["interests"]) == (["a1"], ["a3"], ["art", "tea"])
    assert (ann["attributes"], ann["mutes"]["words"]) == ({"lang": "en", "age": 30}, ["cat"])
    assert sorted(row["item"] for row in ann["served"]) == ["p0", "p0", "p0", "p1"]
    assert engine.feed("ann", peek=True).ids == ["p6", "p10", "p11"]
    assert engine.feed("ann", "email", peek=True).ids[:2] == ["p1", "p2"]
    served, seen, liked = engine.get_item_stats(["p1", "p2", "p7"])
    assert (served.served_count, seen.impression_count, liked.event_counts["like"]) == (1, 1, 1)
    scores = get_source_scores(engine.feed(None, "popular", peek=True), "trending")
    assert scores.keys() == {"p7", "p8", "p9"}
    assert scores["p7"] == pytest.approx(scores["p8"])


def test_merge_is_idempotent_and_ignores_redeliveries(engine, monkeypatch):
    monkeypatch.setattr(user_merge, "MAX_EVENTS_PER_COMMIT", 2)
    for _ in range(2):
        engine.merge_users("guest", "ann")
        engine.record([*GUEST_EVENTS, *make_like_events("ann", "p6")])
        assert_merged(engine)
    engine.record([Event("guest", "p2", "impression", NOW)])
    engine.build()
    assert engine.get_item_stats(["p2"])[0].impression_count == 1


def test_retry_completes_a_merge_that_crashed(server, clock):
    for round_trip_count in count(step=3):
        engine = populate(Engine(server.client, config=CONFIG, namespace=f"n{round_trip_count}", clock=clock))
        is_done = PausedCall(engine, engine.service.merge_users("guest", "ann")).run_trips(round_trip_count)
        engine.merge_users("guest", "ann")
        assert_merged(engine)
        if is_done:
            break


def test_later_events_stay_with_the_source_until_the_next_merge(engine):
    engine.merge_users("guest", "ann")
    engine.record(make_like_events("guest", "p10", time=NOW - 5))
    engine.undo(make_like_events("guest", "p8"))
    engine.merge_users("guest", "ann")
    engine.merge_users("ann", "ann")
    engine.merge_users("ann", "guest")
    assert {event["item"] for event in engine.export_user("guest")["events"]} == {"p7", "p9", "p10"}


def test_export_restores_a_merge(engine, make_engine, tmp_path):
    engine.merge_users("guest", "ann")
    export(engine, tmp_path / "export")
    restored = make_engine(CONFIG, namespace="restored")
    restore(restored, tmp_path / "export")
    restored.record(GUEST_EVENTS)
    assert_merged(restored)


def test_retention_deletes_the_source(make_engine, client, clock):
    engine = make_engine({"retention": {"events": "1d"}})
    engine.record(GUEST_EVENTS)
    engine.merge_users("guest", "ann")
    clock.now += 2 * DAY
    engine.build()
    assert list(client.scan_iter("*:u:*")) == []


def test_source_with_items_keeps_its_blocks(engine):
    engine.add_items([Item("question", "guest")])
    engine.merge_users("guest", "ann")
    assert engine.why("a3", "question").rule == "blocked"


def test_rejected_merge_changes_nothing(engine):
    engine.mute("ann", words=[f"w{n}" for n in range(1000)])
    expected = engine.export_user("ann"), engine.export_user("guest")
    with pytest.raises(InputError, match="the limit is 1,000"):
        engine.merge_users("guest", "ann")
    engine.suspend_user("guest")
    with pytest.raises(InputError, match="source 'guest' is suspended"):
        engine.merge_users("guest", "ann")
    engine.reinstate_user("guest")
    with pytest.raises(InputError, match="target"):
        engine.merge_users("guest", None)
    assert (engine.export_user("ann"), engine.export_user("guest")) == expected
