"""Serves one request for many users. A batch shares its parsing, its version checks and its round trips."""

from collections.abc import Collection, Iterator, Sequence
from itertools import batched
from time import perf_counter
from typing import Any, NamedTuple

from feedloom.components.base import FeedbackReads
from feedloom.components.context import Context
from feedloom.components.request import Request
from feedloom.engine.compiled_surface import CompiledSurface
from feedloom.engine.context_loader import (
    UNREAD_DOCUMENT,
    create_context,
    list_document_kinds,
    load_context,
    resolve_surface,
)
from feedloom.engine.idempotency import find_stored_page
from feedloom.engine.page import Page
from feedloom.engine.page_builder import PageBuilder
from feedloom.engine.passes import PipelineResult
from feedloom.engine.pipeline import prepare_nomination, run_pipeline
from feedloom.engine.runtime import Runtime
from feedloom.engine.serving import finish_page, prepare_commit, serve_page
from feedloom.nomination.runner import run_nominators_for_batch
from feedloom.records import parse_id, parse_iterable
from feedloom.storage.documents import IDEMPOTENCY_DOCUMENT, VersionedHash
from feedloom.storage.keys import hash_user_id
from feedloom.storage.steps import OFFLOAD_TO_THREAD, OverlappedBatch, Steps

BATCH_SIZE = 64  # users

type Documents = dict[str, VersionedHash]  # by kind


class _PendingPage(NamedTuple):
    """A page whose commit has not been acknowledged."""

    request_index: int
    context: Context
    builder: PageBuilder


def split_users(users: object) -> Iterator[tuple[list[Any], list[str | None]]]:
    """Return batches of `users`, as given and as parsed ids. A collection is validated whole, before the first."""
    pairs: Any = (
        (user, None if user is None else parse_id(user, f"users[{index}]"))
        for index, user in enumerate(parse_iterable(users, "users"))
    )
    if isinstance(users, Collection):
        pairs = list(pairs)
    return (([pair[0] for pair in batch], [pair[1] for pair in batch]) for batch in batched(pairs, BATCH_SIZE))


def serve_pages(runtime: Runtime, template: Request, users: Sequence[str | None]) -> Steps[list[Page]]:
    """Return the page of the request `template` for each of `users`, as `serve_page` would in that order."""
    yield OFFLOAD_TO_THREAD
    requests = [_copy_request(template, user) for user in users]
    surfaces = _resolve_surfaces(runtime, requests)
    pages: dict[int, Page] = {}
    # Under IMMEDIATE, each page depends on the counts of the one before.
    if all(surface.reads_feedback is not FeedbackReads.IMMEDIATE for surface in surfaces):
        pages = yield from _serve_together(runtime, requests, surfaces)
    for index, request in enumerate(requests):
        if index not in pages:
            pages[index] = yield from serve_page(runtime, request)
    return [pages[index] for index in range(len(requests))]


def _serve_together(
    runtime: Runtime, requests: Sequence[Request], surfaces: Sequence[CompiledSurface]
) -> Steps[dict[int, Page]]:
    """Return pages by request index, except where the commit conflicted, as a repeated user's second one does."""
    all_documents = yield from _read_documents(runtime, requests, surfaces)
    pages = {}
    pending_pages: list[_PendingPage] = []
    commits = OverlappedBatch()
    for surface in {surface.variant: surface for surface in surfaces}.values():
        indices = [index for index, other in enumerate(surfaces) if other.variant == surface.variant]
        # An anonymous request brings the replica and the feedback counts up to date.
        shared, _ = yield from load_context(runtime, _copy_request(requests[0], None), surface)
        contexts = {}
        for index in indices:
            documents = all_documents[index]
            context = yield from create_context(
                runtime, requests[index], surface, shared.view, shared.now, documents, perf_counter()
            )
            if surface.reads_feedback:
                context.feedback = shared.feedback
                context.attribution_window_ms = shared.attribution_window_ms
            if IDEMPOTENCY_DOCUMENT in documents and (
                page := find_stored_page(documents[IDEMPOTENCY_DOCUMENT], context)
            ):
                pages[index] = page
            else:
                contexts[index] = context
        all_passes = yield from _run_pipelines(list(contexts.values()), surface)
        for (index, context), passes in zip(contexts.items(), all_passes, strict=True):
            builder = PageBuilder(context, surface, passes)
            idempotency_document = all_documents[index].get(IDEMPOTENCY_DOCUMENT, UNREAD_DOCUMENT)
            if context.user is None or context.request.peek:
                pages[index] = builder.get_page()
            elif command := prepare_commit(runtime, context, surface, passes, builder, idempotency_document):
                commits.append(command)
                pending_pages.append(_PendingPage(request_index=index, context=context, builder=builder))
            else:
                pages[index] = finish_page(runtime, context, builder, is_committed=False)
    commits.on_sent = lambda: [pending.builder.get_page() for pending in pending_pages]
    for pending, has_conflict in zip(pending_pages, (yield commits) if commits else [], strict=True):
        if not has_conflict:
            pages[pending.request_index] = finish_page(runtime, pending.context, pending.builder, is_committed=True)
    return pages


def _run_pipelines(contexts: Sequence[Context], surface: CompiledSurface) -> Steps[list[list[PipelineResult]]]:
    """Return the passes of each of `contexts`."""
    all_nominations: Sequence[Any] = [None] * len(contexts)
    if all(nominator.inline for nominator in surface.nominators):  # the others overlap on threads within a request
        for context in contexts:
            prepare_nomination(context, surface)
        all_nominations = yield from run_nominators_for_batch(contexts, surface.bound_nominators)
    all_passes = []
    for context, nominations in zip(contexts, all_nominations, strict=True):
        idle_seconds = perf_counter() - context.trace[-1][2]
        context.trace = [(stage, count, end_time + idle_seconds) for stage, count, end_time in context.trace]
        passes = yield from run_pipeline(context, surface, nominations=nominations)
        all_passes.append(passes)
    return all_passes


def _read_documents(
    runtime: Runtime, requests: Sequence[Request], surfaces: Sequence[CompiledSurface]
) -> Steps[list[Documents]]:
    """Return the documents of each request's user, in one round trip."""
    all_documents: list[Documents] = [{} for _ in requests]
    reads = []
    for request, surface, documents in zip(requests, surfaces, all_documents, strict=True):
        if request.user is not None:
            digest = hash_user_id(request.user)
            for kind in list_document_kinds(request, surface):
                reads.append((runtime.keys.get_user_key(digest, kind), digest, kind, documents))
    replies = (yield [("HGETALL", read[0]) for read in reads]) if reads else []
    for (key, digest, kind, documents), reply in zip(reads, replies, strict=True):
        documents[kind] = VersionedHash(key, digest, kind, reply)
    return all_documents


def _resolve_surfaces(runtime: Runtime, requests: Sequence[Request]) -> list[CompiledSurface]:
    """Return each request's surface. The requests' weights are applied once for each variant."""
    surfaces_by_variant: dict[str | None, CompiledSurface] = {}
    surfaces = []
    for request in requests:
        variant = runtime.compiled_config.get_surface(request.surface, request.user).variant
        if variant not in surfaces_by_variant:
            surfaces_by_variant[variant] = resolve_surface(runtime, request)
        surfaces.append(surfaces_by_variant[variant])
    return surfaces


def _copy_request(template: Request, user: str | None) -> Request:
    request = Request(user, template.surface)
    vars(request).update(vars(template), user=user)
    return request
