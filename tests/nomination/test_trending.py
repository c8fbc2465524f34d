import numpy as np
import pytest

from feedloom import Engine, Event
from tests.helpers import DAY, HOUR, NOW, get_source_scores, make_ids, make_items, make_like_events


@pytest.mark.parametrize("half_life", [HOUR, DAY, 30 * DAY])
def test_scores_are_decayed_event_weights_before_and_after_a_build(make_engine, half_life):
    engine = make_engine(nominators={"trending": {"half_life": half_life}})
    rng = np.random.default_rng(0)
    engine.add_items(make_items(10, created=NOW - 400 * DAY))
    events = [
        Event(n, f"p{n % 10}", ["view", "save"][n % 3 == 0], NOW - 4 * half_life * rng.random()) for n in range(200)
    ]
    engine.record(events)
    expected = dict.fromkeys(make_ids(range(10)), 0)
    for event in events:
        expected[event.item] += {"view": 1, "save": 4}[event.type] * 2 ** ((event.time - NOW) / half_life)
    assert get_source_scores(engine.feed(None), "trending") == pytest.approx(expected, rel=1e-4)
    engine.build()
    # A build rounds old event times.
    assert get_source_scores(engine.feed(None), "trending") == pytest.approx(expected, rel=0.02)


def test_short_half_life_does_not_underflow_after_years(make_engine, clock):
    engine = make_engine(nominators={"trending": {"half_life": "1m"}})
    engine.add_items(make_items(3))
    for item in make_ids(range(3)):
        clock.now += 400 * DAY
        engine.record([Event("bob", item)])
        assert engine.feed(None).entries[0].id == item
        assert engine.feed(None).entries[0].sources == pytest.approx({"trending": 1})


def test_repeated_events_of_one_user_count_once(make_engine):
    engine = make_engine(nominators={"trending": {"half_life": "3000d"}})
    engine.add_items(make_items(2))
    for _ in range(2):
        engine.record([Event("bob", "p0", "view", NOW - n) for n in (1, 1, 2)])
        engine.record(make_like_events("bob", "p1", time=NOW - 1) + make_like_events("bob", "p1", time=NOW - 2))
    assert get_source_scores(engine.feed(None), "trending") == pytest.approx({"p0": 1, "p1": 3}, rel=1e-5)


def test_events_from_another_engine_count_within_a_second(make_engine, clock):
    reader, writer = (make_engine(nominators={"trending": {}}) for _ in range(2))
    writer.add_items(make_items(1))
    assert reader.feed(None).ids == []
    writer.record(make_like_events("bob", "p0"))
    clock.now += 1
    assert reader.feed(None).ids == ["p0"]


def test_top_k_cache_is_extended_when_its_items_are_all_seen(make_engine):
    engine = make_engine({"exposure": {"error_rate": 1e-9}}, nominators={"trending": {}}, ranker={"kind": "merged"})
    engine.add_items(make_items(2100))
    engine.record(Event("bob", f"p{n}", time=NOW - n) for n in range(2100))
    engine.record(Event("ann", f"p{n}", "impression") for n in range(2000))
    assert engine.feed("ann").ids == make_ids(range(2000, 2020))


def test_fresh_respects_max_age(make_engine):
    engine = make_engine(nominators={"fresh": {"max_age": "150s"}})
    engine.add_items(make_items(5))
    assert engine.feed("ann").ids == ["p0", "p1"]


def test_top_k_cache_stays_exact_under_updates(server, clock):
    config = {"surfaces": {"home": {"nominators": {"trending": {"limit": 1000}}, "ranker": {"kind": "merged"}}}}
    engine = Engine(server.client, config=config, clock=clock)
    rng = np.random.default_rng(0)
    engine.record(Event("bob", f"p{n}", "like", NOW - n) for n in range(3000))
    for user in range(20):
        engine.feed(None)
        engine.record(Event(user, f"p{n}", rng.choice(["view", "dislike"])) for n in rng.integers(3000, size=100))
    restarted = Engine(server.client, config=config, clock=clock)
    assert engine.feed(None, limit=1000).ids == restarted.feed(None, limit=1000).ids
