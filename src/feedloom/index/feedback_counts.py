"""Served, impression, trial and engagement counts, by catalogue row and by position.

All sums are integers, and examination weights change only with the generation. So the counts do not depend on the order
in which a process reads the logs.
"""

import numpy as np
from numba import types
from numpy.typing import NDArray

from feedloom.index.catalogue import Catalogue
from feedloom.index.feedback_caps import FeedbackCaps
from feedloom.kernels.hash_table import assign_index, create_hash_table, get_value
from feedloom.kernels.jit import compile_kernel
from feedloom.kernels.types import HASH_TABLE, INT64_ARRAY, NO_KEYS, Floats, Keys, Words
from feedloom.storage.array_encoding import Arrays
from feedloom.storage.feedback_rows import (
    ENGAGED,
    EXPOSURE_MODES,
    IMPRESSED,
    KIND_MASK,
    POSITION_COUNT,
    ROW_TABLE,
    SERVED,
    SLOT_COUNT,
    SLOT_MASK,
    SLOT_SHIFT,
    SURPLUS,
    TRIAL,
    RowTable,
    count_rows,
    get_slot,
)

FEEDBACK_ARRAYS = ":feedback"  # the name of a generation's counts; no artifact's name has a colon
# The columns of an ItemCounts. The first two include rows that have expired.
SERVED_COLUMN = 0
IMPRESSION_COLUMN = 1
TRIAL_COLUMN = 2
ENGAGED_COLUMN = 3
EXAMINATION_COLUMN = 4  # the sum of the trials' examination weights, times EXAMINATION_SCALE
SURPLUS_COLUMN = 5  # those of the engaged trials that do not count in the author's rate
COLUMN_COUNT = 6
EXAMINATION_SCALE = 1024
CODE_MASK = KIND_MASK | SLOT_MASK | SURPLUS  # the bits of a stamp that the counts depend on
_PRIOR_ENGAGEMENTS = 20.0  # the strength of the prior of an examination weight
_AVERAGE_POSITION = 7.0  # of a served item, where the prior weight is 1

ItemCounts = NDArray[np.int64]  # shape (item count, COLUMN_COUNT)
SlotCounts = NDArray[np.int64]  # shape (2, SLOT_COUNT): trials and engaged trials
_WRITABLE_MATRIX = types.int64[:, ::1]


def compute_examination_weights(slot_counts: SlotCounts) -> Words:
    """Return each slot's engagement rate over the site's, smoothed, and multiplied by EXAMINATION_SCALE.

    The prior is 1 for an impression, which was on screen. For a served item it falls with the root of the position.
    """
    trials, engaged = slot_counts
    prior = np.tile((np.maximum(np.arange(POSITION_COUNT), 1) / _AVERAGE_POSITION) ** -0.5, len(EXPOSURE_MODES))
    prior[:POSITION_COUNT] = 1
    expected = trials * (engaged.sum() / max(trials.sum(), 1))
    weights = (engaged + _PRIOR_ENGAGEMENTS) / (expected + _PRIOR_ENGAGEMENTS / prior)
    scaled_weights: Words = np.maximum(np.rint(weights * EXAMINATION_SCALE), 1).astype(np.int64)
    return scaled_weights


def count_slots(sums: Words) -> SlotCounts:
    """Return the counts by slot in `sums`, a result of `count_rows` with CODE_MASK."""
    _, codes, counts = sums
    slots = (codes & SLOT_MASK) >> SLOT_SHIFT
    return np.array(
        [np.bincount(slots, counts * (codes & flag != 0), SLOT_COUNT) for flag in (TRIAL, ENGAGED)], np.int64
    )


@compile_kernel(ROW_TABLE, INT64_ARRAY)
def count_items(sums: Words, examination_weights: Words) -> tuple[Keys, ItemCounts]:
    """Return the distinct keys of `sums`, a result of `count_rows` with CODE_MASK, and their counts."""
    indices = create_hash_table(sums.shape[1])
    keys = np.empty(sums.shape[1], np.int64)
    counts = np.zeros((sums.shape[1], COLUMN_COUNT), np.int64)
    size = 0
    for i in range(sums.shape[1]):
        index = assign_index(indices, sums[0, i], size)
        size += index == size
        keys[index] = sums[0, i]
        code = sums[1, i]
        count = sums[2, i]
        counts[index, SERVED_COLUMN] += count * (code & SERVED != 0)
        counts[index, IMPRESSION_COLUMN] += count * (code & IMPRESSED != 0)
        counts[index, ENGAGED_COLUMN] += count * (code & ENGAGED != 0)
        counts[index, SURPLUS_COLUMN] += count * (code & SURPLUS != 0)
        if code & TRIAL:
            counts[index, TRIAL_COLUMN] += count
            counts[index, EXAMINATION_COLUMN] += count * examination_weights[get_slot(code)]
    return keys[:size], counts[:size]


def merge_counts(keys: Keys, counts: ItemCounts) -> tuple[Keys, ItemCounts]:
    """Return the distinct `keys` in ascending order, and the sum of each one's `counts`."""
    distinct_keys, indices = np.unique(keys, return_inverse=True)
    sums = np.zeros((len(distinct_keys), COLUMN_COUNT), np.int64)
    np.add.at(sums, indices, counts)
    return distinct_keys, sums


class FeedbackCounts:
    """The counts of one generation and of the log entries since, for the rows of `catalogue`. Readers take no lock."""

    def __init__(
        self, catalogue: Catalogue, examination_weights: Words, slot_counts: SlotCounts, caps: FeedbackCaps
    ) -> None:
        self.catalogue = catalogue
        self._caps = caps
        self.counts: ItemCounts = np.zeros((len(catalogue.items), COLUMN_COUNT), np.int64)  # by row
        self.examination_weights = examination_weights  # by slot
        self.slot_counts = slot_counts
        self.totals: list[int] = slot_counts.sum(axis=1).tolist()  # of trials and of engaged trials
        self.version = 0  # increases with each change, so that derived values can be cached
        self._unmatched: tuple[Keys, ItemCounts] = NO_KEYS, self.counts[:0]  # of keys that have no row yet
        self._matched_row_count = len(catalogue.row_index)

    @classmethod
    def from_arrays(cls, catalogue: Catalogue, arrays: Arrays | None) -> FeedbackCounts:
        """Return the counts in a generation's `arrays`, which is None if it has none."""
        slot_counts = np.zeros((2, SLOT_COUNT), np.int64)
        if arrays is not None:
            slot_counts[:, arrays["slots"]] = arrays["slot_counts"]
        feedback = cls(catalogue, compute_examination_weights(slot_counts), slot_counts, FeedbackCaps())
        if arrays is not None:
            feedback._add_counts(arrays["keys"], arrays["counts"])
        return feedback

    def get_position_rates(self, exposure_mode: str) -> tuple[Words, Floats]:
        """Return the trial count and the engagement rate, or NaN, by position from 1. Index 0 is for no position."""
        start = EXPOSURE_MODES.index(exposure_mode) * POSITION_COUNT
        trials, engaged = self.slot_counts[:, start : start + POSITION_COUNT]
        return trials, engaged / np.where(trials > 0, trials, np.nan)

    def get_counts(self, keys: Keys) -> ItemCounts:
        """Return the counts of `keys`, whether or not they are in the catalogue."""
        unmatched_keys, unmatched_counts = self._unmatched
        rows = self.catalogue.row_index.find(keys)
        counts: ItemCounts = self.counts[rows] * (rows >= 0)[:, None]
        is_unmatched = np.isin(keys, unmatched_keys)
        counts[is_unmatched] += unmatched_counts[unmatched_keys.searchsorted(keys[is_unmatched])]
        return counts

    def match_new_items(self) -> None:
        """Move the counts of keys that had no row to the rows that the catalogue has gained, and apply new authors."""
        row_count = len(self.catalogue.row_index)
        if len(self._unmatched[0]) and row_count != self._matched_row_count:
            unmatched = self._unmatched
            self._unmatched = NO_KEYS, self.counts[:0]
            self._add_counts(*unmatched)
        self._matched_row_count = row_count
        self._count_rows(self._caps.correct_deferred_rows(self.catalogue))

    def add_rows(self, rows: RowTable) -> None:
        """Count the feedback `rows` of logs, after `match_new_items`. Their shards are their partitions."""
        self.match_new_items()
        self._count_rows(self._caps.cap_rows(rows, self.catalogue))

    def copy_for_catalogue(self, catalogue: Catalogue) -> FeedbackCounts:
        """Return the same counts, by the rows of `catalogue`."""
        feedback = FeedbackCounts(catalogue, self.examination_weights, self.slot_counts.copy(), self._caps)
        rows = np.flatnonzero(self.counts.any(axis=1))
        feedback._add_counts(self.catalogue.row_index.keys[rows], self.counts[rows])
        feedback._add_counts(*self._unmatched)
        return feedback

    def _count_rows(self, rows: RowTable) -> None:
        if len(rows):
            sums = count_rows(rows, CODE_MASK)
            self.slot_counts += count_slots(sums)
            self.totals = self.slot_counts.sum(axis=1).tolist()
            self._add_counts(*count_items(sums, self.examination_weights))

    def _add_counts(self, keys: Keys, counts: ItemCounts) -> None:
        unmatched_indices = _add_by_key(self.counts, self.catalogue.row_index.table, keys, counts)
        if len(unmatched_indices):
            self._unmatched = merge_counts(
                np.concatenate([self._unmatched[0], keys[unmatched_indices]]),
                np.concatenate([self._unmatched[1], counts[unmatched_indices]]),
            )
        self.version += 1


@compile_kernel(_WRITABLE_MATRIX, HASH_TABLE, INT64_ARRAY, ROW_TABLE)
def _add_by_key(target: ItemCounts, row_table: Words, keys: Keys, counts: ItemCounts) -> Words:
    """Add `counts` to the rows of `target` that `keys` have. Returns the indices of the keys that have no row."""
    unmatched_indices = np.empty(len(keys), np.int64)
    unmatched_count = 0
    for i in range(len(keys)):
        row = get_value(row_table, keys[i]) - 1
        if row < 0:
            unmatched_indices[unmatched_count] = i
            unmatched_count += 1
        else:
            for column in range(COLUMN_COUNT):
                target[row, column] += counts[i, column]
    return unmatched_indices[:unmatched_count]
