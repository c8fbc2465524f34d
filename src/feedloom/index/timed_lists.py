"""Growable lists of (time, member) entries in one array. Each list ascends by time, and then by the member's key."""

from typing import Any, NamedTuple

import numpy as np
from numba import typeof
from numpy.typing import NDArray

from feedloom.index.postings import compute_relocation_size, relocate_if_full, remove_entry
from feedloom.kernels.jit import inline_kernel
from feedloom.kernels.types import Indices, Keys, Records

_SPAN_DTYPE = np.dtype([("start", "i4"), ("count", "i4"), ("capacity", "i4")])
_ENTRY_DTYPE = np.dtype([("time_ms", "i8"), ("member", "i4")])
_MIN_SPARE_ENTRIES = 4096
_MIN_KEY = -(1 << 63)


class TimedLists(NamedTuple):
    """List i is `entries[spans[i].start :][: spans[i].count]`. Offsets are indices into `entries`."""

    spans: Records
    entries: Records
    member_keys: Keys  # by member
    used_count: NDArray[np.int64]  # one element: the number of entries that belong, or once belonged, to a list


def create_timed_lists(list_indices: Indices, list_count: int, member_keys: Keys) -> TimedLists:
    """Return empty lists that can take one entry for each element of `list_indices`, and spare capacity."""
    capacities = np.bincount(list_indices, minlength=list_count)
    capacities += capacities // 4
    spans = np.zeros(list_count, _SPAN_DTYPE)
    spans["capacity"] = capacities
    spans["start"] = np.cumsum(capacities) - capacities
    used_count = int(capacities.sum())
    entries = np.zeros(2 * used_count + _MIN_SPARE_ENTRIES, _ENTRY_DTYPE)
    return TimedLists(spans=spans, entries=entries, member_keys=member_keys, used_count=np.array([used_count]))


TIMED_LISTS = typeof(create_timed_lists(np.zeros(0, np.int32), 0, np.zeros(0, np.int64)))


@inline_kernel
def find_offset(lists: Any, index: Any, time_ms: Any, key: Any) -> Any:
    """Return the offset after the entries of list `index` that precede (`time_ms`, `key`)."""
    low = np.int64(lists.spans[index].start)
    high = low + lists.spans[index].count
    middle = high - 1  # the usual result is the end of the list
    while low < high:
        entry = lists.entries[middle]
        if entry.time_ms < time_ms or (entry.time_ms == time_ms and lists.member_keys[entry.member] < key):
            low = middle + 1
        else:
            high = middle
        middle = (low + high) // 2
    return low


@inline_kernel
def find_time_range(lists: Any, index: Any, after_ms: Any, until_ms: Any) -> Any:
    """Return the start and stop offsets of the entries of list `index` with `after_ms < time_ms <= until_ms`."""
    start = np.int64(lists.spans[index].start)
    stop = find_offset(lists, index, until_ms + 1, _MIN_KEY)
    if start < stop and lists.entries[start].time_ms <= after_ms:
        start = min(find_offset(lists, index, after_ms + 1, _MIN_KEY), stop)
    return start, stop


@inline_kernel
def reserve_entry(lists: Any, index: Any) -> Any:
    """Make list `index` able to take one more entry, by moving it if necessary. Returns False if `entries` is full."""
    span = lists.spans[index]
    if lists.used_count[0] + compute_relocation_size(span) > len(lists.entries):
        return False
    lists.used_count[0] = relocate_if_full(lists.entries, span, lists.used_count[0])
    return True


@inline_kernel
def insert_entry(lists: Any, index: Any, time_ms: Any, member: Any) -> None:
    """Insert an entry into list `index`, after a successful `reserve_entry`."""
    span = lists.spans[index]
    offset = find_offset(lists, index, time_ms, lists.member_keys[member])
    for target in range(span.start + span.count, offset, -1):
        lists.entries[target] = lists.entries[target - 1]
    lists.entries[offset].time_ms = time_ms
    lists.entries[offset].member = member
    span.count += 1


@inline_kernel
def delete_entry(lists: Any, index: Any, offset: Any) -> None:
    """Delete the entry at `offset`, which is in list `index`."""
    span = lists.spans[index]
    remove_entry(lists.entries, span, offset - span.start)
