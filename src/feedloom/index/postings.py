"""Sorted, growable posting lists that share one array. The catalogue and the basket index both use them.

A list is a record with the fields `start`, `count` and `capacity`; its entries are `postings[start : start + count]`.
A full list is relocated to the unused end of `postings`. Its old space is reclaimed only by rebuilding the index.
"""

from typing import Any

import numpy as np

from feedloom.kernels.arrays import copy_range
from feedloom.kernels.jit import inline_kernel
from feedloom.kernels.types import Counts, Indices, Records

GROWTH_FACTOR = 1.25  # an array's capacity, relative to its size when the index is built
MIN_SPARE_ENTRIES = 16384


def allocate_lists(lists: Records, indices: Indices, lengths: Counts) -> tuple[int, int]:
    """Set the `start` and `capacity` of `lists[indices]`, which will have `lengths` entries.

    Returns the number of entries allocated, and a length for `postings` that leaves space for relocations.
    """
    capacities = (lengths * GROWTH_FACTOR).astype(np.int64)
    lists["capacity"][indices] = capacities
    lists["start"][indices] = np.cumsum(capacities) - capacities
    allocated_count = int(capacities.sum())
    return allocated_count, int(allocated_count * 1.5) + MIN_SPARE_ENTRIES


@inline_kernel
def compute_relocation_size(posting_list: Any) -> Any:
    """Return how many unused entries of `postings` one insertion into `posting_list` requires."""
    return 2 * posting_list.count + 2 if posting_list.count == posting_list.capacity else 0


@inline_kernel
def relocate_if_full(postings: Any, posting_list: Any, allocated_count: Any) -> Any:
    """Move a full list to `postings[allocated_count:]`. Returns the new `allocated_count`."""
    capacity = compute_relocation_size(posting_list)
    if capacity:
        copy_range(postings, allocated_count, postings, posting_list.start, posting_list.count)
        posting_list.start = allocated_count
        posting_list.capacity = capacity
    return allocated_count + capacity


@inline_kernel
def insert_entry(postings: Any, posting_list: Any, position: Any, value: Any) -> Any:
    """Insert `value` at `position` of a list that is not full. Returns the number of entries shifted."""
    offset = posting_list.start + position
    stop = posting_list.start + posting_list.count
    for i in range(stop, offset, -1):
        postings[np.uint64(i)] = postings[np.uint64(i - 1)]
    postings[offset] = value
    posting_list.count += 1
    return stop - offset


@inline_kernel
def remove_entry(postings: Any, posting_list: Any, position: Any) -> Any:
    """Remove the entry at `position` of a list. Returns the number of entries shifted."""
    posting_list.count -= 1
    offset = posting_list.start + position
    stop = posting_list.start + posting_list.count
    for i in range(np.uint64(offset), np.uint64(stop)):
        postings[i] = postings[i + np.uint64(1)]
    return stop - offset
