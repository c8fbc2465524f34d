"""Sums neighbour lists into ranked predictions."""

from typing import Any

import numpy as np
from numba import float32, float64, int64, types, uint32, uint64

from feedloom.kernels.hash_table import create_index_set, find_or_insert
from feedloom.kernels.jit import compile_kernel, make_array_type
from feedloom.kernels.top_k import select_top_floats, select_top_ints
from feedloom.kernels.types import INT32_ARRAY
from feedloom.predictor.types import IdRanker, IdRanks, ItemNumbers, Totals
from feedloom.similarity.types import Similarities

TIE_TOLERANCE = 2.0**-23  # relative; stored scores are float32, so mathematically equal sums can differ this much
_MIN_SIZE_TO_ASSUME_TIES = 200


def rank_by_total_score(
    items: ItemNumbers, scores: Similarities, excluded: ItemNumbers, k: int | None, get_id_ranks: IdRanker
) -> tuple[ItemNumbers, Totals]:
    """Sum `scores` by item, skipping `excluded`. Returns items and totals by descending total, then descending id.

    The result has the top `k` items (all if None), and any that tie with the k-th.
    """
    items, totals = _select_top_totals(items, scores, excluded, len(items) if k is None else min(k, len(items)))
    if len(items) < _MIN_SIZE_TO_ASSUME_TIES:  # ids can cost a round trip, and are needed only to break ties
        items, totals, has_ties = _sort_by_total(items, totals, items.view(np.int32))
        if not has_ties:
            return items, totals
    return _sort_by_total(items, totals, get_id_ranks(items))[:2]


def _make_strided_type(dtype: Any) -> Any:
    """Return the numba type of a read-only 1-D array with any stride, such as one field of packed entries."""
    return types.Array(dtype, 1, "A", readonly=True)


@compile_kernel(_make_strided_type(uint32), _make_strided_type(float32), make_array_type(uint32), int64)
def _select_top_totals(
    items: ItemNumbers, scores: Similarities, excluded: ItemNumbers, k: int
) -> tuple[ItemNumbers, Totals]:
    """Return, unsorted, the `k` items with the highest sums of `scores`, any that tie with them, and their sums."""
    capacity = len(items) + len(excluded)
    hash_set = create_index_set(capacity)
    distinct: Any = np.empty(capacity + 1, np.uint32)
    totals: Any = np.zeros(capacity)
    distinct_count = 0
    for item in excluded:
        distinct_count += find_or_insert(hash_set, distinct, distinct_count, item) == distinct_count
    excluded_count = distinct_count
    for i in range(len(items)):
        index = find_or_insert(hash_set, distinct, distinct_count, items[i])
        distinct_count += index == distinct_count
        totals[uint64(index)] += scores[i]
    distinct = distinct[excluded_count:distinct_count]
    totals = totals[excluded_count:distinct_count]
    if not 0 < k < len(distinct):
        return distinct, totals

    kth_total = totals[select_top_floats(totals, totals.view(np.int64), k)[-1]]
    selected_count = 0
    for i in range(len(distinct)):
        if totals[i] >= kth_total - abs(kth_total) * TIE_TOLERANCE:
            distinct[selected_count] = distinct[i]
            totals[selected_count] = totals[i]
            selected_count += 1
    return distinct[:selected_count], totals[:selected_count]


@compile_kernel(make_array_type(uint32), make_array_type(float64), INT32_ARRAY)
def _sort_by_total(items: ItemNumbers, totals: Totals, ranks: IdRanks) -> tuple[ItemNumbers, Totals, bool]:
    """Sort by descending total, then descending rank. Returns the items, their totals, and whether any tied.

    Totals within `TIE_TOLERANCE` of a higher one form a tie group, and are all returned as that group's highest.
    """
    tie_breakers = np.empty(len(items), np.int64)
    for i in range(len(items)):
        tie_breakers[i] = ranks[i]
    order = select_top_floats(totals, tie_breakers, len(items))
    group_keys = np.empty(len(items), np.int64)
    sorted_totals = np.empty(len(items))
    group_count = 0
    group_total = 0.0
    all_ties_exact = True
    for position, index in enumerate(order):
        if position == 0 or totals[index] < group_total - abs(group_total) * TIE_TOLERANCE:
            group_count += 1
            group_total = totals[index]
        sorted_totals[position] = group_total
        group_keys[index] = -group_count
        all_ties_exact = all_ties_exact and totals[index] == group_total
    sorted_items = np.empty(len(items), np.uint32)
    for position, index in enumerate(
        order if all_ties_exact else select_top_ints(group_keys, tie_breakers, len(items))
    ):
        sorted_items[position] = items[index]
    return sorted_items, sorted_totals, group_count < len(items)
