"""The requesting user's latest trials, from the documents that every feed reads."""

from typing import NamedTuple

import numpy as np

from feedloom.kernels.arrays import copy_range, view_int64
from feedloom.kernels.jit import compile_kernel
from feedloom.kernels.types import BYTES, FLOAT64_ARRAY, INT, INT64_ARRAY, Floats, Indices, Keys, Mask
from feedloom.storage.attribution import match_trials, merge_impressions, select_positive_events
from feedloom.storage.event_values import Values
from feedloom.storage.feedback_rows import get_slot, unpack_blocks
from feedloom.storage.stamps import ANY_TIME, TIME_SHIFT, get_seconds
from feedloom.storage.weight_table import WEIGHT_TABLE


class RecentTrials(NamedTuple):
    """One entry per trial, oldest first. See `storage.feedback_rows.TRIAL`."""

    keys: Keys
    times: Floats  # Unix seconds
    slots: Indices  # indices into `FeedbackCounts.examination_weights`; below POSITION_COUNT for an impression
    is_engaged: Mask


@compile_kernel(BYTES, BYTES, BYTES, FLOAT64_ARRAY, INT64_ARRAY, WEIGHT_TABLE, INT, checked=False)
def read_recent_trials(
    recent_pages: bytes,
    recent_impressions: bytes,
    events: bytes,
    values: Values,
    codes: Keys,
    table: Floats,
    window_ms: int,
) -> RecentTrials:
    """Decode two fields of the exposure document, and match them with the `events` of the user document."""
    newest_first, _ = unpack_blocks(view_int64(recent_pages))
    served = np.empty((len(newest_first), 3), np.int64)
    for i in range(len(served)):
        copy_range(served[i], 0, newest_first[len(served) - 1 - i], 0, 3)
    pairs = view_int64(recent_impressions)
    impressions = merge_impressions(pairs[:0], pairs, served, window_ms, ANY_TIME)
    start_stamp = served[0, 1] if len(served) else np.iinfo(np.int64).max
    if len(impressions):
        start_stamp = min(start_stamp, impressions[1])
    positive_events = select_positive_events(view_int64(events), values, codes, table, start_stamp >> TIME_SHIFT)
    trials, matches = match_trials(served, impressions, positive_events, window_ms)
    result = RecentTrials(
        np.empty(len(trials), np.int64),
        np.empty(len(trials)),
        np.empty(len(trials), np.int32),
        np.zeros(len(trials), np.bool_),
    )
    for i in range(len(trials)):
        result.keys[i] = trials[i, 0]
        result.times[i] = get_seconds(trials[i, 1])
        result.slots[i] = get_slot(trials[i, 1])
    for index in matches:
        if index >= 0:
            result.is_engaged[index] = True
    return result
