"""A model file of release 0.2.1 loads, and gives the scores that it gave then.

The model has one tree for each feature. Its thresholds lie in gaps between the feature's values on the dataset, so
rounding moves no candidate to another leaf, and a feature whose meaning changes does.
"""

import json

import pytest

from tests.released.model_dataset import compute_scores
from tests.released.snapshots import EXPECTED_DIRECTORY

MODEL_PATH = EXPECTED_DIRECTORY / "model.json"


def test_the_model_splits_on_all_46_built_in_features():
    model = json.loads(MODEL_PATH.read_text())
    split_features = {model["features"][feature] for tree in model["trees"] for _, feature, _ in tree["splits"]}
    assert split_features == set(model["features"])
    assert len([name for name in split_features if "." not in name]) == 46


def test_the_model_gives_its_released_scores():
    expected = json.loads((EXPECTED_DIRECTORY / "model_scores.json").read_text())
    actual = compute_scores({"kind": "learned", "model": str(MODEL_PATH)})
    assert actual == {user: pytest.approx(scores, rel=1e-5) for user, scores in expected.items()}
