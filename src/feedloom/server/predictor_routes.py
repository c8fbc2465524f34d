"""Exposes each method of a configured Predictor as POST /v1/predictors/NAME/METHOD, with its arguments in the body."""

from inspect import getdoc
from typing import Any

from fastapi import APIRouter, HTTPException, Response

from feedloom.errors import suggest_name
from feedloom.predictor.predictor import Predictor
from feedloom.server.errors import ERROR_RESPONSES
from feedloom.server.predictor_schemas import REQUEST_SCHEMAS, PredictorResponse
from feedloom.server.responses import make_json_response
from feedloom.server.schemas import Schema
from feedloom.server.state import StateDependency

router = APIRouter(prefix="/v1/predictors/{name:path}", responses=ERROR_RESPONSES, tags=["predictors"])


def _pop_positional_arguments(arguments: dict[str, Any]) -> list[Any]:
    """Remove and return the arguments that a method with `*items` takes by position: `items` and those before it."""
    if "items" not in arguments:
        return []
    return [arguments.pop(name) for name in ("matrix", "set", "items") if name in arguments]


def _add_route(method_name: str, request_schema: type[Schema]) -> None:
    """Register the route that calls the Predictor method `method_name`."""
    method = getattr(Predictor, method_name)

    # Not a coroutine, so FastAPI runs it in a thread pool.
    def call_method(name: str, body: Any, state: StateDependency) -> Response:
        predictor = state.get_predictor(name)
        if predictor is None:
            suggestion = suggest_name(name, state.engine.config.predictors)
            raise HTTPException(404, f"there is no predictor {name!r:.80}; {suggestion}")
        arguments = body.to_arguments()
        positional_arguments = _pop_positional_arguments(arguments)
        return make_json_response({"result": method(predictor, *positional_arguments, **arguments)})

    call_method.__annotations__["body"] = request_schema
    register = router.post(
        f"/{method_name}", name=method_name, description=getdoc(method), response_model=PredictorResponse
    )
    register(call_method)


for _method_name, _request_schema in REQUEST_SCHEMAS.items():
    _add_route(_method_name, _request_schema)
