"""The newest items of the authors that the user has engaged with."""

from typing import ClassVar

import numpy as np

from feedloom.components.context import AFFINITY_HALF_LIFE, Context
from feedloom.components.nominations import Nominations, pack_newest
from feedloom.components.nominator import Fanout, Nominator
from feedloom.components.registry import register_built_in
from feedloom.config import Count, Duration
from feedloom.filtering.nominations import PackedNominations
from feedloom.filtering.request_state import REQUEST_STATE, RequestState, get_author_affinity
from feedloom.kernels.jit import compile_kernel
from feedloom.kernels.types import FLOAT, INT


@register_built_in("interacted_author")
class InteractedAuthorNominator(Nominator):
    inline: ClassVar[bool] = True

    authors: Fanout = 20
    per_author: Count = 5
    half_life: Duration = AFFINITY_HALF_LIFE
    reason: str = "From an author you have engaged with"

    def nominate(self, context: Context) -> Nominations:
        packed = _select_items(context.request_state, self.half_life, self.authors, self.per_author, self.limit)
        return Nominations.from_packed(packed, context.request_state)


@compile_kernel(REQUEST_STATE, FLOAT, INT, INT, INT, checked=False)
def _select_items(
    request_state: RequestState, half_life: float, max_authors: int, per_author_limit: int, limit: int
) -> PackedNominations:
    authors, affinities, positive_count = get_author_affinity(request_state, half_life)
    count = min(positive_count, max_authors)
    return pack_newest(request_state, authors[:count], affinities[:count], per_author_limit, limit, -np.inf, 0.0)
