import subprocess
import sys
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest

from feedloom import ConfigError, InputError, Matrix, Predictor, config
from feedloom.storage.executor import RedisExecutor

MATRICES = {"m": Matrix()}


def test_predictions_equal_sums_of_exact_fractions_ties_included(client):
    rng = np.random.default_rng(0)
    ids = [f"{stem}{index}" for stem in ("", "é", "a-stem-that-is-longer-than-two-words-") for index in range(50)]
    sets = {name: set(rng.choice(ids, size).tolist()) for name, size in enumerate([200, *rng.integers(2, 12, 60)])}
    predictor = Predictor(client, matrices=MATRICES, limit=None)
    predictor.add_pairs("m", ((name, item) for name, members in sets.items() for item in members), process=True)
    sets_by_item = {item: {name for name, members in sets.items() if item in members} for item in ids}
    for name in range(20):
        totals = Counter()
        for first in sets[name]:
            for second in set(ids) - sets[name]:
                totals[second] += Fraction(
                    len(sets_by_item[first] & sets_by_item[second]), len(sets_by_item[first] | sets_by_item[second])
                )
        expected = sorted(+totals, key=lambda item: (totals[item], item.encode()), reverse=True)
        assert (
            predictor.predictions_for(name, matrix_label="m")
            == predictor.predictions_for(item_set=sets[name])
            == expected
        )
        assert predictor.predictions_for(name, matrix_label="m", offset=name, limit=7) == expected[name : name + 7]


def test_a_boost_adds_candidates_even_at_or_below_zero(make_predictor):
    predictor = make_predictor(s="ab", t="bc", u="d")
    boost = {"m": {"values": ["t", "t", "nowhere"], "weight": -0.5}}
    assert predictor.predictions_for(item_set="a", boost=boost, with_scores=True) == [("b", 0), ("c", -0.5)]
    assert predictor.predictions_for("nobody", matrix_label="m", boost={"m": ["u"]}) == ["d"]


def test_unknown_ids_give_empty_results_and_store_nothing(client):
    predictor = Predictor(client, matrices=MATRICES)
    predictor.add_to_matrix("m", "s", process=True)
    assert (
        predictor.similarities_for("a")
        == predictor.predictions_for("s", matrix_label="m")
        == predictor.related_items("a")
        == []
    )
    assert (
        predictor.sets_for("a")
        == predictor.items_for("m", "s")
        == predictor.all_items()
        == list(client.scan_iter())
        == []
    )


@pytest.mark.parametrize(("measure", "expected"), [("jaccard", 1 / 4), ("sorensen", 2 / 5), ("union", 1 / 3)])
def test_score_uses_the_current_sets_and_no_weight(client, measure, expected):
    predictor = Predictor(client, matrices={"m": Matrix(5, measure), "n": Matrix()})
    predictor.add_pairs("m", zip("ssstuv", "abcaab", strict=True))
    predictor.add_to_matrix("n", "s", "a", "z")
    assert predictor.score("m", "a", "b") == pytest.approx(expected)
    assert predictor.score("m", "a", "z") == predictor.score("m", "a", "unknown") == 0
    assert predictor.related_items("a", "n") == ["z"]


def test_adding_a_pair_is_idempotent(make_predictor):
    predictor = make_predictor(s="ab", t="a")
    predictor.add_pairs("m", [("s", "a"), ("s", "a"), ("t", "a")], process=True)
    assert predictor.similarities_for("a", with_scores=True) == [("b", 0.5)]


def test_an_item_stays_registered_until_it_is_deleted(make_predictor):
    predictor = make_predictor(s="ab")
    predictor.add_item(7)
    predictor.delete_set("m", "s")
    assert predictor.all_items() == ["7", "a", "b"]
    predictor.delete_item("a")
    assert predictor.all_items() == ["7", "b"]


def test_delete_item_and_clean_cover_matrices_that_are_no_longer_configured(client, make_predictor):
    original = make_predictor(s="ab")
    reconfigured = Predictor(client, "core", matrices={"other": Matrix()})
    reconfigured.delete_item("a")
    assert original.items_for("m", "s") == ["b"]
    reconfigured.clean()
    assert list(client.scan_iter()) == []


def test_changed_settings_apply_to_every_list_at_the_next_processing(make_predictor, client):
    make_predictor(s="ab")
    reweighted = Predictor(client, "core", matrices={"m": Matrix(weight=2)})
    reweighted.add_to_matrix("m", "t", "x", process=True)
    assert reweighted.similarities_for("a", with_scores=True) == [("b", 2)]


def test_truncated_lists_are_updated_and_extended_exactly(make_predictor):
    predictor = make_predictor(s="abcde")
    for predictor.limit in (10**30, 2):
        predictor.ensure_similarity_limit_is_obeyed()
    assert predictor.similarities_for("a") == ["e", "d"]
    predictor.delete_item("e")
    assert predictor.similarities_for("a") == ["d", "c"]
    predictor.limit = 3
    predictor.ensure_similarity_limit_is_obeyed()
    predictor.process_items()
    assert predictor.similarities_for("a") == ["d", "c", "b"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda predictor: predictor.add_to_matrix("m", "s", "a", None), r"items\[1\] must be a string or an integer"),
        (lambda predictor: predictor.add_pairs("m", [("s", "a"), "sb"]), r"pairs\[1\]"),
        (lambda predictor: predictor.add_pairs("m", [("s", "a"), ("s", "b", 5)]), r"pairs\[1\]"),
        (lambda predictor: predictor.add_pairs("m", [{"user": "s", "item": "a"}]), "must be a tuple or a list"),
        (lambda predictor: predictor.add_pairs("m", [{"s", "a"}]), "must be a tuple or a list"),
        (lambda predictor: predictor.similarities_for("a", limit=-1), "limit must be a non-negative integer"),
        (lambda predictor: predictor.similarities_for("a", offset=0.5), "offset must be a non-negative integer"),
        (lambda predictor: predictor.predictions_for("s"), "either a set with its matrix_label, or an item_set"),
        (lambda predictor: predictor.predictions_for(item_set=[], boost=["m"]), "boost must map"),
        (
            lambda predictor: predictor.predictions_for(item_set=[], boost={"m": {"value": 1}}),
            "takes the keys 'values'",
        ),
        (
            lambda predictor: predictor.predictions_for(item_set=[], boost={"m": {"values": 1, "weight": "2"}}),
            "be a number",
        ),
    ],
)
def test_invalid_arguments_are_rejected_before_any_write(call, message):
    predictor = Predictor("memory://", matrices=MATRICES)
    with pytest.raises(InputError, match=message):
        call(predictor)
    assert predictor.all_items() == []


@pytest.mark.parametrize(
    "options", [{"matrices": {}}, {"matrices": {"m": 3}}, {"limit": -1}, {"name": ""}, {"prefix": 1.5}]
)
def test_invalid_settings_are_rejected(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        Predictor("memory://", **{"matrices": MATRICES} | options)


def test_a_missing_tenant_is_an_error_not_a_shared_store():
    with pytest.raises(InputError, match="prefix"):
        Predictor("memory://", matrices=MATRICES, prefix=lambda: None).all_items()


def test_a_configured_predictor_may_share_an_executor(client):
    table = {"limit": "all", "prefix": "app", "matrices": {"m": {"weight": 2, "measure": "cosine"}}}
    settings = config.load({"predictors": {"shop": table}}).predictors["shop"]
    executor = RedisExecutor(client)
    with Predictor.from_settings(executor, "shop", settings, tenant=7) as predictor:
        predictor.add_to_matrix("m", "s", "a", "b", process=True)
    assert predictor.limit is None
    reader = Predictor(executor, "shop", matrices=MATRICES, prefix=["app", "7"])
    assert reader.similarities_for("a", with_scores=True) == [("b", 2)]


def test_reading_does_not_load_the_build_kernels():
    program = """
import importlib.util, sys, feedloom
feedloom.Predictor("memory://", matrices={"m": feedloom.Matrix()}).predictions_for("s", matrix_label="m")
for name in ("feedloom.similarity.top_k", "feedloom.similarity.sparse_index", "feedloom.similarity.scoring"):
    assert name not in sys.modules, f"{name} was imported"
    assert importlib.util.find_spec(name), f"{name} does not exist"
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("measure", ["jaccard", "sorensen", "cosine", "union"])
@pytest.mark.parametrize("options", [{}, {"shrink": 3}, {"min_common": 3}])
def test_self_similarity_equals_similarity_to_an_item_with_the_same_sets(client, measure, options):
    predictor = Predictor(client, matrices={"m": Matrix(5, measure, **options)})
    predictor.add_pairs("m", zip("ssstt", "abcab", strict=True))
    assert predictor.score("m", "a", "a") == pytest.approx(predictor.score("m", "a", "b"))
    assert predictor.score("m", "unknown", "unknown") == 0
