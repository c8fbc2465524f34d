"""A bounded cache of neighbour lists, with keys converted to rows or groups, and the kernel that aggregates them."""

from typing import Any

import numpy as np
from numba import types

from feedloom.index.key_index import KeyIndex
from feedloom.kernels.arrays import allocate_aligned, to_int32_array
from feedloom.kernels.hash_table import create_index_set, find_or_insert, get_value
from feedloom.kernels.jit import compile_kernel, make_record_array_type
from feedloom.kernels.simd import prefetch_element
from feedloom.kernels.types import (
    FLOAT64_ARRAY,
    HASH_TABLE,
    INT,
    INT32_ARRAY,
    INT64_ARRAY,
    HashTable,
    Indices,
    Offsets,
    Scores,
)
from feedloom.storage.generations import NEIGHBOUR_DTYPE

CAPACITY = 1 << 22  # neighbours, at 8 bytes each
MAX_LIST_LENGTH = 1000
# The names of the built-in neighbour artifacts. They are short because each stored list's hash field ends with one.
ITEM_INDEX = "i"
AUTHOR_INDEX = "a"
NEXT_INDEX = "n"
_ENTRY_DTYPE = np.dtype([("neighbour", "i4"), ("score", "f4")])
_SPANS = types.int32[:, ::1]
_ENTRIES = make_record_array_type(_ENTRY_DTYPE)
_STORED_ENTRIES = make_record_array_type(NEIGHBOUR_DTYPE, readonly=True)
NEIGHBOUR_LISTS = types.Tuple([_SPANS, _ENTRIES])


class NeighbourCache:
    """The list of `seed` is `entries[spans[seed, 0] : spans[seed, 1]]`. A start of 0 means that it is not cached."""

    def __init__(self, key_index: KeyIndex, capacity: int) -> None:
        seed_count = len(key_index.keys)
        self._key_index = key_index
        self._spans = allocate_aligned(2 * seed_count + 2, np.int32).reshape(-1, 2)
        self._spans[-1, 0] = 1  # the extra span holds the start of the next list
        self._entries = allocate_aligned(min(capacity, seed_count * MAX_LIST_LENGTH), _ENTRY_DTYPE)
        self.lists = self._spans, self._entries  # of type NEIGHBOUR_LISTS
        self.read_count = 0  # neighbours passed to `add_lists`, including those that the catalogue lacks
        self.is_complete = False  # whether every list of the index is cached

    def find_missing(self, seeds: Indices) -> Indices:
        """Return the valid `seeds` whose lists are not cached."""
        return _find_missing(self._spans, to_int32_array(seeds))

    def add_lists(self, seeds: Indices, lists: list[bytes]) -> bool:
        """Cache one packed list for each seed. Returns False, and caches none, if they do not fit."""
        lengths = np.array([len(packed) // NEIGHBOUR_DTYPE.itemsize for packed in lists], np.int64)
        stored = np.frombuffer(b"".join(lists), NEIGHBOUR_DTYPE)
        self.read_count += len(stored)
        return _add_lists(self._spans, self._entries, self._key_index.table, seeds, lengths, stored)


@compile_kernel(_SPANS, INT32_ARRAY, checked=False)
def _find_missing(spans: Any, seeds: Indices) -> Indices:
    missing = np.empty(len(seeds), np.int32)
    missing_count = 0
    for seed in seeds:
        if 0 <= seed < len(spans) - 1 and spans[seed, 0] == 0:
            missing[missing_count] = seed
            missing_count += 1
    return missing[:missing_count]


@compile_kernel(_SPANS, _ENTRIES, HASH_TABLE, INT32_ARRAY, INT64_ARRAY, _STORED_ENTRIES)
def _add_lists(spans: Any, entries: Any, key_table: HashTable, seeds: Indices, lengths: Offsets, stored: Any) -> bool:
    write_position = spans[-1, 0]
    if write_position + len(stored) > len(entries):
        return False
    for entry in stored:
        prefetch_element(key_table, 2 * (entry.key & len(key_table) - 1))
    read_position = 0
    for i, seed in enumerate(seeds):
        spans[seed, 0] = write_position
        for entry in stored[read_position : read_position + lengths[i]]:
            neighbour = get_value(key_table, entry.key) - 1
            if neighbour >= 0:
                entries[write_position].neighbour = neighbour
                entries[write_position].score = entry.score
                write_position += 1
        spans[seed, 1] = write_position
        read_position += lengths[i]
    spans[-1, 0] = write_position
    return True


@compile_kernel(NEIGHBOUR_LISTS, INT32_ARRAY, FLOAT64_ARRAY, INT, INT32_ARRAY)
def aggregate_neighbours(
    lists: Any, seeds: Indices, seed_weights: Scores, max_length: int, excluded: Indices
) -> tuple[Indices, Scores]:
    """Sum `seed weight * similarity` over the first `max_length` neighbours of each seed.

    Returns the distinct neighbours that are not in `excluded`, and their sums.
    """
    spans, entries = lists
    capacity = len(excluded) + 1
    for seed in seeds:
        if 0 <= seed < len(spans) - 1:
            capacity += min(spans[seed, 1] - spans[seed, 0], max_length)
            for offset in range(spans[seed, 0], spans[seed, 1], 8):  # 8 entries fill a cache line
                prefetch_element(entries, offset)
    hash_set = create_index_set(capacity)
    neighbours = np.empty(capacity, np.int32)
    scores = np.zeros(capacity)
    count = 0
    for index in excluded:
        if find_or_insert(hash_set, neighbours, count, index) == count:
            count += 1
    excluded_count = count
    for i in range(min(len(seeds), len(seed_weights))):
        if 0 <= seeds[i] < len(spans) - 1:
            start = spans[seeds[i], 0]
            for offset in range(start, min(spans[seeds[i], 1], start + max_length)):
                position = find_or_insert(hash_set, neighbours, count, entries[offset].neighbour)
                count += position == count  # branch-free: this loop runs for each neighbour of each feed
                scores[position] += seed_weights[i] * entries[offset].score
    return neighbours[excluded_count:count], scores[excluded_count:count]
