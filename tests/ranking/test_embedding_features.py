"""The embedding similarity features of the learned ranker."""

import math

import numpy as np
import pytest

from feedloom import Event, Item
from feedloom.plugins import Ranker, register
from feedloom.ranking.model_features.embedding import EmbeddingFeatures
from feedloom.ranking.model_features.extractor import FeatureExtractor
from tests.helpers import NOW

captured_features = {}


@register("capture_embedding_features")
class EmbeddingFeatureCapturingRanker(Ranker):
    inline = True

    def score(self, context, candidates):
        table = FeatureExtractor([], [], required_names=EmbeddingFeatures.names).compute_table(context, candidates)
        captured_features.clear()
        captured_features.update(zip(context.catalogue.ids(candidates.rows), table.T.tolist(), strict=True))
        return candidates.merged


@pytest.fixture
def engine(make_engine):
    return make_engine(nominators={"fresh": {}}, ranker={"kind": "capture_embedding_features"}, exposure="off")


def test_features_compare_candidates_with_the_history_or_the_request(engine):
    x, y, z = np.eye(3)
    embeddings = {"liked": x, "viewed": y, "disliked": z, "x": x, "y": y, "z": z, "bare": None}
    engine.add_items(Item(item_id, embedding=embedding) for item_id, embedding in embeddings.items())
    types = {"liked": "like", "viewed": "view", "disliked": "dislike"}
    engine.record(Event("bob", item, event_type, NOW - 3 + i) for i, (item, event_type) in enumerate(types.items()))
    engine.feed("bob")
    expected = {"x": [0.75, 1, 0, 0], "y": [0.25, 1, 1, 0], "z": [0, 0, 0, 1], "bare": [math.nan] * 4}
    assert captured_features == {key: pytest.approx(row, abs=1e-4, nan_ok=True) for key, row in expected.items()}
    engine.feed("bob", items=["liked"])
    assert captured_features["x"] == pytest.approx([1, 1, 1, math.nan], nan_ok=True)


@pytest.mark.parametrize("embedding", [None, [1, 0]])
def test_features_are_unknown_without_a_seed(engine, embedding):
    engine.add_items([Item("p", embedding=embedding)])
    assert engine.feed("bob").degraded == []
    assert np.isnan(captured_features["p"]).all()
