"""Cosine similarity on 16-bit codes. The arithmetic is in integers, so every processor gives the same scores."""

from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from feedloom.index.catalogue_arrays import ITEM_ARRAY, find_root_row
from feedloom.kernels.jit import compile_kernel, inline_kernel, make_array_type
from feedloom.kernels.simd import prefetch_element
from feedloom.kernels.types import INT32_ARRAY, Records, Rows, Scores
from feedloom.storage.embedding_encoding import CODE_SCALE

Codes = NDArray[np.int16]  # shape (count, dimension): unit vectors times CODE_SCALE, or zeros
Vectors = NDArray[np.float32]  # shape (count, dimension)
CODE_MATRIX = types.Array(types.int16, 2, "C", readonly=True)
_PREFETCH_DISTANCE = 6  # rows
_CODES_PER_CACHE_LINE = 32


@inline_kernel
def compute_cosine(first: Any, second: Any) -> Any:
    """Return the dot product of two rows of codes: the cosine of two unit vectors, or 0 if either is all zeros."""
    total = np.int32(0)  # by the Cauchy-Schwarz inequality, every partial sum is at most about 2**30
    for i in range(len(first)):
        total = np.int32(total + np.int32(first[i]) * np.int32(second[i]))
    return total * (1 / CODE_SCALE**2)


@inline_kernel
def _measure_from_mean(vector: Any, mean: Any, mean_square: Any) -> Any:
    """Return the dot product of `vector` and `mean`, and their distance, which is at least one code step."""
    product = compute_cosine(vector, mean)
    return product, np.sqrt(max(compute_cosine(vector, vector) - 2 * product + mean_square, 1 / CODE_SCALE**2))


@compile_kernel(CODE_MATRIX, INT32_ARRAY, CODE_MATRIX)
def compute_cosines(codes: Codes, rows: Rows, queries: Codes) -> Scores:
    """Return the similarity of each query to each of `rows`, with shape (queries, rows). It is NaN for row -1."""
    dimension = codes.shape[1]
    cosines = np.empty((len(queries), len(rows)))
    for i, row in enumerate(rows):
        offset = rows[min(i + _PREFETCH_DISTANCE, len(rows) - 1)] * dimension
        for column in range(0, dimension, _CODES_PER_CACHE_LINE):
            prefetch_element(codes, offset + column)
        for query_index in range(len(queries)):
            cosines[query_index, i] = compute_cosine(codes[row], queries[query_index]) if row >= 0 else np.nan
    return cosines


@compile_kernel(CODE_MATRIX, INT32_ARRAY, CODE_MATRIX, make_array_type(types.int16))
def compute_centred_cosines(codes: Codes, rows: Rows, queries: Codes, mean: NDArray[np.int16]) -> Scores:
    """Return the result of `compute_cosines` for the vectors minus `mean`, which is on the scale of the codes."""
    products = compute_cosines(codes, rows, queries)
    mean_square = compute_cosine(mean, mean)
    query_offsets = np.empty(len(queries))
    query_norms = np.empty(len(queries))
    for query_index in range(len(queries)):
        query_offsets[query_index], query_norms[query_index] = _measure_from_mean(
            queries[query_index], mean, mean_square
        )
    for i, row in enumerate(rows):
        offset, norm = _measure_from_mean(codes[row], mean, mean_square)
        for query_index in range(len(queries)):
            product = products[query_index, i] - offset - query_offsets[query_index] + mean_square
            products[query_index, i] = product / (norm * query_norms[query_index])
    return products


@compile_kernel(CODE_MATRIX, INT32_ARRAY)
def decode_rows(codes: Codes, rows: Rows) -> Vectors:
    """Return the unit vector of each of `rows`, or zeros for row -1."""
    vectors = np.zeros((len(rows), codes.shape[1]), np.float32)
    for i, row in enumerate(rows):
        if row >= 0:
            for column in range(codes.shape[1]):
                vectors[i, column] = np.float32(codes[row, column]) * np.float32(1 / CODE_SCALE)
    return vectors


@compile_kernel(ITEM_ARRAY, make_array_type(types.uint32), INT32_ARRAY)
def resolve_vector_rows(items: Records, checksums: NDArray[np.uint32], rows: Rows) -> Rows:
    """Return the row that holds the vector of each of `rows`, or -1. See `EmbeddingTable.resolve_rows`."""
    vector_rows = np.empty(len(rows), np.int32)
    for i, row in enumerate(rows):
        vector_rows[i] = -1
        if 0 <= row < len(items):
            vector_row = row if checksums[row] else find_root_row(items, row)
            if checksums[vector_row]:
                vector_rows[i] = vector_row
    return vector_rows
