"""Batched top-k selection returns the same rows as checking one row at a time."""

import numpy as np
import pytest

from feedloom import Engine, Item
from feedloom.engine.arguments import parse_request
from feedloom.engine.context_loader import load_context
from feedloom.storage.keys import hash_item_id
from tests.helpers import NOW


@pytest.fixture(scope="module")
def dataset():
    rng = np.random.default_rng(0)
    ages = np.where(rng.random(6000) < 0.5, 1000, rng.integers(-500, 5000, 6000))  # half are tied; some are future
    items = [
        Item(f"p{i}", f"a{int(300 * rng.random() ** 3)}", NOW - age, quality=rng.integers(5) / 4, tags=[i % 5, i % 7])
        for i, age in enumerate(ages.tolist())
    ]
    with Engine("memory://", clock=lambda: NOW) as engine:
        engine.add_items(items)
        yield engine, sorted(items, key=lambda item: (item.created, hash_item_id(item.id)), reverse=True)


def load_filtered_context(dataset, rng):
    """Return a context in which 100%, 90% or 2% of the items are eligible, and those items, newest first."""
    engine, items = dataset
    is_included = rng.random(len(items)) < rng.choice([1, 0.9, 0.02])
    request = parse_request(
        None, "home", {"exclude": [item.id for item, included in zip(items, is_included, strict=True) if not included]}
    )
    runtime = engine.service.runtime
    context, _ = engine.executor.run(load_context(runtime, request, runtime.compiled_config.surfaces["home"]))
    return context, [
        item for item, included in zip(items, is_included, strict=True) if included and item.created <= NOW
    ]


@pytest.mark.parametrize("seed", range(40))
def test_newest_matches_brute_force(dataset, seed):
    rng = np.random.default_rng(seed)
    context, eligible_items = load_filtered_context(dataset, rng)
    limit, per_group_limit, max_age = (
        int(rng.choice(choices)) for choices in ([0, 1, 30, 900], [1, 5, 900], [1500, 9000])
    )
    if seed % 4:
        names = [f"a{i}" for i in rng.choice(320, rng.choice([1, 9, 200]), replace=False)]
        groups, boosts = context.catalogue.authors(names), rng.choice([0.5, 1, 1.001], len(names))
    else:
        names = list(range(rng.integers(1, 7)))
        groups, boosts = context.catalogue.tags(map(str, names)), np.ones(len(names))
    typical_age, scores = context.profile.typical_age, {}
    for name, boost in zip(names, boosts, strict=True):
        group_items = [item for item in eligible_items if name in (item.author, *item.tags)]
        for item in [item for item in group_items if item.quality >= 0.25 and NOW - item.created <= max_age][
            :per_group_limit
        ]:
            scores[item.id] = boost * (typical_age / (typical_age + (NOW - item.created)))
    expected_ids = sorted(scores, key=lambda name: (scores[name], hash_item_id(name)), reverse=True)[:limit]

    nominations = context.newest(groups, limit, each=per_group_limit, boosts=boosts, max_age=max_age, min_quality=0.25)
    assert context.catalogue.ids(nominations.rows) == expected_ids
    assert nominations.scores.tolist() == [scores[name] for name in expected_ids]


@pytest.mark.parametrize("seed", range(12))
def test_best_matches_brute_force(dataset, seed):
    rng = np.random.default_rng(seed)
    context, eligible_items = load_filtered_context(dataset, rng)
    scores = {item.id: rng.choice([np.nan, np.inf, -1, 1, 2, rng.random()]) for item in dataset[1][:: seed + 1]}
    valid_ids = [item.id for item in eligible_items if 0 < scores.get(item.id, 0) < np.inf]
    expected_ids = sorted(valid_ids, key=lambda name: (scores[name], hash_item_id(name)), reverse=True)
    rows = context.catalogue.find([*scores, "unknown"])
    for limit in (0, 7, 400):
        nominations = context.best(rows, [*scores.values(), 9], limit, above=0)
        assert context.catalogue.ids(nominations.rows) == expected_ids[:limit]
