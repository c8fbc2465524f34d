"""A user's affinity for tags, from their latest items. The tags of disliked items have a negative affinity.

A tag's *lift* is its frequency among the liked items, or among the disliked ones, divided by its frequency in the
catalogue. Its *affinity* is the logarithm of the first lift minus that of the second.
"""

import math
from typing import Any

import numpy as np

from feedloom.filtering.request_state import REQUEST_STATE, RequestState, get_recent_items
from feedloom.kernels.arrays import take_rows
from feedloom.kernels.hash_table import assign_index, create_hash_table, get_value, mix_bits
from feedloom.kernels.jit import compile_kernel, inline_kernel
from feedloom.kernels.top_k import select_top_scores
from feedloom.kernels.types import INT, INT32_ARRAY, Floats, Groups, HashTable, Rows, Scores

MAX_ITEM_COUNT = 50
POSITION_DECAY = 0.1  # the item at index k of the history has the weight 1 / (1 + POSITION_DECAY * k)
PRIOR_WEIGHT = 3.0  # smooths a frequency toward the catalogue's


@inline_kernel
def _compute_lift(weight: Any, total_weight: Any, base_rate: Any) -> Any:
    return (weight / base_rate + PRIOR_WEIGHT) / (total_weight + PRIOR_WEIGHT)


@compile_kernel(REQUEST_STATE)
def _compute_affinities(request_state: RequestState) -> tuple[HashTable, Groups, Floats, Floats]:
    """Return a table from hashed tag to index, and the tag, affinity and frequency among liked items at each index.

    Indices start at 1. Index 0 stands for every tag that is not in the history.
    """
    eligibility = request_state.eligibility
    rows, event_weights = get_recent_items(request_state, MAX_ITEM_COUNT, np.inf)
    capacity = 1
    for row in rows:
        capacity += eligibility.items[row].tag_count
    tag_indices = create_hash_table(2 * capacity)
    tags = np.zeros(capacity, np.int32)
    weights = np.zeros((capacity, 2))  # of liked items, and of disliked ones
    total_weights = np.zeros(2)
    count = 1
    for position, row in enumerate(rows):
        item = eligibility.items[row]
        if not item.tag_count or not event_weights[position]:
            continue
        column = 1 if event_weights[position] < 0 else 0
        weight = 1 / (1 + POSITION_DECAY * position)
        total_weights[column] += weight
        for offset in range(item.membership_offset, item.membership_offset + item.tag_count):
            index = assign_index(tag_indices, mix_bits(eligibility.memberships[offset]), count - 1) + 1
            count += index == count
            tags[index] = eligibility.memberships[offset]
            weights[index, column] += weight
    affinities = np.empty(count)
    frequencies = np.empty(count)
    item_count = max(eligibility.group_lists[0].count, 1)  # group 0 holds all items
    for index in range(count):
        base_rate = max(eligibility.group_lists[tags[index]].count, 1) / item_count
        positive_lift = _compute_lift(weights[index, 0], total_weights[0], base_rate)
        negative_lift = _compute_lift(weights[index, 1], total_weights[1], base_rate)
        affinities[index] = math.log(positive_lift / negative_lift)
        frequencies[index] = weights[index, 0] / (total_weights[0] + PRIOR_WEIGHT)
    return tag_indices, tags[:count], affinities, frequencies


@compile_kernel(REQUEST_STATE, INT32_ARRAY, checked=False)
def score_tag_affinity(request_state: RequestState, rows: Rows) -> Scores:
    """Return the mean affinity of the tags of each of the valid `rows`. It is 0 without tags or without a history."""
    eligibility = request_state.eligibility
    tag_indices, tags, affinities, _ = _compute_affinities(request_state)
    scores = np.zeros(len(rows))
    if len(tags) == 1:
        return scores
    for i, row in enumerate(rows):
        item = eligibility.items[row]
        total = 0.0
        for offset in range(item.membership_offset, item.membership_offset + item.tag_count):
            total += affinities[get_value(tag_indices, mix_bits(eligibility.memberships[offset]))]
        scores[i] = total / max(item.tag_count, 1)
    return scores


@compile_kernel(REQUEST_STATE, INT, checked=False)
def select_top_tags(request_state: RequestState, max_count: int) -> tuple[Groups, Scores]:
    """Return the tags with the largest positive `frequency * affinity`, in descending order, and those products."""
    _, tags, affinities, frequencies = _compute_affinities(request_state)
    scores = np.empty(len(tags))
    count = 0
    for index in range(1, len(tags)):
        tags[count] = tags[index]
        scores[count] = frequencies[index] * affinities[index]
        count += scores[count] > 0
    order = select_top_scores(scores[:count], request_state.lookup.group_keys, tags[:count], max_count)
    return take_rows(tags, scores, order)
