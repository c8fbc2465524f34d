import json
from datetime import UTC, datetime

import numpy as np
import pytest

from feedloom import Event, Item
from tests.helpers import NOW


@pytest.fixture
def make_model_engine(make_engine, tmp_path):
    """A factory of engines whose model scores 1 above each of `thresholds` of one feature."""

    def make_model_engine(feature, *thresholds):
        trees = [{"splits": [[0, 0, threshold]], "leaves": [0.0, 1.0]} for threshold in thresholds]
        path = tmp_path / "model.json"
        path.write_text(json.dumps({"sources": ["fresh"], "custom": [], "features": [feature], "trees": trees}))
        return make_engine(nominators={"fresh": {}}, ranker={"kind": "learned", "model": str(path)})

    return make_model_engine


def get_tree_sums(engine, user="bob"):
    return {entry.id: round(np.log(entry.score)) for entry in engine.feed(user, peek=True).entries}


@pytest.mark.parametrize(("feature", "value"), [("utc_hour", 22.5), ("utc_weekday", 6)])
def test_time_features_are_in_utc(make_model_engine, clock, feature, value):
    clock.now = datetime(2024, 3, 3, 22, 30, tzinfo=UTC).timestamp()  # a Sunday
    engine = make_model_engine(feature, value - 0.01, value + 0.01)
    engine.add_items([Item("a")])
    assert get_tree_sums(engine) == {"a": 1}


def test_tag_affinity_is_positive_for_liked_tags_and_negative_for_disliked_ones(make_model_engine):
    engine = make_model_engine("tag_affinity", -0.1, 0.1)
    engine.add_items(
        Item(f"{tag}{i}", created=NOW - 60, tags=[tag]) for tag in ("art", "food", "sport") for i in (0, 1)
    )
    engine.record([Event("bob", "food0", "like"), Event("bob", "sport0", "dislike")])
    assert get_tree_sums(engine) == {"food1": 2, "art0": 1, "art1": 1, "sport1": 0}
    assert set(get_tree_sums(engine, "ann").values()) == {1}
