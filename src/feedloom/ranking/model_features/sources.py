"""The merged score, and the score and rank that each nominator gave the candidate."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from feedloom.components.candidates import RANK_MATRIX, Candidates, RankMatrix
from feedloom.components.context import Context
from feedloom.filtering.nominations import NOMINATION_DTYPE
from feedloom.kernels.jit import compile_kernel
from feedloom.kernels.types import BYTES, INT32_ARRAY, INT64_ARRAY, Floats, Indices, Offsets
from feedloom.ranking.model_features.base import MIN_DIVISOR, Columns, FeatureGroup


class SourceFeatures(FeatureGroup):
    """`sources` counts the model's nominators that proposed the candidate. The features of the others are NaN.

    `NAME.rank` is negated, so that NaN, which trees treat as the lowest value, means the worst rank.
    """

    def __init__(self, sources: Sequence[str]) -> None:
        super().__init__(sources)
        self._source_names = [(f"{name}.score", f"{name}.score_to_best", f"{name}.rank") for name in sources]
        self.names = ["merged", "merged_to_best", "sources", *(name for names in self._source_names for name in names)]

    def compute_columns(self, context: Context, candidates: Candidates) -> Columns:
        present = candidates.sources
        source_indices = np.array([present.index(name) if name in present else -1 for name in self.sources], np.int32)
        source_counts, scores, relative_scores, negated_ranks = _gather_source_scores(
            candidates.ranks, candidates.packed_nominations, candidates.list_offsets, source_indices
        )
        columns: dict[str, ArrayLike] = {
            "merged": candidates.merged,
            "merged_to_best": candidates.merged * (1 / candidates.merged.max(initial=MIN_DIVISOR)),
            "sources": source_counts,
        }
        for index, (score_name, relative_score_name, rank_name) in enumerate(self._source_names):
            columns[score_name] = scores[index]
            columns[relative_score_name] = relative_scores[index]
            columns[rank_name] = negated_ranks[index]
        return columns


@compile_kernel(RANK_MATRIX, BYTES, INT64_ARRAY, INT32_ARRAY, checked=False)
def _gather_source_scores(
    ranks: RankMatrix, packed_nominations: bytes, offsets: Offsets, source_indices: Indices
) -> tuple[Floats, Floats, Floats, Floats]:
    """Return each candidate's number of sources, then its scores, relative scores and negated ranks.

    The last three have shape (model's sources, candidates). `source_indices` has the column in `ranks` of each of the
    model's sources, or -1.
    """
    nominations = np.frombuffer(packed_nominations, NOMINATION_DTYPE)
    shape = len(source_indices), len(ranks)
    source_counts = np.zeros(len(ranks))
    scores = np.full(shape, math.nan)
    relative_scores = np.full(shape, math.nan)
    negated_ranks = np.full(shape, math.nan)
    for index, source in enumerate(source_indices):
        if source < 0 or nominations[offsets[source]].row < 0:  # absent, or its list is empty
            continue
        scale = 1 / abs(nominations[offsets[source]].score)
        for candidate in range(len(ranks)):
            rank = ranks[candidate, source]
            if rank >= 0:
                score = nominations[offsets[source] + rank].score
                source_counts[candidate] += 1
                scores[index, candidate] = score
                relative_scores[index, candidate] = score * scale
                negated_ranks[index, candidate] = -rank
    return source_counts, scores, relative_scores, negated_ranks
