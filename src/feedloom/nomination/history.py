"""The user's own items again, by frequency and recency, as for "buy again"."""

from typing import ClassVar

import numpy as np
from pydantic import Field

from feedloom.components.context import Context
from feedloom.components.nominations import Nominations
from feedloom.components.nominator import Nominator
from feedloom.components.registry import register_built_in
from feedloom.config import Duration
from feedloom.index.history import MAX_CLOCK_SKEW, sum_decayed_weights
from feedloom.kernels.types import Rows, Scores
from feedloom.storage.events import get_event_pairs
from feedloom.storage.stamps import TIME_SHIFT, TYPE_MASK, TYPE_SHIFT, UNDONE, compute_type_code


@register_built_in("history")
class HistoryNominator(Nominator):
    """Scores an item by the sum of `2 ** (-age / half_life)` over the user's events of `types` on it.

    The engine exempts these items from a surface's `repeats = false`, for nominators of this kind only.
    """

    inline: ClassVar[bool] = True

    types: list[str] = Field(default=["purchase"], min_length=1)
    half_life: Duration = 90 * 86400.0
    reason: str = "From your history"

    def nominate(self, context: Context) -> Nominations:
        return context.best(*self.score_items(context), self.limit)

    def score_items(self, context: Context) -> tuple[Rows, Scores]:
        """Return the distinct rows of the user's events of `types`, eligible or not, and their scores."""
        keys, stamps = get_event_pairs(context.user_document)[::-1].T
        ages = context.now - (stamps >> TIME_SHIFT) / 1000
        is_selected = np.isin(stamps >> TYPE_SHIFT & TYPE_MASK, [compute_type_code(name) for name in self.types])
        is_selected &= (stamps & UNDONE == 0) & (ages >= -MAX_CLOCK_SKEW)
        rows = context.catalogue.row_index.find(keys[is_selected])
        ages = np.maximum(ages[is_selected], 0.0)
        return sum_decayed_weights(rows, np.ones(len(rows)), ages, self.half_life, len(rows))
