"""Session kNN: finds the users who recently interacted with the seed items, and scores their other items."""

import math
from typing import Any

import numpy as np

from feedloom.index.catalogue_arrays import ITEM_ARRAY
from feedloom.index.sessions import SESSION_ARRAYS
from feedloom.index.timed_lists import find_offset, find_time_range
from feedloom.kernels.hash_table import create_index_set, find_or_insert, get_value
from feedloom.kernels.jit import compile_kernel
from feedloom.kernels.simd import prefetch_element
from feedloom.kernels.top_k import select_top_scores
from feedloom.kernels.types import (
    BOOL,
    FLOAT,
    FLOAT64_ARRAY,
    INT,
    INT32_ARRAY,
    INT64_ARRAY,
    Indices,
    Keys,
    Records,
    Rows,
    Scores,
)

WINDOW_RADIUS = 6  # interactions on each side of a shared item
WINDOW_DECAY = 0.8  # for each step away from it
LATEST_COUNT = 8  # interactions of each similar user
USER_COUNT_EXPONENT = 0.25  # a seed's weight is divided by this power of its number of recent users
_MAX_HALF_LIVES = 500.0  # prevents underflow to 0
# One similar user's support of one row. The distance is in milliseconds from now, or in steps from the anchor.
_SUPPORT_DTYPE = np.dtype([("position", "i4"), ("neighbour", "i4"), ("distance", "i8")])


@compile_kernel(SESSION_ARRAYS, INT32_ARRAY, FLOAT64_ARRAY, INT, INT, INT)
def _find_similar_users(
    arrays: Any, seeds: Rows, seed_weights: Scores, user_key: int, now_ms: int, depth: int
) -> tuple[Indices, Scores, Rows, Keys]:
    """Return the last `depth` users of each positive seed, except `user_key`, with their similarities.

    The last two arrays have each user's *anchor*: the first of `seeds` that they share, and its time in their list.
    """
    item_lists, _, (user_table, _, _), heap = arrays
    excluded_user = get_value(user_table, user_key) - 1
    capacity = 1
    for seed in seeds:
        if 0 <= seed < len(item_lists.spans):
            capacity += min(item_lists.spans[seed].count, depth)
    user_set = create_index_set(capacity)
    users = np.empty(capacity, np.int32)
    similarities = np.zeros(capacity)
    anchor_rows = np.empty(capacity, np.int32)
    anchor_times = np.empty(capacity, np.int64)
    count = 0
    for i, seed in enumerate(seeds):
        if not (0 <= seed < len(item_lists.spans) and seed_weights[i] > 0):
            continue
        start, stop = find_time_range(item_lists, seed, heap[0], now_ms)
        start = max(start, stop - depth)
        weight = seed_weights[i] / float(stop - start) ** USER_COUNT_EXPONENT
        for offset in range(start, stop):
            entry = item_lists.entries[offset]
            if entry.member != excluded_user:
                anchor_rows[count] = seed  # kept only if the user is new, which avoids a branch
                anchor_times[count] = entry.time_ms
                position = find_or_insert(user_set, users, count, entry.member)
                count += position == count
                similarities[position] += weight
    return users[:count], similarities[:count], anchor_rows[:count], anchor_times[:count]


@compile_kernel(SESSION_ARRAYS, INT32_ARRAY, INT32_ARRAY, INT32_ARRAY, INT64_ARRAY, INT, BOOL)
def _list_support(
    arrays: Any, nearest: Indices, users: Indices, anchor_rows: Rows, anchor_times: Keys, now_ms: int, is_latest: bool
) -> tuple[Rows, Indices, Records]:
    """Return the distinct rows that `users[nearest]` support, each one's user count, and the _SUPPORT_DTYPE entries."""
    _, user_lists, _, heap = arrays
    for i in nearest:
        prefetch_element(user_lists.spans, users[i])
    for i in nearest:
        span = user_lists.spans[users[i]]
        prefetch_element(user_lists.entries, span.start)
        prefetch_element(user_lists.entries, span.start + span.count - 1)
    capacity = len(nearest) * (LATEST_COUNT if is_latest else 2 * WINDOW_RADIUS + 1) + 1
    row_set = create_index_set(capacity)
    rows = np.empty(capacity, np.int32)
    user_counts = np.zeros(capacity, np.int32)
    last_neighbours = np.full(capacity, -1, np.int32)  # by row: so that a user counts once, even with a repeated entry
    support = np.empty(capacity, _SUPPORT_DTYPE)
    row_count = 0
    support_count = 0
    for i in nearest:
        start, stop = find_time_range(user_lists, users[i], heap[0], now_ms)
        anchor = -1
        if is_latest:
            start = max(start, stop - LATEST_COUNT)
        else:
            anchor = find_offset(user_lists, users[i], anchor_times[i], user_lists.member_keys[anchor_rows[i]])
            start = max(start, anchor - WINDOW_RADIUS)
            stop = min(stop, anchor + WINDOW_RADIUS + 1)
        for offset in range(start, stop):
            entry = user_lists.entries[offset]
            position = find_or_insert(row_set, rows, row_count, entry.member)
            row_count += position == row_count
            support[support_count].position = position
            support[support_count].neighbour = i
            support[support_count].distance = now_ms - entry.time_ms if is_latest else abs(offset - anchor)
            is_counted = (offset != anchor) & (last_neighbours[position] != i)
            last_neighbours[position] = i
            user_counts[position] += is_counted
            support_count += is_counted
    return rows[:row_count], user_counts[:row_count], support[:support_count]


@compile_kernel(SESSION_ARRAYS, ITEM_ARRAY, INT32_ARRAY, FLOAT64_ARRAY, INT, FLOAT, INT, INT, INT, FLOAT, checked=False)
def score_session_items(
    arrays: Any,
    items: Records,
    seeds: Rows,
    seed_weights: Scores,
    user_key: int,
    now: float,
    depth: int,
    max_users: int,
    min_users: int,
    half_life: float,
) -> tuple[Rows, Scores]:
    """Return the rows that at least `min_users` of the `max_users` most similar users support, and their scores.

    With a `half_life` of 0, a user supports the items around their anchor. Otherwise they support their latest items,
    decayed by age. An author does not support their own item, and interactions after `now` are ignored.
    """
    _, _, (_, user_keys, _), _ = arrays
    now_ms = round(now * 1000)
    users, similarities, anchor_rows, anchor_times = _find_similar_users(
        arrays, seeds, seed_weights, user_key, now_ms, depth
    )
    nearest = select_top_scores(similarities, user_keys, users, max_users)
    rows, user_counts, support = _list_support(arrays, nearest, users, anchor_rows, anchor_times, now_ms, half_life > 0)
    for position, row in enumerate(rows):
        if user_counts[position] >= min_users:
            prefetch_element(items, row)
    decay_rate = 1 / (1000 * half_life) if half_life else -math.log2(WINDOW_DECAY)  # half-lives per unit of distance
    scores = np.zeros(len(rows))
    for entry in support:
        if user_counts[entry.position] < min_users:
            continue
        if items[rows[entry.position]].author_key == user_keys[users[entry.neighbour]]:
            user_counts[entry.position] -= 1
        else:
            weight = np.exp2(-min(entry.distance * decay_rate, _MAX_HALF_LIVES))
            scores[entry.position] += similarities[entry.neighbour] * weight
    count = 0
    for position in range(len(rows)):
        rows[count] = rows[position]
        scores[count] = scores[position]
        count += user_counts[position] >= min_users
    return rows[:count], scores[:count]
