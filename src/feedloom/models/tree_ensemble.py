"""Inference with gradient-boosted trees.

Traversing a tree for one candidate at a time mispredicts most branches. Here each feature is first quantised to a
one-byte bin, and each split is then applied to all candidates in a loop that compiles to vector instructions.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numpy.typing import NDArray

from feedloom.kernels.jit import compile_kernel, inline_kernel, make_array_type
from feedloom.kernels.types import INT32_ARRAY, Indices, Scores
from feedloom.models.model_file import Tree

FeatureTable = NDArray[np.float32]  # shape (features, candidates)
_Float32s = NDArray[np.float32]
_Uint8s = NDArray[np.uint8]

_UINT8_ARRAY = make_array_type(types.uint8)
_FLOAT32_ARRAY = make_array_type(types.float32)
_LANE_COUNT = 64  # candidates are padded to a multiple of this, so that no loop has a scalar remainder


class _Quantiser(NamedTuple):
    """The thresholds of the features on which some tree splits."""

    table_rows: Indices  # by feature: its row in a `FeatureTable`
    threshold_offsets: Indices  # by feature, plus one: its start in `thresholds`
    thresholds: _Float32s  # ascending within a feature


class _Splits(NamedTuple):
    """The splits of all trees, concatenated."""

    tree_offsets: Indices  # by tree, plus one: the index of its first split
    parent_leaves: _Uint8s
    features: Indices  # indices into the quantiser's features
    bins: _Uint8s  # the index of the split's threshold among its feature's


class TreeEnsemble:
    """Trees, converted to flat arrays."""

    def __init__(self, trees: Sequence[Tree], table_rows: Sequence[int]) -> None:
        """`table_rows` has, for each feature index of `trees`, its row in the tables that will be scored."""
        splits = np.array([split for tree in trees for split in tree.splits], float).reshape(-1, 3)
        parent_leaves, features, thresholds = splits.T
        pairs, pair_indices = np.unique(
            np.column_stack([features, _round_down_to_float32(thresholds)]), axis=0, return_inverse=True
        )
        pair_indices = pair_indices.ravel()
        used_features, offsets, pair_features = np.unique(pairs[:, 0], return_index=True, return_inverse=True)
        split_features = pair_features[pair_indices]
        self._quantiser = _Quantiser(
            table_rows=np.array(table_rows, np.int32)[used_features.astype(int)],
            threshold_offsets=np.append(offsets, len(pairs)).astype(np.int32),
            thresholds=pairs[:, 1].astype(np.float32),
        )
        self._splits = _Splits(
            tree_offsets=np.cumsum([0, *(len(tree.splits) for tree in trees)], dtype=np.int32),
            parent_leaves=parent_leaves.astype(np.uint8),
            features=split_features.astype(np.int32),
            bins=(pair_indices - offsets[split_features]).astype(np.uint8),
        )
        self._leaf_values = np.array([value for tree in trees for value in tree.leaves], np.float32)

    def compute_scores(self, table: FeatureTable) -> Scores:
        """Return the sum of each candidate's leaf values. NaN compares as less than every threshold."""
        bins = _quantise_features(np.ascontiguousarray(table, np.float32), *self._quantiser)
        return _sum_leaf_values(bins, table.shape[1], *self._splits, self._leaf_values)


def _round_down_to_float32(thresholds: NDArray[np.float64]) -> _Float32s:
    """Return the greatest float32 at or below each threshold. A float32 exceeds either both or neither."""
    rounded = thresholds.astype(np.float32)
    return np.where(rounded > thresholds, np.nextafter(rounded, np.float32(-np.inf)), rounded)


@inline_kernel
def _get_threshold(thresholds: _Float32s, index: int, stop: int) -> Any:
    """Return `thresholds[index]`, or infinity if `index` has reached `stop`."""
    return thresholds[index] if index < stop else np.float32(np.inf)


@compile_kernel(types.float32[:, ::1], INT32_ARRAY, INT32_ARRAY, _FLOAT32_ARRAY, checked=False)
def _quantise_features(
    table: FeatureTable, table_rows: Indices, threshold_offsets: Indices, thresholds: _Float32s
) -> _Uint8s:
    """Return the number of thresholds that each value exceeds, with shape (features, padded candidates)."""
    candidate_count = table.shape[1]
    padded_count = (candidate_count + _LANE_COUNT - 1) // _LANE_COUNT * _LANE_COUNT
    bins = np.zeros((len(table_rows), padded_count), np.uint8)
    values = np.zeros(padded_count, np.float32)
    for feature in range(len(table_rows)):
        table_row = np.uint64(table_rows[feature])
        for candidate in range(candidate_count):
            values[candidate] = table[table_row, candidate]
        stop = threshold_offsets[feature + 1]
        for index in range(threshold_offsets[feature], stop, 4):  # four at a time, to reduce loads and stores
            first = thresholds[index]
            second = _get_threshold(thresholds, index + 1, stop)
            third = _get_threshold(thresholds, index + 2, stop)
            fourth = _get_threshold(thresholds, index + 3, stop)
            for candidate in range(padded_count):  # branch-free, so that it vectorises
                value = values[candidate]
                bins[feature, candidate] += (
                    np.uint8(value > first)
                    + np.uint8(value > second)
                    + np.uint8(value > third)
                    + np.uint8(value > fourth)
                )
    return bins


@compile_kernel(
    types.uint8[:, ::1],
    types.int64,
    INT32_ARRAY,
    _UINT8_ARRAY,
    INT32_ARRAY,
    _UINT8_ARRAY,
    _FLOAT32_ARRAY,
    checked=False,
)
def _sum_leaf_values(
    bins: _Uint8s,
    candidate_count: int,
    tree_offsets: Indices,
    parent_leaves: _Uint8s,
    split_features: Indices,
    split_bins: _Uint8s,
    leaf_values: _Float32s,
) -> Scores:
    """Apply every split to the quantised features `bins`, and return each candidate's sum of leaf values."""
    padded_count = bins.shape[1]
    leaves = np.empty(padded_count, np.uint8)
    sums = np.zeros(candidate_count, np.float32)
    for tree in range(len(tree_offsets) - 1):
        for candidate in range(padded_count):
            leaves[candidate] = 0
        for split in range(tree_offsets[tree], tree_offsets[tree + 1]):
            parent = parent_leaves[split]
            child = np.uint8(split - tree_offsets[tree] + 1)
            feature = np.uint64(split_features[split])
            split_bin = split_bins[split]
            for candidate in range(padded_count):  # branch-free, so that it vectorises; `child` exceeds earlier leaves
                is_moved = (leaves[candidate] == parent) & (bins[feature, candidate] > split_bin)
                leaves[candidate] = max(leaves[candidate], child if is_moved else np.uint8(0))
        leaf_offset = np.uint64(tree_offsets[tree] + tree)  # each tree has one leaf more than splits
        for candidate in range(candidate_count):
            sums[candidate] += leaf_values[leaf_offset + leaves[candidate]]
    return sums.astype(np.float64)
