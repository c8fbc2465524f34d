"""Selects the newest eligible rows of several groups, by merging their posting lists in batches."""

from typing import Any

import numpy as np

from feedloom.filtering.eligibility import ELIGIBLE, check_eligibility
from feedloom.filtering.nominations import ScoredRows
from feedloom.filtering.predicates import has_bit
from feedloom.filtering.prefilter import find_first_offset
from feedloom.filtering.request_state import REQUEST_STATE, RequestState
from feedloom.filtering.top_k import MAX_BATCH_GROWTH, is_low_quality
from feedloom.index.catalogue_arrays import count_older
from feedloom.kernels.arrays import copy_range, take_rows
from feedloom.kernels.jit import compile_kernel, inline_kernel, make_record_array_type
from feedloom.kernels.simd import prefetch_element
from feedloom.kernels.top_k import write_top_scores
from feedloom.kernels.types import (
    FLOAT,
    FLOAT64_ARRAY,
    INT,
    INT32_ARRAY,
    Floats,
    Groups,
    Records,
    Rows,
    Scores,
)

_MAX_KEY = (1 << 63) - 1
# `select_newest` reads each group's posting list backwards through one cursor.
_CURSOR_DTYPE = np.dtype(
    [
        ("group", "i8"),
        ("start", "i8"),  # the unread rows are `postings[start:stop]`
        ("stop", "i8"),
        ("quota", "i8"),  # how many more rows the group may contribute
        ("batch_size", "i8"),  # how many rows the current round reads
        ("boost", "f8"),
        ("last_score", "f8"),  # the score and key of the last row read; all unread rows rank below it
        ("last_key", "i8"),
    ]
)


@inline_kernel
def _open_cursors(eligibility: Any, groups: Any, boosts: Any, per_group_limit: Any, cursors: Any) -> Any:
    """Initialise a cursor for each non-empty group with a valid boost, and return their number.

    Each loop prefetches what the next one reads, so that the cache misses of all groups overlap.
    """
    items = eligibility.items
    postings = eligibility.postings
    group_lists = eligibility.group_lists
    for group in groups:
        prefetch_element(group_lists, group)
    cursor_count = 0
    for i, group in enumerate(groups):
        if 0 <= group < len(group_lists):
            cursor = cursors[cursor_count]
            cursor.group = group
            cursor.start = group_lists[group].start
            cursor.stop = cursor.start + group_lists[group].count
            cursor.quota = per_group_limit
            cursor.boost = boosts[i] if i < len(boosts) else 1.0
            prefetch_element(postings, cursor.stop - 1)
            cursor_count += (cursor.stop > cursor.start) & (cursor.boost >= 0) & (cursor.boost < np.inf)
    for i in range(cursor_count):
        prefetch_element(items, postings[cursors[i].stop - 1])
    # Skip the rows that are future-dated, or that chronological pagination has served.
    bounds = eligibility.bounds
    created, key = (
        (bounds.before_created, bounds.before_key) if bounds.before_created <= bounds.now else (bounds.now, _MAX_KEY)
    )
    for i in range(cursor_count):
        cursor = cursors[i]
        cursor.stop = cursor.start + count_older(items, postings, group_lists[cursor.group], created, key)
    return cursor_count


@inline_kernel
def _plan_batches(cursors: Any, limit: Any, multiplier: Any) -> Any:
    """Set each cursor's `batch_size` for the next round, and return their sum."""
    equal_share = 3 * limit // (2 * len(cursors)) + 2
    total_size = 0
    for cursor in cursors:
        base_size = min(equal_share, cursor.quota + cursor.quota // 16)
        cursor.batch_size = min(base_size * multiplier, cursor.stop - cursor.start)
        total_size += cursor.batch_size
    return total_size


@inline_kernel
def _fetch_batches(postings: Any, cursors: Any, output: Any) -> None:
    """Write each cursor's next `batch_size` rows to `output`, newest first, and advance the cursor."""
    offset = 0
    for cursor in cursors:
        for i in range(cursor.batch_size):
            output[np.uint64(offset + i)] = postings[np.uint64(cursor.stop - 1 - i)]
        offset += cursor.batch_size
        cursor.stop -= cursor.batch_size


@inline_kernel
def _fetch_prefiltered_batches(postings: Any, row_bitset: Any, cursors: Any, output: Any) -> Any:
    """Do what `_fetch_batches` does, but skip the rows that are not in `row_bitset`. Returns the number written.

    A cursor that reaches the start of its list gets a smaller `batch_size`.
    """
    output_count = 0
    for cursor in cursors:
        first_index = output_count
        max_count = output_count + cursor.batch_size
        start = cursor.start
        stop = cursor.stop
        while stop > start and output_count < max_count:
            stop -= 1
            row = postings[np.uint64(stop)]
            if has_bit(row_bitset, row):
                output[np.uint64(output_count)] = row
                output_count += 1
        cursor.stop = stop
        cursor.batch_size = output_count - first_index
    return output_count


@inline_kernel
def _score_batches(
    eligibility: Any, cursors: Any, batch: Any, statuses: Any, criteria: Any, rows: Any, scores: Any
) -> Any:
    """Write the accepted rows of `batch` and their scores to `rows` and `scores`, and return their number.

    `criteria` is (min_created, min_quality, typical_age). Updates each cursor's quota, last score and last key.
    """
    min_created, min_quality, typical_age = criteria
    now = eligibility.bounds.now
    accepted_count = 0
    offset = 0
    for cursor in cursors:
        quota = cursor.quota
        boost = cursor.boost
        score = 0.0
        item = eligibility.items[0]
        for i in range(offset, offset + cursor.batch_size):  # branch-free: `statuses` is unpredictable
            row = batch[np.uint64(i)]
            item = eligibility.items[np.uint32(row)]
            score = boost * (typical_age / (typical_age + (now - item.created)))
            rows[np.uint64(accepted_count)] = row
            scores[np.uint64(accepted_count)] = score
            meets_criteria = (item.created >= min_created) & (not is_low_quality(item, min_quality))
            is_accepted = meets_criteria & (quota > 0) & (statuses[np.uint64(i)] == ELIGIBLE)
            accepted_count += is_accepted
            quota -= is_accepted
        offset += cursor.batch_size
        cursor.quota = quota if item.created >= min_created else 0
        cursor.last_score = score
        cursor.last_key = item.key
    return accepted_count


@inline_kernel
def _retain_open_cursors(cursors: Any, min_score_and_key: Any) -> Any:
    """Move the cursors that can still yield a row above `min_score_and_key` to the front. Returns their number."""
    open_count = 0
    for cursor in cursors:
        if cursor.quota > 0 and cursor.stop > cursor.start and (cursor.last_score, cursor.last_key) > min_score_and_key:
            cursors[open_count] = cursor
            open_count += 1
    return open_count


@compile_kernel(REQUEST_STATE, INT32_ARRAY, FLOAT64_ARRAY, INT)
def _select_top_distinct(request_state: RequestState, rows: Rows, scores: Scores, limit: int) -> ScoredRows:
    """Return the top `limit` entries by descending (score, key), with adjacent duplicates of a row removed."""
    keys = request_state.eligibility.items["key"]
    order = np.empty(len(rows), np.int32)
    sort_depth = limit
    while True:
        sorted_count = write_top_scores(scores, keys, rows, sort_depth, order)
        top_rows, top_scores = take_rows(rows, scores, order[:sorted_count])
        distinct_count = min(sorted_count, 1)
        for i in range(1, sorted_count):  # branch-free: this runs for every nominated row
            top_rows[distinct_count] = top_rows[i]
            top_scores[distinct_count] = top_scores[i]
            distinct_count += top_rows[i] != top_rows[distinct_count - 1]
        if distinct_count >= limit or sort_depth >= len(rows):
            result_count = min(distinct_count, limit)
            return ScoredRows(top_rows[:result_count], top_scores[:result_count])
        sort_depth = len(rows)


@compile_kernel(
    REQUEST_STATE, make_record_array_type(_CURSOR_DTYPE), INT, INT32_ARRAY, FLOAT64_ARRAY, INT, FLOAT, FLOAT
)
def _merge_next_batches(
    request_state: RequestState,
    cursors: Records,
    total_size: int,
    top_rows: Rows,
    top_scores: Scores,
    limit: int,
    min_created: float,
    min_quality: float,
) -> ScoredRows:
    """Read the cursors' next `total_size` rows, and return the top `limit` of those and of `top_rows`."""
    eligibility = request_state.eligibility
    batch = np.empty(total_size, np.int32)
    statuses = np.empty(total_size, np.int32)
    top_count = len(top_rows)
    rows = np.empty(top_count + total_size + 1, np.int32)
    scores = np.empty(top_count + total_size + 1, np.float64)
    if request_state.has_prefilter:
        batch = batch[
            : _fetch_prefiltered_batches(eligibility.postings, request_state.filters.row_bitset, cursors, batch)
        ]
    else:
        _fetch_batches(eligibility.postings, cursors, batch)
    copy_range(rows, 0, top_rows, 0, top_count)
    copy_range(scores, 0, top_scores, 0, top_count)
    check_eligibility(request_state, batch, statuses)
    criteria = max(min_created, eligibility.bounds.min_created), min_quality, request_state.lookup.typical_age
    new_count = _score_batches(eligibility, cursors, batch, statuses, criteria, rows[top_count:], scores[top_count:])
    return _select_top_distinct(request_state, rows[: top_count + new_count], scores[: top_count + new_count], limit)


@compile_kernel(REQUEST_STATE, INT32_ARRAY, FLOAT64_ARRAY, INT, INT, FLOAT, FLOAT, checked=False)
def select_newest(
    request_state: RequestState,
    groups: Groups,
    boosts: Floats,
    per_group_limit: int,
    limit: int,
    min_created: float,
    min_quality: float,
) -> ScoredRows:
    """Return the top `limit` of the newest `per_group_limit` eligible rows of each group.

    A row's score is `boost / (1 + age / typical_age)`. A group with no entry in `boosts` has boost 1.
    """
    eligibility = request_state.eligibility
    cursors = np.empty(len(groups), _CURSOR_DTYPE)
    rows = np.empty(0, np.int32)
    scores = np.empty(0)
    open_count = 0
    if per_group_limit > 0 and limit > 0:
        open_count = _open_cursors(eligibility, groups, boosts, per_group_limit, cursors)
    if request_state.has_prefilter:  # skipped rows are not read, so their age cannot stop the scan
        for cursor in cursors[:open_count]:
            first_offset = find_first_offset(
                eligibility, cursor.group, max(min_created, eligibility.bounds.min_created)
            )
            cursor.start = min(first_offset, cursor.stop)
    multiplier = 1
    while open_count:
        open_cursors = cursors[:open_count]
        total_size = _plan_batches(open_cursors, limit, multiplier)
        rows, scores = _merge_next_batches(
            request_state, open_cursors, total_size, rows, scores, limit, min_created, min_quality
        )
        min_score_and_key = (scores[-1], eligibility.items[rows[-1]].key) if len(rows) == limit else (-1.0, 0)
        open_count = _retain_open_cursors(open_cursors, min_score_and_key)
        if total_size < MAX_BATCH_GROWTH:
            multiplier *= 2
    return ScoredRows(rows, scores)
