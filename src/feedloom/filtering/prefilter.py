"""Prefiltering: if few items pass one of a request's filters, selection skips all others without reading them."""

from typing import Any, NamedTuple

import numpy as np

from feedloom.filtering.predicates import has_bit, set_bit
from feedloom.filtering.request_state import REQUEST_STATE, RequestState
from feedloom.index.catalogue_arrays import count_older
from feedloom.kernels.arrays import take_rows
from feedloom.kernels.jit import compile_kernel, inline_kernel
from feedloom.kernels.types import FLOAT, FLOAT64_ARRAY, INT, INT32_ARRAY, Groups, Rows, Scores, Words

_MIN_KEY = -(1 << 63)


class Prefilter(NamedTuple):
    """A superset of the rows that pass the request's filters."""

    groups: Groups  # each of `rows` is in one of these
    rows: Rows  # distinct


@inline_kernel
def find_first_offset(eligibility: Any, group: Any, min_created: Any) -> Any:
    """Return the offset in `postings` of the group's first row that was created at or after `min_created`."""
    group_list = eligibility.group_lists[group]
    if min_created == -np.inf:
        return group_list.start
    return group_list.start + count_older(eligibility.items, eligibility.postings, group_list, min_created, _MIN_KEY)


@compile_kernel(REQUEST_STATE, INT32_ARRAY, FLOAT, INT, checked=False)
def count_members(request_state: RequestState, groups: Groups, min_created: float, max_count: int) -> int:
    """Return the total size of `groups` from `min_created` on, or a lower bound that exceeds `max_count`."""
    eligibility = request_state.eligibility
    total_count = 0
    for group in groups:
        group_list = eligibility.group_lists[group]
        total_count += group_list.start + group_list.count - find_first_offset(eligibility, group, min_created)
        if total_count > max_count:
            break
    return total_count


@compile_kernel(REQUEST_STATE, INT32_ARRAY, FLOAT, checked=False)
def collect_members(request_state: RequestState, groups: Groups, min_created: float) -> tuple[Rows, Words]:
    """Return the distinct rows of `groups` that were created from `min_created` on, as an array and as a bitset."""
    eligibility = request_state.eligibility
    rows = np.empty(count_members(request_state, groups, min_created, 1 << 62), np.int32)
    bitset = np.zeros(len(eligibility.items) // 64 + 1, np.int64)
    row_count = np.uint64(0)
    for group in groups:
        group_list = eligibility.group_lists[group]
        for offset in range(find_first_offset(eligibility, group, min_created), group_list.start + group_list.count):
            row = eligibility.postings[np.uint64(offset)]
            rows[row_count] = row
            row_count += np.uint64(1 - has_bit(bitset, row))
            set_bit(bitset, row)
    return rows[:row_count], bitset


@compile_kernel(REQUEST_STATE, INT32_ARRAY, FLOAT64_ARRAY)
def apply_prefilter(request_state: RequestState, rows: Rows, scores: Scores) -> tuple[Rows, Scores]:
    """Return the entries whose row is in the request's row bitset, which must not be empty."""
    bitset = request_state.filters.row_bitset
    indices = np.empty(len(rows), np.int32)
    index_count = np.uint64(0)
    for i in range(min(len(rows), len(scores))):
        if 0 <= rows[i] < 64 * len(bitset) and has_bit(bitset, rows[i]):
            indices[index_count] = i
            index_count += np.uint64(1)
    return take_rows(rows, scores, indices[:index_count])
