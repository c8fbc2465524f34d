"""The public input records, and parsers for their values.

Each parser raises an InputError whose message starts with `field`.
"""

import math
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from numbers import Integral, Real
from typing import Any

lazy from numpy.typing import NDArray

from feedloom.errors import InputError, format_value

Id = str | int
Time = float | datetime
type _Embedding = Sequence[float] | NDArray[Any]  # evaluated lazily, so that `import feedloom` does not load numpy
Attribute = str | int | float | bool
Attributes = dict[str, Attribute | list[Attribute]]  # validated

MAX_ID_LENGTH = 1024
MAX_TITLE_LENGTH = 4096
MAX_TEXT_LENGTH = 32768
MAX_DIMENSION = 8192  # of an embedding
MIN_NORM = 1.2e-38  # an embedding's norm is stored as a float32
MAX_NORM = 3.4e38
MAX_LABELS = 256  # tags and attribute values per item
# The integers whose decimal form has at most MAX_ID_LENGTH characters:
_MIN_INTEGER = 1 - 10 ** (MAX_ID_LENGTH - 1)
_MAX_INTEGER = 10**MAX_ID_LENGTH - 1
_MAX_STORED_DIGITS = 4300  # Python's default limit for str(int), and so for an integer id that release 0.2.1 stored
_STORED_INTEGER_BOUND: int = 10**_MAX_STORED_DIGITS
_accepts_long_integers = ContextVar("accepts_long_integer_ids", default=False)
_NUMBER_PATTERN = re.compile(r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
DEFAULT_EVENT_TYPE = "view"
MAX_EVENT_VALUE = sys.float_info.max
MAX_TIMESTAMP = 4.39e9  # the year 2109, and 42 bits of milliseconds; a later "time" is not in seconds


@dataclass(slots=True)
class Item:
    """An item that a feed can show.

    `original` is the id of the item that this one reposts, and `text` is its description or body.
    """

    id: Id
    author: Id | None = None
    created: Time | None = None
    lat: float | None = None
    lon: float | None = None
    tags: Iterable[Id] = ()
    quality: float | None = None
    title: str | None = None
    expires: Time | None = None
    attributes: Mapping[str, Attribute | Iterable[Attribute]] | None = None
    original: Id | None = None
    text: str | None = None
    embedding: _Embedding | None = None


@dataclass(slots=True)
class Event:
    """A user's interaction with an item. `user`, `item`, `type` and `time`, in milliseconds, are its identity.

    `value` is a finite number, such as a rating, dwell seconds or an order's amount.
    """

    user: Id
    item: Id
    type: str = DEFAULT_EVENT_TYPE
    time: Time | None = None
    value: float | None = None


@contextmanager
def accept_long_integer_ids() -> Iterator[None]:
    """Make `parse_id` accept integer ids over MAX_ID_LENGTH, as numbers or text, in the current thread or task.

    Release 0.2.1 stored such ids. Use this only to read, remove or restore stored data.
    """
    token = _accepts_long_integers.set(True)
    try:
        yield
    finally:
        _accepts_long_integers.reset(token)


def parse_id(value: object, field: str) -> str:
    """Return a string or integer id as a string."""
    if type(value) is str and 0 < len(value) <= MAX_ID_LENGTH and value.isascii():
        return value
    if _accepts_long_integers.get() and _is_storable_integer(value):
        return str(value)
    if isinstance(value, str):
        if not 0 < len(value) <= MAX_ID_LENGTH:
            raise InputError(f"{field} is longer than {MAX_ID_LENGTH} characters" if value else f"{field} is empty")
        return parse_text(value, field)
    if isinstance(value, Integral) and not isinstance(value, bool):
        return str(_check_integer_length(int(value), field))
    raise InputError(f"{field} must be a string or an integer, not {format_value(value)}")


def _is_storable_integer(value: object) -> bool:
    """Return whether `value` is an int of at most _MAX_STORED_DIGITS digits, or the decimal form of one."""
    if type(value) is str:
        return len(value.removeprefix("-")) <= _MAX_STORED_DIGITS and re.fullmatch("-?[1-9][0-9]*", value) is not None
    return type(value) is int and abs(value) < _STORED_INTEGER_BOUND


def _check_integer_length(value: int, field: str) -> int:
    if not _MIN_INTEGER <= value <= _MAX_INTEGER:
        raise InputError(f"{field} is longer than {MAX_ID_LENGTH} characters")
    return value


def parse_text(value: object, field: str) -> str:
    """Return `value` if it is a string that UTF-8 can encode."""
    if not isinstance(value, str):
        raise InputError(f"{field} must be a string, not {format_value(value)}")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            raise InputError(f"{field} holds a lone surrogate, which is not text: {format_value(value)}") from None
    return str(value)


def parse_iterable(values: Any, field: str) -> Iterable[Any]:
    """Return `values` if it is iterable. Strings and data frames are rejected: they yield characters and columns."""
    if isinstance(values, (str, bytes)) or not hasattr(values, "__iter__"):
        raise InputError(f"{field} must be a list or another iterable, not {format_value(values)}")
    if type(values) is not list and hasattr(values, "columns"):  # iterating one gives its columns
        raise InputError(f"{field} is a data frame; pass one of its columns, or read it with feedloom.ingest.read")
    iterable: Iterable[Any] = values
    return iterable


def parse_ids(values: object, field: str) -> list[str]:
    return [parse_id(value, f"{field}[{i}]") for i, value in enumerate(parse_iterable(values, field))]


def parse_attribute(value: Any, field: str) -> Attribute | list[Attribute]:
    """Return a scalar attribute value, or a list of them deduplicated by their text form."""
    if isinstance(value, (str, bytes, Mapping)) or not hasattr(value, "__iter__"):
        return _parse_scalar(value, field)
    scalars = [_parse_scalar(scalar, f"{field}[{i}]") for i, scalar in enumerate(islice(value, MAX_LABELS + 1))]
    if len(scalars) > MAX_LABELS:
        raise InputError(f"{field} has more than {MAX_LABELS} values, the limit")
    return list({format_attribute(scalar): scalar for scalar in scalars}.values())


def _parse_scalar(value: Any, field: str) -> Attribute:
    if type(value) is bool:
        return value
    if isinstance(value, str):
        return parse_id(value, field)
    if isinstance(value, Integral):
        return _check_integer_length(int(value), field)
    if isinstance(value, float) or (isinstance(value, Real) and hasattr(value, "dtype")):
        number = float(str(value))  # the shortest text, so that a float32 9.99 equals 9.99
        if math.isfinite(number):
            return number
    raise InputError(f"{field} must be a string, a finite number or a boolean, not {format_value(value)}")


def parse_attributes(attributes: object, field: str) -> Attributes:
    """Return a validated copy of a mapping from attribute name to value. It has at most MAX_LABELS + 1 entries."""
    if not isinstance(attributes, Mapping):
        raise InputError(f"{field} must be a mapping, not {format_value(attributes)}")
    return {
        parse_id(name, f"{field}: a name"): parse_attribute(value, f"{field}[{name!r}]")
        for name, value in islice(attributes.items(), MAX_LABELS + 1)
    }


def parse_bounded_attributes(attributes: object, field: str) -> Attributes:
    """Return a user's or a request's validated attributes, which have at most MAX_LABELS values."""
    parsed = parse_attributes(attributes, field)
    if count_attribute_values(parsed) > MAX_LABELS:
        raise InputError(f"{field} has more than {MAX_LABELS} values, the limit")
    return parsed


def count_attribute_values(attributes: Attributes) -> int:
    """Return the number of values that count toward MAX_LABELS. An empty list counts as one."""
    return sum((len(value) or 1) if isinstance(value, list) else 1 for value in attributes.values())


def format_attribute(value: Attribute) -> str:
    """Return the text by which attribute values are compared: 7, 7.0 and "7" are equal, and so are True and "true"."""
    if isinstance(value, bool):
        return "true" if value else "false"
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def format_attribute_values(values: Attribute | list[Attribute]) -> list[str]:
    """Return the text of each value of an attribute."""
    return [format_attribute(value) for value in (values if isinstance(values, list) else [values])]


def convert_to_number(text: str) -> float | None:
    """Return the value of a finite decimal number, or None if `text` is not one."""
    return number if _NUMBER_PATTERN.fullmatch(text) and math.isfinite(number := float(text)) else None


def parse_number(value: Any, field: str, low: float, high: float) -> float:
    """Return `value` as a float in [`low`, `high`]."""
    if type(value) is not float and (isinstance(value, bool) or not isinstance(value, Real)):
        raise InputError(f"{field} must be a number, not {format_value(value)}")
    number: Any = value
    if not low <= number <= high:
        raise InputError(f"{field} must be between {low:g} and {high:g}, not {format_value(value)}")
    return float(value)


def parse_event_value(value: Any, field: str) -> float:
    """Return a finite number as a float."""
    number: Any = value
    if isinstance(value, Real) and not abs(number) <= MAX_EVENT_VALUE:
        raise InputError(f"{field} must be a finite number or None, not {format_value(value)}")
    return parse_number(value, field, -math.inf, math.inf)


def parse_seconds(value: object, field: str, earliest: float = 0) -> float:
    """Return Unix seconds from a number or an aware datetime."""
    if isinstance(value, datetime):
        if value.tzinfo is None:
            raise InputError(f"{field} has no time zone: {value}")
        value = value.timestamp()
    elif isinstance(value, bool) or not isinstance(value, Real):
        raise InputError(f"{field} must be Unix seconds or an aware datetime, not {format_value(value)}")
    elif MAX_TIMESTAMP < value < 1e20:  # type: ignore[operator]
        raise InputError(f"{field} looks like milliseconds or finer ({value}); give Unix seconds")
    return parse_number(value, field, earliest, MAX_TIMESTAMP)


def parse_json_time(value: object) -> object:
    """Convert an ISO 8601 string to a datetime. The result must still be validated by `parse_seconds`."""
    try:
        # RFC 3339 allows a lower-case t and z.
        return datetime.fromisoformat(value.upper()) if isinstance(value, str) else value
    except ValueError:
        raise ValueError(
            f"should be Unix seconds or a time like 2025-06-01T12:00:00Z, not {format_value(value)}"
        ) from None
