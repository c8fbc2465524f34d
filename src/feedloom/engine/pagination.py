"""The cursor of a surface whose filters, rules or ranker can drop candidates.

One request examines a bounded number of candidates, so the cursor must also record progress through dropped ones. It
does so with a creation-time bound, past which every item is shown or rejected, and the keys of older rejected items.
"""

import math

import numpy as np
from numpy.typing import NDArray

from feedloom.components.context import Context
from feedloom.components.nominator import can_find_newest_item
from feedloom.engine.compiled_surface import CompiledSurface
from feedloom.engine.cursor import encode_cursor
from feedloom.engine.passes import PipelineResult, has_failed_filter
from feedloom.filtering.eligibility import exclude_exhausted
from feedloom.filtering.newest import select_newest
from feedloom.filtering.nominations import unpack_nominations
from feedloom.index.catalogue import Catalogue
from feedloom.index.catalogue_arrays import ALL_ITEMS_GROUP
from feedloom.kernels.types import NO_ROWS, NO_SCORES, Rows


def build_filtered_cursor(
    context: Context, surface: CompiledSurface, passes: list[PipelineResult], served: Rows, is_marked: bool
) -> str | None:
    """Return the next cursor, or None if the scroll has ended or exposure alone continues it.

    `is_marked` is true if exposure records the `served` rows.
    """
    request = context.request
    catalogue = context.catalogue
    is_truncated = any(result.is_truncated for result in passes)
    has_failed = has_failed_filter(context, surface)
    needs_cursor = not is_marked or request.before[0] < math.inf or len(request.rejected) > 0
    if not (is_truncated or (needs_cursor and (len(served) or has_failed))):
        return None
    shown = request.shown if is_marked else np.concatenate([request.shown, catalogue.get_exposure_keys(served)])
    nominators = [*surface.nominators, *surface.fallbacks]
    is_chronological = not request.pins and all(map(can_find_newest_item, nominators))
    if has_failed or not (is_truncated or is_chronological):  # a failed filter's candidates are retried
        return encode_cursor(request.before, shown, request.rejected)

    new_rejected = catalogue.items["key"][_collect_rejected_rows(passes, len(served))]
    request_state = context.request_state
    context.request_state = exclude_exhausted(
        request_state, np.concatenate([catalogue.items["key"][served], new_rejected])
    )
    if is_chronological:
        results = [nominator.model_copy(update={"limit": 1}).nominate(context) for nominator in nominators]
        row_lists = [unpack_nominations(context.pack_nominations(result, 1)).rows for result in results]
        remaining = np.concatenate([NO_ROWS, *row_lists])
    else:
        remaining = select_newest(context.request_state, ALL_ITEMS_GROUP, NO_SCORES, 1, 1, -math.inf, 0.0).rows
    context.request_state = request_state
    if not len(remaining):
        return None
    created, key = max((float(item["created"]), int(item["key"])) for item in catalogue.items[remaining])
    before = created, key + 1
    # Unless the request was truncated, rejected items are examined again, which keeps the cursor short.
    rejected = np.union1d(request.rejected, new_rejected) if is_truncated else request.rejected
    shown_rows = catalogue.row_index.find(shown)
    shown = shown[~_is_past_bound(catalogue, shown_rows, before) | catalogue.is_reposted[shown_rows]]
    rejected = rejected[~_is_past_bound(catalogue, catalogue.row_index.find(rejected), before)]
    return encode_cursor(before, shown, rejected)


def _collect_rejected_rows(passes: list[PipelineResult], served_count: int) -> Rows:
    """Return the rows that later pages need not examine.

    A rule may drop an item because of the others on its page, so a score of -inf counts only if the page is empty.
    """
    rows = [rows for result in passes for rows in result.dropped_rows.values()]
    if not served_count:
        rows += [result.candidates.rows[np.isneginf(result.scores)] for result in passes]
    return np.concatenate([NO_ROWS, *rows])


def _is_past_bound(catalogue: Catalogue, rows: Rows, before: tuple[float, int]) -> NDArray[np.bool_]:
    """Return a mask of the `rows` that the bound `before` already excludes."""
    items = catalogue.items[rows]
    created, key = before
    mask: NDArray[np.bool_] = (rows >= 0) & (
        (items["created"] > created) | ((items["created"] == created) & (items["key"] >= key))
    )
    return mask
