"""Two hash tables with open addressing and linear probing. Their slot counts are powers of two, and they never resize.

A *hash table* maps 64-bit hashes to non-zero int64 values. It has shape (slot_count, 2), and each row is a (key, value)
pair; the value 0 marks a free slot. An *index set* assigns consecutive positions to small integers, such as rows or
groups. Each of its slots holds 1 + a position in a separate `members` array, or 0 if it is free.

Unsigned indices spare numba's test for a negative index.
"""

from typing import Any

import numpy as np
from numba import types

from feedloom.kernels.jit import compile_kernel, inline_kernel
from feedloom.kernels.simd import prefetch_element
from feedloom.kernels.types import INT, STRIDED_INT64_ARRAY, HashTable, Indices, Keys

GOLDEN_RATIO_64 = -0x61C8864680B583EB  # 2^64 / φ, as an int64
_MAX_PREFETCH_COUNT = 256


@inline_kernel
def mix_bits(value: Any) -> Any:
    """Return the SplitMix64 finaliser of `value`, as an int64. Every input bit affects every output bit."""
    bits = np.uint64(value)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(bits ^ (bits >> np.uint64(31)))


@compile_kernel(INT)
def compute_slot_count(entry_count: int) -> int:
    """Return the smallest power of two, at least 8, that holds `entry_count` entries at a load factor of 0.5."""
    slot_count = 8
    while slot_count < 2 * entry_count:
        slot_count *= 2
    return slot_count


@compile_kernel(INT)
def create_hash_table(max_entry_count: int) -> HashTable:
    """Return an empty hash table whose load factor stays at or below 0.5."""
    return np.zeros((compute_slot_count(max_entry_count), 2), np.int64)


@compile_kernel(INT)
def create_index_set(max_member_count: int) -> Indices:
    """Return an empty index set whose load factor stays at or below 0.25."""
    return np.zeros(2 * compute_slot_count(max_member_count), np.int32)


@inline_kernel
def _hash_member(member: Any) -> Any:
    """Return the 32-bit Fibonacci hash of `member`, as a uint64."""
    return np.uint64(member * GOLDEN_RATIO_64) >> np.uint64(32)


@inline_kernel
def find_or_insert(index_set: Any, members: Any, member_count: Any, member: Any) -> Any:
    """Return the position of `member` in `members[:member_count]`, or append it and return `member_count`.

    The caller increments `member_count` after an append. `members[member_count]` is overwritten in both cases.
    """
    mask = np.uint64(len(index_set) - 1)
    slot = _hash_member(member) & mask
    members[member_count] = member  # a sentinel: one comparison ends the probe at a match or at a free slot
    while True:
        position = index_set[slot] - 1 if index_set[slot] else member_count
        if members[np.uint64(position)] == member:
            index_set[slot] = position + 1
            return position
        slot = (slot + np.uint64(1)) & mask


@inline_kernel
def find_member(index_set: Any, members: Any, member: Any) -> Any:
    """Return the position that `find_or_insert` assigned to `member`, or -1."""
    mask = np.uint64(len(index_set) - 1)
    slot = _hash_member(member) & mask
    while index_set[slot] and members[index_set[slot] - 1] != member:
        slot = (slot + np.uint64(1)) & mask
    return index_set[slot] - 1


@inline_kernel
def contains_member(index_set: Any, members: Any, member: Any) -> Any:
    """Return whether `find_or_insert` has inserted `member`."""
    return find_member(index_set, members, member) >= 0


@inline_kernel
def find_slot(table: Any, key: Any) -> Any:
    """Return the slot that holds `key`, or else the free slot where it would be inserted."""
    mask = np.uint64(len(table) - 1)
    slot = np.uint64(key) & mask
    while (table[slot, 1] != 0) & (table[slot, 0] != key):  # `&` saves a branch for each row of a feed
        slot = (slot + np.uint64(1)) & mask
    return slot


@inline_kernel
def get_value(table: Any, key: Any) -> Any:
    """Return the value of `key`, or 0 if it is absent."""
    return table[find_slot(table, key), 1]


@inline_kernel
def set_value(table: Any, key: Any, value: Any) -> None:
    """Insert `key` with the non-zero `value`, or replace its value."""
    slot = find_slot(table, key)
    table[slot, 0] = key
    table[slot, 1] = value


@inline_kernel
def assign_index(table: Any, key: Any, next_index: Any) -> Any:
    """Return the index assigned to `key`. An absent key is assigned `next_index`. The table stores index + 1."""
    slot = find_slot(table, key)
    if table[slot, 1] == 0:
        table[slot, 0] = key
        table[slot, 1] = next_index + 1
    return table[slot, 1] - 1


@compile_kernel(types.Array(INT, 2, "C", readonly=True), STRIDED_INT64_ARRAY, checked=False)
def find_indices(table: HashTable, keys: Keys) -> Indices:
    """Return the index that `assign_index` assigned to each of `keys`, or -1 for an absent key."""
    indices = np.empty(len(keys), np.int32)
    for key in keys[:_MAX_PREFETCH_COUNT]:
        prefetch_element(table, 2 * (key & (len(table) - 1)))
    for i in range(len(keys)):
        indices[i] = get_value(table, keys[i]) - 1
    return indices
