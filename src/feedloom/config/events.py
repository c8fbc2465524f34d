"""The settings of an event type: a bare weight, or a table."""

from itertools import pairwise
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, TypeAdapter, model_validator

from feedloom.config.types import Settings

RATING = "rating"  # the built-in type whose value is a number of stars
MAX_POINT_COUNT = 64
MAX_WEIGHT = 1e6

_SignedWeight = Annotated[float, Field(ge=-MAX_WEIGHT, le=MAX_WEIGHT, strict=True, allow_inf_nan=False)]
_Point = Annotated[list[Annotated[float, Field(ge=-1e100, le=1e100)]], Field(min_length=2, max_length=2)]
_WEIGHT_ADAPTER = TypeAdapter[float](_SignedWeight)


class EventSettings(Settings):
    """`weights_by_value` holds (value, weight) points, which are interpolated linearly and clamped.

    `weight` applies to an event that has no value, and to every event if there are no points.
    """

    weight: _SignedWeight = 0.0
    once: bool | None = None  # None is true if there are points
    weights_by_value: Annotated[list[_Point], Field(max_length=MAX_POINT_COUNT)] = Field(default_factory=list)

    @model_validator(mode="after")
    def _check_points(self) -> Self:
        if not self.weights_by_value and "weight" not in self.model_fields_set:
            raise ValueError("give weight, weights_by_value or both")
        for (previous, _), (value, _) in pairwise(self.weights_by_value):
            if value <= previous:
                raise ValueError(f"the values in weights_by_value must ascend, but {value:g} follows {previous:g}")
        for _, weight in self.weights_by_value:
            if abs(weight) > MAX_WEIGHT:
                raise ValueError(f"the weights in weights_by_value must be within ±{MAX_WEIGHT:g}, not {weight:g}")
        return self

    @property
    def is_counted_once(self) -> bool:
        return bool(self.weights_by_value) if self.once is None else self.once

    @property
    def max_weight(self) -> float:
        """The largest weight that an event of this type can have."""
        return max([self.weight, *(weight for _, weight in self.weights_by_value)])


def parse_event_weight(entry: Any) -> float | EventSettings:
    """Validate an entry of `[events]`. Unlike a union's validator, this reports the errors of one form only."""
    if isinstance(entry, (dict, EventSettings)):
        return EventSettings.model_validate(entry)
    return _WEIGHT_ADAPTER.validate_python(entry)


def get_event_settings(entry: float | EventSettings) -> EventSettings:
    """Return an entry of `[events]` in its table form."""
    return entry if isinstance(entry, EventSettings) else EventSettings(weight=entry)


EventWeight = Annotated[float | EventSettings, BeforeValidator(parse_event_weight)]
