"""Selection strategies: the gain from adding a candidate to the page, between -3 and 1.

With `diversity` 0 the strategy is greedy: the gain falls with the ranker's rank. Above 0 it also subtracts `diversity`
times the candidate's redundancy with the page:

- for maximal marginal relevance (MMR), its highest similarity to an item on the page;
- for a determinantal point process (DPP), the decrease of the log determinant of the page's similarity matrix. This is
  greedy MAP inference, with an incremental Cholesky factorisation.

To add a strategy, put its state in `StrategyState` and its branch in `compute_gain`. Its gain must not exceed
`compute_gain_bound`, which ends the scan of the candidates early.
"""

import math
from typing import NamedTuple

import numpy as np

from feedloom.kernels.jit import inline_kernel, inline_source
from feedloom.kernels.types import Counts, Floats, Rows
from feedloom.ranking.rerank.settings import SelectionSettings
from feedloom.ranking.rerank.similarity import ItemContent, compute_similarity

_HALF_RELEVANCE_RANK = 10
# The DPP's matrix is (1 - ridge) * similarities + ridge * I, so it has full rank with more items than dimensions too.
_DPP_RIDGE = 0.05
_DPP_BLOCK_SIZE = 50  # each block of this many positions has its own determinant, which bounds the cost of a long page


class StrategyState(NamedTuple):
    """The state of the selection strategy. It exists only inside a kernel."""

    diversity: float
    uses_dpp: bool
    content: ItemContent
    compared_counts: Counts  # by rank: the number of page positions that the next two arrays cover
    redundancies: Floats  # by rank: for MMR the highest similarity; for DPP the squared norm of its row of `factors`
    factors: Floats  # DPP, shape (ranks, block size): the row that each candidate would add to `page_factors`
    page_factors: Floats  # DPP, shape (block size, block size): the Cholesky factor of the current block


@inline_source
def create_strategy_state(
    settings: SelectionSettings, content: ItemContent, rank_count: int, limit: int
) -> StrategyState:
    block_size = min(limit, _DPP_BLOCK_SIZE) if settings.uses_dpp else 0
    compared_rank_count = rank_count if settings.diversity > 0 else 0
    return StrategyState(
        diversity=settings.diversity,
        uses_dpp=settings.uses_dpp,
        content=content,
        compared_counts=np.zeros(compared_rank_count, np.int32),
        redundancies=np.zeros(compared_rank_count, np.float64),
        factors=np.empty((rank_count, block_size), np.float64),
        page_factors=np.empty((block_size, block_size), np.float64),
    )


@inline_kernel
def compute_gain_bound(state: StrategyState, rank: int) -> float:
    """Return an upper bound on the gain at `rank` (from 0) and at every later rank.

    Relevance comes from the rank and not from the score, so `diversity` has the same effect with every ranker.
    """
    return (1 - state.diversity) * _HALF_RELEVANCE_RANK / (_HALF_RELEVANCE_RANK + rank)


@inline_kernel
def _extend_factor(state: StrategyState, factor: Floats, position: int, similarity: float) -> float:
    """Set the entry of `factor` for the page's item at `position`, by forward substitution. Returns its square."""
    column = position % _DPP_BLOCK_SIZE
    remainder = (1 - _DPP_RIDGE) * similarity
    for index in range(column):
        remainder -= factor[index] * state.page_factors[column, index]
    # The clamp matters only if some items lack an embedding: the mixed matrix may not be positive semi-definite.
    factor[column] = min(max(remainder / state.page_factors[column, column], -1.0), 1.0)
    return float(factor[column] ** 2)


@inline_kernel
def record_selection(state: StrategyState, page_rows: Rows, position: int) -> None:
    """Update the strategy for the item at `page_rows[position]`. Positions must be recorded in order."""
    if state.uses_dpp:
        column = position % _DPP_BLOCK_SIZE
        factor = state.page_factors[column]
        squared_norm = 0.0
        for index in range(position - column, position):
            similarity = compute_similarity(state.content, page_rows[position], page_rows[index])
            squared_norm += _extend_factor(state, factor, index, similarity)
        factor[column] = math.sqrt(max(1 - squared_norm, _DPP_RIDGE))


@inline_kernel
def compute_gain(state: StrategyState, rank: int, row: int, page_rows: Rows, position: int) -> float:
    """Return the gain from putting the candidate at `position`. Each pair of items is compared only once."""
    relevance = compute_gain_bound(state, rank)
    if state.diversity == 0:
        return relevance
    block_start = position - position % _DPP_BLOCK_SIZE if state.uses_dpp else 0
    redundancy = float(state.redundancies[rank]) if state.compared_counts[rank] > block_start else 0.0
    for index in range(max(state.compared_counts[rank], block_start), position):
        similarity = compute_similarity(state.content, row, page_rows[index])
        if state.uses_dpp:
            redundancy += _extend_factor(state, state.factors[rank], index, similarity)
        else:
            redundancy = max(redundancy, similarity)
    state.redundancies[rank] = redundancy
    state.compared_counts[rank] = position
    if state.uses_dpp:
        return relevance + state.diversity * math.log(max(1 - redundancy, _DPP_RIDGE))
    return relevance - state.diversity * redundancy
