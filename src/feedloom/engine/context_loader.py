"""Reads a user's documents in one round trip, and builds the `Context` that every stage of a request uses."""

import math
from time import perf_counter
from typing import Any

from numba import types

from feedloom.components.base import FeedbackReads
from feedloom.components.context import Context
from feedloom.components.request import Request
from feedloom.engine.compiled_surface import CompiledSurface
from feedloom.engine.page_records import send_with_pending_pages
from feedloom.engine.request_filters import attach_filters
from feedloom.engine.runtime import Runtime
from feedloom.errors import InputError
from feedloom.filtering.key_flags import create_key_flags, flag_originals
from feedloom.filtering.own_reposts import mark_reposted_items
from feedloom.filtering.request_state import (
    ELIGIBILITY_BOUNDS,
    CatalogueLookup,
    EligibilityBounds,
    EligibilityData,
    RequestState,
    UserSignals,
    create_request_state,
)
from feedloom.index.catalogue_arrays import CATALOGUE_ARRAYS
from feedloom.index.history import read_recent_events
from feedloom.index.replica import Replica
from feedloom.index.view import ReplicaView
from feedloom.kernels.arrays import view_int64
from feedloom.kernels.jit import compile_kernel
from feedloom.kernels.types import (
    BOOL,
    BYTES,
    FLOAT,
    FLOAT64_ARRAY,
    INT64_ARRAY,
    Floats,
    Keys,
)
from feedloom.storage.digest_sets import get_packed_digests
from feedloom.storage.documents import (
    EXPOSURE_DOCUMENT,
    IDEMPOTENCY_DOCUMENT,
    SEGMENTED_FIELD,
    USER_DOCUMENT,
    VersionedHash,
)
from feedloom.storage.event_segments import add_acted_items
from feedloom.storage.event_values import (
    NO_VALUES,
    Values,
)
from feedloom.storage.events import EVENTS_FIELD, VALUES_FIELD, get_event_values
from feedloom.storage.item_records import ADDED, REFERENCED
from feedloom.storage.keys import hash_user_id
from feedloom.storage.mutes import MUTES_FIELD
from feedloom.storage.steps import CommandBatch, Steps
from feedloom.storage.users import BLOCKED_BY_FIELD, BLOCKS_FIELD, FOLLOWS_FIELD
from feedloom.storage.weight_table import (
    WEIGHT_TABLE,
)

UNREAD_DOCUMENT = VersionedHash("", b"", USER_DOCUMENT, {})  # an empty stand-in for a document that is not read
_IMMEDIATE = FeedbackReads.IMMEDIATE


def resolve_surface(runtime: Runtime, request: Request) -> CompiledSurface:
    """Return the user's variant of the requested surface, or the one requested, with the request's weights applied."""
    surface = runtime.compiled_config.get_surface(request.surface, request.user)
    if request.variant is not None:
        surface = runtime.compiled_config.get_surface(request.surface, None).get_variant(request.variant)
    if request.max_distance is not None and request.location is None:
        raise InputError("max_distance needs a location")
    return surface.with_weights(request.weights) if request.weights else surface


def load_context(runtime: Runtime, request: Request, surface: CompiledSurface) -> Steps[tuple[Context, VersionedHash]]:
    """Read the user's documents and check the replica's version, in one round trip.

    Returns the context and the user's idempotency document, which is `UNREAD_DOCUMENT` if the request needs none.
    """
    start_time = perf_counter()
    now = runtime.now()
    replica = runtime.replica
    batch: CommandBatch = [replica.make_version_check(now)]
    documents = {}
    user_digest = b""
    if request.user is not None:
        user_digest = hash_user_id(request.user)
        kinds = list_document_kinds(request, surface)
        for kind in kinds:
            batch.append(("HGETALL", runtime.keys.get_user_key(user_digest, kind)))
    replica.last_serve_time = start_time
    document_stop = len(batch)
    poll = None
    if surface.reads_feedback and (poll := replica.feedback.make_poll(now, surface.reads_feedback is _IMMEDIATE)):
        batch += poll.commands
    if runtime.pending_pages:
        replies = yield from send_with_pending_pages(runtime, batch, surface.live_artifacts)
    elif surface.live_artifacts:
        replies = yield from replica.send_with_live_checks(batch, surface.live_artifacts)
    else:
        replies = yield batch
    for i in range(1, document_stop):
        documents[kinds[i - 1]] = VersionedHash(batch[i][1], user_digest, kinds[i - 1], replies[i])
    view = yield from replica.sync_view(replies[0], now)

    context = yield from create_context(runtime, request, surface, view, now, documents, start_time)
    if surface.reads_feedback:
        feedback = replica.feedback.value
        generation = (replica.view or view).manifest.name
        if (
            poll
            or not feedback
            or feedback.catalogue is not view.catalogue
            or replica.feedback.generation != generation
        ):
            feedback = yield from replica.feedback.sync_counts(
                view.catalogue, generation, poll, replies[document_stop:]
            )
        context.feedback = feedback
        context.attribution_window_ms = runtime.compiled_config.attribution_window_ms
    return context, documents.get(IDEMPOTENCY_DOCUMENT, UNREAD_DOCUMENT)


def list_document_kinds(request: Request, surface: CompiledSurface) -> list[str]:
    """Return the kinds of the user's documents that the request reads."""
    kinds = [USER_DOCUMENT]
    if surface.exposure != "off" or surface.stateful_nominators or surface.frequency_caps:
        kinds.append(EXPOSURE_DOCUMENT)
    if request.request_id is not None and not request.peek:
        kinds.append(IDEMPOTENCY_DOCUMENT)
    return kinds


def create_context(
    runtime: Runtime,
    request: Request,
    surface: CompiledSurface,
    view: ReplicaView,
    now: float,
    documents: dict[str, VersionedHash],
    start_time: float,
) -> Steps[Context]:
    """Return the context for the user's `documents`, by kind, without feedback. `start_time` begins its trace."""
    replica = runtime.replica
    user_document = documents.get(USER_DOCUMENT, UNREAD_DOCUMENT)
    exposure_document = documents.get(EXPOSURE_DOCUMENT, UNREAD_DOCUMENT)
    if SEGMENTED_FIELD in user_document.fields and not surface.repeats:
        yield from add_acted_items(user_document)
    request_state = build_request_state(replica, view, request, surface, now, user_document, exposure_document)
    context = Context(request, now, replica, view, request_state, user_document, exposure_document)
    if request.has_filters or surface.conditions or MUTES_FIELD in user_document.fields:
        yield from attach_filters(context, surface.conditions)
    if surface.repetition_rules:
        surface.repetition_rules.apply_rules(context)
    context.trace.append(("", 0, start_time))
    context.record_stage("read", 0)
    return context


def build_request_state(
    replica: Replica,
    view: ReplicaView,
    request: Request,
    surface: CompiledSurface,
    now: float,
    user_document: VersionedHash,
    exposure_document: VersionedHash,
) -> RequestState:
    """Return the native request state, combining the request's options with the surface's."""
    catalogue = view.catalogue
    exposure_source = UNREAD_DOCUMENT if surface.exposure == "off" else exposure_document
    filter_field, held_field, _ = surface.exposure_scope
    max_km = surface.max_distance if request.max_distance is None else request.max_distance
    # The fields of `EligibilityBounds`. A plain tuple is quicker to pass to a kernel than a named one.
    bounds = (
        now,
        max(now - surface.max_age, request.min_created) if request.has_filters else now - surface.max_age,
        *(request.location or (math.nan, math.nan)),
        math.inf if request.location is None else max_km,
        *request.before,
        ADDED if catalogue.has_added_items else REFERENCED,
        -1,
    )
    follows = get_packed_digests(user_document, FOLLOWS_FIELD)
    if surface.include_own:  # users count as their own followers
        follows += user_document.user_digest
    return _assemble_request_state(
        catalogue.arrays,
        (
            user_document.get(EVENTS_FIELD),
            follows,
            get_packed_digests(user_document, BLOCKS_FIELD),
            get_packed_digests(user_document, BLOCKED_BY_FIELD),
            exposure_source.get(held_field),
            exposure_source.get(filter_field),
            user_document.user_digest,
        ),
        get_event_values(user_document) if VALUES_FIELD in user_document.fields else NO_VALUES,
        *replica.weights,
        request.excluded,
        request.shown,
        bounds,
        view.profile.typical_age,
        surface.repeats,
        surface.include_own,
        catalogue.has_reposts,
    )


@compile_kernel(
    CATALOGUE_ARRAYS,
    types.UniTuple(BYTES, 7),
    FLOAT64_ARRAY,
    INT64_ARRAY,
    WEIGHT_TABLE,
    INT64_ARRAY,
    INT64_ARRAY,
    types.Tuple(ELIGIBILITY_BOUNDS.types),
    FLOAT,
    BOOL,
    BOOL,
    BOOL,
    checked=False,
)
def _assemble_request_state(
    arrays: Any,
    fields: Any,
    values: Values,
    type_codes: Keys,
    weight_table: Floats,
    excluded: Keys,
    shown: Keys,
    bound_values: Any,
    typical_age: float,
    repeats: bool,
    include_own: bool,
    has_reposts: bool,
) -> RequestState:
    """Decode the document `fields`, and derive the user's history and key flags from them."""
    items, lists, postings, memberships, rows, groups, group_keys = arrays
    events = view_int64(fields[0])
    follows = view_int64(fields[1])
    blocks = view_int64(fields[2])
    blocked_by = view_int64(fields[3])
    held = view_int64(fields[4])
    exposure_filter = view_int64(fields[5])
    user_key = view_int64(fields[6])[:1]  # empty for an anonymous request
    bounds = EligibilityBounds(*bound_values)
    history = read_recent_events(events, values, rows, type_codes, weight_table, bounds.now)
    own_key = user_key[:0] if include_own else user_key
    key_flags = create_key_flags(
        events[:0] if repeats else events, follows, blocks, blocked_by, held, excluded, shown, own_key, bounds.now
    )
    if has_reposts:
        key_flags = flag_originals(key_flags, items, rows)
        if len(user_key) and not repeats:
            key_flags = mark_reposted_items(key_flags, arrays, user_key[0], bounds.now)
    eligibility = EligibilityData(items, lists, postings, memberships, key_flags, exposure_filter, bounds)
    return create_request_state(
        eligibility, CatalogueLookup(rows, groups, group_keys, typical_age), UserSignals(history, follows)
    )
