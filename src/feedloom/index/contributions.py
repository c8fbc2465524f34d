"""Converts summaries (see `storage.summaries`) to counter entries, so that a user counts once for an item.

A user contributes their largest positive event weight plus their most negative one. An event that raises the largest
weight adds the difference at its own time, as two entries: its own type, and the previous largest type with NEGATED
set. Entries therefore stay integer counts by type and value, which cancel exactly.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from feedloom.config.events import parse_event_weight
from feedloom.index.count_table import NEGATED, bucket_timestamps, sum_counts
from feedloom.index.item_rows import ItemRows
from feedloom.kernels.jit import compile_kernel, inline_kernel
from feedloom.kernels.types import (
    FLOAT,
    FLOAT64_ARRAY,
    INT,
    INT64_ARRAY,
    Counts,
    Floats,
    Keys,
    Mask,
    Rows,
    Stamps,
    Words,
)
from feedloom.storage.event_values import (
    NO_VALUES,
    Values,
    are_values_equal,
    get_event_value,
    select_values,
    split_value_rows,
)
from feedloom.storage.item_records import ADDED
from feedloom.storage.stamps import (
    FIRST,
    FLAG_MASK,
    LIKE,
    TIME_SHIFT,
    TYPE_SHIFT,
    UNDONE,
    get_type_code,
    is_vote,
)
from feedloom.storage.weight_table import (
    EventWeights,
    encode_event_weights,
)

MAX_UNLISTED_ENTRIES = 1 << 16  # a build keeps the user of this many entries on items that have not been added yet
_ITEM, _STAMP, _USER = range(3)  # the columns of a summary row
_ENTRY_DTYPE = np.dtype([("summary_row", "i8"), ("stamp", "i8"), ("count", "i8"), ("start", "i8")])
_NO_ROW = -1


class Contributions(NamedTuple):
    """The columns of `CountTable`, with item keys instead of rows."""

    keys: Keys
    stamps: Stamps
    counts: Counts
    users: Rows
    starts: Stamps
    values: Values


def compute_contributions(summaries: Words, weights: EventWeights, build_time: float, now: float) -> Contributions:
    """Expand `summaries`, with shape (rows, 3). Times are bucketed relative to `build_time`, that of the last build."""
    now_ms = round(now * 1000)
    summaries, values = split_value_rows(summaries)
    values = weights.mask_values(summaries[:, _STAMP], values)
    row_weights = weights.compute_weights(summaries[:, _STAMP], values)
    return Contributions._make(_compute_columns(summaries.ravel(), values, row_weights, now_ms, build_time))


def select_unlisted_stamps(contributions: Contributions, catalogue: ItemRows) -> Stamps:
    """Return `select_latest_stamps` of the entries on items that have not been added."""
    return select_latest_stamps(
        contributions.stamps[_is_unlisted(catalogue.row_index.find(contributions.keys), catalogue)]
    )


def select_latest_stamps(stamps: Stamps) -> Stamps:
    """Return the MAX_UNLISTED_ENTRIES + 1 latest `stamps`, in any order."""
    if len(stamps) <= MAX_UNLISTED_ENTRIES:
        return stamps
    return np.partition(stamps, -MAX_UNLISTED_ENTRIES - 1)[-MAX_UNLISTED_ENTRIES - 1 :].copy()


def compact_contributions(contributions: Contributions, catalogue: ItemRows, unlisted_stamps: Stamps) -> Words:
    """Sum `contributions` over users, for a generation. Returns shape (columns, entries), in the order of the fields.

    The column of values is omitted if it is empty. An entry keeps its user if that is the item's author, or may
    turn out to be when the item is added. `unlisted_stamps` is the result of `select_unlisted_stamps` for these
    `contributions` or for a superset of them. Results can be concatenated and compacted again.
    """
    keys, stamps, counts, users, starts, values = contributions
    rows = catalogue.row_index.find(keys)
    is_unlisted = _is_unlisted(rows, catalogue)
    if len(unlisted_stamps) > MAX_UNLISTED_ENTRIES:
        is_unlisted &= stamps > unlisted_stamps.min()
    is_author = catalogue.items["author_key"][rows].astype(np.int32) == users
    is_separate = ((is_unlisted | is_author) & (users != 0)) | (starts != 0)
    is_summed = ~is_separate
    *totals, total_values = sum_counts(
        keys[is_summed], stamps[is_summed], counts[is_summed], select_values(values, is_summed)
    )
    separate_entries = np.array([column[is_separate] for column in contributions[:-1]], np.int64)
    columns = np.concatenate([np.pad(np.array(totals, np.int64), ((0, 2), (0, 0))), separate_entries], axis=1)
    if not len(values):
        return columns
    return np.vstack([columns, np.concatenate([total_values, values[is_separate]]).view(np.int64)])


def _is_unlisted(rows: Rows, catalogue: ItemRows) -> Mask:
    is_unlisted: Mask = (rows < 0) | (catalogue.items["state"][rows] & ADDED == 0)
    return is_unlisted


def parse_count_columns(columns: Words) -> Contributions:
    """Return the entries of a result of `compact_contributions`, as new arrays."""
    keys, stamps, counts, users, starts = columns[:5]
    return Contributions(
        keys=keys.copy(),
        stamps=stamps.copy(),
        counts=counts.astype(np.int32),
        users=users.astype(np.int32),
        starts=starts.copy(),
        values=columns[5].view(float).copy() if len(columns) > 5 else NO_VALUES,
    )


def override_weights(weights: EventWeights, build_weights: Mapping[str, Any]) -> EventWeights:
    """Return `weights` updated with the last build's JSON, by type name, so that retractions cancel its entries."""
    overrides = encode_event_weights({name: parse_event_weight(entry) for name, entry in build_weights.items()})
    is_kept = ~np.isin(weights.codes, overrides.codes)
    tables = overrides.table, weights.table[1:][is_kept]
    column_count = max(table.shape[1] for table in tables)
    return EventWeights(
        codes=np.concatenate([overrides.codes, weights.codes[is_kept]]),
        table=np.concatenate([np.pad(table, ((0, 0), (0, column_count - table.shape[1]))) for table in tables]),
    )


@inline_kernel
def _append_entry(entries: Any, entry_count: Any, summary_row: Any, stamp: Any, count: Any, start: Any) -> Any:
    """Write an entry if `entries` has capacity for it. Returns `entry_count + 1` in either case."""
    if entry_count < len(entries):
        entry = entries[entry_count]
        entry.summary_row = summary_row
        entry.stamp = stamp
        entry.count = count
        entry.start = start
    return entry_count + 1


@inline_kernel
def _append_state(
    entries: Any, entry_count: Any, summaries: Any, weights: Any, state: Any, count: Any, start: Any
) -> Any:
    """Append the entries for the summary rows in `state`, which ascend. Returns the entry count."""
    max_positive = _NO_ROW  # the row with the largest weight so far
    max_negative = _NO_ROW
    for row in state:
        previous = max_negative if weights[row] < 0 else max_positive
        if previous != _NO_ROW and abs(weights[row]) <= abs(weights[previous]):
            continue
        stamp = summaries[row, _STAMP] & ~FLAG_MASK
        flags = FIRST if max_positive == _NO_ROW and max_negative == _NO_ROW else 0
        entry_count = _append_entry(entries, entry_count, row, stamp | flags, count, start)
        if previous != _NO_ROW:
            type_code = get_type_code(summaries[previous, _STAMP])
            negation = stamp >> TIME_SHIFT << TIME_SHIFT | type_code << TYPE_SHIFT | NEGATED
            entry_count = _append_entry(entries, entry_count, previous, negation, count, start)
        if weights[row] < 0:
            max_negative = row
        else:
            max_positive = row
    return entry_count


@inline_kernel
def _cancel_common_prefix(entries: Any, values: Any, start: Any, middle: Any, stop: Any) -> None:
    """Zero the counts of entries that `[start, middle)` retracts and `[middle, stop)` adds again."""
    for offset in range(min(middle - start, min(stop, len(entries)) - middle)):
        retracted = entries[start + offset]
        added = entries[middle + offset]
        if retracted.stamp != added.stamp or retracted.count != -added.count or retracted.start != added.start:
            break
        if not are_values_equal(values, retracted.summary_row, added.summary_row):
            break
        retracted.count = 0
        added.count = 0


@inline_kernel
def _get_slot(stamp: Any) -> Any:
    """Return the type code of `stamp`, or one code for both votes. A state has at most one row for each slot."""
    return LIKE if is_vote(stamp) else get_type_code(stamp)


@inline_kernel
def _update_state(summaries: Any, state: Any, size: Any, row: Any, can_replace: Any) -> Any:
    """Insert `row` into the ascending `state[:size]`, if its slot is free or it `can_replace`. Returns the size."""
    position = 0
    while position < size and _get_slot(summaries[state[position], _STAMP]) != _get_slot(summaries[row, _STAMP]):
        position += 1
    if position == size:
        size += 1
    elif not can_replace:
        return size
    while position + 1 < size and state[position + 1] < row:
        state[position] = state[position + 1]
        position += 1
    while position > 0 and state[position - 1] > row:
        state[position] = state[position - 1]
        position -= 1
    state[position] = row
    return size


@inline_kernel
def _read_summary(summaries: Any, values: Any, first_row: Any, now_ms: Any, state: Any, changes: Any) -> Any:
    """Split the summary that starts at `first_row` into the rows in force, `state`, and the future-dated `changes`.

    A vote, or an event with a value, replaces the earlier row of its slot. Returns the row after the summary, and the
    sizes of `state` and `changes`.
    """
    size = 0
    change_count = 0
    row = first_row
    while row < len(summaries) and (row == first_row or not summaries[row, _STAMP] & FIRST):
        stamp = summaries[row, _STAMP]
        can_replace = is_vote(stamp) or not np.isnan(get_event_value(values, row))
        if can_replace and stamp >> TIME_SHIFT > now_ms:
            changes[change_count] = row
            change_count += 1
        else:
            size = _update_state(summaries, state, size, row, can_replace)
        row += 1
    return row, size, change_count


@compile_kernel(INT64_ARRAY, FLOAT64_ARRAY, FLOAT64_ARRAY, INT, INT, nogil=True)
def _expand_summaries(words: Words, values: Values, weights: Floats, now_ms: int, capacity: int) -> tuple[Any, int]:
    """Return `capacity` entries of _ENTRY_DTYPE and the number required. If that is larger, they are incomplete.

    `values` and `weights` are by row. Each state applies until the next change, which retracts its entries.
    """
    summaries = words.reshape((len(words) // 3, 3))
    entries = np.empty(capacity, _ENTRY_DTYPE)
    state = np.empty(len(summaries), np.int64)
    changes = np.empty(len(summaries), np.int64)
    entry_count = 0
    previous_first_entry = 0
    row = 0
    while row < len(summaries):
        first_entry = entry_count
        count = -1 if summaries[row, _STAMP] & UNDONE else 1
        next_row, size, change_count = _read_summary(summaries, values, row, now_ms, state, changes)
        entry_count = _append_state(entries, entry_count, summaries, weights, state[:size], count, 0)
        for change in changes[:change_count]:
            start = summaries[change, _STAMP] & ~FLAG_MASK
            entry_count = _append_state(entries, entry_count, summaries, weights, state[:size], -count, start)
            size = _update_state(summaries, state, size, change, True)
            entry_count = _append_state(entries, entry_count, summaries, weights, state[:size], count, start)
        if (
            row > 0
            and count > 0
            and summaries[row - 1, _ITEM] == summaries[row, _ITEM]
            and summaries[row - 1, _USER] == summaries[row, _USER]
        ):
            _cancel_common_prefix(entries, values, previous_first_entry, first_entry, entry_count)
        previous_first_entry = first_entry
        row = next_row
    return entries, entry_count


@compile_kernel(INT64_ARRAY, FLOAT64_ARRAY, FLOAT64_ARRAY, INT, FLOAT, nogil=True)
def _compute_columns(
    words: Words, values: Values, weights: Floats, now_ms: int, build_time: float
) -> tuple[Keys, Stamps, Counts, Rows, Stamps, Values]:
    """Return the fields of `Contributions`, for the entries of `_expand_summaries` whose count is not 0."""
    entries, entry_count = _expand_summaries(words, values, weights, now_ms, 2 * len(weights))
    if entry_count > len(entries):
        entries, entry_count = _expand_summaries(words, values, weights, now_ms, entry_count)
    size = 0
    for entry in entries[:entry_count]:
        size += entry.count != 0
    keys = np.empty(size, np.int64)
    stamps = np.empty(size, np.int64)
    counts = np.empty(size, np.int32)
    users = np.empty(size, np.int32)
    starts = np.empty(size, np.int64)
    entry_values = np.empty(size if len(values) else 0)
    index = 0
    for entry in entries[:entry_count]:
        if entry.count:
            keys[index] = words[3 * entry.summary_row + _ITEM]
            stamps[index] = entry.stamp
            counts[index] = entry.count
            users[index] = words[3 * entry.summary_row + _USER]
            starts[index] = entry.start
            if len(values):
                entry_values[index] = values[entry.summary_row]
            index += 1
    return keys, bucket_timestamps(stamps, build_time), counts, users, starts, entry_values
