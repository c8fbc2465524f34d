"""Converts incidence matrices to the CSR and CSC arrays that scoring reads.

A *partition* is a whole set, or one part of a set that exceeds its matrix's `max_set_size`. A *position* is an item's
index when items are sorted by ascending degree. In that order popular items share cache lines, and the intersection
size that a given score requires never decreases along a row.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numba import int32, int64, uint32, uint64
from numpy.typing import NDArray

from feedloom.kernels.jit import compile_kernel, make_array_type
from feedloom.similarity.types import (
    MEASURES,
    Costs,
    Degrees,
    IncidenceMatrix,
    ItemIndices,
    Lengths,
    Offsets,
    PartitionIndices,
    Positions,
    SetIndices,
    compute_offsets,
)

type MatrixIndices = NDArray[np.int32]
type PairWeights = NDArray[np.float64]  # what each partition adds to a pair of its members
type SetBitmaps = NDArray[np.int64]  # (items, words): one bit for each oversize set that contains the item
type MatrixParameters = NDArray[np.float64]  # (matrices, 4), with the columns below
type DenseRows = NDArray[np.uint8]  # (rows, positions): 1 where the partition contains the item
type DenseRowIndices = NDArray[np.uint32]

WEIGHT_COLUMN, MEASURE_COLUMN, MIN_COMMON_COLUMN, SHRINK_COLUMN = range(4)
JACCARD, SORENSEN, COSINE, UNION = range(4)  # indices into MEASURES
MAX_BITMAP_SETS = 256
DENSE_ROW_DIVISOR = 16  # a partition with 1/16 of all items is faster to add as a dense row than member by member
MIN_DENSE_ROW_SIZE = 32


class SparseIndex(NamedTuple):
    """The partitions of all matrices, indexed both by partition and by item position."""

    item_by_position: ItemIndices
    partition_offsets: Offsets  # into `members`
    members: Positions
    partition_matrices: MatrixIndices
    pair_weights: PairWeights  # 1, or 1 / set size for union, or 0 if `bitmaps` counts the set instead
    position_offsets: Offsets  # into `partitions`
    partitions: PartitionIndices
    degrees: Degrees  # (positions, matrices)
    bitmaps: SetBitmaps  # by position
    bitmap_offsets: Offsets  # each matrix's range of words in `bitmaps`
    parameters: MatrixParameters
    dense_rows: DenseRows  # row 0 is all zeros
    dense_row_by_partition: DenseRowIndices  # 0 if the partition has no dense row


class _SetPartitions(NamedTuple):
    """One matrix's partitions. `items` concatenates their members; `degrees` and `bitmaps` are by item index."""

    sizes: Lengths
    items: ItemIndices
    pair_weights: PairWeights
    degrees: Degrees
    bitmaps: SetBitmaps


def build_sparse_index(
    matrices: Sequence[IncidenceMatrix], item_count: int, degrees: Sequence[Degrees] | None = None
) -> tuple[SparseIndex, Costs]:
    """Return the index of `matrices`, and the cost of scoring each position.

    If `matrices` hold only some of their sets, `degrees` gives each complete matrix's degrees by item index.
    """
    by_matrix = [_partition_sets(matrix, item_count) for matrix in matrices]
    item_degrees = np.stack([partitions.degrees for partitions in by_matrix], axis=1)
    if degrees is not None:
        item_degrees = np.maximum(item_degrees, np.stack(degrees, axis=1)).astype(np.int32)
    item_by_position, position_by_item = order_by_degree(item_degrees)

    partition_offsets = compute_offsets(_concatenate_arrays([partitions.sizes for partitions in by_matrix]))
    pair_weights = _concatenate_arrays([partitions.pair_weights for partitions in by_matrix])
    members = _concatenate_arrays([partitions.items for partitions in by_matrix])
    partitions_per_item = np.sum([partitions.degrees for partitions in by_matrix], axis=0)
    position_offsets = compute_offsets(partitions_per_item[item_by_position])
    # Weights are summed in ascending order, so that rounding does not depend on how the sets are numbered.
    order = np.argsort(pair_weights, kind="stable")
    transposed, costs = _transpose_partitions(partition_offsets, members, order, position_by_item, position_offsets)

    bitmaps = np.concatenate([partitions.bitmaps for partitions in by_matrix], axis=1)[item_by_position]
    parameters = encode_parameters(matrices)
    dense_rows, dense_row_by_partition = select_dense_rows(parameters, bitmaps, partition_offsets, members)
    partition_counts = [len(partitions.sizes) for partitions in by_matrix]
    index = SparseIndex(
        item_by_position=item_by_position,
        partition_offsets=partition_offsets,
        members=members,
        partition_matrices=np.repeat(np.arange(len(by_matrix), dtype=np.int32), partition_counts),
        pair_weights=pair_weights,
        position_offsets=position_offsets,
        partitions=transposed,
        degrees=item_degrees[item_by_position],
        bitmaps=bitmaps,
        bitmap_offsets=compute_offsets(np.array([partitions.bitmaps.shape[1] for partitions in by_matrix])),
        parameters=parameters,
        dense_rows=dense_rows,
        dense_row_by_partition=dense_row_by_partition,
    )
    return index, costs


def order_by_degree(degrees: Degrees) -> tuple[ItemIndices, Positions]:
    """Return the item at each position, and the position of each item. `degrees` has shape (items, matrices)."""
    item_count = len(degrees)
    # Among equal degrees the larger item index comes first, as it does among equal scores.
    item_by_position = (item_count - 1 - np.argsort(degrees.sum(axis=1)[::-1], kind="stable")).astype(np.int32)
    position_by_item = np.empty(item_count, np.int32)
    position_by_item[item_by_position] = np.arange(item_count)
    return item_by_position, position_by_item


def encode_parameters(matrices: Sequence[IncidenceMatrix]) -> MatrixParameters:
    rows = [(matrix.weight, MEASURES.index(matrix.measure), matrix.min_common, matrix.shrink) for matrix in matrices]
    return np.array(rows, np.float64)


def select_dense_rows(
    parameters: MatrixParameters, bitmaps: SetBitmaps, partition_offsets: Offsets, members: Positions
) -> tuple[DenseRows, DenseRowIndices]:
    """Return the fields `dense_rows` and `dense_row_by_partition` of a `SparseIndex`."""
    item_count = len(bitmaps)
    if supports_dense_scan(parameters, bitmaps):
        min_size = max(item_count // DENSE_ROW_DIVISOR, MIN_DENSE_ROW_SIZE)
    else:
        min_size = item_count + 1
    return _build_dense_rows(partition_offsets, members, item_count, min_size)


def supports_dense_scan(parameters: MatrixParameters, bitmaps: SetBitmaps) -> bool:
    """Return whether a pair's score is an increasing function of a single intersection size."""
    if len(parameters) != 1 or bitmaps.size:
        return False
    return bool(parameters[0, WEIGHT_COLUMN] > 0 and parameters[0, MEASURE_COLUMN] != UNION)


def _concatenate_arrays[T: np.generic](arrays: list[NDArray[T]]) -> NDArray[T]:
    """Concatenate `arrays`, without a copy if there is only one."""
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def group_pairs(matrix: IncidenceMatrix, item_count: int) -> tuple[Lengths, ItemIndices, Degrees]:
    """Return the size of each set, the sets' concatenated distinct members, and the degree of each item."""
    sets = np.ascontiguousarray(matrix.sets, np.int32)
    set_count = int(sets.max(initial=-1)) + 1
    return _group_by_set(sets, np.ascontiguousarray(matrix.items, np.int32), set_count, item_count)


def select_largest_sizes(sizes: Lengths) -> Lengths:
    """Return those of the set `sizes` that `split_sets` needs in order to choose the bitmap sets."""
    if len(sizes) <= MAX_BITMAP_SETS:
        return sizes
    return np.partition(sizes, -MAX_BITMAP_SETS - 1)[-MAX_BITMAP_SETS - 1 :]


def split_sets(
    matrix: IncidenceMatrix, sizes: Lengths, items: ItemIndices, degrees: Degrees, largest_sizes: Lengths
) -> tuple[Lengths, PairWeights, list[ItemIndices]]:
    """Split each oversize set, and reorder its `items` in place. `degrees` and `largest_sizes` cover the whole matrix.

    Returns the size and the pair weight of each partition, and the members of each set that a bitmap counts.
    """
    is_union = matrix.measure == "union"
    pair_weights = 1 / np.maximum(sizes, 1) if is_union else np.ones(len(sizes))
    max_size = matrix.max_set_size
    if max_size is None or not len(oversize_sets := np.flatnonzero(sizes > max_size)):
        return sizes, pair_weights, []

    offsets = compute_offsets(sizes)
    for set_index in oversize_sets:  # sort the members by degree, then by index
        members = items[offsets[set_index] : offsets[set_index + 1]]
        members[:] = np.sort(degrees[members].astype(np.int64) << 32 | members) & 0xFFFFFFFF
    bitmap_sets = oversize_sets[:0] if is_union else oversize_sets
    if len(largest_sizes) > MAX_BITMAP_SETS:  # sets that tie in size for the last bit are all left out
        bitmap_sets = bitmap_sets[sizes[bitmap_sets] > largest_sizes.min()]
    pair_weights[bitmap_sets] = 0

    partition_counts = -(-sizes // max_size)
    # Each of these has one entry per partition.
    set_sizes = np.repeat(sizes, partition_counts)
    divisors = np.repeat(partition_counts, partition_counts)
    ordinals = np.arange(len(set_sizes)) - np.repeat(compute_offsets(partition_counts)[:-1], partition_counts)
    return (
        set_sizes * (ordinals + 1) // divisors - set_sizes * ordinals // divisors,
        np.repeat(pair_weights, partition_counts),
        [items[offsets[set_index] : offsets[set_index + 1]] for set_index in bitmap_sets],
    )


def create_bitmaps(sets: Sequence[ItemIndices], item_count: int) -> SetBitmaps:
    """Return, by item index, one bit for each of `sets`."""
    bitmaps = np.zeros((item_count, (len(sets) + 63) // 64), np.int64)
    for bit, members in enumerate(sets):
        bitmaps[members, bit // 64] |= np.int64(1) << (bit % 64)
    return bitmaps


def _partition_sets(matrix: IncidenceMatrix, item_count: int) -> _SetPartitions:
    """Group the matrix's distinct pairs by set, and split each oversize set into partitions."""
    sizes, items, degrees = group_pairs(matrix, item_count)
    sizes, pair_weights, bitmap_sets = split_sets(matrix, sizes, items, degrees, select_largest_sizes(sizes))
    bitmaps = create_bitmaps(bitmap_sets, item_count)
    return _SetPartitions(sizes=sizes, items=items, pair_weights=pair_weights, degrees=degrees, bitmaps=bitmaps)


@compile_kernel(make_array_type(int32), make_array_type(int32), int64, int64, nogil=True)
def _group_by_set(
    sets: SetIndices, items: ItemIndices, set_count: int, item_count: int
) -> tuple[Lengths, ItemIndices, Degrees]:
    """Counting-sort and deduplicate the pairs. Returns set sizes, the concatenated members, and item degrees."""
    cursors = np.zeros(set_count + 1, np.int64)
    for i in range(len(sets)):
        cursors[uint32(sets[i] + 1)] += 1
    cursors = np.cumsum(cursors)
    members = np.empty(len(items), np.uint32)
    for i in range(len(sets)):
        offset = cursors[uint32(sets[i])]
        members[uint64(offset)] = items[i]
        cursors[uint32(sets[i])] = offset + 1

    # Each cursor is now at the end of its set.
    sizes = np.empty(set_count, np.int64)
    degrees = np.zeros(item_count, np.int32)
    last_set_by_item = np.full(item_count, -1, np.int32)
    input_start = 0
    output_count = 0
    for set_index in range(set_count):
        output_start = output_count
        for i in range(input_start, cursors[set_index]):
            item = members[uint64(i)]
            is_distinct = last_set_by_item[item] != set_index
            members[uint64(output_count)] = item
            last_set_by_item[item] = set_index
            degrees[item] += is_distinct
            output_count += is_distinct
        sizes[set_index] = output_count - output_start
        input_start = cursors[set_index]
    return sizes, members[:output_count], degrees


@compile_kernel(
    make_array_type(int64),
    uint32[::1],
    make_array_type(int64),
    make_array_type(int32),
    make_array_type(int64),
    nogil=True,
)
def _transpose_partitions(
    partition_offsets: Offsets,
    members: ItemIndices,
    order: PartitionIndices,
    position_by_item: Positions,
    position_offsets: Offsets,
) -> tuple[PartitionIndices, Costs]:
    """Return each position's partitions, in `order`, and the sum of their sizes.

    Converts `members` in place from item indices to positions.
    """
    partitions = np.empty(len(members), np.uint32)
    cursors = position_offsets.copy()
    costs = np.zeros(len(position_by_item), np.int64)
    for partition in order:
        size = partition_offsets[partition + 1] - partition_offsets[partition]
        for i in range(uint64(partition_offsets[partition]), uint64(partition_offsets[partition + 1])):
            position = uint32(position_by_item[members[i]])
            members[i] = position
            partitions[uint64(cursors[position])] = partition
            cursors[position] += 1
            costs[position] += size
    return partitions, costs


@compile_kernel(make_array_type(int64), make_array_type(uint32), int64, int64, nogil=True)
def _build_dense_rows(
    partition_offsets: Offsets, members: Positions, item_count: int, min_size: int
) -> tuple[DenseRows, DenseRowIndices]:
    """Return a dense row for each partition with at least `min_size` members, and each partition's row index or 0."""
    row_by_partition = np.zeros(len(partition_offsets) - 1, np.uint32)
    row_count = 1
    for partition in range(len(row_by_partition)):
        if partition_offsets[partition + 1] - partition_offsets[partition] >= min_size:
            row_by_partition[partition] = row_count
            row_count += 1
    rows = np.zeros((row_count, item_count), np.uint8)
    for partition in range(len(row_by_partition)):
        if row_by_partition[partition]:
            for i in range(uint64(partition_offsets[partition]), uint64(partition_offsets[partition + 1])):
                rows[row_by_partition[partition], members[i]] = 1
    return rows, row_by_partition
