"""Rankers that have no options."""

from typing import ClassVar

from feedloom.components.candidates import Candidates
from feedloom.components.context import Context
from feedloom.components.ranking import Ranker
from feedloom.components.registry import register_built_in
from feedloom.kernels.types import Scores


@register_built_in("merged")
class MergedRanker(Ranker):
    """Keeps the merger's order."""

    inline: ClassVar[bool] = True
    can_drop_candidates: ClassVar[bool] = False

    def score(self, context: Context, candidates: Candidates) -> Scores:
        return candidates.merged


@register_built_in("newest")
class NewestRanker(Ranker):
    """The score is the creation time."""

    inline: ClassVar[bool] = True
    can_drop_candidates: ClassVar[bool] = False

    def score(self, context: Context, candidates: Candidates) -> Scores:
        created: Scores = context.catalogue.items["created"][candidates.rows]
        return created
