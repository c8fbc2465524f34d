"""The newest items."""

import math
from typing import ClassVar

from feedloom.components.context import Context
from feedloom.components.nominations import Nominations
from feedloom.components.nominator import Nominator
from feedloom.components.registry import register_built_in
from feedloom.config import Duration
from feedloom.config.types import Fraction
from feedloom.filtering.author_cap import pack_newest_with_cap
from feedloom.filtering.prefilter import Prefilter
from feedloom.index.catalogue_arrays import ALL_ITEMS_GROUP
from feedloom.kernels.types import Groups

_SKIPPED_ROWS_PER_GROUP = 64  # merging one more group costs as much as skipping this many rows


@register_built_in("fresh")
class FreshNominator(Nominator):
    inline: ClassVar[bool] = True

    max_age: Duration | None = None
    max_author_share: Fraction | None = None
    reason: str = "New"

    def nominate(self, context: Context) -> Nominations:
        groups = (
            ALL_ITEMS_GROUP if context.prefilter is None else _select_groups(context, context.prefilter, self.limit)
        )
        if self.max_author_share is None:
            return context.newest(groups, self.limit, max_age=self.max_age)
        min_created = context.now - (self.max_age or math.inf)
        packed = pack_newest_with_cap(
            context.request_state, groups, self.limit, min_created, 0.0, self.max_author_share
        )
        return Nominations.from_packed(packed, context.request_state)

    @property
    def in_time_order(self) -> bool:
        return self.max_author_share is None


def _select_groups(context: Context, prefilter: Prefilter, limit: int) -> Groups:
    """Return the groups of `prefilter`, or the group of all items if a scan of that is cheaper."""
    expected_scan_length = len(context.catalogue.items) * min(limit / max(len(prefilter.rows), 1), 1)
    return (
        prefilter.groups if len(prefilter.groups) * _SKIPPED_ROWS_PER_GROUP < expected_scan_length else ALL_ITEMS_GROUP
    )
