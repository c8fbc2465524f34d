"""Computes each item's top-k neighbours in memory, for the engine's build and for `Predictor`.

The similarity of two items is the weighted sum of each matrix's measure. Only positive scores are kept. Among equal
scores, the larger item index ranks first, unless ties are rotated.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from numba import float32, int32, int64, uint64

from feedloom.errors import InputError, suggest_name
from feedloom.kernels.jit import compile_kernel, make_array_type
from feedloom.kernels.types import Mask
from feedloom.similarity.scoring import ThreadBuffers, choose_dense_scans, score_rows
from feedloom.similarity.sparse_index import build_sparse_index
from feedloom.similarity.types import (
    MEASURES,
    Degrees,
    IncidenceMatrix,
    ItemIndices,
    Lengths,
    NeighbourLists,
    Offsets,
    Positions,
    Similarities,
    compute_offsets,
)

COST_PER_NEIGHBOUR = 60  # selecting and writing one neighbour takes about as long as this many counter increments
COST_PER_BATCH = 12_000_000
PENDING_BATCHES_PER_THREAD = 3


def compute_neighbours(
    matrices: Sequence[IncidenceMatrix],
    item_count: int,
    limit: int | None,
    rotate_ties: bool = False,
    is_requested: Mask | None = None,
) -> NeighbourLists:
    """Return one list for each item index below `item_count`, with at most `limit` entries (None for no limit).

    With `rotate_ties`, the tie order of list i starts at index i - 1 and wraps around, so that each of many equal items
    is in the same number of lists. If the mask `is_requested` is given, the lists of other items are empty.
    """
    job = _SimilarityJob(matrices, item_count, limit, rotate_ties=rotate_ties)
    capacities = np.empty(item_count, np.int64)
    capacities[job.index.item_by_position] = job.capacities
    if is_requested is not None:
        capacities[~is_requested] = 0
    output = _allocate_lists(capacities)
    lengths = np.zeros(item_count, np.int64)

    def score_batch(positions: Positions) -> None:
        items = job.index.item_by_position[positions]
        lengths[items] = job.score_positions(positions, output.offsets[items], output)

    positions = np.flatnonzero(capacities[job.index.item_by_position])
    deque(job.map_batches(score_batch, positions), maxlen=0)
    return _compact_lists(output, lengths)


def compute_neighbour_batches(
    matrices: Sequence[IncidenceMatrix],
    item_count: int,
    limit: int | None,
    items: ItemIndices | None = None,
    degrees: Sequence[Degrees] | None = None,
) -> Iterator[tuple[ItemIndices, NeighbourLists]]:
    """Yield batches of items and their lists, in no particular order, while other threads compute the next batches.

    If `items` is given, only those are scored. `matrices` may then omit the sets that contain none of them, provided
    that `degrees` has each complete matrix's degrees, with shape `(item_count,)`.
    """
    job = _SimilarityJob(matrices, item_count, limit, degrees)

    def score_batch(positions: Positions) -> tuple[ItemIndices, NeighbourLists]:
        output = _allocate_lists(job.capacities[positions])
        lengths = job.score_positions(positions, output.offsets, output)
        return job.index.item_by_position[positions], _compact_lists(output, lengths)

    if items is None:
        return job.map_batches(score_batch, np.arange(item_count))
    return job.map_batches(score_batch, np.flatnonzero(np.isin(job.index.item_by_position, items)))


def get_cpu_count() -> int:
    """Return the number of CPUs that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class _SimilarityJob:
    """The index and per-thread buffers of one computation. Its arrays are indexed by position."""

    def __init__(
        self,
        matrices: Sequence[IncidenceMatrix],
        item_count: int,
        limit: int | None,
        degrees: Sequence[Degrees] | None = None,
        rotate_ties: bool = False,
    ) -> None:
        _validate_inputs(matrices, item_count, limit)
        if not matrices:
            matrices = [IncidenceMatrix(sets=np.zeros(0, np.int32), items=np.zeros(0, np.int32))]
        self.index, self.costs = build_sparse_index(matrices, item_count, degrees)
        self.limit = item_count if limit is None else min(limit, item_count)
        max_candidate_counts = self.costs - np.diff(self.index.position_offsets)
        self.capacities = np.minimum(max_candidate_counts, min(self.limit, item_count - 1))
        self.use_dense_scan = choose_dense_scans(self.index, self.costs)
        self.rotate_ties = rotate_ties
        self._thread_local = threading.local()

    def score_positions(self, positions: Positions, offsets: Offsets, output: NeighbourLists) -> Lengths:
        """Write the list of `positions[i]` into `output`, starting at `offsets[i]`. Returns the lists' lengths."""
        if self.limit == 0:
            return np.zeros(len(positions), np.int64)
        if not hasattr(self._thread_local, "buffers"):
            self._thread_local.buffers = ThreadBuffers.from_index(self.index)
        buffers = self._thread_local.buffers
        return score_rows(
            self.index,
            buffers,
            self.use_dense_scan,
            self.limit,
            self.rotate_ties,
            positions,
            offsets,
            output.items,
            output.scores,
        )

    def map_batches[T](self, task: Callable[[Positions], T], positions: Positions) -> Iterator[T]:
        """Yield the result of `task` on batches of `positions` of about equal cost. Few results are held at a time."""
        costs = self.costs[positions] + COST_PER_NEIGHBOUR * (self.capacities[positions] + 1)
        batch_indices = np.cumsum(costs) // COST_PER_BATCH
        batches = np.split(positions, np.flatnonzero(np.diff(batch_indices)) + 1)
        thread_count = min(len(batches), get_cpu_count())
        if thread_count == 1:
            yield from map(task, batches)
            return
        with ThreadPoolExecutor(thread_count, "feedloom-similarity") as pool:
            pending: deque[Future[T]] = deque()
            # One popular item can cost more than a whole batch, so start from the highest degrees.
            for batch in reversed(batches):
                pending.append(pool.submit(task, batch))
                if len(pending) > PENDING_BATCHES_PER_THREAD * thread_count:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()


def _validate_inputs(matrices: Sequence[IncidenceMatrix], item_count: int, limit: int | None) -> None:
    """Raise `InputError` for any value out of range. The kernels do no bounds checks."""
    if limit is not None and limit < 0:
        raise InputError(f"limit must be None or at least 0, not {limit}")
    for matrix_index, matrix in enumerate(matrices):
        field = f"matrices[{matrix_index}]"
        if matrix.measure not in MEASURES:
            raise InputError(
                f"{field} has the unknown measure {matrix.measure!r}; {suggest_name(matrix.measure, MEASURES)}"
            )
        if len(matrix.sets) != len(matrix.items):
            raise InputError(f"{field} has {len(matrix.sets)} set indices for {len(matrix.items)} item indices")
        for name, indices, stop in (("sets", matrix.sets, 2**31 - 1), ("items", matrix.items, item_count)):
            if len(indices) and not 0 <= np.min(indices) <= np.max(indices) < stop:
                raise InputError(f"{field}.{name} has an index outside 0 to {stop - 1}")
        if not np.isfinite(matrix.weight):
            raise InputError(f"{field}.weight must be finite, not {matrix.weight}")
        if matrix.min_common < 1:
            raise InputError(f"{field}.min_common must be at least 1, not {matrix.min_common}")
        if not matrix.shrink >= 0:
            raise InputError(f"{field}.shrink must be at least 0, not {matrix.shrink}")
        if matrix.max_set_size is not None and matrix.max_set_size < 2:
            raise InputError(f"{field}.max_set_size must be at least 2, not {matrix.max_set_size}")


def _allocate_lists(capacities: Lengths) -> NeighbourLists:
    """Return uninitialised lists, of which list i has `capacities[i]` entries."""
    offsets = compute_offsets(capacities)
    items = np.empty(offsets[-1], np.int32)
    return NeighbourLists(offsets=offsets, items=items, scores=np.empty(offsets[-1], np.float32))


def _compact_lists(lists: NeighbourLists, lengths: Lengths) -> NeighbourLists:
    """Return the first `lengths[i]` entries of each list i, without gaps. Overwrites the arrays of `lists`."""
    offsets = compute_offsets(lengths)
    _move_entries(lists.offsets, offsets, lists.items, lists.scores)
    items = lists.items[: offsets[-1]]
    scores = lists.scores[: offsets[-1]]
    if 2 * len(items) < len(lists.items):  # a view would keep the unused capacity allocated
        return NeighbourLists(offsets=offsets, items=items.copy(), scores=scores.copy())
    return NeighbourLists(offsets=offsets, items=items, scores=scores)


@compile_kernel(make_array_type(int64), make_array_type(int64), int32[::1], float32[::1], nogil=True)
def _move_entries(old_offsets: Offsets, new_offsets: Offsets, items: ItemIndices, scores: Similarities) -> None:
    """Move each row of `items` and `scores` in place, from `old_offsets` down to `new_offsets`."""
    for row in range(len(new_offsets) - 1):
        gap = old_offsets[row] - new_offsets[row]
        if gap > 0:
            for offset in range(new_offsets[row], new_offsets[row + 1]):
                source = uint64(offset + gap)
                target = uint64(offset)
                items[target] = items[source]
                scores[target] = scores[source]
