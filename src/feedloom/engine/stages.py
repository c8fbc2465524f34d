"""The stages of a pass that call components. `pipeline.run_pass` has their order."""

import math
from collections.abc import Callable
from types import GeneratorType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedloom.components.base import Component
from feedloom.components.candidates import Candidates
from feedloom.components.context import Context
from feedloom.components.invocation import has_failed, invoke_component, record_failure, resume_component
from feedloom.engine.compiled_surface import PINNED, CompiledSurface
from feedloom.engine.passes import PassPlan
from feedloom.filtering.nominations import PackedNominations
from feedloom.kernels.types import Indices, Rows, Scores
from feedloom.nomination.merger import merge_nominations
from feedloom.ranking.boosts import apply_boosts
from feedloom.ranking.rerank import PageSelection
from feedloom.ranking.simple import NewestRanker
from feedloom.storage.steps import ErrorTolerantBatch, Steps, gather_steps


def insert_fixed_nominations(plan: PassPlan, nominations: list[PackedNominations]) -> None:
    """Insert the plan's fixed lists among its nominators' `nominations`, so that each source has one entry."""
    for index in sorted(plan.fixed_nominations):
        nominations.insert(index, plan.fixed_nominations[index])


def merge_sources(context: Context, plan: PassPlan, nominations: list[PackedNominations]) -> Candidates:
    """Return the candidates with the highest merged scores, and those that the plan's quotas require."""
    candidates = merge_nominations(
        context.catalogue, plan.names, nominations, plan.weights, plan.candidate_count, plan.quotas
    )
    if plan.required_source is not None:
        candidates = candidates.filter_by(candidates.ranks[:, plan.required_source] >= 0)
    return candidates


def apply_filters(
    context: Context, surface: CompiledSurface, candidates: Candidates
) -> Steps[tuple[Candidates, dict[str, Rows]]]:
    """Return the candidates that pass every filter, and the rows that each filter removed."""
    dropped_rows = {}
    for component in surface.filters:
        is_kept = yield from _call_component(context, component, component.keep, bool, candidates)
        if is_kept is None:
            is_kept = np.full(len(candidates.rows), component.on_failure == "keep")
        dropped_rows[component.name] = candidates.rows[~is_kept]
        candidates = candidates.filter_by(is_kept)
    return candidates, dropped_rows


def score_candidates(
    context: Context, surface: CompiledSurface, candidates: Candidates, placed_rows: Rows
) -> Steps[Scores]:
    """Return the ranker's scores, after boosts and rules."""
    scores = yield from _call_component(context, surface.ranker, surface.ranker.score, float, candidates)
    if scores is None:
        scores = candidates.merged
    if surface.boosts or context.request.boosts:
        boosts = [*surface.boosts, *(context.request.boosts or ())]
        origin = context.now if isinstance(surface.ranker, NewestRanker) else 0.0  # so that a factor divides the age
        scores = origin + apply_boosts(context, candidates.rows, scores - origin, boosts)
    if surface.rules and len(candidates.rows):
        scores = yield from _apply_rules(context, surface, candidates, scores, placed_rows)
    return scores


def rerank_candidates(
    context: Context,
    surface: CompiledSurface,
    plan: PassPlan,
    candidates: Candidates,
    order: Indices,
    with_rejections: bool,
) -> PageSelection:
    """Select the pass's part of the page from the candidates in `order`."""
    allocation = plan.allocation
    selection = surface.reranker.select_page(context, candidates, order, allocation, plan.placed_rows, with_rejections)
    if len(allocation.pins):
        selection.reason_sources[np.isin(candidates.rows, allocation.pins)] = plan.names.index(PINNED)
    return selection


def _apply_rules(
    context: Context, surface: CompiledSurface, candidates: Candidates, scores: Scores, placed_rows: Rows
) -> Steps[Scores]:
    """Return the adjusted `scores`. Rules also get the `placed_rows`, scored highest and in page order."""
    placed_count = len(placed_rows)
    if placed_count:
        candidates = candidates.prepend_placed(placed_rows)
    for rule in surface.rules:
        max_score = scores.max(initial=0.0)
        placed_scores = max_score + max(max_score, 1.0) * 1e-6 * np.arange(placed_count, 0, -1)
        all_scores = np.concatenate([placed_scores, scores])
        adjusted_scores = yield from _call_component(context, rule, rule.adjust, float, candidates, all_scores)
        if adjusted_scores is not None:
            scores = adjusted_scores[placed_count:]
    return scores


def _call_component(
    context: Context,
    component: Component,
    method: Callable[..., Any],
    dtype: type,
    candidates: Candidates,
    *arguments: Any,
) -> Steps[NDArray[Any] | None]:
    """Return the value of `method` for each candidate, or None if `component` has failed in this request."""
    if not len(candidates.rows) or has_failed(context, component):
        return None
    # Kernels index the catalogue with these arrays without bounds checks, so a plug-in gets a copy.
    is_built_in = component.built_in
    result = invoke_component(component, method, context, candidates if is_built_in else candidates.copy(), *arguments)
    if is_built_in and type(result) is np.ndarray:  # the contract suites test what a built-in component returns
        return result
    if type(result) is GeneratorType:
        (result,) = yield from gather_steps(resume_component(component, result), batch_type=ErrorTolerantBatch)
    try:
        return _parse_result(result, dtype, len(candidates.rows))
    except Exception as error:
        record_failure(context, component, error)
        return None


def _parse_result(result: Any, dtype: type, candidate_count: int) -> NDArray[Any]:
    """Return a component's `result` as an array of `dtype`. Raise it if it is an exception."""
    if isinstance(result, Exception):
        raise result
    values: NDArray[Any] = np.ascontiguousarray(result, dtype)
    if values.shape != (candidate_count,):
        raise ValueError(f"the component returned values of shape {values.shape} for {candidate_count} candidates")
    if dtype is float and not values[values.argmax()] < math.inf:  # argmax finds NaN too
        raise ValueError("the component returned a score of NaN or infinity")
    return values
