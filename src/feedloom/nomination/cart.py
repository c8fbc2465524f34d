"""The other items of the baskets that overlap the request's items (the cart)."""

from typing import Annotated, ClassVar

from pydantic import Field

from feedloom.builder.artifact import Artifact
from feedloom.builder.basket_artifact import BasketArtifact
from feedloom.components.context import Context
from feedloom.components.nominations import Nominations
from feedloom.components.nominator import Nominator
from feedloom.components.registry import register_built_in

SampleSize = Annotated[int, Field(ge=1, le=10_000_000)]
Power = Annotated[float, Field(ge=0, le=10)]
_DEFAULT_BACKOFF_SAMPLE = 2000
_DEFAULT_STRICT_SAMPLE = 10_000  # larger, because plain counts are expected to be exact


@register_built_in("cart")
class CartNominator(Nominator):
    """Without `backoff`, an item's score is the number of baskets that contain it and the entire cart.

    With it, a basket of m items that contains n cart items adds `n ** overlap_power / m ** size_power`.
    """

    inline: ClassVar[bool] = True

    backoff: bool = True
    overlap_power: Power = 5.0
    size_power: Power = 1.5
    sample: SampleSize | None = None
    reason: str = "Goes with what is in your cart"

    def list_artifacts(self) -> list[Artifact]:
        return [BasketArtifact()]

    def nominate(self, context: Context) -> Nominations:
        cart = context.request.items
        baskets = context.baskets
        sample = self.sample or (_DEFAULT_BACKOFF_SAMPLE if self.backoff else _DEFAULT_STRICT_SAMPLE)
        if self.backoff:
            counts = baskets.count_cooccurrences(cart, sample, overlap=self.overlap_power, size=self.size_power)
        else:
            counts = baskets.count_cooccurrences(cart, sample, whole=True)
        return context.best(context.catalogue.row_index.find(counts.keys), counts.shared, self.limit)
