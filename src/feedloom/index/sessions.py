"""The session index: recent interactions, listed by item and by user. A build seeds it, and outbox deltas update it.

An *interaction* is a user's first positive event on an item on which they have no negative event. The index holds those
later than its *horizon*: the time of the latest addition that is not among the `max_count` latest. Additions that were
retracted still count toward the horizon, so the content depends neither on the order nor on the batching of deltas.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numpy.typing import NDArray

from feedloom.index.artifacts import EventIndex
from feedloom.index.catalogue import Catalogue
from feedloom.index.key_index import KEY_INDEX_ARRAYS, KeyIndex
from feedloom.index.timed_lists import (
    TIMED_LISTS,
    create_timed_lists,
    delete_entry,
    find_offset,
    find_time_range,
    insert_entry,
    reserve_entry,
)
from feedloom.kernels.hash_table import assign_index, create_hash_table, get_value, mix_bits
from feedloom.kernels.jit import compile_kernel, inline_kernel
from feedloom.kernels.top_k import select_top_ints
from feedloom.kernels.types import FLOAT64_ARRAY, HASH_TABLE, INT64_ARRAY, Floats, HashTable, Keys
from feedloom.storage.event_values import (
    split_value_rows,
)
from feedloom.storage.stamps import FIRST, TIME_SHIFT, TYPE_MASK, TYPE_SHIFT, UNDONE
from feedloom.storage.summaries import EventRows
from feedloom.storage.weight_table import (
    EventWeights,
)

Interactions = NDArray[np.int64]  # (item key, Unix milliseconds, user key) rows, with shape (count, 3)

# Lists of users by catalogue row, lists of rows by user, the users' `KeyIndex`, and the heap whose root is the horizon.
SESSION_ARRAYS = types.Tuple([TIMED_LISTS, TIMED_LISTS, KEY_INDEX_ARRAYS, types.int64[::1]])
_INTERACTIONS = types.int64[:, ::1]
_MIN_SPARE_USERS = 1024
_MAX_TIME_MS = 1 << 62


class InteractionChanges(NamedTuple):
    """The net effect of a sequence of summaries."""

    removed: Interactions  # each pair that has a retraction; the times are unused
    added: Interactions  # of each pair's last summary, ascending by time and then by user key
    addition_times: Keys  # of all additions, including those that a later summary replaced


class SessionIndex(EventIndex):
    """Kernels change `arrays` while they hold the GIL, and a compaction replaces it, so readers need no lock."""

    def __init__(
        self, catalogue: Catalogue, interactions: Interactions, max_count: int, type_codes: Collection[int] | None
    ) -> None:
        """`interactions` ascend by time. `type_codes` are the positive types that count, or None for all."""
        self._row_index = catalogue.row_index
        self._type_codes = type_codes
        latest_times = interactions[-max_count - 1 :, 1]
        self._heap = np.concatenate([np.full(max_count + 1 - len(latest_times), -1), latest_times])
        self.arrays = self._create_arrays(interactions)

    def apply_deltas(self, deltas: EventRows, weights: EventWeights) -> None:
        changes = compute_interaction_changes(deltas, weights, self._type_codes)
        inserted_count = _apply_changes(self.arrays, self._row_index.table, *changes)
        if inserted_count < len(changes.added):
            interactions = _list_interactions(self.arrays)
            interactions = np.concatenate([interactions, changes.added[inserted_count:]])
            self.arrays = self._create_arrays(sort_interactions(interactions))

    def _create_arrays(self, interactions: Interactions) -> Any:
        """Return SESSION_ARRAYS with those of the sorted `interactions` that are later than the horizon."""
        rows = self._row_index.find(interactions[:, 0])
        is_kept = (rows >= 0) & (interactions[:, 1] > self._heap[0])
        interactions = interactions.compress(is_kept, axis=0)
        user_keys = np.unique(interactions[:, 2])
        user_index = KeyIndex(user_keys, len(user_keys) + _MIN_SPARE_USERS)
        item_keys = self._row_index.keys
        arrays = (
            create_timed_lists(rows[is_kept], len(item_keys), user_index.keys),
            create_timed_lists(user_index.find(interactions[:, 2]), len(user_index.keys), item_keys),
            user_index.arrays,
            self._heap,
        )
        _insert_interactions(arrays, self._row_index.table, interactions)
        return arrays


def compute_interaction_changes(
    summaries: EventRows, weights: EventWeights, type_codes: Collection[int] | None
) -> InteractionChanges:
    """Reduce `summaries`, with shape (rows, 3). A positive type counts only if `type_codes` is None or has it."""
    summaries, values = split_value_rows(summaries)
    row_weights = weights.compute_summary_weights(summaries[:, 1], values)
    if type_codes is not None:
        is_listed = np.isin(summaries[:, 1] >> TYPE_SHIFT & TYPE_MASK, list(type_codes))
        row_weights = np.where(is_listed, row_weights, np.minimum(row_weights, 0.0))
    removed, added, addition_times = _reduce_summaries(summaries.ravel(), row_weights)
    return InteractionChanges(removed=removed, added=added, addition_times=addition_times)


@compile_kernel(_INTERACTIONS)
def sort_interactions(interactions: Interactions) -> Interactions:
    """Return `interactions` in ascending order of time and then of user key."""
    count = len(interactions)
    times = np.empty(count, np.int64)
    user_keys = np.empty(count, np.int64)
    for i in range(count):
        times[i] = interactions[i, 1]
        user_keys[i] = interactions[i, 2]
    result = np.empty((count, 3), np.int64)
    for i, source in enumerate(select_top_ints(times, user_keys, count)):
        for column in range(3):
            result[count - 1 - i, column] = interactions[source, column]
    return result


@inline_kernel
def _write_interaction(interactions: Any, index: Any, item_key: Any, time_ms: Any, user_key: Any) -> None:
    interactions[index, 0] = item_key
    interactions[index, 1] = time_ms
    interactions[index, 2] = user_key


@compile_kernel(INT64_ARRAY, FLOAT64_ARRAY, nogil=True)
def _reduce_summaries(rows: EventRows, weights: Floats) -> tuple[Interactions, Interactions, Keys]:
    """Return the fields of `InteractionChanges` for the flattened `rows`, which are read from last to first."""
    row_count = len(rows) // 3
    pair_indices = create_hash_table(row_count)
    removed = np.empty((row_count, 3), np.int64)
    added = np.empty((row_count, 3), np.int64)
    addition_times = np.empty(row_count, np.int64)
    pair_count = removed_count = added_count = time_count = 0
    time_ms = -1  # of the current summary's earliest positive event
    has_negative_event = False
    for i in range(row_count - 1, -1, -1):
        stamp = rows[3 * i + 1]
        weight = weights[i]
        if weight > 0:
            time_ms = stamp >> TIME_SHIFT
        has_negative_event |= weight < 0
        if not stamp & FIRST:
            continue
        item_key = rows[3 * i]
        user_key = rows[3 * i + 2]
        is_last = assign_index(pair_indices, item_key ^ mix_bits(user_key), pair_count) == pair_count
        pair_count += is_last
        if stamp & UNDONE:
            _write_interaction(removed, removed_count, item_key, 0, user_key)
            removed_count += 1
        elif time_ms >= 0 and not has_negative_event:
            addition_times[time_count] = time_ms
            time_count += 1
            _write_interaction(added, added_count, item_key, time_ms, user_key)
            added_count += is_last
        time_ms = -1
        has_negative_event = False
    return removed[:removed_count], sort_interactions(added[:added_count]), addition_times[:time_count]


@inline_kernel
def _replace_root(heap: Any, time_ms: Any) -> None:
    """Replace the minimum of `heap` with `time_ms`, if that is greater."""
    if time_ms <= heap[0]:
        return
    parent = 0
    while 2 * parent + 1 < len(heap):
        child = 2 * parent + 1
        if child + 1 < len(heap) and heap[child + 1] < heap[child]:
            child += 1
        if heap[child] >= time_ms:
            break
        heap[parent] = heap[child]
        parent = child
    heap[parent] = time_ms


@inline_kernel
def _remove_interaction(item_lists: Any, user_lists: Any, row: Any, user: Any) -> None:
    """Delete the interaction of `user` with `row` from both lists, if they have it."""
    span = user_lists.spans[user]
    for offset in range(span.start + span.count - 1, span.start - 1, -1):
        if user_lists.entries[offset].member == row:
            time_ms = user_lists.entries[offset].time_ms
            delete_entry(item_lists, row, find_offset(item_lists, row, time_ms, item_lists.member_keys[user]))
            delete_entry(user_lists, user, offset)
            return


@compile_kernel(SESSION_ARRAYS, HASH_TABLE, _INTERACTIONS)
def _insert_interactions(arrays: Any, row_table: HashTable, interactions: Interactions) -> int:
    """Insert the `interactions` that are later than the horizon. Returns the index of the first that does not fit."""
    item_lists, user_lists, (user_table, user_keys, user_count), heap = arrays
    for i in range(len(interactions)):
        row = get_value(row_table, interactions[i, 0]) - 1
        time_ms = interactions[i, 1]
        user_key = interactions[i, 2]
        if row < 0 or time_ms <= heap[0]:
            continue
        if user_count[0] == len(user_keys) and not get_value(user_table, user_key):
            return i
        user = assign_index(user_table, user_key, user_count[0])
        user_keys[user] = user_key
        user_count[0] += user == user_count[0]
        if not (reserve_entry(item_lists, row) and reserve_entry(user_lists, user)):
            return i
        insert_entry(item_lists, row, time_ms, user)
        insert_entry(user_lists, user, time_ms, row)
    return len(interactions)


@compile_kernel(SESSION_ARRAYS, HASH_TABLE, _INTERACTIONS, _INTERACTIONS, INT64_ARRAY)
def _apply_changes(
    arrays: Any, row_table: HashTable, removed: Interactions, added: Interactions, addition_times: Keys
) -> int:
    """Apply the fields of `InteractionChanges`. Returns the index of the first of `added` that does not fit."""
    item_lists, user_lists, (user_table, _, _), heap = arrays
    for time_ms in addition_times:
        _replace_root(heap, time_ms)
    for i in range(len(removed)):
        user = get_value(user_table, removed[i, 2]) - 1
        if user >= 0:
            _remove_interaction(item_lists, user_lists, get_value(row_table, removed[i, 0]) - 1, user)
    return _insert_interactions(arrays, row_table, added)


@compile_kernel(SESSION_ARRAYS)
def _list_interactions(arrays: Any) -> Interactions:
    """Return the interactions that are later than the horizon."""
    _, user_lists, (_, user_keys, user_count), heap = arrays
    interactions = np.empty((user_lists.used_count[0], 3), np.int64)
    count = 0
    for user in range(user_count[0]):
        start, stop = find_time_range(user_lists, user, heap[0], _MAX_TIME_MS)
        for entry in user_lists.entries[start:stop]:
            _write_interaction(
                interactions, count, user_lists.member_keys[entry.member], entry.time_ms, user_keys[user]
            )
            count += 1
    return interactions[:count]
