from feedloom import Event
from tests.helpers import DAY, MINUTE, NOW, make_ids, make_items

EXACT_FILTER_CONFIG = {"exposure": {"error_rate": 1e-9}}


def make_populated_engine(make_engine, mode, **config):
    engine = make_engine(EXACT_FILTER_CONFIG | config, exposure=mode, nominators={"fresh": {}})
    engine.add_items(make_items(6))
    return engine


def test_served_item_is_excluded_for_the_window(make_engine, clock):
    engine = make_populated_engine(make_engine, "served")
    assert engine.feed("ann", limit=4).ids == make_ids(range(4))
    assert engine.seen("ann", ["p0", "p5", "unknown"]) == [True, False, False]
    assert engine.seen("bob", ["p0"]) == [False]
    clock.now += 30 * DAY
    assert engine.feed("ann", peek=True).ids == ["p4", "p5"]
    clock.now += 7.5 * DAY
    assert engine.feed("ann").ids == make_ids(range(6))


def test_impressed_mode_releases_a_held_item_without_an_impression(make_engine, clock):
    engine = make_populated_engine(make_engine, "impressed")
    assert engine.feed("ann", limit=3).ids == make_ids(range(3))
    engine.record([Event("ann", "p1", "impression")])
    assert engine.seen("ann", ["p0", "p1"]) == [False, True]
    clock.now += 29 * MINUTE
    assert engine.feed("ann", peek=True).ids == make_ids([3, 4, 5])
    clock.now += 2 * MINUTE
    assert engine.feed("ann").ids == make_ids([0, 2, 3, 4, 5])


def test_exposure_off_neither_filters_nor_records_served_items(make_engine):
    engine = make_populated_engine(make_engine, "off")
    engine.record([Event("ann", "p0", "impression")])
    assert engine.feed("ann").ids == engine.feed("ann").ids == make_ids(range(6))
    assert engine.seen("ann", ["p0", "p1"]) == [True, False]


def test_late_impression_expires_relative_to_its_timestamp(make_engine, clock):
    engine = make_populated_engine(make_engine, "served")
    engine.record([Event("ann", f"p{i}", "impression", NOW - days * DAY) for i, days in enumerate([1, 29, 38])])
    assert engine.seen("ann", make_ids(range(3))) == [True, True, False]
    clock.now += 9 * DAY
    assert engine.seen("ann", make_ids(range(3))) == [True, False, False]


def test_surfaces_share_a_users_filter(make_engine):
    engine = make_engine(
        EXACT_FILTER_CONFIG | {"surfaces": {name: {"nominators": {"fresh": {}}} for name in ("one", "two")}}
    )
    engine.add_items(make_items(4))
    assert engine.feed("ann", "one", limit=2).ids + engine.feed("ann", "two").ids == make_ids(range(4))


def test_impressions_do_not_affect_popularity_or_affinity(make_engine):
    engine = make_engine(nominators={"trending": {}, "interacted_author": {}, "item_similarity": {}})
    engine.add_items(make_items(6, author="cy"))
    engine.record(Event(user, item, "impression") for user in ("ann", "bob") for item in ("p0", "p1"))
    assert len(engine.feed("ann", "nearby", location=(0, 0)).ids) == 0
    engine.build()
    assert engine.feed("ann").ids == engine.feed("new").ids == []


def test_peeks_and_anonymous_requests_store_nothing(make_engine, client):
    engine = make_populated_engine(make_engine, "served")
    before = {key: client.dump(key) for key in client.scan_iter()}
    assert engine.feed("ann", peek=True).ids == engine.feed(None).ids == make_ids(range(6))
    assert {key: client.dump(key) for key in client.scan_iter()} == before
