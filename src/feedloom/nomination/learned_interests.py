"""The newest items of each tag that recurs in the user's history, so that a minor interest has candidates too."""

from typing import ClassVar

import numpy as np

from feedloom.components.context import Context
from feedloom.components.nominations import Nominations
from feedloom.components.nominator import Fanout, Nominator
from feedloom.components.registry import register_built_in
from feedloom.config import Count
from feedloom.config.types import Fraction
from feedloom.filtering.interests import compute_interests
from feedloom.filtering.nominations import PackedNominations, pack_nominations
from feedloom.filtering.request_state import REQUEST_STATE, RequestState
from feedloom.filtering.staleness import compute_stale_time
from feedloom.kernels.arrays import take_rows
from feedloom.kernels.jit import compile_kernel
from feedloom.kernels.top_k import select_top_scores
from feedloom.kernels.types import FLOAT, INT
from feedloom.nomination.interests import interleave_tags


@register_built_in("learned_interests")
class LearnedInterestsNominator(Nominator):
    """The user's top `tags` take turns, as in `interests`. Stale items are skipped."""

    inline: ClassVar[bool] = True

    limit: Count = 50
    tags: Fanout = 8
    max_author_share: Fraction | None = None
    reason: str = "On a topic you have engaged with"

    def nominate(self, context: Context) -> Nominations:
        request_state = context.request_state
        evidence = context.profile.evidence
        packed = _select_items(request_state, self.tags, self.limit, evidence, self.max_author_share or 1.0)
        return Nominations.from_packed(packed, request_state)


@compile_kernel(REQUEST_STATE, INT, INT, FLOAT, FLOAT, checked=False)
def _select_items(
    request_state: RequestState, max_tags: int, limit: int, evidence: float, max_author_share: float
) -> PackedNominations:
    tags, proportions = compute_interests(request_state, np.empty(0, np.int32))
    if len(tags) == 0:
        return pack_nominations(tags, proportions)
    order = select_top_scores(proportions, request_state.lookup.group_keys, tags, max_tags)
    top_tags, _ = take_rows(tags, proportions, order)
    stale_time = compute_stale_time(request_state, evidence)
    return interleave_tags(request_state, top_tags, limit, limit, stale_time, max_author_share)
