"""Attribution: matches a user's impressions and events to the pages, and the trials, that preceded them."""

import numpy as np

from feedloom.kernels.arrays import copy_range
from feedloom.kernels.hash_table import create_hash_table, get_value, mix_bits, set_value
from feedloom.kernels.jit import compile_kernel
from feedloom.kernels.top_k import select_top_ints
from feedloom.kernels.types import FLOAT64_ARRAY, INT, INT64_ARRAY, Floats, Indices, Keys
from feedloom.storage.event_values import Values, get_event_value
from feedloom.storage.feedback_rows import (
    ENGAGED,
    FORCED,
    IMPRESSED,
    KIND_MASK,
    ROW_TABLE,
    SLOT_MASK,
    TRIAL,
    FlatPairs,
    RowTable,
)
from feedloom.storage.stamps import COUNTED, TIME_SHIFT
from feedloom.storage.weight_table import WEIGHT_TABLE, get_weight

PAGE_TOLERANCE_MS = 999  # an event may precede its page by this much, as when its time is truncated to seconds
TRIAL_TOLERANCE_MS = 300_000  # and its impression by this much, because clients batch impressions and date them late
MAX_COUNTED_REPEATS = 3  # how many of one user's trials, and engagements, count in one rate


@compile_kernel(ROW_TABLE, INT64_ARRAY, INT, INT)
def find_latest_rows(rows: RowTable, pairs: FlatPairs, window_ms: int, tolerance_ms: int) -> Indices:
    """Return for each of `pairs` the index of the latest of `rows` with its key, at most `window_ms` before it.

    Failing that, it is the earliest one at most `tolerance_ms` after it, or -1. The rows of a key are in time order.
    Of rows with equal times, the one with the greatest owner is the latest.
    """
    last_indices = create_hash_table(len(rows))
    previous_indices = np.empty(len(rows), np.int32)
    for i in range(len(rows)):
        previous_indices[i] = get_value(last_indices, rows[i, 0]) - 1
        set_value(last_indices, rows[i, 0], i + 1)
    matches = np.empty(len(pairs) // 2, np.int32)
    for i in range(len(matches)):
        pair_ms = pairs[2 * i + 1] >> TIME_SHIFT
        match = -1
        min_ms = pair_ms - window_ms
        has_earlier_row = False
        index = get_value(last_indices, pairs[2 * i]) - 1
        while index >= 0 and rows[index, 1] >> TIME_SHIFT >= min_ms:
            row_ms = rows[index, 1] >> TIME_SHIFT
            if row_ms <= pair_ms + tolerance_ms and not (has_earlier_row and rows[index, 2] < rows[match, 2]):
                match = index
            if row_ms <= pair_ms:
                has_earlier_row = True
                min_ms = row_ms
            index = previous_indices[index]
        matches[i] = match
    return matches


@compile_kernel(INT64_ARRAY, FLOAT64_ARRAY, INT64_ARRAY, WEIGHT_TABLE, INT)
def select_positive_events(events: FlatPairs, values: Values, codes: Keys, table: Floats, start_ms: int) -> FlatPairs:
    """Return those of a user's `events` that have a positive weight and can match a trial at or after `start_ms`."""
    start = len(events)
    while start and events[start - 1] >> TIME_SHIFT >= start_ms - TRIAL_TOLERANCE_MS:
        start -= 2
    positive_events = np.empty(len(events) - start, np.int64)
    size = 0
    for i in range(start, len(events), 2):
        if events[i + 1] & COUNTED and get_weight(events[i + 1], get_event_value(values, i // 2), codes, table) > 0:
            copy_range(positive_events, size, events, i, 2)
            size += 2
    return positive_events[:size]


@compile_kernel(INT64_ARRAY)
def sort_pairs(pairs: FlatPairs) -> FlatPairs:
    """Return `pairs` in order of stamp and then key."""
    keys = np.empty(len(pairs) // 2, np.int64)
    stamps = np.empty(len(keys), np.int64)
    for i in range(len(keys)):
        keys[i] = pairs[2 * i]
        stamps[i] = pairs[2 * i + 1]
    sorted_pairs = np.empty(len(pairs), np.int64)
    for i, index in enumerate(select_top_ints(stamps, keys, len(keys))[::-1]):
        sorted_pairs[2 * i] = keys[index]
        sorted_pairs[2 * i + 1] = stamps[index]
    return sorted_pairs


@compile_kernel(INT64_ARRAY, INT)
def cap_repeats(pairs: FlatPairs, flag: int) -> FlatPairs:
    """Return the sorted `pairs`, with `flag` left only on each key's first MAX_COUNTED_REPEATS rows that have it."""
    counts = create_hash_table(len(pairs) // 2)
    capped = pairs.copy()
    is_changed = False
    for i in range(0, len(pairs), 2):
        if pairs[i + 1] & flag:
            count = get_value(counts, pairs[i]) + 1
            set_value(counts, pairs[i], count)
            if count > MAX_COUNTED_REPEATS:
                capped[i + 1] &= ~flag
                is_changed = True
    return sort_pairs(capped) if is_changed else capped


@compile_kernel(INT64_ARRAY, INT64_ARRAY, ROW_TABLE, INT, INT)
def merge_impressions(
    stored: FlatPairs, impressions: FlatPairs, served: RowTable, window_ms: int, erasure_ms: int
) -> FlatPairs:
    """Return the sorted feedback rows `stored` with the new ones of `impressions`, each in the slot that served it.

    An impression's identity is its key and time. Those at or before `erasure_ms` are skipped.
    """
    identities = create_hash_table((len(stored) + len(impressions)) // 2)
    for i in range(0, len(stored), 2):
        set_value(identities, stored[i] ^ mix_bits(stored[i + 1] >> TIME_SHIFT), 1)
    merged = np.empty(len(stored) + len(impressions), np.int64)
    copy_range(merged, 0, stored, 0, len(stored))
    size = len(stored)
    for i, index in enumerate(find_latest_rows(served, impressions, window_ms, PAGE_TOLERANCE_MS)):
        milliseconds = impressions[2 * i + 1] >> TIME_SHIFT
        identity = impressions[2 * i] ^ mix_bits(milliseconds)
        if milliseconds > erasure_ms and not get_value(identities, identity):
            set_value(identities, identity, 1)
            served_stamp = served[index, 1] if index >= 0 else 0
            merged[size] = impressions[2 * i]
            merged[size + 1] = milliseconds << TIME_SHIFT | IMPRESSED | served_stamp & SLOT_MASK | ~served_stamp & TRIAL
            size += 2
    return sort_pairs(merged[:size])


@compile_kernel(ROW_TABLE, INT64_ARRAY, INT64_ARRAY, INT)
def match_trials(
    served: RowTable, impressions: FlatPairs, positive_events: FlatPairs, window_ms: int
) -> tuple[RowTable, Indices]:
    """Return the trials among `served` and `impressions` in time order, and the index of each event's trial, or -1."""
    trials = np.zeros((len(served) + len(impressions) // 2, 3), np.int64)
    trial_count = 0
    i = 0
    j = 0
    while i < len(served) or j < len(impressions):
        if j == len(impressions) or (i < len(served) and served[i, 1] < impressions[j + 1]):
            copy_range(trials[trial_count], 0, served[i], 0, 3)
            i += 1
        else:
            copy_range(trials[trial_count], 0, impressions, j, 2)
            trials[trial_count, 2] = 0
            j += 2
        trial_count += trials[trial_count, 1] & TRIAL != 0
    return trials[:trial_count], find_latest_rows(trials[:trial_count], positive_events, window_ms, TRIAL_TOLERANCE_MS)


@compile_kernel(INT64_ARRAY, ROW_TABLE, INT64_ARRAY, INT64_ARRAY, INT, INT, INT)
def update_engagements(
    stored: FlatPairs,
    served: RowTable,
    impressions: FlatPairs,
    positive_events: FlatPairs,
    window_ms: int,
    start_ms: int,
    end_ms: int,
) -> FlatPairs:
    """Return the sorted ENGAGED rows `stored`, with those from `start_ms` to `end_ms` inclusive recomputed."""
    trials, matches = match_trials(served, impressions, positive_events, window_ms)
    engagements = np.empty(len(stored) + 2 * len(matches), np.int64)
    size = 0
    for i in range(0, len(stored), 2):
        if not start_ms <= stored[i + 1] >> TIME_SHIFT <= end_ms:
            copy_range(engagements, size, stored, i, 2)
            engagements[size + 1] |= ENGAGED  # a capped row counts again if an earlier one was undone
            size += 2
    is_engaged = np.zeros(len(trials), np.bool_)
    for index in matches:
        if index >= 0 and not is_engaged[index] and start_ms <= trials[index, 1] >> TIME_SHIFT <= end_ms:
            is_engaged[index] = True
            engagements[size] = trials[index, 0]
            engagements[size + 1] = trials[index, 1] & ~(KIND_MASK | FORCED) | ENGAGED
            size += 2
    return cap_repeats(sort_pairs(engagements[:size]), ENGAGED)
