"""Options that several commands share."""

import os
import re
from argparse import ArgumentError, ArgumentParser, ArgumentTypeError, Namespace
from contextlib import suppress
from typing import Any

from feedloom.errors import InputError
from feedloom.records import convert_to_number, parse_json_time
lazy from feedloom.config.conditions import RANGE_OPERATORS

COLUMNS_BY_FILE_KIND = {
    "events": "user, item, and optionally type and time",
    "items": "item, and any of author, created, lat, lon, tags, quality, title, text, embedding, expires, original",
    "follows": "user, author, and optionally time",
    "baskets": "basket, item, and optionally time",
}

_OPERATORS_BY_SYMBOL = {"=": "any", "!=": "not", "<": "lt", "<=": "lte", ">": "gt", ">=": "gte"}


def add_common_options(parser: ArgumentParser) -> None:
    """Add `--config` and `--namespace`. A command that defines its own `--config` keeps it."""
    with suppress(ArgumentError):
        parser.add_argument(
            "--config",
            metavar="FILE",
            default=os.environ.get("FEEDLOOM_CONFIG") or None,
            help="a TOML configuration (default: $FEEDLOOM_CONFIG, or the deployed one, or the built-in one)",
        )
    parser.add_argument("--namespace", default="feedloom", help="the prefix of the Redis keys (default: feedloom)")


def add_expected_version_option(parser: ArgumentParser) -> None:
    parser.add_argument("--expected-version", metavar="VERSION", help="fail unless this version is the deployed one")


def add_redis_option(parser: ArgumentParser) -> None:
    parser.add_argument("--redis", metavar="URL", help="such as redis://localhost:6379/0 (default: $FEEDLOOM_REDIS)")


def get_redis_url(args: Namespace, error_suffix: str = "") -> str:
    """Return `--redis` or $FEEDLOOM_REDIS. If neither is set, raise `InputError` ending in `error_suffix`."""
    if url := args.redis or os.environ.get("FEEDLOOM_REDIS"):
        return url
    raise InputError(f"`{args.command}` needs a Redis: pass --redis URL or set FEEDLOOM_REDIS{error_suffix}")


def add_file_options(parser: ArgumentParser) -> None:
    """Add the options that name input files and specify how to parse them."""
    file_group = parser.add_argument_group(
        "files", "CSV, TSV, JSON Lines or Parquet, compressed or not; each may repeat"
    )
    for kind, columns in COLUMNS_BY_FILE_KIND.items():
        file_group.add_argument(f"--{kind}", metavar="FILE", action="append", help=columns)
    add_option = parser.add_argument_group("reading files").add_argument
    repeatable_pair: dict[str, Any] = {"type": _parse_pair, "action": "append", "default": []}
    add_option(
        "--column",
        metavar="FIELD=NAME",
        **repeatable_pair,
        help="a column's role, as in user=visitor or events.time=at",
    )
    add_option(
        "--header",
        metavar="KIND=NAMES",
        **repeatable_pair,
        help="column names of headerless files, as in events=user,item,time",
    )
    add_option("--delimiter", metavar="TEXT", help="the column delimiter (default: a comma, semicolon, tab, | or ::)")
    add_option(
        "--quoting", choices=("double", "backslash", "none"), help="how values escape quotes (default: detected)"
    )
    add_option(
        "--event-type", metavar="NAME=TYPE", **repeatable_pair, help="as in bookmark=save; NAME= drops such events"
    )
    add_option("--attribute", metavar="NAME", action="append", default=[], help="keep this item column as an attribute")
    add_option("--embeddings", metavar="FILE", help="a .npy matrix with a row for each item (default: beside --items)")
    add_option("--tag-separator", metavar="TEXT", default="|", help="the tag delimiter (default: |)")
    add_option("--encoding", default="utf-8", help="such as cp1252 or utf-16 (default: utf-8)")
    add_option("--date-order", choices=("dmy", "mdy"), help="how to read 01/02/2024")
    add_option("--time-unit", choices=("s", "ms", "us", "ns", "excel"), help="of numeric times (default: detected)")
    add_option("--time-format", metavar="PATTERN", help="a strptime pattern for other time formats")
    add_option("--timezone", metavar="ZONE", default="UTC", help="the IANA zone of times with no offset (default: UTC)")
    add_option("--verbatim-ids", action="store_true", help="take 12.0, 1.2E+18 and NULL among numeric ids as they are")
    add_option("--skip-bad-rows", action="store_true", help="count and skip invalid rows instead of failing")


def get_file_paths(args: Namespace) -> dict[str, list[str]]:
    """Return the paths of the input files by kind, omitting kinds that have none."""
    return {kind: paths for kind in COLUMNS_BY_FILE_KIND if (paths := getattr(args, kind))}


def format_file_options(args: Namespace) -> list[str]:
    """Return the command-line arguments that reproduce the non-default file options of `args`."""
    parser = ArgumentParser()
    add_file_options(parser)
    arguments = []
    for name, default in vars(parser.parse_args([])).items():
        option_value = getattr(args, name)
        if option_value == default:
            continue
        values = option_value if isinstance(option_value, list) else [option_value]
        for value in values:
            arguments.append(f"--{name.replace('_', '-')}")
            if isinstance(value, tuple):
                arguments.append("=".join(value))
            elif value is not True:  # a boolean flag has no value
                arguments.append(value)
    return arguments


def add_request_options(parser: ArgumentParser) -> None:
    """Add the user, the parameters of `Engine.feed`, and the data source options."""
    add_option = parser.add_argument
    add_option("user", nargs="?", metavar="USER", help="the user's id")
    add_option("--anonymous", action="store_true", help="request as an anonymous user, instead of USER")
    add_option("--surface", default="home", help="(default: home)")
    add_option("--variant", metavar="NAME", help="use this variant of the surface, instead of the user's")
    add_option("--limit", type=int, default=20, metavar="N", help="the size of the page (default: 20)")
    add_option("--location", type=_parse_location, metavar="LAT,LON", help="the user's location")
    multi_valued: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    add_option("--context", metavar="ITEM", **multi_valued, help="the item on screen, or the items in the cart")
    add_option("--exclude", metavar="ITEM", **multi_valued, help="items to exclude")
    add_option("--tags", metavar="TAG", **multi_valued, help="keep only items with any of these tags")
    add_option("--exclude-tags", metavar="TAG", **multi_valued, help="exclude items with any of these tags")
    add_option(
        "--where",
        metavar="NAME=VALUE",
        type=_parse_condition,
        **multi_valued,
        help="keep only items with these attributes; the operator may also be !=, <, <=, > or >=",
    )
    add_option(
        "--request-attributes", metavar="NAME=VALUE", type=_parse_pair, **multi_valued, help="for filters and plug-ins"
    )
    add_option("--since", type=_parse_time, metavar="TIME", help="keep only items created after this time")
    add_option("--max-distance", type=float, metavar="KM", help="keep only items within this distance of --location")
    add_option("--now", metavar="TIME", help="the request time (default: the files' latest timestamp, or now)")
    add_option("--json", action="store_true", help="print JSON")
    add_redis_option(parser)
    add_file_options(parser)


def get_request_arguments(args: Namespace) -> dict[str, Any]:
    """Return the keyword arguments that `Engine.feed` and `Engine.why` share."""
    if args.anonymous == (args.user is not None):
        raise InputError("give either a USER or --anonymous")
    attribute_filters: dict[str, dict[str, Any]] = {}
    for name, operator, value in args.where:
        tests = attribute_filters.setdefault(name, {})
        tests[operator] = value if operator in RANGE_OPERATORS else [*tests.get(operator, ()), value]
    request_attributes: dict[str, list[str]] = {}
    for name, value in args.request_attributes:
        request_attributes.setdefault(name, []).append(value)
    return {
        "user": args.user,
        "surface": args.surface,
        "variant": args.variant,
        "limit": args.limit,
        "location": args.location,
        "exclude": args.exclude,
        "tags": args.tags,
        "max_distance": args.max_distance,
        "items": args.context,
        "where": attribute_filters,
        "exclude_tags": args.exclude_tags,
        "since": args.since,
        "request_attributes": {
            name: values if values[1:] else values[0] for name, values in request_attributes.items()
        },
    }


def _parse_pair(text: str) -> tuple[str, str]:
    name, separator, value = text.partition("=")
    if not (name and separator):
        raise ArgumentTypeError(f"{text!r} must have the form NAME=VALUE")
    return name.strip(), value.strip()


def _parse_condition(text: str) -> tuple[str, str, str | float]:
    """Return the attribute name, the operator of `where` and the operand."""
    match = re.fullmatch(r"(.+?)(!=|<=|>=|=|<|>)(.*)", text, re.DOTALL)
    if match is None:
        raise ArgumentTypeError(f"{text!r} must have the form NAME=VALUE, or use one of !=, <, <=, > and >=")
    name, symbol, value = map(str.strip, match.groups())
    operator = _OPERATORS_BY_SYMBOL[symbol]
    operand = convert_to_number(value) if operator in RANGE_OPERATORS else value
    if operand is None:
        raise ArgumentTypeError(f"{text!r} must have a number after {symbol}")
    return name, operator, operand


def _parse_time(text: str) -> object:
    try:
        seconds = convert_to_number(text)
        return parse_json_time(text) if seconds is None else seconds
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None


def _parse_location(text: str) -> tuple[float, float]:
    try:
        lat, lon = map(float, text.split(","))
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a latitude and a longitude, as in 40.73,-73.98") from None
    return lat, lon
