"""The order of a request's stages, and of its passes through them."""

from itertools import chain

from feedloom.components.context import Context
from feedloom.engine.compiled_surface import CompiledSurface
from feedloom.engine.fallbacks import plan_fallbacks
from feedloom.engine.passes import PassPlan, PipelineResult, plan_surface_pass
from feedloom.engine.pins import add_pins, add_supplied_list, restore_pin_positions
from feedloom.engine.refills import plan_refills
from feedloom.engine.stages import (
    apply_filters,
    insert_fixed_nominations,
    merge_sources,
    rerank_candidates,
    score_candidates,
)
from feedloom.filtering.eligibility import exclude_exhausted
from feedloom.filtering.nominations import PackedNominations
from feedloom.filtering.request_state import set_tie_salt
from feedloom.filtering.top_k import sort_eligible
from feedloom.kernels.types import NO_ROWS
from feedloom.nomination.runner import run_nominators
from feedloom.storage.steps import Steps


def run_pass(
    context: Context,
    surface: CompiledSurface,
    plan: PassPlan,
    with_rejections: bool = False,
    nominations: list[PackedNominations] | None = None,
) -> Steps[PipelineResult]:
    """Run the stages once: nominate, unless `nominations` is given, merge, filter, score, check exposure, re-rank."""
    if nominations is None:
        nominations = yield from run_nominators(context, plan.nominators)
    if plan.fixed_nominations:
        insert_fixed_nominations(plan, nominations)
    candidates = merge_sources(context, plan, nominations)
    context.record_stage("merge", len(candidates.rows))
    candidates, dropped_rows = yield from apply_filters(context, surface, candidates)
    scores = yield from score_candidates(context, surface, candidates, plan.placed_rows)
    context.record_stage("rank", len(candidates.rows))
    order, ranked_rows = sort_eligible(context.request_state, candidates.rows, scores)
    context.record_stage("exposure", len(order))
    selection = rerank_candidates(context, surface, plan, candidates, order, with_rejections)
    context.record_stage("rerank", len(selection.rows))
    return PipelineResult(
        nominations=nominations,
        reasons=plan.reasons,
        dropped_rows=dropped_rows,
        candidates=candidates,
        scores=scores,
        order=order,
        ranked_rows=ranked_rows,
        page_indices=selection.indices,
        rows=selection.rows,
        reason_sources=selection.reason_sources,
        rejections=selection.rejections,
    )


def run_pipeline(
    context: Context,
    surface: CompiledSurface,
    with_rejections: bool = False,
    nominations: list[PackedNominations] | None = None,
) -> Steps[list[PipelineResult]]:
    """Run the main pass and, if it leaves the page short, refills and fallbacks. Return the result of each pass.

    `with_rejections` fills `PipelineResult.rejections`, which only explanations need. A caller that has run
    `prepare_nomination` and the surface's nominators passes their `nominations`.
    """
    request = context.request
    if nominations is None:
        prepare_nomination(context, surface)
    plan = plan_main_pass(context, surface)
    main_pass = yield from run_pass(context, surface, plan, with_rejections, nominations)
    passes = [main_pass]
    is_short = len(main_pass.rows) < request.limit and request.supplied is None
    if is_short and (surface.fallbacks or (surface.can_drop_candidates and main_pass.has_dropped_candidates())):
        yield from _run_extra_passes(context, surface, passes, with_rejections)
        if len(plan.allocation.pins):
            return restore_pin_positions(passes, plan.allocation.pins)
    return passes


def prepare_nomination(context: Context, surface: CompiledSurface) -> None:
    """Apply the cursor's rejected items and the request's tie order to `context.request_state`."""
    request = context.request
    if len(request.rejected):
        context.request_state = exclude_exhausted(context.request_state, request.rejected)
    if context.items is not NO_ROWS and not surface.in_time_order:  # a chronological cursor needs ties in key order
        set_tie_salt(context.request_state, request.items)


def plan_main_pass(context: Context, surface: CompiledSurface) -> PassPlan:
    """Return the plan of the first pass: the surface's nominators, the pins, and the list that the caller supplied."""
    request = context.request
    plan = plan_surface_pass(surface, request.limit)
    if surface.pins or request.pins:
        plan = add_pins(context, plan, surface.pins | (request.pins or {}))
    if request.supplied is not None:
        plan = add_supplied_list(context, plan, request.supplied)
    return plan


def _run_extra_passes(
    context: Context, surface: CompiledSurface, passes: list[PipelineResult], with_rejections: bool
) -> Steps[None]:
    """Append the results of refills and fallbacks to `passes`. They are traced as one stage."""
    request_state = context.request_state  # the plans exclude tried items from it
    trace = context.trace
    context.trace = []
    for plan in chain(plan_refills(context, surface, passes), plan_fallbacks(context, surface, passes)):
        result = yield from run_pass(context, surface, plan, with_rejections)
        passes.append(result)
    context.request_state = request_state
    context.trace = trace
    context.record_stage("fallback", sum(len(result.rows) for result in passes))
