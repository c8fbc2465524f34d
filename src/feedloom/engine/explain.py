"""Explains why an item is, or is not, on a user's next page."""

from dataclasses import dataclass, field, replace
from time import perf_counter

import numpy as np

from feedloom.components.context import Context
from feedloom.components.request import Request
from feedloom.engine.compiled_surface import CompiledSurface
from feedloom.engine.context_loader import create_context, load_context, resolve_surface
from feedloom.engine.passes import PipelineResult, collect_page_rows
from feedloom.engine.pipeline import run_pipeline
from feedloom.engine.runtime import Runtime
from feedloom.engine.suspension import SUSPENDED_RULE, has_suspended_author
from feedloom.filtering.eligibility import (
    AUDIENCE,
    ELIGIBLE,
    REJECTION_RULES,
    REMOVED,
    SHOWN,
    SINCE_RULE,
    TOO_OLD,
    UNKNOWN,
    exempt_row,
    get_statuses,
)
from feedloom.filtering.nominations import unpack_nominations
from feedloom.index.removed_items import copy_with_posted_row
from feedloom.kernels.types import Indices, Rows
from feedloom.ranking.rerank.rejections import describe_rejection
from feedloom.storage.documents import EXPOSURE_DOCUMENT, USER_DOCUMENT
from feedloom.storage.steps import Steps


@dataclass
class Explanation:
    """`stage` is "served", or the stage that dropped the item; `rule` is a short name for the cause.

    For an item that eligibility or exposure excludes, the sources and scores are those that it would otherwise have.
    """

    item: str
    stage: str
    rule: str | None
    detail: str
    sources: dict[str, float] = field(default_factory=dict)
    merged: float | None = None
    score: float | None = None
    rank: int | None = None  # from 1, among the ranked candidates
    position: int | None = None  # from 1, on the page

    def __str__(self) -> str:
        outcome = "is served," if self.stage == "served" else f"drops out at {self.stage}:"
        text = f"{self.item!r} {outcome} {self.detail}."
        if not self.sources:
            return text
        sources = ", ".join(f"{name} ({score:.3g})" for name, score in self.sources.items())
        scores = "" if self.score is None else f"; merged score {self.merged:.3g}, ranked score {self.score:.3g}"
        return f"{text} Proposed by {sources}{scores}."


def explain_item(runtime: Runtime, request: Request, item_id: str) -> Steps[Explanation]:
    """Run `request` without recording anything, and return the explanation for `item_id`."""
    request.peek = True
    surface = resolve_surface(runtime, request)
    context, _ = yield from load_context(runtime, request, surface)
    rows = context.catalogue.find([item_id])
    row = int(rows[0])
    status = int(get_statuses(context.request_state, rows)[0])
    if status != ELIGIBLE and row >= 0 and context.catalogue.items[row]["group_count"]:
        if status in (REMOVED, UNKNOWN):
            context = yield from _post_unservable_row(runtime, context, surface, row)
        context.request_state = exempt_row(context.request_state, row)
        context.prefilter = None
    passes = yield from run_pipeline(context, surface, with_rejections=True)
    explanation = trace_item(context, surface, passes, item_id, row)
    if status != ELIGIBLE:
        explanation.stage = "exposure" if status >= SHOWN else "eligibility"
        is_before_since = status == TOO_OLD and context.catalogue.items[row]["created"] < request.min_created
        explanation.rule, explanation.detail = SINCE_RULE if is_before_since else REJECTION_RULES[status]
        if status == AUDIENCE and has_suspended_author(context.catalogue, row):
            explanation.rule, explanation.detail = SUSPENDED_RULE
        explanation.position = None
    if (rules := surface.repetition_rules) and row >= 0:
        detail = None
        if explanation.stage == "exposure":
            detail = rules.describe_surface_cap(context, row)
        elif explanation.stage == "nomination":
            detail = rules.describe_nominator_cap(context, row)
        if detail:
            explanation.rule = "frequency_cap"
            explanation.detail = detail
    return explanation


def _post_unservable_row(runtime: Runtime, context: Context, surface: CompiledSurface, row: int) -> Steps[Context]:
    """Return a copy of `context` in which nominators find `row`, which posting lists and top-k caches omit."""
    counters = context.view.counters.copy_with_servable_row(row)
    view = replace(context.view, catalogue=copy_with_posted_row(context.catalogue, row), counters=counters)
    documents = {USER_DOCUMENT: context.user_document, EXPOSURE_DOCUMENT: context.exposure_document}
    result = yield from create_context(runtime, context.request, surface, view, context.now, documents, perf_counter())
    result.feedback = context.feedback
    result.attribution_window_ms = context.attribution_window_ms
    return result


def trace_item(
    context: Context, surface: CompiledSurface, passes: list[PipelineResult], item_id: str, row: int
) -> Explanation:
    """Return the last stage that the eligible item at `row` reached in `passes`, which ran `with_rejections`."""
    failures = f" ({', '.join(context.degraded)} failed)" if context.degraded else ""
    explanation = Explanation(
        item=item_id, stage="nomination", rule=None, detail=f"no nominator proposed it within its limit{failures}"
    )
    for result in passes:
        if source_scores := _find_source_scores(result, row):
            explanation.sources |= source_scores
            explanation.stage = "merge"
            explanation.rule = "candidates"
            explanation.detail = f"its merged score is not among the best {surface.candidates}"
        for filter_name, dropped_rows in result.dropped_rows.items():
            if row in dropped_rows:
                explanation.stage = "eligibility"
                explanation.rule = filter_name
                explanation.detail = f"the filter {filter_name!r} removed it"
                return explanation
        candidate = _find_index(result.candidates.rows, row)
        if candidate is not None:
            _explain_candidate(context, surface, result, candidate, collect_page_rows(passes), explanation)
            return explanation
    return explanation


def _find_source_scores(result: PipelineResult, row: int) -> dict[str, float]:
    """Return the score of `row` from each source that nominated it in this pass."""
    source_scores = {}
    for name, packed in zip(result.candidates.sources, result.nominations, strict=True):
        nominations = unpack_nominations(packed)
        index = _find_index(nominations.rows, row)
        if index is not None:
            source_scores[name] = float(nominations.scores[index])
    return source_scores


def _explain_candidate(
    context: Context,
    surface: CompiledSurface,
    result: PipelineResult,
    candidate: int,
    page_rows: Rows,
    explanation: Explanation,
) -> None:
    """Update `explanation` with the scores of `candidate`, and with its position or the reason for its rejection."""
    explanation.merged = float(result.candidates.merged[candidate])
    explanation.score = float(result.scores[candidate])
    explanation.stage = "rerank"
    rank = _find_index(result.order, candidate)
    if rank is None:
        explanation.rule = "rule"
        explanation.detail = "the ranker or a re-rank rule scored it -inf"
        return
    explanation.rank = rank + 1
    position = _find_index(page_rows, result.candidates.rows[candidate])
    if position is None:
        settings = {"limit": context.request.limit, **dict(surface.settings.rerank)}
        rejection = describe_rejection(int(result.rejections[rank]), settings)
        explanation.rule = rejection.rule
        explanation.detail = f"it ranks {rank + 1} of {len(result.order)}, {rejection.detail}"
    else:
        explanation.stage = "served"
        explanation.rule = None
        explanation.position = position + 1
        explanation.detail = f"at position {position + 1} of {len(page_rows)}"


def _find_index(values: Indices, target: int) -> int | None:
    """Return the index of the first of `values` that equals `target`, or None."""
    indices = np.flatnonzero(values == target)
    return int(indices[0]) if len(indices) else None
