"""Replays past events as requests, through the real nominators and features, on the state just before each event."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from feedloom.builder.dataset import EventPositions
from feedloom.builder.executor import StepContext
from feedloom.builder.recent_events import RecentEvents
from feedloom.builder.replay_counters import create_replay_counters
from feedloom.builder.spill import ArrayRef, read_concatenated
from feedloom.builder.training_requests import TrainingInputs
from feedloom.components.candidates import Candidates
from feedloom.components.context import Context
from feedloom.components.nominator import Nominator
from feedloom.components.request import Request
from feedloom.config.bundle import ConfigFiles
from feedloom.config.loading import ErrorCollector
from feedloom.config.schema import SurfaceSettings, Table
from feedloom.engine.compiled_surface import CompiledSurface
from feedloom.engine.component_factory import ComponentFactory
from feedloom.engine.context_loader import UNREAD_DOCUMENT, build_request_state
from feedloom.index.replica import Replica
from feedloom.kernels.hash_table import mix_bits
from feedloom.kernels.jit import compile_kernel
from feedloom.kernels.types import INT, INT64_ARRAY, NO_KEYS, Floats, Keys, Mask, Words
from feedloom.models.blend_model import BlendSurface
from feedloom.nomination.geohash import GeohashNominator
from feedloom.nomination.merger import merge_nominations
from feedloom.nomination.runner import run_nominators
from feedloom.ranking.blend_factors import FeatureMatrix, compute_factors
from feedloom.storage.documents import USER_DOCUMENT, VersionedHash, read_documents
from feedloom.storage.events import EVENTS_FIELD, VALUES_FIELD, get_event_pairs, get_event_values
from feedloom.storage.generations import GenerationWriter
from feedloom.storage.stamps import TIME_SHIFT
from feedloom.storage.steps import Steps

NEGATIVE_COUNT = 80  # sampled uniformly from each request's candidates
_SURFACE_NAME = "training"
_PLACEHOLDER_USER = "user"  # a build knows users only by their digests


class ReplayedRequest(NamedTuple):
    """A request whose relevant item was nominated. `candidates` has that item, and then a sample of the others."""

    candidates: Candidates
    factors: FeatureMatrix
    other_count: int  # the number of candidates that the sample represents


def compile_training_surface(surface: BlendSurface, inputs: TrainingInputs) -> CompiledSurface | None:
    """Return a surface with the nominators that this builder can replay, or None if there is none."""
    table: Table = surface.model_dump(exclude={"half_life"}, exclude_none=True)
    factory = ComponentFactory(ErrorCollector(None), ConfigFiles(Path()), {})
    settings = {_SURFACE_NAME: SurfaceSettings.model_validate(table)}
    compiled = factory.build_surfaces({_SURFACE_NAME: table}, "", settings)[_SURFACE_NAME]
    nominators = [nominator for nominator in compiled.nominators if _can_replay(nominator, inputs)]
    return replace(compiled, configured_nominators=nominators) if nominators else None


def _can_replay(nominator: Nominator, inputs: TrainingInputs) -> bool:
    """Return whether its data is available. Live artifacts and feedback counts cannot return to an earlier time."""
    if nominator.reads_feedback:
        return False
    if isinstance(nominator, GeohashNominator) and not {*nominator.precisions} <= {*inputs.view.catalogue.precisions}:
        return False
    return all(artifact.name in inputs.artifacts for artifact in nominator.list_artifacts())


def replay_requests(
    writer: GenerationWriter,
    inputs: TrainingInputs,
    artifacts: Mapping[str, Any],
    surface: CompiledSurface,
    half_life: float | None,
    events: EventPositions,
) -> Steps[list[ReplayedRequest]]:
    """Request candidates 1 ms before each of `events`, which are in time order and later than `artifacts`."""
    dataset = inputs.dataset
    catalogue = inputs.view.catalogue
    times_ms = np.rint(dataset.event_times[events] * 1000).astype(np.int64)
    counters, later_counts = yield from create_replay_counters(inputs, int(times_ms[0]))
    count_offsets = [0, *later_counts.stamps.searchsorted(times_ms << TIME_SHIFT).tolist()]
    view = replace(inputs.view, counters=counters, profile=inputs.profile, artifacts=artifacts)
    replica = Replica(writer.keys, catalogue.precisions, dataset.type_weights, artifacts=(), embedded=True)
    documents = yield from _read_user_documents(writer, inputs, events)
    locations = _get_last_locations(inputs.recent, events)
    item_keys = dataset.item_keys[dataset.event_items[events]]
    relevant_rows = catalogue.row_index.find(item_keys)

    replayed = []
    generator = np.random.default_rng(0)
    for i, document in enumerate(documents):
        now = (int(times_ms[i]) - 1) / 1000
        counters.add_entries(later_counts.select_entries(slice(count_offsets[i], count_offsets[i + 1])), now)
        request = Request(_PLACEHOLDER_USER, _SURFACE_NAME)
        if not np.isnan(locations[i, 0]):
            request.location = tuple(locations[i].tolist())
        past_document = _truncate_document(document, item_keys[i], times_ms[i])
        request_state = build_request_state(replica, view, request, surface, now, past_document, UNREAD_DOCUMENT)
        context = Context(request, now, replica, view, request_state, past_document, UNREAD_DOCUMENT)
        nominations = yield from run_nominators(context, surface.bound_nominators)
        candidates = merge_nominations(catalogue, surface.names, nominations, surface.weights, 1 << 30, NO_KEYS)
        relevant_indices = (candidates.rows == relevant_rows[i]).nonzero()[0]
        if len(relevant_indices) and len(candidates.rows) > 1:
            factors = compute_factors(context, candidates.rows, half_life)
            replayed.append(_sample_negatives(candidates, factors, relevant_indices[0], generator))
        yield from writer.renew_lease()
    return replayed


def _sample_negatives(
    candidates: Candidates, factors: FeatureMatrix, relevant_index: int, generator: np.random.Generator
) -> ReplayedRequest:
    other_count = len(candidates.rows) - 1
    negatives = generator.permutation(other_count)[:NEGATIVE_COUNT]
    indices = np.concatenate([[relevant_index], negatives + (negatives >= relevant_index)])
    sample = candidates._replace(
        rows=candidates.rows[indices],
        merged=candidates.merged[indices],
        ranks=candidates.ranks[indices],
        main_sources=candidates.main_sources[indices],
    )
    return ReplayedRequest(candidates=sample, factors=factors.take(indices, axis=1), other_count=other_count)


def _read_user_documents(
    writer: GenerationWriter, inputs: TrainingInputs, events: EventPositions
) -> Steps[list[VersionedHash]]:
    """Return the current document of each event's user."""
    user_keys = inputs.dataset.user_keys[inputs.dataset.event_users[events]]
    partitions = inputs.partitions
    groups = batched(inputs.user_digests, -(-len(inputs.user_digests) // len(partitions.chunks)))
    digests = np.concatenate((yield from partitions.executor.map_steps(_find_digests, groups, user_keys)))
    documents = yield from read_documents(writer.keys, [digest.tobytes() for digest in digests], USER_DOCUMENT)
    documents_by_key = dict(zip(digests[:, 0].tolist(), documents, strict=True))
    return [documents_by_key[key] for key in user_keys.tolist()]


def _find_digests(context: StepContext, refs: Sequence[ArrayRef], user_keys: Keys) -> Words:
    digests = read_concatenated(context.store, refs)
    return digests.compress(np.isin(digests[:, 0], user_keys), axis=0)


def _truncate_document(document: VersionedHash, item_key: int, time_ms: int) -> VersionedHash:
    """Return a copy of `document` with only the events before the one on `item_key` at `time_ms`."""
    is_earlier = _find_earlier_events(document.get_words(EVENTS_FIELD), item_key, time_ms)
    truncated = VersionedHash(document.key, document.user_digest, document.kind, dict(document.fields))
    truncated.put(EVENTS_FIELD, get_event_pairs(document).compress(is_earlier, axis=0).tobytes())
    if len(values := get_event_values(document)):
        truncated.put(VALUES_FIELD, values[is_earlier].tobytes())
    return truncated


@compile_kernel(INT64_ARRAY, INT, INT)
def _find_earlier_events(events: Words, item_key: int, time_ms: int) -> Mask:
    """Return whether each flattened (item key, stamp) pair precedes the event on `item_key` at `time_ms`.

    Events with one time, such as the lines of an order, are put in a pseudo-random order. They are stored in the order
    of their keys, which the artifacts of sequences have also seen, and would predict.
    """
    is_earlier = np.empty(len(events) // 2, np.bool_)
    for i in range(len(is_earlier)):
        event_order = events[2 * i + 1] >> TIME_SHIFT, mix_bits(events[2 * i] ^ time_ms)
        is_earlier[i] = event_order < (time_ms, mix_bits(item_key ^ time_ms))
    return is_earlier


def _get_last_locations(recent: RecentEvents, events: EventPositions) -> Floats:
    """Return the location of each user's last located item before their event, or NaN, with shape (events, 2).

    It stands in for the location of the request, which is not stored.
    """
    located_items = recent.located_items[events]
    items = recent.dataset.items[located_items]
    return np.where(located_items[:, None] >= 0, np.column_stack([items["lat"], items["lon"]]).astype(float), np.nan)
