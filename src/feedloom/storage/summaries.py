"""Summaries: the events of one user on one item that can count toward its popularity.

A summary holds, in time order, the first event of each type other than a vote, the vote in force, and the future-dated
changes of that vote. It also holds each type's latest event with a value, and the future-dated ones. It does not depend
on event weights, which `index.contributions` applies. It is encoded as consecutive (item key, stamp, user key) rows, of
which the first has FIRST set, with the value rows of `storage.event_values`. UNDONE on its rows retracts it.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedloom.kernels.hash_table import assign_index, create_hash_table, get_value, mix_bits, set_value
from feedloom.kernels.jit import compile_kernel, inline_kernel
from feedloom.kernels.types import FLOAT64_ARRAY, INT, INT64_ARRAY, Keys, Offsets, Stamps
from feedloom.storage.event_values import (
    Values,
    are_values_equal,
    get_event_value,
    insert_value_rows,
    select_values,
    split_value_rows,
)
from feedloom.storage.stamps import FIRST, FLAG_MASK, SAVE, TIME_SHIFT, UNDONE, get_type_code, is_vote

EventPairs = NDArray[np.int64]  # (item key, stamp) pairs, with shape (count, 2) or flattened
EventRows = NDArray[np.int64]  # (item key, stamp, user key) rows, with shape (count, 3) or flattened
EventIndices = NDArray[np.int64]  # indices into an array of events
SummaryIndices = NDArray[np.int64]  # for each event, the index of the summary that it is a candidate for

_BATCH_SIZE = 1 << 14  # events


@compile_kernel(INT64_ARRAY, FLOAT64_ARRAY, INT64_ARRAY, INT, INT)
def _select_summaries(
    stamps: Stamps, values: Values, groups: SummaryIndices, group_count: int, now_ms: int
) -> tuple[EventIndices, Offsets]:
    """Return `indices` and `offsets`, where `stamps[indices[offsets[g] : offsets[g + 1]]]` is group g's summary.

    Each group's `stamps` are in time order. An event whose entry in `groups` is negative is skipped.
    """
    # (group, type code) -> -1 after the first event, and 1 + the index of the latest repeat that has a value
    seen_types = create_hash_table(len(stamps))
    is_selected = np.zeros(len(stamps), np.bool_)
    latest_votes = np.full(group_count, -1, np.int64)
    offsets = np.zeros(group_count + 2, np.int64)
    for index, stamp in enumerate(stamps):
        group = groups[index]
        if group < 0 or stamp & UNDONE:
            continue
        if is_vote(stamp):
            previous = latest_votes[group]
            if previous >= 0 and get_type_code(stamps[previous]) == get_type_code(stamp):
                continue
            if previous >= 0 and stamp >> TIME_SHIFT <= now_ms:
                is_selected[previous] = False
                offsets[group + 2] -= 1
            latest_votes[group] = index
        else:
            key = mix_bits(group << TIME_SHIFT | get_type_code(stamp))
            previous = get_value(seen_types, key)
            if previous and (np.isnan(get_event_value(values, index)) or get_type_code(stamp) == SAVE):
                continue
            if previous > 0 and stamp >> TIME_SHIFT <= now_ms:
                is_selected[previous - 1] = False
                offsets[group + 2] -= 1
            set_value(seen_types, key, index + 1 if previous else -1)
        is_selected[index] = True
        offsets[group + 2] += 1
    for group in range(group_count):  # counting sort: offsets[g + 1] is group g's write position
        offsets[group + 2] += offsets[group + 1]
    indices = np.empty(offsets[-1], np.int64)
    for index, group in enumerate(groups):
        if is_selected[index]:
            indices[offsets[group + 1]] = index
            offsets[group + 1] += 1
    return indices, offsets[:-1]


@compile_kernel(INT64_ARRAY, FLOAT64_ARRAY, INT, nogil=True)
def _select_pair_summaries(rows: EventRows, values: Values, now_ms: int) -> tuple[EventIndices, Offsets]:
    """`_select_summaries` for flattened (item key, stamp, user key) `rows`, with one group for each user and item."""
    size = len(rows) // 3
    pairs = create_hash_table(size)
    stamps = np.empty(size, np.int64)
    groups = np.empty(size, np.int64)
    group_count = 0
    for index in range(size):
        stamps[index] = rows[3 * index + 1]
        groups[index] = assign_index(pairs, rows[3 * index] ^ mix_bits(rows[3 * index + 2]), group_count)
        if groups[index] == group_count:
            group_count += 1
    return _select_summaries(stamps, values, groups, group_count, now_ms)


def _select_in_batches(events: EventRows, values: Values, now_ms: int) -> Iterator[tuple[EventIndices, Offsets]]:
    """Yield `_select_pair_summaries` for batches of whole users, which keeps its hash tables small."""
    user_starts = np.flatnonzero(events[1:, 2] != events[:-1, 2]) + 1
    batch_starts = user_starts[np.diff(user_starts // _BATCH_SIZE, prepend=0) > 0]
    for start, stop in pairwise([0, *batch_starts.tolist(), len(events)]):
        indices, offsets = _select_pair_summaries(events[start:stop].ravel(), values[start:stop], now_ms)
        yield indices + start, offsets


def find_summary_events(events: EventRows, values: Values, now_ms: int) -> EventIndices:
    """Return the ascending indices of the `events` that are in a summary. `events` has no value rows."""
    return np.concatenate([np.sort(indices) for indices, _ in _select_in_batches(events, values, now_ms)])


def summarize_events(events: EventRows, now_ms: int) -> EventRows:
    """Return the summaries of `events`: (item key, stamp, user key) rows, each user's consecutive and in time order."""
    events, values = split_value_rows(events)
    batches = []
    for indices, offsets in _select_in_batches(events, values, now_ms):
        summaries = events[indices]
        summaries[:, 1] &= ~FLAG_MASK
        summaries[offsets[:-1][offsets[:-1] < offsets[1:]], 1] |= FIRST
        batches.append(insert_value_rows(summaries, select_values(values, indices)))
    return np.concatenate(batches)


@inline_kernel
def _are_equal(stamps: Any, values: Any, indices: Any, start: Any, middle: Any, stop: Any) -> Any:
    """Return whether `indices[start:middle]` and `indices[middle:stop]` select equal `stamps` and `values`."""
    if middle - start != stop - middle:
        return False
    is_equal = True
    for offset in range(middle - start):
        old_index = indices[start + offset]
        new_index = indices[middle + offset]
        is_equal &= stamps[old_index] == stamps[new_index] and are_values_equal(values, old_index, new_index)
    return is_equal


@compile_kernel(INT64_ARRAY, FLOAT64_ARRAY, INT64_ARRAY, FLOAT64_ARRAY, INT64_ARRAY, INT, INT)
def diff_summaries(
    old: EventPairs, old_values: Values, new: EventPairs, new_values: Values, items: Keys, user: int, now_ms: int
) -> tuple[EventRows, Values]:
    """Return flattened rows that retract the `old` summary and add the `new` one, and the value of each row.

    `old` and `new` are flattened (item key, stamp) pairs of one `user`. Only `items` whose summaries differ have rows.
    A vote or a value that was replaced by `now_ms` is left out of both. That only shortens the result, so 0 is valid.
    """
    item_indices = create_hash_table(len(items))
    distinct_items = np.empty(len(items), np.int64)
    item_count = 0
    for item in items:
        index = assign_index(item_indices, item, item_count)
        if index == item_count:
            distinct_items[index] = item
            item_count += 1
    capacity = (len(old) + len(new)) // 2
    stamps = np.empty(capacity, np.int64)
    has_values = len(old_values) + len(new_values) > 0
    values = np.empty(capacity if has_values else 0)
    groups = np.empty(capacity, np.int64)  # 2 * the item's index for an old event, and 1 more for a new event
    size = 0
    for is_new in range(2):
        events = new if is_new else old
        event_values = new_values if is_new else old_values
        for position in range(0, len(events), 2):
            index = get_value(item_indices, events[position]) - 1
            if index >= 0 and not events[position + 1] & UNDONE:
                stamps[size] = events[position + 1] & ~FLAG_MASK
                groups[size] = 2 * index + is_new
                if has_values:
                    values[size] = get_event_value(event_values, position // 2)
                size += 1
    indices, offsets = _select_summaries(stamps[:size], values[:size], groups[:size], 2 * item_count, now_ms)
    deltas = np.empty(3 * len(indices), np.int64)
    delta_values = np.empty(len(indices) if has_values else 0)
    size = 0
    for index in range(item_count):
        start = offsets[2 * index]
        middle = offsets[2 * index + 1]
        stop = offsets[2 * index + 2]
        if _are_equal(stamps, values, indices, start, middle, stop):
            continue
        for position in range(start, stop):
            stamp = stamps[indices[position]]
            if position < middle:
                stamp |= UNDONE
            if position in (start, middle):
                stamp |= FIRST
            deltas[size] = distinct_items[index]
            deltas[size + 1] = stamp
            deltas[size + 2] = user
            if has_values:
                delta_values[size // 3] = values[indices[position]]
            size += 3
    return deltas[:size], delta_values[: size // 3]
