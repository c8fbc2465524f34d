"""A Predictor's read-only queries."""

from typing import Any

import numpy as np

from feedloom.predictor import list_store, set_store
from feedloom.predictor.aggregation import rank_by_total_score
from feedloom.predictor.arguments import Pagination, SetBoost
from feedloom.predictor.id_store import ItemIdStore
from feedloom.predictor.types import ItemNumbers, Totals
from feedloom.similarity.types import Similarities


def find_similar_items(store: ItemIdStore, item_id: str, excluded_ids: list[str], pagination: Pagination) -> list[Any]:
    """Return a page of an item's stored list, after removing `excluded_ids`."""
    items, scores = list_store.read_entries(store, store.get_numbers([item_id]))
    if excluded_ids:
        is_allowed = ~np.isin(items, store.get_numbers(excluded_ids))
        items = items[is_allowed]
        scores = scores[is_allowed]
    return _make_page(store, items, scores, pagination)


def predict_items(
    store: ItemIdStore,
    source: tuple[str, str] | list[str],
    boosts: list[SetBoost],
    excluded_ids: list[str],
    allowed_ids: list[str] | None,
    pagination: Pagination,
) -> list[Any]:
    """Return a page of items, ranked by the sum of their `boosts` and of their scores in the input items' lists.

    `source` gives the input items, as a (matrix, set id) tuple or a list of item ids. They are never returned.
    `allowed_ids` restricts the result unless it is None.
    """
    if pagination.stop == pagination.start:
        return []
    if isinstance(source, tuple):
        input_items, items, scores = list_store.read_set_entries(store, *source)
    else:
        input_items = store.get_numbers(source)
        items, scores = list_store.read_entries(store, input_items)
    for boost in boosts:
        boosted = set_store.read_members(store, boost.matrix, boost.set_ids)
        items = np.concatenate([items, boosted])
        scores = np.concatenate([scores, np.full(len(boosted), boost.weight, np.float32)])
    if allowed_ids is not None:
        is_allowed = np.isin(items, store.get_numbers(allowed_ids))
        items = items[is_allowed]
        scores = scores[is_allowed]
    excluded = input_items
    if excluded_ids:
        excluded = np.concatenate([input_items, store.get_numbers(excluded_ids)])
    items, totals = rank_by_total_score(items, scores, excluded, pagination.stop, store.get_id_ranks)
    return _make_page(store, items, totals, pagination)


def find_related_items(store: ItemIdStore, item_id: str, matrices: list[str]) -> list[str]:
    """Return the sorted ids of the other items that share a set with `item_id` in any of `matrices`."""
    item = store.get_numbers([item_id])
    members = [
        set_store.read_members(store, matrix, set_store.read_containing_sets(store, matrix, item))
        for matrix in matrices
    ]
    return sorted(store.get_ids(np.setdiff1d(np.concatenate(members), item)))


def find_containing_sets(store: ItemIdStore, item_id: str, matrices: list[str]) -> list[str]:
    """Return the sorted, distinct ids of the sets that contain `item_id` in any of `matrices`."""
    item = store.get_numbers([item_id])
    return sorted({set_id for matrix in matrices for set_id in set_store.read_containing_sets(store, matrix, item)})


def _make_page(
    store: ItemIdStore, items: ItemNumbers, scores: Similarities | Totals, pagination: Pagination
) -> list[Any]:
    """Return the requested slice of a ranking, as ids or as (id, score) pairs."""
    page = slice(pagination.start, pagination.stop)
    ids = store.get_ids(items[page])
    if pagination.with_scores:
        return list(zip(ids, scores[page].tolist(), strict=True))
    return ids
