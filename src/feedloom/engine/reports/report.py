"""`get_report`: validates its arguments, and turns the aggregated sums into rates, comparisons and warnings."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import get_args

from feedloom.engine.attributed_rows import scan_attributed_rows
from feedloom.engine.reports.aggregation import (
    ANY_POSITIVE_TYPE,
    IMPRESSION_BASIS,
    SERVED_BASIS,
    GroupSums,
    ReportAggregator,
)
from feedloom.engine.reports.results import Comparison, Group, GroupBy, Report, ReportRow
from feedloom.engine.reports.statistics import Rate, compare_rates, compute_mismatch_p_value
from feedloom.engine.runtime import Runtime
from feedloom.errors import InputError, format_value, suggest_name
from feedloom.records import Time, parse_id, parse_seconds
from feedloom.storage.events import read_type_names
from feedloom.storage.pages import Traffic
from feedloom.storage.steps import Steps

MISMATCH_P_VALUE = 0.001
_GROUPINGS = get_args(GroupBy)


def get_report(
    runtime: Runtime, surface: str, by: GroupBy, start: Time | None, end: Time | None, experiment: str | None
) -> Steps[Report]:
    """Return the report of the pages that `surface` served from `start` until `end`."""
    surface = parse_id(surface, "surface")
    if by not in _GROUPINGS:
        raise InputError(f"by must be 'variant', 'source' or 'position', not {format_value(by)}")
    start_seconds = None if start is None else parse_seconds(start, "start")
    end_seconds = None if end is None else parse_seconds(end, "end")
    start_ms = -math.inf if start_seconds is None else round(start_seconds * 1000)
    end_ms = math.inf if end_seconds is None else round(end_seconds * 1000)
    if start_ms > end_ms:
        raise InputError(f"start ({start}) is after end ({end})")
    experiment = None if experiment is None else parse_id(experiment, "experiment")
    aggregator = ReportAggregator(surface, by, start_ms, end_ms, experiment)
    yield from scan_attributed_rows(runtime, aggregator.add_rows, start_ms, end_ms)
    surfaces = aggregator.surfaces | runtime.compiled_config.surfaces.keys()
    if surface not in surfaces and (start, end) == (None, None):  # a range may exclude a surface that was deleted
        raise InputError(f"there is no surface {surface!r:.80}; {suggest_name(surface, sorted(surfaces))}")

    traffic: Traffic = ()
    if by == "variant" and aggregator.latest_layout is not None:
        experiment = aggregator.latest_layout.experiment
        traffic = aggregator.latest_layout.traffic
    groups = {group: sums for (name, group), sums in aggregator.sums.items() if by != "variant" or name == experiment}
    variant_order: dict[Group, int] = {name: index for index, (name, _) in enumerate(traffic)}
    groups = dict(sorted(groups.items(), key=lambda pair: (variant_order.get(pair[0], math.inf), pair[0] or "")))
    control = next((name for name, _ in traffic if name in groups), None)
    has_impressions = any(sums.trial_sums[IMPRESSION_BASIS].any() for sums in groups.values())
    type_names = yield from read_type_names(runtime.keys)
    mismatch = _describe_mismatch(aggregator.user_counts.get((experiment, traffic), Counter()), traffic)
    warnings = [mismatch] if mismatch else []
    if by == "variant" and sum(name == experiment for name, _ in aggregator.user_counts) > 1:
        warnings.append(
            "The traffic split changed in this period, so the variants cover different times and may share users. "
            "Set start to the time of the change, or name a new experiment."
        )
    if not runtime.compiled_config.is_attribution_enabled:
        warnings.append("attribution.enabled is false, so this engine stores no pages or impressions.")
    return Report(
        surface=surface,
        by=by,
        start=start_seconds,
        end=end_seconds,
        experiment=experiment,
        control=control,
        denominator="impressions" if has_impressions else "served",
        rows=_build_rows(groups, IMPRESSION_BASIS if has_impressions else SERVED_BASIS, control, type_names),
        has_sample_ratio_mismatch=mismatch is not None,
        warnings=warnings,
    )


def _build_rows(
    groups: Mapping[Group, GroupSums], basis: int, control: str | None, type_names: Mapping[int, str]
) -> dict[Group, ReportRow]:
    recorded_codes = {code for sums in groups.values() for code in +sums.event_counts}
    codes_by_name = dict(sorted((type_names.get(code, str(code)), code) for code in recorded_codes))
    rates = {
        code: {group: sums.compute_rate(basis, code) for group, sums in groups.items()}
        for code in (ANY_POSITIVE_TYPE, *recorded_codes)
    }
    comparisons = {code: _compare_variants(group_rates, control) for code, group_rates in rates.items()}
    return {
        group: ReportRow(
            user_count=int(sums.trial_sums[SERVED_BASIS, 0]),
            served_count=int(sums.trial_sums[SERVED_BASIS, 1]),
            impression_count=int(sums.trial_sums[IMPRESSION_BASIS, 1]),
            event_counts={name: count for name, code in codes_by_name.items() if (count := sums.event_counts[code])},
            ctr=rates[ANY_POSITIVE_TYPE][group].value,
            ctr_interval=rates[ANY_POSITIVE_TYPE][group].compute_interval(),
            event_rates={name: rates[code][group].value for name, code in codes_by_name.items()},
            event_rate_intervals={name: rates[code][group].compute_interval() for name, code in codes_by_name.items()},
            ctr_comparison=comparisons[ANY_POSITIVE_TYPE].get(group),
            event_comparisons={
                name: comparisons[code][group] for name, code in codes_by_name.items() if group in comparisons[code]
            },
        )
        for group, sums in groups.items()
    }


def _compare_variants(rates: Mapping[Group, Rate], control: str | None) -> dict[Group, Comparison]:
    if control is None or not rates[control].effective_users:
        return {}
    treatments = {group: rate for group, rate in rates.items() if group not in (control, None) and rate.effective_users}
    return dict(zip(treatments, compare_rates(rates[control], list(treatments.values())), strict=True))


def _describe_mismatch(user_counts: Counter[str | None], traffic: Traffic) -> str | None:
    """Return a warning if the `user_counts` that were served under the split `traffic` are improbable for it."""
    weights = {name: weight for name, weight in traffic if weight}
    if len(weights) < 2 or not user_counts.total():
        return None
    p_value = compute_mismatch_p_value([user_counts[name] for name in weights], list(weights.values()))
    if p_value >= MISMATCH_P_VALUE:
        return None
    scale = user_counts.total() / math.fsum(weights.values())
    counts = ", ".join(
        f"{name} has {user_counts[name]:,} (expected {weight * scale:,.0f})" for name, weight in weights.items()
    )
    return (
        f"Sample ratio mismatch (p = {p_value:.2g}): of the users, {counts}. "
        "A variant may be failing or serving empty pages, which makes the comparison unreliable."
    )
