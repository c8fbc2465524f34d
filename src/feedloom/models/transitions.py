"""Counts the transitions between nearby items in users' histories, for next-item prediction."""

import numpy as np
from numba import types
from numpy.typing import NDArray

from feedloom.kernels.jit import compile_kernel
from feedloom.kernels.top_k import select_top_floats
from feedloom.kernels.types import INT, INT32_ARRAY, Indices, Offsets

MAX_DISTANCE = 4  # between two positions in a user's history
BACKWARD_WEIGHT = 0.5
SHRINKAGE = 5.0  # added to the seed's user count, in the denominator of a score

# One row for each event: the items from MAX_DISTANCE positions before it to as many after it, or -1.
Windows = NDArray[np.int32]
_WINDOW_SIZE = 2 * MAX_DISTANCE + 1
_WEIGHT_SCALE = 24  # makes every weight an integer, so that no sum depends on the order of the users
_WEIGHTS = np.array(
    [
        _WEIGHT_SCALE * (1.0 if distance > 0 else BACKWARD_WEIGHT) / abs(distance) if distance else 0.0
        for distance in range(-MAX_DISTANCE, MAX_DISTANCE + 1)
    ]
)


@compile_kernel(INT32_ARRAY, INT32_ARRAY, nogil=True)
def list_windows(users: Indices, items: Indices) -> Windows:
    """`users` and `items` are distinct pairs, sorted by user and then by time."""
    windows = np.empty((len(items), _WINDOW_SIZE), np.int32)
    for event in range(len(items)):
        for column in range(_WINDOW_SIZE):
            other = event + column - MAX_DISTANCE
            windows[event, column] = items[other] if 0 <= other < len(items) and users[other] == users[event] else -1
    return windows


@compile_kernel(types.int32[:, ::1], INT, INT, nogil=True)
def compute_transitions(
    windows: Windows, item_count: int, max_length: int
) -> tuple[Offsets, Indices, NDArray[np.float32]]:
    """Return each item's `max_length` best successors as CSR arrays: offsets, items and scores.

    `windows` has all or none of an item's events. Among equal scores, the lower index wins.
    """
    items = windows[:, MAX_DISTANCE]
    event_offsets = np.zeros(item_count + 2, np.int64)  # counting sort of the events by item
    for item in items:
        event_offsets[item + 2] += 1
    capacity = 0
    for item in range(item_count):
        capacity += min(2 * MAX_DISTANCE * event_offsets[item + 2], max_length)
        event_offsets[item + 2] += event_offsets[item + 1]
    events = np.empty(len(items), np.int64)
    for event, item in enumerate(items):
        events[event_offsets[item + 1]] = event
        event_offsets[item + 1] += 1

    offsets = np.zeros(item_count + 1, np.int64)
    successors = np.empty(capacity, np.int32)
    scores = np.empty(capacity, np.float32)
    sums = np.zeros(item_count)  # all zero between seeds
    tie_keys = np.empty(item_count + 1, np.int64)  # the negated indices of the current seed's successors
    row_scores = np.empty(item_count)
    size = 0
    for seed in range(item_count):
        seed_events = events[event_offsets[seed] : event_offsets[seed + 1]]
        if not len(seed_events):
            offsets[seed + 1] = size
            continue
        count = 0
        for event in seed_events:
            for column in range(_WINDOW_SIZE):
                other = windows[event, column]
                if other >= 0 and column != MAX_DISTANCE:
                    tie_keys[count] = -other
                    count += sums[other] == 0
                    sums[other] += _WEIGHTS[column]
        for i in range(count):
            row_scores[i] = np.float32(sums[-tie_keys[i]] / _WEIGHT_SCALE / (len(seed_events) + SHRINKAGE))
            sums[-tie_keys[i]] = 0
        for i in select_top_floats(row_scores[:count], tie_keys[:count], max_length):
            successors[size] = -tie_keys[i]
            scores[size] = row_scores[i]
            size += 1
        offsets[seed + 1] = size
    return offsets, successors[:size], scores[:size]
