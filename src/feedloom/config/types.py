"""The base of all settings, and the value types that they share."""

import re
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer

_SECONDS_PER_UNIT = {"w": 604800.0, "d": 86400.0, "h": 3600.0, "m": 60.0, "s": 1.0, "ms": 0.001}
_DURATION_PATTERN = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(ms|[smhdw])\s*")


class Settings(BaseModel):
    """Typed, immutable options. An unknown key is an error, and so is a value of the wrong type."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


def _parse_duration(value: object) -> object:
    if not isinstance(value, str):
        return value
    if match := _DURATION_PATTERN.fullmatch(value):
        return float(match[1]) * _SECONDS_PER_UNIT[match[2]]
    raise ValueError(f'{value!r} is not a duration; write a number and one of ms, s, m, h, d, w, as in "6h"')


def format_duration(seconds: float) -> str | float:
    """Return `seconds` as text in the largest unit, up to days, that divides it exactly; otherwise unchanged."""
    for unit, unit_seconds in _SECONDS_PER_UNIT.items():
        if unit != "w" and round(seconds / unit_seconds) * unit_seconds == seconds:
            return f"{round(seconds / unit_seconds)}{unit}"
    return seconds


Duration = Annotated[
    float, Field(gt=0, le=1e10), BeforeValidator(_parse_duration), PlainSerializer(format_duration, when_used="json")
]
"""Seconds. In TOML, a number of seconds or text such as "30m", "6h" or "2d"."""

Weight = Annotated[float, Field(ge=0, le=1e6)]
Fraction = Annotated[float, Field(gt=0, le=1)]
Count = Annotated[int, Field(ge=1, le=100_000)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")]
