import numpy as np
import pytest

from feedloom import ConfigError, Event
from feedloom.builder import ease_artifact
from tests.helpers import NOW, get_source_scores, make_items, make_like_events


def record_matrix(engine, matrix):
    engine.add_items(make_items(matrix.shape[1]))
    engine.record(Event(f"u{user}", f"p{item}", "view", NOW - 60) for user, item in np.argwhere(matrix).tolist())
    engine.build()


def get_scores(engine, user=None, **options):
    page = engine.feed(user, peek=True, limit=100, **options)
    assert not page.degraded
    return get_source_scores(page, "ease")


def test_lists_are_the_largest_ridge_regression_weights(make_engine):
    matrix = np.random.default_rng(0).random((40, 12)) < 0.3
    engine = make_engine(nominators={"ease": {"regularisation": 5, "neighbours": 4}})
    record_matrix(engine, matrix)
    weights = np.zeros((12, 12))
    for target in range(12):
        inputs = matrix * (np.arange(12) != target).astype(float)
        weights[:, target] = np.linalg.solve(inputs.T @ inputs + 5 * np.eye(12), inputs.T @ matrix[:, target])
    for seed in range(12):
        expected = {f"p{item}": weights[seed, item] for item in np.argsort(-weights[seed])[:4]}
        expected = {item: weight for item, weight in expected.items() if weight > 0}
        assert get_scores(engine, items=[f"p{seed}"]) == pytest.approx(expected, rel=1e-4)


def test_model_has_only_the_most_popular_items(make_engine, monkeypatch):
    matrix = np.tril(np.ones((8, 8), bool))  # item i has 8 - i users
    engine = make_engine(nominators={"ease": {"max_items": 3}})
    record_matrix(engine, matrix)
    assert set(get_scores(engine, items=["p0"])) == {"p1", "p2"}
    monkeypatch.setattr(ease_artifact, "_OPERATIONS_PER_PAIR", 5**3 / matrix.sum())
    engine = make_engine(nominators={"ease": {}})
    engine.build()
    assert set(get_scores(engine, items=["p0"])) == {"p1", "p2", "p3", "p4"}


def test_disliked_item_is_not_a_positive_example(make_engine):
    engine = make_engine(nominators={"ease": {}})
    engine.record(Event(f"u{user}", "p2", "dislike", NOW - 30) for user in range(3))
    record_matrix(engine, np.ones((3, 3), bool))
    assert list(get_scores(engine, items=["p0"])) == ["p1"]


@pytest.mark.parametrize("kind", ["ease", "item_similarity"])
def test_seeds_decay_by_position(make_engine, kind):
    engine = make_engine(nominators={kind: {"position_decay": 2, "half_life": "3650d"}})
    engine.add_items(make_items(4))
    for user in range(3):
        engine.record([*make_like_events(f"a{user}", "p0", "p1"), *make_like_events(f"b{user}", "p2", "p3")])
    engine.build()
    engine.record([Event("bob", "p0", "view", NOW - 2), Event("bob", "p2", "view", NOW - 1)])
    scores = get_source_scores(engine.feed("bob"), kind)
    assert scores["p3"] == pytest.approx(3 * scores["p1"])


def test_empty_log_builds(make_engine):
    engine = make_engine(nominators={"ease": {}, "session_knn": {}, "next_item": {}})
    engine.build()
    assert get_scores(engine, "bob", items=["p0"]) == {}


def test_nominators_with_different_settings_have_separate_models(make_engine):
    engine = make_engine(nominators={"ease": {}, "small": {"kind": "ease", "max_items": 2}})
    record_matrix(engine, np.tril(np.ones((5, 5), bool)))
    page = engine.feed(None, items=["p0"])
    assert set(get_source_scores(page, "ease")) == {"p1", "p2", "p3"}
    assert set(get_source_scores(page, "small")) == {"p1"}


@pytest.mark.parametrize("options", [{"regularisation": 0}, {"max_items": 1}, {"max_items": 10**6}])
def test_invalid_option_is_rejected(make_engine, options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        make_engine(nominators={"ease": options})
