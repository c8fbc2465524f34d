"""Item kNN: the stored neighbours of the request's items, or else of the user's recent items."""

from typing import ClassVar

from feedloom.builder.artifact import Artifact
from feedloom.builder.neighbour_indexes import ItemNeighbours
from feedloom.components.context import Context
from feedloom.components.nominations import Nominations
from feedloom.components.nominator import Fanout, Nominator
from feedloom.components.registry import register_built_in
from feedloom.config import Count, Duration
from feedloom.index.neighbours import ITEM_INDEX
from feedloom.nomination.seeds import PositionDecay, nominate_neighbours, select_seeds
from feedloom.storage.steps import Steps


@register_built_in("item_similarity")
class ItemSimilarityNominator(Nominator):
    """An item's score is the sum of `weight * similarity` over the seeds."""

    inline: ClassVar[bool] = True

    limit: Count = 300
    seeds: Fanout = 20
    neighbours: Fanout = 50
    half_life: Duration = 14 * 86400.0
    position_decay: PositionDecay = 0.0
    reason: str = "Similar to items you engaged with"

    def list_artifacts(self) -> list[Artifact]:
        return [ItemNeighbours(max_length=self.neighbours)]

    def nominate(self, context: Context) -> Steps[Nominations]:
        seeds, weights = select_seeds(context, self.seeds, self.half_life, self.position_decay)
        return (yield from nominate_neighbours(context, ITEM_INDEX, seeds, weights, self.neighbours, self.limit))
