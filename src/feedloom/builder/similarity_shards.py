"""The steps that compute set similarity over a partitioned dataset, and write the lists. See `similarity.blocks`."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from feedloom.builder.dataset import BuildDataset
from feedloom.builder.executor import BuildExecutor, StepContext
from feedloom.builder.neighbour_artifact import make_neighbour_arrays, write_neighbour_shard
from feedloom.builder.partitioned_dataset import PartitionedDataset, StoredChunk
from feedloom.builder.spill import (
    ArrayRef,
    ShardedRows,
    read_array,
    read_concatenated,
    select_shard,
    write_sharded_rows,
)
from feedloom.config.schema import EngineMatrixSettings
from feedloom.kernels.types import NO_KEYS, NO_ROWS, Indices, Keys, Offsets
from feedloom.similarity.blocks import Block, ItemLayout, RowScorer, split_positions
from feedloom.similarity.sparse_index import (
    create_bitmaps,
    encode_parameters,
    group_pairs,
    order_by_degree,
    select_largest_sizes,
    split_sets,
)
from feedloom.similarity.top_k import get_cpu_count
from feedloom.similarity.types import (
    Degrees,
    IncidenceMatrix,
    ItemIndices,
    Lengths,
    NeighbourLists,
    Positions,
    compute_offsets,
)
from feedloom.storage.steps import Steps

MAX_BLOCK_PAIRS = 1 << 23  # a step holds one block and one range of rows, at 4 bytes a pair each
MAX_SHARD_ENTRIES = 1 << 21  # of the lists that one step computes
_SHARDS_PER_THREAD = 4  # on a cluster, for load balancing
_SETS, _PIECES, _BLOCKS = "sets", "block pieces", "blocks"  # spill groups


class SimilarityJob(NamedTuple):
    name: str  # of the artifact
    keys: Keys  # of the items or authors that are compared
    limit: int
    rotate_ties: bool


class _StoredSets(NamedTuple):
    """Some sets of one matrix."""

    sizes: ArrayRef
    members: ArrayRef


class _SetGroup(NamedTuple):
    sets: _StoredSets
    items: ItemIndices  # the distinct members
    degrees: Degrees  # of those
    largest_sizes: Lengths


class _Matrix:
    """The totals over one matrix's sets."""

    def __init__(self, settings: EngineMatrixSettings, item_count: int) -> None:
        self.parameters = IncidenceMatrix(NO_ROWS, NO_ROWS, **dict(settings))
        self.groups: list[_StoredSets] = []
        self.degrees = np.zeros(item_count, np.int32)
        self.largest_sizes: Lengths = NO_KEYS

    def add_group(self, group: _SetGroup) -> None:
        if len(group.items):
            self.groups.append(group.sets)
            self.degrees[group.items] += group.degrees
            self.largest_sizes = select_largest_sizes(np.concatenate([self.largest_sizes, group.largest_sizes]))


class _Piece(NamedTuple):
    """The partitions of one `_StoredSets`, split by block."""

    matrix_index: int
    pair_weights: ArrayRef
    sizes: ArrayRef  # shape (blocks, partitions)
    members: ShardedRows
    bitmap_sets: list[ItemIndices]


class _StoredBlocks(NamedTuple):
    pair_weights: ArrayRef
    partition_counts: list[int]  # by matrix
    blocks: list[_StoredSets]


def write_similarity_shards(
    dataset: PartitionedDataset,
    job: SimilarityJob,
    settings: Mapping[str, EngineMatrixSettings],
    targets: Indices,
    item_sets: Mapping[str, tuple[Indices, Indices]],
) -> Steps[int]:
    """Write the lists of `job`, and return their total length.

    The matrix "users" pairs each event's user with `targets[item]`. The others are in `item_sets`.
    """
    executor = dataset.executor
    item_count = len(job.keys)
    matrices = []
    for name in (name for name in settings if settings[name].weight):
        matrix = _Matrix(settings[name], item_count)
        if name in item_sets:
            yield from executor.run_steps(_store_sets, [item_sets[name]], item_count, consume=matrix.add_group)
        else:
            shared = dataset.header, targets, item_count
            yield from executor.run_steps(_store_user_sets, dataset.chunks, *shared, consume=matrix.add_group)
        if matrix.groups:
            matrices.append(matrix)
    entry_count = (yield from _score_matrices(executor, job, matrices)) if matrices else 0
    for group_name in (_SETS, _BLOCKS):
        executor.context.store.delete_group(group_name)
    return entry_count


def _score_matrices(executor: BuildExecutor, job: SimilarityJob, matrices: Sequence[_Matrix]) -> Steps[int]:
    item_count = len(job.keys)
    degrees = np.column_stack([matrix.degrees for matrix in matrices])
    item_by_position, position_by_item = order_by_degree(degrees)
    degrees = degrees[item_by_position]
    used_positions = range(item_count - np.count_nonzero(degrees.any(axis=1)), item_count)
    ranges = split_positions(used_positions, degrees, MAX_BLOCK_PAIRS, item_count)

    inputs = [(index, group) for index, matrix in enumerate(matrices) for group in matrix.groups]
    totals = [(matrix.parameters, matrix.degrees, matrix.largest_sizes) for matrix in matrices]
    stops = np.array([positions.stop for positions in ranges])
    pieces: list[_Piece] = yield from executor.map_steps(_split_by_block, inputs, totals, position_by_item, stops)
    block_inputs = (
        ([piece.sizes.slice_rows(i, i + 1) for piece in pieces], select_shard((piece.members for piece in pieces), i))
        for i in range(len(ranges))
    )
    blocks = yield from executor.map_steps(_assemble_block, block_inputs)
    (pair_weights,) = yield from executor.map_steps(_assemble_weights, [[piece.pair_weights for piece in pieces]])
    executor.context.store.delete_group(_PIECES)

    pieces_by_matrix = [[piece for piece in pieces if piece.matrix_index == i] for i in range(len(matrices))]
    bitmaps = [
        create_bitmaps([position_by_item[members] for piece in own for members in piece.bitmap_sets], item_count)
        for own in pieces_by_matrix
    ]
    layout = ItemLayout(
        item_by_position=item_by_position,
        degrees=degrees,
        bitmaps=np.hstack(bitmaps),
        bitmap_offsets=compute_offsets(np.array([words.shape[1] for words in bitmaps])),
        parameters=encode_parameters([matrix.parameters for matrix in matrices]),
    )
    del bitmaps
    partition_counts = [sum(piece.pair_weights.shape[0] for piece in own) for own in pieces_by_matrix]
    max_pair_count = MAX_BLOCK_PAIRS
    if executor.parallelism > 1:
        max_pair_count = min(max_pair_count, int(degrees.sum()) // (_SHARDS_PER_THREAD * executor.parallelism) + 1)
    shards = [
        (block_index, rows)
        for block_index, positions in enumerate(ranges)
        for rows in split_positions(positions, degrees, max_pair_count, max(MAX_SHARD_ENTRIES // job.limit, 1))
    ]
    stored = _StoredBlocks(pair_weights=pair_weights, partition_counts=partition_counts, blocks=blocks)
    return sum((yield from executor.map_steps(_write_shard, shards, job, layout, stored)))


def _store_user_sets(
    context: StepContext, chunk: StoredChunk, header: BuildDataset, targets: Indices, item_count: int
) -> _SetGroup:
    dataset = chunk.load_dataset(context.store, header)
    return _store_sets(context, dataset.get_positive_pairs(targets[dataset.event_items]), item_count)


def _store_sets(context: StepContext, pairs: tuple[Indices, Indices], item_count: int) -> _SetGroup:
    sizes, members, degrees = group_pairs(IncidenceMatrix(*pairs), item_count)
    items = np.flatnonzero(degrees).astype(np.int32)
    sets = _StoredSets(sizes=context.store.write_array(_SETS, sizes), members=context.store.write_array(_SETS, members))
    return _SetGroup(sets=sets, items=items, degrees=degrees[items], largest_sizes=select_largest_sizes(sizes))


def _split_by_block(
    context: StepContext,
    group: tuple[int, _StoredSets],
    totals: Sequence[tuple[IncidenceMatrix, Degrees, Lengths]],
    position_by_item: Positions,
    block_stops: Offsets,
) -> _Piece:
    matrix_index, sets = group
    parameters, degrees, largest_sizes = totals[matrix_index]
    sizes, items = context.store.read_arrays(sets)
    sizes, pair_weights, bitmap_sets = split_sets(parameters, sizes, items, degrees, largest_sizes)
    positions = position_by_item[items].astype(np.uint32)
    blocks = block_stops.searchsorted(positions, "right")
    cells = blocks * len(sizes) + np.repeat(np.arange(len(sizes)), sizes)
    block_sizes = np.bincount(cells, minlength=len(block_stops) * len(sizes)).astype(np.int32)
    return _Piece(
        matrix_index=matrix_index,
        pair_weights=context.store.write_array(_PIECES, pair_weights),
        sizes=context.store.write_array(_PIECES, block_sizes.reshape(len(block_stops), -1)),
        members=write_sharded_rows(context.store, _PIECES, positions, blocks, len(block_stops)),
        bitmap_sets=[members.copy() for members in bitmap_sets],
    )


def _assemble_block(context: StepContext, refs: tuple[list[ArrayRef], list[ArrayRef]]) -> _StoredSets:
    store = context.store
    sizes = store.write_array(_BLOCKS, np.hstack(store.read_arrays(refs[0]))[0])
    return _StoredSets(sizes=sizes, members=store.write_array(_BLOCKS, read_concatenated(store, refs[1])))


def _assemble_weights(context: StepContext, refs: list[ArrayRef]) -> ArrayRef:
    return context.store.write_array(_BLOCKS, read_concatenated(context.store, refs))


def _write_shard(
    context: StepContext, shard: tuple[int, range], job: SimilarityJob, layout: ItemLayout, stored: _StoredBlocks
) -> Steps[int]:
    seeds, lists = yield from context.writer.compute(_score_shard, context, *shard, job, layout, stored)
    arrays = make_neighbour_arrays(job.keys, lists.offsets, lists.items.astype(np.int32, copy=False), lists.scores)
    return (yield from write_neighbour_shard(context, job.name, arrays, seeds.astype(np.int32, copy=False)))


def _score_shard(
    context: StepContext, block_index: int, rows: range, job: SimilarityJob, layout: ItemLayout, stored: _StoredBlocks
) -> tuple[ItemIndices, NeighbourLists]:
    def read_block(index: int) -> Block:
        sizes, members = context.store.read_arrays(stored.blocks[index])
        return Block(partition_offsets=compute_offsets(sizes), members=members)

    partition_matrices = np.repeat(np.arange(len(stored.partition_counts), dtype=np.int32), stored.partition_counts)
    pair_weights = read_array(context.store, stored.pair_weights)
    scorer = RowScorer(layout, pair_weights, partition_matrices, rows, job.limit, job.rotate_ties)
    thread_count = context.thread_count or get_cpu_count()
    block = read_block(block_index)
    scorer.load_rows(block)
    scorer.score_block(block, thread_count)
    del block
    for index in range(len(stored.blocks)):
        if index != block_index:
            scorer.score_block(read_block(index), thread_count)
    return scorer.items, scorer.get_lists()
