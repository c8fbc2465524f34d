"""`replay`: offline evaluation of configurations and baselines on the same requests."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from feedloom.config import ConfigSource
from feedloom.engine import compile_config
from feedloom.engine.compiled_config import CompiledConfig
from feedloom.errors import InputError
from feedloom.ingest import Log
from feedloom.ingest.options import Progress, ignore_progress
from feedloom.records import Time
from feedloom.replay.comparison import EvaluatedVariant, build_report
from feedloom.replay.exposure_audit import ExposureAudit
from feedloom.replay.protocol import EvaluationProtocol, Mode, format_cutoff, format_time, get_training_cutoff
from feedloom.replay.results import Report
from feedloom.replay.schedule import ReplaySchedule
from feedloom.replay.simulator import Simulator
from feedloom.replay.timeline import Timeline

Configs = ConfigSource | Sequence[ConfigSource]
_BASELINES = {"trending": "trending", "newest": "fresh"}  # baseline name to nominator kind
_BASKET_BASELINES = {"best sellers": "best_sellers"}


def replay(
    log: Log,
    configs: Configs = None,
    *,
    names: Sequence[str] | None = None,
    surface: str = "home",
    mode: Mode | None = None,
    start: Time | None = None,
    until: Time | None = None,
    targets: Sequence[str] = (),
    seed: int = 0,
    limit: int = 10,
    requests: int = 4000,
    builds: int = 5,
    baselines: bool = True,
    redis: Any = None,
    progress: Progress = ignore_progress,
) -> Report:
    """Play `log` through the engine under each of `configs`, and score the pages against what users did next.

    The first configuration's event weights define the relevant items. With `redis`, the engine runs there, in a
    temporary namespace that is deleted afterwards; otherwise it runs embedded. docs/replay.md describes each option.
    """
    variants = _create_variants(configs, names)
    plans = [compile_config(variant.config) for variant in variants]
    protocol = EvaluationProtocol.from_options(
        log,
        plans[0],
        surface=surface,
        mode=mode,
        start=start,
        until=until,
        targets=targets,
        seed=seed,
        limit=limit,
        requests=requests,
        builds=builds,
    )
    timeline = Timeline(log, basket_mode=protocol.mode == "basket")
    schedule, notes = _create_schedule(timeline, protocol, variants, plans)
    baseline_variants = _create_baselines(protocol, variants, plans[0]) if baselines else []

    # The variants of a group share an engine. Session mode records exposures, so there each needs its own.
    is_session = protocol.mode == "session"
    groups = [[variant] for variant in variants]
    if is_session:
        groups += [[variant] for variant in baseline_variants]
    else:
        groups[0] += baseline_variants
    for group in groups:
        with Simulator(timeline, group[0].config, redis, record_impressions=is_session) as simulator:
            _evaluate_group(simulator, protocol, schedule, group, progress)
    return build_report(timeline, protocol, schedule.requests, [*variants, *baseline_variants], notes)


def _create_variants(configs: Configs, names: Sequence[str] | None) -> list[EvaluatedVariant]:
    sources: list[Any]
    if isinstance(configs, Iterable) and not isinstance(configs, (str, os.PathLike, Mapping)):
        sources = list(configs) or [None]
    else:
        sources = [configs]
    if names is None:
        names = [_get_default_name(source, number) for number, source in enumerate(sources, 1)]
    if isinstance(names, str) or len(names) != len(sources):
        raise InputError(f"names must list one name for each of the {len(sources)} configurations")
    variants: list[EvaluatedVariant] = []
    for name, source in zip(names, sources, strict=True):
        variants.append(EvaluatedVariant(name=_make_unique_name(str(name), variants), config=source))
    return variants


def _get_default_name(source: ConfigSource, number: int) -> str:
    if source is None:
        return "built-in"
    if isinstance(source, Mapping):
        return f"configuration {number}"
    return str(source)


def _make_unique_name(name: str, variants: list[EvaluatedVariant]) -> str:
    """Return `name`, with a suffix such as " (2)" if one of `variants` already has it."""
    used_names = {variant.name for variant in variants}
    unique_name = name
    suffix = 1
    while unique_name in used_names:
        suffix += 1
        unique_name = f"{name} ({suffix})"
    return unique_name


def _create_baselines(
    protocol: EvaluationProtocol, variants: list[EvaluatedVariant], plan: CompiledConfig
) -> list[EvaluatedVariant]:
    """Return single-nominator variants with the eligibility rules, exposure mode and filters of `plan`'s surface."""
    reference = plan.get_surface(protocol.surface, None)
    shared_settings = reference.settings.model_dump(
        include={"exposure", "repeats", "max_age", "max_distance", "where", "include_own", "frequency_cap"}
    )
    limit = reference.settings.candidates if reference.filters else protocol.limit  # filters run after nomination
    nominator_kinds = _BASKET_BASELINES if protocol.mode == "basket" else _BASELINES
    baselines = []
    for name, kind in nominator_kinds.items():
        table = shared_settings | {"nominators": {kind: {"limit": limit}}, "ranker": {"kind": "merged"}}
        surface = replace(compile_config({"surfaces": {"home": table}}).surfaces["home"], filters=reference.filters)
        baselines.append(
            EvaluatedVariant(
                name=_make_unique_name(name, variants), config=variants[0].config, baseline_surface=surface
            )
        )
    return baselines


def _create_schedule(
    timeline: Timeline, protocol: EvaluationProtocol, variants: list[EvaluatedVariant], plans: list[CompiledConfig]
) -> tuple[ReplaySchedule, list[str]]:
    """Return the schedule that all variants share, and report notes. It starts after every training cutoff."""
    sampler = protocol.create_sampler(timeline, plans[0])
    start, stop = protocol.get_test_window(sampler)
    notes = []
    for variant, plan in zip(variants, plans, strict=True):
        cutoff = get_training_cutoff(plan.get_surface(protocol.surface, None))
        if cutoff is None:
            continue
        cutoff_index = int(sampler.times.searchsorted(cutoff))
        if start < cutoff_index:
            start = cutoff_index
            reason = f"{variant.name} was fitted to the log up to {format_cutoff(cutoff, timeline.is_shuffled)}"
            if not len(sampler.get_targets(start, stop)):
                raise InputError(f"{reason}, and nothing later is left to test it on; replay a later log")
            notes.append(f"{reason}, so the test starts there.")
    schedule = sampler.create_schedule(start, stop, protocol.requests, protocol.builds)
    if not schedule.requests:
        raise InputError(
            f"the test window contains no {sampler.target_description}; "
            f"the log runs from {format_time(sampler.times[0])} to {format_time(sampler.times[-1])}"
        )
    return schedule, notes


def _evaluate_group(
    simulator: Simulator,
    protocol: EvaluationProtocol,
    schedule: ReplaySchedule,
    group: list[EvaluatedVariant],
    progress: Progress,
) -> None:
    """Play `schedule` once, and have each variant of `group` serve every request."""
    variants_by_surface = {}
    for variant in group:
        surface_name = protocol.surface
        if variant.baseline_surface is not None:
            surface_name = f"baseline:{variant.name}"
            simulator.surfaces[surface_name] = variant.baseline_surface
        if protocol.mode == "session":
            variant.exposure_audit = ExposureAudit(simulator)
        variants_by_surface[surface_name] = variant

    for request in simulator.play_schedule(schedule, progress, f"Replaying {group[0].name}"):
        for surface_name, variant in variants_by_surface.items():
            if variant.exposure_audit or not variant.is_baseline:
                context, surface = simulator.load_context(request, surface_name, protocol.limit)
                filtered_items = simulator.run_steps(variant.diagnostics.trace_request(context, surface, request))
            page = variant.serve_request(simulator, request, surface_name, protocol.limit)
            if variant.exposure_audit:
                variant.exposure_audit.record_page(request, surface, page, filtered_items)
