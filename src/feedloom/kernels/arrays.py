"""Allocation, conversion and copying of the arrays that kernels use."""

from typing import Any

import numpy as np

from feedloom.kernels.jit import compile_kernel, inline_kernel
from feedloom.kernels.types import (
    BYTES,
    FLOAT64_ARRAY,
    INT32_ARRAY,
    NO_KEYS,
    NO_ROWS,
    NO_SCORES,
    Floats,
    Indices,
    Rows,
    Scores,
    Words,
)

_INT64_DTYPE = NO_KEYS.dtype
_INT32_DTYPE_CLASS = type(NO_ROWS.dtype)
_FLOAT64_DTYPE_CLASS = type(NO_SCORES.dtype)
_HUGE_PAGE_BYTES = 2 << 20
_CACHE_LINE_BYTES = 64


def unpack_int64(packed: bytes) -> Words:
    """Return a read-only int64 view of `packed`."""
    return np.frombuffer(packed, _INT64_DTYPE) if packed else NO_KEYS


@compile_kernel(BYTES)
def view_int64(packed: bytes) -> Words:
    """Return a read-only int64 view of `packed`. This is `unpack_int64` for use in kernels."""
    return np.frombuffer(packed, np.int64)


def to_int32_array(values: Any) -> Indices:
    """Return `values` as a contiguous 1-D int32 array, without a copy if it already is one."""
    # This test is faster than the one in np.asarray.
    is_contiguous = type(values) is np.ndarray and type(values.dtype) is _INT32_DTYPE_CLASS and values.strides == (4,)
    return values if is_contiguous and values.dtype.isnative else np.asarray(values, np.int32).ravel()


def to_float64_array(values: Any) -> Floats:
    """Return `values` as a contiguous 1-D float64 array, without a copy if it already is one."""
    is_contiguous = type(values) is np.ndarray and type(values.dtype) is _FLOAT64_DTYPE_CLASS and values.strides == (8,)
    return values if is_contiguous and values.dtype.isnative else np.asarray(values, np.float64).ravel()


def allocate_aligned(size: int, dtype: Any) -> Any:
    """Return `size` zeros, for a long-lived array with random access.

    An array of 128 kB or more is aligned to a huge page, which reduces TLB misses; a smaller one, to a cache line.
    """
    byte_count = size * np.dtype(dtype).itemsize
    alignment = _HUGE_PAGE_BYTES if byte_count >= _HUGE_PAGE_BYTES // 16 else _CACHE_LINE_BYTES
    block = np.zeros(byte_count + 2 * alignment, np.uint8)  # numpy requests huge pages for 4 MB or more
    start = -block.ctypes.data % alignment
    return block[start : start + byte_count].view(dtype)


@inline_kernel
def copy_range(target: Any, target_start: Any, source: Any, source_start: Any, count: Any) -> None:
    """Copy `count` elements from `source` to `target`. The equivalent slice assignment takes a second to compile."""
    for i in range(count):
        target[np.uint64(target_start + i)] = source[np.uint64(source_start + i)]


@inline_kernel
def gather_into(source: Any, indices: Any, target: Any) -> Any:
    """Write `source[indices]` to the start of `target`. `indices` must be non-negative and in bounds."""
    for i in range(len(indices)):
        target[i] = source[np.uint32(indices[i])]


@compile_kernel(INT32_ARRAY, FLOAT64_ARRAY, INT32_ARRAY, checked=False)
def take_rows(rows: Rows, scores: Scores, indices: Indices) -> tuple[Rows, Scores]:
    """Return `rows[indices]` and `scores[indices]`. `indices` must be non-negative and in bounds."""
    selected_rows = np.empty(len(indices), np.int32)
    selected_scores = np.empty(len(indices))
    gather_into(rows, indices, selected_rows)
    gather_into(scores, indices, selected_scores)
    return selected_rows, selected_scores
