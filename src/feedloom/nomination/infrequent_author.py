"""The newest item of each followed author who seldom posts, which frequent authors would otherwise displace."""

from typing import ClassVar

import numpy as np

from feedloom.components.context import Context
from feedloom.components.nominations import Nominations
from feedloom.components.nominator import Nominator
from feedloom.components.registry import register_built_in
from feedloom.config import Count, Duration
from feedloom.filtering.newest import select_newest
from feedloom.filtering.nominations import PackedNominations, pack_nominations
from feedloom.filtering.request_state import REQUEST_STATE, RequestState, find_followed_authors
from feedloom.index.catalogue_arrays import count_existing
from feedloom.kernels.jit import compile_kernel
from feedloom.kernels.types import FLOAT, INT


@register_built_in("infrequent_author")
class InfrequentAuthorNominator(Nominator):
    """An author is infrequent with at most `max_items` items in the last `max_age`. Those with fewer come first."""

    inline: ClassVar[bool] = True

    limit: Count = 3
    max_items: Count = 5
    max_age: Duration = 7 * 86400.0
    reason: str = "From someone you follow"

    def nominate(self, context: Context) -> Nominations:
        packed = _select_items(context.request_state, context.now - self.max_age, self.max_items, self.limit)
        return Nominations.from_packed(packed, context.request_state)


@compile_kernel(REQUEST_STATE, FLOAT, INT, INT, checked=False)
def _select_items(request_state: RequestState, min_created: float, max_items: int, limit: int) -> PackedNominations:
    eligibility = request_state.eligibility
    items = eligibility.items
    postings = eligibility.postings
    now = eligibility.bounds.now
    authors = find_followed_authors(request_state)
    boosts = np.empty(len(authors))
    # `select_newest` divides a boost by at most this, so a boost of its -n-th power ranks by the item count n first.
    max_age_penalty = 1 + (now - min_created) / request_state.lookup.typical_age
    count = 0
    for author in authors:
        if author < 0:
            continue
        group_list = eligibility.group_lists[author]
        stop = group_list.start + count_existing(items, postings, group_list, now)
        item_count = 0
        for index in range(stop - 1, max(stop - max_items - 1, group_list.start) - 1, -1):
            if items[postings[index]].created < min_created:
                break
            item_count += 1
        if 0 < item_count <= max_items:
            authors[count] = author
            boosts[count] = max_age_penalty ** (1.0 - item_count)
            count += 1
    rows, scores = select_newest(request_state, authors[:count], boosts[:count], 1, limit, min_created, 0.0)
    return pack_nominations(rows, scores)
