"""Updates a Predictor's stored lists, by a full rebuild or incrementally for some items.

The sets may change while they are being read. Only pairs that involve a changed item can then be wrong, and those are
recomputed when that item is processed, under a later lease.
"""

import json
from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from feedloom.config.predictors import MatrixSettings
from feedloom.predictor import set_store
from feedloom.predictor.id_store import ItemIdStore, rank_ids
from feedloom.predictor.lease import WriteLease
from feedloom.predictor.list_merge import ScoreTriples, merge_scores, truncate_lists
from feedloom.predictor.list_store import read_lists, write_lists
from feedloom.predictor.types import ITEM_NUMBER_DTYPE, IdRanks, ItemNumbers, SetMembers
from feedloom.similarity.top_k import compute_neighbour_batches
from feedloom.similarity.types import Degrees, IncidenceMatrix, Lengths, NeighbourLists

LIST_BATCH_SIZE = 10_000  # stored lists in memory at a time
SMALL_CHANGE_SIZE = 200  # a change to this many items is incremental, whatever its fraction of all items
MAX_NEW_SCORES_PER_ITEM = 32  # averaged over all items; merging more costs more than a rebuild
MAX_LIST_LENGTH = 2**32


class _RebuildRequired(Exception):
    """An incremental update would be slower than a rebuild, or would not be exact."""


class SimilarityUpdater:
    """Performs one call's update. Each public method acquires the lease, and so may wait for another process."""

    def __init__(self, store: ItemIdStore, matrices: Mapping[str, MatrixSettings], limit: int | None) -> None:
        self._store = store
        self._matrices = dict(sorted(matrices.items()))
        self._limit = limit
        self._max_length = MAX_LIST_LENGTH if limit is None else min(limit, MAX_LIST_LENGTH)
        matrix_settings = {name: matrix.model_dump() for name, matrix in self._matrices.items()}
        self._settings = json.dumps({"limit": limit, "matrices": matrix_settings})

    def rebuild_lists(self) -> None:
        """Recompute every list from the sets."""
        with WriteLease(self._store) as lease:
            self._rebuild_all(lease)
            lease.commit(self._settings, lease.removal_count, self._limit)

    def update_lists(self, item_ids: list[str]) -> None:
        """Update every list that is affected by a change to `item_ids`, or by a pending removal."""
        with WriteLease(self._store) as lease:
            try:
                self._update_incrementally(lease, self._store.get_numbers(item_ids))
            except _RebuildRequired:
                self._rebuild_all(lease)
            lease.commit(self._settings, lease.removal_count, self._limit)

    def enforce_limit(self, limit: int) -> None:
        """Truncate every stored list to `limit` entries."""
        with WriteLease(self._store) as lease:
            settings = json.loads(lease.stored_settings or "null")
            lease.clear_settings()
            for items in _split_into_batches(np.arange(self._store.item_count)):
                stored = read_lists(self._store, items)
                rows = np.flatnonzero(np.diff(stored.offsets) > limit)
                write_lists(lease, items[rows], truncate_lists(stored, rows, min(limit, self._store.item_count)))
            if settings and (settings["limit"] is None or settings["limit"] > limit):
                settings["limit"] = limit
            lease.commit(json.dumps(settings) if settings else "", 0, limit)

    def _rebuild_all(self, lease: WriteLease) -> None:
        if lease.stored_settings != self._settings:
            lease.clear_settings()
        sets_by_matrix = [set_store.read_sets(self._store, name) for name in self._matrices]
        id_order = rank_ids(self._store.read_ids(np.arange(self._store.item_count))).argsort()
        for items, lists in self._compute_lists(sets_by_matrix, id_order, self._limit):
            write_lists(lease, items, lists)

    def _update_incrementally(self, lease: WriteLease, items: ItemNumbers) -> None:
        """Update the lists that `items` and the pending removals affect, or raise `_RebuildRequired`."""
        store = self._store
        if lease.stored_settings != self._settings:
            raise _RebuildRequired
        if lease.removal_count > max(SMALL_CHANGE_SIZE, 4 * store.item_count):
            raise _RebuildRequired
        removals = set_store.read_removals(store, lease.removal_count)
        changed = np.union1d(items, np.array([removal.item for removal in removals], ITEM_NUMBER_DTYPE))
        if not len(changed) or self._limit == 0:
            return
        removal_counts = Counter((removal.matrix, removal.set_id) for removal in removals)
        sets_by_matrix = self._read_affected_sets(changed, removal_counts)
        candidate_counts = sum(_sum_set_sizes(sets, changed) for sets in sets_by_matrix)
        max_new_scores = max(SMALL_CHANGE_SIZE**2, MAX_NEW_SCORES_PER_ITEM * store.item_count)
        if np.minimum(candidate_counts, store.item_count).sum() > max_new_scores:
            raise _RebuildRequired

        # Under the union measure a set's size is in the score of all its pairs, so its members' lists cannot be merged.
        union_members = [
            sets.items
            for matrix, sets in zip(self._matrices.values(), sets_by_matrix, strict=True)
            if matrix.measure == "union"
        ]
        unmergeable = np.setdiff1d(np.concatenate([changed, *union_members]), changed)
        self._check_change_size(unmergeable)
        new_scores = self._rewrite_changed_lists(lease, sets_by_matrix, changed)
        all_members = np.concatenate([sets.items for sets in sets_by_matrix])
        mergeable = np.setdiff1d(all_members, np.concatenate([changed, unmergeable]))
        incomplete = [self._merge_batch(lease, batch, changed, new_scores) for batch in _split_into_batches(mergeable)]
        remaining = np.concatenate([unmergeable, *incomplete])
        if len(remaining):
            sets_by_matrix = self._read_affected_sets(remaining, Counter())
            for batch, lists in self._compute_selected_lists(sets_by_matrix, remaining, self._limit):
                write_lists(lease, batch, lists)

    def _rewrite_changed_lists(
        self, lease: WriteLease, sets_by_matrix: list[SetMembers], changed: ItemNumbers
    ) -> ScoreTriples:
        """Write the lists of the `changed` items. Returns their scores in all other lists, with item numbers as rows.

        Similarity is symmetric, so those are the transpose of the changed items' untruncated lists.
        """
        transposed = []
        for items, lists in self._compute_selected_lists(sets_by_matrix, changed, None):
            write_lists(lease, items, truncate_lists(lists, np.arange(len(items)), self._max_length))
            owners = np.repeat(items, np.diff(lists.offsets))
            transposed.append(ScoreTriples(rows=lists.items, items=owners, scores=lists.scores))
        return ScoreTriples.from_batches(transposed)

    def _merge_batch(
        self, lease: WriteLease, items: ItemNumbers, changed: ItemNumbers, new_scores: ScoreTriples
    ) -> ItemNumbers:
        """Merge `new_scores` into the lists of the sorted `items`. Returns those that must be recomputed instead."""
        new_scores = new_scores.select_entries(np.isin(new_scores.rows, items))
        new_scores = new_scores._replace(rows=np.searchsorted(items, new_scores.rows))
        stored = read_lists(self._store, items)
        result = merge_scores(stored, changed, new_scores, self._max_length, self._get_id_ranks)
        write_lists(lease, items[result.merged_rows], result.lists)
        return items[result.incomplete_rows]

    def _check_change_size(self, items: ItemNumbers) -> None:
        """Raise `_RebuildRequired` if `items` exceed both `SMALL_CHANGE_SIZE` and a quarter of all items."""
        if len(items) > max(SMALL_CHANGE_SIZE, self._store.item_count // 4):
            raise _RebuildRequired

    def _read_affected_sets(self, items: ItemNumbers, removal_counts: Counter[tuple[str, str]]) -> list[SetMembers]:
        """Return, for each matrix, the sets that contain any of `items` or are among `removal_counts`.

        `removal_counts` has the number of pairs removed from each (matrix, set id).
        """
        self._check_change_size(items)
        sets_by_matrix = []
        for name, matrix in self._matrices.items():
            reduced_set_ids = [set_id for matrix_name, set_id in removal_counts if matrix_name == name]
            set_ids = list({*set_store.read_containing_sets(self._store, name, items), *reduced_set_ids})
            sets = set_store.read_sets(self._store, name, set_ids)
            if matrix.max_set_size:
                sizes_before_removal = sets.sizes + [removal_counts[name, set_id] for set_id in set_ids]
                if (sizes_before_removal > matrix.max_set_size).any():
                    raise _RebuildRequired  # an oversize set's partitions depend on the whole matrix
            sets_by_matrix.append(sets)
        return sets_by_matrix

    def _compute_selected_lists(
        self, sets_by_matrix: list[SetMembers], selected: ItemNumbers, limit: int | None
    ) -> Iterator[tuple[ItemNumbers, NeighbourLists]]:
        """Yield batches of the `selected` items and their lists. `sets_by_matrix` has every set that contains one."""
        arrays = [selected, *(sets.items for sets in sets_by_matrix)]
        numbers, local_indices = np.unique(np.concatenate(arrays), return_inverse=True)
        local_selected, *local_members = np.split(local_indices, np.cumsum([len(array) for array in arrays[:-1]]))
        id_order = self._store.get_id_ranks(numbers).argsort()
        degrees = [set_store.read_degrees(self._store, name, numbers[id_order]) for name in self._matrices]
        local_sets = [sets._replace(items=members) for sets, members in zip(sets_by_matrix, local_members, strict=True)]
        for batch, lists in self._compute_lists(local_sets, id_order, limit, local_selected, degrees):
            yield numbers[batch], lists._replace(items=numbers[lists.items])

    def _compute_lists(
        self,
        sets_by_matrix: list[SetMembers],
        id_order: ItemNumbers,
        limit: int | None,
        selected: ItemNumbers | None = None,
        degrees: list[Degrees] | None = None,
    ) -> Iterator[tuple[ItemNumbers, NeighbourLists]]:
        """Yield batches of items and their lists, for the `selected` items or all.

        `id_order` lists all items by ascending id, and `degrees` follow that order. The kernel gets each item's index
        in `id_order`, so that it breaks ties by id.
        """
        index_by_number = id_order.argsort().astype(np.int32)
        number_by_index = id_order.astype(ITEM_NUMBER_DTYPE)
        matrices = [
            make_incidence_matrix(sets._replace(items=index_by_number.take(sets.items)), settings)
            for sets, settings in zip(sets_by_matrix, self._matrices.values(), strict=True)
        ]
        indices = None if selected is None else index_by_number[selected]
        for batch, lists in compute_neighbour_batches(matrices, len(id_order), limit, indices, degrees):
            yield number_by_index[batch], lists._replace(items=number_by_index.take(lists.items))

    def _get_id_ranks(self, items: ItemNumbers) -> IdRanks:
        """Return the id rank of each of `items`, which may repeat."""
        distinct, inverse = np.unique(items, return_inverse=True)
        return self._store.get_id_ranks(distinct)[inverse]


def make_incidence_matrix(sets: SetMembers, settings: MatrixSettings) -> IncidenceMatrix:
    """Return `sets` in coordinate form, numbered in order, with the options of `settings`."""
    set_indices = np.repeat(np.arange(len(sets.sizes), dtype=np.int32), sets.sizes)
    return IncidenceMatrix(sets=set_indices, items=sets.items, **settings.model_dump())


def _sum_set_sizes(sets: SetMembers, items: ItemNumbers) -> Lengths:
    """Return, for each of the sorted `items`, the total size of the `sets` that contain it."""
    is_selected = np.isin(sets.items, items)
    set_sizes = np.repeat(sets.sizes, sets.sizes)[is_selected]
    return np.bincount(np.searchsorted(items, sets.items[is_selected]), set_sizes, len(items)).astype(np.int64)


def _split_into_batches(items: ItemNumbers) -> Iterator[ItemNumbers]:
    return (items[start : start + LIST_BATCH_SIZE] for start in range(0, len(items), LIST_BATCH_SIZE))
