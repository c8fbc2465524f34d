"""`fit`: tunes a surface and trains its ranker on a training window, then selects on a validation window."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from feedloom.components.nominator import Nominator
from feedloom.config import ConfigSource
from feedloom.config.schema import Table
from feedloom.engine import compile_config
from feedloom.engine.compiled_surface import CompiledSurface
from feedloom.errors import InputError
from feedloom.ingest import Log
from feedloom.ingest.options import Progress, ignore_progress
from feedloom.ranking.learned import LearnedRanker
from feedloom.ranking.model_features.extractor import check_features
from feedloom.records import Time, parse_number
from feedloom.replay.comparison import score_pages
from feedloom.replay.config_editor import ConfigEditor
from feedloom.replay.fit_job import GIVEN, LEARNED, PREVIOUS, TUNED, FitJob, InsufficientDataError, has_learned_blend
from feedloom.replay.fit_result import Fitted
from feedloom.replay.impressions import parse_objectives
from feedloom.replay.protocol import EvaluationProtocol, format_cutoff, get_training_cutoff
from feedloom.replay.results import Report
from feedloom.replay.timeline import Timeline

DEFAULT_VARIANT = "fitted"
DEFAULT_TRAFFIC_PERCENT = 10.0
_BUILD_COUNT = 16  # in the training window
_MIN_WIN_FRACTION = 0.8  # of the bootstrap samples, for a more complex variant to be selected

# A surface with one of these kinds retrieves from the whole catalogue, so the optional nominators suit it.
_WHOLE_CATALOGUE_KINDS = {"trending", "fresh", "item_similarity"}
_SESSION_PRIVACY_OPTIONS = {"types", "min_users"}
_WHOLE_HISTORY: Table = {"weight": 0.5, "seeds": 200, "half_life": "365d", "position_decay": 0.0, "limit": 150}
_LONG_SESSION: Table = {"seeds": 40, "position_decay": 0.05, "neighbours": 300, "depth": 300, "limit": 150}
_OPTIONAL_NOMINATORS: dict[str, Table] = {
    "trending": {"weight": 0.5},
    "fresh": {"weight": 0.5},
    "item_similarity": {"weight": 0.5},
    "popular": {"kind": "trending", "weight": 0.3, "count": "people", "half_life": "14d", "reason": "Popular"},
    "rising": {"kind": "trending", "weight": 1.0, "count": "people", "half_life": "10m", "limit": 50},
    "noticed": {"kind": "trending", "weight": 1.0, "count": "people", "half_life": "6h", "limit": 50},
    "next_item": {"weight": 0.5},
    "ease": {"weight": 0.5},
    "session_knn": {"weight": 0.5},
    "session_latest": {"kind": "session_knn", "weight": 0.5, "mode": "latest"},
    "session_long": {"kind": "session_knn", "weight": 0.5, **_LONG_SESSION},
    "similar_latest": {"kind": "item_similarity", "weight": 0.5, "seeds": 2, "position_decay": 1.0, "limit": 50},
    "similar_history": {"kind": "item_similarity", **_WHOLE_HISTORY},
    "ease_history": {"kind": "ease", **_WHOLE_HISTORY},
    "tag_affinity": {"weight": 0.3},
    "text_similarity": {"weight": 0.5},
    "embedding_similarity": {"weight": 0.5},
    "gravity": {"weight": 1.0},
    "friends": {"weight": 0.5},
}


def fit(
    log: Log,
    config: ConfigSource = None,
    *,
    surface: str = "home",
    until: Time | None = None,
    targets: Sequence[str] = (),
    objectives: Mapping[str, float] | None = None,
    as_variant: str | None = None,
    traffic: float | None = None,
    features: Sequence[str] = (),
    new_nominators: bool = True,
    seed: int = 0,
    limit: int = 10,
    requests: int = 16_000,
    trials: int = 150,
    redis: Any = None,
    progress: Progress = ignore_progress,
) -> Fitted:
    """Fit one surface to the records before `until`. By default the last fifth is held out for `replay`.

    `objectives` maps event types to weights, and selects the ranker that predicts them. `as_variant` adds the result to
    the surface as a variant, with `traffic` percent of the users.
    `features` names registered `Feature`s for the learned ranker, and `requests` is the maximum number of training
    requests. docs/tuning.md describes each option. Nothing is written until `Fitted.save` is called.
    """
    plan = compile_config(config)
    protocol = EvaluationProtocol.from_options(
        log,
        plan,
        surface=surface,
        until=until,
        targets=targets,
        seed=seed,
        limit=limit,
        trials=trials,
        requests=requests,
        builds=_BUILD_COUNT,
    )
    given_surface = plan.surfaces[surface]
    if objectives is not None:
        objectives = parse_objectives(objectives, plan.config)
    variant, traffic = _parse_variant_options(as_variant, traffic)
    if given_surface.variants and variant is None:
        raise InputError(f"the surface {surface!r} has variants; pass --as-variant NAME to add the result to them")
    editor = ConfigEditor(config, surface)
    if variant is not None:  # reject a conflict with the other variants before the long computation
        editor.create_experiment_table(variant, editor.surface_table, traffic, variant)
    check_features(features)
    timeline = Timeline(log, basket_mode=protocol.mode == "basket")
    job = FitJob(editor, timeline, protocol, protocol.create_sampler(timeline, plan), redis, progress)
    impressions = job.create_impression_sampler(plan.config, objectives)

    optional_nominators = {}
    if new_nominators and protocol.mode != "basket":
        optional_nominators = _get_optional_nominators(given_surface)
    tuned_table = job.tune_surface(optional_nominators)
    incumbents = {GIVEN: editor.surface_table}
    if previous_table := editor.find_variant_table(variant):
        incumbents[PREVIOUS] = previous_table
    ranker, report = job.train_and_validate(incumbents | {TUNED: tuned_table}, features, impressions)

    previous_cutoff = get_training_cutoff(replace(given_surface, variants=()))
    excluded_variants = {PREVIOUS}
    if previous_cutoff is not None and previous_cutoff > report.evaluation_requests[0].position.time:
        excluded_variants.add(GIVEN)
        report.notes.append(
            f"The given surface was fitted up to {format_cutoff(previous_cutoff, timeline.is_shuffled)}, "
            "which overlaps the validation window, so its NDCG is overestimated."
        )
    choice = _select_variant(report, excluded_variants)
    if objectives:
        _check_trained_objectives(objectives, ranker, report)
        choice = LEARNED
    elif variant is not None and choice == GIVEN:  # a variant that equals the control would test nothing
        choice = _select_variant(report, set(incumbents))
    is_improvement = choice != GIVEN and all(
        comparison.real and comparison.difference < 0
        for comparison in report.comparisons
        if comparison.name in incumbents and comparison.against == choice
    )

    cutoff = max(job.cutoff, previous_cutoff or -math.inf)
    table: Table = (editor.surface_table if choice == GIVEN else tuned_table) | {"fitted_until": cutoff}
    new_models = {}
    if ranker and choice == LEARNED:
        file_name = f"{surface}.ranker.json" if variant is None else f"{surface}.{variant}.ranker.json"
        new_models[file_name] = ranker.trained_model
        table["ranker"] = {"kind": "learned", "model": file_name}
        if ranker.objectives:
            table["ranker"]["objectives"] = ranker.objectives
    if variant is not None:
        table = editor.create_experiment_table(variant, table, traffic, salt=f"{variant[:40]}-{int(cutoff)}")
    output_config, models = editor.bundle_models(table, new_models)
    return Fitted(
        surface=surface,
        choice=choice,
        until=cutoff,
        report=report,
        config=output_config,
        models=models,
        variant=variant,
        is_improvement=is_improvement,
    )


def _parse_variant_options(name: str | None, traffic: float | None) -> tuple[str | None, float]:
    """Return the variant's name, or None if neither option is given, and its percentage of users."""
    if name is not None and not (isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name)):
        raise InputError(f"as_variant must have 1 to 64 letters, digits, '_' and '-', not {name!r:.80}")
    if traffic is None:
        return name, DEFAULT_TRAFFIC_PERCENT
    return name or DEFAULT_VARIANT, parse_number(traffic, "traffic, a percentage,", 0, 100)


def _check_trained_objectives(objectives: Mapping[str, float], ranker: LearnedRanker | None, report: Report) -> None:
    """Raise if there is no `ranker`. Add a note to `report` for each of `objectives` that it lacks."""
    if ranker is None:
        raise InsufficientDataError(" ".join(["the objectives cannot be fitted.", *report.notes]).removesuffix("."))
    report.notes.extend(
        f"The objective {name!r} has too few training events, so it has no model and no weight."
        for name in objectives
        if name not in ranker.objectives
    )


def _get_optional_nominators(surface: CompiledSurface) -> dict[str, Table]:
    """Return the tables, by name, of the nominators that tuning may add to `surface`."""
    if _WHOLE_CATALOGUE_KINDS.isdisjoint(nominator.kind for nominator in surface.nominators):
        return {}
    # Shares are ratios only while every nominator has one, so adding a nominator would change their meaning.
    if all(nominator.share for nominator in surface.nominators):
        return {}
    tables = dict(_OPTIONAL_NOMINATORS)
    if has_learned_blend(surface):  # its weights are multipliers of the learned ones
        tables = {name: table | {"weight": 1.0} for name, table in tables.items()}
    excluded_kinds = {nominator.kind for nominator in surface.configured_nominators if _restricts_events(nominator)}
    return {name: table for name, table in tables.items() if table.get("kind", name) not in excluded_kinds}


def _restricts_events(nominator: Nominator) -> bool:
    """Return whether `nominator` defines which of other users' events its kind may use, so that none may be added."""
    if nominator.kind == "session_knn":
        return not nominator.weight or not _SESSION_PRIVACY_OPTIONS.isdisjoint(nominator.model_fields_set)
    return nominator.kind == "friends"


def _select_variant(report: Report, excluded_names: set[str]) -> str:
    """Return the name of the best variant. Results are ordered simplest first, and each must beat the best so far."""
    results = [result for result in report.results if result.name not in excluded_names]
    _, ndcg_samples = score_pages(
        report.evaluation_requests, [result.pages for result in results], report.limit, report.seed
    )
    best_index = 0
    for index in range(1, len(results)):
        if (ndcg_samples[index] > ndcg_samples[best_index]).mean() >= _MIN_WIN_FRACTION:
            best_index = index
    return results[best_index].name
