"""The numeric value of each attribute group, and each attribute's groups in order of value, for range filters.

A group is one value of one attribute, so its number never changes. An edit only moves the item to another group.
"""

from typing import NamedTuple

import numpy as np

from feedloom.kernels.jit import make_record_array_type
from feedloom.kernels.types import NO_ROWS, NO_SCORES, Floats, Groups, Records

GROUP_NUMBER_DTYPE = np.dtype([("attribute", "i8"), ("value", "f8")])  # `attribute` is 0 for a group with no number
GROUP_NUMBER_ARRAY = make_record_array_type(GROUP_NUMBER_DTYPE)
_MAX_RECENT_COUNT = 4096  # bounds the entries that one insertion copies


class _SortedRun(NamedTuple):
    values: Floats = NO_SCORES  # ascending
    groups: Groups = NO_ROWS

    def merge_run(self, other: _SortedRun) -> _SortedRun:
        positions = self.values.searchsorted(other.values)
        return _SortedRun(
            values=np.insert(self.values, positions, other.values),
            groups=np.insert(self.groups, positions, other.groups),
        )

    def get_groups(self, low: float, high: float) -> Groups:
        return self.groups[self.values.searchsorted(low) : self.values.searchsorted(high, "right")]


class NumberIndex:
    """Each attribute has a large sorted run and a small one of recent groups. Runs are replaced, never modified."""

    def __init__(self, group_capacity: int) -> None:
        self.group_numbers: Records = np.zeros(group_capacity, GROUP_NUMBER_DTYPE)
        self._runs: dict[int, tuple[_SortedRun, _SortedRun]] = {}  # by attribute key

    def add_groups(self, groups: Groups, numbers: Records) -> None:
        """Index `groups`, whose entries of `item_records.NUMBER` are `numbers`. Known groups and -1 are skipped."""
        is_new = (groups >= 0) & (self.group_numbers["attribute"][groups] == 0)
        if not is_new.any():
            return
        groups, first_indices = np.unique(groups[is_new], return_index=True)
        numbers = numbers[is_new][first_indices]
        attribute_keys = numbers["attribute"]
        order = np.lexsort((numbers["value"], attribute_keys))
        for indices in np.split(order, np.flatnonzero(np.diff(attribute_keys[order])) + 1):
            self._add_run(int(attribute_keys[indices[0]]), _SortedRun(numbers["value"][indices], groups[indices]))
        self.group_numbers["value"][groups] = numbers["value"]
        self.group_numbers["attribute"][groups] = attribute_keys

    def find_groups(self, attribute_key: int, low: float, high: float, max_count: int) -> Groups | None:
        """Return the attribute's groups with a value from `low` to `high`, or None if there are over `max_count`."""
        if attribute_key not in self._runs:
            return NO_ROWS
        main_run, recent_run = self._runs[attribute_key]
        parts = main_run.get_groups(low, high), recent_run.get_groups(low, high)
        return np.concatenate(parts) if len(parts[0]) + len(parts[1]) <= max_count else None

    def _add_run(self, attribute_key: int, run: _SortedRun) -> None:
        main_run, recent_run = self._runs.get(attribute_key) or (_SortedRun(), _SortedRun())
        recent_run = recent_run.merge_run(run)
        if len(recent_run.groups) > _MAX_RECENT_COUNT:
            main_run = main_run.merge_run(recent_run)
            recent_run = _SortedRun()
        self._runs[attribute_key] = main_run, recent_run
