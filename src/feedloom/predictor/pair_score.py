"""Computes one matrix's measure of two items from the current sets, without the stored lists."""

import numpy as np

from feedloom.config.predictors import MatrixSettings
from feedloom.predictor import set_store
from feedloom.predictor.id_store import ItemIdStore
from feedloom.predictor.types import SetMembers
from feedloom.predictor.update import make_incidence_matrix
from feedloom.similarity.top_k import compute_neighbour_batches
from feedloom.similarity.types import Lengths


def score_pair(store: ItemIdStore, matrix: str, settings: MatrixSettings, first_id: str, second_id: str) -> float:
    """Return the measure of two items, ignoring `weight` and `max_set_size`. It is 0 if either is unknown."""
    pair = np.concatenate([store.get_numbers([first_id]), store.get_numbers([second_id])])
    if len(pair) < 2:
        return 0.0
    first_sets = set(set_store.read_containing_sets(store, matrix, pair[:1]))
    second_sets = set(set_store.read_containing_sets(store, matrix, pair[1:]))
    common_sets = set_store.read_sets(store, matrix, first_sets & second_sets)
    if first_id == second_id:
        return _compute_self_similarity(settings, common_sets.sizes[common_sets.sizes > 0])
    items, indices = np.unique(np.concatenate([pair, common_sets.items]), return_inverse=True)
    degrees = np.zeros(len(items), np.int32)
    degrees[indices[0]] = len(first_sets)
    degrees[indices[1]] = len(second_sets)
    incidence = make_incidence_matrix(SetMembers(sizes=common_sets.sizes, items=indices[2:]), settings)
    incidence = incidence._replace(weight=1.0, max_set_size=None)
    [(_, neighbours)] = compute_neighbour_batches([incidence], len(items), None, indices[:1], [degrees])
    return float(neighbours.scores[neighbours.items == indices[1]].sum())


def _compute_self_similarity(settings: MatrixSettings, set_sizes: Lengths) -> float:
    """Return the measure of an item with itself, which the kernel never computes, from the sizes of its sets."""
    if len(set_sizes) < settings.min_common:
        return 0.0
    if settings.measure == "union":
        return float((1 / set_sizes).sum())
    numerator = len(set_sizes) * (2 if settings.measure == "sorensen" else 1)
    return numerator / (numerator + settings.shrink)
