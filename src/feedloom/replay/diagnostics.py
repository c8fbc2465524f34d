"""Measures each nominator's contribution, and the pipeline stage at which each relevant item is dropped."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from feedloom.builder.basket_artifact import BasketArtifact
from feedloom.components.context import Context
from feedloom.components.nominator import Nominator
from feedloom.engine.compiled_surface import CompiledSurface
from feedloom.engine.explain import trace_item
from feedloom.engine.passes import PipelineResult
from feedloom.engine.pipeline import plan_main_pass, run_pass, run_pipeline
from feedloom.filtering.eligibility import ELIGIBLE, SEEN, SHOWN, get_statuses
from feedloom.filtering.nominations import NO_PACKED_NOMINATIONS, PackedNominations, unpack_nominations
from feedloom.index.text_index import TEXT_INDEX
from feedloom.kernels.types import NO_ROWS
from feedloom.nomination.embedding_similarity import EmbeddingSimilarityNominator
from feedloom.nomination.friends import FriendsNominator
from feedloom.nomination.infrequent_author import InfrequentAuthorNominator
from feedloom.nomination.interests import InterestsNominator
from feedloom.nomination.subscribed_author import SubscribedAuthorNominator
from feedloom.nomination.text_similarity import TextSimilarityNominator
from feedloom.replay.metrics import compute_accuracy
from feedloom.replay.results import NominatorMetrics
from feedloom.replay.schedule import EvaluationRequest
from feedloom.storage.steps import Steps

FUNNEL_STAGES = ("eligibility", "exposure", "nomination", "merge", "ranking", "rerank", "served")
FALLBACK_NAME = "(fallback)"


@dataclass
class _NominatorTotals:
    """Sums over all requests."""

    nominated_count: int = 0
    overlap_count: int = 0  # nominations that another nominator also returned
    relevant_count: int = 0
    unique_hit_count: int = 0
    entry_count: int = 0
    ndcg_loss: float = 0.0


class FunnelDiagnostics:
    """Accumulates statistics over the requests of one configuration."""

    def __init__(self) -> None:
        self.funnel = dict.fromkeys(FUNNEL_STAGES, 0)  # relevant items by their last stage
        self._totals: dict[str, _NominatorTotals] = defaultdict(_NominatorTotals)
        self._required_inputs: dict[str, str | None] = {}  # by nominator name
        self._request_count = 0
        self._entry_count = 0

    def trace_request(self, context: Context, surface: CompiledSurface, request: EvaluationRequest) -> Steps[list[str]]:
        """Run the pipeline and update the statistics. Return the relevant items that are in the Bloom filter."""
        passes = yield from run_pipeline(context, surface, with_rejections=True)
        rows = context.catalogue.find(request.relevant_items)
        statuses = get_statuses(context.request_state, rows).tolist()
        for item_id, row, status in zip(request.relevant_items, rows.tolist(), statuses, strict=True):
            if status == ELIGIBLE:
                explanation = trace_item(context, surface, passes, item_id, row)
                stage = "ranking" if explanation.rule == "limit" else explanation.stage
            elif status >= SHOWN:
                stage = "exposure"
            else:
                stage = "eligibility"
            self.funnel[stage] += 1
        self._request_count += 1
        for nominator in surface.nominators:
            self._required_inputs[nominator.name] = _get_required_input(context, nominator)
        self._count_nominations(surface, passes)
        yield from self._ablate_nominators(context, surface, passes[0], rows.tolist())
        return [item_id for item_id, status in zip(request.relevant_items, statuses, strict=True) if status == SEEN]

    def get_nominator_metrics(self, record_counts: Mapping[str, int]) -> list[NominatorMetrics]:
        """Return the metrics of each nominator, followed by those of the fallbacks if they were used.

        `record_counts` is the number of records of each kind in the log.
        """
        return [
            NominatorMetrics(
                name=name,
                recall=totals.relevant_count / sum(self.funnel.values()),
                unique_hits=totals.unique_hit_count,
                overlap=totals.overlap_count / totals.nominated_count if totals.nominated_count else None,
                share=totals.entry_count / max(self._entry_count, 1),
                loss=totals.ndcg_loss / self._request_count,
                missing_input=self._find_missing_input(name, record_counts),
            )
            for name, totals in sorted(self._totals.items(), key=lambda pair: pair[0] == FALLBACK_NAME)
        ]

    def _find_missing_input(self, name: str, record_counts: Mapping[str, int]) -> str | None:
        """Return the kind of record that the nominator reads, if the log has none and it returned nothing."""
        kind = self._required_inputs.get(name)
        if kind is None or record_counts.get(kind) or self._totals[name].nominated_count:
            return None
        return kind

    def _count_nominations(self, surface: CompiledSurface, passes: list[PipelineResult]) -> None:
        """Add each nominator's numbers of nominations, overlapping nominations and page entries."""
        main_pass, *fallback_passes = passes
        row_lists = [unpack_nominations(packed).rows for packed in main_pass.nominations[: len(surface.names)]]
        _, inverse, counts = np.unique(np.concatenate([NO_ROWS, *row_lists]), return_inverse=True, return_counts=True)
        is_duplicate = counts[inverse] > 1
        entry_counts = Counter(main_pass.candidates.main_sources[main_pass.page_indices].tolist())  # by nominator index
        offset = 0
        for index, (name, rows) in enumerate(zip(surface.names, row_lists, strict=True)):
            totals = self._totals[name]
            totals.nominated_count += len(rows)
            totals.overlap_count += int(np.count_nonzero(is_duplicate[offset : offset + len(rows)]))
            totals.entry_count += entry_counts[index]
            offset += len(rows)
        fallback_count = sum(len(fallback.page_indices) for fallback in fallback_passes)
        if fallback_count:
            self._totals[FALLBACK_NAME].entry_count += fallback_count
        self._entry_count += len(main_pass.page_indices) + fallback_count

    def _ablate_nominators(
        self, context: Context, surface: CompiledSurface, main_pass: PipelineResult, relevant_rows: list[int]
    ) -> Steps[None]:
        """Add each nominator's hits, and the NDCG that is lost without it. Both NDCG values exclude fallbacks."""
        nominations = main_pass.nominations[: len(surface.names)]
        page_rows = main_pass.rows.tolist()
        limit = context.request.limit
        ndcg = compute_accuracy(page_rows, relevant_rows, limit).ndcg
        hits = [set(relevant_rows).intersection(unpack_nominations(packed).rows.tolist()) for packed in nominations]
        for index, name in enumerate(surface.names):
            totals = self._totals[name]
            other_hits = set[int]().union(*hits[:index], *hits[index + 1 :])
            totals.relevant_count += len(hits[index])
            totals.unique_hit_count += len((hits[index] - other_hits).intersection(page_rows))
            if other_hits and nominations[index] != NO_PACKED_NOMINATIONS:
                remaining = [*nominations[:index], NO_PACKED_NOMINATIONS, *nominations[index + 1 :]]
                ablated = yield from _rank_nominations(context, surface, remaining)
                totals.ndcg_loss += ndcg - compute_accuracy(ablated.rows.tolist(), relevant_rows, limit).ndcg
            elif hits[index]:  # the only source of relevant items, so NDCG is 0 without it
                totals.ndcg_loss += ndcg


def _get_required_input(context: Context, nominator: Nominator) -> str | None:
    """Return the kind of record that `nominator` needs besides events and items, or None."""
    if BasketArtifact() in nominator.list_artifacts():
        return "baskets"
    if isinstance(nominator, (SubscribedAuthorNominator, InfrequentAuthorNominator, FriendsNominator)):
        return "follows"
    if isinstance(nominator, InterestsNominator):
        return "interests"
    if isinstance(nominator, EmbeddingSimilarityNominator) and context.catalogue.embeddings is None:
        return "embeddings"
    if isinstance(nominator, TextSimilarityNominator) and context.get_artifact(TEXT_INDEX).arrays is None:
        return "text"
    return None


def _rank_nominations(
    context: Context, surface: CompiledSurface, nominations: list[PackedNominations]
) -> Steps[PipelineResult]:
    """Run the stages that follow nomination on `nominations`, which has one list for each nominator."""
    plan = plan_main_pass(context, surface)
    plan.nominators = []
    plan.fixed_nominations = {**dict(enumerate(nominations)), **plan.fixed_nominations}
    return run_pass(context, surface, plan)
