"""The newest items of authors whose audience overlaps that of the user's top authors."""

from typing import ClassVar

from feedloom.builder.artifact import Artifact
from feedloom.builder.neighbour_indexes import AuthorNeighbours
from feedloom.components.context import AFFINITY_HALF_LIFE, Context
from feedloom.components.nominations import NO_NOMINATIONS, Nominations
from feedloom.components.nominator import Fanout, Nominator
from feedloom.components.registry import register_built_in
from feedloom.config import Count, Duration
from feedloom.filtering.request_state import get_top_authors
from feedloom.index.neighbours import AUTHOR_INDEX
from feedloom.nomination.neighbour_selection import pack_similar_author_items
from feedloom.storage.steps import Steps


@register_built_in("similar_author")
class SimilarAuthorNominator(Nominator):
    """An author's boost is the sum of `affinity * similarity`. Authors that the user dislikes are excluded."""

    inline: ClassVar[bool] = True

    authors: Fanout = 10
    similar: Fanout = 5
    per_author: Count = 5
    half_life: Duration = AFFINITY_HALF_LIFE
    reason: str = "From an author like those you enjoy"

    def list_artifacts(self) -> list[Artifact]:
        return [AuthorNeighbours(max_length=self.similar)]

    def nominate(self, context: Context) -> Steps[Nominations]:
        seeds = get_top_authors(context.request_state, self.half_life, self.authors)
        if not len(seeds):
            return NO_NOMINATIONS
        cache = yield from context.neighbours(AUTHOR_INDEX, seeds)
        packed = pack_similar_author_items(
            context.request_state, cache.lists, self.half_life, len(seeds), self.similar, self.per_author, self.limit
        )
        return Nominations.from_packed(packed, context.request_state)
