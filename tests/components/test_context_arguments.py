"""No argument that a plug-in passes to `context` crashes, hangs or grows the process."""

import json
import math
import subprocess
import sys
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest

from feedloom import Engine, Event, InputError, Item
from feedloom.index.counters import MAX_PLUGIN_TABLES
from feedloom.index.validation import parse_indices, parse_scores
from feedloom.plugins import BasketArtifact, Nominator, register
from feedloom.storage.keys import hash_item_ids

ITEM_IDS = [f"p{i}" for i in range(100)]


@pytest.fixture
def context(clock):
    """The context of a request on a surface that also has a `trending` nominator with a half-life of one hour."""
    contexts = []

    @register("capture_context")
    class CaptureContext(Nominator):
        inline: ClassVar[bool] = True

        def list_artifacts(self):
            return [BasketArtifact()]

        def nominate(self, context):
            contexts.append(context)
            return {}

    config = {"surfaces": {"home": {"nominators": {"capture_context": {}, "trending": {"half_life": "1h"}}}}}
    with Engine("memory://", config=config, clock=clock) as engine:
        engine.add_items(Item(item_id, tags=["news"], created=clock.now - 60) for item_id in ITEM_IDS)
        engine.record(Event("eve", item_id, time=clock.now - 5) for item_id in ITEM_IDS)
        engine.add_baskets({item_id: ["p0", item_id] for item_id in ITEM_IDS[1:]})
        engine.feed("bob", peek=True)
        yield contexts[0]


def test_random_arguments_return_a_result_or_raise_input_error():
    command = [sys.executable, "-m", "tests.components.fuzz_context", "1"]
    process = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=900)
    assert process.returncode == 0, process.stderr[-5000:]
    report = json.loads(process.stdout)
    assert report["results"] > 1000
    assert report["errors"] > 1000
    assert report["rss_growth_bytes"] < 50_000_000


@pytest.mark.parametrize("limit", [sys.maxsize, 10**30, np.uint64(2**64 - 1)])
def test_huge_limit_means_no_limit(context, limit):
    catalogue = context.catalogue
    results = [
        context.best(catalogue.find(ITEM_IDS), np.ones(100), limit),
        context.hottest(None, limit),
        context.newest(catalogue.tags(["news"] * 1000), limit, each=limit),
    ]
    for nominations in results:
        assert sorted(catalogue.ids(nominations.rows)) == sorted(ITEM_IDS)
    assert (
        context.baskets.count_cooccurrences(hash_item_ids(["p0", "p0"]), limit, whole=True).shared.tolist()
        == [1.0] * 99
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda context: context.hottest(None, -1), "limit must be a non-negative integer"),
        (lambda context: context.hottest(None, 2.5), "limit must be a non-negative integer"),
        (lambda context: context.hottest(math.nan, 5), "half_life must be between"),
        (lambda context: context.recent_items(5, 0), "half_life must be a positive number"),
        (lambda context: context.best([0, 1], [1.0], 5), "scores has length 1, but 2 values are required"),
        (lambda context: context.best(np.array([2**32 + 1]), [1.0], 5), "rows must contain 32-bit integers"),
        (lambda context: context.popularity(["7"]), "rows must contain 32-bit integers"),
        (lambda context: context.popularity(np.ones(3, bool)), "rows must contain integers"),
        (lambda context: context.popularity(np.zeros((2, 2), int)), r"not one of shape \(2, 2\)"),
        (lambda context: context.catalogue.item(-1), "no item at row -1"),
        (lambda context: context.catalogue.get_exposure_keys([10**9]), "rows contains 1000000000"),
        (lambda context: context.catalogue.find("p1"), "ids must be a list"),
        (lambda context: context.neighbours("other", [0]), "neighbour index 'other' is unknown"),
        (lambda context: context.baskets.count_cooccurrences([1], 10, size=1e9), "size must be between 0 and 10"),
    ],
)
def test_error_names_the_invalid_argument(context, call, message):
    with pytest.raises(InputError, match=message):
        call(context)


def test_distinct_half_lives_evict_neither_configured_nor_frequently_used_tables(context):
    counters = context.view.counters
    configured_table = context.get_popularity_table(3600.0)
    initial_table_count = len(counters.popularity_tables)
    plugin_table = context.get_popularity_table(60.0, configured=False)
    for i in range(10 * MAX_PLUGIN_TABLES):
        assert context.popularity([0], 100.0 + i)[0] == pytest.approx(
            context.popularity([0], math.inf)[0] * 2 ** (-5 / (100 + i)), rel=1e-3
        )
        context.hottest(60.0, 5)
    assert len(counters.popularity_tables) == initial_table_count + MAX_PLUGIN_TABLES
    assert context.get_popularity_table(3600.0) is configured_table
    assert context.get_popularity_table(60.0, configured=False) is plugin_table


def test_arrays_returned_by_kernels_are_not_copied(context):
    rows, scores = context.hottest(None, 10)
    assert parse_indices(rows, "rows") is rows
    assert parse_scores(scores, "scores", 10) is scores
