"""Event values, which are stored beside their events so that data without values has no overhead.

In memory and in a user's document, values are a float64 array parallel to the events, with NaN for an event that has
none. The array is empty if no event has one. In an outbox, a *value row* follows the row of each event that has one.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from feedloom.kernels.hash_table import create_hash_table, get_value, mix_bits, set_value
from feedloom.kernels.jit import compile_kernel, inline_kernel
from feedloom.kernels.types import FLOAT64_ARRAY, INT64_ARRAY, Words
from feedloom.storage.stamps import FLAG_MASK, UNDONE

Values = NDArray[np.float64]  # one for each event, or empty

NO_VALUES: Values = np.empty(0)
_VALUE_ROW_STAMP = ~FLAG_MASK  # negative, unlike the stamp of any stored event


@inline_kernel
def get_event_value(values: Any, index: Any) -> Any:
    """Return the value of event `index`, or NaN."""
    return values[index] if len(values) else np.nan


@inline_kernel
def are_values_equal(values: Any, first_index: Any, second_index: Any) -> Any:
    """Return whether two events have the same value, or both have none."""
    first = get_event_value(values, first_index)
    second = get_event_value(values, second_index)
    return first == second or (np.isnan(first) and np.isnan(second))


def select_values(values: Values, selector: Any) -> Values:
    """Return the values of the events that a mask, a slice or an index array selects."""
    return values[selector] if len(values) else NO_VALUES


def expand_values(values: Values, event_count: int) -> Values:
    """Return `values` with one element for each event, even if none has a value."""
    return values if len(values) else np.broadcast_to(np.nan, event_count)


def concatenate_values(arrays: Sequence[Values], event_counts: Sequence[int]) -> Values:
    """Return the values of consecutive batches, which have `event_counts` events."""
    if not any(map(len, arrays)):
        return NO_VALUES
    return np.concatenate(list(map(expand_values, arrays, event_counts, strict=True)))


def insert_value_rows(rows: Words, values: Values) -> Words:
    """Return the (item key, stamp, user key) `rows` with a (value bits, marker, user key) row for each value."""
    indices = np.flatnonzero(~np.isnan(values))
    if not len(indices):
        return rows
    value_rows = rows[indices]
    value_rows[:, 0] = values[indices].view(np.int64)
    value_rows[:, 1] = _VALUE_ROW_STAMP
    return np.insert(rows, indices + 1, value_rows, axis=0)


def split_value_rows(rows: Words) -> tuple[Words, Values]:
    """Return the arguments from which `insert_value_rows` made `rows`."""
    if not _has_value_rows(rows):
        return rows, NO_VALUES
    is_value_row = rows[:, 1] == _VALUE_ROW_STAMP
    indices = np.flatnonzero(is_value_row)
    values = np.full(len(rows), np.nan)
    values[indices - 1] = rows[indices, 0].view(np.float64)
    return rows[~is_value_row], values[~is_value_row]


@compile_kernel(types.Array(types.int64, 2, "A", readonly=True), nogil=True)
def _has_value_rows(rows: Words) -> bool:
    has_value_rows = False
    for index in range(len(rows)):
        has_value_rows |= rows[index, 1] == _VALUE_ROW_STAMP
    return has_value_rows


@compile_kernel(INT64_ARRAY, INT64_ARRAY, FLOAT64_ARRAY)
def match_values(events: Words, sources: Words, source_values: Values) -> Values:
    """Return the value that `sources` give each of `events`. Both hold flattened (item key, stamp) pairs.

    If deliveries of one event disagree, the greatest value is kept, whatever their order. An undone event has none.
    """
    indices = create_hash_table(len(events) // 2)
    for index in range(len(events) // 2):
        stamp = events[2 * index + 1]
        if not stamp & UNDONE:
            set_value(indices, events[2 * index] ^ mix_bits(stamp & ~FLAG_MASK), index + 1)
    values = np.full(len(events) // 2, np.nan)
    has_values = False
    for source, value in enumerate(source_values):
        index = get_value(indices, sources[2 * source] ^ mix_bits(sources[2 * source + 1] & ~FLAG_MASK)) - 1
        if index >= 0 and not np.isnan(value) and not value <= values[index]:
            values[index] = value + 0.0  # converts -0.0, which compares equal to 0.0
            has_values = True
    return values if has_values else values[:0]
