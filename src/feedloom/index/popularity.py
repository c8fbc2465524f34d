"""Every item's exponentially decayed popularity for one half-life, with caches of the most popular items."""

import math
from copy import copy
from typing import Any, NamedTuple

import numpy as np
from numba import types

from feedloom.kernels.arrays import allocate_aligned, take_rows, to_int32_array
from feedloom.kernels.hash_table import contains_member, create_index_set, find_or_insert
from feedloom.kernels.jit import compile_kernel, inline_kernel
from feedloom.kernels.simd import prefetch_element
from feedloom.kernels.top_k import select_top_floats
from feedloom.kernels.types import (
    FLOAT,
    FLOAT64_ARRAY,
    INT,
    INT32_ARRAY,
    INT64_ARRAY,
    NO_ROWS,
    NO_SCORES,
    Keys,
    Mask,
    Rows,
    Scores,
)

ROWS_PER_POPULAR_ROW = 16  # the popular bitset initially contains about one row in this many
_MIN_TOP_K = 1024
_MAX_TOP_K = 1 << 15  # an update truncates the top-k cache to this length
_THRESHOLD_SAMPLE_SIZE = 4096
_MAX_DECAY_EXPONENT = 200
_PREFETCH_DISTANCE = 16


class TopKCache(NamedTuple):
    """Every servable row whose sum exceeds `threshold`, in descending order of (sum, key)."""

    rows: Rows
    sums: Scores
    threshold: float


class DecayedPopularity:
    """The sum of `weight * 2 ** (-age / half_life)` over each row's events.

    With `unique_users`, a user's first event on an item has weight 1 if it is positive, and all others have weight 0.
    Decay scales all rows equally, so `sums` holds the values at `reference_time`, and only new events change it.
    The top-k cache omits the rows where `is_servable` is false. Its owner calls `update_caches` after changing it.
    """

    def __init__(
        self, half_life: float, unique_users: bool, reference_time: float, item_keys: Keys, is_servable: Mask
    ) -> None:
        self.half_life = half_life
        self.unique_users = unique_users
        self.reference_time = reference_time
        self.sums = allocate_aligned(len(item_keys), float)
        self.top_k_cache = TopKCache(rows=NO_ROWS, sums=NO_SCORES, threshold=math.inf)  # built on first use
        self._item_keys = item_keys
        self._is_servable = is_servable
        self._popular_bitset = np.zeros(0, np.uint8)  # contains at least the rows above `_popular_threshold`
        self._popular_threshold = math.inf

    def copy_with_mask(self, is_servable: Mask) -> DecayedPopularity:
        """Return an independent copy for another `is_servable`."""
        result = copy(self)
        result.sums = self.sums.copy()
        result._popular_bitset = self._popular_bitset.copy()
        result._is_servable = is_servable
        result.update_caches(np.flatnonzero(is_servable != self._is_servable).astype(np.int32))
        return result

    def get_decay_factor(self, now: float) -> float:
        """Return the factor that converts a sum to its value at `now`. It is never 0, so idle data keeps its order."""
        exponent = (now - self.reference_time) / self.half_life
        if not -_MAX_DECAY_EXPONENT < exponent < _MAX_DECAY_EXPONENT:
            exponent = math.copysign(_MAX_DECAY_EXPONENT, exponent)
        return math.exp2(-exponent)

    def get_values(self, rows: Rows, now: float) -> Scores:
        """Return the popularity of each row at `now`, or 0 for a row that is out of range."""
        return _gather_scaled(self.sums, to_int32_array(rows), self.get_decay_factor(now))

    def get_popular_values(self, rows: Rows, now: float) -> tuple[Rows, Scores, float]:
        """Return the `rows` that are in the popular bitset, their popularity, and an upper bound for the others.

        The bitset fits the CPU cache when `sums` does not.
        """
        factor = self.get_decay_factor(now)
        return _select_popular(self.sums, self._popular_bitset, self._popular_threshold, rows, factor)

    def build_bitset(self) -> None:
        """Build the popular bitset from `sums`."""
        sample = np.sort(self.sums[:: len(self.sums) // _THRESHOLD_SAMPLE_SIZE + 1])
        self._popular_threshold = float(sample[-1 - len(sample) // ROWS_PER_POPULAR_ROW])
        self._popular_bitset = np.packbits(self.sums > self._popular_threshold, bitorder="little")

    def build_top_k(self, k: int) -> None:
        """Rebuild the top-k cache with at most `max(k, _MIN_TOP_K)` rows."""
        k = max(k, _MIN_TOP_K)
        rows = np.flatnonzero((self.sums > 0) & self._is_servable).astype(np.int32)
        self.top_k_cache = _merge_top_k(
            self.sums, self._item_keys, self._is_servable, rows, NO_ROWS, NO_SCORES, 0.0, min(k, len(rows))
        )

    def update_caches(self, changed_rows: Rows) -> None:
        """Update both caches after `sums[changed_rows]` has changed."""
        _set_bits(self._popular_bitset, changed_rows)
        if self.top_k_cache.threshold == math.inf:
            return
        k = min(max(len(self.top_k_cache.rows), _MIN_TOP_K), _MAX_TOP_K)
        self.top_k_cache = _merge_top_k(
            self.sums, self._item_keys, self._is_servable, changed_rows, *self.top_k_cache, k
        )


@inline_kernel
def _round_mantissa(value: Any) -> Any:
    """Round to 32 significant bits (Veltkamp splitting), so that the order of summation does not break ties."""
    product = value * (2.0**21 + 1)
    return product - (product - value)


@inline_kernel
def scale_into(sums: Any, rows: Any, factor: Any, output: Any) -> None:
    """Write the rounded `sums[rows] * factor` to `output`, with 0 for a row that is out of range."""
    for i, row in enumerate(rows):
        prefetch_element(sums, rows[np.uint64(min(i + _PREFETCH_DISTANCE, len(rows) - 1))])
        output[i] = _round_mantissa(sums[np.uint32(row)]) * factor if 0 <= row < len(sums) else 0.0


@compile_kernel(FLOAT64_ARRAY, INT32_ARRAY, FLOAT, checked=False)
def _gather_scaled(sums: Scores, rows: Rows, factor: float) -> Scores:
    values = np.empty(len(rows))
    scale_into(sums, rows, factor, values)
    return values


@compile_kernel(types.uint8[::1], INT32_ARRAY)
def _set_bits(bitset: Any, rows: Rows) -> None:
    for row in rows:
        bitset[row >> 3] |= 1 << (row & 7)


@compile_kernel(FLOAT64_ARRAY, types.uint8[::1], FLOAT, INT32_ARRAY, FLOAT)
def _select_popular(
    sums: Scores, bitset: Any, threshold: float, rows: Rows, factor: float
) -> tuple[Rows, Scores, float]:
    selected = np.empty(len(rows), np.int32)
    selected_count = np.uint64(0)
    for row in rows:  # branch-free: this runs for every item of a geohash cell
        selected[selected_count] = row
        selected_count += np.uint64(bitset[np.uint32(row >> 3)] >> (row & 7) & 1)
    popular_rows = selected[:selected_count]
    return popular_rows, _gather_scaled(sums, popular_rows, factor), _round_mantissa(threshold) * factor


@compile_kernel(FLOAT64_ARRAY, INT64_ARRAY, types.boolean[::1], INT32_ARRAY, INT32_ARRAY, FLOAT64_ARRAY, FLOAT, INT)
def _merge_top_k(
    sums: Scores,
    keys: Keys,
    is_servable: Mask,
    changed_rows: Rows,
    old_rows: Rows,
    old_sums: Scores,
    threshold: float,
    k: int,
) -> TopKCache:
    """Sort `changed_rows` by their new sums, and merge them with the unchanged rows of the previous cache."""
    changed_set = create_index_set(len(changed_rows) + 64)  # sparse, because most look-ups are misses
    distinct_rows = np.empty(len(changed_rows) + 1, np.int32)
    distinct_sums = np.empty(len(changed_rows))
    distinct_keys = np.empty(len(changed_rows), np.int64)
    distinct_count = 0
    for row in changed_rows:
        if find_or_insert(changed_set, distinct_rows, distinct_count, row) == distinct_count:
            distinct_sums[distinct_count] = _round_mantissa(sums[row]) if is_servable[row] else 0.0
            distinct_keys[distinct_count] = keys[row]
            distinct_count += 1
    order = select_top_floats(distinct_sums[:distinct_count], distinct_keys[:distinct_count], k + 1)
    new_rows, new_sums = take_rows(distinct_rows, distinct_sums, order)

    merged_rows = np.empty(k + 1, np.int32)  # the extra entry determines the new threshold
    merged_sums = np.empty(k + 1)
    merged_count = 0
    new_index = 0
    old_index = 0
    while merged_count <= k and (new_index < len(new_rows) or old_index < len(old_rows)):
        has_old = old_index < len(old_rows)
        if has_old and contains_member(changed_set, distinct_rows, old_rows[old_index]):
            old_index += 1
            continue
        if new_index == len(new_rows) or (
            has_old
            and (old_sums[old_index], keys[old_rows[old_index]]) > (new_sums[new_index], keys[new_rows[new_index]])
        ):
            merged_rows[merged_count] = old_rows[old_index]
            merged_sums[merged_count] = old_sums[old_index]
            old_index += 1
        else:
            merged_rows[merged_count] = new_rows[new_index]
            merged_sums[merged_count] = new_sums[new_index]
            new_index += 1
        merged_count += 1

    if merged_count > k:
        threshold = max(merged_sums[k], threshold)
    while merged_count and merged_sums[merged_count - 1] <= threshold:
        merged_count -= 1
    return TopKCache(rows=merged_rows[:merged_count], sums=merged_sums[:merged_count], threshold=threshold)
