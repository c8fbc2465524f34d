"""Popular and new items with the tags that the user's history favours."""

from typing import ClassVar

import numpy as np

from feedloom.components.context import Context
from feedloom.components.nominations import Nominations, pack_top_k
from feedloom.components.nominator import Fanout, Nominator
from feedloom.components.registry import register_built_in
from feedloom.config import Count, Duration
from feedloom.filtering.nominations import PackedNominations
from feedloom.filtering.request_state import REQUEST_STATE, RequestState
from feedloom.filtering.tag_affinity import select_top_tags
from feedloom.index.catalogue_arrays import count_existing
from feedloom.index.popularity import scale_into
from feedloom.kernels.hash_table import create_index_set, find_or_insert
from feedloom.kernels.jit import compile_kernel
from feedloom.kernels.types import FLOAT, FLOAT64_ARRAY, INT, Scores


@register_built_in("tag_affinity")
class TagAffinityNominator(Nominator):
    """Examines the newest `depth` items of each of the user's top `tags`.

    An item's score is the sum of those tags' scores, times `log(1 + popularity) + 1 / (1 + age / typical_age)`.
    """

    inline: ClassVar[bool] = True

    limit: Count = 50
    tags: Fanout = 5
    depth: Fanout = 100
    half_life: Duration | None = None
    reason: str = "On a topic you have engaged with"

    def nominate(self, context: Context) -> Nominations:
        table = context.get_popularity_table(self.half_life or context.profile.long_half_life)
        decay_factor = table.get_decay_factor(context.now)
        packed = _select_items(context.request_state, table.sums, decay_factor, self.tags, self.depth, self.limit)
        return Nominations.from_packed(packed, context.request_state)


@compile_kernel(REQUEST_STATE, FLOAT64_ARRAY, FLOAT, INT, INT, INT, checked=False)
def _select_items(
    request_state: RequestState, popularity_sums: Scores, decay_factor: float, max_tags: int, depth: int, limit: int
) -> PackedNominations:
    eligibility = request_state.eligibility
    tags, tag_scores = select_top_tags(request_state, max_tags)
    capacity = len(tags) * depth + 1
    row_set = create_index_set(capacity)
    rows = np.empty(capacity, np.int32)
    scores = np.zeros(capacity)
    count = 0
    for i, tag in enumerate(tags):
        group = eligibility.group_lists[tag]
        stop = group.start + count_existing(eligibility.items, eligibility.postings, group, eligibility.bounds.now)
        for row in eligibility.postings[max(group.start, stop - depth) : stop]:
            position = find_or_insert(row_set, rows, count, row)
            count += position == count
            scores[position] += tag_scores[i]
    popularity = np.empty(count)
    scale_into(popularity_sums, rows[:count], decay_factor, popularity)
    for i in range(count):
        age = eligibility.bounds.now - eligibility.items[rows[i]].created
        scores[i] *= np.log1p(max(popularity[i], 0.0)) + 1 / (1 + age / request_state.lookup.typical_age)
    return pack_top_k(request_state, rows[:count], scores[:count], 0.0, limit, 0.0)
