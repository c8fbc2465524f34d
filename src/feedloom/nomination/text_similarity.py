"""Content-based retrieval: items that share rare terms with the request's items, or else the user's recent items."""

from typing import Annotated, ClassVar

from pydantic import Field

from feedloom.builder.artifact import Artifact
from feedloom.builder.text_artifact import TextArtifact
from feedloom.components.context import Context
from feedloom.components.nominations import NO_NOMINATIONS, Nominations
from feedloom.components.nominator import Nominator
from feedloom.components.registry import register_built_in
from feedloom.config import Duration
from feedloom.index.text_index import TEXT_INDEX
from feedloom.kernels.types import NO_ROWS, NO_SCORES
from feedloom.nomination.hybrid_scores import POPULARITY_HALF_LIFE, RETRIEVAL_FACTOR, rescore_nominations
from feedloom.nomination.seeds import select_seeds
from feedloom.nomination.text_search import pack_similar_texts

MAX_RECENT_ITEMS = 50  # searched for seeds, which must have text and a positive weight


@register_built_in("text_similarity")
class TextSimilarityNominator(Nominator):
    """An item's score is the sum of `weight * similarity` over the seeds, times `(1 + user count) ** popularity`."""

    inline: ClassVar[bool] = True

    seeds: Annotated[int, Field(ge=1, le=MAX_RECENT_ITEMS)] = 10
    half_life: Duration = 14 * 86400.0
    popularity: Annotated[float, Field(ge=0, le=10)] = 0.2
    max_postings: Annotated[int, Field(ge=100, le=1_000_000)] = 10_000
    hybrid: bool = False
    reason: str = "On a similar topic"

    def list_artifacts(self) -> list[Artifact]:
        return [TextArtifact()]

    def nominate(self, context: Context) -> Nominations:
        arrays = context.get_artifact(TEXT_INDEX).arrays
        if arrays is None:
            return NO_NOMINATIONS
        rows, weights = select_seeds(context, MAX_RECENT_ITEMS, self.half_life, 0.0)
        prefilter = context.prefilter
        if not len(rows) or (prefilter is not None and not len(prefilter.rows)):
            return NO_NOMINATIONS
        popularity_sums = NO_SCORES
        decay_factor = 0.0
        if self.popularity:
            table = context.get_popularity_table(POPULARITY_HALF_LIFE, people=True)
            popularity_sums = table.sums
            decay_factor = table.get_decay_factor(context.now)
        is_hybrid = self.hybrid and context.catalogue.embeddings is not None
        packed = pack_similar_texts(
            context.request_state,
            arrays,
            rows,
            weights,
            self.seeds,
            self.limit * RETRIEVAL_FACTOR if is_hybrid else self.limit,
            self.max_postings,
            NO_ROWS if prefilter is None else prefilter.rows,
            popularity_sums,
            decay_factor,
            self.popularity,
        )
        nominations = Nominations.from_packed(packed, context.request_state)
        if is_hybrid:
            return rescore_nominations(context, nominations, rows, weights, self.popularity, self.limit)
        return nominations
