"""Summarises weighted seed items as a few query vectors, by spherical k-means. Each stands for one interest."""

from typing import Any, NamedTuple

import numpy as np

from feedloom.index.embedding_kernels import CODE_MATRIX, Codes, compute_cosine
from feedloom.kernels.jit import compile_kernel, inline_kernel
from feedloom.kernels.types import FLOAT64_ARRAY, INT, INT32_ARRAY, Floats, Rows
from feedloom.storage.embedding_encoding import CODE_SCALE

_MAX_SPLIT_COSINE = 0.9  # a seed that is more similar than this to a query does not start another
_ITERATION_COUNT = 2


class Queries(NamedTuple):
    codes: Codes
    weights: Floats  # the sum over each query's seeds


@inline_kernel
def _find_nearest_query(seed_codes: Any, queries: Any) -> Any:
    """Return the index of the most similar of `queries`, and its cosine. The cosine is -1 if there is no query."""
    nearest_index = 0
    max_cosine = -1.0
    for query_index in range(len(queries)):
        cosine = compute_cosine(seed_codes, queries[query_index])
        if cosine > max_cosine:
            nearest_index = query_index
            max_cosine = cosine
    return nearest_index, max_cosine


@inline_kernel
def _initialise_queries(codes: Any, seeds: Any, weights: Any, queries: Any) -> Any:
    """Fill `queries` with the seeds that maximise weight times distance to the earlier queries. Returns a count."""
    for query_count in range(len(queries)):
        best_seed = -1
        max_gain = 0.0
        for i, seed in enumerate(seeds):
            if seed >= 0:
                _, cosine = _find_nearest_query(codes[seed], queries[:query_count])
                if cosine <= _MAX_SPLIT_COSINE and weights[i] * (1 - cosine) > max_gain:
                    best_seed = seed
                    max_gain = weights[i] * (1 - cosine)
        if best_seed < 0:
            return query_count
        for column in range(codes.shape[1]):
            queries[query_count, column] = codes[best_seed, column]
    return len(queries)


@inline_kernel
def _encode_direction(vector: Any, output: Any) -> None:
    """Write the codes of the unit vector of `vector` to `output`, unless `vector` is zero."""
    squared_norm = 0.0
    for component in vector:
        squared_norm += component * component
    if squared_norm > 0:
        factor = CODE_SCALE / np.sqrt(squared_norm)
        for column in range(len(vector)):
            output[column] = np.int16(np.rint(vector[column] * factor))


@compile_kernel(CODE_MATRIX, INT32_ARRAY, FLOAT64_ARRAY, INT)
def cluster_seeds(codes: Codes, seeds: Rows, weights: Floats, max_count: int) -> Queries:
    """Return at most `max_count` weighted centroids. Seeds that are -1 or have no positive weight are skipped."""
    queries = np.empty((max_count, codes.shape[1]), np.int16)
    queries = queries[: _initialise_queries(codes, seeds, weights, queries)]
    query_weights = np.zeros(len(queries))
    for _ in range(_ITERATION_COUNT if len(queries) else 0):
        sums = np.zeros(queries.shape)
        query_weights = np.zeros(len(queries))
        for i, seed in enumerate(seeds):
            if seed >= 0 and weights[i] > 0:
                query_index, _ = _find_nearest_query(codes[seed], queries)
                query_weights[query_index] += weights[i]
                for column in range(codes.shape[1]):
                    sums[query_index, column] += weights[i] * codes[seed, column]
        for query_index in range(len(queries)):
            _encode_direction(sums[query_index], queries[query_index])
    return Queries(queries, query_weights)
