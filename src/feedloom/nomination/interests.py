"""The newest items with the tags that the user declared an interest in."""

from typing import ClassVar

import numpy as np

from feedloom.components.context import Context
from feedloom.components.nominations import NO_NOMINATIONS, Nominations, pack_top_k
from feedloom.components.nominator import Nominator
from feedloom.components.registry import register_built_in
from feedloom.config import Count, Duration
from feedloom.config.types import Fraction
from feedloom.filtering.author_cap import select_newest_with_cap
from feedloom.filtering.nominations import PackedNominations
from feedloom.filtering.request_state import REQUEST_STATE, RequestState
from feedloom.filtering.staleness import compute_stale_time
from feedloom.kernels.hash_table import create_index_set, find_or_insert
from feedloom.kernels.jit import compile_kernel
from feedloom.kernels.types import FLOAT, INT, INT32_ARRAY, Groups

_HALF_SCORE_RANK = 10


@register_built_in("interests")
class InterestsNominator(Nominator):
    """The tags take turns: an item's score falls with its rank in its tag, and recency orders the items of one rank."""

    inline: ClassVar[bool] = True

    per_tag: Count = 50
    max_age: Duration | None = None  # the default scales with the dataset; see `compute_stale_time`
    max_author_share: Fraction | None = None
    reason: str = "Matches your interests"

    def nominate(self, context: Context) -> Nominations:
        tags = context.interests()
        if not tags:
            return NO_NOMINATIONS
        request_state = context.request_state
        if self.max_age is None:
            min_created = compute_stale_time(request_state, context.profile.evidence)
        else:
            min_created = context.now - self.max_age
        groups = context.catalogue.tags(tags)
        per_tag = min(self.per_tag, self.limit)
        packed = interleave_tags(request_state, groups, per_tag, self.limit, min_created, self.max_author_share or 1.0)
        return Nominations.from_packed(packed, request_state)


@compile_kernel(REQUEST_STATE, INT32_ARRAY, INT, INT, FLOAT, FLOAT, checked=False)
def interleave_tags(
    request_state: RequestState, tags: Groups, per_tag: int, limit: int, min_created: float, max_author_share: float
) -> PackedNominations:
    """Return the best `limit` of each tag's newest `per_tag` items. An item with several tags has its best score."""
    depth = min(2 * limit // len(tags) + 1, per_tag)
    while True:
        capacity = min(len(tags) * depth, len(request_state.eligibility.items)) + 1
        row_set = create_index_set(capacity)
        rows = np.empty(capacity, np.int32)
        scores = np.zeros(capacity)
        count = 0
        for i in range(len(tags)):
            newest = select_newest_with_cap(request_state, tags[i : i + 1], depth, min_created, 0.0, max_author_share)
            for rank, row in enumerate(newest.rows):
                position = find_or_insert(row_set, rows, count, row)
                count += position == count
                score = _HALF_SCORE_RANK / (_HALF_SCORE_RANK + rank + 1 - newest.scores[rank])
                scores[position] = max(scores[position], score)
        if count >= limit or depth == per_tag:
            return pack_top_k(request_state, rows[:count], scores[:count], 0.0, limit, 0.0)
        depth = min(4 * depth, per_tag)
