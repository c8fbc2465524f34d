"""Scores rows of the item-by-item product, and keeps the top k of each.

Two algorithms give bit-identical results. The *dense scan* handles a single matrix: it counts intersections in 16-bit
counters, then compares 64 at a time with the smallest count that could still reach the top k. *Sparse accumulation*
handles every other case, and rows that increment too few counters to be worth a scan.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import boolean, float32, int32, int64, typeof, uint64
from numpy.typing import NDArray

from feedloom.kernels.jit import compile_kernel, inline_kernel, make_array_type
from feedloom.kernels.simd import (
    LANE_COUNT,
    compare_lanes_at_least,
    count_set_bits,
    count_trailing_zeros,
    prefetch_element,
)
from feedloom.similarity.selection import (
    STACK_SIZE,
    SortStack,
    pack_sort_key,
    select_top_keys,
    unpack_score,
    write_top_k,
)
from feedloom.similarity.sparse_index import (
    JACCARD,
    MEASURE_COLUMN,
    MIN_COMMON_COLUMN,
    SHRINK_COLUMN,
    SORENSEN,
    UNION,
    WEIGHT_COLUMN,
    DenseRows,
    SparseIndex,
    build_sparse_index,
    supports_dense_scan,
)
from feedloom.similarity.types import (
    Costs,
    IncidenceMatrix,
    ItemIndices,
    Lengths,
    Mask,
    Offsets,
    Positions,
    Similarities,
    SortKeys,
)

type Counters = NDArray[np.uint16]  # by position: the size of the intersection with the current row
type Accumulators = NDArray[np.float64]  # (positions, matrices, 2): intersection size, and sum of pair weights
type VisitedFlags = NDArray[np.uint8]  # by position

MIN_POSITIVE_KEY = 1 << 32  # the smallest sort key of a positive score
MAX_COUNTER_VALUE = 65535
SCAN_CHUNK_SIZE = 8 * LANE_COUNT  # counters that are compared with one threshold
SCANNED_COUNTERS_PER_INCREMENT = 100  # a scan covers this many in the extra time that one sparse increment takes


class ThreadBuffers(NamedTuple):
    """One thread's working memory. `counters`, `accumulators` and `visited` are all zero between rows."""

    counters: Counters
    accumulators: Accumulators
    visited: VisitedFlags
    candidates: Positions
    keys: SortKeys
    stack: SortStack

    @classmethod
    def from_index(cls, index: SparseIndex) -> ThreadBuffers:
        """Allocate buffers for `index`, padded for SIMD loads and for branchless writes past the last entry."""
        item_count, matrix_count = index.degrees.shape
        return cls(
            counters=np.zeros(item_count + LANE_COUNT, np.uint16),
            accumulators=np.zeros((item_count, matrix_count, 2)),
            visited=np.zeros(item_count, np.uint8),
            candidates=np.empty(item_count + 2, np.uint32),
            keys=np.empty(item_count + 1, np.int64),
            stack=np.empty(STACK_SIZE, np.int64),
        )


@inline_kernel
def _compute_measure(measure: float, common: float, degree: float, other_degree: float, shrink: float) -> Any:
    """Return the Jaccard, Sørensen or cosine similarity of two items with `common` sets in common."""
    if measure == JACCARD:
        return common / (degree + other_degree - common + shrink)
    if measure == SORENSEN:
        return 2 * common / (degree + other_degree + shrink)
    return common / (np.sqrt(degree * other_degree) + shrink)


@inline_kernel
def _get_tie_rank(index: SparseIndex, position: int, tie_origin: int) -> Any:
    """Return the lower half of the sort key of the item at `position`: its index minus `tie_origin`, modulo 2 ** 32."""
    return (np.int64(index.item_by_position[position]) - tie_origin) & 0xFFFFFFFF


@inline_kernel
def _add_dense_rows(rows: DenseRows, counters: Counters, first: int, second: int, third: int, fourth: int) -> None:
    """Add four of `rows` to `counters` in one vectorised pass."""
    first_row = rows[first]
    second_row = rows[second]
    third_row = rows[third]
    fourth_row = rows[fourth]
    for i in range(len(first_row)):
        counters[i] += np.uint8(first_row[i] + second_row[i] + third_row[i] + fourth_row[i])


@inline_kernel
def _count_intersections(index: SparseIndex, counters: Counters, position: int) -> None:
    """Add to `counters` the number of partitions that each other item shares with the item at `position`."""
    members = index.members
    offsets = index.partition_offsets
    first_pending = second_pending = third_pending = 0  # dense rows, which are added four at a time
    last_entry = uint64(len(index.partitions) - 1)
    for entry in range(uint64(index.position_offsets[position]), uint64(index.position_offsets[position + 1])):
        # Partitions are read in random order. Prefetching past this row is useful, since the next position follows.
        prefetch_element(offsets, index.partitions[min(entry + uint64(8), last_entry)])
        prefetch_offset = offsets[index.partitions[min(entry + uint64(4), last_entry)]]
        for cache_line in range(3):
            prefetch_element(members, prefetch_offset + 16 * cache_line)
        partition = index.partitions[entry]
        dense_row: Any = np.int64(index.dense_row_by_partition[partition]) if len(index.dense_rows) > 1 else 0
        if not dense_row:
            for i in range(uint64(offsets[partition]), uint64(offsets[partition + uint64(1)])):
                counters[members[i]] += 1
        elif third_pending:
            _add_dense_rows(index.dense_rows, counters, first_pending, second_pending, third_pending, dense_row)
            first_pending = second_pending = third_pending = 0
        else:
            third_pending = second_pending
            second_pending = first_pending
            first_pending = dense_row
    if first_pending:
        _add_dense_rows(index.dense_rows, counters, first_pending, second_pending, third_pending, 0)
    counters[position] = 0


@inline_kernel
def _find_counters_at_least(counters: Counters, start: int, stop: int, threshold: int, output: Positions) -> int:
    """Write to `output` the positions from `start` to `stop` whose counter is at least `threshold`. Returns how many.

    Two entries are written per iteration even if fewer match, so a block with up to two matches takes no branch.
    """
    output_count = uint64(0)
    for block_start in range(start, stop, LANE_COUNT):
        matches = compare_lanes_at_least(counters, block_start, threshold)
        count_after_block = output_count + uint64(count_set_bits(matches))
        while True:
            for _ in range(2):
                output[output_count] = block_start + count_trailing_zeros(matches | 1 << LANE_COUNT - 1)
                matches &= matches - 1
                output_count += uint64(1)
            if not matches:
                break
        output_count = count_after_block
    return int(np.int64(output_count))


@inline_kernel
def _scan_counters(
    index: SparseIndex, buffers: ThreadBuffers, position: int, limit: int, min_key: int, tie_origin: int
) -> int:
    """Fill `buffers.keys` with a superset of the top `limit` keys that are at least `min_key`. Returns its size."""
    counters = buffers.counters
    keys = buffers.keys
    degrees = index.degrees
    weight = index.parameters[0, WEIGHT_COLUMN]
    measure = index.parameters[0, MEASURE_COLUMN]
    min_common = int(index.parameters[0, MIN_COMMON_COLUMN])
    shrink = index.parameters[0, SHRINK_COLUMN]
    degree = float(degrees[position, 0])
    min_score = unpack_score(min_key)
    key_count = 0
    if min_common > degree:
        return 0
    for start in range(0, len(degrees), SCAN_CHUNK_SIZE):
        # Degrees ascend, so the chunk's first degree gives an upper bound on its scores.
        min_degree = max(float(degrees[uint64(start), 0]), 1.0)
        while np.float32(weight * _compute_measure(measure, float(min_common), degree, min_degree, shrink)) < min_score:
            min_common += 1
            if min_common > degree:
                return key_count
        stop = min(start + SCAN_CHUNK_SIZE, len(degrees))
        for i in range(_find_counters_at_least(counters, start, stop, min_common, buffers.candidates)):
            other = buffers.candidates[i]
            score = weight * _compute_measure(measure, float(counters[other]), degree, float(degrees[other, 0]), shrink)
            key = pack_sort_key(score, _get_tie_rank(index, other, tie_origin))
            keys[uint64(key_count)] = key
            key_count += key >= min_key
        if key_count >= 2 * limit:
            key_count, min_key = select_top_keys(keys, key_count, limit)
            min_score = unpack_score(min_key)
    return key_count


@inline_kernel
def _accumulate_sparse_row(
    index: SparseIndex, buffers: ThreadBuffers, position: int, limit: int, tie_origin: int
) -> int:
    """Fill `buffers.keys` with a superset of the top `limit` keys of the item at `position`. Returns its size."""
    accumulators = buffers.accumulators
    visited = buffers.visited
    candidates = buffers.candidates
    candidate_count = uint64(0)
    for entry in range(index.position_offsets[position], index.position_offsets[position + 1]):
        partition = index.partitions[entry]
        partition_matrix = uint64(index.partition_matrices[partition])
        pair_weight = index.pair_weights[partition]
        increment = 1.0 if pair_weight else 0.0
        for member in range(uint64(index.partition_offsets[partition]), uint64(index.partition_offsets[partition + 1])):
            other = index.members[member]
            candidates[candidate_count] = other
            candidate_count += uint64(visited[other] == 0)
            visited[other] = 1
            accumulators[other, partition_matrix, 0] += increment
            accumulators[other, partition_matrix, 1] += pair_weight

    keys = buffers.keys
    degrees = index.degrees
    bitmaps = index.bitmaps
    parameters = index.parameters
    key_count = 0
    min_key = MIN_POSITIVE_KEY
    for i in range(candidate_count):
        other = candidates[i]
        visited[other] = 0
        total = 0.0
        for matrix in range(len(parameters)):
            common = accumulators[other, matrix, 0]
            score = accumulators[other, matrix, 1]
            accumulators[other, matrix, 0] = 0
            accumulators[other, matrix, 1] = 0
            for word in range(uint64(index.bitmap_offsets[matrix]), uint64(index.bitmap_offsets[matrix + 1])):
                common += count_set_bits(bitmaps[position, word] & bitmaps[other, word])
            measure = parameters[matrix, MEASURE_COLUMN]
            if measure != UNION:
                degree = float(degrees[position, matrix])
                other_degree = float(degrees[other, matrix])
                score = _compute_measure(measure, common, degree, other_degree, parameters[matrix, SHRINK_COLUMN])
            has_min_common = common >= parameters[matrix, MIN_COMMON_COLUMN]
            total += parameters[matrix, WEIGHT_COLUMN] * score if has_min_common else 0.0
        key = pack_sort_key(total, _get_tie_rank(index, other, tie_origin))
        keys[uint64(key_count)] = key
        key_count += (key >= min_key) & (other != position)
        if key_count >= 2 * limit:
            key_count, min_key = select_top_keys(keys, key_count, limit)
    return key_count


def choose_dense_scans(index: SparseIndex, costs: Costs) -> Mask:
    """Return, for each position, whether the dense scan is both applicable and faster than sparse accumulation."""
    fits_counter = index.degrees[:, 0] <= MAX_COUNTER_VALUE
    is_faster = costs * SCANNED_COUNTERS_PER_INCREMENT >= len(costs)
    return np.asarray(supports_dense_scan(index.parameters, index.bitmaps) & fits_counter & is_faster)


def _infer_numba_types() -> tuple[Any, Any]:
    """Return the numba types of `SparseIndex` and `ThreadBuffers`."""
    index, _ = build_sparse_index([IncidenceMatrix(sets=np.arange(2), items=np.arange(2))], 2)
    return typeof(index), typeof(ThreadBuffers.from_index(index))


@compile_kernel(
    *_infer_numba_types(),
    make_array_type(boolean),
    int64,
    boolean,
    make_array_type(int64),
    make_array_type(int64),
    int32[::1],
    float32[::1],
    nogil=True,
)
def score_rows(
    index: SparseIndex,
    buffers: ThreadBuffers,
    use_dense_scan: Mask,
    limit: int,
    rotate_ties: bool,
    positions: Positions,
    offsets: Offsets,
    items: ItemIndices,
    scores: Similarities,
) -> Lengths:
    """Write the top `limit` neighbours of `positions[i]` to `items` and `scores`, starting at `offsets[i]`.

    `use_dense_scan` is indexed by position. Returns the length of each list, with the shape of `positions`.
    """
    lengths = np.zeros(len(positions), np.int64)
    previous_kth_score = 0.0
    for i, position in enumerate(positions):
        tie_origin: Any = np.int64(index.item_by_position[position]) if rotate_ties else 0
        if use_dense_scan[position]:
            _count_intersections(index, buffers.counters, position)
            # Rows of similar degree have similar k-th scores. A threshold that is too high costs only another scan.
            for fraction in (0.9, 0.6, 0.0):
                min_key = max(pack_sort_key(previous_kth_score * fraction, 0), MIN_POSITIVE_KEY)
                key_count = _scan_counters(index, buffers, position, limit, min_key, tie_origin)
                if key_count >= limit or min_key == MIN_POSITIVE_KEY:
                    break
            buffers.counters[:] = 0
        else:
            key_count = _accumulate_sparse_row(index, buffers, position, limit, tie_origin)
        lengths[i] = min(key_count, limit)
        write_top_k(buffers.keys, key_count, lengths[i], buffers.stack, items[offsets[i] :], scores[offsets[i] :])
        if tie_origin:
            for offset in range(offsets[i], offsets[i] + lengths[i]):
                items[offset] += tie_origin
        previous_kth_score = scores[offsets[i] + limit - 1] if key_count >= limit else 0.0
    return lengths
