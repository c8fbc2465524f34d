"""The built-in `home` against single nominators, on the next item of generated logs."""

import math

import pytest

from feedloom import Engine
from tests.generated_logs import generate_dense_log, generate_news_log, generate_order_log, generate_sparse_log

SINGLE_NOMINATORS = ("item_similarity", "trending", "fresh")
CONFIG = {"surfaces": {kind: {"nominators": {kind: {}}} for kind in SINGLE_NOMINATORS}}
REQUEST_COUNT = 250


def measure_ndcg(url, clock, items, events):
    """Return the NDCG@10 of each surface on the last events, after one build."""
    totals = dict.fromkeys(("home", *SINGLE_NOMINATORS), 0.0)
    with Engine(url, config=CONFIG, clock=clock) as engine:
        clock.now = events[-REQUEST_COUNT].time
        engine.add_items(items)
        engine.record(events[:-REQUEST_COUNT])
        engine.build()
        for event in events[-REQUEST_COUNT:]:
            clock.now = event.time
            for surface in totals:
                page = engine.feed(event.user, surface, limit=10, peek=True)
                assert not page.degraded
                if event.item in page.ids:
                    totals[surface] += 1 / math.log2(page.ids.index(event.item) + 2) / REQUEST_COUNT
            engine.record([event])
    return totals


@pytest.mark.parametrize("event_count", [3000, 24_000])
@pytest.mark.parametrize(
    ("generate_log", "best_nominator"),
    [
        (generate_dense_log, "item_similarity"),
        (generate_sparse_log, "trending"),
        (generate_news_log, "fresh"),
        (generate_order_log, "item_similarity"),
    ],
)
def test_home_matches_the_nominator_that_suits_the_log(server, clock, generate_log, best_nominator, event_count):
    ndcg = measure_ndcg(server.url, clock, *generate_log(event_count))
    assert max(SINGLE_NOMINATORS, key=ndcg.get) == best_nominator, ndcg
    assert ndcg["home"] > 0.85 * ndcg[best_nominator], ndcg  # the margin is the noise of REQUEST_COUNT requests
