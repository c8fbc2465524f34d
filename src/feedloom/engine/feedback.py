"""Updates feedback documents after impressions or events are written, and erases them."""

import math
from collections.abc import Sequence

import numpy as np

from feedloom.engine.page_records import flush_pending_pages
from feedloom.engine.runtime import Runtime
from feedloom.kernels.arrays import copy_range
from feedloom.kernels.jit import compile_kernel, make_array_type
from feedloom.kernels.types import (
    BOOL,
    INT,
    INT64_ARRAY,
    NO_KEYS,
    STRIDED_INT64_ARRAY,
    Keys,
    Mask,
    Offsets,
    Stamps,
    Words,
)
from feedloom.storage.attribution import (
    TRIAL_TOLERANCE_MS,
    cap_repeats,
    merge_impressions,
    select_positive_events,
    sort_pairs,
    update_engagements,
)
from feedloom.storage.documents import VersionedHash
from feedloom.storage.events import EVENTS_FIELD, get_erasure_time, get_event_values
from feedloom.storage.feedback import (
    ENGAGEMENTS_FIELD,
    IMPRESSIONS_FIELD,
    MAX_RECENT_IMPRESSIONS,
    RECENT_IMPRESSIONS_FIELD,
    FeedbackScope,
    UserFeedback,
)
from feedloom.storage.feedback_rows import TRIAL, FlatPairs
from feedloom.storage.item_totals import ItemTotals, ItemTotalStore
from feedloom.storage.keys import UserDigest, get_partition
from feedloom.storage.moved_events import MOVED_FIELD, find_moved, hash_impressions
from feedloom.storage.stamps import ANY_TIME, TIME_SHIFT
from feedloom.storage.steps import Steps
from feedloom.storage.suspension import is_suspended

_MAX_UNCHECKED_USERS = 16  # in a call with more, a round trip first finds those who have feedback
_MAX_MILLISECONDS = 1 << 42


def record_feedback(
    runtime: Runtime,
    user_digests: Sequence[UserDigest],
    user_indices: Words,
    keys: Keys,
    stamps: Stamps,
    is_impression: Mask,
    now: float,
) -> Steps[None]:
    """Store the impressions among these events, and update the engagements that any of them can change.

    The arrays have one entry per event. The events that are not impressions must have been stored, or undone, already.
    """
    if not runtime.compiled_config.is_attribution_enabled or not len(stamps):
        return
    yield from flush_pending_pages(runtime)
    start_ms = int(stamps.min()) >> TIME_SHIFT
    if start_ms <= (now - runtime.compiled_config.config.retention.get_feedback_seconds()) * 1000:
        indices = np.flatnonzero(is_impression)
        is_impression = is_impression.copy()
        is_impression[indices] = yield from _find_countable(runtime, keys[indices], stamps[indices] >> TIME_SHIFT, now)
    pairs, offsets, present_users = _group_impressions(user_indices, keys, stamps, is_impression, len(user_digests))
    bounds = offsets.tolist()
    users = []
    impressions = {}
    for index in present_users.tolist():
        users.append(user_digests[index])
        if bounds[index] < bounds[index + 1]:
            impressions[users[-1]] = pairs[bounds[index] : bounds[index + 1]]
    if len(user_digests) > _MAX_UNCHECKED_USERS:
        other_users = [user for user in users if user not in impressions]
        users = [*impressions, *(yield from runtime.feedback.select_registered(other_users))]
    end_ms = _MAX_MILLISECONDS if start_ms == ANY_TIME else int(stamps.max()) >> TIME_SHIFT

    def get_items(user: UserDigest) -> Keys:
        return np.unique(keys[user_indices == user_digests.index(user)])

    yield from update_feedback(runtime, users, impressions, start_ms, end_ms, FeedbackScope(get_items, impressions))


@compile_kernel(STRIDED_INT64_ARRAY, STRIDED_INT64_ARRAY, STRIDED_INT64_ARRAY, make_array_type(BOOL), INT)
def _group_impressions(
    user_indices: Words, keys: Keys, stamps: Stamps, is_impression: Mask, user_count: int
) -> tuple[FlatPairs, Offsets, Words]:
    """Return the impressions in order of user, each user's offset and then the end, and the users with any event."""
    offsets = np.zeros(user_count + 2, np.int64)
    is_present = np.zeros(user_count, np.bool_)
    for i, user in enumerate(user_indices):
        offsets[user + 2] += 2 * is_impression[i]
        is_present[user] = True
    present_users = np.empty(user_count, np.int64)
    present_count = 0
    for user in range(user_count):
        offsets[user + 2] += offsets[user + 1]
        present_users[present_count] = user
        present_count += is_present[user]
    pairs = np.empty(offsets[-1], np.int64)
    for i, user in enumerate(user_indices):
        if is_impression[i]:  # a counting sort: this advances each user's start to the next user's
            pairs[offsets[user + 1]] = keys[i]
            pairs[offsets[user + 1] + 1] = stamps[i]
            offsets[user + 1] += 2
    return pairs, offsets[:-1], present_users[:present_count]


def update_feedback(
    runtime: Runtime,
    users: Sequence[UserDigest],
    impressions: dict[UserDigest, FlatPairs],
    start_ms: int = 0,
    end_ms: int = _MAX_MILLISECONDS,
    scope: FeedbackScope | None = None,
) -> Steps[None]:
    """Add the users' `impressions`, and recompute the engagements that a change from `start_ms` to `end_ms` affects."""
    compiled_config = runtime.compiled_config
    window_ms = compiled_config.attribution_window_ms
    # A change affects the trials within one margin of it, and those depend on the pages within another.
    margin_ms = window_ms + TRIAL_TOLERANCE_MS
    partitions: set[int] = set()

    def update_user(feedback: UserFeedback) -> None:
        document = feedback.document
        new_pairs = impressions.get(document.user_digest)
        if new_pairs is None and not (feedback.pages or document.fields):
            return
        served, _ = feedback.unpack_pages()
        pairs = document.get_words(IMPRESSIONS_FIELD)
        if new_pairs is not None:
            if MOVED_FIELD in feedback.user_document.fields:
                is_moved = find_moved(feedback.user_document, hash_impressions(new_pairs[::2], new_pairs[1::2]))
                new_pairs = new_pairs[np.repeat(~is_moved, 2)]
            pairs = merge_impressions(pairs, new_pairs, served, window_ms, get_erasure_time(feedback.user_document))
            pairs = cap_repeats(pairs, TRIAL)
            feedback.replace_rows(IMPRESSIONS_FIELD, pairs)
        events = NO_KEYS if is_suspended(feedback.user_document) else feedback.user_document.get_words(EVENTS_FIELD)
        values = get_event_values(feedback.user_document)
        positive_events = select_positive_events(events, values, *compiled_config.event_weights, start_ms - margin_ms)
        stored = document.get_words(ENGAGEMENTS_FIELD)
        unaffected = NO_KEYS
        if feedback.items is not None:
            positive_events, _ = _partition_pairs(positive_events, feedback.items)
            stored, unaffected = _partition_pairs(stored, feedback.items)
        if len(stored) or len(positive_events):
            time_range = start_ms - margin_ms, end_ms + margin_ms
            engagements = update_engagements(stored, served, pairs, positive_events, window_ms, *time_range)
            if len(unaffected):
                engagements = sort_pairs(np.concatenate([unaffected, engagements]))
            feedback.replace_rows(ENGAGEMENTS_FIELD, engagements)
        if document.is_changed:
            partitions.add(get_partition(document.user_digest))

    page_range = start_ms - 2 * margin_ms, end_ms + 2 * margin_ms
    yield from runtime.feedback.update_users(
        users, update_user, compiled_config.feedback_ttl_seconds, page_range, scope
    )
    runtime.replica.feedback.expect_entries(partitions)


def _partition_pairs(pairs: FlatPairs, items: Keys) -> tuple[FlatPairs, FlatPairs]:
    """Return the `pairs` whose key is in `items`, and the others."""
    is_selected = np.repeat(np.isin(pairs[::2], items), 2)
    return pairs[is_selected], pairs[~is_selected]


def add_recent_impressions(document: VersionedHash, keys: Keys, stamps: Stamps) -> None:
    """Add impressions to the bounded list in the user's exposure `document`."""
    pairs = _merge_recent(document.get_words(RECENT_IMPRESSIONS_FIELD), keys, stamps)
    document.put(RECENT_IMPRESSIONS_FIELD, pairs.tobytes())


@compile_kernel(INT64_ARRAY, INT64_ARRAY, INT64_ARRAY)
def _merge_recent(stored: FlatPairs, keys: Keys, stamps: Stamps) -> FlatPairs:
    """Return the latest MAX_RECENT_IMPRESSIONS distinct pairs among `stored` and (`keys`, `stamps`), sorted."""
    pairs = np.empty(len(stored) + 2 * len(keys), np.int64)
    copy_range(pairs, 0, stored, 0, len(stored))
    for i in range(len(keys)):
        pairs[len(stored) + 2 * i] = keys[i]
        pairs[len(stored) + 2 * i + 1] = stamps[i]
    pairs = sort_pairs(pairs)
    size = 0
    for i in range(0, len(pairs), 2):
        if size == 0 or pairs[i] != pairs[size - 2] or pairs[i + 1] != pairs[size - 1]:
            copy_range(pairs, size, pairs, i, 2)
            size += 2
    return pairs[max(size - 2 * MAX_RECENT_IMPRESSIONS, 0) : size]


def erase_feedback(runtime: Runtime, users: Sequence[UserDigest], until_ms: int = _MAX_MILLISECONDS) -> Steps[None]:
    """Delete the users' pages, impressions and engagements up to `until_ms`, and retract their counts."""
    store = runtime.feedback

    def clear_rows(feedback: UserFeedback) -> None:
        for field in (IMPRESSIONS_FIELD, ENGAGEMENTS_FIELD):
            pairs = feedback.document.get_words(field).reshape(-1, 2)
            feedback.replace_rows(field, pairs[pairs[:, 1] >> TIME_SHIFT > until_ms].ravel())

    for feedback in (yield from store.read_users(users, (0, until_ms), with_events=False)):
        yield from store.pages.delete_pages(feedback.document.user_digest, feedback.pages)
    yield from store.update_users(users, clear_rows, runtime.compiled_config.feedback_ttl_seconds)
    yield from store.delete_empty_users(users)
    runtime.replica.feedback.expect_entries(set(map(get_partition, users)))


def _find_countable(runtime: Runtime, keys: Keys, milliseconds: Words, now: float) -> Steps[Mask]:
    """Return a mask of the impressions that retention allows, and that their item's totals cannot include already."""
    retention = runtime.compiled_config.config.retention
    is_countable: Mask = milliseconds > (now - retention.get_feedback_seconds()) * 1000
    if not is_countable.all():
        old_indices = np.flatnonzero(~is_countable & (milliseconds > (now - (retention.events or math.inf)) * 1000))
        distinct_keys, key_indices = np.unique(keys[old_indices], return_inverse=True)
        totals = yield from ItemTotalStore(runtime.keys).read_totals(distinct_keys.tolist())
        latest_times = np.array([totals.get(key, ItemTotals()).latest_ms for key in distinct_keys.tolist()], np.int64)
        is_countable[old_indices] = milliseconds[old_indices] > latest_times[key_indices]
    return is_countable
