"""The text similarity features of the learned ranker."""

import math

import numpy as np
import pytest

from feedloom import Event, Item
from feedloom.plugins import Ranker, register
from feedloom.ranking.model_features.extractor import FeatureExtractor
from tests.helpers import NOW

NAMES = ["text_mean", "text_max", "text_last"]
captured_features = {}


@register("capture_text_features")
class TextFeatureCapturingRanker(Ranker):
    inline = True

    def score(self, context, candidates):
        table = FeatureExtractor([], [], required_names=NAMES).compute_table(context, candidates)
        captured_features.clear()
        captured_features.update(zip(context.catalogue.ids(candidates.rows), table.T.tolist(), strict=True))
        return candidates.merged


@pytest.fixture
def engine(make_engine):
    return make_engine(nominators={"fresh": {}}, ranker={"kind": "capture_text_features"}, exposure="off")


def test_features_compare_candidates_with_the_history_or_the_request(engine):
    titles = {"liked": "rye", "viewed": "golf", "rye": "rye", "golf": "golf", "chess": "chess", "bare": None}
    engine.add_items(Item(item_id, title=title) for item_id, title in titles.items())
    engine.record([Event("bob", "liked", "like", NOW - 1), Event("bob", "viewed", "view", NOW)])
    engine.feed("bob")
    expected = {"rye": [0.75, 1, 0], "golf": [0.25, 1, 1], "chess": [0, 0, 0], "bare": [math.nan] * 3}
    assert captured_features == {key: pytest.approx(row, abs=1e-5, nan_ok=True) for key, row in expected.items()}
    engine.feed("bob", items=["liked"])
    assert (captured_features["rye"], captured_features["golf"]) == ([1, 1, 1], [0, 0, 0])


@pytest.mark.parametrize("title", [None, "rye"])
def test_features_are_unknown_without_a_seed(engine, title):
    engine.add_items([Item("p", title=title)])
    assert engine.feed("bob").degraded == []
    assert np.isnan(captured_features["p"]).all()
