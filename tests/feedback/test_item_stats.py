"""Item counts are exact under retries, concurrent builds, expiry, export and erasure."""

import pytest

from feedloom import Engine, Event, Item
from feedloom.engine.reports import ItemStats
from feedloom.operations import export, restore
from feedloom.storage.keys import hash_user_id
from tests.helpers import NOW

DAY = 86400
HOME = {"nominators": {"fresh": {}}, "ranker": {"kind": "newest"}}
IDS = ["a", "b", "c"]


def add_traffic(engine, user):
    """Serve "a" and "b" to `user`, who sees "a" twice, clicks it twice, and likes it."""
    assert engine.feed(user, limit=2).ids == ["a", "b"]
    now = engine.service.runtime.now()
    events = [Event(user, "a", name, now + delay) for name in ("impression", "click") for delay in (-0.5, 0)]
    events.append(Event(user, "a", "like", now))
    engine.record(events)
    return events


def get_expected_stats(user_count):
    event_counts = {"click": 2 * user_count, "like": user_count} if user_count else {}
    return [
        ItemStats(served_count=user_count, impression_count=2 * user_count, event_counts=event_counts),
        ItemStats(served_count=user_count, impression_count=0, event_counts={}),
        ItemStats(served_count=0, impression_count=0, event_counts={}),
    ]


@pytest.fixture(params=["served", "impressed", "off"])
def engine(request, make_engine):
    engine = make_engine(**HOME, exposure=request.param)
    engine.add_items(Item(item_id, created=NOW - 10 - i) for i, item_id in enumerate(IDS))
    return engine


def test_counts_survive_redelivery_and_builds_in_every_process(engine, make_engine):
    reader = make_engine()
    for count, user in enumerate(["ann", "bob"], 1):
        engine.record(add_traffic(engine, user))
        assert engine.get_item_stats(IDS) == reader.get_item_stats(IDS) == get_expected_stats(count)
        reader.build()
        assert engine.get_item_stats([*IDS, "unknown"]) == [*get_expected_stats(count), None]
    engine.undo([Event("ann", "a", "click")])
    assert engine.get_item_stats(["a"])[0].event_counts == {"click": 2, "like": 2}


def test_events_with_values_are_counted_and_engage_by_their_weight(make_engine):
    engine = make_engine({"events": {"rating": {"weights_by_value": [[1, -3], [5, 3]]}}}, **HOME)
    engine.add_items([Item("a")])
    for user, stars in (("ann", 1), ("bob", 5)):
        engine.feed(user)
        engine.record([Event(user, "a", "rating", value=stars)])
    for _ in range(2):
        assert engine.get_item_stats(["a"])[0].event_counts == {"rating": 2}
        assert engine.get_report().rows[None].ctr == 0.5
        engine.build()


def test_resent_commands_count_once(engine, monkeypatch):
    send = engine.executor.send
    monkeypatch.setattr(engine.executor, "send", lambda batch: (send(list(batch)), send(batch))[1])
    add_traffic(engine, "ann")
    assert engine.get_item_stats(IDS) == get_expected_stats(1)


def test_writes_during_a_build_count_once(engine, make_engine, monkeypatch):
    builder = make_engine()
    send = builder.executor.send
    users = []

    def send_after_traffic(batch):
        if batch and batch[0][0] == "SSCAN" and len(users) < 40:
            users.append(f"user-{len(users)}")
            add_traffic(engine, users[-1])
            if len(users) % 10 == 0:
                engine.forget_user(users[-5])
        return send(batch)

    monkeypatch.setattr(builder.executor, "send", send_after_traffic)
    builder.build()
    assert engine.get_item_stats(IDS) == get_expected_stats(36)


def test_expired_rows_stay_in_the_totals_and_are_not_counted_again(engine, make_engine, client, clock, tmp_path):
    events = add_traffic(engine, "ann")
    clock.now += 31 * DAY
    add_traffic(engine, "bob")
    for _ in range(2):
        engine.build()
        engine.record(events)
        assert engine.get_item_stats(IDS) == get_expected_stats(2)
    assert engine.get_report().rows[None].user_count == 1
    assert not list(client.scan_iter(f"*:[pi]:{hash_user_id('ann').hex()}"))
    export(engine, tmp_path / "export")
    copy = make_engine(namespace="copy")
    for _ in range(2):
        restore(copy, tmp_path / "export")
        copy.build()
        assert copy.get_item_stats(IDS) == get_expected_stats(2)
    assert copy.get_report(by="source") == engine.get_report(by="source")
    assert copy.export_user("bob") == engine.export_user("bob")


def test_a_builder_without_a_configuration_keeps_the_applications_retention(make_engine, clock):
    engine = make_engine({"retention": {"feedback": "90d"}}, **HOME)
    engine.add_items([Item("a")])
    engine.feed("ann")
    clock.now += 60 * DAY
    make_engine().build()
    assert engine.get_report().rows[None].served_count == 1


def test_an_old_imported_log_is_counted(make_engine):
    engine = make_engine()
    for _ in range(2):
        engine.record(Event(user, "old", "impression", NOW - 400 * DAY + user) for user in range(30))
        assert engine.get_item_stats(["old"])[0].impression_count == 30
        engine.build()


def test_export_user_lists_feedback_and_erasure_removes_it(engine, make_engine, client, clock, tmp_path):
    add_traffic(engine, "bob")
    events = add_traffic(engine, "ann")
    exported = engine.export_user("ann")
    assert exported["impressions"] == [{"item": "a", "time": NOW - 0.5}, {"item": "a", "time": NOW}]
    page = {"time": NOW, "surface": "home", "variant": None, "source": "fresh"}
    assert exported["served"] == [page | {"item": "a", "position": 1}, page | {"item": "b", "position": 2}]
    export(engine, tmp_path / "export")
    engine.feed("ann", limit=1, exclude=["a", "b"])  # on a surface without exposure, this page is still pending
    clock.now += 1
    engine.forget_user("ann")
    engine.record(events)
    restore(engine, tmp_path / "export")
    assert engine.get_item_stats(IDS) == get_expected_stats(1)
    assert engine.get_report().rows[None].user_count == 1
    assert (engine.export_user("ann")["served"], engine.export_user("ann")["impressions"]) == ([], [])
    engine.build()
    assert not list(client.scan_iter(f"*:[pi]:{hash_user_id('ann').hex()}"))
    assert not list(client.scan_iter("*:feedback")) + list(client.scan_iter("*:event-counts"))
    assert not any(client.sismember(key, hash_user_id("ann")) for key in client.scan_iter("*:feedback-users"))


def test_a_surface_without_exposure_stores_a_page_with_the_next_request_or_on_close(server, monkeypatch):
    with Engine(server.url, config={"surfaces": {"home": HOME | {"exposure": "off"}}}) as engine:
        engine.add_items([Item("a")])
        engine.warm()
        batches = []
        send = engine.executor.send
        monkeypatch.setattr(engine.executor, "send", lambda batch: batches.append(batch) or send(batch))
        for _ in range(5):
            engine.feed("ann")
        assert len(batches) == 5
    with Engine(server.url) as reader:
        assert reader.get_item_stats(["a"])[0].served_count == 5


def test_a_surface_without_exposure_still_serves_when_redis_rejects_writes(server):
    with Engine(server.url, config={"surfaces": {"home": HOME | {"exposure": "off"}}}) as engine:
        engine.add_items([Item("a")])
        server.client.config_set("maxmemory", 1)
        try:
            assert [engine.feed("ann").ids for _ in range(3)] == [["a"]] * 3
        finally:
            server.client.config_set("maxmemory", 0)


def test_disabled_attribution_stores_no_pages_or_impressions(make_engine, client):
    engine = make_engine({"attribution": {"enabled": False}}, **HOME)
    engine.add_items(Item(item_id, created=NOW - 10 - i) for i, item_id in enumerate(IDS))
    add_traffic(engine, "ann")
    assert not list(client.scan_iter("*:[pi]:*"))
    assert "attribution.enabled is false" in engine.get_report().warnings[0]
