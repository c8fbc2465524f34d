"""The validated arguments of a request."""

import math
from collections.abc import Sequence

from feedloom.config.conditions import Condition
from feedloom.config.schema import Boost
from feedloom.kernels.types import NO_KEYS, Keys
from feedloom.records import Attributes


class Request:
    """The arguments of `feed`, `rank` or `why`. The class attributes are the defaults."""

    limit: int = 20
    peek: bool = False
    location: tuple[float, float] | None = None
    max_distance: float | None = None
    items: Keys = NO_KEYS
    excluded: Keys = NO_KEYS  # includes `items`
    has_filters: bool = False  # whether any of the next four is set
    tags: Sequence[str] = ()
    exclude_tags: Sequence[str] = ()
    where: Sequence[Condition] = ()
    min_created: float = -math.inf  # the first float after `since`
    request_attributes: Attributes | None = None
    interests: list[str] | None = None
    weights: dict[str, float] | None = None
    pins: dict[str, int] | None = None
    boosts: list[Boost] | None = None
    supplied: dict[str, float] | None = None  # the candidates passed to `rank`, and their scores
    shown: Keys = NO_KEYS  # from the cursor
    rejected: Keys = NO_KEYS  # from the cursor: items that filters or rules dropped on earlier pages
    before: tuple[float, int] = (math.inf, 0)  # from a chronological cursor: (creation time, key)
    variant: str | None = None  # replaces the user's assigned variant
    request_id: str | None = None

    def __init__(self, user: str | None, surface: str) -> None:
        self.user = user
        self.surface = surface
