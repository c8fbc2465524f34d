"""Validates the arguments of `feed`, `why` and `rank`, and converts them to a `Request`.

To add an option, add a line to `FeedOptions` and a field of the same name to `Request`.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from numbers import Integral
from typing import Annotated, Any, TypedDict

import numpy as np
from pydantic import ValidationError

from feedloom.components.request import Request
from feedloom.config.conditions import parse_where
from feedloom.config.loading import describe_errors
from feedloom.config.schema import MAX_PAGE_SIZE, Boost
from feedloom.engine.cursor import apply_cursor
from feedloom.errors import InputError, format_value, suggest_name
from feedloom.records import (
    MAX_TIMESTAMP,
    Attribute,
    Id,
    Time,
    parse_bounded_attributes,
    parse_id,
    parse_ids,
    parse_iterable,
    parse_number,
    parse_seconds,
)
from feedloom.storage.keys import hash_item_ids

MAX_EXCLUDED = 100_000
MAX_LIST_LENGTH = 1000

OptionHandler = Callable[[Request, str, Any], None]
"""Validates an option, given its name and value, and stores it in the request."""


def parse_request(user: object, surface: object, options: Mapping[str, Any]) -> Request:
    """Return the validated request. An option other than `limit` takes its default if it is None."""
    if not isinstance(surface, str):
        raise InputError(f"surface must be a string, not {format_value(surface)}")
    request = Request(None if user is None else parse_id(user, "user"), surface)
    for name, value in options.items():
        handler = _HANDLERS.get(name)
        if handler is None:
            raise InputError(f"there is no argument {format_value(name)}; {suggest_name(name, _HANDLERS)}")
        if value is not None or name == "limit":
            handler(request, name, value)
    return request


def parse_bounded_list(values: object, field: str, limit: int = MAX_LIST_LENGTH) -> list[Any]:
    """Return `values` as a list of at most `limit` elements. An infinite iterator is rejected too."""
    elements = list(islice(parse_iterable(values, field), limit + 1))
    if len(elements) > limit:
        raise InputError(f"{field} has more than {limit:,} entries, the limit")
    return elements


def parse_bounded_ids(values: object, field: str, limit: int = MAX_LIST_LENGTH) -> list[str]:
    return parse_ids(parse_bounded_list(values, field, limit), field)


def _make_handler(parse_value: Callable[..., object], *bounds: float) -> OptionHandler:
    """Return a handler that stores `parse_value(value, name, *bounds)` in the request's field `name`."""

    def set_field(request: Request, name: str, value: Any) -> None:
        setattr(request, name, parse_value(value, name, *bounds))

    return set_field


def _apply_items(request: Request, name: str, value: Any) -> None:
    request.items = hash_item_ids(dict.fromkeys(parse_bounded_ids(value, name)))
    request.excluded = np.concatenate([request.excluded, request.items])


def _apply_exclude(request: Request, name: str, value: Any) -> None:
    keys = hash_item_ids(dict.fromkeys(parse_bounded_ids(value, name, MAX_EXCLUDED)))
    request.excluded = np.concatenate([request.excluded, keys])


def _make_filter_handler(parse_value: Callable[[Any, str], object]) -> OptionHandler:
    """Return a handler like that of `_make_handler`, for a filter that an empty value disables."""

    def set_filter(request: Request, name: str, value: Any) -> None:
        if parsed := parse_value(value, name):
            setattr(request, name, parsed)
            request.has_filters = True

    return set_filter


def _apply_since(request: Request, name: str, value: Any) -> None:
    request.min_created = math.nextafter(parse_seconds(value, name, -MAX_TIMESTAMP * 20), math.inf)
    request.has_filters = True


def _apply_cursor(request: Request, name: str, value: Any) -> None:
    apply_cursor(request, value)


def _parse_flag(value: object, field: str) -> bool:
    return bool(value)


def _parse_integer(value: object, field: str, low: int, high: int) -> int:
    integer = int(value) if type(value) not in (int, bool) and isinstance(value, Integral) else value
    if type(integer) is int and low <= integer <= high:
        return integer
    raise InputError(f"{field} must be an integer from {low} to {high:,}, not {format_value(value)}")


def _parse_mapping(value: object, field: str) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise InputError(f"{field} must be a mapping, not {format_value(value)}")
    parse_bounded_list(value, field)
    return value


def _parse_location(value: Any, field: str) -> tuple[float, float]:
    coordinates = value if type(value) is tuple else parse_bounded_list(value, field)
    if len(coordinates) != 2:
        raise InputError(f"{field} must be (latitude, longitude), not {format_value(value)}")
    return parse_number(coordinates[0], f"{field}: lat", -90, 90), parse_number(
        coordinates[1], f"{field}: lon", -180, 180
    )


def _parse_weights(value: object, field: str) -> dict[str, float]:
    weights = _parse_mapping(value, field)
    return {name: parse_number(weight, f"{field}[{format_value(name)}]", 0, 1e6) for name, weight in weights.items()}


def _parse_pins(value: object, field: str) -> dict[str, int]:
    """Return the 1-based position of each pinned item id. Positions must be distinct."""
    ids_by_position: dict[int, str] = {}
    for item, raw_position in _parse_mapping(value, field).items():
        item_id = parse_id(item, field)
        position = _parse_integer(raw_position, f"{field}[{item!r}]", 1, MAX_PAGE_SIZE)
        first_id = ids_by_position.setdefault(position, item_id)
        if first_id != item_id:
            raise InputError(
                f"{field}: {format_value(first_id)} and {format_value(item_id)} both have position {position}"
            )
    return {item_id: position for position, item_id in ids_by_position.items()}


def _parse_boosts(value: object, field: str) -> list[Boost]:
    return [_parse_boost(boost, f"{field}[{i}]") for i, boost in enumerate(parse_bounded_list(value, field))]


def _parse_boost(value: object, field: str) -> Boost:
    table = dict(_parse_mapping(value, field))
    for key, target in table.items():
        if key in ("item", "author", "tag") and target is not None:
            table[key] = parse_id(target, f"{field}.{key}")
    try:
        return Boost.model_validate(table)
    except ValidationError as error:
        path, message = next(describe_errors(Boost, error))
        raise InputError(f"{field}.{path}: {message}" if path else f"{field}: {message}") from None


class FeedOptions(TypedDict, total=False):
    """The keyword arguments of `feed`, `why` and `rank`, each annotated with its `OptionHandler`."""

    limit: Annotated[int, _make_handler(_parse_integer, 0, MAX_PAGE_SIZE)]
    location: Annotated[tuple[float, float] | None, _make_handler(_parse_location)]
    items: Annotated[Iterable[Id], _apply_items]
    exclude: Annotated[Iterable[Id], _apply_exclude]
    tags: Annotated[Iterable[Id], _make_filter_handler(parse_bounded_ids)]
    exclude_tags: Annotated[Iterable[Id], _make_filter_handler(parse_bounded_ids)]
    since: Annotated[Time | None, _apply_since]
    cursor: Annotated[str | None, _apply_cursor]
    request_id: Annotated[Id | None, _make_handler(parse_id)]
    variant: Annotated[str | None, _make_handler(parse_id)]
    peek: Annotated[bool, _make_handler(_parse_flag)]
    where: Annotated[Mapping[str, Any] | None, _make_filter_handler(parse_where)]
    request_attributes: Annotated[
        Mapping[str, Attribute | Iterable[Attribute]] | None, _make_handler(parse_bounded_attributes)
    ]
    max_distance: Annotated[float | None, _make_handler(parse_number, 0, 1e6)]
    interests: Annotated[Iterable[Id], _make_handler(parse_bounded_ids)]
    weights: Annotated[Mapping[str, float] | None, _make_handler(_parse_weights)]
    pins: Annotated[Mapping[Id, int] | None, _make_handler(_parse_pins)]
    boosts: Annotated[Iterable[Mapping[str, Any]], _make_handler(_parse_boosts)]


_HANDLERS: dict[str, OptionHandler] = {name: hint.__metadata__[0] for name, hint in FeedOptions.__annotations__.items()}
