"""Filtered nearest neighbour search: the eligible items that are most similar to each query vector."""

from dataclasses import dataclass

import numpy as np

from feedloom.filtering.eligibility import ELIGIBLE, get_statuses
from feedloom.filtering.nominations import ScoredRows
from feedloom.filtering.prefilter import Prefilter
from feedloom.filtering.request_state import RequestState
from feedloom.filtering.top_k import select_top_k
from feedloom.index.embedding_kernels import Codes, compute_cosines
from feedloom.index.embeddings import EmbeddingTable
from feedloom.kernels.types import Rows
lazy from feedloom.index.embedding_index import EmbeddingIndex

_SURPLUS = 16  # results beyond 1.25 times the limit, for quantisation error and a few ineligible items
_RESULT_GROWTH = 4  # in each retry, the result count grows by this factor, and the probe count by its square root
_MAX_RETRY_COUNT = 3


@dataclass(slots=True, kw_only=True)
class EmbeddingSearch:
    """Each result has at most `limit` eligible rows whose cosine exceeds `min_cosine`, by descending cosine."""

    request_state: RequestState
    table: EmbeddingTable
    limit: int
    min_cosine: float
    prefilter: Prefilter | None

    def list_rows(self) -> Rows:
        """Return the rows that have a vector, without those that the prefilter rules out."""
        if self.prefilter is None:
            return self.table.list_rows()
        rows: Rows = self.prefilter.rows[self.table.checksums[self.prefilter.rows] != 0]
        return rows

    def search_exactly(self, queries: Codes, rows: Rows) -> list[ScoredRows]:
        """Return the result of each query among `rows`, which all have vectors."""
        return [
            select_top_k(self.request_state, rows, cosines, self.min_cosine, self.limit, 0.0)
            for cosines in compute_cosines(self.table.codes, rows, queries)
        ]

    def search_index(self, queries: Codes, index: EmbeddingIndex) -> list[ScoredRows]:
        """Return the approximate result of each query. If too few neighbours are eligible, search exactly."""
        results = []
        for query_index in range(len(queries)):
            result = self._search_indexed_rows(queries[query_index : query_index + 1], index)
            if result is None:
                rows = self.list_rows()
                return self.search_exactly(queries, rows[get_statuses(self.request_state, rows) == ELIGIBLE])
            results.append(result)
        if len(unindexed_rows := index.list_unindexed_rows()):
            return list(map(self._merge_results, results, self.search_exactly(queries, unindexed_rows), strict=True))
        return results

    def _search_indexed_rows(self, query: Codes, index: EmbeddingIndex) -> ScoredRows | None:
        """Widen the search for `query`, of shape (1, dimension), until its result is complete. None if it never is."""
        count = self.limit + self.limit // 4 + _SURPLUS
        probe_count = index.probe_count
        for _ in range(1 + _MAX_RETRY_COUNT):
            rows = index.search_rows(query[0], count, probe_count)
            (cosines,) = compute_cosines(self.table.codes, rows, query)
            result = select_top_k(self.request_state, rows, cosines, self.min_cosine, self.limit, 0.0)
            if len(result.rows) == self.limit or cosines.min(initial=np.inf) <= self.min_cosine:
                return result
            count *= _RESULT_GROWTH
            probe_count *= 2
        return None

    def _merge_results(self, first: ScoredRows, second: ScoredRows) -> ScoredRows:
        rows = np.concatenate([first.rows, second.rows])
        cosines = np.concatenate([first.scores, second.scores])
        return select_top_k(self.request_state, rows, cosines, self.min_cosine, self.limit, 0.0)
