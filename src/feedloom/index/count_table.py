"""Event counts by item, type and time, as parallel arrays."""

import math
from typing import Any, NamedTuple

import numpy as np

from feedloom.kernels.jit import compile_kernel
from feedloom.kernels.types import FLOAT, INT64_ARRAY, NO_KEYS, NO_ROWS, Counts, Rows, Stamps
from feedloom.storage.event_values import (
    NO_VALUES,
    Values,
    concatenate_values,
    select_values,
)
from feedloom.storage.stamps import TIME_SHIFT, UNDONE

NEGATED = UNDONE  # in a counter entry's stamp: the entry subtracts its type's weight


class CountTable(NamedTuple):
    """Counter entries; see `index.contributions`. A negative count retracts an entry."""

    rows: Rows = NO_ROWS
    stamps: Stamps = NO_KEYS
    counts: Counts = NO_ROWS
    users: Rows = NO_ROWS  # the low 32 bits of the user key, or 0 for a sum over users
    starts: Stamps = NO_KEYS  # the stamp of a future-dated vote or value before which the entry does not apply, or 0
    values: Values = NO_VALUES  # only those that set a weight

    def select_entries(self, selector: Any) -> CountTable:
        """Return the entries that a mask or an index array selects."""
        return CountTable(
            rows=self.rows[selector],
            stamps=self.stamps[selector],
            counts=self.counts[selector],
            users=self.users[selector],
            starts=self.starts[selector],
            values=select_values(self.values, selector),
        )

    def sort_by_row(self) -> CountTable:
        """Return the entries stably sorted by row."""
        if len(self.rows) < 2:
            return self
        packed = self.rows.astype(np.int64) << 32 | np.arange(len(self.rows))  # sorts faster than a stable argsort
        return self.select_entries(np.sort(packed) & 0xFFFFFFFF)

    def select_rows(self, rows: Rows) -> CountTable:
        """Return the entries of the distinct `rows`. The table must be sorted by row."""
        offsets = self.rows.searchsorted(rows)
        lengths = self.rows.searchsorted(rows, "right") - offsets
        output_offsets = np.cumsum(lengths) - lengths
        return self.select_entries(np.arange(lengths.sum()) + np.repeat(offsets - output_offsets, lengths))


def concatenate_tables(tables: list[CountTable]) -> CountTable:
    """Return the entries of all `tables`, in order."""
    tables = [table for table in tables if len(table.rows)] or [CountTable()]
    if len(tables) == 1:
        return tables[0]
    *columns, value_arrays = zip(*tables, strict=True)
    values = concatenate_values(value_arrays, [len(table.rows) for table in tables])
    return CountTable._make([*map(np.concatenate, columns), values])


@compile_kernel(INT64_ARRAY, FLOAT)
def bucket_timestamps(stamps: Stamps, build_time: float) -> Stamps:
    """Return `stamps` with each time rounded to the middle of its bucket.

    A bucket's width is at most 1/32 of its age at `build_time`, which is in Unix seconds. It does not depend on the
    current time, so an undo falls in the same bucket as its event.
    """
    bucketed = np.empty(len(stamps), np.int64)
    for i, stamp in enumerate(stamps):
        time_ms = stamp >> TIME_SHIFT
        age_ms = max(build_time * 1000 - time_ms, 1.0)
        width_ms = 1 << max(math.frexp(age_ms)[1] - 6, 0)
        middle_ms = (time_ms & -width_ms) + width_ms // 2
        bucketed[i] = middle_ms << TIME_SHIFT | stamp & ((1 << TIME_SHIFT) - 1)
    return bucketed


def sum_counts(items: Any, stamps: Stamps, counts: Counts, values: Values) -> tuple[Any, Stamps, Counts, Values]:
    """Sum `counts` by (item, stamp, value), and return the sorted non-zero sums. `items` holds rows or keys."""
    sort_keys = [values.view(np.int64), stamps, items] if len(values) else [stamps, items]
    order = np.lexsort(sort_keys)
    is_run_start = np.zeros(len(order), bool)
    is_run_start[:1] = True
    for sort_key in sort_keys:
        is_run_start[1:] |= np.diff(sort_key[order]) != 0
    run_starts = np.flatnonzero(is_run_start)
    sums = np.add.reduceat(counts[order], run_starts, dtype=np.int32)
    indices = order[run_starts[sums != 0]]
    return items[indices], stamps[indices], sums[sums != 0], select_values(values, indices)
