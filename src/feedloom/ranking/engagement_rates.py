"""Ranking by engagement rates, with Thompson sampling. See docs/feedback.md.

Each rate is a lift: engaged trials over the number expected from the site's rate and the trials' positions. With a
gamma prior on a Poisson count, the smoothed lift is `(engaged + strength) / (expected + strength / prior)`.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import types

from feedloom.components.context import Context
from feedloom.filtering.request_state import REQUEST_STATE, RequestState
from feedloom.index.catalogue_arrays import count_existing
from feedloom.index.feedback_counts import (
    ENGAGED_COLUMN,
    EXAMINATION_COLUMN,
    EXAMINATION_SCALE,
    SURPLUS_COLUMN,
    TRIAL_COLUMN,
    FeedbackCounts,
    ItemCounts,
)
from feedloom.kernels.hash_table import assign_index, create_hash_table, find_indices, get_value, mix_bits
from feedloom.kernels.jit import compile_kernel, inline_kernel
from feedloom.kernels.types import (
    FLOAT,
    FLOAT64_ARRAY,
    INT,
    INT32_ARRAY,
    INT64_ARRAY,
    Floats,
    HashTable,
    Indices,
    Keys,
    Mask,
    Rows,
    Scores,
    Words,
)
from feedloom.ranking.features import exponentiate_score
from feedloom.storage.keys import to_key

_MIN_ENGAGED_TRIALS = 10  # with fewer on the whole site, its rate is unknown
_HALF_CONFIDENCE_ENGAGED_TRIALS = 200
# The strengths of the priors, in engagements:
_ITEM_STRENGTH = 2.0
_AUTHOR_STRENGTH = 3.0
_USER_STRENGTH = 5.0
_USER_TAG_STRENGTH = 2.0
_USER_AUTHOR_STRENGTH = 6.0
_AUTHOR_SAMPLE_SIZE = 10  # the number of an author's newest items that give their lift
_SAMPLING_SCALE = 0.25  # of the posterior's deviation; a page has many positions, so a full one explores too much
_AGE_EXPONENT = 0.2
_ITEM_COUNTS = types.int64[:, ::1]


class _UserLifts(NamedTuple):
    """The log lifts of one user's tags and authors, relative to that user's own rate."""

    indices: HashTable  # by mixed group: the index in `log_lifts`, plus 1
    log_lifts: Floats


def compute_confidence(feedback: FeedbackCounts | None) -> float:
    """Return how reliable the site's rates are, from 0 for a site without enough engaged trials, to 1."""
    engaged_count = 0 if feedback is None else feedback.totals[1]
    if engaged_count < _MIN_ENGAGED_TRIALS:
        return 0.0
    return engaged_count / (engaged_count + _HALF_CONFIDENCE_ENGAGED_TRIALS)


def apply_engagement_rates(
    context: Context, rows: Rows, scores: Scores, confidence: float, rate_weight: float, sampling_weight: float
) -> Scores:
    """Return the blend's positive `scores` of `rows` times their sampled lifts. `confidence` must be positive."""
    feedback = context.feedback
    assert feedback is not None
    trial_count, engaged_count = feedback.totals
    unit_rate = engaged_count / max(trial_count, engaged_count) / EXAMINATION_SCALE
    trials = context.get_recent_trials()
    return _compute_scores(
        context.request_state,
        feedback.counts,
        feedback.examination_weights,
        unit_rate,
        trials.keys,
        trials.slots,
        trials.is_engaged,
        rows,
        scores,
        confidence * min(rate_weight, 1.0) * _AGE_EXPONENT,
        rate_weight,
        confidence * sampling_weight * _SAMPLING_SCALE,
        to_key(context.user_document.user_digest),
    )


@inline_kernel
def _get_examinations(counts: Any, row: Any) -> Any:
    """A reinstated user's trials are counted only by the next build, so erasing them before it can leave a deficit."""
    return max(counts[row, EXAMINATION_COLUMN], 0)


@inline_kernel
def _get_engagements(counts: Any, row: Any) -> Any:
    """Undoing an engagement that was not counted, as of the item's former author, leaves a deficit until a build."""
    return max(counts[row, ENGAGED_COLUMN], 0)


@inline_kernel
def _estimate_author_lift(eligibility: Any, counts: Any, unit_rate: Any, row: Any) -> Any:
    """Return the smoothed lift of the newest other items of the author of `row`, or 1 if it has no author."""
    author = eligibility.items[row].author
    if author < 0:
        return 1.0
    group_list = eligibility.group_lists[author]
    stop = group_list.start + count_existing(
        eligibility.items, eligibility.postings, group_list, eligibility.bounds.now
    )
    engaged = 0
    examinations = 0
    for other_row in eligibility.postings[max(group_list.start, stop - _AUTHOR_SAMPLE_SIZE) : stop]:
        if other_row != row:
            engaged += counts[other_row, ENGAGED_COLUMN] - counts[other_row, SURPLUS_COLUMN]
            examinations += _get_examinations(counts, other_row)
    return (max(engaged, 0) + _AUTHOR_STRENGTH) / (examinations * unit_rate + _AUTHOR_STRENGTH)


@inline_kernel
def _estimate_item_lift(counts: Any, unit_rate: Any, row: Any, prior: Any) -> Any:
    """Return the posterior mean of the lift of `row`, given that its prior mean is `prior`."""
    expected = _get_examinations(counts, row) * unit_rate
    return (_get_engagements(counts, row) + _ITEM_STRENGTH) / (expected + _ITEM_STRENGTH / prior)


@inline_kernel
def _sample_log_ratio(shape: Any, seed: Any) -> Any:
    """Return the log of a gamma variate over its mean, by the Wilson-Hilferty approximation. `seed` is well mixed."""
    uniform_sum = 0
    for shift in range(0, 64, 16):
        uniform_sum += (seed >> shift) & 0xFFFF
    normal = (uniform_sum / 0xFFFF - 2) * math.sqrt(3)  # four uniform variates have variance 1/3
    variance = 1 / (9 * shape)
    return 3 * math.log(1 - variance + normal * math.sqrt(variance))


@compile_kernel(REQUEST_STATE, _ITEM_COUNTS, INT64_ARRAY, FLOAT, INT64_ARRAY, INT32_ARRAY, types.boolean[::1])
def _estimate_user_lifts(
    request_state: RequestState,
    counts: ItemCounts,
    examination_weights: Words,
    unit_rate: float,
    trial_keys: Keys,
    trial_slots: Indices,
    is_engaged: Mask,
) -> _UserLifts:
    """Compare the user's engagements with those that the items' own lifts predict, for each tag and author."""
    items = request_state.eligibility.items
    memberships = request_state.eligibility.memberships
    trial_rows = find_indices(request_state.lookup.row_table, trial_keys)
    capacity = 1
    for row in trial_rows:
        if row >= 0:
            capacity += items[row].tag_count + 1
    indices = create_hash_table(capacity)
    engaged = np.zeros(capacity)
    expected = np.zeros(capacity)
    strengths = np.empty(capacity)
    group_count = 0
    total_engaged = 0.0
    total_expected = 0.0
    for trial, row in enumerate(trial_rows):
        if row < 0:
            continue
        item = items[row]
        probability = examination_weights[trial_slots[trial]] * unit_rate
        probability *= _estimate_item_lift(counts, unit_rate, row, 1.0)
        total_engaged += is_engaged[trial]
        total_expected += probability
        for tag in range(-1 if item.author >= 0 else 0, item.tag_count):  # -1 stands for the author
            group = item.author if tag < 0 else memberships[item.membership_offset + tag]
            index = assign_index(indices, mix_bits(group), group_count)
            group_count = max(group_count, index + 1)
            engaged[index] += is_engaged[trial]
            expected[index] += probability
            strengths[index] = _USER_AUTHOR_STRENGTH if tag < 0 else _USER_TAG_STRENGTH
    user_lift = (total_engaged + _USER_STRENGTH) / (total_expected + _USER_STRENGTH)
    log_lifts = np.zeros(group_count + 1)  # index 0 is for a group without trials
    for index in range(group_count):
        strength = strengths[index]
        log_lifts[index + 1] = math.log((engaged[index] + strength) / (expected[index] * user_lift + strength))
    return _UserLifts(indices, log_lifts)


@inline_kernel
def _get_user_log_lift(user_lifts: Any, memberships: Any, item: Any) -> Any:
    """Return the user's log lift for the author of `item`, plus the mean of those for its tags."""
    log_lift = 0.0
    for offset in range(item.membership_offset, item.membership_offset + item.tag_count):
        log_lift += user_lifts.log_lifts[get_value(user_lifts.indices, mix_bits(memberships[offset]))] / item.tag_count
    if item.author >= 0:
        log_lift += user_lifts.log_lifts[get_value(user_lifts.indices, mix_bits(item.author))]
    return log_lift


@compile_kernel(
    REQUEST_STATE,
    _ITEM_COUNTS,
    INT64_ARRAY,
    FLOAT,
    INT64_ARRAY,
    INT32_ARRAY,
    types.boolean[::1],
    INT32_ARRAY,
    FLOAT64_ARRAY,
    FLOAT,
    FLOAT,
    FLOAT,
    INT,
    checked=False,
)
def _compute_scores(
    request_state: RequestState,
    counts: ItemCounts,
    examination_weights: Words,
    unit_rate: float,
    trial_keys: Keys,
    trial_slots: Indices,
    is_engaged: Mask,
    rows: Rows,
    blend_scores: Scores,
    age_exponent: float,
    rate_weight: float,
    sampling_scale: float,
    user_key: int,
) -> Scores:
    """Return the final scores. `unit_rate` is the expected number of engagements for one unit of examination.

    A sample depends only on the user, the item and the item's trial count, so equal state gives equal pages.
    """
    eligibility = request_state.eligibility
    user_lifts = _estimate_user_lifts(
        request_state, counts, examination_weights, unit_rate, trial_keys, trial_slots, is_engaged
    )
    scores = np.empty(len(rows))
    for i, row in enumerate(rows):
        item = eligibility.items[row]
        author_lift = _estimate_author_lift(eligibility, counts, unit_rate, row)
        log_lift = math.log(_estimate_item_lift(counts, unit_rate, row, author_lift))
        log_lift += _get_user_log_lift(user_lifts, eligibility.memberships, item)
        seed = mix_bits(user_key ^ mix_bits(item.key + counts[row, TRIAL_COLUMN]))
        deviation = _sample_log_ratio(_get_engagements(counts, row) + _ITEM_STRENGTH, seed)
        # A rate is an average over the item's life, so an older item's overstates its present appeal.
        log_age = math.log(1 + max(eligibility.bounds.now - item.created, 0.0) / request_state.lookup.typical_age)
        scores[i] = exponentiate_score(
            math.log(blend_scores[i]) + rate_weight * log_lift + sampling_scale * deviation - age_exponent * log_age
        )
    return scores
