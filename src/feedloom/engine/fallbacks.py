"""Fallbacks: passes over other nominators, which fill a page that the surface's own left short."""

from collections.abc import Iterator, Sequence

import numpy as np

from feedloom.components.context import Context
from feedloom.components.invocation import has_failed
from feedloom.components.nominator import Nominator
from feedloom.engine.compiled_surface import CompiledSurface
from feedloom.engine.passes import (
    MAX_EXTRA_PASSES,
    PassPlan,
    PipelineResult,
    collect_page_rows,
    exclude_tried_items,
    flag_truncation,
    needs_another_pass,
)
from feedloom.filtering.nominations import NO_PACKED_NOMINATIONS
from feedloom.kernels.types import NO_KEYS
from feedloom.nomination.runner import BoundNominator
from feedloom.ranking.rerank import SlotAllocation


def plan_fallbacks(context: Context, surface: CompiledSurface, passes: Sequence[PipelineResult]) -> Iterator[PassPlan]:
    """Yield plans for each fallback in turn while the page is short. The caller appends each result to `passes`."""
    for nominator in surface.fallbacks:
        yield from _plan_fallback(context, surface, passes, nominator)


def _plan_fallback(
    context: Context, surface: CompiledSurface, passes: Sequence[PipelineResult], nominator: Nominator
) -> Iterator[PassPlan]:
    """Yield plans that query `nominator` for untried items, doubling its limit each time, until it returns none."""
    for attempt in range(MAX_EXTRA_PASSES):
        if has_failed(context, nominator) or not needs_another_pass(context, surface, passes):
            return
        exclude_tried_items(context, surface, passes)
        limit = max(nominator.limit, context.request.limit) << attempt
        yield PassPlan(
            nominators=[BoundNominator(nominator.model_copy(update={"limit": limit}))],
            fixed_nominations={},
            names=[nominator.name],
            reasons=[nominator.reason],
            weights=np.ones(1),
            quotas=NO_KEYS,
            candidate_count=limit,
            allocation=SlotAllocation(),
            placed_rows=collect_page_rows(passes),
        )
        if passes[-1].nominations[0] == NO_PACKED_NOMINATIONS:
            return
    flag_truncation(context, surface, passes)
