"""Reads a user's recent events, and sums their decayed weights by item or author."""

from typing import NamedTuple

import numpy as np
from numba import types

from feedloom.kernels.hash_table import create_index_set, find_or_insert, get_value
from feedloom.kernels.jit import compile_kernel
from feedloom.kernels.simd import prefetch_element
from feedloom.kernels.types import (
    FLOAT,
    FLOAT64_ARRAY,
    HASH_TABLE,
    INT,
    INT32_ARRAY,
    INT64_ARRAY,
    Floats,
    HashTable,
    Indices,
    Keys,
    Mask,
    Rows,
    Words,
)
from feedloom.storage.event_values import Values, get_event_value
from feedloom.storage.stamps import COUNTED, get_seconds, is_vote
from feedloom.storage.weight_table import (
    IS_ONCE,
    WEIGHT_TABLE,
    find_effective_events,
    find_type_row,
    interpolate_weight,
)

MAX_HISTORY_LENGTH = 1000  # events; the eligibility check is not limited by this
MAX_CLOCK_SKEW = 2.0  # seconds by which an event may be ahead of the clock and still be part of the history


class UserHistory(NamedTuple):
    """A user's counted past events, newest first. Only the latest vote on each item is included."""

    rows: Rows
    weights: Floats  # of each event's type and value
    ages: Floats  # seconds


@compile_kernel(INT64_ARRAY, FLOAT)
def count_past_events(events: Words, now: float) -> int:
    """Return how many of the flattened (item key, stamp) pairs in `events` are not future-dated."""
    event_count = len(events) // 2
    while event_count and get_seconds(events[2 * event_count - 1]) > now + MAX_CLOCK_SKEW:
        event_count -= 1
    return event_count


@compile_kernel(INT64_ARRAY, FLOAT64_ARRAY, INT64_ARRAY, WEIGHT_TABLE)
def find_effective_pairs(events: Words, values: Values, type_codes: Keys, weight_table: Floats) -> Mask:
    """Return `find_effective_events` for one user's flattened (item key, stamp) pairs. Only COUNTED ones qualify."""
    stamps = np.empty(len(events) // 2, np.int64)
    items = np.empty(len(events) // 2, np.int64)
    for index in range(len(stamps)):
        stamp = events[2 * index + 1]
        stamps[index] = stamp if stamp & COUNTED else -1
        items[index] = events[2 * index]
    return find_effective_events(stamps, items, values, type_codes, weight_table)


@compile_kernel(INT64_ARRAY, FLOAT64_ARRAY, HASH_TABLE, INT64_ARRAY, WEIGHT_TABLE, FLOAT, types.boolean[::1])
def _read_history(
    events: Words,
    values: Values,
    row_table: HashTable,
    type_codes: Keys,
    weight_table: Floats,
    now: float,
    is_effective: Mask,
) -> tuple[UserHistory, bool]:
    """Return the history of the past `events`, and whether it is incomplete because `is_effective` is empty."""
    stop = len(events)
    max_count = min(stop // 2, MAX_HISTORY_LENGTH)
    for offset in range(stop - 2 * max_count, stop, 2):
        prefetch_element(row_table, 2 * (events[offset] & len(row_table) - 1))
    rows = np.empty(max_count, np.int32)
    weights = np.empty(max_count)
    ages = np.empty(max_count)
    event_count = 0
    vote_set = create_index_set(max_count)
    voted_rows = np.empty(max_count + 1, np.int32)  # find_or_insert writes a sentinel
    vote_count = 0
    is_incomplete = False
    for offset in range(stop - 2, -1, -2):
        if event_count == max_count:
            break
        stamp = events[offset + 1]
        row = get_value(row_table, events[offset]) - 1
        if not stamp & COUNTED or row < 0:
            continue
        if is_vote(stamp):
            if vote_count == max_count or find_or_insert(vote_set, voted_rows, vote_count, row) < vote_count:
                continue  # a later vote replaced it, or it is older than the latest `max_count` votes
            vote_count += 1
        type_row = find_type_row(stamp, type_codes)
        if weight_table[type_row, IS_ONCE]:
            is_incomplete = not len(is_effective)
            if is_incomplete:
                break
            if not is_effective[offset >> 1]:
                continue
        weight = interpolate_weight(weight_table, type_row, get_event_value(values, offset >> 1))
        rows[event_count] = row
        weights[event_count] = weight
        ages[event_count] = max(now - get_seconds(stamp), 0.0)
        event_count += weight != 0  # branch-free: this runs for every event of every feed
    return UserHistory(rows=rows[:event_count], weights=weights[:event_count], ages=ages[:event_count]), is_incomplete


@compile_kernel(INT64_ARRAY, FLOAT64_ARRAY, HASH_TABLE, INT64_ARRAY, WEIGHT_TABLE, FLOAT, checked=False)
def read_recent_events(
    events: Words, values: Values, row_table: HashTable, type_codes: Keys, weight_table: Floats, now: float
) -> UserHistory:
    """Return the latest MAX_HISTORY_LENGTH events that have a catalogue row and a non-zero weight.

    `events` holds flattened (item key, stamp) pairs, oldest first. Only a user who has an event of a type that counts
    once pays for the search for its repeats.
    """
    events = events[: 2 * count_past_events(events, now)]
    history, is_incomplete = _read_history(
        events, values, row_table, type_codes, weight_table, now, np.empty(0, np.bool_)
    )
    if is_incomplete:
        is_effective = find_effective_pairs(events, values, type_codes, weight_table)
        history, _ = _read_history(events, values, row_table, type_codes, weight_table, now, is_effective)
    return history


@compile_kernel(INT32_ARRAY, FLOAT64_ARRAY, FLOAT64_ARRAY, FLOAT, INT, checked=False)
def sum_decayed_weights(
    indices: Indices, weights: Floats, ages: Floats, half_life: float, max_count: int
) -> tuple[Indices, Floats]:
    """Return the first `max_count` distinct non-negative `indices`, and the sum of each one's decayed weights.

    The inputs are parallel arrays of events, newest first. A weight halves every `half_life` seconds of its age.
    """
    index_set = create_index_set(len(indices))
    distinct_indices = np.empty(len(indices) + 1, np.int32)  # find_or_insert writes a sentinel
    sums = np.zeros(len(indices))
    distinct_count = 0
    # After years of inactivity every weight would underflow. Scaling all of them alike preserves their order.
    exponent_offset = max(ages[0] / half_life - 100, 0.0) if len(ages) else 0.0
    for i, index in enumerate(indices):
        if index >= 0:
            position = find_or_insert(index_set, distinct_indices, distinct_count, index)
            distinct_count += position == distinct_count  # branch-free: this runs for every event of every feed
            if position < max_count:
                sums[position] += weights[i] * np.exp2(exponent_offset - ages[i] / half_life)
    result_count = min(distinct_count, max_count)
    return distinct_indices[:result_count], sums[:result_count]
