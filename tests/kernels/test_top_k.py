import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feedloom.kernels.top_k import select_top_floats, select_top_ints, select_top_scores


def select_by_full_sort(values, tie_keys, count):
    return sorted(range(len(values)), key=lambda i: (values[i], tie_keys[i]), reverse=True)[:count]


def assert_matches_full_sort(scores, count):
    rng = np.random.default_rng(0)
    scores = np.array(scores, float)
    tie_keys = rng.permutation(len(scores)) * -(2**40)
    tie_indices = rng.permutation(len(scores)).astype(np.int32)
    assert select_top_floats(scores, tie_keys, count).tolist() == select_by_full_sort(scores, tie_keys, count)
    expected = select_by_full_sort(scores, tie_keys[tie_indices], count)
    assert select_top_scores(scores, tie_keys, tie_indices, count).tolist() == expected


@given(st.lists(st.floats(allow_nan=False) | st.sampled_from([0.0, -0.0, 1.0])), st.integers(0, 40))
def test_top_k_matches_a_full_sort(scores, count):
    assert_matches_full_sort(scores, count)


@pytest.mark.parametrize("count", [1, 300, 50_000])
@pytest.mark.parametrize("log_scale", [0, 1e-12, 1, 50])
@pytest.mark.parametrize("size", [9, 700, 20_000])
def test_top_k_orders_clustered_and_tied_scores(size, log_scale, count):
    rng = np.random.default_rng(1)
    assert_matches_full_sort(np.exp(log_scale * rng.normal(size=size).round(2)).tolist(), count)


def test_top_k_orders_integers_of_every_magnitude_with_duplicate_tie_keys():
    rng = np.random.default_rng(2)
    for _ in range(300):
        size = rng.integers(200)
        values = rng.integers(-(2**63), 2**63 - 1, size, endpoint=True) >> rng.choice([0, 30, 58, 63], size)
        tie_keys = rng.integers(rng.choice([1, 3, 2**62]), size=size)
        count = rng.integers(220)
        actual = select_top_ints(values, tie_keys, count)
        expected = select_by_full_sort(values, tie_keys, count)
        assert len(set(actual.tolist())) == len(expected)
        assert (values[actual] == values[expected]).all()
        assert (tie_keys[actual] == tie_keys[expected]).all()


def test_short_lengths_and_lengths_around_powers_of_two_are_sorted():
    rng = np.random.default_rng(3)
    for size in [*range(300), *(2**power + offset for power in range(9, 15) for offset in (-17, -1, 0, 1))]:
        values = rng.permutation(size)
        assert values[select_top_ints(values, values, size)].tolist() == list(range(size))[::-1]
