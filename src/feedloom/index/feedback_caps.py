"""Caps one user's effect on engagement rates, as feedback rows are counted. The stored rows are not changed.

- At most MAX_COUNTED_REPEATS of a user's servings of an item are trials.
- At most that many of a user's engagements with an author's items count in the author's rate.
- An author's own trials and engagements count in no rate.

A build applies the caps to all stored rows, and a replica applies them again to the log entries since. So the net
effect of one user between builds, by additions or by retractions, is also at most MAX_COUNTED_REPEATS.
"""

from typing import Any

import numpy as np
from numba import types

from feedloom.index.catalogue import Catalogue
from feedloom.index.catalogue_arrays import ITEM_ARRAY
from feedloom.index.item_rows import ItemRows
from feedloom.kernels.hash_table import compute_slot_count, get_value, mix_bits, set_value
from feedloom.kernels.jit import compile_kernel, inline_kernel
from feedloom.kernels.types import HASH_TABLE, HashTable, Records, Words
from feedloom.storage.attribution import MAX_COUNTED_REPEATS
from feedloom.storage.feedback_rows import (
    ENGAGED,
    IMPRESSED,
    NO_ROW_TABLE,
    RETRACTED,
    ROW_TABLE,
    SERVED,
    SURPLUS,
    TRIAL,
    USER_MASK,
    RowTable,
)
from feedloom.storage.item_records import ADDED
from feedloom.storage.keys import PARTITION_COUNT

# A replica resets a partition's counters at this many pairs, which bounds its memory. Each log has one order, so every
# process resets them at the same row.
_MAX_REPLICA_PAIRS = 8192
_MAX_DEFERRED_ROWS = 4096  # of items that have not been added; the next build corrects earlier ones
_SHARD_SHIFT = 32
_COUNTERS = types.Tuple([types.int64[:, :, ::1], types.int64[::1]])  # by shard: a hash table, and its entry count


class FeedbackCaps:
    """Net row counts by (user, item) and (user, author), in `shard_count` shards of `max_pair_count` pairs each."""

    def __init__(self, shard_count: int = PARTITION_COUNT, max_pair_count: int = _MAX_REPLICA_PAIRS) -> None:
        tables = np.zeros((shard_count, compute_slot_count(max_pair_count), 2), np.int64)
        self._counters = tables, np.zeros(shard_count, np.int64)
        self._deferred_rows = NO_ROW_TABLE

    def cap_rows(self, rows: RowTable, catalogue: ItemRows) -> RowTable:
        """Return the rows to count in place of `rows`, whose owners are from `set_shard`."""
        capped_rows, deferred_rows = _cap_rows(self._counters, catalogue.items, catalogue.row_index.table, rows)
        if len(deferred_rows):
            self._deferred_rows = np.concatenate([self._deferred_rows, deferred_rows])[-_MAX_DEFERRED_ROWS:]
        return capped_rows

    def correct_deferred_rows(self, catalogue: Catalogue) -> RowTable:
        """Return the rows that correct the counts of items which were added after their feedback was counted."""
        if not (len(self._deferred_rows) and catalogue.has_added_items):
            return NO_ROW_TABLE
        corrections, self._deferred_rows = _correct_rows(
            self._counters, catalogue.items, catalogue.row_index.table, self._deferred_rows
        )
        return corrections


def set_shard(rows: RowTable, shard: int) -> RowTable:
    """Replace the high half of each owner of `rows` with `shard`, in place. The low half identifies the user."""
    rows[:, 2] = rows[:, 2] & USER_MASK | shard << _SHARD_SHIFT
    return rows


def cap_stored_rows(rows: RowTable, catalogue: ItemRows) -> RowTable:
    """Return the rows to count in place of `rows`, which are all the rows of their users, as in a log."""
    is_engagement = rows[:, 1] & ENGAGED != 0
    engagements = rows[is_engagement]
    # Newest first, because an author's rate is that of their newest items.
    ordered_rows = np.concatenate([rows[~is_engagement], engagements[np.lexsort(engagements[:, :2].T)[::-1]]])
    pair_count = len(engagements) + np.count_nonzero(rows[:, 1] & (SERVED | TRIAL) == SERVED | TRIAL)
    return FeedbackCaps(1, int(pair_count) + 1).cap_rows(set_shard(ordered_rows, 0), catalogue)


@inline_kernel
def _count_repeat(counters: Any, key: Any, stamp: Any, owner: Any) -> Any:
    """Add a row to the net count of its user and `key`. Returns whether the count is within the cap either side."""
    tables, sizes = counters
    shard = owner >> _SHARD_SHIFT
    if 2 * sizes[shard] >= tables.shape[1]:
        tables[shard] = 0
        sizes[shard] = 0
    pair_key = key ^ mix_bits(owner)
    value = get_value(tables[shard], pair_key)  # twice the count plus 1, because 0 marks a free slot
    sizes[shard] += value == 0
    count = value >> 1
    new_count = count + 1 - 2 * (stamp & RETRACTED)
    set_value(tables[shard], pair_key, 2 * new_count + 1)
    return max(abs(count), abs(new_count)) <= MAX_COUNTED_REPEATS


@inline_kernel
def _apply_author_rules(counters: Any, author_key: Any, stamp: Any, owner: Any) -> Any:
    """Return `stamp` without TRIAL and ENGAGED if its user is the author, or with SURPLUS if it exceeds the cap."""
    if author_key == 0:
        return stamp
    if (author_key ^ owner) & USER_MASK == 0:
        return stamp & ~(TRIAL | ENGAGED)
    if stamp & ENGAGED and not _count_repeat(counters, author_key, stamp, owner):
        return stamp | SURPLUS
    return stamp


@compile_kernel(_COUNTERS, ITEM_ARRAY, HASH_TABLE, ROW_TABLE)
def _cap_rows(
    counters: tuple[Words, Words], items: Records, row_table: HashTable, rows: RowTable
) -> tuple[RowTable, RowTable]:
    """Return `rows` with capped stamps, and the impression trials and engagements of items that are not added."""
    capped_rows = rows.copy()
    is_deferred = np.zeros(len(rows), np.bool_)
    for i in range(len(rows)):
        stamp = rows[i, 1]
        if stamp & SERVED and stamp & TRIAL and not _count_repeat(counters, rows[i, 0], stamp, rows[i, 2]):
            stamp &= ~TRIAL
        row = get_value(row_table, rows[i, 0]) - 1
        if row >= 0 and items[row].state & ADDED:
            stamp = _apply_author_rules(counters, items[row].author_key, stamp, rows[i, 2])
        else:
            is_deferred[i] = stamp & ENGAGED != 0 or stamp & (IMPRESSED | TRIAL) == IMPRESSED | TRIAL
        capped_rows[i, 1] = stamp
    return capped_rows, rows[is_deferred]


@compile_kernel(_COUNTERS, ITEM_ARRAY, HASH_TABLE, ROW_TABLE)
def _correct_rows(
    counters: tuple[Words, Words], items: Records, row_table: HashTable, rows: RowTable
) -> tuple[RowTable, RowTable]:
    """Return a retraction and a replacement for each of `rows` that its author changes, and those still deferred."""
    corrections = np.zeros((2 * len(rows), 3), np.int64)
    correction_count = 0
    is_deferred = np.ones(len(rows), np.bool_)
    for i in range(len(rows)):
        row = get_value(row_table, rows[i, 0]) - 1
        if row >= 0 and items[row].state & ADDED:
            is_deferred[i] = False
            stamp = _apply_author_rules(counters, items[row].author_key, rows[i, 1], rows[i, 2])
            if stamp != rows[i, 1]:
                corrections[correction_count, 0] = corrections[correction_count + 1, 0] = rows[i, 0]
                corrections[correction_count, 1] = rows[i, 1] ^ RETRACTED
                corrections[correction_count + 1, 1] = stamp
                correction_count += 2
    return corrections[:correction_count], rows[is_deferred]
