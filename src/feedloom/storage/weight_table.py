"""The weight of an event, from its type and its value."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numba import types

from feedloom.config.events import EventSettings, get_event_settings
from feedloom.kernels.hash_table import create_hash_table, find_slot, mix_bits
from feedloom.kernels.jit import compile_kernel, inline_kernel
from feedloom.kernels.types import FLOAT, FLOAT64_ARRAY, INT64_ARRAY, Floats, Keys, Mask, Stamps
from feedloom.storage.event_values import NO_VALUES, Values, get_event_value
from feedloom.storage.stamps import FIRST, TYPE_MASK, TYPE_SHIFT, compute_type_code, get_type_code, is_vote

WEIGHT_TABLE = types.Array(FLOAT, 2, "C", readonly=True)
# The columns of a weight table. The rest of a row holds flattened (value, weight) points.
WEIGHT, IS_ONCE, POINT_COUNT, _FIRST_POINT = range(4)


class EventWeights(NamedTuple):
    """Row i + 1 of `table` describes the type `codes[i]`. Row 0 is zero, and describes every other type."""

    codes: Keys
    table: Floats

    def mask_values(self, stamps: Stamps, values: Values) -> Values:
        """Return `values` without those that have no effect, because their type has no `weights_by_value`."""
        if not len(values):
            return NO_VALUES
        has_points = np.isin(stamps >> TYPE_SHIFT & TYPE_MASK, self.codes[self.table[1:, POINT_COUNT] > 0])
        return np.where(has_points, values, np.nan) if has_points.any() else NO_VALUES

    def compute_weights(self, stamps: Stamps, values: Values) -> Floats:
        """Return the weight of each event."""
        return _compute_weights(np.ascontiguousarray(stamps), values, self.codes, self.table)

    def compute_summary_weights(self, stamps: Stamps, values: Values) -> Floats:
        """Return the weight of each row of consecutive summaries, or 0 if another row of its type supersedes it."""
        stamps = np.ascontiguousarray(stamps)
        weights = self.compute_weights(stamps, values)
        if len(values):
            summary_indices = np.cumsum(stamps & FIRST)
            weights *= find_effective_events(stamps, summary_indices, values, self.codes, self.table)
        return weights


def encode_event_weights(entries: Mapping[str, float | EventSettings]) -> EventWeights:
    """Return the arrays for `entries`, which are those of `[events]`."""
    all_settings = [get_event_settings(entry) for entry in entries.values()]
    max_point_count = max((len(settings.weights_by_value) for settings in all_settings), default=0)
    table = np.zeros((len(entries) + 1, _FIRST_POINT + 2 * max_point_count))
    for row, settings in zip(table[1:], all_settings, strict=True):
        points = np.ravel(settings.weights_by_value)
        row[WEIGHT] = settings.weight
        row[IS_ONCE] = settings.is_counted_once
        row[POINT_COUNT] = len(settings.weights_by_value)
        row[_FIRST_POINT : _FIRST_POINT + len(points)] = points
    return EventWeights(codes=np.array([compute_type_code(name) for name in entries], np.int64), table=table)


@inline_kernel
def find_type_row(stamp: Any, codes: Any) -> Any:
    """Return the row of the weight table for the type of `stamp`."""
    row = 0
    for index in range(len(codes)):
        row = max(row, (index + 1) * (codes[index] == get_type_code(stamp)))  # branch-free: it runs for each event
    return np.uint64(row)


@inline_kernel
def interpolate_weight(table: Any, row: Any, value: Any) -> Any:
    """Return the weight of an event of the type in `row`. `value` is NaN if it has none."""
    if np.isnan(value) or table[row, POINT_COUNT] == 0:
        return table[row, WEIGHT]
    last_column = _FIRST_POINT + 2 * int(table[row, POINT_COUNT]) - 2
    column = _FIRST_POINT
    while column < last_column and table[row, column + 2] <= value:
        column += 2
    if column == last_column or value <= table[row, column]:
        return table[row, column + 1]
    fraction = (value - table[row, column]) / (table[row, column + 2] - table[row, column])
    return table[row, column + 1] + fraction * (table[row, column + 3] - table[row, column + 1])


@inline_kernel
def get_weight(stamp: Any, value: Any, codes: Any, table: Any) -> Any:
    """Return the weight of the event with `stamp` and `value`, or 0 if `codes` lacks its type."""
    return interpolate_weight(table, find_type_row(stamp, codes), value)


@compile_kernel(INT64_ARRAY, FLOAT64_ARRAY, INT64_ARRAY, WEIGHT_TABLE, nogil=True)
def _compute_weights(stamps: Stamps, values: Values, codes: Keys, table: Floats) -> Floats:
    weights = np.empty(len(stamps))
    for index, stamp in enumerate(stamps):
        weights[index] = get_weight(stamp, get_event_value(values, index), codes, table)
    return weights


@compile_kernel(INT64_ARRAY, INT64_ARRAY, FLOAT64_ARRAY, INT64_ARRAY, WEIGHT_TABLE, nogil=True)
def find_effective_events(stamps: Stamps, groups: Keys, values: Values, codes: Keys, table: Floats) -> Mask:
    """Mark one event of each type in each group: the latest whose value sets its weight, or else the first.

    `groups` identifies each event's user and item, and a group's `stamps` ascend. Every vote is marked, because votes
    replace each other by their own rule. An event with a negative stamp is skipped.
    """
    is_effective = np.zeros(len(stamps), np.bool_)
    selected = create_hash_table(len(stamps))  # (group, type code) -> 1 + the index of the marked event
    for index, stamp in enumerate(stamps):
        if stamp < 0:
            continue
        if not is_vote(stamp):
            key = mix_bits(mix_bits(groups[index]) + get_type_code(stamp))
            slot = find_slot(selected, key)
            if selected[slot, 1]:
                if np.isnan(get_event_value(values, index)) or not table[find_type_row(stamp, codes), POINT_COUNT]:
                    continue
                is_effective[selected[slot, 1] - 1] = False
            selected[slot, 0] = key
            selected[slot, 1] = index + 1
        is_effective[index] = True
    return is_effective
