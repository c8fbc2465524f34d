"""The items that other users engaged with soon after the request's items, or else after the user's latest items."""

from typing import ClassVar

import numpy as np

from feedloom.builder.artifact import Artifact
from feedloom.builder.neighbour_indexes import NextItems
from feedloom.components.context import Context
from feedloom.components.nominations import Nominations
from feedloom.components.nominator import Fanout, Nominator
from feedloom.components.registry import register_built_in
from feedloom.filtering.request_state import REQUEST_STATE, RequestState, get_recent_items
from feedloom.index.neighbours import NEXT_INDEX
from feedloom.kernels.jit import compile_kernel
from feedloom.kernels.types import INT, Rows, Scores
from feedloom.nomination.seeds import nominate_neighbours
from feedloom.storage.steps import Steps

_NO_DECAY_HALF_LIFE = 1e10


@register_built_in("next_item")
class NextItemNominator(Nominator):
    """The user's k-th latest item has a seed weight of 1 / k."""

    inline: ClassVar[bool] = True

    seeds: Fanout = 10
    neighbours: Fanout = 50
    reason: str = "People often go on to this"

    def list_artifacts(self) -> list[Artifact]:
        return [NextItems(max_length=self.neighbours)]

    def nominate(self, context: Context) -> Steps[Nominations]:
        if len(context.items):
            seeds = context.items
            weights = np.ones(len(seeds))
        else:
            seeds, weights = _weight_latest_items(context.request_state, self.seeds)
        return (yield from nominate_neighbours(context, NEXT_INDEX, seeds, weights, self.neighbours, self.limit))


@compile_kernel(REQUEST_STATE, INT, checked=False)
def _weight_latest_items(request_state: RequestState, count: int) -> tuple[Rows, Scores]:
    """Return the user's latest `count` items and their seed weights, which are negative for disliked items."""
    rows, weights = get_recent_items(request_state, count, _NO_DECAY_HALF_LIFE)
    for index in range(len(weights)):
        weights[index] = np.sign(weights[index]) / (index + 1)
    return rows, weights
