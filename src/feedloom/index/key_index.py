"""Maps 64-bit keys to this process's dense indices, such as rows and groups."""

from typing import Any

import numpy as np
from numba import types

from feedloom.index.validation import parse_keys
from feedloom.kernels.arrays import allocate_aligned
from feedloom.kernels.hash_table import assign_index, compute_slot_count, find_indices, get_value
from feedloom.kernels.jit import compile_kernel
from feedloom.kernels.types import HASH_TABLE, INT64_ARRAY, Indices, Keys

KEY_INDEX_ARRAYS = types.Tuple([HASH_TABLE, types.int64[::1], types.int64[::1]])  # the type of `KeyIndex.arrays`


class CapacityError(Exception):
    """A change does not fit the preallocated arrays. They remain consistent, and the caller makes a larger copy."""


class KeyIndex:
    """Assigns the indices 0, 1, 2, ... to keys in insertion order, up to `len(keys) + spare_capacity` keys."""

    def __init__(self, keys: Keys, spare_capacity: int) -> None:
        capacity = len(keys) + spare_capacity
        self.table = allocate_aligned(2 * compute_slot_count(capacity), np.int64).reshape(-1, 2)  # key, index + 1
        self.keys = allocate_aligned(capacity, np.int64)  # by index
        self._key_count = np.zeros(1, np.int64)  # an array, so that kernels can update it
        self.arrays = self.table, self.keys, self._key_count
        self.add(keys)

    def __len__(self) -> int:
        return int(self._key_count[0])

    def find(self, keys: Keys) -> Indices:
        """Return the index of each key, or -1."""
        return find_indices(self.table, parse_keys(keys, "keys"))

    def add(self, keys: Keys) -> Indices:
        """Return the index of each key, inserting new keys. Raises CapacityError if one does not fit."""
        indices = assign_indices(self.arrays, keys)
        if len(indices) < len(keys):
            raise CapacityError
        return indices


@compile_kernel(KEY_INDEX_ARRAYS, INT64_ARRAY)
def assign_indices(key_index: Any, keys: Keys) -> Indices:
    """Return the index of each key, inserting new keys. The result ends before the first key that does not fit."""
    table, indexed_keys, key_count = key_index
    indices = np.empty(len(keys), np.int32)
    for i in range(len(keys)):
        if key_count[0] == len(indexed_keys) and get_value(table, keys[i]) == 0:
            return indices[:i]
        indices[i] = assign_index(table, keys[i], key_count[0])
        if indices[i] == key_count[0]:
            indexed_keys[key_count[0]] = keys[i]
            key_count[0] += 1
    return indices
