"""A fast path for the most frequent routes, bypassing FastAPI's routing and dependency injection.

Those cost half as much as computing a page.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import Response
from fastapi.routing import APIRoute
from pydantic import TypeAdapter
from pydantic_core import from_json
from starlette.types import ASGIApp, Receive, Scope, Send

from feedloom.errors import InputError, StorageError
from feedloom.server import engine_routes, schemas
from feedloom.server.errors import make_unavailable_response
from feedloom.server.state import ServerState

MAX_INLINE_BODY_BYTES = 1 << 16  # a larger body is validated on a thread, so that the event loop keeps serving
_BODY_ADAPTERS: dict[Callable[[Any, ServerState], Awaitable[Response]], TypeAdapter[Any]] = {
    engine_routes.get_feed: TypeAdapter(schemas.FeedRequest),
    engine_routes.record_events: TypeAdapter(schemas.Batch[schemas.Event]),
    engine_routes.add_items: TypeAdapter(schemas.Batch[schemas.Item]),
}
_ROUTES_BY_PATH = {
    route.path: route
    for route in engine_routes.router.routes
    if isinstance(route, APIRoute) and route.endpoint in _BODY_ADAPTERS
}


def _parse_body(adapter: TypeAdapter[Any], content: bytes) -> Any:
    """Return the validated body, or None if it is invalid. `validate_json` would hold two parsed copies in memory."""
    try:
        return adapter.validate_python(from_json(content))
    except ValueError:
        return None


class FastPathMiddleware:
    """Calls a route's endpoint directly. An invalid request writes nothing, so FastAPI reruns it for the error."""

    def __init__(self, app: ASGIApp, state: ServerState) -> None:
        self.app = app
        self._state = state

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = None
        if scope.get("method") == "POST" and (route := _ROUTES_BY_PATH.get(scope["path"])):
            scope["route"] = route  # MetricsMiddleware reads its label from here
            message = await receive()  # ValidationMiddleware returns the complete body on every call
            response = await self._call_endpoint(route, message["body"])
        if response is None:
            await self.app(scope, receive, send)
        else:
            await response(scope, receive, send)

    async def _call_endpoint(self, route: APIRoute, content: bytes) -> Response | None:
        """Return the endpoint's response to the JSON body `content`, or None if the request is invalid."""
        try:
            adapter = _BODY_ADAPTERS[route.endpoint]
            if len(content) <= MAX_INLINE_BODY_BYTES:
                body = _parse_body(adapter, content)
            else:
                body = await asyncio.to_thread(_parse_body, adapter, content)
            if body is None:
                return None
            response: Response = await route.endpoint(body, self._state)
        except InputError:
            return None
        except StorageError as error:
            return make_unavailable_response(error)
        return response
