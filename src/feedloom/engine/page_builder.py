"""Converts the rows that a request selected to the page that its caller gets."""

from collections.abc import Iterator

import numpy as np

from feedloom.components.context import Context
from feedloom.engine.compiled_surface import CompiledSurface
from feedloom.engine.cursor import MAX_ITEMS, encode_cursor
from feedloom.engine.page import Entry, Page
from feedloom.engine.pagination import build_filtered_cursor
from feedloom.engine.passes import PipelineResult, collect_page_rows
from feedloom.kernels.types import Rows
from feedloom.storage.item_records import get_ids


class PageBuilder:
    """Builds a page once, on first use, so that the work can overlap the commit's round trip to Redis."""

    def __init__(self, context: Context, surface: CompiledSurface, passes: list[PipelineResult]) -> None:
        self._context = context
        self._surface = surface
        self._passes = passes
        self._page: Page | None = None

    def get_page(self) -> Page:
        if self._page is None:
            self._page = _build_page(self._context, self._surface, self._passes)
        return self._page


def _build_page(context: Context, surface: CompiledSurface, passes: list[PipelineResult]) -> Page:
    """Return the page with the entries that `passes` selected, and the cursor of the next page."""
    request = context.request
    entries: list[Entry] = []
    for result in passes:
        entries += _build_entries(context, result)
    return Page(
        entries=entries,
        cursor=_build_cursor(context, surface, passes),
        degraded=context.degraded,
        user=request.user,
        surface=request.surface,
        variant=surface.variant,
        time=context.now,
        peek=request.peek,
        config_version=surface.config_version,
        request_id=request.request_id,
        is_variant_forced=request.variant is not None,
        _trace=context.trace,
        _exposure=surface.exposure,
    )


def _build_entries(context: Context, result: PipelineResult) -> Iterator[Entry]:
    """Return the entries of one pass, in page order."""
    indices = result.page_indices
    catalogue_records = context.catalogue.records
    records = [catalogue_records[row] for row in result.rows.tolist()]
    scores = result.scores.take(indices).tolist()
    sources = result.candidates.get_provenance(indices)
    reasons = [result.reasons[source] for source in result.reason_sources.take(indices).tolist()]
    return map(Entry, get_ids(records), scores, sources, reasons, records, strict=True)


def _build_cursor(context: Context, surface: CompiledSurface, passes: list[PipelineResult]) -> str | None:
    """Return the next page's cursor, or None if the scroll has ended or exposure alone continues it."""
    request = context.request
    served_rows = collect_page_rows(passes)
    records_exposure = request.user is not None and not request.peek and surface.exposure != "off"
    if surface.can_drop_candidates and request.supplied is None:
        return build_filtered_cursor(context, surface, passes, served_rows, records_exposure)
    if records_exposure or not len(served_rows):
        return None
    if surface.in_time_order and not (request.pins or request.boosts or request.supplied):
        return _build_chronological_cursor(context, served_rows)
    shown_keys = np.concatenate([request.shown, context.catalogue.get_exposure_keys(served_rows)])
    return encode_cursor(request.before, shown_keys)


def _build_chronological_cursor(context: Context, served_rows: Rows) -> str | None:
    """Return a cursor with the last item's creation time as its bound. It lists only reposts and reposted items."""
    catalogue = context.catalogue
    shown_keys = context.request.shown
    if catalogue.has_reposts:
        has_duplicates = (catalogue.items["original"][served_rows] >= 0) | catalogue.is_reposted[served_rows]
        shown_keys = np.concatenate([shown_keys, catalogue.get_exposure_keys(served_rows[has_duplicates])])
    last_item = catalogue.items[served_rows[-1]]
    return encode_cursor((float(last_item["created"]), int(last_item["key"])), shown_keys[-MAX_ITEMS:])
