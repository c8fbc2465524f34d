"""Top-k selection: the partial sort that every stage uses.

Comparing the values directly would cost a branch misprediction at almost every step. So each value is packed into a
uint32 *sort key*: the high bits are its *digit* (the leading bits of its distance from the maximum), and the low
`index_bits` are its index. A sorting network orders the sort keys. As in an MSD radix sort, a long run of equal digits
is sorted again on its own range, and a final insertion sort orders the short runs.

Equal values are ordered by descending tie key. The tie key of value i is `tie_keys[tie_indices[i]]`, or `tie_keys[i]`
if `tie_indices` is empty.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedloom.kernels.jit import compile_kernel, inline_kernel
from feedloom.kernels.simd import count_leading_zeros
from feedloom.kernels.sorting_network import VECTOR_LENGTH, sort_uint32
from feedloom.kernels.types import (
    FLOAT64_ARRAY,
    INT,
    INT32_ARRAY,
    INT64_ARRAY,
    STRIDED_INT64_ARRAY,
    WRITABLE_INT32_ARRAY,
    Indices,
    Keys,
    Scores,
)

_Integers = NDArray[np.int64]

_MAX_INSERTION_SORT_LENGTH = 8
_BUCKET_COUNT = 256
_BUCKET_SHIFT = np.uint32(24)  # a sort key's bucket is its highest byte


@inline_kernel
def _get_tie_key(tie_keys: Any, tie_indices: Any, index: Any) -> Any:
    return tie_keys[np.uint32(tie_indices[np.uint32(index)] if len(tie_indices) else index)]


@inline_kernel
def _get_bit_length(value: Any) -> Any:
    return np.uint64(64) - count_leading_zeros(np.uint64(value))


@inline_kernel
def _pack_sort_keys(values: Any, index_bits: Any, sort_keys: Any) -> Any:
    """Write the sort key of each value; the maximum has digit 0. Returns False if all `values` are equal."""
    minimum = values[0]
    maximum = values[0]
    for i in range(len(values)):
        minimum = min(minimum, values[i])
        maximum = max(maximum, values[i])
    excess_bits: Any = np.int64(_get_bit_length(np.uint64(maximum) - np.uint64(minimum)) + index_bits) - 32
    shift = np.uint64(max(excess_bits, 0))
    for i in range(len(values)):
        digit = (np.uint64(maximum) - np.uint64(values[i])) >> shift
        sort_keys[i] = (digit << index_bits) | np.uint64(i)
    return minimum != maximum


@inline_kernel
def _keep_lowest_buckets(sort_keys: Any, count: Any, histogram: Any) -> Any:
    """Move the buckets that hold the `count` smallest `sort_keys` to the front. Returns their total size."""
    for bucket in range(_BUCKET_COUNT):
        histogram[bucket] = 0
    for sort_key in sort_keys:
        histogram[np.uint32(sort_key >> _BUCKET_SHIFT)] += 1
    last_bucket = 0
    while histogram[last_bucket] < count:
        count -= histogram[last_bucket]
        last_bucket += 1
    kept_count = np.uint64(0)
    for sort_key in sort_keys:  # branch-free: this runs for each row of a feed
        sort_keys[kept_count] = sort_key
        kept_count += np.uint64(sort_key >> _BUCKET_SHIFT <= last_bucket)
    return np.int64(kept_count)


@inline_kernel
def _sort_top_keys(values: Any, count: Any, index_bits: Any, sort_keys: Any, histogram: Any) -> Any:
    """Write, in order, the sort keys of the `count` largest `values` and of all that share the last one's digit.

    Returns the number of those keys, or 0 if all `values` are equal.
    """
    size = len(values)
    if not _pack_sort_keys(values, index_bits, sort_keys):
        return 0
    if size > 3 * count + _BUCKET_COUNT and index_bits <= _BUCKET_SHIFT:
        size = _keep_lowest_buckets(sort_keys[:size], count, histogram)
    sort_uint32(sort_keys, size)
    while count < size and sort_keys[count] >> index_bits == sort_keys[count - 1] >> index_bits:
        count += 1
    return count


@inline_kernel
def _push_long_runs(sort_keys: Any, index_mask: Any, offset: Any, stack: Any, stack_size: Any) -> Any:
    """Push `offset` plus the start and stop of each long run of equal digits. Returns the new `stack_size`."""
    start = 0
    while start + _MAX_INSERTION_SORT_LENGTH < len(sort_keys):
        stop = start + 1
        if sort_keys[np.uint64(start)] ^ sort_keys[np.uint64(start + _MAX_INSERTION_SORT_LENGTH)] <= index_mask:
            while stop < len(sort_keys) and sort_keys[stop] ^ sort_keys[start] <= index_mask:
                stop += 1
            stack[stack_size] = offset + start
            stack[stack_size + 1] = offset + stop
            stack_size += 2
        start = stop
    return stack_size


@inline_kernel
def _sort_by_digits(
    values: Any, tie_keys: Any, tie_indices: Any, count: Any, order: Any, workspace: Any, sort_keys: Any
) -> Any:
    """Sort the start of `order` by digit, and each long run of equal digits again.

    `order` starts as the identity permutation. Returns the length of its prefix that still needs an insertion sort.
    """
    size = len(order)
    histogram = workspace[size:]
    stack = workspace[size + _BUCKET_COUNT :]  # (start, stop) of each range of `order` that is still to be sorted
    stack[0] = 0
    stack[1] = size
    stack_size = 2 if size > _MAX_INSERTION_SORT_LENGTH else 0
    unsorted_length = size
    while stack_size:
        stack_size -= 2
        start = stack[stack_size]
        stop = stack[stack_size + 1]
        indices = order[start:stop]
        buffer = workspace[: stop - start]
        is_full_range = len(indices) == size
        index_bits = _get_bit_length(len(indices) - 1)
        sorted_count = 0
        # Sort by value, or by tie key if all values are equal. The loop keeps one inlined copy of the network.
        for by_tie_key in range(2):
            if by_tie_key:
                for i in range(len(indices)):
                    buffer[i] = _get_tie_key(tie_keys, tie_indices, indices[i])
            elif not is_full_range:
                for i in range(len(indices)):
                    buffer[i] = values[np.uint32(indices[i])]
            range_values = values if is_full_range and not by_tie_key else buffer
            sorted_count = _sort_top_keys(range_values, min(count, stop) - start, index_bits, sort_keys, histogram)
            if sorted_count:
                break

        index_mask = (np.uint64(1) << index_bits) - np.uint64(1)
        if is_full_range:
            for i in range(sorted_count):
                indices[i] = sort_keys[i] & index_mask
        else:
            for i in range(sorted_count):
                buffer[i] = indices[sort_keys[i] & index_mask]
            for i in range(sorted_count):
                indices[i] = buffer[i]

        has_equal_digits = False
        for i in range(sorted_count - 1):  # branch-free: this runs for each row of a feed
            has_equal_digits |= sort_keys[i] ^ sort_keys[i + 1] <= index_mask
        if sorted_count and stop >= count:
            unsorted_length = start + sorted_count if has_equal_digits or not is_full_range else 0
        if has_equal_digits:
            stack_size = _push_long_runs(sort_keys[:sorted_count], index_mask, start, stack, stack_size)
    return unsorted_length


@inline_kernel
def _sort_by_insertion(values: Any, tie_keys: Any, tie_indices: Any, order: Any) -> None:
    """Sort the indices in `order` by descending value and tie key. Only short runs may be out of order."""
    for i in range(1, len(order)):
        index = order[i]
        value = values[np.uint32(index)]
        position = np.uint64(i)
        while position:
            previous_index = order[position - np.uint64(1)]
            previous_value = values[np.uint32(previous_index)]
            if previous_value > value or (
                previous_value == value
                and _get_tie_key(tie_keys, tie_indices, previous_index) >= _get_tie_key(tie_keys, tie_indices, index)
            ):
                break
            order[position] = previous_index
            position -= np.uint64(1)
            order[position] = index


@compile_kernel(INT64_ARRAY, STRIDED_INT64_ARRAY, INT32_ARRAY, INT, WRITABLE_INT32_ARRAY)
def _write_top_ints(values: _Integers, tie_keys: Keys, tie_indices: Indices, count: int, order: Indices) -> int:
    """Do what `write_top_scores` does, for int64 `values`."""
    size = len(values)
    for i in range(size):
        order[i] = i
    count = min(count, size)
    if count <= 0:
        return 0
    max_stack_size = size // 4 + 2  # two entries for each run, and runs are disjoint and longer than 8
    workspace = np.empty(size + _BUCKET_COUNT + max_stack_size, np.int64)
    sort_keys = np.empty(size + VECTOR_LENGTH, np.uint32)
    unsorted_length = _sort_by_digits(values, tie_keys, tie_indices, count, order[:size], workspace, sort_keys)
    _sort_by_insertion(values, tie_keys, tie_indices, order[:unsorted_length])
    return count


@compile_kernel(INT64_ARRAY, INT64_ARRAY, INT)
def select_top_ints(values: _Integers, tie_keys: Keys, count: int) -> Indices:
    """Return the indices of the `count` largest `values`, in descending order of value and then of `tie_keys`."""
    order = np.empty(len(values), np.int32)
    return order[: _write_top_ints(values, tie_keys, order[:0], count, order)]


@compile_kernel(FLOAT64_ARRAY, STRIDED_INT64_ARRAY, INT32_ARRAY, INT, WRITABLE_INT32_ARRAY)
def write_top_scores(scores: Scores, tie_keys: Keys, tie_indices: Indices, count: int, order: Indices) -> int:
    """Write the result of `select_top_scores` to the start of `order`, and return its length.

    `order` needs at least `len(scores)` elements, and all of those are overwritten.
    """
    values = np.empty(len(scores), np.int64)
    for i in range(len(scores)):
        bits = np.float64(scores[i] + 0.0).view(np.int64)  # adding zero converts -0.0 to 0.0
        values[i] = bits ^ ((bits >> 63) & 0x7FFFFFFFFFFFFFFF)  # these integers have the same order as the floats
    return _write_top_ints(values, tie_keys, tie_indices, count, order)


@compile_kernel(FLOAT64_ARRAY, STRIDED_INT64_ARRAY, INT32_ARRAY, INT)
def select_top_scores(scores: Scores, tie_keys: Keys, tie_indices: Indices, count: int) -> Indices:
    """Return the indices of the `count` highest `scores`, in descending order of score and then of tie key.

    `tie_indices` holds the row or group of each score. `tie_keys[tie_indices[i]]` is read only to break a tie.
    """
    order = np.empty(len(scores), np.int32)
    return order[: write_top_scores(scores, tie_keys, tie_indices, count, order)]


@compile_kernel(FLOAT64_ARRAY, INT64_ARRAY, INT)
def select_top_floats(scores: Scores, tie_keys: Keys, count: int) -> Indices:
    """Return the indices of the `count` highest `scores`, in descending order of score and then of `tie_keys`."""
    return select_top_scores(scores, tie_keys, np.empty(0, np.int32), count)
