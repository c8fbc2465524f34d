import subprocess
import sys

import lightgbm
import numpy as np
import pytest

from feedloom.models.model_file import RankerModel, Tree
from feedloom.models.tree_ensemble import TreeEnsemble
from feedloom.ranking.model_features.extractor import FeatureExtractor
from feedloom.replay.training import LIGHTGBM_PARAMETERS, compute_softmax_derivatives, export_trees, replace_non_finite


@pytest.mark.parametrize("size", [1, 63, 1000])
def test_exported_trees_match_lightgbm_predictions(size, tmp_path):
    random = np.random.default_rng(0)
    rows = (random.normal(size=(6000, 6)) * [1, 1e9, 1e-9, 1, 1, 1]).astype(np.float32)
    rows[:, 3] = random.integers(-2, 3, len(rows))
    rows[random.random(rows.shape) < 0.2] = np.nan
    rows[::50, 4] = np.inf
    rows[1::50, 4] = -np.inf
    relevance = np.nan_to_num(np.tanh(rows / np.float32([1, 1e9, 1e-9, 1, 1, 1])), nan=0.7).sum(axis=1).reshape(-1, 20)
    labels = (relevance == relevance.max(axis=1, keepdims=True)).ravel()
    data = lightgbm.Dataset(replace_non_finite(rows.copy()), labels, group=[20] * len(relevance))
    booster = lightgbm.train(LIGHTGBM_PARAMETERS | {"objective": "lambdarank", "min_data_in_leaf": 5}, data, 40)
    model = RankerModel(sources=[], custom=[], features=list("abcdef"), trees=export_trees(booster))
    parsed = RankerModel.parse_content(model.model_dump_json().encode(), tmp_path / "model.json")

    splits = [split for tree in model.trees for split in tree.splits]
    for row, (_, feature, threshold) in zip(rows[::2], splits, strict=False):  # test each threshold exactly
        row[feature] = threshold
    served = TreeEnsemble(parsed.trees, range(6)).compute_scores(rows[:size].T.copy())
    assert len(splits) > 200
    assert served == pytest.approx(booster.predict(replace_non_finite(rows[:size]), num_threads=1), abs=1e-5)


def test_softmax_derivatives_match_finite_differences():
    def compute_loss(scores):
        return sum(np.logaddexp.reduce(group) - group[0] for group in np.split(scores, [2]))

    scores = np.array([0.5, -1.0, 800.0, 801.0, 799.5])
    gradient, hessian = compute_softmax_derivatives(scores, lightgbm.Dataset(np.zeros((5, 1)), group=[2, 3]))
    steps = np.eye(5) * 1e-3
    above = np.array([compute_loss(scores + step) for step in steps])
    below = np.array([compute_loss(scores - step) for step in steps])
    assert gradient == pytest.approx((above - below) / 2e-3, abs=1e-5)
    assert hessian == pytest.approx((above + below - 2 * compute_loss(scores)) / 1e-6, abs=1e-5)


def test_serving_needs_no_lightgbm(tmp_path):
    names = FeatureExtractor(["fresh"], []).names
    older_first = Tree(splits=[(0, names.index("age"), 50.0)], leaves=[0.0, 1.0])
    model = RankerModel(sources=["fresh"], custom=[], features=names, trees=[older_first])
    (tmp_path / "model.json").write_text(model.model_dump_json())
    program = """
import sys
sys.modules.update(dict.fromkeys(["lightgbm", "optuna", "duckdb"]))
from feedloom import Engine, Item
home = {"nominators": {"fresh": {}}, "ranker": {"kind": "learned", "model": "model.json"}}
engine = Engine("memory://", config={"surfaces": {"home": home}}, clock=lambda: 1000)
engine.add_items([Item("new", created=990), Item("old", created=900)])
print(engine.feed("bob").ids)
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True) == "['old', 'new']\n"
