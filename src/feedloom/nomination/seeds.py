"""The weighted seed items from which collaborative filtering starts."""

from typing import Annotated

import numpy as np
from pydantic import Field

from feedloom.components.context import Context
from feedloom.components.nominations import NO_NOMINATIONS, Nominations
from feedloom.filtering.request_state import REQUEST_STATE, RequestState, get_recent_items
from feedloom.kernels.jit import compile_kernel
from feedloom.kernels.types import FLOAT, INT, Rows, Scores
from feedloom.nomination.neighbour_selection import pack_similar_items
from feedloom.storage.steps import Steps

PositionDecay = Annotated[float, Field(ge=0, le=100)]


def select_seeds(context: Context, count: int, half_life: float, position_decay: float) -> tuple[Rows, Scores]:
    """Return the request's items with weight 1, or else the user's latest `count` items, newest first.

    The weight of the item at index k is the decayed sum of its event weights, divided by `1 + position_decay * k`.
    """
    if len(context.items):
        return context.items, np.ones(len(context.items))
    return _weight_recent_items(context.request_state, count, half_life, position_decay)


def nominate_neighbours(
    context: Context, artifact: str, seeds: Rows, weights: Scores, max_length: int, limit: int
) -> Steps[Nominations]:
    """Select the items with the largest positive sums of `weight * score` in the seeds' lists of `artifact`."""
    if not len(seeds):
        return NO_NOMINATIONS
    cache = yield from context.neighbours(artifact, seeds)
    packed = pack_similar_items(context.request_state, cache.lists, seeds, weights, max_length, limit)
    return Nominations.from_packed(packed, context.request_state)


@compile_kernel(REQUEST_STATE, INT, FLOAT, FLOAT, checked=False)
def _weight_recent_items(
    request_state: RequestState, count: int, half_life: float, position_decay: float
) -> tuple[Rows, Scores]:
    rows, weights = get_recent_items(request_state, count, half_life)
    for position in range(len(weights)):
        weights[position] /= 1 + position_decay * position
    return rows, weights
