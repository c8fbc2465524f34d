"""Selection with a soft cap on each author's rows, so that one author cannot fill a nominator's list.

If other authors have too few rows, the cap rises as far as necessary, so it never shortens a list.
"""

import math
from typing import Any

import numpy as np
from numba import types

from feedloom.filtering.eligibility import ELIGIBLE, check_eligibility
from feedloom.filtering.newest import select_newest
from feedloom.filtering.nominations import PackedNominations, ScoredRows, pack_nominations, unpack_nominations
from feedloom.filtering.request_state import REQUEST_STATE, RequestState
from feedloom.filtering.top_k import is_low_quality
from feedloom.index.catalogue_arrays import ITEM_ARRAY, count_existing, count_older
from feedloom.kernels.arrays import take_rows
from feedloom.kernels.hash_table import create_hash_table, get_value, mix_bits, set_value
from feedloom.kernels.jit import compile_kernel, inline_kernel
from feedloom.kernels.top_k import select_top_scores
from feedloom.kernels.types import (
    BOOL,
    BYTES,
    FLOAT,
    FLOAT64_ARRAY,
    INT,
    INT32_ARRAY,
    Groups,
    HashTable,
    Indices,
    Records,
    Rows,
    Scores,
)

_BATCH_SIZE = 128
_MAX_SCAN_LENGTH = 16_384  # rows that one scan reads, in addition to its limit
_STRIDED_ROWS = types.Array(types.int32, 1, "A", readonly=True)


@inline_kernel
def compute_author_cap(max_author_share: float, limit: int) -> int:
    """Return the number of items, at least 1, that is `max_author_share` of `limit`."""
    return max(math.floor(max_author_share * limit + 1e-9), 1)


@inline_kernel
def _count_author_item(counts: HashTable, author: int) -> int:
    """Increment and return the author's entry in `counts`. Returns 0 for -1, an item with no author."""
    if author < 0:
        return 0
    count: int = get_value(counts, mix_bits(author)) + 1
    set_value(counts, mix_bits(author), count)
    return count


@compile_kernel(ITEM_ARRAY, INT32_ARRAY, INT32_ARRAY, INT32_ARRAY, INT, INT)
def find_min_author_cap(items: Records, rows: Rows, order: Indices, placed_rows: Rows, min_cap: int, limit: int) -> int:
    """Return the smallest cap, from `min_cap` to `limit`, under which `placed_rows` and `rows[order]` reach `limit`."""
    author_counts = create_hash_table(limit)
    for row in placed_rows:
        _count_author_item(author_counts, items[row].author)
    admitted_counts = np.zeros(limit + 1, np.int32)  # by cap: the candidates that a lower cap does not admit
    missing_count = limit - len(placed_rows)
    for candidate in order:
        if admitted_counts[min_cap] >= missing_count:
            break
        required_cap = _count_author_item(author_counts, items[rows[candidate]].author)
        admitted_counts[min(max(required_cap, min_cap), limit)] += 1
    for cap in range(min_cap, limit):
        missing_count -= admitted_counts[cap]
        if missing_count <= 0:
            return cap
    return limit


@compile_kernel(REQUEST_STATE, INT32_ARRAY, INT)
def _exceeds_cap(request_state: RequestState, rows: Rows, cap: int) -> bool:
    items = request_state.eligibility.items
    counts = create_hash_table(len(rows))
    max_count = 0
    for row in rows:
        max_count = max(max_count, _count_author_item(counts, items[row].author))
    return max_count > cap


@inline_kernel
def _count_other_authors_items(eligibility: Any, rows: Rows, start: int, authors: Groups) -> int:
    """Return how many of `rows[start:]` are not by `authors`. `rows` ends with the catalogue's oldest item."""
    item = eligibility.items[rows[start]]
    count = len(rows) - start
    for author in authors:
        group_list = eligibility.group_lists[author]
        count -= count_older(eligibility.items, eligibility.postings, group_list, item.created, item.key)
        count -= item.author == author
    return count


@inline_kernel
def _find_other_author(eligibility: Any, rows: Rows, start: int, authors: Groups) -> int:
    """Return the first index from `start` whose row is not by `authors`, or `len(rows)`, by binary search.

    `rows` has every item of the catalogue up to some time, newest first.
    """
    other_count = _count_other_authors_items(eligibility, rows, start, authors)
    if other_count <= 0:
        return len(rows)
    low = start
    high = len(rows) - 1
    while low < high:
        middle = (low + high + 1) // 2
        if _count_other_authors_items(eligibility, rows, middle, authors) == other_count:
            low = middle
        else:
            high = middle - 1
    return low


@compile_kernel(REQUEST_STATE, _STRIDED_ROWS, BOOL, INT, INT)
def _scan_under_cap(
    request_state: RequestState, rows: Rows, is_catalogue: bool, limit: int, cap: int
) -> tuple[Indices, int]:
    """Return the indices of the first `limit` eligible `rows` under `cap`, and the number of authors who reached it.

    The work is bounded. With `is_catalogue`, `rows` is as `_find_other_author` requires, and the scan skips a bulk
    upload of any size.
    """
    eligibility = request_state.eligibility
    counts = create_hash_table(limit)
    capped_authors = np.empty(limit, np.int32)
    capped_count = 0
    selected = np.empty(limit, np.int32)
    selected_count = 0
    batch_rows = np.empty(_BATCH_SIZE, np.int32)
    batch_indices = np.empty(_BATCH_SIZE, np.int32)
    statuses = np.empty(_BATCH_SIZE, np.int32)
    start = 0
    for _ in range((_MAX_SCAN_LENGTH + limit) // _BATCH_SIZE):
        if selected_count == limit or start >= len(rows):
            break
        batch_size = 0
        for index in range(start, min(start + _BATCH_SIZE, len(rows))):
            batch_rows[batch_size] = rows[index]
            batch_indices[batch_size] = index
            batch_size += get_value(counts, mix_bits(eligibility.items[rows[index]].author)) < cap
        start += _BATCH_SIZE
        if batch_size == 0 and is_catalogue and start < len(rows):
            start = _find_other_author(eligibility, rows, start, capped_authors[:capped_count])
        check_eligibility(request_state, batch_rows[:batch_size], statuses)
        for i in range(batch_size):
            if statuses[i] == ELIGIBLE and selected_count < limit:
                author = eligibility.items[batch_rows[i]].author
                author_count = _count_author_item(counts, author)
                if author_count <= cap:
                    selected[selected_count] = batch_indices[i]
                    selected_count += 1
                if author_count == cap:
                    capped_authors[capped_count] = author
                    capped_count += 1
    return selected[:selected_count], capped_count


@compile_kernel(REQUEST_STATE, _STRIDED_ROWS, BOOL, INT, INT)
def _scan_across_authors(request_state: RequestState, rows: Rows, is_catalogue: bool, limit: int, cap: int) -> Indices:
    """Repeat `_scan_under_cap` with the smallest cap that could reach `limit`, until it does or no author has more."""
    while True:
        indices, capped_count = _scan_under_cap(request_state, rows, is_catalogue, limit, cap)
        if len(indices) == limit or capped_count == 0:
            return indices
        cap += math.ceil((limit - len(indices)) / capped_count)


@compile_kernel(REQUEST_STATE, INT32_ARRAY, FLOAT64_ARRAY, INT, INT)
def _select_under_cap(request_state: RequestState, rows: Rows, scores: Scores, limit: int, min_cap: int) -> ScoredRows:
    """Return the best `limit` distinct `rows` under the smallest sufficient cap. A repeated row has equal scores."""
    items = request_state.eligibility.items
    order = select_top_scores(scores, items["key"], rows, len(rows))
    distinct_count = 1
    for index in order[1:]:
        order[distinct_count] = index
        distinct_count += rows[index] != rows[order[distinct_count - 1]]
    cap = find_min_author_cap(items, rows, order[:distinct_count], rows[:0], min_cap, limit)
    counts = create_hash_table(distinct_count)
    count = 0
    for index in order[:distinct_count]:
        order[count] = index
        count += _count_author_item(counts, items[rows[index]].author) <= cap
    top_rows, top_scores = take_rows(rows, scores, order[: min(count, limit)])
    return ScoredRows(top_rows, top_scores)


@compile_kernel(REQUEST_STATE, BYTES, INT32_ARRAY, FLOAT64_ARRAY, FLOAT, INT, FLOAT, checked=False)
def cap_first_k(
    request_state: RequestState,
    packed: PackedNominations,
    rows: Rows,
    scores: Scores,
    factor: float,
    limit: int,
    max_author_share: float,
) -> PackedNominations:
    """Apply the cap to `packed`, the result of `select_first_k` for the other arguments."""
    top_rows, top_scores = unpack_nominations(packed)
    cap = compute_author_cap(max_author_share, limit)
    if len(top_rows) == limit and _exceeds_cap(request_state, top_rows, cap):
        indices = _scan_across_authors(request_state, rows, False, limit, cap)
        all_rows = np.empty(limit + len(indices), np.int32)
        all_scores = np.empty(len(all_rows))
        for i in range(len(all_rows)):
            all_rows[i] = top_rows[i] if i < limit else rows[indices[i - limit]]
            all_scores[i] = top_scores[i] if i < limit else scores[indices[i - limit]] * factor
        top_rows, top_scores = _select_under_cap(request_state, all_rows, all_scores, limit, cap)
    return pack_nominations(top_rows, top_scores)


@compile_kernel(REQUEST_STATE, INT32_ARRAY, INT, FLOAT, FLOAT, FLOAT)
def select_newest_with_cap(
    request_state: RequestState,
    groups: Groups,
    limit: int,
    min_created: float,
    min_quality: float,
    max_author_share: float,
) -> ScoredRows:
    """Return the result of `select_newest` with no boosts, under the cap."""
    top_rows, top_scores = select_newest(request_state, groups, np.empty(0), limit, limit, min_created, min_quality)
    cap = compute_author_cap(max_author_share, limit)
    if len(top_rows) < limit or not _exceeds_cap(request_state, top_rows, cap):
        return ScoredRows(top_rows, top_scores)
    eligibility = request_state.eligibility
    items = eligibility.items
    now = eligibility.bounds.now
    rows = np.empty(limit * (len(groups) + 1), np.int32)
    for i in range(limit):
        rows[i] = top_rows[i]
    count = limit
    for group in groups:
        if group >= 0:
            group_list = eligibility.group_lists[group]
            stop = group_list.start + count_existing(items, eligibility.postings, group_list, now)
            group_rows = eligibility.postings[group_list.start : stop][::-1]
            is_catalogue = group == 0
            for index in _scan_across_authors(request_state, group_rows, is_catalogue, limit, cap):
                rows[count] = group_rows[index]
                item = items[rows[count]]
                count += item.created >= min_created and not is_low_quality(item, min_quality)
    typical_age = request_state.lookup.typical_age
    scores = np.empty(count)
    for i in range(count):
        scores[i] = typical_age / (typical_age + (now - items[rows[i]].created))
    return _select_under_cap(request_state, rows[:count], scores, limit, cap)


@compile_kernel(REQUEST_STATE, INT32_ARRAY, INT, FLOAT, FLOAT, FLOAT, checked=False)
def pack_newest_with_cap(
    request_state: RequestState,
    groups: Groups,
    limit: int,
    min_created: float,
    min_quality: float,
    max_author_share: float,
) -> PackedNominations:
    """Return the result of `select_newest_with_cap`, packed."""
    rows, scores = select_newest_with_cap(request_state, groups, limit, min_created, min_quality, max_author_share)
    return pack_nominations(rows, scores)
