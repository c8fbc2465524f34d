"""Options for inputs whose format or meaning cannot be inferred from their content."""

import os
import zoneinfo
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches

from feedloom.errors import InputError, suggest_name
from feedloom.records import parse_ids

KINDS = ("items", "follows", "baskets", "events")
DATE_ORDERS = ("dmy", "mdy")
TIME_UNITS = ("s", "ms", "us", "ns", "excel")
QUOTING_STYLES = ("double", "backslash", "none")
DEFAULT_TAG_SEPARATOR = "|"

Progress = Callable[[str, int, int], None]
"""A callback that takes a stage name, the completed row count, and the total row count (0 while unknown)."""


def ignore_progress(stage: str, completed_count: int, total_count: int) -> None:
    """Do nothing. This is the default `Progress` callback."""


@dataclass(frozen=True)
class Reading:
    """The options of `read`. Each field has a command-line flag; docs/files.md describes them."""

    columns: Mapping[str, str] = field(default_factory=dict)
    event_types: Mapping[str, str] = field(default_factory=dict)
    attributes: Sequence[str] = ()
    tag_separator: str = DEFAULT_TAG_SEPARATOR
    encoding: str = "utf-8"
    date_order: str | None = None
    time_unit: str | None = None
    time_format: str | None = None
    timezone: str = "UTC"
    verbatim_ids: bool = False
    skip_bad_rows: bool = False
    headers: Mapping[str, Sequence[str]] = field(default_factory=dict)
    delimiter: str | None = None
    quoting: str | None = None
    embeddings: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        parse_ids(self.attributes, "attributes")
        _validate_choice("date order", self.date_order, DATE_ORDERS)
        _validate_choice("time unit", self.time_unit, TIME_UNITS)
        _validate_choice("quoting style", self.quoting, QUOTING_STYLES)
        _validate_timezone(self.timezone)
        for kind, names in self.headers.items():
            _validate_choice("--header input kind", kind, KINDS)
            if isinstance(names, str) or not names or not all(isinstance(name, str) for name in names):
                raise InputError(f"headers[{kind!r}] must be a list of column names, not {names!r:.80}")
        if not isinstance(self.embeddings, (str, os.PathLike, type(None))):
            raise InputError(f"embeddings must be the path of a .npy file, not a {type(self.embeddings).__name__}")
        if not self.tag_separator:
            raise InputError("the tag separator is empty")
        if self.delimiter is not None and (not self.delimiter or set(self.delimiter) & set('"\\\r\n')):
            raise InputError(f"the delimiter {self.delimiter!r} is empty or contains a quote, backslash or line break")
        try:
            "".encode(self.encoding)
        except LookupError:
            raise InputError(f"unknown encoding {self.encoding!r}; common ones are cp1252 and utf-16") from None


def _validate_choice(description: str, value: str | None, choices: Sequence[str]) -> None:
    if value is not None and value not in choices:
        raise InputError(f"unknown {description} {value!r}; {suggest_name(value, choices)}")


def _validate_timezone(name: str) -> None:
    """Raise `InputError` unless `name` is an IANA time zone, in any letter case.

    DuckDB accepts more names and misreads them: it truncates UTC+05:30 to whole hours and resolves BST to Bangladesh.
    """
    if name == "UTC":
        return
    zones = {zone.lower(): zone for zone in zoneinfo.available_timezones()}
    if str(name).lower() in zones:
        return
    matches = get_close_matches(str(name).lower(), zones, n=1, cutoff=0.85)
    if matches and "/" in matches[0]:
        raise InputError(f"unknown time zone {name!r}; did you mean {zones[matches[0]]!r}?")
    raise InputError(f"unknown time zone {name!r}; pass an IANA name, such as Europe/London or Asia/Kolkata")
