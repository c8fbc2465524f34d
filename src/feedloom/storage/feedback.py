"""Feedback documents: a user's impressions, and the trials that they engaged with.

Engagements derive from the user's pages, impressions and events. They are stored so that a change can be logged as a
difference, which makes a redelivery a no-op and lets the next write repair what a crash omitted.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import batched
from typing import Any, NamedTuple

import numpy as np

from feedloom.kernels.arrays import unpack_int64
from feedloom.kernels.types import NO_KEYS, Indices, Keys, Words
from feedloom.storage.attribution import TRIAL_TOLERANCE_MS
from feedloom.storage.backoff import ConflictBackoff
from feedloom.storage.change_log import create_token
from feedloom.storage.documents import (
    FEEDBACK_DOCUMENT,
    READ_BATCH_SIZE,
    SEGMENTED_FIELD,
    USER_DOCUMENT,
    VERSION_FIELD,
    CommitScript,
    VersionedHash,
    load_selected_rows,
    make_document_arguments,
    prepare_commits,
    scan_user_set,
    update_documents,
)
from feedloom.storage.feedback_rows import FlatPairs, RowTable, diff_pairs, pack_list_block, unpack_blocks
from feedloom.storage.keys import Keyspace, UserDigest, get_partition, to_key
from feedloom.storage.pages import PAGES, PageStore
from feedloom.storage.segments import MAX_WORD, MIN_WORD, NO_RANGES, RowRanges, make_ranges, select_ranges
from feedloom.storage.stamps import TIME_SHIFT
from feedloom.storage.steps import Command, CommandBatch, Script, Steps, gather_steps

# Both hold feedback rows, in order of stamp and then key.
IMPRESSIONS_FIELD = b"i"
ENGAGEMENTS_FIELD = b"g"
RECENT_IMPRESSIONS_FIELD = b"i"  # of the exposure document: the latest (item key, stamp) pairs, oldest first
MAX_RECENT_IMPRESSIONS = 192
ALL_TIME = (-math.inf, math.inf)
MAX_UNFILTERED_PAGES = 256  # of more in its time range, an update reads only those with its items
_MAX_PAGE_FILTER_ITEMS = 256  # an update of more items reads all pages in its time range
_READ_ITEM_PAGES = Script("read_item_pages")
_COMMIT_FEEDBACK = CommitScript("append_log", "append_page", "compare_and_set", "commit_feedback")
_DELETE_FEEDBACK_USER = Script("delete_feedback_user")


class UserFeedback(NamedTuple):
    """What is stored of one user's pages, impressions and events."""

    document: VersionedHash
    user_document: VersionedHash
    pages: list[bytes]  # blocks in time order, within the range that was read
    items: Keys | None = None  # if set, the rest is complete only for these items

    def unpack_pages(self) -> tuple[RowTable, Indices]:
        """Return the served rows, and the index of each one's source in its layout."""
        return unpack_blocks(unpack_int64(b"".join(self.pages)))

    def replace_rows(self, field: bytes, pairs: FlatPairs) -> None:
        """Set `field` of the local document to the sorted `pairs`, and add the difference to the commit's log entry."""
        document = self.document
        changes = diff_pairs(document.get_words(field), pairs, 0)
        if len(changes):
            document.deltas += pack_list_block(changes, to_key(document.user_digest))
            document.put(field, pairs.tobytes())


class FeedbackScope(NamedTuple):
    """What an update depends on. It limits the reads for users with long histories."""

    get_items: Callable[[UserDigest], Keys]  # distinct
    impressions: Mapping[UserDigest, FlatPairs]  # those that the update adds


class FeedbackStore:
    """Reads and writes feedback documents. A `time_range` is the inclusive Unix milliseconds of the pages to read."""

    def __init__(self, keys: Keyspace) -> None:
        self.keys = keys
        self.pages = PageStore(keys)

    def read_users(
        self, users: Sequence[UserDigest], time_range: tuple[float, float] = ALL_TIME, with_events: bool = True
    ) -> Steps[list[UserFeedback]]:
        """Return the feedback of each of `users`. User documents are read only `with_events`."""
        feedbacks = yield from self._read_documents(users, time_range, with_events)
        yield from load_selected_rows([feedback.document for feedback in feedbacks])
        yield from load_selected_rows([feedback.user_document for feedback in feedbacks])
        return feedbacks

    def _read_scope(
        self, users: Sequence[UserDigest], time_range: tuple[float, float], scope: FeedbackScope
    ) -> Steps[list[UserFeedback]]:
        """Return the feedback of each of `users`, and for one with a long history only that on the scope's items."""
        feedbacks = yield from self._read_documents(users, time_range, True, ("LIMIT", 0, MAX_UNFILTERED_PAGES + 1))
        reads = {
            i: self._read_items(feedback, time_range, scope)
            for i, feedback in enumerate(feedbacks)
            if len(feedback.pages) > MAX_UNFILTERED_PAGES
            or SEGMENTED_FIELD in feedback.document.fields
            or SEGMENTED_FIELD in feedback.user_document.fields
        }
        if reads:
            for i, feedback in zip(reads, (yield from gather_steps(*reads.values())), strict=True):
                feedbacks[i] = feedback
        return feedbacks

    def _read_items(
        self, feedback: UserFeedback, time_range: tuple[float, float], scope: FeedbackScope
    ) -> Steps[UserFeedback]:
        """Complete `feedback` for the scope's items. Of their events, it reads those that can match a trial."""
        user = feedback.document.user_digest
        items = scope.get_items(user)
        if len(feedback.pages) > MAX_UNFILTERED_PAGES:
            command = self.pages.make_read_command(user, *time_range)
            if len(items) <= _MAX_PAGE_FILTER_ITEMS:
                command = _READ_ITEM_PAGES([command[1]], [*time_range, *(item.tobytes() for item in items)])
            (pages,) = yield [command]
            feedback = feedback._replace(pages=pages)
        yield from load_selected_rows([feedback.document], partial(select_ranges, make_ranges(items)))
        if SEGMENTED_FIELD in feedback.user_document.fields:
            impressions = np.concatenate(
                [feedback.document.get_words(IMPRESSIONS_FIELD), scope.impressions.get(user, NO_KEYS)]
            )
            trials = np.concatenate([feedback.unpack_pages()[0][:, :2], impressions.reshape(-1, 2)])
            ranges = _select_matching_events(trials[np.isin(trials[:, 0], items)], *time_range)
            yield from load_selected_rows([feedback.user_document], partial(select_ranges, ranges))
        return feedback._replace(items=items)

    def _read_documents(
        self, users: Sequence[UserDigest], time_range: tuple[float, float], with_events: bool, page_limit: Command = ()
    ) -> Steps[list[UserFeedback]]:
        """Read the documents and pages of `users` in one round trip, without their segments."""
        get_key = self.keys.get_user_key
        batch: CommandBatch = [("HGETALL", get_key(user, FEEDBACK_DOCUMENT)) for user in users]
        batch += [self.pages.make_read_command(user, *time_range) + page_limit for user in users]
        batch += [("HGETALL", get_key(user, USER_DOCUMENT)) for user in users if with_events]
        replies = yield batch
        user_replies = replies[2 * len(users) :] if with_events else [[]] * len(users)
        return [
            UserFeedback(
                document=VersionedHash(batch[i][1], user, FEEDBACK_DOCUMENT, replies[i]),
                user_document=VersionedHash(get_key(user, USER_DOCUMENT), user, USER_DOCUMENT, user_replies[i]),
                pages=replies[len(users) + i],
            )
            for i, user in enumerate(users)
        ]

    def scan_users(
        self,
        partition: int,
        visit: Callable[[list[UserFeedback]], Steps[None]],
        time_range: tuple[float, float] = ALL_TIME,
        with_events: bool = True,
    ) -> Steps[None]:
        """Call `visit` with batches of the users in `partition` who have feedback. Each is visited once."""

        def read_batch(users: list[UserDigest]) -> Steps[None]:
            yield from visit((yield from self.read_users(users, time_range, with_events)))

        return scan_user_set(self.pages.partition_keys[partition].users, read_batch)

    def select_registered(self, users: Sequence[UserDigest]) -> Steps[list[UserDigest]]:
        """Return those of `users` who have pages or a feedback document."""
        users_by_partition: dict[int, list[UserDigest]] = {}
        for user in users:
            users_by_partition.setdefault(get_partition(user), []).append(user)
        batches = [batch for members in users_by_partition.values() for batch in batched(members, READ_BATCH_SIZE)]
        partition_keys = self.pages.partition_keys
        replies = yield [("SMISMEMBER", partition_keys[get_partition(batch[0])].users, *batch) for batch in batches]
        return [
            user
            for batch, flags in zip(batches, replies, strict=True)
            for user, is_member in zip(batch, flags, strict=True)
            if is_member
        ]

    def update_users(
        self,
        users: Sequence[UserDigest],
        change: Callable[[UserFeedback], None],
        ttl_seconds: int,
        time_range: tuple[float, float] = ALL_TIME,
        scope: FeedbackScope | None = None,
    ) -> Steps[None]:
        """Apply `change` atomically to each user's feedback document, and again if it or their events changed."""
        for user_batch in batched(sorted(users, key=get_partition), READ_BATCH_SIZE):
            pending_users: Sequence[UserDigest] = user_batch
            backoff = ConflictBackoff()
            while pending_users:
                user_versions = {}
                changed_documents = []
                if scope is None:
                    feedbacks = yield from self.read_users(pending_users, time_range)
                else:
                    feedbacks = yield from self._read_scope(pending_users, time_range, scope)
                for feedback in feedbacks:
                    change(feedback)
                    document = feedback.document
                    if document.is_changed:
                        document.ttl_seconds = ttl_seconds
                        changed_documents.append(document)
                        user_versions[document.user_digest] = feedback.user_document.fields.get(VERSION_FIELD, b"")
                batches = yield from prepare_commits(changed_documents)
                replies = yield [self._make_commit_command(batch, user_versions) for batch in batches]
                conflicts = [batch[i] for batch, indices in zip(batches, replies, strict=True) for i in indices]
                pending_users = [document.user_digest for document in conflicts]
                if conflicts:
                    yield backoff.record_conflict(conflicts[0].key)

    def delete_expired_rows(
        self, users: Sequence[UserDigest], cutoff_ms: int, on_batch: Callable[[], Steps[None]] | None = None
    ) -> Steps[None]:
        """Delete the rows of `users` up to `cutoff_ms`, with no retraction: the next generation omits them."""

        def delete_rows(document: VersionedHash) -> None:
            for field in (IMPRESSIONS_FIELD, ENGAGEMENTS_FIELD):
                pairs = document.get_words(field).reshape(-1, 2)
                document.put(field, pairs[pairs[:, 1] >> TIME_SHIFT > cutoff_ms].tobytes())

        for batch in batched(users, READ_BATCH_SIZE):
            yield [("ZREMRANGEBYSCORE", self.keys.get_user_key(user, PAGES), "-inf", cutoff_ms) for user in batch]
            yield from update_documents(self.keys, batch, FEEDBACK_DOCUMENT, delete_rows)
            yield from self.delete_empty_users(batch)
            if on_batch:
                yield from on_batch()

    def delete_empty_users(self, users: Sequence[UserDigest]) -> Steps[None]:
        """Delete the feedback documents of `users` that are empty, and unregister those who have no pages either."""
        get_key = self.keys.get_user_key
        partition_keys = self.pages.partition_keys
        for batch in batched(users, READ_BATCH_SIZE):
            yield [
                _DELETE_FEEDBACK_USER(
                    [get_key(user, FEEDBACK_DOCUMENT), get_key(user, PAGES), partition_keys[get_partition(user)].users],
                    [user],
                )
                for user in batch
            ]

    def _make_commit_command(self, documents: list[VersionedHash], user_versions: dict[UserDigest, bytes]) -> Command:
        script_keys: list[Any] = [*self.pages.partition_keys[get_partition(documents[0].user_digest)]]
        arguments: list[Any] = [create_token()]
        for document in documents:
            user = document.user_digest
            script_keys += document.key, self.keys.get_user_key(user, USER_DOCUMENT)
            arguments += user, user_versions[user], document.deltas, *make_document_arguments([document])[1]
        return _COMMIT_FEEDBACK(documents, script_keys, arguments)


def _select_matching_events(trials: Words, start_ms: float, end_ms: float) -> RowRanges:
    """Return ranges with every event that can match one of the (item key, stamp) `trials` in the time range."""
    times_ms = trials[:, 1] >> TIME_SHIFT
    trials = trials[(times_ms >= start_ms) & (times_ms <= end_ms)]
    if not len(trials):
        return NO_RANGES
    trials = trials[trials[:, 1].argsort()]
    items, first_indices = np.unique(trials[:, 0], return_index=True)
    first_stamps = np.maximum((trials[first_indices, 1] >> TIME_SHIFT) - TRIAL_TOLERANCE_MS, 0) << TIME_SHIFT
    last_stamp = int(min((end_ms + 1) * (1 << TIME_SHIFT) - 1, MAX_WORD))
    return np.concatenate([make_ranges(items, MIN_WORD, -1), make_ranges(items, first_stamps, last_stamp)])
