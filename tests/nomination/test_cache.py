import pytest

from feedloom import Event, Item
from tests.helpers import DAY, make_ids, make_items


@pytest.fixture
def make_cached_engine(make_engine):
    """A factory of an engine with a `cache` nominator and a function that returns the ids that it nominates."""

    def make_cached_engine(**options):
        nominators = {"fresh": {"limit": 200}, "cache": options | {"weight": 1e-6}}
        engine = make_engine({"exposure": {"error_rate": 1e-9}}, nominators=nominators, ranker={"kind": "newest"})
        engine.add_items(make_items(200))
        return engine, lambda user="ann": engine.feed(user, weights={"fresh": 0}, limit=200, peek=True).ids

    return make_cached_engine


def test_unserved_top_50_candidates_are_nominated_again(make_cached_engine):
    engine, get_cached_ids = make_cached_engine()
    engine.feed("ann", limit=10)
    assert get_cached_ids() == make_ids(range(10, 50))
    assert get_cached_ids("bob") == []


def test_exposed_entry_is_removed(make_cached_engine):
    engine, get_cached_ids = make_cached_engine(top=5)
    engine.feed("ann", limit=1)
    engine.record([Event("ann", "p3", "impression")])
    assert engine.feed("ann", limit=1, weights={"fresh": 0}).ids == ["p1"]
    assert get_cached_ids() == ["p2", "p4"]


def test_entry_expires_after_max_nominations_even_if_ranked_again(make_cached_engine):
    engine, get_cached_ids = make_cached_engine(top=2)
    engine.feed("ann", limit=1)
    for n in range(12):
        assert get_cached_ids() == ["p1"] * (n < 10)
        engine.add_items([Item(f"new{n}")])
        assert engine.feed("ann", limit=1).ids == [f"new{n}"]


def test_entry_expires_after_max_age_even_if_ranked_again(make_cached_engine, clock):
    engine, get_cached_ids = make_cached_engine(top=2)
    engine.feed("ann", limit=1)
    for n in range(4):
        clock.now += 0.8 * DAY
        engine.add_items([Item(f"new{n}")])
        engine.feed("ann", limit=1)
        assert get_cached_ids() == ["p1"] * (n < 3)


def test_full_cache_evicts_the_oldest_entries(make_cached_engine, clock):
    engine, get_cached_ids = make_cached_engine(top=4, size=4)
    engine.feed("ann", limit=1)
    clock.now += 60
    engine.add_items(make_items(4, "new", created=lambda n: clock.now - n))
    engine.feed("ann", limit=1)
    assert get_cached_ids() == ["new1", "new2", "new3", "p1"]


def test_each_surface_has_a_separate_cache(make_engine):
    engine = make_engine({"surfaces": {name: {"nominators": {"fresh": {}, "cache": {}}} for name in ("one", "two")}})
    engine.add_items(make_items(3))
    engine.feed("ann", "one", limit=1)
    assert [len(engine.feed("ann", name, weights={"fresh": 0}, peek=True).ids) for name in ("one", "two")] == [2, 0]
