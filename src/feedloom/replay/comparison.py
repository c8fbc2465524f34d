"""Builds a report from the pages that several variants served for the same requests."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations
from time import perf_counter

import numpy as np

from feedloom.config import ConfigSource
from feedloom.engine import Page
from feedloom.engine.compiled_surface import CompiledSurface
from feedloom.engine.pipeline import run_pipeline
from feedloom.replay import metrics
from feedloom.replay.array_types import BootstrapMeans, Mask, MetricValues
from feedloom.replay.diagnostics import FunnelDiagnostics
from feedloom.replay.exposure_audit import ExposureAudit
from feedloom.replay.protocol import EvaluationProtocol
from feedloom.replay.results import Comparison, Report, Result, SegmentMetrics
from feedloom.replay.schedule import EvaluationRequest
from feedloom.replay.simulator import Simulator
from feedloom.replay.timeline import Timeline, hash_to_fraction

_MIN_USERS_FOR_SIGNIFICANCE = 30


@dataclass
class EvaluatedVariant:
    """A configuration or baseline under evaluation, and the measurements collected for it."""

    name: str
    config: ConfigSource = None
    baseline_surface: CompiledSurface | None = None
    pages: list[list[str]] = field(default_factory=list)
    latencies: list[float] = field(default_factory=list)  # seconds
    failure_counts: Counter[str] = field(default_factory=Counter)  # by component name
    diagnostics: FunnelDiagnostics = field(default_factory=FunnelDiagnostics)
    exposure_audit: ExposureAudit | None = None  # in session mode only

    @property
    def is_baseline(self) -> bool:
        return self.baseline_surface is not None

    def serve_request(self, simulator: Simulator, request: EvaluationRequest, surface_name: str, limit: int) -> Page:
        """Get the page for `request`, record its ids, latency and failures, and return it."""
        start_time = perf_counter()
        page = simulator.get_page(request, surface_name, limit, peek=self.exposure_audit is None)
        self.latencies.append(perf_counter() - start_time)
        self.pages.append(page.ids)
        self.failure_counts.update(page.degraded)
        return page

    def rank_impressions(self, simulator: Simulator, request: EvaluationRequest, surface_name: str, limit: int) -> None:
        """Record the request's impressed items in the surface's order. Non-candidates follow in a random order."""
        assert request.labels is not None
        start_time = perf_counter()
        context, surface = simulator.load_context(request, surface_name, limit)
        ranked_rows = simulator.run_steps(run_pipeline(context, surface))[0].ranked_rows.tolist()
        self.latencies.append(perf_counter() - start_time)
        ranks = {row: rank for rank, row in enumerate(ranked_rows)}
        items = sorted(request.labels, key=lambda item: hash_to_fraction(request.user, item))
        rows = dict(zip(items, context.catalogue.find(items).tolist(), strict=True))
        self.pages.append(sorted(items, key=lambda item: ranks.get(rows[item], len(ranks)))[:limit])


def score_pages(
    requests: list[EvaluationRequest], pages_by_variant: Sequence[metrics.Pages], limit: int, seed: int
) -> tuple[MetricValues, BootstrapMeans]:
    """Return `AccuracyMetrics` with shape (variants, requests, 3), and mean NDCG with shape (variants, samples)."""
    accuracy = np.empty((len(pages_by_variant), len(requests), len(metrics.AccuracyMetrics._fields)))
    for index, pages in enumerate(pages_by_variant):
        accuracy[index] = [
            metrics.compute_accuracy(page, request.relevant_items, limit)
            for request, page in zip(requests, pages, strict=True)
        ]
    ndcg = accuracy[:, :, 0]
    return accuracy, metrics.bootstrap_means(ndcg, [request.user for request in requests], seed)


def build_report(
    timeline: Timeline,
    protocol: EvaluationProtocol,
    requests: list[EvaluationRequest],
    variants: list[EvaluatedVariant],
    notes: list[str],
    uses_impressions: bool = False,
) -> Report:
    """Score and compare `variants`, which have all served `requests`. The report's notes include `notes`."""
    accuracy, samples = score_pages(requests, [variant.pages for variant in variants], protocol.limit, protocol.seed)
    results = [
        _build_result(timeline, protocol, requests, variant, accuracy[index], samples[index])
        for index, variant in enumerate(variants)
    ]
    user_count = len({request.user or index for index, request in enumerate(requests)})  # anonymous ones are distinct

    notes = [*timeline.describe_undated_records(), *notes]
    if user_count < _MIN_USERS_FOR_SIGNIFICANCE:
        notes.append(
            f"With fewer than {_MIN_USERS_FOR_SIGNIFICANCE} users the confidence intervals are unreliable, "
            "so no difference is reported as significant."
        )
    if len(timeline.impressions) and protocol.mode != "session" and not uses_impressions:
        notes.append("The log's impressions were ignored; only the session mode uses them.")
    for result in results:
        notes += _describe_missing_inputs(result)
    for variant in variants:
        notes += [
            f"{variant.name}: {name} failed in {count:,} requests." for name, count in variant.failure_counts.items()
        ]

    return Report(
        results=results,
        comparisons=_compare_results(results, samples, user_count),
        surface=protocol.surface,
        mode=str(protocol.mode),
        limit=protocol.limit,
        seed=protocol.seed,
        requests=len(requests),
        users=user_count,
        start=None if timeline.is_shuffled else requests[0].position.time,
        end=None if timeline.is_shuffled else requests[-1].position.time,
        records=timeline.record_counts,
        undated=timeline.undated_counts,
        notes=notes,
        evaluation_requests=requests,
    )


def _describe_missing_inputs(result: Result) -> list[str]:
    """Return a note for each kind of record that the log lacks and a nominator of `result` reads."""
    names_by_input: dict[str, list[str]] = {}
    for nominator in result.nominators:
        if nominator.missing_input:
            names_by_input.setdefault(nominator.missing_input, []).append(nominator.name)
    return [
        f"{result.name}: the log has no {kind}, so these nominators could not be evaluated: {', '.join(names)}."
        for kind, names in names_by_input.items()
    ]


def _compare_results(results: list[Result], ndcg_samples: BootstrapMeans, user_count: int) -> list[Comparison]:
    """Compare each configuration with every later result by a paired bootstrap test."""
    comparisons = []
    for (index, result), (other_index, other) in combinations(enumerate(results), 2):
        if result.baseline:
            continue
        low, high = metrics.compute_confidence_interval(ndcg_samples[index] - ndcg_samples[other_index])
        comparisons.append(
            Comparison(
                name=result.name,
                against=other.name,
                difference=result.ndcg - other.ndcg,
                interval=(low, high),
                real=user_count >= _MIN_USERS_FOR_SIGNIFICANCE and not low <= 0 <= high,
            )
        )
    return comparisons


def _build_result(
    timeline: Timeline,
    protocol: EvaluationProtocol,
    requests: list[EvaluationRequest],
    variant: EvaluatedVariant,
    accuracy: MetricValues,
    ndcg_samples: BootstrapMeans,
) -> Result:
    """Summarise one variant. `accuracy` has shape (requests, 3), and `ndcg_samples` has shape (samples,)."""

    def summarise_segment(mask: Mask) -> SegmentMetrics | None:
        if protocol.mode == "basket" or not mask.any():
            return None
        ndcg, hit_rate, mrr = accuracy[mask].mean(axis=0).tolist()
        return SegmentMetrics(requests=int(mask.sum()), ndcg=ndcg, hit_rate=hit_rate, mrr=mrr)

    is_returning = np.array([request.is_returning for request in requests])
    ndcg, hit_rate, mrr = accuracy.mean(axis=0).tolist()
    p50_ms, p99_ms = (1000 * np.quantile(variant.latencies, [0.5, 0.99])).tolist()
    has_funnel = not variant.is_baseline and any(variant.diagnostics.funnel.values())
    return Result(
        name=variant.name,
        baseline=variant.is_baseline,
        ndcg=ndcg,
        hit_rate=hit_rate,
        mrr=mrr,
        ndcg_interval=metrics.compute_confidence_interval(ndcg_samples),
        new_users=summarise_segment(~is_returning),
        returning_users=summarise_segment(is_returning),
        **metrics.compute_diversity_metrics(timeline, requests, variant.pages)._asdict(),
        short_pages=sum(len(page) < protocol.limit for page in variant.pages) / len(requests),
        latency_p50_ms=p50_ms,
        latency_p99_ms=p99_ms,
        nominators=[] if variant.is_baseline else variant.diagnostics.get_nominator_metrics(timeline.record_counts),
        funnel=variant.diagnostics.funnel if has_funnel else {},
        session=variant.exposure_audit.get_metrics() if variant.exposure_audit else None,
        pages=variant.pages,
    )
