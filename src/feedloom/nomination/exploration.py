"""New items that have not had their first impressions."""

from typing import ClassVar

import numpy as np
from numba import types

from feedloom.components.base import FeedbackReads
from feedloom.components.context import Context
from feedloom.components.nominations import NO_NOMINATIONS, Nominations, pack_top_k
from feedloom.components.nominator import Nominator
from feedloom.components.registry import register_built_in
from feedloom.config import Count, Duration
from feedloom.filtering.nominations import PackedNominations
from feedloom.filtering.request_state import REQUEST_STATE, RequestState
from feedloom.index.catalogue_arrays import count_existing
from feedloom.index.feedback_counts import IMPRESSION_COLUMN, TRIAL_COLUMN, ItemCounts
from feedloom.kernels.hash_table import create_hash_table, get_value, mix_bits, set_value
from feedloom.kernels.jit import compile_kernel
from feedloom.kernels.types import FLOAT, INT

_MAX_SCANNED_ITEMS = 100_000
_MIN_REMAINING_FRACTION = 0.01  # of `max_age`; it bounds the score of an item whose window is ending


@register_built_in("exploration")
class ExplorationNominator(Nominator):
    """Nominates items younger than `max_age` that have fewer than `min_impressions`, the most urgent first.

    An item's score is its missing impressions over the time that it has left, divided by the number of its author's
    waiting items. On a surface without impressions, a served item counts as one.
    """

    inline: ClassVar[bool] = True
    reads_feedback: ClassVar[FeedbackReads] = FeedbackReads.IMMEDIATE

    limit: Count = 5
    min_impressions: Count = 20
    max_age: Duration = 86400.0
    reason: str = "New"

    def nominate(self, context: Context) -> Nominations:
        if context.feedback is None:
            return NO_NOMINATIONS
        limit = max(self.limit, len(self.slots))
        packed = _select_items(
            context.request_state, context.feedback.counts, self.min_impressions, self.max_age, limit
        )
        return Nominations.from_packed(packed, context.request_state)


@compile_kernel(REQUEST_STATE, types.int64[:, ::1], INT, FLOAT, INT, checked=False)
def _select_items(
    request_state: RequestState, counts: ItemCounts, min_impressions: int, max_age: float, limit: int
) -> PackedNominations:
    items = request_state.eligibility.items
    postings = request_state.eligibility.postings
    now = request_state.eligibility.bounds.now
    all_items = request_state.eligibility.group_lists[0]
    stop = all_items.start + count_existing(items, postings, all_items, now)
    start = max(all_items.start + count_existing(items, postings, all_items, now - max_age), stop - _MAX_SCANNED_ITEMS)
    rows = np.empty(stop - start, np.int32)
    scores = np.empty(stop - start)
    waiting_count = 0
    for row in postings[start:stop]:
        missing_count = min_impressions - max(counts[row, TRIAL_COLUMN], counts[row, IMPRESSION_COLUMN])
        if missing_count > 0 and items[row].original < 0:  # a repost is not new content
            remaining_fraction = max(1 - (now - items[row].created) / max_age, _MIN_REMAINING_FRACTION)
            rows[waiting_count] = row
            scores[waiting_count] = missing_count / min_impressions / remaining_fraction
            waiting_count += 1
    author_counts = create_hash_table(waiting_count)
    for row in rows[:waiting_count]:
        author_key = mix_bits(items[row].author)
        set_value(author_counts, author_key, get_value(author_counts, author_key) + 1)
    for i, row in enumerate(rows[:waiting_count]):
        if items[row].author >= 0:
            scores[i] /= get_value(author_counts, mix_bits(items[row].author))
    return pack_top_k(request_state, rows[:waiting_count], scores[:waiting_count], 0.0, limit, 0.0)
