"""A user's interests: the tags that they declared or that recur in their history, with the proportion of each."""

import numpy as np

from feedloom.filtering.request_state import REQUEST_STATE, RequestState
from feedloom.index.history import sum_decayed_weights
from feedloom.kernels.hash_table import create_index_set, find_or_insert
from feedloom.kernels.jit import compile_kernel
from feedloom.kernels.types import INT32_ARRAY, Floats, Groups

_MAX_EVENT_COUNT = 200  # of the user's latest events
_MIN_ITEM_COUNT = 2  # of liked items with a tag, net of disliked ones, for the tag to be an interest
# Weights are in items of the history.
_PRIOR_WEIGHT = 3.0  # belongs to no interest, so that a short history reserves less of the page
_MIN_DECLARED_WEIGHT = 5.0


@compile_kernel(REQUEST_STATE, INT32_ARRAY)
def compute_interests(request_state: RequestState, declared_tags: Groups) -> tuple[Groups, Floats]:
    """Return the user's interests and the proportion of each, which sum to less than 1.

    An item's weight of 1, or -1 if it is disliked, is divided among its tags. The `declared_tags` together weigh as
    much as the history.
    """
    eligibility = request_state.eligibility
    history = request_state.signals.history
    rows, event_weights = sum_decayed_weights(
        history.rows[:_MAX_EVENT_COUNT], history.weights, history.ages, np.inf, _MAX_EVENT_COUNT
    )
    capacity = len(declared_tags) + 1
    for row in rows:
        capacity += eligibility.items[row].tag_count
    tag_set = create_index_set(capacity)
    tags = np.empty(capacity, np.int32)
    weights = np.zeros(capacity)
    item_counts = np.zeros(capacity)
    tag_count = 0
    total_weight = 0.0
    for i, row in enumerate(rows):
        item = eligibility.items[row]
        sign = np.sign(event_weights[i])
        total_weight += sign > 0
        for offset in range(item.membership_offset, item.membership_offset + item.tag_count):
            index = find_or_insert(tag_set, tags, tag_count, eligibility.memberships[offset])
            tag_count += index == tag_count
            weights[index] += sign / item.tag_count
            item_counts[index] += sign

    declared_weight = max(total_weight / max(len(declared_tags), 1), _MIN_DECLARED_WEIGHT)
    for tag in declared_tags:
        if tag >= 0:
            index = find_or_insert(tag_set, tags, tag_count, tag)
            tag_count += index == tag_count
            weights[index] += declared_weight
            item_counts[index] = np.inf
            total_weight += declared_weight

    interest_count = 0
    for index in range(tag_count):
        if item_counts[index] >= _MIN_ITEM_COUNT and weights[index] > 0:
            tags[interest_count] = tags[index]
            weights[interest_count] = weights[index] / (total_weight + _PRIOR_WEIGHT)
            interest_count += 1
    return tags[:interest_count], weights[:interest_count]
