"""The items that co-occur in baskets with the request's items, scored as in Solr's `scoreNodes`."""

from typing import ClassVar

import numpy as np

from feedloom.builder.artifact import Artifact
from feedloom.builder.basket_artifact import BasketArtifact
from feedloom.components.context import Context
from feedloom.components.nominations import NO_NOMINATIONS, Nominations
from feedloom.components.nominator import Nominator
from feedloom.components.registry import register_built_in
from feedloom.config import Count
from feedloom.nomination.cart import SampleSize


@register_built_in("bought_together")
class BoughtTogetherNominator(Nominator):
    """Scores the `shortlist` most frequent co-occurring items, and their ties, by TF-IDF.

    The score is `(1 + ln tf) * (1 + ln((n + 1) / (df + 1)))`, where `tf` is the number of shared baskets, `df` the
    number of baskets with the item, and `n` the number of lines in all baskets.
    """

    inline: ClassVar[bool] = True

    shortlist: Count | None = None  # defaults to the request's limit
    sample: SampleSize = 5000
    reason: str = "Often bought together"

    def list_artifacts(self) -> list[Artifact]:
        return [BasketArtifact()]

    def nominate(self, context: Context) -> Nominations:
        baskets = context.baskets
        keys, shared_counts, basket_counts = baskets.count_cooccurrences(context.request.items, self.sample)
        rows = context.catalogue.row_index.find(keys)
        top_counts = context.best(rows, shared_counts, self.shortlist or context.request.limit).scores
        if not len(top_counts):
            return NO_NOMINATIONS
        indices = np.flatnonzero(shared_counts >= top_counts[-1])
        term_frequencies = 1 + np.log(shared_counts[indices])
        inverse_frequencies = 1 + np.log((baskets.line_count + 1) / (basket_counts[indices] + 1.0))
        return context.best(rows[indices], term_frequencies * inverse_frequencies, self.limit)
