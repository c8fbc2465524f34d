import subprocess
import sys
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feedloom import InputError
from feedloom.similarity import sparse_index
from feedloom.similarity.top_k import compute_neighbour_batches, compute_neighbours
from feedloom.similarity.types import MEASURES, IncidenceMatrix
from tests.similarity import brute_force

ITEM_COUNT = 12


def make_matrix(pairs, **options):
    sets, items = np.array(pairs, int).reshape(-1, 2).T
    return IncidenceMatrix(sets=sets, items=items, **options)


MATRIX_STRATEGY = st.builds(
    make_matrix,
    st.lists(st.tuples(st.integers(0, 5), st.integers(0, ITEM_COUNT - 1)), max_size=60),
    weight=st.sampled_from([1.0, 2.5, -0.5]),
    measure=st.sampled_from(MEASURES),
    max_set_size=st.sampled_from([None, None, 2, 4]),
    min_common=st.sampled_from([1, 1, 2]),
    shrink=st.sampled_from([0.0, 3.0]),
)


def unpack_lists(neighbours):
    pairs = list(zip(neighbours.items.tolist(), neighbours.scores.tolist(), strict=True))
    return [pairs[start:stop] for start, stop in pairwise(neighbours.offsets)]


def compute_expected_lists(matrices, item_count, limit, **options):
    as_sets = [
        (matrix, [set(matrix.items[matrix.sets == set_index].tolist()) for set_index in np.unique(matrix.sets)])
        for matrix in matrices
    ]
    items = range(item_count)
    return [brute_force.compute_top_k(as_sets, item, items, limit, **options) for item in items]


def make_skewed_matrix(set_count, item_count, pair_count, **options):
    rng = np.random.default_rng(0)
    sets = (set_count * rng.random(pair_count) ** 3).astype(int)
    items = (item_count * rng.random(pair_count) ** 3).astype(int)
    return IncidenceMatrix(sets=sets, items=rng.permutation(item_count)[items], **options)


def assert_lists_equal(actual, expected):
    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(actual_array, expected_array)


@settings(max_examples=300)
@given(st.lists(MATRIX_STRATEGY, max_size=3), st.sampled_from([None, 0, 1, 2, 5]))
def test_lists_equal_brute_force(matrices, limit):
    actual = unpack_lists(compute_neighbours(matrices, ITEM_COUNT, limit))
    assert actual == compute_expected_lists(matrices, ITEM_COUNT, limit)


@given(MATRIX_STRATEGY)
def test_oversize_sets_without_a_bitmap_count_only_within_a_partition(matrix):
    matrices = [matrix._replace(max_set_size=2)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sparse_index, "MAX_BITMAP_SETS", 2)
        actual = unpack_lists(compute_neighbours(matrices, ITEM_COUNT, None))
    assert actual == compute_expected_lists(matrices, ITEM_COUNT, None, max_bitmap_sets=2)


@pytest.mark.parametrize("limit", [1, 20, 128, None])
@pytest.mark.parametrize(
    "options", [{}, {"measure": "sorensen", "min_common": 2}, {"measure": "cosine", "shrink": 5.0}]
)
def test_long_rows_equal_a_dense_product(limit, options):
    matrix = make_skewed_matrix(900, 700, 40_000, **options)
    dense = np.zeros((700, 900))
    dense[matrix.items, matrix.sets] = 1
    common = dense @ dense.T
    degrees = dense.sum(1)
    denominators = {
        "jaccard": degrees[:, None] + degrees - common,
        "sorensen": (degrees[:, None] + degrees) / 2,
        "cosine": np.sqrt(degrees[:, None] * degrees) + 5,
    }
    scores = ((common >= matrix.min_common) * common / np.maximum(denominators[matrix.measure], 1)).astype(np.float32)
    np.fill_diagonal(scores, 0)
    order = np.argsort(scores, kind="stable")[:, ::-1][:, :limit]
    top_scores = np.take_along_axis(scores, order, 1)
    is_positive = top_scores > 0
    expected = (np.r_[0, np.cumsum(is_positive.sum(1))], order[is_positive], top_scores[is_positive])
    for matrices in ([matrix], [matrix, make_matrix([])]):  # the dense scan, then sparse accumulation
        assert_lists_equal(compute_neighbours(matrices, 700, limit), expected)


@pytest.mark.parametrize("options", [{}, {"measure": "union"}, {"max_set_size": 10}])
def test_results_are_independent_of_pair_order_and_set_numbering(options):
    matrix = make_skewed_matrix(2000, 3000, 60_000, **options)
    rng = np.random.default_rng(1)
    order = rng.permutation(60_000)
    shuffled = matrix._replace(sets=rng.permutation(2000)[matrix.sets[order]], items=matrix.items[order])
    assert_lists_equal(compute_neighbours([shuffled], 3000, 30), compute_neighbours([matrix], 3000, 30))


def test_batches_contain_the_same_lists():
    matrices = [make_skewed_matrix(2000, 3000, 60_000)]
    batches = list(compute_neighbour_batches(matrices, 3000, 100))
    actual = {}
    for items, lists in batches:
        actual.update(zip(items.tolist(), unpack_lists(lists), strict=True))
    assert len(batches) > 1
    assert actual == dict(enumerate(unpack_lists(compute_neighbours(matrices, 3000, 100))))


def test_counts_beyond_sixteen_bits_do_not_overflow():
    matrix = IncidenceMatrix(sets=np.repeat(np.arange(70_000), 2), items=np.tile([0, 1], 70_000))
    assert unpack_lists(compute_neighbours([matrix], 2, 5)) == [[(1, 1.0)], [(0, 1.0)]]


def test_an_oversize_set_has_a_bounded_cost_and_still_counts():
    item_count = 100_000
    tags = IncidenceMatrix(sets=np.arange(item_count) % 2, items=np.arange(item_count), max_set_size=50)
    users = make_matrix([(0, 0), (0, item_count - 2)])
    _, costs = sparse_index.build_sparse_index([tags], item_count)
    assert costs.max() <= 50
    neighbours = compute_neighbours([users, tags], item_count, 5)
    assert (np.diff(neighbours.offsets) == 5).all()
    assert (neighbours.items % 2 == np.arange(item_count).repeat(5) % 2).all()
    assert (neighbours.items[0], neighbours.scores[0]) == (item_count - 2, 2.0)


def test_no_items_give_no_lists():
    assert compute_neighbours([], 0, 10).offsets.tolist() == [0]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"items": np.array([3])}, r"matrices\[0\].items has an index outside 0 to 2"),
        ({"sets": np.array([-1])}, "sets has an index outside"),
        ({"sets": np.array([0, 1])}, "2 set indices for 1 item indices"),
        ({"measure": "jacard"}, "did you mean 'jaccard'"),
        ({"weight": np.inf}, "weight must be finite, not inf"),
        ({"min_common": 0}, "min_common must be at least 1, not 0"),
        ({"shrink": np.nan}, "shrink must be at least 0, not nan"),
        ({"max_set_size": 1}, "max_set_size must be at least 2, not 1"),
    ],
)
def test_invalid_matrices_are_rejected(fields, message):
    with pytest.raises(InputError, match=message):
        compute_neighbours([make_matrix([(0, 0)])._replace(**fields)], 3, 1)


def test_similarity_imports_neither_storage_nor_predictor():
    program = """
import importlib.util, sys, feedloom.similarity.top_k
for name in ("feedloom.storage", "feedloom.predictor", "redis"):
    assert name not in sys.modules, f"{name} was imported"
    assert importlib.util.find_spec(name), f"{name} does not exist"
"""
    subprocess.run([sys.executable, "-c", program], check=True)
