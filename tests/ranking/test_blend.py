import numpy as np
import pytest

from feedloom import Event, Item
from tests.helpers import DAY, HOUR, NOW, make_items, make_like_events

FACTORS = ("merged", "freshness", "quality", "popularity", "distance", "affinity")


@pytest.mark.parametrize("factor", FACTORS)
def test_each_factor_ranks_its_own_item_first(make_engine, factor):
    weights = dict.fromkeys(FACTORS, 0.0) | {factor: 1.0}
    engine = make_engine(nominators={"fresh": {"weight": 0.1}, "subscribed_author": {}}, ranker=weights)
    default_fields = {"created": NOW - DAY, "lat": 10.1, "lon": 20, "quality": 0.5}
    fields_by_factor = {"freshness": {"created": NOW - HOUR}, "quality": {"quality": 0.9}, "distance": {"lat": 10.0}}
    engine.add_items(Item(name, f"by-{name}", **default_fields | fields_by_factor.get(name, {})) for name in FACTORS)
    engine.add_items([Item("earlier", "by-affinity", **default_fields)])
    engine.follow("ann", "by-merged")
    engine.record(make_like_events("bob", "popularity") + make_like_events("ann", "earlier"))
    best, second, *_ = engine.feed("ann", location=(10, 20)).entries
    assert best.id == factor
    assert best.score > second.score


@pytest.mark.parametrize("typical_age", [HOUR, 20 * DAY])
def test_build_measures_the_item_age_at_engagement(make_engine, typical_age):
    engine = make_engine()
    rng = np.random.default_rng(0)
    items = make_items(300, created=lambda i: NOW - 200 * DAY + i * 8 * HOUR)
    engine.add_items(items)
    engine.record(
        Event(i // 15, items[i % 300].id, time=items[i % 300].created + typical_age * rng.uniform(0.5, 1.5))
        for i in range(1500)
    )
    engine.build()
    runtime = engine.service.runtime
    profile = engine.executor.run(runtime.replica.get_current_view(NOW)).profile
    assert profile.typical_age == pytest.approx(typical_age, rel=0.5)
    assert (profile.novelty > 0.9) == (typical_age == HOUR)


def test_single_factor_is_raised_to_its_weight(make_engine):
    engine = make_engine(nominators={"fresh": {}}, ranker=dict.fromkeys(FACTORS, 0.0) | {"quality": 7.0})
    engine.add_items(make_items(17, quality=lambda i: i / 16))
    scores = {entry.id: entry.score for entry in engine.feed(None).entries}
    assert scores == pytest.approx({f"p{i}": (0.5 + i / 16) ** 7 for i in range(17)}, rel=1e-10)
