"""Joins each served item with the impressions and events that are attributed to it.

The join runs when the data is read, so its result does not depend on the order in which the data arrived.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from feedloom.engine.page_records import flush_pending_pages
from feedloom.engine.runtime import Runtime
from feedloom.kernels.types import Indices, Keys, Mask, Words
from feedloom.storage.attribution import PAGE_TOLERANCE_MS, find_latest_rows, select_positive_events
from feedloom.storage.events import EVENTS_FIELD, get_event_values
from feedloom.storage.feedback import IMPRESSIONS_FIELD, UserFeedback
from feedloom.storage.feedback_rows import FORCED, LAYOUT_ID_MASK, POSITION_MASK, SLOT_SHIFT, FlatPairs, RowTable
from feedloom.storage.keys import PARTITION_COUNT, UserDigest, to_key
from feedloom.storage.migration import prepare_read
from feedloom.storage.pages import PageLayout
from feedloom.storage.stamps import COUNTED, TIME_SHIFT, TYPE_MASK, TYPE_SHIFT
from feedloom.storage.steps import OFFLOAD_TO_THREAD, Steps
from feedloom.storage.suspension import is_suspended


class AttributedRows(NamedTuple):
    """The served items of a batch of users. The arrays from `user_indices` to `is_engaged` have one entry for each."""

    users: list[UserDigest]
    layouts: dict[int, PageLayout]  # by id
    user_indices: Words
    keys: Keys
    times_ms: Words  # of the page
    layout_ids: Words
    sources: Indices  # into the layout's sources
    positions: Words  # from 1
    is_forced: Mask
    impression_counts: Words
    is_engaged: Mask  # whether it got an event of positive weight
    event_indices: Indices  # for each attributed event: its served item
    event_type_codes: Words


def scan_attributed_rows(
    runtime: Runtime, visit: Callable[[AttributedRows], None], start_ms: float = -math.inf, end_ms: float = math.inf
) -> Steps[None]:
    """Call `visit` with batches of users who are not suspended. Only rows from `start_ms` to `end_ms` are complete."""
    yield OFFLOAD_TO_THREAD
    yield from prepare_read(runtime.keys)
    yield from flush_pending_pages(runtime)
    store = runtime.feedback
    margin_ms = runtime.compiled_config.attribution_window_ms + PAGE_TOLERANCE_MS  # other pages compete for the events
    for partition in range(PARTITION_COUNT):

        def join_batch(users: list[UserFeedback], partition: int = partition) -> Steps[None]:
            if users := [feedback for feedback in users if feedback.pages and not is_suspended(feedback.user_document)]:
                layouts = yield from store.pages.read_layouts(
                    partition
                )  # after the pages, so that it has all of theirs
                visit(join_feedback(runtime, users, layouts))

        yield from store.scan_users(partition, join_batch, (start_ms - margin_ms, end_ms + margin_ms))


def join_feedback(runtime: Runtime, users: Sequence[UserFeedback], layouts: dict[int, PageLayout]) -> AttributedRows:
    """Return the served items of `users`, who must not be empty."""
    compiled_config = runtime.compiled_config
    user_keys = np.array([to_key(feedback.document.user_digest) for feedback in users], np.int64)
    served_tables, source_lists = zip(*(feedback.unpack_pages() for feedback in users), strict=True)
    served: RowTable = np.concatenate(served_tables)
    user_indices = np.repeat(np.arange(len(users)), [len(table) for table in served_tables])
    item_keys = served[:, 0].copy()
    served[:, 0] ^= user_keys[user_indices]  # so that one join matches both the user and the item

    def attribute_pairs(pair_lists: list[FlatPairs]) -> tuple[Indices, Words]:
        """Return the served index and the stamp of each attributed pair. `pair_lists` has one entry per user."""
        pairs = np.concatenate(pair_lists)
        pairs[::2] ^= np.repeat(user_keys, [len(pair_list) // 2 for pair_list in pair_lists])
        indices = find_latest_rows(served, pairs, compiled_config.attribution_window_ms, PAGE_TOLERANCE_MS)
        return indices[indices >= 0], pairs[1::2][indices >= 0]

    event_lists = [feedback.user_document.get_words(EVENTS_FIELD) for feedback in users]
    impression_indices, _ = attribute_pairs([feedback.document.get_words(IMPRESSIONS_FIELD) for feedback in users])
    event_indices, event_stamps = attribute_pairs(event_lists)
    engaged_indices, _ = attribute_pairs(
        [
            select_positive_events(events, get_event_values(feedback.user_document), *compiled_config.event_weights, 0)
            for events, feedback in zip(event_lists, users, strict=True)
        ]
    )
    is_counted = event_stamps & COUNTED != 0
    stamps = served[:, 1]
    return AttributedRows(
        users=[feedback.document.user_digest for feedback in users],
        layouts=layouts,
        user_indices=user_indices,
        keys=item_keys,
        times_ms=stamps >> TIME_SHIFT,
        layout_ids=served[:, 2] & LAYOUT_ID_MASK,
        sources=np.concatenate(source_lists),
        positions=(stamps & POSITION_MASK) >> SLOT_SHIFT,
        is_forced=stamps & FORCED != 0,
        impression_counts=np.bincount(impression_indices, minlength=len(served)),
        is_engaged=np.bincount(engaged_indices, minlength=len(served)) > 0,
        event_indices=event_indices[is_counted],
        event_type_codes=event_stamps[is_counted] >> TYPE_SHIFT & TYPE_MASK,
    )
