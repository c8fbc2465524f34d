"""The items with the highest decayed popularity."""

from typing import ClassVar, Literal

from feedloom.components.context import Context
from feedloom.components.nominations import Nominations
from feedloom.components.nominator import Nominator
from feedloom.components.registry import register_built_in
from feedloom.config import Duration
from feedloom.config.types import Fraction
from feedloom.filtering.author_cap import cap_first_k


@register_built_in("trending")
class TrendingNominator(Nominator):
    inline: ClassVar[bool] = True

    half_life: Duration | None = None
    count: Literal["events", "people"] = "events"
    max_author_share: Fraction | None = None
    reason: str = "Trending"

    def nominate(self, context: Context) -> Nominations:
        table = context.get_popularity_table(self.half_life, self.count == "people")
        nominations = context.select_most_popular(table, self.limit)
        if self.max_author_share is None:
            return nominations
        rows, sums, _ = table.top_k_cache
        packed = context.pack_nominations(nominations, self.limit)
        factor = table.get_decay_factor(context.now)
        packed = cap_first_k(context.request_state, packed, rows, sums, factor, self.limit, self.max_author_share)
        return Nominations.from_packed(packed, context.request_state)
