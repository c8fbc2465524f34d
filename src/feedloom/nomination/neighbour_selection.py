"""Neighbour aggregation fused with selection, which saves passing the intermediate arrays through Python."""

from typing import Any

import numpy as np

from feedloom.components.nominations import pack_newest, pack_top_k
from feedloom.filtering.nominations import PackedNominations
from feedloom.filtering.request_state import REQUEST_STATE, RequestState, get_author_affinity
from feedloom.index.neighbours import NEIGHBOUR_LISTS, aggregate_neighbours
from feedloom.kernels.jit import compile_kernel
from feedloom.kernels.types import FLOAT, FLOAT64_ARRAY, INT, INT32_ARRAY, Rows, Scores


@compile_kernel(REQUEST_STATE, NEIGHBOUR_LISTS, INT32_ARRAY, FLOAT64_ARRAY, INT, INT, checked=False)
def pack_similar_items(
    request_state: RequestState, lists: Any, seeds: Rows, weights: Scores, neighbour_count: int, limit: int
) -> PackedNominations:
    """Return the best `limit` eligible neighbours of `seeds`, among those with a positive score."""
    rows, scores = aggregate_neighbours(lists, seeds, weights, neighbour_count, seeds[:0])
    return pack_top_k(request_state, rows, scores, 0.0, limit, 0.0)


@compile_kernel(REQUEST_STATE, NEIGHBOUR_LISTS, FLOAT, INT, INT, INT, INT, checked=False)
def pack_similar_author_items(
    request_state: RequestState,
    lists: Any,
    half_life: float,
    seed_count: int,
    neighbour_count: int,
    per_author_limit: int,
    limit: int,
) -> PackedNominations:
    """Return the newest `limit` eligible items of the neighbours of the user's top `seed_count` authors.

    The neighbours' scores are the boosts. Authors in the user's history whose affinity is not positive are excluded.
    """
    known_authors, affinities, positive_count = get_author_affinity(request_state, half_life)
    seeds = known_authors[:seed_count]
    authors, boosts = aggregate_neighbours(lists, seeds, affinities, neighbour_count, known_authors[positive_count:])
    return pack_newest(request_state, authors, boosts, per_author_limit, limit, -np.inf, 0.0)
