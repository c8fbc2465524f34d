"""Replay gives the engine the embeddings of the log's items."""

import numpy as np

from feedloom import ingest
from feedloom.replay import replay


def test_embeddings_predict_items_that_have_no_events():
    user_count = 40
    topics = np.eye(user_count)
    items = [{"item": f"{u}-{n}", "created": 0, "embedding": topics[u]} for u in range(user_count) for n in range(5)]
    events = [
        {"user": f"u{u}", "item": f"{u}-{n}", "time": 1_700_000_000 + 86_400 * n + u}
        for u in range(user_count)
        for n in range(5)
    ]
    config = {"surfaces": {"home": {"nominators": {"embedding_similarity": {}}, "ranker": {"kind": "merged"}}}}
    with ingest.read(items=items, events=events) as log:
        report = replay(log, [config], requests=20, builds=1, baselines=False)
    assert report.results[0].hit_rate == 1
    assert report.results[0].nominators[0].missing_input is None
    with ingest.read(items=[item | {"embedding": None} for item in items], events=events) as log:
        report = replay(log, [config], requests=2, builds=1, baselines=False)
    assert report.results[0].nominators[0].missing_input == "embeddings"
