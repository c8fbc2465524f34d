"""The interface of a nominator (a candidate generator), for built-in ones and plug-ins alike."""

from collections.abc import Mapping
from inspect import isgeneratorfunction
from typing import Annotated, ClassVar, NamedTuple

from pydantic import Field

from feedloom.components.base import Component
from feedloom.components.context import Context
from feedloom.components.nominations import Nominations
from feedloom.config import Count, Weight
from feedloom.config.schema import FrequencyCap, Position
from feedloom.config.types import Fraction
from feedloom.kernels.types import Rows
from feedloom.storage.steps import Steps

NominatorResult = Nominations | Mapping[str, float]
Fanout = Annotated[int, Field(ge=1, le=1000)]


class Outcome(NamedTuple):
    """The result of a request, in catalogue rows."""

    nominated: Rows  # by the nominator whose `remember` is called
    ranked: Rows  # the eligible candidates, by descending final score
    served: Rows  # in page order


class Nominator(Component):
    """Retrieves candidates for a request."""

    role: ClassVar[str] = "nominator"

    weight: Weight = 1.0
    limit: Count = 100
    share: Annotated[float, Field(gt=0, le=1e6)] | None = None
    min_share: Fraction | None = None
    slots: list[Position] = Field(default_factory=list)
    frequency_cap: FrequencyCap | None = None
    reason: str = "Recommended for you"

    def nominate(self, context: Context) -> NominatorResult | Steps[NominatorResult]:
        """Return a mapping of item id to score, or `Nominations`. The engine keeps the best `limit` eligible items.

        To read Redis, write a generator that yields a list of command tuples and receives their raw replies.
        """
        raise NotImplementedError

    def remember(self, context: Context, outcome: Outcome) -> bytes:
        """Return the state to store for this user and surface, atomically with the page. Overriding it is optional."""
        raise NotImplementedError

    @property
    def remembers_for(self) -> float:
        """The minimum TTL of the state that `remember` returns, in seconds."""
        return 30 * 86400.0

    @property
    def in_time_order(self) -> bool:
        """Whether `nominate` returns the newest eligible items of some set, without skipping any."""
        return False


def can_find_newest_item(nominator: Nominator) -> bool:
    """Return whether a direct call of `nominate` with a `limit` of 1 returns the nominator's newest eligible item.

    An inherited `in_time_order` does not cover an override of `nominate`, which may drop that item.
    """
    nominate = type(nominator).nominate
    declaring_class = next(base for base in type(nominator).__mro__ if "in_time_order" in vars(base))
    return (
        nominator.in_time_order
        and nominator.inline
        and nominate is getattr(declaring_class, "nominate", None)
        and not isgeneratorfunction(nominate)
    )
