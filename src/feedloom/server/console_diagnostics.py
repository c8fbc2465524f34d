"""What the console shows beside a page: the inputs that its request lacks, and the items that exposure removed."""

from copy import copy
from typing import Any

from feedloom.components.request import Request
from feedloom.engine.compiled_surface import CompiledSurface
from feedloom.engine.context_loader import load_context, resolve_surface
from feedloom.engine.pipeline import run_pipeline
from feedloom.engine.runtime import Runtime
from feedloom.filtering.eligibility import SHOWN, get_statuses
from feedloom.server.console_search import MAX_RESULTS, describe_item
from feedloom.storage.steps import Steps

# By nominator kind: the request field without which it nominates nothing.
_REQUIRED_INPUTS = {"geohash": "location", "gravity": "location", "cart": "items", "bought_together": "items"}
# These use the request's items if there are any, and otherwise the user's history.
_SEEDED_KINDS = {"item_similarity", "text_similarity", "embedding_similarity", "next_item"}
_ITEM_SURFACES = {"related", "cart"}


def find_missing_inputs(surface: CompiledSurface, given_inputs: set[str]) -> dict[str, str]:
    """Return, by nominator name, the request field that it requires and that is not in `given_inputs`."""
    required_inputs = {nominator.name: _REQUIRED_INPUTS.get(nominator.kind) for nominator in surface.nominators}
    return {name: field for name, field in required_inputs.items() if field and field not in given_inputs}


def find_required_input(name: str, surface: CompiledSurface) -> str | None:
    """Return the request field without which a page of the surface `name` is meaningless, or None."""
    kinds = {nominator.kind for nominator in surface.configured_nominators}
    if {_REQUIRED_INPUTS.get(kind) for kind in kinds} == {"location"}:
        return "location"
    if name in _ITEM_SURFACES or {_REQUIRED_INPUTS.get(kind) for kind in kinds - _SEEDED_KINDS} == {"items"}:
        return "items"
    return None


def find_exposed_candidates(runtime: Runtime, request: Request) -> Steps[dict[str, Any] | None]:
    """Return the `count` of candidates that exposure removes and the best of those `items`, or None if it is off.

    Nominators skip exposed items, so a request's own stages never count them. This runs `request` without exposure.
    """
    surface = resolve_surface(runtime, request)
    if request.user is None or surface.exposure == "off":
        return None
    context, _ = yield from load_context(runtime, request, surface)
    if not context.exposure_document.fields:
        return {"count": 0, "items": []}
    unfiltered_surface = copy(surface)
    unfiltered_surface.exposure = "off"
    unfiltered_context, _ = yield from load_context(runtime, request, unfiltered_surface)
    passes = yield from run_pipeline(unfiltered_context, unfiltered_surface)
    item_ids = [item for result in passes for item in unfiltered_context.catalogue.ids(result.ranked_rows)]
    rows = context.catalogue.find(dict.fromkeys(item_ids))  # the two contexts may number their rows differently
    exposed_rows = rows[get_statuses(context.request_state, rows) >= SHOWN]
    items = [describe_item(context.catalogue.records[row]) for row in exposed_rows[:MAX_RESULTS]]
    return {"count": len(exposed_rows), "items": items}
