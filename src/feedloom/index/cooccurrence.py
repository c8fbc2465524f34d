"""The kernels that count which items share baskets with a set of query items.

Each basket is counted once, in the posting list of the rarest query item that it contains. Rare items are scanned first
and leave their unused share of the sample to the others, so only the counts of common items are estimates.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types

from feedloom.index.basket_arrays import BASKET_ARRAYS, BasketArrays, get_signature_bit
from feedloom.kernels.hash_table import get_value
from feedloom.kernels.jit import compile_kernel, inline_kernel
from feedloom.kernels.simd import prefetch_element
from feedloom.kernels.top_k import select_top_ints
from feedloom.kernels.types import (
    BOOL,
    FLOAT,
    FLOAT64_ARRAY,
    INT,
    INT32_ARRAY,
    INT64_ARRAY,
    WRITABLE_INT32_ARRAY,
    Counts,
    Floats,
    Indices,
    Keys,
    Scores,
)

MAX_SCANNED_PER_SAMPLE = 16  # a scan reads at most this many baskets for each one in its quota
_PREFETCH_DISTANCE = 12
_SIZE_WEIGHT_CACHE_LENGTH = 256


class _Query(NamedTuple):
    keys: Keys  # distinct, rarest first
    items: Indices  # the item index of each key, or -1
    priorities: Indices  # by item index: `len(keys)` for the rarest query item down to 1, and 0 for other items
    match_all: bool
    overlap_weights: Floats  # by the number of query items in a basket
    size_weights: Floats  # by basket size; 0 until first used
    size_power: float


@compile_kernel(BASKET_ARRAYS, INT64_ARRAY)
def _sort_by_rarity(arrays: BasketArrays, keys: Keys) -> tuple[Keys, Indices]:
    """Return `keys` in ascending order of basket count, and the item index of each, or -1."""
    negated_counts = np.zeros(len(keys), np.int64)
    for i, key in enumerate(keys):
        item = get_value(arrays.item_table, key) - 1
        if item >= 0:
            negated_counts[i] = -arrays.item_lists[item].count
    sorted_keys = np.empty(len(keys), np.int64)
    items = np.empty(len(keys), np.int32)
    for rank, i in enumerate(select_top_ints(negated_counts, keys, len(keys))):
        sorted_keys[rank] = keys[i]
        items[rank] = get_value(arrays.item_table, keys[i]) - 1
    return sorted_keys, items


@inline_kernel
def _match_basket(arrays: Any, query: Any, basket: Any) -> Any:
    """Return the number of query items in `basket`, and the highest priority among them."""
    match_count = 0
    max_priority = 0
    for offset in range(basket.start, basket.start + np.uint32(basket.size)):
        priority = query.priorities[np.uint32(arrays.lines[offset])]
        match_count += priority > 0  # branch-free: this runs for every line that is scanned
        max_priority = max(max_priority, priority)
    return match_count, max_priority


@inline_kernel
def _get_size_weight(query: Any, basket_size: Any) -> Any:
    """Return `basket_size ** -size_power`. The last cache entry serves all larger sizes, and is always recomputed."""
    index = min(basket_size, _SIZE_WEIGHT_CACHE_LENGTH - 1)
    if index == _SIZE_WEIGHT_CACHE_LENGTH - 1 or not query.size_weights[index]:
        query.size_weights[index] = np.float64(basket_size) ** -query.size_power
    return query.size_weights[index]


@inline_kernel
def _get_basket_ahead(arrays: Any, item_list: Any, position: Any) -> Any:
    """Return the basket index at `position` of `item_list`, or its last one if `position` is past the end."""
    return arrays.postings[item_list.start + min(position, item_list.count - 1)]


@inline_kernel
def _sample_baskets(arrays: Any, query: Any, rank: Any, sample: Any, weights: Any) -> Any:
    """Fill `sample` and `weights` with matching baskets whose rarest query item is the one at `rank`.

    The weights are scaled up by the fraction of that item's list that was not scanned. Returns the number of baskets.
    """
    item_list = arrays.item_lists[query.items[rank]]
    other_bits = 0
    for i in range(len(query.keys)):
        if i != rank:
            other_bits |= get_signature_bit(query.keys[i])
    required_bits = other_bits | get_signature_bit(query.keys[rank]) if query.match_all else 0
    max_scanned_count = min(item_list.count, MAX_SCANNED_PER_SAMPLE * len(sample))
    scanned_count = 0
    sample_count = 0
    while scanned_count < max_scanned_count and sample_count < len(sample):
        # Baskets are scattered in memory, so prefetch each basket's record, and later its lines.
        prefetch_element(arrays.baskets, _get_basket_ahead(arrays, item_list, scanned_count + 2 * _PREFETCH_DISTANCE))
        upcoming = arrays.baskets[_get_basket_ahead(arrays, item_list, scanned_count + _PREFETCH_DISTANCE)]
        if upcoming.signature & required_bits == required_bits:
            prefetch_element(arrays.lines, upcoming.start)
        basket_index = arrays.postings[item_list.start + scanned_count]
        basket = arrays.baskets[basket_index]
        scanned_count += 1
        if basket.signature & required_bits != required_bits:
            continue
        match_count = 1
        max_priority = 0
        if basket.signature & other_bits:
            match_count, max_priority = _match_basket(arrays, query, basket)
        if max_priority <= len(query.keys) - rank and (match_count == len(query.keys) or not query.match_all):
            sample[sample_count] = basket_index
            weights[sample_count] = query.overlap_weights[match_count] * _get_size_weight(query, basket.size)
            sample_count += 1
    for i in range(sample_count):
        weights[i] *= item_list.count / scanned_count
    return sample_count


@compile_kernel(BASKET_ARRAYS, types.float64[::1], INT32_ARRAY, INT32_ARRAY, FLOAT64_ARRAY)
def _sum_by_item(
    arrays: BasketArrays, sums: Scores, priorities: Indices, sample: Indices, weights: Floats
) -> tuple[Keys, Scores, Counts]:
    """Return the key, summed basket weight and total basket count of each non-query item in the baskets of `sample`."""
    line_count = 0
    for basket_index in sample:
        line_count += arrays.baskets[basket_index].size
    distinct_items = np.empty(min(line_count, len(sums)) + 1, np.uint32)
    distinct_count = 0
    lines = arrays.lines
    for i in range(len(sample)):
        basket = arrays.baskets[sample[i]]
        for offset in range(basket.start, basket.start + np.uint32(basket.size)):
            item = np.uint32(lines[offset])
            distinct_items[distinct_count] = item
            distinct_count += sums[item] == 0  # branch-free: this runs for every line of the sample
            sums[item] += weights[i]

    keys = np.empty(distinct_count, np.int64)
    scores = np.empty(distinct_count)
    basket_counts = np.empty(distinct_count, np.int32)
    result_count = 0
    for item in distinct_items[:distinct_count]:
        if priorities[item] == 0:
            keys[result_count] = arrays.item_keys[item]
            scores[result_count] = sums[item]
            basket_counts[result_count] = arrays.item_lists[item].count
            result_count += 1
        sums[item] = 0
    return keys[:result_count], scores[:result_count], basket_counts[:result_count]


@compile_kernel(BASKET_ARRAYS, types.float64[::1], WRITABLE_INT32_ARRAY, INT64_ARRAY, INT, BOOL, FLOAT, FLOAT)
def sum_cooccurrences(
    arrays: BasketArrays,
    sums: Scores,
    priorities: Indices,
    query_keys: Keys,
    sample_size: int,
    match_all: bool,
    overlap_power: float,
    size_power: float,
) -> tuple[Keys, Scores, Counts]:
    """Return the fields of `CooccurrenceCounts` for the distinct `query_keys`; see `BasketIndex.count_cooccurrences`.

    `sums` and `priorities` are work buffers with one entry per item. They are all zero before and after the call.
    """
    keys, items = _sort_by_rarity(arrays, query_keys)
    overlap_weights = np.empty(len(keys) + 1)
    for rank, item in enumerate(items):
        overlap_weights[rank + 1] = (rank + 1.0) ** overlap_power
        if item >= 0:
            priorities[item] = len(keys) - rank
    query = _Query(
        keys=keys,
        items=items,
        priorities=priorities,
        match_all=match_all,
        overlap_weights=overlap_weights,
        size_weights=np.zeros(_SIZE_WEIGHT_CACHE_LENGTH),
        size_power=size_power,
    )

    sample = np.empty(max(sample_size, len(keys)), np.int32)
    weights = np.empty(len(sample))
    sample_count = 0
    list_count = min(len(keys), 1) if match_all else len(keys)  # every full match is in the rarest item's list
    for rank in range(list_count):
        if items[rank] >= 0:
            stop = sample_count + (len(sample) - sample_count) // (list_count - rank)
            sample_count += _sample_baskets(arrays, query, rank, sample[sample_count:stop], weights[sample_count:stop])

    result = _sum_by_item(arrays, sums, priorities, sample[:sample_count], weights[:sample_count])
    for item in items:
        if item >= 0:
            priorities[item] = 0
    return result
