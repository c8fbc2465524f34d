"""The JSON error response, and the handlers that convert exceptions to it."""

import json
import re
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException

from feedloom.errors import ConfigError, InputError, StorageError
from feedloom.server.schema_errors import summarise_errors
from feedloom.server.settings import MAX_BATCH_SIZE

_INVALID_JSON_MESSAGE = "the body is not valid JSON in UTF-8"


class ErrorDetail(BaseModel):
    code: str = Field(examples=["invalid_input"])
    message: str
    field: str | None = Field(description="The invalid field of the body or of the record.")
    record: int | None = Field(description="The zero-based index of the invalid record in a batch.")


class ErrorResponse(BaseModel):
    error: ErrorDetail


ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorResponse, "description": "The request was rejected and nothing was written. Do not retry."},
    503: {"model": ErrorResponse, "description": "Redis is unavailable or the server is shutting down. Retry."},
}


def make_error_response(
    status: int,
    code: str,
    message: str,
    *,
    field: str | None = None,
    record_index: int | None = None,
    headers: Mapping[str, str] | None = None,
) -> Response:
    """Return a response whose body follows the `ErrorResponse` schema."""
    detail = {"code": code, "message": message, "field": field, "record": record_index}
    return Response(json.dumps({"error": detail}), status_code=status, headers=headers, media_type="application/json")


def make_unavailable_response(error: StorageError) -> Response:
    """Return a 503 response that tells the client to retry after one second."""
    return make_error_response(503, "unavailable", str(error), headers={"Retry-After": "1"})


def register_error_handlers(app: FastAPI) -> None:
    handlers: dict[type[Exception], Any] = {
        RequestValidationError: _handle_validation_error,
        InputError: _handle_input_error,
        ConfigError: _handle_config_error,
        StorageError: _handle_storage_error,
        HTTPException: _handle_http_exception,
        Exception: _handle_unexpected_error,
    }
    for exception_type, handler in handlers.items():
        app.add_exception_handler(exception_type, handler)


async def _handle_validation_error(_: Request, error: RequestValidationError) -> Response:
    """Return 400 for malformed JSON, 413 for an oversized batch, and 422 for any other schema violation."""
    errors = error.errors()
    first_error = errors[0]
    if first_error["type"] == "json_invalid":
        message = f"{_INVALID_JSON_MESSAGE}: {first_error['ctx']['error']} at character {first_error['loc'][1]}"
        return make_error_response(400, "invalid_json", message)
    message, field, record_index, exceeded_max_length = summarise_errors(errors, error.body)
    if exceeded_max_length == MAX_BATCH_SIZE:
        return make_error_response(413, "too_large", message, field=field, record_index=record_index)
    return make_error_response(422, "invalid_input", message, field=field, record_index=record_index)


async def _handle_input_error(request: Request, error: InputError) -> Response:
    """Return 422 for a value that the engine rejected."""
    field = error.field
    body = json.loads(await request.body() or "null")
    if field is None and isinstance(body, dict):
        field = _find_field_in_message(str(error), body)
    return make_error_response(422, "invalid_input", str(error), field=field, record_index=error.record)


def _find_field_in_message(message: str, body: Mapping[str, Any]) -> str | None:
    """Return the first field of `body` that `message` mentions. The engine names the invalid argument first."""
    for word in re.findall(r"\w+", message):
        for field in (word, f"{word}_label"):  # a Predictor's messages say "matrix" for `matrix_label`
            if field in body:
                return field
    return None


async def _handle_config_error(_: Request, error: ConfigError) -> Response:
    return make_error_response(409, "invalid_config", str(error))


async def _handle_storage_error(_: Request, error: StorageError) -> Response:
    return make_unavailable_response(error)


async def _handle_http_exception(_: Request, error: HTTPException) -> Response:
    if error.status_code == 400:  # FastAPI raises it for a body that is not text or is nested too deeply to parse
        return make_error_response(400, "invalid_json", _INVALID_JSON_MESSAGE)
    code = HTTPStatus(error.status_code).name.lower()
    return make_error_response(error.status_code, code, error.detail, headers=error.headers)


async def _handle_unexpected_error(_: Request, __: Exception) -> Response:
    return make_error_response(500, "internal", "internal server error; see the server log for details")
