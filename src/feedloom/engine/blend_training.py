"""The build's last step: learns each blend from recent requests, with artifacts that were built before them.

Neighbours that were built from an event predict that event too well. So the requests are those since the previous
generation, scored with its artifacts. If that is not possible, the log is split by time and its older part is built.
"""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from feedloom.builder import recent_events
from feedloom.builder.blend_artifact import BLENDS, BlendArtifact
from feedloom.builder.dataset import BuildDataset, EventPositions
from feedloom.builder.training_requests import (
    MIN_REQUESTS,
    TrainingInputs,
    compute_request_budget,
    find_window_start,
    select_requests,
)
from feedloom.engine.blend_fitting import fit_blend
from feedloom.engine.blend_replay import compile_training_surface, replay_requests
from feedloom.index.neighbours import ITEM_INDEX
from feedloom.index.text_index import TEXT_INDEX
from feedloom.kernels.types import Indices, Keys
from feedloom.models.blend_model import BlendModel, BlendSurface
from feedloom.storage.generations import GenerationWriter
from feedloom.storage.steps import Steps

_MIN_REPLAYED_REQUESTS = 10
_MAX_UNBUILT_FRACTION = 0.25  # of the events; with more, the previous generation does not resemble the new one
_MAX_SPLIT_EVENTS = 500_000  # the latest, from which the artifacts of a time split are built
_MAX_BACKFILL_RATIO = 1.5  # a model is discarded if an import multiplies the events up to its time by this
_MAX_CLOCK_SKEW_SECONDS = 3600.0  # between builders; a model that is dated further ahead is discarded


def train_blends(writer: GenerationWriter, artifact: BlendArtifact, inputs: TrainingInputs) -> Steps[list[BlendModel]]:
    """Return the models of the new generation. A surface with too few new requests keeps its previous model.

    The surfaces share one budget of requests. If it does not suffice for all, the least recently trained go first.
    """
    models: list[BlendModel | None] = []
    for settings in artifact.surfaces:
        models.append((yield from _find_previous_model(settings, inputs)))
    budget = compute_request_budget(inputs.partitions)
    trained_times = [model.trained_until if model else -math.inf for model in models]
    indices = sorted(range(len(models)), key=trained_times.__getitem__)[: budget // MIN_REQUESTS]
    surfaces = {
        index: surface for index in indices if (surface := compile_training_surface(artifact.surfaces[index], inputs))
    }
    if not surfaces:
        return [model for model in models if model]

    budget //= len(surfaces)
    names = {
        declared.name
        for surface in surfaces.values()
        for nominator in surface.nominators
        for declared in nominator.list_artifacts()
    }

    built_count = yield from _count_events_until(inputs, inputs.view.manifest.built)
    start_time, is_split = yield from writer.compute(_plan_window, inputs, names, budget, built_count)
    start_time = max(start_time, min(trained_times[index] for index in surfaces))
    events_by_index = {}
    for index in surfaces:
        surface_start_time = max(start_time, trained_times[index])
        events = yield from writer.compute(select_requests, inputs.recent, surface_start_time, budget)
        if _has_enough_requests(events, budget, is_first_training=models[index] is None):
            events_by_index[index] = events
    if not events_by_index:
        return [model for model in models if model]

    past = None
    if is_split:
        past = yield from _select_past(writer, inputs, start_time, list(events_by_index.values()))
    artifacts = yield from writer.compute(_load_artifacts, inputs, names, past)
    del past
    for index, events in events_by_index.items():
        surface = surfaces[index]
        settings = artifact.surfaces[index]
        requests = yield from replay_requests(writer, inputs, artifacts, surface, settings.half_life, events)
        inputs.partitions.executor.release_memory()
        if len(requests) >= _MIN_REPLAYED_REQUESTS:
            models[index] = yield from writer.compute(fit_blend, inputs, settings, surface, requests, models[index])
    return [model for model in models if model]


def _find_previous_model(surface: BlendSurface, inputs: TrainingInputs) -> Steps[BlendModel | None]:
    """Return the previous generation's model of `surface`, unless it was trained on a much smaller part of the log."""
    models: list[BlendModel] = inputs.view.artifacts.get(BLENDS) or []
    for model in models:
        if model.surface == surface and model.trained_until <= inputs.dataset.now + _MAX_CLOCK_SKEW_SECONDS:
            event_count = yield from _count_events_until(inputs, model.trained_until)
            return model if event_count <= _MAX_BACKFILL_RATIO * model.event_count else None
    return None


def _count_events_until(inputs: TrainingInputs, time: float) -> Steps[int]:
    recent = inputs.recent
    later_count = int(np.count_nonzero(recent.dataset.event_times > time))
    if later_count < recent_events.MAX_RECENT_EVENTS:  # then `recent` has every later event
        return recent.total_count - later_count
    return sum((yield from inputs.partitions.map_chunks(_count_chunk_events_until, time)))


def _count_chunk_events_until(dataset: BuildDataset, time: float) -> int:
    return int(np.count_nonzero(dataset.event_times <= time))


def _has_enough_requests(events: EventPositions, budget: int, is_first_training: bool) -> bool:
    """An update waits for half of the budget, so that frequent builds do not each pay the fixed cost of training."""
    return len(events) >= max(MIN_REQUESTS, 0 if is_first_training else budget // 2)


def _plan_window(inputs: TrainingInputs, names: Collection[str], budget: int, built_count: int) -> tuple[float, bool]:
    """Return the time after which events may be requests, and whether the artifacts `names` need a time split.

    `built_count` is the number of events up to the previous generation's time.
    """
    recent = inputs.recent
    manifest = inputs.view.manifest
    declarations = manifest.settings.get("artifacts", {})
    has_artifacts = all(
        inputs.view.artifacts.get(name) is not None
        and declarations.get(name) == inputs.artifacts[name].to_declaration().model_dump(mode="json")
        for name in names
        if not inputs.artifacts[name].is_replay_safe
    )
    unbuilt_fraction = (recent.total_count - built_count) / recent.total_count
    if has_artifacts and unbuilt_fraction <= _MAX_UNBUILT_FRACTION:
        start_time = max(manifest.built + 0.001, find_window_start(recent, _MAX_UNBUILT_FRACTION))
        if _has_enough_requests(select_requests(recent, start_time, budget), budget, is_first_training=False):
            return start_time, False
    return find_window_start(recent), True


def _select_past(
    writer: GenerationWriter, inputs: TrainingInputs, split_time: float, requests: list[EventPositions]
) -> Steps[BuildDataset]:
    """Return the dataset at `split_time`, in which the seeds are the items of the users of `requests`."""
    dataset = inputs.dataset
    user_keys = dataset.user_keys[dataset.event_users[np.concatenate(requests)]]
    is_seed_item = np.zeros(dataset.item_count, bool)
    is_seed_item[np.concatenate((yield from inputs.partitions.map_chunks(_list_user_items, user_keys)))] = True
    return replace((yield from writer.compute(_select_events_until, dataset, split_time)), is_seed_item=is_seed_item)


def _list_user_items(dataset: BuildDataset, user_keys: Keys) -> Indices:
    return np.unique(dataset.event_items[np.isin(dataset.user_keys, user_keys)[dataset.event_users]])


def _select_events_until(dataset: BuildDataset, split_time: float) -> BuildDataset:
    events = np.flatnonzero(dataset.event_times <= split_time)
    if len(events) > _MAX_SPLIT_EVENTS:
        latest = np.argpartition(dataset.event_times[events], -_MAX_SPLIT_EVENTS)[-_MAX_SPLIT_EVENTS:]
        events = np.sort(events[latest])
    return dataset.select_events(events, split_time)


def _load_artifacts(inputs: TrainingInputs, names: Collection[str], past: BuildDataset | None) -> dict[str, Any]:
    """Return values that reveal no event after `past` or, if that is None, after the previous generation."""
    catalogue = inputs.view.catalogue
    executor = inputs.partitions.executor
    values = {}
    # The two that need the most temporary memory go first.
    for name in sorted(names, key=lambda name: (name != ITEM_INDEX, name != TEXT_INDEX, name)):
        artifact = inputs.artifacts[name]
        if artifact.is_replay_safe:
            refs = inputs.replay_safe_arrays[name]
            arrays = dict(zip(refs, executor.local_files.read_arrays(list(refs.values())), strict=True))
            values[name] = artifact.load(arrays, catalogue)
        elif past is None:
            values[name] = inputs.view.artifacts[name]
        else:
            values[name] = artifact.load(artifact.build(past), catalogue)
        executor.release_memory()
    return values
