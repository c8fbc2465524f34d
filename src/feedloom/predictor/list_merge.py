"""Merges the new scores of changed items into the stored lists of other items."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedloom.predictor.types import IdRanker, ItemNumbers, ListIndices
from feedloom.similarity.types import Mask, NeighbourLists, Similarities, compute_offsets

type RowScoreKeys = NDArray[np.int64]


class ScoreTriples(NamedTuple):
    """Lists in coordinate form: `items[i]` has `scores[i]` in list `rows[i]`."""

    rows: ListIndices
    items: ItemNumbers
    scores: Similarities

    @classmethod
    def from_lists(cls, lists: NeighbourLists) -> ScoreTriples:
        rows = np.repeat(np.arange(len(lists.offsets) - 1), np.diff(lists.offsets))
        return cls(rows=rows, items=lists.items, scores=lists.scores)

    @classmethod
    def from_batches(cls, batches: Sequence[ScoreTriples]) -> ScoreTriples:
        return cls(
            rows=np.concatenate([batch.rows for batch in batches]),
            items=np.concatenate([batch.items for batch in batches]),
            scores=np.concatenate([batch.scores for batch in batches]),
        )

    def select_entries(self, selector: Mask | NDArray[np.intp]) -> ScoreTriples:
        """Return the triples that a mask or an index array selects."""
        return ScoreTriples(rows=self.rows[selector], items=self.items[selector], scores=self.scores[selector])


class MergeResult(NamedTuple):
    """`lists` has the new list of each of `merged_rows`. `incomplete_rows` must be recomputed from the sets."""

    merged_rows: ListIndices
    lists: NeighbourLists
    incomplete_rows: ListIndices


def merge_scores(
    stored: NeighbourLists, changed_items: ItemNumbers, new_scores: ScoreTriples, limit: int, get_id_ranks: IdRanker
) -> MergeResult:
    """Remove `changed_items` from the `stored` lists, insert `new_scores`, and truncate each list to `limit`.

    The items that rank below a full list's last entry are unknown. A merge is therefore exact only if `limit` entries
    remain at or above that entry; other rows are reported as incomplete. Unaffected rows are left out of the result.
    """
    row_count = len(stored.offsets) - 1
    old_scores = ScoreTriples.from_lists(stored)
    full_rows = np.flatnonzero(np.diff(stored.offsets) >= limit)
    last_entries = old_scores.select_entries(stored.offsets[full_rows + 1] - 1)
    min_scores = np.zeros(row_count, np.float32)
    min_scores[full_rows] = last_entries.scores
    new_scores = new_scores.select_entries(new_scores.scores >= min_scores[new_scores.rows])
    is_stale = np.isin(old_scores.items, changed_items)
    is_affected = np.zeros(row_count, bool)
    is_affected[old_scores.rows[is_stale]] = True
    is_affected[new_scores.rows] = True

    # A copy of each full list's last entry is sorted with the rest, as a sentinel for where the known entries end.
    retained = old_scores.select_entries(is_affected[old_scores.rows] & ~is_stale)
    sentinels = last_entries.select_entries(is_affected[full_rows])
    merged = ScoreTriples.from_batches([retained, new_scores, sentinels])
    is_sentinel = np.arange(len(merged.rows)) >= len(retained.rows) + len(new_scores.rows)
    # Stored entries are already sorted and the sort is stable, so ids are needed only for ties with a new score.
    sort_keys = _make_sort_keys(merged)
    is_tied = np.isin(sort_keys, _make_sort_keys(new_scores))
    id_ranks = np.zeros(len(is_tied), np.int64)
    id_ranks[is_tied] = get_id_ranks(merged.items[is_tied])
    order = np.lexsort((-id_ranks, sort_keys))
    merged = merged.select_entries(order)
    is_sentinel = is_sentinel[order]

    row_offsets = compute_offsets(np.bincount(merged.rows, minlength=row_count))
    is_within_limit = np.arange(len(order)) - row_offsets[merged.rows] < limit
    incomplete_rows = merged.rows[is_sentinel & is_within_limit]
    is_affected[incomplete_rows] = False
    result = merged.select_entries(is_affected[merged.rows] & is_within_limit)
    merged_rows = np.flatnonzero(is_affected)
    offsets = compute_offsets(np.bincount(result.rows, minlength=row_count)[merged_rows])
    lists = NeighbourLists(offsets=offsets, items=result.items, scores=result.scores)
    return MergeResult(merged_rows=merged_rows, lists=lists, incomplete_rows=incomplete_rows)


def truncate_lists(lists: NeighbourLists, rows: ListIndices, limit: int) -> NeighbourLists:
    """Return the first `limit` entries of each of `rows`."""
    lengths = np.minimum(np.diff(lists.offsets)[rows], limit)
    offsets = compute_offsets(lengths)
    indices = np.arange(offsets[-1]) + np.repeat(lists.offsets[rows] - offsets[:-1], lengths)
    return NeighbourLists(offsets=offsets, items=lists.items[indices], scores=lists.scores[indices])


def _make_sort_keys(triples: ScoreTriples) -> RowScoreKeys:
    """Return keys that sort by ascending row, then by descending score."""
    return np.asarray((triples.rows.astype(np.int64) << 32) - triples.scores.view(np.int32))
