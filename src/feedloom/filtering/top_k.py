"""Filtered top-k selection. Ineligible items do not count toward `limit`, so filtering does not shorten a result.

`check_eligibility` is several times faster per row on a batch, so each function checks slightly more rows than it
needs, and repeats with a larger batch if too few were eligible.
"""

from typing import Any

import numpy as np

from feedloom.filtering.eligibility import ELIGIBLE, check_eligibility
from feedloom.filtering.nominations import PackedNominations, ScoredRows, pack_nominations
from feedloom.filtering.prefilter import apply_prefilter
from feedloom.filtering.request_state import REQUEST_STATE, RequestState
from feedloom.kernels.arrays import gather_into, take_rows
from feedloom.kernels.hash_table import mix_bits
from feedloom.kernels.jit import compile_kernel, inline_kernel
from feedloom.kernels.simd import prefetch_element
from feedloom.kernels.top_k import write_top_scores
from feedloom.kernels.types import (
    FLOAT,
    FLOAT64_ARRAY,
    INT,
    INT32_ARRAY,
    WRITABLE_INT32_ARRAY,
    Indices,
    Rows,
    Scores,
)

MAX_BATCH_GROWTH = 4096  # batches stop doubling at this many rows


@inline_kernel
def is_low_quality(item: Any, min_quality: Any) -> Any:
    """Return whether the item's quality is set and is below `min_quality`."""
    return item.quality < np.float32(min_quality)


@compile_kernel(REQUEST_STATE, INT32_ARRAY, INT, FLOAT, WRITABLE_INT32_ARRAY)
def _find_first_eligible(
    request_state: RequestState, rows: Rows, limit: int, min_quality: float, output: Indices
) -> int:
    """Write the indices of the first `limit` eligible rows to `output`, which needs a spare entry. Returns a count."""
    items = request_state.eligibility.items
    statuses = np.empty(max(min(limit + limit // 16 + MAX_BATCH_GROWTH, len(rows)), 0), np.int32)
    output_count = 0
    start = 0
    surplus = 4 + limit // 16
    while output_count < limit and start < len(rows):
        batch = rows[start : start + limit - output_count + surplus]
        check_eligibility(request_state, batch, statuses)
        for i in range(len(batch)):  # branch-free: `statuses` is unpredictable
            output[output_count] = start + i
            is_rejected = min_quality > 0 and statuses[i] == ELIGIBLE and is_low_quality(items[batch[i]], min_quality)
            output_count += (statuses[i] == ELIGIBLE) & (output_count < limit) & (not is_rejected)
        start += len(batch)
        surplus = min(2 * surplus, MAX_BATCH_GROWTH)
    return output_count


@compile_kernel(REQUEST_STATE, INT32_ARRAY, FLOAT64_ARRAY, FLOAT, INT, checked=False)
def select_first_k(
    request_state: RequestState, rows: Rows, scores: Scores, factor: float, limit: int
) -> PackedNominations:
    """Return the first `limit` eligible rows, with their scores multiplied by `factor`."""
    if request_state.has_prefilter:
        rows, scores = apply_prefilter(request_state, rows, scores)
    indices = np.empty(max(min(limit, len(rows)), 0) + 1, np.int32)
    selected_count = _find_first_eligible(request_state, rows, limit, 0.0, indices)
    selected_rows, selected_scores = take_rows(rows, scores, indices[:selected_count])
    for i in range(selected_count):
        selected_scores[i] *= factor
    return pack_nominations(selected_rows, selected_scores)


@inline_kernel
def _find_valid_entries(rows: Any, scores: Any, row_count: Any, threshold: Any, output: Any) -> Any:
    """Write the indices of the entries with a row in range and a finite score above `threshold`. Returns a count."""
    output_count = 0
    for i in range(min(len(rows), len(scores))):  # branch-free: this runs for every scored row
        output[output_count] = i
        output_count += (threshold < scores[i]) & (scores[i] < np.inf) & (rows[i] >= 0) & (rows[i] < row_count)
    return output_count


@compile_kernel(REQUEST_STATE, INT32_ARRAY, FLOAT64_ARRAY, FLOAT, INT, FLOAT)
def _find_top_eligible(
    request_state: RequestState, rows: Rows, scores: Scores, threshold: float, limit: int, min_quality: float
) -> Indices:
    """Return the indices in `rows` of the result of `select_top_k`."""
    items = request_state.eligibility.items
    if len(rows) < 4 * limit:  # a large fraction of the rows will be checked
        for row in rows:
            prefetch_element(items, row)
    valid_indices = np.empty(len(rows), np.int32)
    valid_count = _find_valid_entries(rows, scores, len(items), threshold, valid_indices)
    valid_rows = np.empty(valid_count, np.int32)
    valid_scores = np.empty(valid_count, np.float64)
    gather_into(rows, valid_indices[:valid_count], valid_rows)
    gather_into(scores, valid_indices[:valid_count], valid_scores)

    salted_keys = np.empty(valid_count if request_state.tie_salt else 0, np.int64)
    for i in range(len(salted_keys)):
        salted_keys[i] = mix_bits(items[valid_rows[i]].key ^ mix_bits(request_state.tie_salt))

    order = np.empty(valid_count, np.int32)
    sorted_rows = np.empty(valid_count, np.int32)
    selected = np.empty(max(min(limit, valid_count), 0) + 1, np.int32)
    sort_depth = limit + limit // 4 + 16
    while True:
        if len(salted_keys):
            sorted_count = write_top_scores(valid_scores, salted_keys, valid_rows[:0], sort_depth, order)
        else:
            sorted_count = write_top_scores(valid_scores, items["key"], valid_rows, sort_depth, order)
        gather_into(valid_rows, order[:sorted_count], sorted_rows)
        selected_count = _find_first_eligible(request_state, sorted_rows[:sorted_count], limit, min_quality, selected)
        if selected_count >= limit or sort_depth >= valid_count:
            break
        sort_depth *= 8
    for i in range(selected_count):
        selected[i] = valid_indices[np.uint32(order[np.uint32(selected[i])])]
    return selected[:selected_count]


@compile_kernel(REQUEST_STATE, INT32_ARRAY, FLOAT64_ARRAY, FLOAT, INT, FLOAT, checked=False)
def select_top_k(
    request_state: RequestState, rows: Rows, scores: Scores, threshold: float, limit: int, min_quality: float
) -> ScoredRows:
    """Return the top `limit` eligible rows with a finite score above `threshold`, by descending (score, key)."""
    if request_state.has_prefilter:
        rows, scores = apply_prefilter(request_state, rows, scores)
    indices = _find_top_eligible(request_state, rows, scores, threshold, limit, min_quality)
    top_rows, top_scores = take_rows(rows, scores, indices)
    return ScoredRows(top_rows, top_scores)


@compile_kernel(REQUEST_STATE, INT32_ARRAY, FLOAT64_ARRAY, checked=False)
def sort_eligible(request_state: RequestState, rows: Rows, scores: Scores) -> tuple[Indices, Rows]:
    """Return the indices of all eligible rows with a finite score, by descending (score, key), and those rows."""
    order = _find_top_eligible(request_state, rows, scores, -np.inf, len(rows), 0.0)
    sorted_rows = np.empty(len(order), np.int32)
    gather_into(rows, order, sorted_rows)
    return order, sorted_rows
