"""Quickselect and partial quicksort of one row's candidates, with branchless partitioning.

A candidate is one int64 sort key: its float32 score in the upper half and its item index in the lower. Positive floats
have the same order as their bit patterns, so a larger key ranks higher, ties included. A row's keys are distinct.
"""

from typing import Any

import numpy as np
from numba import uint64
from numpy.typing import NDArray

from feedloom.kernels.jit import inline_kernel
from feedloom.kernels.simd import bitcast_to_float32, bitcast_to_int32
from feedloom.similarity.types import ItemIndices, Similarities, SortKeys

type SortStack = NDArray[np.int64]  # the start and stop of each range that is not yet sorted

MAX_RANK_SORT_SIZE = 48  # a range up to this size is sorted by counting larger keys, which vectorises
STACK_SIZE = 128


@inline_kernel
def pack_sort_key(score: float, item: int) -> Any:
    """Return the sort key of `item`, with `score` rounded to float32."""
    return (np.int64(bitcast_to_int32(np.float32(score))) << 32) | item


@inline_kernel
def unpack_score(key: Any) -> Any:
    """Return the float32 score of a sort key."""
    return bitcast_to_float32(np.int32(key >> 32))


@inline_kernel
def _partition_keys(keys: SortKeys, start: int, stop: int) -> int:
    """Partition `keys[start:stop]` around a median-of-three pivot, larger keys first. Returns the pivot's index."""
    last = uint64(stop - 1)
    quarter = (stop - start) >> 2
    left = uint64(start + quarter)
    middle = uint64((start + stop) >> 1)
    right = uint64(stop - 1 - quarter)
    left_key = keys[left]
    middle_key = keys[middle]
    pivot = max(min(left_key, middle_key), min(max(left_key, middle_key), keys[right]))
    keys[left if pivot == left_key else middle if pivot == middle_key else right] = keys[last]
    boundary = uint64(start)
    for i in range(uint64(start), last):
        key = keys[i]
        keys[i] = keys[boundary]
        keys[boundary] = key
        boundary += uint64(key > pivot)
    keys[last] = keys[boundary]
    keys[boundary] = pivot
    return int(np.int64(boundary))


@inline_kernel
def select_top_keys(keys: SortKeys, key_count: int, k: int) -> tuple[int, int]:
    """Move the largest of `keys[:key_count]` to the front: `k` of them, or up to a quarter more.

    Returns how many were selected, and the smallest of them.
    """
    start = 0
    stop = key_count
    while True:
        pivot_index = _partition_keys(keys, start, stop)
        if pivot_index + 1 < k:
            start = pivot_index + 1
        elif pivot_index >= k + (k >> 2):
            stop = pivot_index
        else:
            return pivot_index + 1, keys[pivot_index]


@inline_kernel
def write_top_k(
    keys: SortKeys, key_count: int, k: int, stack: SortStack, items: ItemIndices, scores: Similarities
) -> None:
    """Unpack the `k` largest of `keys[:key_count]` into `items` and `scores`, in descending order. Reorders `keys`."""
    start = 0
    stop = key_count
    stack_size = 0
    while True:
        if start < k and stop - start > MAX_RANK_SORT_SIZE:
            pivot_index = _partition_keys(keys, start, stop)
            if pivot_index < k:
                items[pivot_index] = np.int32(keys[pivot_index])
                scores[pivot_index] = unpack_score(keys[pivot_index])
            # Push the longer range, so that the stack's depth is logarithmic.
            if pivot_index - start < stop - pivot_index:
                stack[stack_size] = pivot_index + 1
                stack[stack_size + 1] = stop
                stop = pivot_index
            else:
                stack[stack_size] = start
                stack[stack_size + 1] = pivot_index
                start = pivot_index + 1
            stack_size += 2
            continue
        if start < k:
            for i in range(uint64(start), uint64(stop)):
                key = keys[i]
                rank = start
                for other in range(uint64(start), uint64(stop)):
                    rank += keys[other] > key
                if rank < k:
                    items[uint64(rank)] = np.int32(key)
                    scores[uint64(rank)] = unpack_score(key)
        if stack_size == 0:
            return
        stack_size -= 2
        start = stack[stack_size]
        stop = stack[stack_size + 1]
