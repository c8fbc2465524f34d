"""The re-ranker's loop: each position gets the allowed candidate with the highest gain, net of penalties.

A *rank* is an index into the ranker's order, and a *candidate* is an index into `Candidates`.
"""

from typing import NamedTuple

import numpy as np

from feedloom.components.candidates import RankMatrix
from feedloom.kernels.jit import inline_kernel
from feedloom.kernels.types import Floats, Indices, Mask, Records, Rows
from feedloom.ranking.rerank.constraints import (
    ConstraintState,
    check_hard_constraints,
    compute_penalty,
    exceeds_author_share,
    has_near_duplicate,
    is_duplicate,
    record_item,
    record_position,
    relax_author_share,
)
from feedloom.ranking.rerank.quotas import NO_TAG, count_toward_quotas, find_due_quota, has_tag
from feedloom.ranking.rerank.rejections import (
    LAYOUT,
    MAX_AUTHOR_SHARE,
    NEAR_DUPLICATE,
    NOT_REJECTED,
    PAGE_LIMIT,
    RejectionCodes,
)
from feedloom.ranking.rerank.slots import (
    ALL_SOURCES,
    EXHAUSTED,
    SlotAllocation,
    find_next_share,
    find_proposing_source,
    get_reserved_sources,
    pop_next_pin,
)
from feedloom.ranking.rerank.strategies import StrategyState, compute_gain, compute_gain_bound, record_selection


class SelectionState(NamedTuple):
    """The state of one selection. It exists only inside a kernel."""

    rows: Rows  # by candidate
    source_ranks: RankMatrix  # by candidate
    reason_sources: Indices  # by candidate
    order: Indices  # by rank
    is_exhausted: Mask  # by rank: selected, pinned, or rejected by a hard constraint
    page_rows: Rows  # by position
    pinned_ranks: Indices  # by position, or -1
    fill_counts: Floats  # by share: the number of positions that it has filled
    quotas: Records
    stale_time: float  # an item that was created earlier does not fill the quota of an interest
    allocation: SlotAllocation
    constraints: ConstraintState
    strategy: StrategyState


@inline_kernel
def _reserve_pins(state: SelectionState) -> None:
    """Fill `pinned_ranks`. Pins count toward the caps from the start, so earlier positions leave capacity for them."""
    pins = state.allocation.pins
    for position in range(min(len(pins), len(state.pinned_ranks))):
        row = pins[position]
        if row < 0 or is_duplicate(state.constraints, row):
            continue
        for rank in range(len(state.order)):
            if state.rows[state.order[rank]] == row:
                state.pinned_ranks[position] = rank
                state.is_exhausted[rank] = True
                record_item(state.constraints, row)
                break


@inline_kernel
def _matches_restriction(state: SelectionState, candidate: int, source_mask: int, tag: int) -> bool:
    """Return whether the candidate has `tag` and is not stale, or with NO_TAG, comes from one of `source_mask`."""
    if tag != NO_TAG:
        item = state.constraints.items[state.rows[candidate]]
        return has_tag(item, state.constraints.memberships, tag) and item.created >= state.stale_time
    return source_mask == ALL_SOURCES or find_proposing_source(state.source_ranks, candidate, source_mask) >= 0


@inline_kernel
def _find_best_rank(state: SelectionState, source_mask: int, tag: int, position: int, first_rank: int) -> int:
    """Return the rank of the best allowed candidate that `_matches_restriction`, or -1."""
    best_rank = -1
    best_gain = -np.inf
    for rank in range(first_rank, len(state.order)):
        if compute_gain_bound(state.strategy, rank) <= best_gain:
            break
        candidate = state.order[rank]
        if state.is_exhausted[rank] or not _matches_restriction(state, candidate, source_mask, tag):
            continue
        row = state.rows[candidate]
        if check_hard_constraints(state.constraints, row) != NOT_REJECTED:
            state.is_exhausted[rank] = True
            continue
        if exceeds_author_share(state.constraints, row):
            continue
        gain = compute_gain(state.strategy, rank, row, state.page_rows, position)
        gain -= compute_penalty(state.constraints, row, position)
        if gain <= best_gain:
            continue
        if has_near_duplicate(state.constraints, row):  # the slowest test, so the last
            state.is_exhausted[rank] = True
        else:
            best_rank = rank
            best_gain = gain
    return best_rank


@inline_kernel
def _assign_reason_source(state: SelectionState, rank: int, source_mask: int) -> None:
    """Make the candidate show the reason of a source in `source_mask`, preferably its main source."""
    candidate = state.order[rank]
    if not source_mask >> state.reason_sources[candidate] & 1:
        state.reason_sources[candidate] = find_proposing_source(state.source_ranks, candidate, source_mask)


@inline_kernel
def _select_rank(state: SelectionState, position: int, first_rank: int) -> int:
    """Return the rank of the candidate for an unpinned `position`, or -1: by slot, quota, share, or from any source.

    Each iteration releases the restriction that no candidate met. A single call of `_find_best_rank` compiles faster.
    """
    slot_mask = get_reserved_sources(state.allocation, position)
    while True:
        quota = -1 if slot_mask else find_due_quota(state.quotas, position, len(state.page_rows))
        share = -1 if slot_mask or quota >= 0 else find_next_share(state.allocation, state.fill_counts)
        source_mask = slot_mask or ALL_SOURCES
        tag = NO_TAG
        if quota >= 0:
            source_mask = state.quotas[quota].source_mask
            tag = state.quotas[quota].tag
        elif share >= 0:
            source_mask = state.allocation.share_sources[share]
        rank = _find_best_rank(state, source_mask, tag, position, first_rank)
        if rank >= 0:
            if share >= 0:
                state.fill_counts[share] += 1
            has_single_source = source_mask & (source_mask - 1) == 0
            if slot_mask or has_single_source:
                _assign_reason_source(state, rank, source_mask)
            return rank
        if slot_mask:
            slot_mask = 0
        elif quota >= 0:
            state.quotas[quota].required_count = 0
        elif share >= 0:
            state.fill_counts[share] = EXHAUSTED
        elif not relax_author_share(state.constraints):
            return -1


@inline_kernel
def _append_row(state: SelectionState, row: int, position: int) -> None:
    state.page_rows[position] = row
    record_position(state.constraints, row, position)
    record_selection(state.strategy, state.page_rows, position)


@inline_kernel
def fill_page(state: SelectionState, placed_rows: Rows, selected_ranks: Indices) -> int:
    """Write the ranks of the candidates that follow `placed_rows` to `selected_ranks`. Return their number."""
    for position, row in enumerate(placed_rows):
        record_item(state.constraints, row)
        _append_row(state, row, position)
    _reserve_pins(state)

    selected_count = 0
    first_rank = 0  # every earlier rank is exhausted
    for position in range(len(placed_rows), len(state.page_rows)):
        rank = int(state.pinned_ranks[position])
        if rank < 0:
            rank = _select_rank(state, position, first_rank)
        if rank < 0:  # a page that ends early still gets its pins
            rank = pop_next_pin(state.pinned_ranks, position)
        if rank < 0:
            break
        row = state.rows[state.order[rank]]
        if not state.is_exhausted[rank]:  # a pin has been recorded already
            state.is_exhausted[rank] = True
            record_item(state.constraints, row)
        _append_row(state, row, position)
        item = state.constraints.items[row]
        count_toward_quotas(state.quotas, item, state.constraints.memberships, state.source_ranks, state.order[rank])
        selected_ranks[selected_count] = rank
        selected_count += 1
        while first_rank < len(state.order) and state.is_exhausted[first_rank]:
            first_rank += 1
    return selected_count


@inline_kernel
def fill_rejections(state: SelectionState, selected_ranks: Indices, rejections: RejectionCodes) -> None:
    """Write the rejection code of each rank, with respect to the finished page."""
    for rank in range(len(state.order)):
        row = state.rows[state.order[rank]]
        code = check_hard_constraints(state.constraints, row)
        if code == NOT_REJECTED and has_near_duplicate(state.constraints, row):
            code = NEAR_DUPLICATE
        if code == NOT_REJECTED and exceeds_author_share(state.constraints, row):
            code = MAX_AUTHOR_SHARE
        if code == NOT_REJECTED:
            code = LAYOUT if rank < len(selected_ranks) else PAGE_LIMIT
        rejections[rank] = code
    for rank in selected_ranks:
        rejections[rank] = NOT_REJECTED
