"""Trains a faiss inverted file with 8-bit scalar quantisation, and measures how many lists a search must probe."""

import logging
import math
from collections.abc import Iterator
from typing import Any

import faiss
import numpy as np

from feedloom.index.embedding_index import search_index
from feedloom.index.embedding_kernels import Codes, Vectors, compute_cosines, decode_rows
from feedloom.kernels.types import Scores

TARGET_RECALL = 0.98  # of the RECALL_DEPTH nearest neighbours
RECALL_DEPTH = 50
_MIN_RECALL = 0.95  # a lower one is logged
_LISTS_PER_SQRT_COUNT = 2
_TRAINING_VECTORS_PER_LIST = 40  # faiss warns below 39
_TUNING_QUERY_COUNT = 256
_MAX_PROBED_FRACTION = 1 / 8  # of the lists
_MIN_PROBE_LIMIT = 32  # so that a small index may probe a larger fraction
_BATCH_SIZE = 32_768
_COSINE_TOLERANCE = 1e-5  # covers float32 rounding, so that tied neighbours are interchangeable
_log = logging.getLogger("feedloom")


def train_index(codes: Codes) -> Any:
    """Return an index of `codes`, in which each vector's id is its position."""
    count, dimension = codes.shape
    list_count = max(min(round(_LISTS_PER_SQRT_COUNT * math.sqrt(count)), count // _TRAINING_VECTORS_PER_LIST), 1)
    index: Any = faiss.index_factory(dimension, f"IVF{list_count},SQ8", faiss.METRIC_INNER_PRODUCT)
    index.cp.min_points_per_centroid = 1
    index.train(decode_rows(codes, _sample_positions(count, list_count * _TRAINING_VECTORS_PER_LIST)))
    for vectors in _decode_batches(codes):
        index.add(vectors)
    return index


def tune_probe_count(index: Any, codes: Codes) -> int:
    """Return about the smallest probe count with which a sample of `codes`, as queries, reaches TARGET_RECALL."""
    queries = codes[_sample_positions(len(codes), _TUNING_QUERY_COUNT)]
    depth = min(RECALL_DEPTH, len(codes))
    min_cosines = _find_kth_cosines(codes, queries, depth) - _COSINE_TOLERANCE
    max_probe_count = min(max(round(index.nlist * _MAX_PROBED_FRACTION), _MIN_PROBE_LIMIT), int(index.nlist))
    probe_count = 1
    while True:
        hit_count = 0
        for query, min_cosine in zip(queries, min_cosines, strict=True):
            positions = search_index(index, query, 2 * depth, probe_count).astype(np.int32)
            hit_count += min(int((compute_cosines(codes, positions, query[None]) >= min_cosine).sum()), depth)
        recall = hit_count / (depth * len(queries))
        if recall >= TARGET_RECALL or probe_count == max_probe_count:
            break
        probe_count = min(math.ceil(probe_count * math.sqrt(2)), max_probe_count)
    if recall < _MIN_RECALL:
        _log.warning(
            "The embedding index has a recall@%d of %.2f with the maximum of %d probes, because the vectors are only "
            "weakly clustered. For exact results, raise max_exact_items of embedding_similarity.",
            depth,
            recall,
            probe_count,
        )
    return probe_count


def _find_kth_cosines(codes: Codes, queries: Codes, depth: int) -> Scores:
    """Return each query's exact similarity to its `depth`-th nearest vector."""
    query_vectors = decode_rows(queries, np.arange(len(queries), dtype=np.int32))
    cosines = [
        faiss.knn(query_vectors, vectors, min(depth, len(vectors)), faiss.METRIC_INNER_PRODUCT)[0]
        for vectors in _decode_batches(codes)
    ]
    return np.sort(np.hstack(cosines), axis=1)[:, -depth].astype(np.float64)


def _decode_batches(codes: Codes) -> Iterator[Vectors]:
    for start in range(0, len(codes), _BATCH_SIZE):
        yield decode_rows(codes, np.arange(start, min(start + _BATCH_SIZE, len(codes)), dtype=np.int32))


def _sample_positions(count: int, sample_size: int) -> Any:
    """Return evenly spaced positions. Items are in the order of their hashes, so that is a uniform sample."""
    return np.linspace(0, count - 1, min(sample_size, count)).astype(np.int32)
