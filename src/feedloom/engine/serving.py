"""Serves one request: loads the context, runs the pipeline, and commits the page."""

from time import perf_counter

from feedloom.components.context import Context
from feedloom.components.invocation import record_failure
from feedloom.components.nominator import Outcome
from feedloom.components.request import Request
from feedloom.engine.compiled_surface import CompiledSurface
from feedloom.engine.context_loader import UNREAD_DOCUMENT, list_document_kinds, load_context, resolve_surface
from feedloom.engine.idempotency import find_stored_page, store_page
from feedloom.engine.page import Page
from feedloom.engine.page_builder import PageBuilder
from feedloom.engine.page_records import encode_page
from feedloom.engine.passes import PipelineResult, collect_page_rows
from feedloom.engine.pipeline import run_pipeline
from feedloom.engine.runtime import Runtime
from feedloom.filtering.nominations import unpack_nominations
from feedloom.kernels.types import Rows
from feedloom.storage.backoff import ConflictBackoff
from feedloom.storage.documents import VersionedHash, make_commit_command
from feedloom.storage.events import ERASED_AT_FIELD, get_erasure_time
from feedloom.storage.keys import get_partition
from feedloom.storage.pages import RECENT_PAGES_BYTES, RECENT_PAGES_FIELD
from feedloom.storage.steps import Command, OverlappedBatch, Steps


def serve_page(runtime: Runtime, request: Request) -> Steps[Page]:
    """Return the request's page. Its exposures are committed by compare-and-set, with a full retry on conflict."""
    surface = resolve_surface(runtime, request)
    has_documents_to_commit = (
        request.user is not None and not request.peek and len(list_document_kinds(request, surface)) > 1
    )
    backoff = None
    while True:
        steps = _try_serving_page(runtime, request, surface)
        if has_documents_to_commit:  # of one user's concurrent attempts, all but one would conflict
            steps = runtime.page_queue.run_in_order(request.user, steps)
        if (page := (yield from steps)) is not None:
            return page
        backoff = backoff or ConflictBackoff()
        yield backoff.record_conflict()


def _try_serving_page(runtime: Runtime, request: Request, surface: CompiledSurface) -> Steps[Page | None]:
    """Return the request's page, or None if another writer changed the user's documents first."""
    context, idempotency_document = yield from load_context(runtime, request, surface)
    if idempotency_document is not UNREAD_DOCUMENT and (page := find_stored_page(idempotency_document, context)):
        return page
    passes = yield from run_pipeline(context, surface)
    page_builder = PageBuilder(context, surface, passes)
    if request.user is None or request.peek:
        return page_builder.get_page()
    if command := prepare_commit(runtime, context, surface, passes, page_builder, idempotency_document):
        commit_batch = OverlappedBatch([command])
        commit_batch.on_sent = page_builder.get_page
        (has_conflict,) = yield commit_batch
        if has_conflict:
            return None
    return finish_page(runtime, context, page_builder, command is not None)


def prepare_commit(
    runtime: Runtime,
    context: Context,
    surface: CompiledSurface,
    passes: list[PipelineResult],
    page_builder: PageBuilder,
    idempotency_document: VersionedHash,
) -> Command | None:
    """Record the page in the user's documents. Return the command that commits them, if any changed."""
    served = collect_page_rows(passes)
    _record_served_items(runtime, context, surface, passes[0], served)
    is_exposure_changed = (surface.exposure != "off" and len(served)) or context.exposure_document.is_changed
    changed_documents = [context.exposure_document] if is_exposure_changed else []
    if idempotency_document is not UNREAD_DOCUMENT:
        store_page(idempotency_document, context, page_builder.get_page())
        if idempotency_document.is_changed:
            changed_documents.append(idempotency_document)
    return _make_commit_command(runtime, context, surface, passes, served, changed_documents)


def finish_page(runtime: Runtime, context: Context, page_builder: PageBuilder, is_committed: bool) -> Page:
    """Return the served page. `is_committed` is whether `prepare_commit` returned a command, which succeeded."""
    if is_committed and (feedback := runtime.replica.feedback).value is not None:  # this process reads the logs
        feedback.written_partitions.add(get_partition(context.user_document.user_digest))
    page = page_builder.get_page()
    page._trace.append(("claim", len(page.entries), perf_counter()))
    return page


def _make_commit_command(
    runtime: Runtime,
    context: Context,
    surface: CompiledSurface,
    passes: list[PipelineResult],
    served: Rows,
    documents: list[VersionedHash],
) -> Command | None:
    """Return the command that writes the changed `documents` and the page. With no `documents`, queue the page."""
    compiled_config = runtime.compiled_config
    time_ms = round(context.now * 1000)
    is_erased = ERASED_AT_FIELD in context.user_document.fields and time_ms <= get_erasure_time(context.user_document)
    if is_erased or not len(served) or not compiled_config.is_attribution_enabled:
        return make_commit_command(runtime.keys, documents, stop_on_conflict=True) if documents else None
    block, layout = encode_page(context, surface, passes, served, time_ms)
    store = runtime.feedback.pages
    ttl_seconds = compiled_config.feedback_ttl_seconds
    if not documents:
        user_digest = context.user_document.user_digest
        runtime.pending_pages.append((user_digest, store.make_add_command(user_digest, block, layout, ttl_seconds)))
        return None
    recent_pages = b""
    if surface.exposure != "off":
        recent_pages = context.exposure_document.fields.get(RECENT_PAGES_FIELD, b"")
        context.exposure_document.put(RECENT_PAGES_FIELD, (block + recent_pages)[:RECENT_PAGES_BYTES])
    return store.make_commit_command(documents, block, time_ms, recent_pages, layout, ttl_seconds)


def _record_served_items(
    runtime: Runtime, context: Context, surface: CompiledSurface, main_pass: PipelineResult, served: Rows
) -> None:
    """Record the `served` rows and the nominators' new state in the local copy of the exposure document."""
    document = context.exposure_document
    mode = surface.exposure
    exposure = runtime.compiled_config.exposure
    scope = surface.exposure_scope
    if mode == "served" and len(served):
        exposure.record_served(document, scope, context.request_state, served, context.now)
    elif mode == "impressed" and len(served):
        exposure.hold_served(document, scope, context.catalogue.get_exposure_keys(served), context.now)
    if scope.log_field and mode != "off" and len(served):
        exposure.log_served(document, scope.log_field, context.catalogue.get_exposure_keys(served), context.now)
    if surface.frequency_caps and len(served):
        exposure.count_served(document, context.catalogue.get_exposure_keys(served), context.now)
    for index, name, remember, ttl_seconds in surface.stateful_nominators:
        try:
            outcome = Outcome(
                nominated=unpack_nominations(main_pass.nominations[index]).rows,
                ranked=main_pass.ranked_rows,
                served=served,
            )
            document.put(context.get_memory_field(name), bytes(remember(context, outcome)))
            document.ttl_seconds = max(document.ttl_seconds, ttl_seconds)
        except Exception as error:
            record_failure(context, surface.nominators[index], error, "the page is served, but its state is not saved")
