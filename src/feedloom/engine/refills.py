"""Refills: further passes over the surface's nominators, which replace candidates that filters or rules dropped."""

from collections.abc import Iterator, Sequence

import numpy as np

from feedloom.components.context import Context
from feedloom.engine.compiled_surface import CompiledSurface
from feedloom.engine.passes import (
    MAX_EXTRA_PASSES,
    PassPlan,
    PipelineResult,
    collect_page_rows,
    exclude_tried_items,
    flag_truncation,
    needs_another_pass,
    plan_surface_pass,
)
from feedloom.filtering.nominations import NO_PACKED_NOMINATIONS, unpack_nominations
from feedloom.nomination.runner import BoundNominator


def plan_refills(context: Context, surface: CompiledSurface, passes: Sequence[PipelineResult]) -> Iterator[PassPlan]:
    """Yield plans while the page is short and candidates are dropped. The caller appends each result to `passes`.

    Each plan queries only the nominators whose items were not all ranked.
    """
    for attempt in range(1, MAX_EXTRA_PASSES + 1):
        last_pass = passes[-1]
        if not last_pass.has_dropped_candidates() or not needs_another_pass(context, surface, passes):
            return
        exclude_tried_items(context, surface, passes)
        nominators = []
        skipped_sources = {}
        for index, nominator in enumerate(surface.nominators):
            if np.isin(unpack_nominations(last_pass.nominations[index]).rows, last_pass.ranked_rows).all():
                skipped_sources[index] = NO_PACKED_NOMINATIONS
            else:
                # A nominator may truncate its list before tried items are excluded, so its limit must keep growing.
                nominators.append(BoundNominator(nominator.model_copy(update={"limit": nominator.limit << attempt})))
        if not nominators:
            return
        plan = plan_surface_pass(surface, context.request.limit, collect_page_rows(passes))
        plan.nominators = nominators
        plan.fixed_nominations = skipped_sources
        yield plan
    flag_truncation(context, surface, passes)
