"""Convert JSON Lines and Python records to rows of text."""

import ast
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from feedloom.errors import InputError

MAX_KEYS = 1000  # each key becomes a column of every row

_EXTENDED_JSON_KEYS = {"$oid", "$date", "$numberInt", "$numberLong", "$numberDouble", "$numberDecimal"}
_LABEL_KEYS = ("name", "title", "label", "tag", "text")

Row = tuple[Any, ...]
"""`(line_number, None, *cells)`, or `(line_number, error_message)` for a row that could not be parsed."""


class ParsedTable(NamedTuple):
    """A header and its rows. The header of keyed records grows while `rows` is consumed."""

    header: list[str]
    rows: Iterator[Row]


def parse_records(location_prefix: str, records: Iterable[tuple[int, object]]) -> ParsedTable:
    """Convert numbered mappings to rows with one cell per key. `location_prefix` precedes the number in errors."""
    header: list[str] = []

    def generate_rows() -> Iterator[Row]:
        keys: dict[object, None] = {}
        for line, record in records:
            if not isinstance(record, (dict, Mapping)):
                yield line, str(record) if isinstance(record, InputError) else "is not an object with keys"
                continue
            if not record.keys() <= keys.keys():
                keys.update(dict.fromkeys(record))
                if len(keys) > MAX_KEYS:
                    raise InputError(
                        f"{location_prefix} {line}: the records have more than {MAX_KEYS:,} different keys, the limit"
                    )
                header[:] = map(str, keys)
            yield line, None, *map(format_cell, map(record.get, keys))

    return ParsedTable(header=header, rows=generate_rows())


def format_cell(value: object) -> str | None:
    """Return the text that a CSV cell would contain for `value`, or None for a missing value."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, Iterable):
        return json.dumps(value if isinstance(value, dict) else list(value), default=_encode_json, ensure_ascii=False)
    if isinstance(value, float) and math.isnan(value):
        return None
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def _encode_json(value: object) -> object:
    """Return a JSON-serialisable form of a nested array, set or scalar."""
    return list(value) if isinstance(value, Iterable) and not isinstance(value, bytes) else str(value)


def _unwrap_extended_json(value: dict[str, Any]) -> object:
    """Return the scalar in a MongoDB Extended JSON wrapper such as `{"$oid": "65ba"}`, or else `value`."""
    if len(value) != 1 or not value.keys() <= _EXTENDED_JSON_KEYS:
        return value
    (scalar,) = value.values()
    if "$date" in value:
        with suppress(TypeError, ValueError, OverflowError):  # a number is always in milliseconds
            return (datetime.fromtimestamp(0, UTC) + timedelta(milliseconds=int(scalar))).isoformat()
    return scalar


# Numbers are decoded as text, so that they keep every digit.
_JSON_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, object_hook=_unwrap_extended_json)


def decode_json_line(line: str) -> object:
    """Return the JSON value in `line`, or an `InputError` that describes why it is invalid."""
    try:
        record = _JSON_DECODER.decode(line)
        if "\\u" in line:
            json.dumps(record, ensure_ascii=False).encode()  # an escape sequence can encode a lone surrogate
    except json.JSONDecodeError as error:
        return InputError(f"is not JSON ({error.msg}, character {error.pos + 1})")
    except UnicodeEncodeError, RecursionError:
        return InputError("contains a lone surrogate or is nested too deeply")
    return record


def flatten_labels(text: str) -> str:
    """Convert nested lists and named objects, in JSON or Python syntax, to a JSON array of distinct labels.

    Returns `text` unchanged if it has another syntax or contains an object with none of `_LABEL_KEYS`.
    """
    try:
        value = decode_json_line(text)
        if isinstance(value, InputError):
            value = ast.literal_eval(text)
        return json.dumps(list(dict.fromkeys(_extract_labels(value))))
    except ValueError, TypeError, SyntaxError, RecursionError, MemoryError:
        return text


def _extract_labels(value: object) -> Iterator[str | None]:
    if isinstance(value, dict):
        members = {str(key).lower(): member for key, member in value.items()}
        key = next((key for key in _LABEL_KEYS if key in members), None)
        if key is None:
            raise ValueError("the object has no label key")
        yield from _extract_labels(members[key])
    elif isinstance(value, (list, tuple)):
        for element in value:
            yield from _extract_labels(element)
    else:
        yield format_cell(value)
