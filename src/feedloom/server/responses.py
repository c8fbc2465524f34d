"""Serialises the engine's results directly, without FastAPI's validation against the response model."""

from fastapi import Response
from pydantic_core import to_json

from feedloom.engine import Page


def make_json_response(value: object) -> Response:
    """Return `value` as a JSON response. Infinities and NaN become null."""
    return Response(to_json(value, inf_nan_mode="null"), media_type="application/json")


def make_page_response(page: Page) -> Response:
    """Return `page` as a response whose body follows the `PageResponse` schema."""
    return make_json_response(convert_page(page))


def convert_page(page: Page) -> dict[str, object]:
    """Return the fields of `page` that the `PageResponse` schema has."""
    entries = [
        {"id": entry.id, "score": entry.score, "sources": entry.sources, "reason": entry.reason}
        for entry in page.entries
    ]
    return {
        "entries": entries,
        "cursor": page.cursor,
        "degraded": page.degraded,
        "surface": page.surface,
        "variant": page.variant,
        "repeated": page.repeated,
        "config_version": page.config_version,
    }
