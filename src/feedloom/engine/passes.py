"""The input and the result of one pass through the pipeline's stages, and the checks between passes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from feedloom.components.candidates import Candidates
from feedloom.components.context import Context
from feedloom.components.invocation import has_failed
from feedloom.engine.compiled_surface import CompiledSurface
from feedloom.filtering.eligibility import exclude_exhausted
from feedloom.filtering.nominations import PackedNominations
from feedloom.kernels.types import NO_ROWS, Floats, Indices, Rows, Scores
from feedloom.nomination.runner import BoundNominator
from feedloom.ranking.rerank import SlotAllocation
from feedloom.ranking.rerank.rejections import RejectionCodes

MAX_EXTRA_PASSES = 8  # for refills from the surface's nominators, and for each fallback


@dataclass(slots=True, kw_only=True)
class PassPlan:
    """The sources of one pass, and how they share the page. A source is a nominator or a fixed list."""

    nominators: Sequence[BoundNominator]  # in order, the sources that are not in `fixed_nominations`
    fixed_nominations: Mapping[int, PackedNominations]  # by source index
    names: Sequence[str]  # by source, as are the next three
    reasons: Sequence[str]
    weights: Floats
    quotas: NDArray[np.int64]  # the number of items that the merger must keep; empty if there is no minimum
    candidate_count: int
    allocation: SlotAllocation
    placed_rows: Rows  # the page so far
    required_source: int | None = None  # if set, only this source's items are candidates


@dataclass(slots=True, kw_only=True)
class PipelineResult:
    """The result of one pass."""

    nominations: Sequence[PackedNominations]  # by source
    reasons: Sequence[str]  # by source
    dropped_rows: dict[str, Rows]  # by filter name: the rows that it removed
    candidates: Candidates  # after the filters
    scores: Scores  # by candidate
    order: Indices  # the eligible candidates, best first
    ranked_rows: Rows  # their rows
    page_indices: Indices  # the selected candidates, in page order
    rows: Rows  # their rows
    reason_sources: Indices  # by candidate: an index into `reasons`
    rejections: RejectionCodes  # for each of `order`, if requested: why the re-ranker did not select it
    is_truncated: bool = False  # the page is short because the passes reached their limit, and items may remain

    def has_dropped_candidates(self) -> bool:
        """Return whether a filter, or a score of -inf, dropped a candidate."""
        return any(map(len, self.dropped_rows.values())) or bool(np.isneginf(self.scores).any())


def plan_surface_pass(surface: CompiledSurface, limit: int, placed_rows: Rows = NO_ROWS) -> PassPlan:
    """Return the plan of a pass over the nominators of `surface`, for a page of `limit` items."""
    return PassPlan(
        nominators=surface.bound_nominators,
        fixed_nominations={},
        names=surface.names,
        reasons=surface.reasons,
        weights=surface.weights,
        quotas=surface.compute_quotas(limit),
        candidate_count=max(surface.candidates, limit),
        allocation=surface.slot_allocation,
        placed_rows=placed_rows,
    )


def collect_page_rows(passes: Sequence[PipelineResult]) -> Rows:
    """Return the rows that `passes` selected, in page order."""
    return passes[0].rows if len(passes) == 1 else np.concatenate([result.rows for result in passes])


def has_failed_filter(context: Context, surface: CompiledSurface) -> bool:
    """Return whether a filter that drops all candidates on failure has failed in this request."""
    return any(component.on_failure == "drop" and has_failed(context, component) for component in surface.filters)


def needs_another_pass(context: Context, surface: CompiledSurface, passes: Sequence[PipelineResult]) -> bool:
    """Return whether the page is short, and no failed filter would drop the candidates of another pass."""
    page_length = sum(len(result.rows) for result in passes)
    return page_length < context.request.limit and not has_failed_filter(context, surface)


def flag_truncation(context: Context, surface: CompiledSurface, passes: Sequence[PipelineResult]) -> None:
    """Set `is_truncated` on the last pass, after `MAX_EXTRA_PASSES` passes."""
    passes[-1].is_truncated = passes[-1].has_dropped_candidates() and needs_another_pass(context, surface, passes)


def exclude_tried_items(context: Context, surface: CompiledSurface, passes: Sequence[PipelineResult]) -> None:
    """Make the last pass's candidates, and the authors who have reached their cap, ineligible."""
    items = context.catalogue.items
    tried_rows = np.concatenate([passes[-1].candidates.rows, *passes[-1].dropped_rows.values()])
    author_keys, item_counts = np.unique(items["author_key"][collect_page_rows(passes)], return_counts=True)
    capped_author_keys = author_keys[item_counts >= surface.reranker.settings.max_per_author]
    excluded_keys = np.concatenate([items["key"][tried_rows], capped_author_keys])
    context.request_state = exclude_exhausted(context.request_state, excluded_keys)
