import json
import math
import os
import subprocess
import sys
from random import Random

import numpy as np
import pytest

from feedloom.replay import metrics
from tests.helpers import NOW
from tests.replay.logs import NEWEST_CONFIG, make_event, replay_records

RANX_SCRIPT = """
import json, sys, ranx
relevant_items, pages = json.load(sys.stdin)
qrels = ranx.Qrels({f"q{n}": dict.fromkeys(items, 1) for n, items in enumerate(relevant_items)})
run = ranx.Run({f"q{n}": {item: 100.0 - rank for rank, item in enumerate(page)} for n, page in enumerate(pages)})
print(json.dumps(list(ranx.evaluate(qrels, run, ["ndcg@10", "hit_rate@10", "mrr@10"]).values())))
"""


def test_accuracy_agrees_with_ranx(report, tmp_path):
    rng = Random(0)
    ids = [f"i{n}" for n in range(40)]
    relevant_items = [rng.sample(ids, rng.randint(1, 14)) for _ in range(200)]
    pages = [rng.sample(ids, rng.randint(1, 20)) for _ in relevant_items]
    result = report.results[0]
    actual = [metrics.compute_accuracy(page, items, 10) for page, items in zip(pages, relevant_items, strict=True)]
    actual += [(result.ndcg, result.hit_rate, result.mrr)] * report.requests
    ranx_input = json.dumps(
        [relevant_items + [request.relevant_items for request in report.evaluation_requests], pages + result.pages]
    )
    # Compiling ranx's kernels would take a minute, and importing it creates a directory in $HOME.
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1", "IR_DATASETS_HOME": str(tmp_path)}
    ranx_output = subprocess.check_output(
        [sys.executable, "-c", RANX_SCRIPT], input=ranx_input, text=True, env=environment
    )
    assert np.mean(actual, axis=0) == pytest.approx(json.loads(ranx_output))


def test_diversity_metrics_match_known_values():
    item_specs = [("a", "ann", "x"), ("b", "ann", "y"), ("c", "cy", "x|y"), ("d", "dee", "z")]
    items = [{"item": i, "author": a, "tags": t, "created": NOW - 10 * n} for n, (i, a, t) in enumerate(item_specs, 1)]
    events = [*(make_event(f"u{n}", "a", NOW - 1) for n in range(3)), make_event("new", "b", NOW)]
    result = replay_records({"items": items, "events": events}, NEWEST_CONFIG, start=NOW, limit=3).results[0]
    assert result.pages == [["a", "b", "c"]]
    assert (result.ndcg, result.mrr) == (1 / math.log2(3), 0.5)
    assert (result.new_users.requests, result.returning_users) == (1, None)
    assert (result.coverage, result.freshness, result.author_concentration) == (3 / 4, 20, 1)
    assert result.diversity == pytest.approx(1 - (1 / 3 + 1 / 4 + 1 / 4) / 3)
    assert result.novelty == pytest.approx((0 + 2 + 2) / 3)


def test_intervals_resample_users_rather_than_requests():
    values = np.repeat(np.random.default_rng(0).normal(size=100), 25)[None]
    low, high = metrics.compute_confidence_interval(
        metrics.bootstrap_means(values, [f"u{n // 25}" for n in range(2500)], 0)[0]
    )
    assert high - low == pytest.approx(2 * 1.96 * values.std() / math.sqrt(100), rel=0.1)
