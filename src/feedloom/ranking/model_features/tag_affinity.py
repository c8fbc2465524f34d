"""How the candidate's tags and author match the user's history."""

import math

import numpy as np

from feedloom.components.candidates import Candidates
from feedloom.components.context import Context
from feedloom.filtering.tag_affinity import score_tag_affinity
from feedloom.index.catalogue_arrays import GROUP_ARRAY, ITEM_ARRAY
from feedloom.kernels.hash_table import assign_index, create_hash_table, get_value, mix_bits
from feedloom.kernels.jit import compile_kernel
from feedloom.kernels.types import FLOAT64_ARRAY, INT32_ARRAY, WRITABLE_INT32_ARRAY, Floats, Groups, Records, Rows
from feedloom.ranking.model_features.base import Columns, FeatureGroup

_MAX_EVENT_COUNT = 200
_HALF_WEIGHT_INDEX = 10  # the event at this index in the history weighs half as much as the latest
_PRIOR_WEIGHT = 2  # smooths the user's frequency of a tag toward the catalogue's


class TagAffinityFeatures(FeatureGroup):
    """A tag's lift is its recency-weighted frequency in the history, divided by its frequency in the catalogue."""

    names = ("tags", "tags_lift", "tags_rarest", "tags_last", "author_last")

    def compute_columns(self, context: Context, candidates: Candidates) -> Columns:
        catalogue = context.catalogue
        history = context.history
        mean_frequencies, mean_lifts, max_lifts, last_item_similarities, has_last_author = _compute_tag_affinity(
            catalogue.items,
            catalogue.group_lists,
            catalogue.memberships,
            candidates.rows,
            history.rows[:_MAX_EVENT_COUNT],
            history.weights,
        )
        return {
            "tags": mean_frequencies,
            "tags_lift": mean_lifts,
            "tags_rarest": max_lifts,
            "tags_last": last_item_similarities,  # the Jaccard index with the tags of the latest item
            "author_last": has_last_author,
        }


class SignedTagAffinityFeatures(FeatureGroup):
    """The mean affinity of the candidate's tags, which is negative for the tags of disliked items."""

    names = ("tag_affinity",)

    def compute_columns(self, context: Context, candidates: Candidates) -> Columns:
        return {"tag_affinity": score_tag_affinity(context.request_state, candidates.rows)}


@compile_kernel(ITEM_ARRAY, GROUP_ARRAY, WRITABLE_INT32_ARRAY, INT32_ARRAY, INT32_ARRAY, FLOAT64_ARRAY, checked=False)
def _compute_tag_affinity(
    items: Records, group_lists: Records, memberships: Groups, rows: Rows, history_rows: Rows, event_weights: Floats
) -> tuple[Floats, Floats, Floats, Floats, Floats]:
    """Return the five columns of `TagAffinityFeatures`, each with one value for each of `rows`."""
    capacity = 0
    for row in history_rows:
        capacity += items[row].tag_count
    # The table maps a tag to its index from 1. Index 0 stands for every tag that is not in the history.
    tag_indices = create_hash_table(2 * capacity)
    tag_weights = np.zeros(capacity + 1)
    is_on_last_item = np.zeros(capacity + 1)
    distinct_count = 0
    total_weight = 0.0
    for event_index, row in enumerate(history_rows):
        item = items[row]
        weight = _HALF_WEIGHT_INDEX / (_HALF_WEIGHT_INDEX + event_index)
        total_weight += weight
        for membership in range(item.membership_offset, item.membership_offset + item.tag_count):
            tag_index = assign_index(tag_indices, mix_bits(memberships[membership]), distinct_count) + 1
            distinct_count = max(distinct_count, tag_index)
            tag_weights[tag_index] += weight if event_weights[event_index] > 0 else -weight
            if event_index == 0:
                is_on_last_item[tag_index] += 1

    mean_frequencies = np.empty(len(rows))
    mean_lifts = np.empty(len(rows))
    max_lifts = np.zeros(len(rows))
    last_item_similarities = np.full(len(rows), math.nan)
    has_last_author = np.zeros(len(rows))
    for index, row in enumerate(rows):
        item = items[row]
        tag_count = np.int64(item.tag_count) if distinct_count else 0
        weight_sum = 0.0
        lift_sum = 0.0
        common_count = 0.0
        for membership in range(item.membership_offset, item.membership_offset + tag_count):
            tag = memberships[membership]
            tag_index = get_value(tag_indices, mix_bits(tag))
            base_rate = group_lists[tag].count / group_lists[0].count  # group 0 holds all items
            lift = (tag_weights[tag_index] + _PRIOR_WEIGHT * base_rate) / ((total_weight + _PRIOR_WEIGHT) * base_rate)
            weight_sum += tag_weights[tag_index]
            lift_sum += lift
            common_count += is_on_last_item[tag_index]
            max_lifts[index] = max(max_lifts[index], lift)
        mean_frequencies[index] = weight_sum / (total_weight * tag_count)
        mean_lifts[index] = lift_sum / tag_count
        if len(history_rows):
            last_item = items[history_rows[0]]
            last_item_similarities[index] = common_count / (tag_count + last_item.tag_count - common_count)
            has_last_author[index] = 0 <= item.author == last_item.author
    return mean_frequencies, mean_lifts, max_lifts, last_item_similarities, has_last_author
