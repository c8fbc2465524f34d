"""The web console's static files and routes. They change no state: every page is a peek."""

from importlib.resources import files
from typing import Annotated, Any

from fastapi import APIRouter, Response
from pydantic import Field

from feedloom.builder.blend_artifact import BLENDS
from feedloom.engine import AsyncEngine
from feedloom.engine.arguments import parse_request
from feedloom.engine.compiled_surface import CompiledSurface
from feedloom.engine.context_loader import resolve_surface
from feedloom.engine.page import Entry
from feedloom.engine.runtime import Runtime
from feedloom.index.catalogue import Catalogue
from feedloom.ranking.blend import BlendRanker
from feedloom.ranking.blend_summary import BlendSummary
from feedloom.ranking.simple import NewestRanker
from feedloom.records import MAX_TITLE_LENGTH, parse_text
from feedloom.server.console_diagnostics import find_exposed_candidates, find_missing_inputs, find_required_input
from feedloom.server.console_search import describe_item, get_record, search_items, search_users
from feedloom.server.responses import make_json_response
from feedloom.server.schemas import FeedRequest, Schema
from feedloom.server.state import StateDependency
from feedloom.server.surface_toml import format_surface_toml

router = APIRouter(include_in_schema=False)
_CONTENT_SECURITY_POLICY = (
    "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_STATIC_HEADERS = {
    "Content-Security-Policy": _CONTENT_SECURITY_POLICY,
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_ENTRY_FIELDS = ("id", "score", "sources", "reason", "title", "author")
_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_ASSET_NAMES = ("console.css", "console.js", "common.js", "preview.js", "report.js", "search.js")
STATIC_FILES = {"/": "index.html"} | {f"/{name}": name for name in _ASSET_NAMES}  # by URL path


class SearchRequest(Schema):
    query: Annotated[str, Field(max_length=MAX_TITLE_LENGTH)]


@router.get("/console/choices")
async def get_form_options(state: StateDependency) -> Response:
    """Return the namespace, the surface names, and the suggested users with their locations."""
    surfaces = list(state.engine.config.surfaces)
    return make_json_response(
        {"namespace": state.settings.namespace, "surfaces": surfaces, "users": dict(state.suggested_users)}
    )


@router.post("/console/preview")
async def preview_page(body: FeedRequest, state: StateDependency) -> Response:
    """Return the next page with its diagnostics, the configured and learned weights, and the requested TOML.

    Weights of nominators that the user's variant lacks are omitted from `applied_weights`, and have no effect.
    """
    engine = state.engine
    options: dict[str, Any] = body.to_arguments() | {"peek": True, "weights": None}
    options.pop("user", None)
    options.pop("surface", None)
    page = baseline_page = await engine.feed(body.user, body.surface, **options)
    runtime = engine.service.runtime  # after the feed, which may apply a deployment
    config = runtime.compiled_config.config
    surface = resolve_surface(runtime, parse_request(body.user, body.surface, options))
    configured_weights = {nominator.name: nominator.weight for nominator in surface.configured_nominators}
    weights = {name: weight for name, weight in (body.weights or {}).items() if name in configured_weights}
    if weights:
        options["weights"] = weights
        page = await engine.feed(body.user, body.surface, **options)
    request = parse_request(body.user, body.surface, options)
    catalogue = await _get_catalogue(engine)
    context_records = {str(item): get_record(catalogue, str(item)) for item in body.items or ()}
    inputs = {"location": body.location, "items": any(context_records.values())}
    given_inputs = {field for field, value in inputs.items() if value}
    required_input = find_required_input(page.surface, surface)
    return make_json_response(
        {
            "entries": [_describe_entry(entry) for entry in page.entries],
            "baseline_ids": baseline_page.ids,
            "is_chronological": isinstance(surface.ranker, NewestRanker),
            "stages": [stage._asdict() for stage in page.stages],
            "exposed": await engine.executor.run(find_exposed_candidates(runtime, request)),
            "degraded": page.degraded,
            "variant": page.variant,
            "is_unknown_user": page.user is not None and not await engine.is_known(page.user),
            "context_items": [describe_item(packed) for packed in context_records.values() if packed],
            "unknown_items": [item for item, packed in context_records.items() if not packed],
            "missing_input": None if required_input in given_inputs else required_input,
            "missing_inputs_by_nominator": find_missing_inputs(surface, given_inputs),
            "weights": configured_weights,
            "applied_weights": weights,
            "learned": _summarise_blend(runtime, surface),
            "toml": format_surface_toml(page.surface, config.surfaces[page.surface], page.variant, weights),
        }
    )


@router.post("/console/items")
async def find_items(body: SearchRequest, state: StateDependency) -> Response:
    """Return the `SearchResult` of a search for items by id, author or title."""
    query = parse_text(body.query, "query")
    return make_json_response((await search_items(await _get_catalogue(state.engine), query))._asdict())


@router.post("/console/users")
async def find_users(body: SearchRequest, state: StateDependency) -> Response:
    """Return the `SearchResult` of a search for users by id."""
    steps = search_users(state.engine.service.runtime, parse_text(body.query, "query"))
    return make_json_response((await state.engine.executor.run(steps))._asdict())


async def _get_catalogue(engine: AsyncEngine) -> Catalogue:
    runtime = engine.service.runtime
    view = await engine.executor.run(runtime.replica.get_current_view(runtime.now()))
    return view.catalogue


def _describe_entry(entry: Entry) -> dict[str, Any]:
    return {name: getattr(entry, name) for name in _ENTRY_FIELDS} | {"created": entry.item.created}


def _summarise_blend(runtime: Runtime, surface: CompiledSurface) -> dict[str, Any] | None:
    """Return the fields of the `BlendSummary` of the model that `surface` uses, or None if it uses none."""
    view = runtime.replica.view
    if view is None or not isinstance(surface.ranker, BlendRanker):
        return None
    model = surface.ranker.find_model(view.artifacts.get(BLENDS))
    return BlendSummary.from_model(model)._asdict() if model else None


def _add_static_route(url_path: str, file_name: str) -> None:
    """Serve the packaged file `file_name` at `url_path`. The file is read once, on import."""
    content = (files("feedloom.server") / "static" / file_name).read_bytes()
    media_type = _MEDIA_TYPES[file_name.rpartition(".")[2]]

    @router.get(url_path, name=file_name)
    async def get_static_file() -> Response:
        return Response(content, headers=_STATIC_HEADERS, media_type=media_type)


for _url_path, _file_name in STATIC_FILES.items():
    _add_static_route(_url_path, _file_name)
