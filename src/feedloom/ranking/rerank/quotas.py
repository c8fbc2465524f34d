"""Quotas: minimum numbers of a page's items for each of the user's interests, and for nominators with a `min_share`.

An item counts toward every quota that it matches, however it was selected. A quota takes a position only when it is a
whole item behind its rate, or when the page is about to end, so it changes the ranker's order as little as possible.
"""

import math
from typing import Any

import numpy as np

from feedloom.components.candidates import RankMatrix
from feedloom.filtering.interests import compute_interests
from feedloom.filtering.request_state import REQUEST_STATE, RequestState
from feedloom.kernels.jit import compile_kernel, inline_kernel
from feedloom.kernels.top_k import select_top_scores
from feedloom.kernels.types import FLOAT, FLOAT64_ARRAY, INT, INT32_ARRAY, Floats, Groups, Records
from feedloom.ranking.rerank.slots import ALL_SOURCES, find_proposing_source

NO_TAG = -1
_QUOTA_DTYPE = np.dtype(
    [
        ("tag", "i8"),  # a group, or NO_TAG
        ("source_mask", "i8"),  # ALL_SOURCES with a tag
        ("rate", "f8"),  # items per position
        ("required_count", "i8"),  # on the whole page
        ("count", "i8"),  # on the page so far
    ]
)
_ROUNDING_MARGIN = 1e-9


@inline_kernel
def _set_quota(quota: Any, tag: int, source_mask: int, rate: float, limit: int) -> None:
    quota.tag = tag
    quota.source_mask = source_mask
    quota.rate = rate
    quota.required_count = math.floor(rate * limit + 0.5)
    quota.count = 0


@compile_kernel(REQUEST_STATE, FLOAT64_ARRAY, INT32_ARRAY, FLOAT, INT)
def create_quotas(
    request_state: RequestState, min_shares: Floats, declared_tags: Groups, interest_share: float, limit: int
) -> Records:
    """Return the quotas of a page of `limit` items. `min_shares` is by source, or empty."""
    quotas = np.empty(len(min_shares) + limit + 1, _QUOTA_DTYPE)
    quota_count = 0
    for source, min_share in enumerate(min_shares):
        _set_quota(quotas[quota_count], NO_TAG, 1 << source, min_share, limit)
        quota_count += quotas[quota_count].required_count > 0
    if interest_share > 0:
        tags, proportions = compute_interests(request_state, declared_tags)
        remaining_count = math.ceil(interest_share * limit - _ROUNDING_MARGIN) if len(tags) > 1 else 0
        for index in select_top_scores(proportions, request_state.lookup.group_keys, tags, remaining_count):
            quota = quotas[quota_count]
            _set_quota(quota, tags[index], ALL_SOURCES, interest_share * proportions[index], limit)
            quota.required_count = min(quota.required_count, remaining_count)
            remaining_count -= quota.required_count
            quota_count += quota.required_count > 0
    return quotas[:quota_count]


@inline_kernel
def find_due_quota(quotas: Records, position: int, limit: int) -> int:
    """Return the index of the quota that must fill `position` (from 0), or -1."""
    best_index = -1
    max_deficit = -np.inf
    missing_count = 0
    for index, quota in enumerate(quotas):
        if quota.count < quota.required_count:
            missing_count += quota.required_count - quota.count
            deficit = quota.rate * (position + 1) - quota.count
            if deficit > max_deficit:
                best_index = index
                max_deficit = deficit
    return best_index if max_deficit >= 1 - _ROUNDING_MARGIN or missing_count >= limit - position else -1


@inline_kernel
def has_tag(item: Any, memberships: Groups, tag: int) -> bool:
    for offset in range(item.membership_offset, item.membership_offset + item.tag_count):
        if memberships[offset] == tag:
            return True
    return False


@inline_kernel
def count_toward_quotas(
    quotas: Records, item: Any, memberships: Groups, source_ranks: RankMatrix, candidate: int
) -> None:
    """Count the selected `candidate`, whose catalogue record is `item`."""
    for quota in quotas:
        if quota.tag == NO_TAG:
            quota.count += find_proposing_source(source_ranks, candidate, quota.source_mask) >= 0
        else:
            quota.count += has_tag(item, memberships, quota.tag)
