"""The items that occur in the most baskets."""

from typing import ClassVar

from feedloom.builder.artifact import Artifact
from feedloom.builder.basket_artifact import BasketArtifact
from feedloom.components.context import Context
from feedloom.components.nominations import Nominations
from feedloom.components.nominator import Nominator
from feedloom.components.registry import register_built_in


@register_built_in("best_sellers")
class BestSellersNominator(Nominator):
    inline: ClassVar[bool] = True

    reason: str = "Best seller"

    def list_artifacts(self) -> list[Artifact]:
        return [BasketArtifact()]

    def nominate(self, context: Context) -> Nominations:
        keys, basket_counts = context.baskets.best_sellers()
        return context.best(context.catalogue.row_index.find(keys), basket_counts, self.limit, above=0.0)
