"""Validates the arguments of a Predictor's methods."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any, NamedTuple

from feedloom.errors import InputError, format_value
from feedloom.records import parse_id, parse_ids, parse_iterable, parse_number


class Pagination(NamedTuple):
    """The slice of a ranking to return, and whether to return (id, score) pairs instead of ids."""

    start: int
    stop: int | None
    with_scores: bool

    @classmethod
    def from_arguments(cls, offset: int, limit: int | None, with_scores: bool) -> Pagination:
        start = _parse_count(offset, "offset")
        stop = None if limit is None else start + _parse_count(limit, "limit")
        return cls(start=start, stop=stop, with_scores=with_scores)


class SetBoost(NamedTuple):
    """Adds `weight` to an item's prediction for each of `set_ids` that contains it."""

    matrix: str
    set_ids: list[str]
    weight: float

    @classmethod
    def from_argument(cls, matrix: str, value: Any) -> SetBoost:
        """Parse `boost[matrix]`: set ids, or a mapping with `values` and optionally `weight`."""
        field = f"boost[{matrix!r}]"
        if not isinstance(value, Mapping):
            return cls(matrix=matrix, set_ids=parse_distinct_ids(value, field), weight=1.0)
        if "values" not in value or value.keys() - {"values", "weight"}:
            keys = format_value(list(value))
            raise InputError(f"{field} takes the keys 'values' and, optionally, 'weight', not {keys}")
        weight = parse_number(value.get("weight", 1.0), f"{field}['weight']", -1e9, 1e9)
        return cls(matrix=matrix, set_ids=parse_distinct_ids(value["values"], field), weight=weight)


def parse_distinct_ids(value: Any, field: str) -> list[str]:
    """Return the distinct ids in `value`, which is one id or an iterable of ids. Errors name `field`."""
    if isinstance(value, (str, bytes)) or not hasattr(value, "__iter__"):
        return [parse_id(value, field)]
    return list(dict.fromkeys(parse_ids(value, field)))


def parse_variadic_ids(items: tuple[Any, ...]) -> list[str]:
    """Return the distinct ids of a `*items` parameter, which holds ids or a single iterable of ids."""
    return parse_distinct_ids(items[0] if len(items) == 1 else items, "items")


def group_pairs_by_item(pairs: Iterable[Any]) -> dict[str, list[str]]:
    """Validate (set, item) `pairs`, and return the set ids of each item id.

    Pairs are written in this order because a batch with few distinct items costs Redis least.
    """
    set_ids_by_item: dict[str, list[str]] = {}
    interned: dict[str, str] = {}  # one copy of each set id, so that a pair costs one pointer
    for index, pair in enumerate(parse_iterable(pairs, "pairs")):
        try:
            set_id, item = pair if type(pair) is tuple else _parse_pair(pair)
            set_id = parse_id(set_id, "set")
            set_ids_by_item.setdefault(parse_id(item, "item"), []).append(interned.setdefault(set_id, set_id))
        except (InputError, ValueError) as error:
            raise InputError(f"pairs[{index}] is not a valid (set, item): {error}") from None
    return set_ids_by_item


def _parse_pair(pair: Any) -> Iterable[Any]:
    """Return the elements of `pair`. Rejects a mapping, which would yield its keys, and a set, which is unordered."""
    if isinstance(pair, (Mapping, set, frozenset)):
        raise InputError(f"a pair must be a tuple or a list, not {format_value(pair)}")
    return parse_iterable(pair, "a pair")


def _parse_count(value: Any, field: str) -> int:
    """Return `value` as a non-negative int, or raise an `InputError` that names `field`."""
    is_integer = type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))
    if not is_integer or value < 0:
        raise InputError(f"{field} must be a non-negative integer, not {format_value(value)}")
    return int(value)
