"""Reduces pydantic's validation errors for a request body to one message and one field path."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

type FieldPath = list[str | int]  # object keys and list indices, from the root of the body
type PydanticError = Mapping[str, Any]

_MAX_INSPECTED_ERRORS = 100
_MESSAGE_BY_ERROR_TYPE = {
    "missing": "is required",
    "extra_forbidden": "is not a field of this call",
    "model_attributes_type": "should be an object",
}
_JSON_TYPE_BY_ERROR_TYPE = {
    "string_type": "a string",
    "int_type": "an integer",
    "float_type": "a number",
    "bool_type": "a boolean",
    "list_type": "a list",
    "dict_type": "an object",
    "model_attributes_type": "an object",
}
_PYDANTIC_MESSAGE_PREFIX = re.compile(r"^(Input|Value error,|List|Dictionary) ")


class SchemaViolation(NamedTuple):
    """The error that is reported for an invalid body."""

    message: str
    field: str | None  # the outermost field name in the error's path
    record_index: int | None  # set if the body is a batch
    exceeded_max_length: int | None  # set if a collection is too long


def summarise_errors(errors: Sequence[PydanticError], body: Any) -> SchemaViolation:
    """Return the violation for the first invalid field of the parsed JSON `body`.

    A union field has one error per member. The deepest error belongs to the member that the client intended.
    """
    located_errors = [(_resolve_path(error, body), error) for error in errors[:_MAX_INSPECTED_ERRORS]]
    first_path = located_errors[0][0]
    nested_errors = [(path, error) for path, error in located_errors if path[: len(first_path)] == first_path]
    path, error = max(nested_errors, key=lambda pair: (len(pair[0]), pair[1]["type"] == "too_long"))
    errors_at_path = [other for other_path, other in located_errors if other_path == path]
    return SchemaViolation(
        message=f"{_format_path(path)} {_describe_error(error, errors_at_path)}",
        field=next((segment for segment in path if isinstance(segment, str)), None),
        record_index=path[0] if path and isinstance(path[0], int) else None,
        exceeded_max_length=error["ctx"]["max_length"] if error["type"] == "too_long" else None,
    )


def _resolve_path(error: PydanticError, body: Any) -> FieldPath:
    """Return the path of `error` in `body`, without the union member names that pydantic puts in `loc`."""
    path = []
    value = body
    segments = error["loc"][1:]
    for depth, segment in enumerate(segments, 1):
        may_be_absent = depth == len(segments) and error["type"] in _MESSAGE_BY_ERROR_TYPE
        if isinstance(value, dict) and (segment in value or may_be_absent):
            value = value.get(segment)
        elif isinstance(value, list) and isinstance(segment, int):
            value = value[segment]
        else:
            continue
        path.append(segment)
    return path


def _format_path(path: FieldPath) -> str:
    """Return text such as `[2].attributes.size`, with each key truncated to 80 characters."""
    segments = [f"[{segment}]" if isinstance(segment, int) else f".{segment:.80}" for segment in path]
    return "".join(segments).lstrip(".") or "the body"


def _describe_error(error: PydanticError, errors_at_path: Sequence[PydanticError]) -> str:
    """Return the message that follows the path. For a union's type error, it lists every accepted JSON type."""
    error_type = error["type"]
    if error_type == "too_long":
        return f"has more than {error['ctx']['max_length']:,} entries, the limit"
    accepted_types = [name for other in errors_at_path if (name := _JSON_TYPE_BY_ERROR_TYPE.get(other["type"]))]
    if "a number" in accepted_types:
        accepted_types = [name for name in accepted_types if name != "an integer"]
    if len(accepted_types) > 1 and error_type in _JSON_TYPE_BY_ERROR_TYPE:
        return f"should be {', '.join(accepted_types[:-1])} or {accepted_types[-1]}"
    return _MESSAGE_BY_ERROR_TYPE.get(error_type) or _PYDANTIC_MESSAGE_PREFIX.sub("", error["msg"])
