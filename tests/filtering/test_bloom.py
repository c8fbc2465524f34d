import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feedloom.filtering import bloom
from feedloom.kernels.arrays import unpack_int64
from feedloom.kernels.types import NO_KEYS
from feedloom.storage.keys import hash_item_ids
from tests.helpers import DAY, NOW, make_ids

WINDOW = 30 * DAY
ARRIVAL_PATTERNS = {
    "steady": lambda rng, count: rng.random(count),
    "in one sitting": lambda rng, count: np.full(count, 0.99),
    "growing": lambda rng, count: rng.random(count) ** 0.2,
    "fading": lambda rng, count: rng.random(count) ** 5,
}


@pytest.fixture(scope="module")
def absent_keys():
    return hash_item_ids(make_ids(range(100_000), "never-"))


def add_to_filter(words, keys, now, error_rate=0.01):
    return unpack_int64(bloom.add_keys(words, keys, bloom.compute_expiry(round(now * 1000), WINDOW), now, error_rate))


def fill_filter(count, arrival_pattern, error_rate=0.01):
    keys, words = hash_item_ids(make_ids(range(count), arrival_pattern)), NO_KEYS
    times = NOW - WINDOW + WINDOW * np.sort(ARRIVAL_PATTERNS[arrival_pattern](np.random.default_rng(count), count))
    for start in range(0, count, 20):
        words = add_to_filter(words, keys[start : start + 20], times[start], error_rate)
    return keys, words


@pytest.mark.parametrize("arrival_pattern", ARRIVAL_PATTERNS)
@pytest.mark.parametrize("count", [50, 500, 5000, 50_000])
def test_filter_has_no_false_negatives_and_bounded_error_rate_and_size(count, arrival_pattern, absent_keys):
    keys, words = fill_filter(count, arrival_pattern)
    assert bloom.contains_each(words, keys, NOW).all()
    assert bloom.contains_each(words, absent_keys, NOW).mean() <= 0.01
    assert words.nbytes <= 5.5 * count + 1000


@pytest.mark.parametrize("error_rate", [0.2, 0.001])
def test_configured_error_rate_is_not_exceeded(error_rate, absent_keys):
    _, words = fill_filter(5000, "steady", error_rate)
    assert bloom.contains_each(words, absent_keys, NOW).mean() <= error_rate


@given(st.lists(st.tuples(st.floats(0, 12 * DAY), st.lists(st.integers(0, 200), max_size=80)), max_size=25))
def test_key_expires_between_one_and_one_and_a_quarter_windows(sessions):
    keys, last_shown, words, now = hash_item_ids(make_ids(range(201))), np.full(201, -np.inf), NO_KEYS, NOW
    for gap_seconds, shown in sessions:
        now += gap_seconds
        words, last_shown[shown] = add_to_filter(words, keys[shown], now, 1e-9), now
        for query_time in (now, now + 0.9 * WINDOW, now + 1.2 * WINDOW):
            is_present = bloom.contains_each(words, keys, query_time)
            assert is_present[query_time - last_shown <= WINDOW].all()
            assert not is_present[query_time - last_shown > 1.25 * WINDOW].any()


def test_filter_size_is_bounded_at_a_constant_insertion_rate():
    words, sizes = NO_KEYS, []
    for day in range(365):
        words = add_to_filter(words, hash_item_ids(make_ids(range(100), f"{day}-")), NOW + day * DAY)
        sizes.append(words.nbytes)
    assert max(sizes[200:]) <= 1.1 * max(sizes[:100])
    assert max(sizes) <= 5.5 * 3000 + 1000
