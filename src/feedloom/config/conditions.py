"""The syntax of `where`, which a request and a surface share."""

import math
from collections.abc import Mapping
from itertools import islice
from typing import Any, NamedTuple

from feedloom.errors import InputError, format_value, suggest_name
from feedloom.records import Attribute, parse_attribute, parse_id, parse_number

MAX_VALUE_COUNT = 1000  # in one `where`
RANGE_OPERATORS = ("gt", "gte", "lt", "lte")
OPERATORS = ("any", "all", "not", *RANGE_OPERATORS)
SOURCES = ("user", "request")
_MAX_BOUND = math.nextafter(math.inf, 0)


class AttributeReference(NamedTuple):
    """An operand that stands for the values of the user's or the request's attribute `name`."""

    source: str  # one of SOURCES
    name: str


class Condition(NamedTuple):
    """A test of the item's `attribute`. A range operator's `operand` has one value."""

    attribute: str
    operator: str  # one of OPERATORS
    operand: list[Attribute] | AttributeReference


def parse_where(where: object, field: str = "where") -> list[Condition]:
    """Return the conditions of `where`, all of which an item must meet. Raises InputError."""
    if not isinstance(where, Mapping):
        raise InputError(f"{field} must be a mapping, not {format_value(where)}")
    if len(list(islice(where, MAX_VALUE_COUNT + 1))) > MAX_VALUE_COUNT:
        raise InputError(f"{field} has more than {MAX_VALUE_COUNT:,} entries, the limit")
    conditions = []
    value_count = 0
    for name, tests in where.items():
        location = f"{field}[{format_value(name)}]"
        attribute = parse_id(name, location)
        for operator, operand in (tests if isinstance(tests, Mapping) else {"any": tests}).items():
            condition = _parse_condition(attribute, operator, operand, location)
            conditions.append(condition)
            value_count += len(condition.operand) if isinstance(condition.operand, list) else 1
            if value_count > MAX_VALUE_COUNT:
                raise InputError(f"{field} has more than {MAX_VALUE_COUNT:,} values, the limit")
    return conditions


def _parse_condition(attribute: str, operator: Any, operand: Any, location: str) -> Condition:
    if operator in SOURCES:
        return Condition(attribute, "any", _parse_reference({operator: operand}, location))
    if operator not in OPERATORS:
        suggestion = suggest_name(operator, (*OPERATORS, *SOURCES))
        raise InputError(f"{location} has no operator {format_value(operator)}; {suggestion}")
    if isinstance(operand, Mapping):
        return Condition(attribute, operator, _parse_reference(operand, f"{location}[{operator!r}]"))
    if operator in RANGE_OPERATORS:
        bound = parse_number(operand, f"{location}[{operator!r}]", -_MAX_BOUND, _MAX_BOUND)
        return Condition(attribute, operator, [bound])
    values = parse_attribute(operand, location)
    return Condition(attribute, operator, values if isinstance(values, list) else [values])


def _parse_reference(operand: Mapping[Any, Any], location: str) -> AttributeReference:
    source = next(iter(operand), None)
    if len(operand) != 1 or source not in SOURCES:
        raise InputError(f"{location} takes a mapping with one key, 'user' or 'request', not {format_value(operand)}")
    return AttributeReference(source=source, name=parse_id(operand[source], f"{location}[{source!r}]"))
