"""The steps that read one partition's feedback rows, and count them and its events.

Writers continue meanwhile. A row has an identity, so applying the log entries since the build began to what was read
gives the exact state at the logs' new offsets.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from feedloom.builder.dataset import ItemTable
from feedloom.builder.event_scan import USERS, EventScan, SegmentWriter, assign_to_segments
from feedloom.builder.executor import StepContext
from feedloom.builder.spill import ArrayRef, read_array
from feedloom.index.event_totals import EVENT_TOTAL_ARRAYS, TYPE_BITS
from feedloom.index.feedback_caps import cap_stored_rows
from feedloom.index.feedback_counts import CODE_MASK, FEEDBACK_ARRAYS
from feedloom.kernels.arrays import unpack_int64
from feedloom.kernels.types import Words
from feedloom.storage.change_log import ChangeLog
from feedloom.storage.documents import get_event_count_log
from feedloom.storage.event_values import split_value_rows
from feedloom.storage.feedback import ENGAGEMENTS_FIELD, IMPRESSIONS_FIELD, FeedbackStore, UserFeedback
from feedloom.storage.feedback_rows import (
    IMPRESSED,
    NO_ROW_TABLE,
    RETRACTED,
    SERVED,
    USER_MASK,
    RowTable,
    apply_log_rows,
    count_rows,
    make_log_page,
    pack_list_block,
    sum_by_code,
    unpack_blocks,
)
from feedloom.storage.item_totals import ItemTotals
from feedloom.storage.keys import Keyspace, UserDigest, to_key
from feedloom.storage.pages import get_feedback_log, get_page_time
from feedloom.storage.stamps import COUNTED, TIME_SHIFT
from feedloom.storage.steps import Steps, gather_steps

FEEDBACK_ROWS = "feedback"  # the spill group
_MIN_COMPACTION_SIZE = 1 << 18


class CodeSums:
    """Accumulates results of `count_rows`, in memory proportional to the number of distinct keys and codes."""

    def __init__(self) -> None:
        self._parts = [np.empty((3, 0), np.int64)]

    def add_sums(self, sums: Words) -> None:
        self._parts.append(sums)
        if sum(part.shape[1] for part in self._parts) > 1.5 * self._parts[0].shape[1] + _MIN_COMPACTION_SIZE:
            self.merge_sums()

    def merge_sums(self) -> Words:
        if len(self._parts) > 1:
            self._parts = [sum_by_code(*np.concatenate(self._parts, axis=1))]
        return self._parts[0]


class FeedbackPlan(NamedTuple):
    cutoff_ms: int  # rows up to this time have expired
    log_offsets: Mapping[str, Sequence[str]]  # the logs' heads before any user was read; see `get_logs`


class FeedbackScan(NamedTuple):
    segments: list[ArrayRef]  # of feedback rows
    event_sums: Words
    expiring_users: ArrayRef  # the digests of those who have expired rows, or none at all
    log_offsets: dict[str, str]


def get_logs(keys: Keyspace, partition: int) -> dict[str, ChangeLog]:
    """Return the logs of `partition`, by the name of the arrays that each continues."""
    return {
        FEEDBACK_ARRAYS: get_feedback_log(keys, partition),
        EVENT_TOTAL_ARRAYS: get_event_count_log(keys, partition),
    }


def scan_feedback(context: StepContext, partition: int, plan: FeedbackPlan, events: EventScan) -> Steps[FeedbackScan]:
    """Read the feedback of `partition`, and count its `events`. Suspended users' feedback only expires."""
    writer = context.writer
    segment_writer = SegmentWriter(context, FEEDBACK_ROWS)
    expiring_users: list[UserDigest] = []

    def add_users(users: list[UserFeedback]) -> Steps[None]:
        blocks: list[bytes] = []
        for feedback in users:
            user = feedback.document.user_digest
            user_blocks = [make_log_page(page, user) for page in feedback.pages]
            first_times = [get_page_time(page) for page in feedback.pages[:1]]
            for field in (IMPRESSIONS_FIELD, ENGAGEMENTS_FIELD):
                pairs = feedback.document.get_words(field)
                user_blocks.append(pack_list_block(pairs, to_key(user)))
                first_times += (pairs[1:2] >> TIME_SHIFT).tolist()
            if user not in events.suspended_users:
                blocks.extend(user_blocks)
            if min(first_times, default=plan.cutoff_ms) <= plan.cutoff_ms:
                expiring_users.append(user)
        segment_writer.add_rows(_unpack_rows(blocks))
        yield from writer.renew_lease()

    yield from FeedbackStore(writer.keys).scan_users(partition, add_users, with_events=False)
    logs = get_logs(writer.keys, partition)
    tails = yield from gather_steps(
        *(log.read_entries(plan.log_offsets[name][partition].encode()) for name, log in logs.items())
    )
    feedback_tail, event_tail = (_unpack_rows([payload for _, payload in tail.entries]) for tail in tails)
    segments = _apply_feedback_tail(context, segment_writer.finish(), feedback_tail)
    return FeedbackScan(
        segments=[segment for segment in segments if segment.shape[0]],
        event_sums=_count_events(context, events, event_tail),
        expiring_users=context.store.write_array(USERS, unpack_int64(b"".join(expiring_users)).reshape(-1, 2)),
        log_offsets={name: tail.position.decode() for name, tail in zip(logs, tails, strict=True)},
    )


def count_feedback(
    context: StepContext,
    segments: Sequence[ArrayRef],
    table: ItemTable,
    cutoff_ms: int,
    totals: Mapping[int, ItemTotals],
) -> tuple[Words, dict[int, ItemTotals]]:
    """Return the sums of the unexpired rows, and the totals of the expired ones that the stored `totals` lack."""
    rows = np.concatenate(context.store.read_arrays(segments))
    is_expired = rows[:, 1] >> TIME_SHIFT <= cutoff_ms
    sums = count_rows(cap_stored_rows(rows[~is_expired], table), CODE_MASK)
    return sums, _total_rows(rows[is_expired & (rows[:, 1] & (SERVED | IMPRESSED) != 0)], totals)


def delete_expired_rows(context: StepContext, expiring_users: ArrayRef, cutoff_ms: int) -> Steps[None]:
    users = [digest.tobytes() for digest in read_array(context.store, expiring_users)]
    yield from FeedbackStore(context.writer.keys).delete_expired_rows(users, cutoff_ms, context.writer.renew_lease)


def _unpack_rows(blocks: list[bytes]) -> RowTable:
    return unpack_blocks(unpack_int64(b"".join(blocks)))[0] if blocks else NO_ROW_TABLE


def _drop_logged_rows(rows: RowTable, log_rows: RowTable) -> RowTable:
    return apply_log_rows(rows, log_rows | [0, RETRACTED, 0])


def _apply_feedback_tail(context: StepContext, segments: list[ArrayRef], log_rows: RowTable) -> list[ArrayRef]:
    if not len(log_rows):
        return segments
    additions = assign_to_segments(context, segments, apply_log_rows(NO_ROW_TABLE, log_rows), USER_MASK)
    store = context.store
    return [
        store.write_array(
            FEEDBACK_ROWS, np.concatenate([_drop_logged_rows(read_array(store, segment), log_rows), rows])
        )
        for segment, rows in zip(segments, additions, strict=True)
    ]


def _count_events(context: StepContext, events: EventScan, log_rows: RowTable) -> Words:
    sums = CodeSums()
    for segment in events.segments:
        rows, _ = split_value_rows(read_array(context.store, segment.events))
        if len(log_rows):
            rows = _drop_logged_rows(rows | [0, COUNTED, 0], log_rows)
        sums.add_sums(count_rows(rows, TYPE_BITS))
    if len(log_rows):
        sums.add_sums(count_rows(apply_log_rows(NO_ROW_TABLE, log_rows), TYPE_BITS))
    return sums.merge_sums()


def _total_rows(rows: RowTable, stored_totals: Mapping[int, ItemTotals]) -> dict[int, ItemTotals]:
    """Return the totals of the expired `rows`, except those that `stored_totals` may include."""
    keys, indices = np.unique(rows[:, 0], return_inverse=True)
    stored_times = [stored_totals.get(key, ItemTotals()).latest_ms for key in keys.tolist()]
    times = rows[:, 1] >> TIME_SHIFT
    is_new = times > np.array(stored_times, np.int64)[indices]
    latest_times = np.full(len(keys), -1)
    np.maximum.at(latest_times, indices[is_new], times[is_new])
    served_counts, impression_counts = (
        np.bincount(indices[is_new & (rows[:, 1] & flag != 0)], minlength=len(keys)) for flag in (SERVED, IMPRESSED)
    )
    return {
        int(keys[i]): ItemTotals(
            latest_ms=int(latest_times[i]),
            served_count=int(served_counts[i]),
            impression_count=int(impression_counts[i]),
        )
        for i in np.flatnonzero(latest_times >= 0).tolist()
    }
