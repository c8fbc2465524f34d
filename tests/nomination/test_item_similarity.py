import numpy as np
import pytest

from feedloom import Event, Item
from tests.helpers import DAY, NOW, get_source_scores, make_ids, make_items, make_like_events


def test_score_is_the_sum_of_seed_weight_times_similarity(make_engine):
    config = {"similarity": {"items": {"tags": {"weight": 0}}}}
    engine = make_engine(config, nominators={"item_similarity": {"half_life": "1d"}})
    rng = np.random.default_rng(0)
    engine.add_items(make_items(20, created=NOW - 9 * DAY))
    users_by_item = {f"p{n}": {f"u{m}" for m in rng.choice(12, 4)} for n in range(20)}
    engine.record(Event(user, item, "like") for item, users in users_by_item.items() for user in users)
    engine.build()
    engine.record([Event("ann", "p0", "save"), Event("ann", "p1", "like", NOW - DAY), Event("ann", "p2", "dislike")])

    seed_weights = {"p0": 4, "p1": 1.5, "p2": -3}
    expected = {
        item: sum(
            weight * len(users_by_item[seed] & users) / len(users_by_item[seed] | users)
            for seed, weight in seed_weights.items()
        )
        for item, users in users_by_item.items()
        if item not in seed_weights
    }
    scores = get_source_scores(engine.feed("ann"), "item_similarity")
    assert scores == pytest.approx({item: score for item, score in expected.items() if score > 1e-6}, rel=1e-5)


def test_request_items_replace_the_history_as_seeds(make_engine):
    engine = make_engine(nominators={"item_similarity": {}})
    engine.add_items(make_items(4))
    engine.record(make_like_events("u", "p0", "p1") + make_like_events("v", "p2", "p3") + make_like_events("ann", "p0"))
    engine.build()
    assert engine.feed("ann", items=["p2"], peek=True).ids == engine.feed(None, items=["p2", "unknown"]).ids == ["p3"]


def test_tags_relate_items_without_events(make_engine):
    engine = make_engine(nominators={"item_similarity": {}})
    engine.add_items([Item("a", tags=["x", "y"]), Item("b", tags=["x", "y"]), Item("c", tags=["x"]), Item("d")])
    engine.build()
    assert engine.feed(None, items=["a"]).ids == ["b", "c"]


def test_running_engine_loads_a_build_by_another_engine(make_engine):
    reader, builder = (make_engine(nominators={"item_similarity": {}}) for _ in range(2))
    builder.add_items(make_items(3))
    for n in (1, 2):
        builder.record(make_like_events(f"u{n}", "p0", f"p{n}"))
        builder.build()
        assert sorted(reader.feed(None, items=["p0"]).ids) == make_ids(range(1, n + 1))
