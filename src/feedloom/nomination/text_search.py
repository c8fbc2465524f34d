"""Retrieval from the text index, with a bounded number of postings read.

Each seed fills an equal part of the result, so one interest cannot displace the others. Its query reads the lists of
its best terms first, and the newest entries of the list at which its budget ends. The rows that it selects are then
scored exactly.
"""

from typing import Any

import numpy as np

from feedloom.components.nominations import pack_top_k
from feedloom.filtering.eligibility import ELIGIBLE, check_eligibility
from feedloom.filtering.nominations import PackedNominations
from feedloom.filtering.prefilter import find_first_offset
from feedloom.filtering.request_state import REQUEST_STATE, RequestState
from feedloom.filtering.top_k import select_top_k
from feedloom.index.popularity import scale_into
from feedloom.index.text_scoring import TEXT_QUERY, TextQuery, compute_similarities, create_query, select_text_seeds
from feedloom.index.text_segment import TEXT_ARRAYS, TextArrays, find_list_slot
from feedloom.index.text_terms import MAX_WEIGHT, WEIGHT_BITS
from feedloom.kernels.hash_table import contains_member, create_index_set, find_member, find_or_insert
from feedloom.kernels.jit import compile_kernel, inline_kernel
from feedloom.kernels.types import FLOAT, FLOAT64_ARRAY, INT, INT32_ARRAY, Floats, Rows, Scores

_BUDGET_GROWTH = 8  # when too few of the rows that were read are eligible
_ROWS_PER_POSTING = 4  # checking the eligibility of this many rows costs about as much as reading one posting
_POSTINGS_PER_SCORED_ROW = 4  # and scoring one row exactly, as much as reading this many


@inline_kernel
def _read_list(segment: Any, term: Any, term_weight: Any, rows: Any, scores: Any, start: Any) -> Any:
    """Write the documents and scores of the newest postings of `term` to `rows[start:]`. Returns the stop index."""
    posting_list = segment.lists[find_list_slot(segment.lists, term)]
    count = min(posting_list.count, len(rows) - start)
    first = posting_list.start + posting_list.count - count
    for i in range(count):
        posting = segment.postings[np.uint64(first + i)]
        rows[np.uint64(start + i)] = posting >> WEIGHT_BITS
        scores[np.uint64(start + i)] = term_weight * (posting & MAX_WEIGHT)
    return start + count


@compile_kernel(TEXT_ARRAYS, TEXT_QUERY, INT, INT, INT32_ARRAY)
def _accumulate_postings(
    arrays: TextArrays, query: TextQuery, seed_index: int, budget: int, excluded_rows: Rows
) -> tuple[Rows, Scores, bool]:
    """Return the rows in a seed's first `budget` postings, their partial similarities, and whether more may remain.

    The similarity of `excluded_rows` is 0, and a replaced document has the row -1.
    """
    rows = np.empty(budget, np.int32)
    scores = np.empty(budget)
    posting_count = 0
    for position in query.seed_terms[seed_index]:
        if position < 0 or posting_count == budget:
            break
        term = query.terms[position]
        term_weight = query.weights[position, seed_index]
        base_start = _read_list(arrays.overlay, term, term_weight, rows, scores, posting_count)
        posting_count = _read_list(arrays.base, term, term_weight, rows, scores, base_start)
        for i in range(base_start, posting_count):
            rows[np.uint64(i)] = arrays.base_rows[np.uint32(rows[np.uint64(i)])]
    row_set = create_index_set(posting_count)
    distinct_rows = np.empty(posting_count + 1, np.int32)
    sums = np.zeros(posting_count)
    distinct_count = 0
    for i in range(posting_count):
        position = find_or_insert(row_set, distinct_rows, distinct_count, rows[i])
        distinct_count += position == distinct_count
        sums[np.uint64(position)] += scores[i]
    for row in excluded_rows:
        position = find_member(row_set, distinct_rows, row)
        if position >= 0:
            sums[position] = 0.0
    return distinct_rows[:distinct_count], sums[:distinct_count], posting_count == budget


@compile_kernel(REQUEST_STATE, TEXT_ARRAYS, TEXT_QUERY, INT32_ARRAY, INT, INT)
def _retrieve_rows(
    request_state: RequestState, arrays: TextArrays, query: TextQuery, seeds: Rows, limit: int, budget: int
) -> tuple[Rows, bool]:
    """Return at most `limit` eligible rows from about `budget` postings, and whether postings were left unread."""
    rows = np.empty(len(seeds) + min(limit, budget + len(seeds)), np.int32)  # the seeds, and then the result
    for i, seed in enumerate(seeds):
        rows[i] = seed
    row_count = len(seeds)
    is_exhausted = np.zeros(len(seeds), np.bool_)
    active_count = len(seeds)
    is_truncated = False
    while active_count and row_count < len(rows):  # a later round reassigns the quotas that seeds could not fill
        remaining_count = active_count
        for seed_index in range(len(seeds)):
            if is_exhausted[seed_index] or row_count == len(rows):
                continue
            quota = (len(rows) - row_count - 1) // remaining_count + 1
            remaining_count -= 1
            matches, scores, has_more = _accumulate_postings(
                arrays, query, seed_index, budget // len(seeds) + 1, rows[:row_count]
            )
            is_truncated |= has_more
            selected_rows, _ = select_top_k(request_state, matches, scores, 0.0, quota, 0.0)
            for row in selected_rows:
                rows[row_count] = row
                row_count += 1
            is_exhausted[seed_index] = len(selected_rows) < quota
            active_count -= len(selected_rows) < quota
    return rows[len(seeds) : row_count], is_truncated


@compile_kernel(REQUEST_STATE, TEXT_ARRAYS, INT32_ARRAY, INT32_ARRAY)
def _filter_rows(request_state: RequestState, arrays: TextArrays, rows: Rows, seeds: Rows) -> Rows:
    """Return those of `rows` that are eligible and have terms of their own, except `seeds`."""
    statuses = np.empty(len(rows), np.int32)
    check_eligibility(request_state, rows, statuses)
    seed_set = create_index_set(len(seeds))
    distinct_seeds = np.empty(len(seeds) + 1, np.int32)
    seed_count = 0
    for seed in seeds:
        seed_count += find_or_insert(seed_set, distinct_seeds, seed_count, seed) == seed_count
    eligible_rows = np.empty(len(rows), np.int32)
    eligible_count = 0
    for i, row in enumerate(rows):
        if statuses[i] == ELIGIBLE and not contains_member(seed_set, distinct_seeds, row):
            eligible_rows[eligible_count] = row
            eligible_count += arrays.base_documents[row] > 0 or arrays.overlay.documents[row].count > 0
    return eligible_rows[:eligible_count]


@compile_kernel(
    REQUEST_STATE,
    TEXT_ARRAYS,
    INT32_ARRAY,
    FLOAT64_ARRAY,
    INT,
    INT,
    INT,
    INT32_ARRAY,
    FLOAT64_ARRAY,
    FLOAT,
    FLOAT,
    checked=False,
)
def pack_similar_texts(
    request_state: RequestState,
    arrays: TextArrays,
    source_rows: Rows,
    source_weights: Scores,
    max_seeds: int,
    limit: int,
    budget: int,
    prefilter_rows: Rows,
    popularity_sums: Floats,
    decay_factor: float,
    popularity_exponent: float,
) -> PackedNominations:
    """Return `limit` eligible items whose text is similar to that of the first `max_seeds` usable `source_rows`.

    The score is the sum of `weight * similarity` over the seeds, times `(1 + popularity) ** popularity_exponent`.
    If `budget` postings yield too few eligible items, more are read, until it costs less to check all of
    `prefilter_rows`, a superset of the eligible rows, or every item if that is empty.
    """
    eligibility = request_state.eligibility
    items = eligibility.items
    seeds, seed_weights = select_text_seeds(arrays, items, source_rows, source_weights, max_seeds)
    query = create_query(arrays, seeds)
    while True:
        rows, is_truncated = _retrieve_rows(request_state, arrays, query, seeds, limit, budget)
        if len(rows) >= limit or not is_truncated:
            break
        budget *= _BUDGET_GROWTH
        if 0 < len(prefilter_rows) * _POSTINGS_PER_SCORED_ROW < budget:
            rows = _filter_rows(request_state, arrays, prefilter_rows, seeds)
            break
        all_items = eligibility.group_lists[0]
        start = find_first_offset(eligibility, 0, eligibility.bounds.min_created)
        all_rows = eligibility.postings[start : all_items.start + all_items.count]
        if len(all_rows) < budget * _ROWS_PER_POSTING:
            rows = _filter_rows(request_state, arrays, all_rows, seeds)
            break
    similarities = compute_similarities(arrays, items, query, rows)
    scores = np.zeros(len(rows))
    for i in range(len(rows)):
        for seed_index, weight in enumerate(seed_weights):
            scores[i] += weight * similarities[i, seed_index]
    if popularity_exponent:
        popularity = np.empty(len(rows))
        scale_into(popularity_sums, rows, decay_factor, popularity)
        for i in range(len(rows)):
            scores[i] *= (1 + max(popularity[i], 0.0)) ** popularity_exponent
    return pack_top_k(request_state, rows, scores, 0.0, limit, 0.0)
