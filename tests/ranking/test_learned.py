import json
import math
import pickle

import pytest

from feedloom import ConfigError, Event, Item
from feedloom.engine import compile_config
from feedloom.plugins import Feature, Ranker, register
from feedloom.ranking.model_features.extractor import FeatureExtractor
from feedloom.ranking.model_features.item import ItemFeatures
from feedloom.ranking.model_features.popularity import PopularityFeatures
from tests.helpers import DAY, HOUR, NOW

NAMES = FeatureExtractor(["fresh"], []).names
MODEL = {"sources": ["fresh"], "custom": [], "features": NAMES, "trees": []}
CAPTURED_FEATURES = {}


@register("capture_features")
class FeatureCapturingRanker(Ranker):
    inline = True

    def score(self, context, candidates):
        extractor = FeatureExtractor(["trending", "absent", "fresh"], [])
        for item, values in zip("ab", extractor.compute_table(context, candidates).T, strict=True):
            assert context.catalogue.find([item])[0] == candidates.rows["ab".index(item)]
            CAPTURED_FEATURES[item] = dict(zip(extractor.names, values.tolist(), strict=True))
        return candidates.merged


def test_feature_values_match_their_definitions(make_engine):
    engine = make_engine(nominators={"fresh": {}, "trending": {}}, ranker={"kind": "capture_features"})
    engine.add_items(
        [
            Item("a", author="ann", created=NOW - HOUR, lat=0.0, lon=0.01, tags=["x"], quality=0.75),
            Item("b", author="cy", created=NOW - DAY, tags=["y"]),
            Item("viewed", author="ann", created=NOW - 2 * DAY, lat=0.0, lon=0.0, tags=["x", "z"]),
        ]
    )
    engine.record([Event("bob", "viewed", "view", NOW - 60), Event("dee", "b", "like", NOW - HOUR)])
    assert engine.feed("bob", location=(0.0, 0.02)).degraded == []
    expected_a = {
        "age": HOUR,
        "quality": 0.75,
        "distance": 1.112,
        "affinity": 1,
        "events": 1,
        "idle": 60,
        "popularity_1h": 0,
    }
    expected_a |= {
        "tags": 1,
        "tags_last": 0.5,
        "author_last": 1,
        "haunts_nearest": 1.112**2,
        "sources": 1,
        "fresh.rank": 0,
    }
    expected_b = {
        "popularity_1h": 1.5,
        "popularity_1h_to_best": 1,
        "tags": 0,
        "author_last": 0,
        "sources": 2,
        "fresh.rank": -1,
    }
    expected_b |= {"age_to_last": 0.5, "trending.score_to_best": 1, "distance": math.nan, "absent.score": math.nan}
    for item, expected in (("a", expected_a), ("b", expected_b)):
        assert {name: CAPTURED_FEATURES[item][name] for name in expected} == pytest.approx(
            expected, rel=0.02, nan_ok=True
        )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read the model"),
        (pickle.dumps(MODEL), "is not a model that this feedloom reads"),
        (MODEL | {"format": 2}, "format"),
        (MODEL | {"trees": [{"splits": [[0, 999, 1.0]], "leaves": [0.0, 1.0]}]}, "a feature that is not listed"),
        (MODEL | {"trees": [{"splits": [[1, 0, 1.0]], "leaves": [0.0, 1.0]}]}, "a leaf that does not exist"),
        (MODEL | {"trees": [{"splits": [[0, 0, 1.0]], "leaves": [0.0]}]}, "one leaf more"),
        (MODEL | {"custom": ["absent"]}, "no feature 'absent' is registered"),
        (MODEL | {"features": ["age", "unknown"]}, "uses the feature 'unknown'"),
    ],
    ids=range(8),
)
def test_invalid_model_is_rejected_when_the_configuration_loads(tmp_path, content, message):
    path = tmp_path / "model.json"
    if content:
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    with pytest.raises(ConfigError, match=message):
        compile_config({"surfaces": {"home": {"ranker": {"kind": "learned", "model": str(path)}}}})


def test_a_model_finds_its_features_by_name(make_engine, tmp_path):
    tree = {"splits": [[0, 0, 0.5]], "leaves": [0.0, math.log(2)]}
    (tmp_path / "model.json").write_text(json.dumps(MODEL | {"features": ["quality"], "trees": [tree]}))
    engine = make_engine(nominators={"fresh": {}}, ranker={"kind": "learned", "model": str(tmp_path / "model.json")})
    engine.add_items([Item("low", quality=0.2), Item("high", quality=0.9)])
    assert [(entry.id, entry.score) for entry in engine.feed("bob").entries] == [
        ("high", pytest.approx(2)),
        ("low", 1),
    ]


@register("row_overwriter")
class RowOverwritingFeature(Feature):
    def values(self, context, candidates):
        candidates.rows[:] = 2**31 - 1
        return 1.0


def create_learned_engine(make_engine, directory, **fields):
    (directory / "model.json").write_text(json.dumps(MODEL | fields))
    engine = make_engine(nominators={"fresh": {}}, ranker={"kind": "learned", "model": str(directory / "model.json")})
    engine.add_items([Item("low", quality=0.2), Item("high", quality=0.9)])
    return engine


def test_model_computes_only_the_groups_on_which_it_splits(make_engine, tmp_path, monkeypatch):
    computed_groups = []

    def record_call(group, context, candidates):
        computed_groups.append(type(group))
        return dict.fromkeys(group.names, 1.0)

    for group_class in (ItemFeatures, PopularityFeatures):
        monkeypatch.setattr(group_class, "compute_columns", record_call)
    tree = {"splits": [[0, NAMES.index("popularity_1h"), 0.5]], "leaves": [0.0, math.log(2)]}
    page = create_learned_engine(make_engine, tmp_path, trees=[tree]).feed(None)
    assert [entry.score for entry in page.entries] == pytest.approx([2, 2])
    assert computed_groups == [PopularityFeatures]


def test_large_leaf_value_gives_a_finite_score(make_engine, tmp_path):
    tree = {"splits": [[0, NAMES.index("quality"), 0.5]], "leaves": [0.0, 1e6]}
    page = create_learned_engine(make_engine, tmp_path, trees=[tree]).feed(None)
    assert (page.ids, page.degraded) == (["high", "low"], [])
    assert math.isfinite(page.entries[0].score)


def test_plugin_feature_cannot_modify_the_candidates(make_engine, tmp_path):
    tree = {"splits": [[0, 0, 0.5], [1, 1, 0.5]], "leaves": [0.0, 0.0, 1.0]}
    fields = {"custom": ["row_overwriter"], "features": ["row_overwriter", "quality"], "trees": [tree]}
    page = create_learned_engine(make_engine, tmp_path, **fields).feed(None)
    assert (page.ids, page.degraded) == (["high", "low"], [])
