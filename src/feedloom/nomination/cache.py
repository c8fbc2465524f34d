"""Candidates that ranked highly but were not served, nominated again in later requests."""

from typing import ClassVar

from feedloom.components.context import Context
from feedloom.components.nominations import NO_NOMINATIONS, Nominations
from feedloom.components.nominator import Fanout, Nominator, Outcome
from feedloom.components.registry import register_built_in
from feedloom.config import Duration
from feedloom.index.validation import parse_indices
from feedloom.nomination.cache_state import select_entries, update_entries


@register_built_in("cache")
class CacheNominator(Nominator):
    """Stores up to `size` unserved items from the `top` ranked candidates of each request.

    An entry expires after `max_nominations` nominations or `max_age` seconds.
    """

    inline: ClassVar[bool] = True

    top: Fanout = 50
    size: Fanout = 100
    max_nominations: Fanout = 10
    max_age: Duration = 3 * 86400.0
    reason: str = "Picked for you"

    def nominate(self, context: Context) -> Nominations:
        state = context.memory(self.name)
        if not state:
            return NO_NOMINATIONS
        packed = select_entries(context.request_state, state, self.max_age, self.max_nominations, self.limit)
        return Nominations.from_packed(packed, context.request_state)

    def remember(self, context: Context, outcome: Outcome) -> bytes:
        return update_entries(
            context.request_state,
            context.memory(self.name),
            parse_indices(outcome.nominated, "outcome.nominated"),
            parse_indices(outcome.ranked, "outcome.ranked")[: self.top],
            parse_indices(outcome.served, "outcome.served"),
            self.max_age,
            self.max_nominations,
            self.size,
        )

    @property
    def remembers_for(self) -> float:
        return self.max_age
