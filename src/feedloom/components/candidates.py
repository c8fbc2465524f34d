"""The merged candidates of one request, as columns."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numba import types
from numpy.typing import ArrayLike, NDArray

from feedloom.filtering.nominations import NOMINATION_DTYPE
from feedloom.index.validation import check_range, parse_indices, parse_scores
from feedloom.kernels.jit import compile_kernel
from feedloom.kernels.types import BYTES, INT32_ARRAY, INT64_ARRAY, Indices, Offsets, Rows, Scores

RankMatrix = NDArray[np.int32]  # shape (candidates, sources): the rank from 0 in the source's list, or -1
RANK_MATRIX = types.int32[:, ::1]


class Candidates(NamedTuple):
    """The first four fields have one entry for each candidate."""

    rows: Rows
    merged: Scores
    ranks: RankMatrix
    main_sources: Indices  # the source that contributed most to `merged`
    list_offsets: Offsets  # the index in `packed_nominations` of each source's first nomination
    packed_nominations: bytes  # the packed nominations of all sources, concatenated
    sources: Sequence[str]
    placed_count: int = 0  # for a rule: the number of leading candidates that are already on the page

    def scores(self) -> Scores:
        """Return each source's own score for each candidate, or NaN, with shape (candidates, sources)."""
        source_scores = np.frombuffer(self.packed_nominations, NOMINATION_DTYPE)["score"]
        return np.where(self.ranks < 0, np.nan, source_scores[self.list_offsets[:-1] + self.ranks])

    def filter_by(self, mask: ArrayLike) -> Candidates:
        """Return a copy with only the candidates whose entry in the boolean `mask` is true."""
        is_kept = parse_scores(mask, "mask", len(self.rows)) != 0
        return self._replace(
            rows=self.rows[is_kept],
            merged=self.merged[is_kept],
            ranks=self.ranks[is_kept],
            main_sources=self.main_sources[is_kept],
        )

    def copy(self) -> Candidates:
        """Return a copy that shares no mutable array or list with this one."""
        return Candidates(
            rows=self.rows.copy(),
            merged=self.merged.copy(),
            ranks=self.ranks.copy(),
            main_sources=self.main_sources.copy(),
            list_offsets=self.list_offsets.copy(),
            packed_nominations=self.packed_nominations,
            sources=list(self.sources),
            placed_count=self.placed_count,
        )

    def prepend_placed(self, placed: Rows) -> Candidates:
        """Return a copy that starts with the `placed` rows. They have no source, and the highest merged score."""
        return self._replace(
            rows=np.concatenate([placed, self.rows]),
            merged=np.concatenate([np.full(len(placed), self.merged.max(initial=0.0)), self.merged]),
            ranks=np.concatenate([np.full((len(placed), len(self.sources)), -1, np.int32), self.ranks]),
            main_sources=np.concatenate([np.zeros(len(placed), np.int32), self.main_sources]),
            placed_count=len(placed),
        )

    def get_provenance(self, indices: Indices) -> list[dict[str, float]]:
        """Return, for the candidate at each of `indices`, the score from each source that proposed it."""
        indices = parse_indices(indices, "indices")
        check_range(indices, "indices", 0, len(self.ranks))
        positions, sources, scores = _list_source_scores(
            self.ranks, self.packed_nominations, self.list_offsets, indices
        )
        provenance: list[dict[str, float]] = [{} for _ in range(len(indices))]
        source_names = self.sources
        for position, source, score in zip(positions.tolist(), sources.tolist(), scores.tolist(), strict=True):
            provenance[position][source_names[source]] = score
        return provenance


@compile_kernel(RANK_MATRIX, BYTES, INT64_ARRAY, INT32_ARRAY, checked=False)
def _list_source_scores(
    ranks: RankMatrix, packed_nominations: bytes, offsets: Offsets, indices: Indices
) -> tuple[Indices, Indices, Scores]:
    """Return the position in `indices`, the source and the score of each nomination of those candidates."""
    nominations = np.frombuffer(packed_nominations, NOMINATION_DTYPE)
    capacity = len(indices) * ranks.shape[1]
    positions = np.empty(capacity, np.int32)
    sources = np.empty(capacity, np.int32)
    scores = np.empty(capacity)
    count = 0
    for position, candidate in enumerate(indices):
        for source in range(ranks.shape[1]):
            rank = ranks[candidate, source]
            if rank >= 0:
                positions[count] = position
                sources[count] = source
                scores[count] = nominations[offsets[source] + rank].score
                count += 1
    return positions[:count], sources[:count], scores[:count]
