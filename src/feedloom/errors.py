"""Public exceptions, and helpers for error messages."""

import re
from collections.abc import Iterable
from difflib import get_close_matches


class FeedloomError(Exception):
    """The base of every feedloom error."""


class ConfigError(FeedloomError):
    """A configuration is invalid. The message lists every error with its TOML path."""


class InputError(FeedloomError):
    """An argument or record is invalid. Nothing from the call was written.

    For an error in a batch, `record` is the record's index and `field` is the name of the invalid field.
    """

    def __init__(self, message: str, field: str | None = None, record: int | None = None) -> None:
        super().__init__(message)
        self.field = field
        self.record = record

    def with_location(self, location: str, record: int | None = None) -> InputError:
        """Return this error prefixed with a record's `location`. The message must start with the field name."""
        return InputError(f"{location}: {self}", re.split(r"\W", str(self), maxsplit=1)[0], record)


class StorageError(FeedloomError):
    """Redis could not be reached, refused a command, or holds data that this version cannot read."""


def format_value(value: object, max_length: int = 80) -> str:
    """Return `repr(value)`, truncated to `max_length`, for an error message."""
    try:
        return repr(value)[:max_length]
    except ValueError:  # `value` is or contains an integer over `sys.get_int_max_str_digits()`
        return f"<{type(value).__name__} with too many digits>"


def suggest_name(name: object, valid_names: Iterable[str]) -> str:
    """Return an error message suffix with the closest match to `name`, or else all `valid_names`."""
    names = sorted(set(valid_names))
    if nearest := get_close_matches(name[:200] if isinstance(name, str) else format_value(name), names, n=1):
        return f"did you mean {nearest[0]!r}?"
    return f"choose from {', '.join(names)}" if names else "none is defined"
