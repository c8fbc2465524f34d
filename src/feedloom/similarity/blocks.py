"""Computes top-k neighbours for matrices that do not fit in memory, with the same results as `top_k`.

A *block* holds the members of every partition that are in one range of positions. A range of rows is scored against
one block at a time. All of a pair's common partitions meet in one block, so merging the blocks' top k is exact.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numba import int64, uint32

from feedloom.kernels.jit import compile_kernel, make_array_type
from feedloom.similarity.scoring import ThreadBuffers, choose_dense_scans, score_rows
from feedloom.similarity.sparse_index import (
    MatrixIndices,
    MatrixParameters,
    PairWeights,
    SetBitmaps,
    SparseIndex,
    select_dense_rows,
)
from feedloom.similarity.types import (
    Costs,
    Degrees,
    ItemIndices,
    Mask,
    NeighbourLists,
    Offsets,
    PartitionIndices,
    Positions,
    SortKeys,
    compute_offsets,
)

_ENTRIES_PER_BATCH = 1 << 14
_RANK_MASK = 0xFFFFFFFF


class ItemLayout(NamedTuple):
    """The fields of `SparseIndex` whose size does not depend on the number of sets."""

    item_by_position: ItemIndices
    degrees: Degrees
    bitmaps: SetBitmaps
    bitmap_offsets: Offsets
    parameters: MatrixParameters


class Block(NamedTuple):
    partition_offsets: Offsets  # into `members`
    members: Positions


class RowScorer:
    """Call `load_rows`, then `score_block` with every block, and then `get_lists`."""

    def __init__(
        self,
        layout: ItemLayout,
        pair_weights: PairWeights,
        partition_matrices: MatrixIndices,
        rows: range,
        limit: int,
        rotate_ties: bool,
    ) -> None:
        """`rows` are positions within one block. `limit` and `rotate_ties` are as for `compute_neighbours`."""
        self._layout = layout
        self._pair_weights = pair_weights
        self._partition_matrices = partition_matrices
        self._rows = rows
        self._limit = min(limit, len(layout.degrees))
        self._rotate_ties = rotate_ties
        self.items = layout.item_by_position[rows.start : rows.stop]  # of the rows
        self._tie_origins = self.items.astype(np.int64)[:, None] * rotate_ties
        self._keys: SortKeys = np.zeros((len(rows), self._limit), np.int64)  # ascending in each row; 0 for none
        row_degrees = np.zeros(len(layout.degrees), np.int64)
        row_degrees[rows.start : rows.stop] = layout.degrees[rows.start : rows.stop].sum(axis=1)
        self._position_offsets = compute_offsets(row_degrees)
        self._partitions: PartitionIndices = np.empty(0, np.uint32)

    def load_rows(self, block: Block) -> None:
        """List the partitions of each row, from the `block` that contains the rows."""
        order = np.argsort(self._pair_weights, kind="stable")  # see `build_sparse_index`
        self._partitions = _transpose_rows(*block, order, self._position_offsets, self._rows.start, self._rows.stop)

    def score_block(self, block: Block, thread_count: int) -> None:
        """Merge the best neighbours in `block` into each row's list."""
        layout = self._layout
        dense_rows, dense_row_by_partition = select_dense_rows(layout.parameters, layout.bitmaps, *block)
        index = SparseIndex(
            **layout._asdict(),
            **block._asdict(),
            partition_matrices=self._partition_matrices,
            pair_weights=self._pair_weights,
            position_offsets=self._position_offsets,
            partitions=self._partitions,
            dense_rows=dense_rows,
            dense_row_by_partition=dense_row_by_partition,
        )
        costs = _sum_partition_sizes(block.partition_offsets, self._partitions, self._position_offsets)
        use_dense_scan = choose_dense_scans(index, costs)
        positions = np.flatnonzero(costs)
        batch_size = max(min(_ENTRIES_PER_BATCH // self._limit, len(positions) // (16 * thread_count)), 1)
        # The threads share this iterator. It starts from the highest degrees, whose rows cost most.
        batches = iter([positions[start : start + batch_size] for start in range(0, len(positions), batch_size)][::-1])

        def score_batches(_: int) -> None:
            buffers = ThreadBuffers.from_index(index)
            for batch in batches:
                self._score_batch(index, buffers, use_dense_scan, batch)

        with ThreadPoolExecutor(thread_count, "feedloom-similarity") as pool:
            list(pool.map(score_batches, range(thread_count)))

    def get_lists(self) -> NeighbourLists:
        """Return the list of each of `items`."""
        keys = self._keys[:, ::-1]
        is_entry = keys > 0
        halves = (
            keys[is_entry].view(np.int32).reshape(-1, 2)
        )  # tie rank and score; every supported CPU is little-endian
        lengths = is_entry.sum(axis=1)
        items = halves[:, 0] + np.repeat(self._tie_origins[:, 0].astype(np.int32), lengths)
        return NeighbourLists(
            offsets=compute_offsets(lengths), items=items, scores=halves[:, 1].copy().view(np.float32)
        )

    def _score_batch(
        self, index: SparseIndex, buffers: ThreadBuffers, use_dense_scan: Mask, positions: Positions
    ) -> None:
        limit = self._limit
        items = np.empty((len(positions), limit), np.int32)
        scores = np.empty(items.shape, np.float32)
        offsets = np.arange(len(positions)) * limit
        lengths = score_rows(
            index, buffers, use_dense_scan, limit, self._rotate_ties, positions, offsets, items.ravel(), scores.ravel()
        )
        rows = positions - self._rows.start
        keys = scores.view(np.int32).astype(np.int64) << 32 | (items - self._tie_origins[rows]) & _RANK_MASK
        keys[np.arange(limit) >= lengths[:, None]] = 0
        self._keys[rows] = np.sort(np.hstack([self._keys[rows], keys]), axis=1)[:, limit:]


def split_positions(positions: range, degrees: Degrees, max_pair_count: int, max_length: int) -> Sequence[range]:
    """Split `positions` into ranges of at most `max_length`, with about `max_pair_count` memberships at most."""
    pair_counts = np.cumsum(degrees[positions.start : positions.stop].sum(axis=1))
    boundaries = positions.start + 1 + np.flatnonzero(np.diff(pair_counts // max_pair_count))
    return [
        range(first, min(first + max_length, stop))
        for start, stop in pairwise([positions.start, *boundaries.tolist(), positions.stop])
        for first in range(start, stop, max_length)
    ]


@compile_kernel(
    make_array_type(int64),
    make_array_type(uint32),
    make_array_type(int64),
    make_array_type(int64),
    int64,
    int64,
    nogil=True,
)
def _transpose_rows(
    partition_offsets: Offsets,
    members: Positions,
    order: PartitionIndices,
    position_offsets: Offsets,
    start: int,
    stop: int,
) -> PartitionIndices:
    """Return the partitions, in `order`, of each position from `start` to `stop`."""
    partitions = np.empty(position_offsets[-1], np.uint32)
    cursors = position_offsets[start:stop].copy()
    for partition in order:
        for position in members[partition_offsets[partition] : partition_offsets[partition + 1]]:
            if start <= position < stop:
                partitions[cursors[position - start]] = partition
                cursors[position - start] += 1
    return partitions


@compile_kernel(make_array_type(int64), make_array_type(uint32), make_array_type(int64), nogil=True)
def _sum_partition_sizes(partition_offsets: Offsets, partitions: PartitionIndices, position_offsets: Offsets) -> Costs:
    costs = np.zeros(len(position_offsets) - 1, np.int64)
    for position in range(len(costs)):
        for partition in partitions[position_offsets[position] : position_offsets[position + 1]]:
            costs[position] += partition_offsets[partition + 1] - partition_offsets[partition]
    return costs
