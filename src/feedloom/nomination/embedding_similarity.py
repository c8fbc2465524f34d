"""The items whose embeddings are most similar to those of the request's items, or else of the user's recent items."""

import math
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from feedloom.builder.artifact import Artifact
from feedloom.builder.embedding_artifact import EMBEDDING_INDEX, EmbeddingArtifact, ItemLimit, resolve_exact_limit
from feedloom.builder.text_artifact import TextArtifact
from feedloom.components.context import Context
from feedloom.components.nominations import NO_NOMINATIONS, Nominations
from feedloom.components.nominator import Fanout, Nominator
from feedloom.components.registry import register_built_in
from feedloom.config import Duration
from feedloom.filtering.nominations import ScoredRows, pack_nominations
from feedloom.index.text_index import TEXT_INDEX
from feedloom.kernels.types import Floats
from feedloom.nomination.hybrid_scores import RETRIEVAL_FACTOR, rescore_nominations
from feedloom.nomination.seeds import PositionDecay, select_seeds
lazy from feedloom.index.embedding_kernels import Codes
lazy from feedloom.index.embeddings import EmbeddingTable
lazy from feedloom.nomination.embedding_search import EmbeddingSearch

_RANK_CONSTANT = 10  # the k of reciprocal rank fusion


@register_built_in("embedding_similarity")
class EmbeddingSimilarityNominator(Nominator):
    """The seeds are clustered into at most `queries` vectors. With one, an item's score is its cosine similarity."""

    inline: ClassVar[bool] = True

    seeds: Fanout = 20
    half_life: Duration = 14 * 86400.0
    position_decay: PositionDecay = 0.3
    queries: Annotated[int, Field(ge=1, le=16)] = 3
    min_similarity: Annotated[float, Field(ge=-1, le=1)] | None = None
    max_exact_items: ItemLimit | None = None
    hybrid: bool = False
    popularity: Annotated[float, Field(ge=0, le=10)] = 0.2  # applies only to hybrid scores
    reason: str = "Similar to items you engaged with"

    def list_artifacts(self) -> list[Artifact]:
        artifact = EmbeddingArtifact(max_exact_items=[self.max_exact_items])
        return [artifact, TextArtifact()] if self.hybrid else [artifact]

    def nominate(self, context: Context) -> Nominations:
        table = context.catalogue.embeddings
        if table is None:
            return NO_NOMINATIONS
        seeds, weights = select_seeds(context, self.seeds, self.half_life, self.position_decay)
        queries = table.compute_queries(seeds, weights, self.queries)
        if not len(queries.codes):
            return NO_NOMINATIONS
        is_hybrid = self.hybrid and context.get_artifact(TEXT_INDEX).arrays is not None
        limit = self.limit * RETRIEVAL_FACTOR if is_hybrid else self.limit
        results = self._search_neighbours(context, table, queries.codes, limit)
        if len(results) == 1:
            nominations = Nominations.from_packed(pack_nominations(*results[0]), context.request_state)
        else:
            nominations = context.best(*_fuse_results(results, queries.weights), limit)
        if is_hybrid:
            return rescore_nominations(context, nominations, seeds, weights, self.popularity, self.limit)
        return nominations

    def _search_neighbours(
        self, context: Context, table: EmbeddingTable, queries: Codes, limit: int
    ) -> list[ScoredRows]:
        search = EmbeddingSearch(
            request_state=context.request_state,
            table=table,
            limit=limit,
            min_cosine=-math.inf if self.min_similarity is None else self.min_similarity,
            prefilter=context.prefilter,
        )
        index = context.get_artifact(EMBEDDING_INDEX)
        exact_limit = resolve_exact_limit(self.max_exact_items, table.dimension)
        is_selective = context.prefilter is not None and len(context.prefilter.rows) <= exact_limit
        if index is None or index.table is not table or index.vector_count <= exact_limit or is_selective:
            return search.search_exactly(queries, search.list_rows())
        return search.search_index(queries, index)


def _fuse_results(results: list[ScoredRows], query_weights: Floats) -> ScoredRows:
    """Interleave the queries' results in proportion to `query_weights`. A row has the highest of its scores.

    Cosines alone would give every position to the query with the densest neighbourhood.
    """
    shares = np.maximum(query_weights / query_weights.sum(), 1e-9)
    ranks = np.concatenate(
        [(np.arange(len(result.rows)) + 0.5) / share for result, share in zip(results, shares, strict=True)]
    )
    rows, cosines = map(np.concatenate, zip(*results, strict=True))
    scores = (1 + cosines) / 2 * _RANK_CONSTANT / (_RANK_CONSTANT + ranks)
    order = np.argsort(-scores)
    distinct_rows, indices = np.unique(rows[order], return_index=True)
    return ScoredRows(rows=distinct_rows, scores=scores[order[indices]])
