"""Reads one partition's events for a build, consistently with concurrent writers, and spills them in segments."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from feedloom.builder.executor import StepContext
from feedloom.builder.spill import ArrayRef, read_array
from feedloom.kernels.arrays import unpack_int64
from feedloom.kernels.types import NO_KEYS, Keys, Words
from feedloom.storage.change_log import START_POSITION, get_sequence_number
from feedloom.storage.documents import VersionedHash, get_outbox, scan_documents
from feedloom.storage.event_values import concatenate_values, insert_value_rows
from feedloom.storage.events import EVENTS_FIELD, OUTBOX_NUMBER_FIELD, compute_deltas, get_event_values
from feedloom.storage.feedback_rows import USER_MASK
from feedloom.storage.keys import UserDigest, to_key
from feedloom.storage.stamps import COUNTED
from feedloom.storage.steps import Steps
from feedloom.storage.suspension import DISCOUNT_BOUND_FIELD, drop_discounted, is_suspended
from feedloom.storage.users import BlockAudit

MAX_SEGMENT_ROWS = 1 << 18  # only a single user's rows may exceed it
SEGMENTS = "segments"  # spill groups
USERS = "users"
NO_EVENT_ROWS = np.empty((0, 3), np.int64)
_EVENT_BYTES = 16


class EventSegment(NamedTuple):
    """Some users' rows of (item key, stamp, user key), with value rows."""

    events: ArrayRef  # the counted events in the users' documents
    late_deltas: ArrayRef  # outbox deltas that were written during the scan and that `events` lacks


class EventScan(NamedTuple):
    segments: list[EventSegment]
    user_digests: ArrayRef  # shape (users, 2); the first word is the user's key
    suspended_users: set[UserDigest]
    discounted_items: Keys  # the item keys of suspended users' events, which `segments` lack
    block_audit: BlockAudit
    offset: str  # the outbox position that `segments` reflect


class SegmentWriter:
    """Stores rows in segments of about MAX_SEGMENT_ROWS. A user's rows, which are consecutive, stay in one."""

    def __init__(self, context: StepContext, group: str) -> None:
        self._store = context.store
        self._group = group
        self._batches = [NO_EVENT_ROWS]
        self._row_count = 0
        self._refs: list[ArrayRef] = []

    def add_rows(self, rows: Words) -> None:
        """`rows` has shape (count, 3), and all the rows of its users. The last column identifies the user."""
        for batch in _split_by_user(rows):
            if self._row_count and self._row_count + len(batch) > MAX_SEGMENT_ROWS:
                self._write_segment()
            self._batches.append(batch)
            self._row_count += len(batch)

    def finish(self) -> list[ArrayRef]:
        """Return the segments, of which there is at least one."""
        self._write_segment()
        return self._refs

    def _write_segment(self) -> None:
        self._refs.append(self._store.write_array(self._group, np.concatenate(self._batches)))
        self._batches = [NO_EVENT_ROWS]
        self._row_count = 0


def scan_events(context: StepContext, partition: int) -> Steps[EventScan]:
    """Read the user documents of `partition`.

    Writers continue during the scan. A document records the sequence number of its last outbox entry, which shows
    exactly which of the concurrent entries it already reflects.
    """
    writer = context.writer
    outbox = get_outbox(writer.keys, partition)
    (start,) = yield [("GET", outbox.head)]
    start_number = get_sequence_number(start or START_POSITION)
    segment_writer = SegmentWriter(context, SEGMENTS)
    block_audit = BlockAudit()
    digest_batches = []
    suspended_users: set[UserDigest] = set()
    discounted_items = [NO_KEYS]
    last_entry_by_user: dict[int, int] = {}  # only those after `start`

    def add_documents(documents: list[VersionedHash]) -> Steps[None]:
        logs = [document.get(EVENTS_FIELD) for document in documents]
        value_arrays = [get_event_values(document) for document in documents]
        for i, document in enumerate(documents):
            if DISCOUNT_BOUND_FIELD in document.fields:
                all_events = unpack_int64(logs[i])
                counted_events, value_arrays[i] = drop_discounted(document, all_events, value_arrays[i])
                logs[i] = counted_events.tobytes()
                discounted_items.append(np.unique(all_events[::2]))
                if is_suspended(document):
                    suspended_users.add(document.user_digest)
        user_keys = [to_key(document.user_digest) for document in documents]
        for user_key, document in zip(user_keys, documents, strict=True):
            if (last_entry := int(document.fields.get(OUTBOX_NUMBER_FIELD, 0))) > start_number:
                last_entry_by_user[user_key] = last_entry
        event_counts = [len(log) // _EVENT_BYTES for log in logs]
        pairs = unpack_int64(b"".join(logs))
        events = compute_deltas(pairs, np.repeat(np.array(user_keys, np.int64), event_counts))
        values = concatenate_values(value_arrays, event_counts)
        segment_writer.add_rows(
            insert_value_rows(events, values[pairs[1::2] & COUNTED != 0]) if len(values) else events
        )
        digest_batches.append(b"".join([document.user_digest for document in documents]))
        block_audit.add_documents(documents)
        yield from writer.renew_lease()

    yield from scan_documents(writer.keys, partition, add_documents)
    tail = yield from outbox.read_entries(start or START_POSITION)
    late_batches = [NO_EVENT_ROWS]
    for position, payload in tail.entries:
        deltas = unpack_int64(payload).reshape(-1, 3)
        last_entries = np.array([last_entry_by_user.get(user_key, 0) for user_key in deltas[:, 2].tolist()])
        late_batches.append(deltas[last_entries < get_sequence_number(position)])
    refs = segment_writer.finish()
    late_deltas = assign_to_segments(context, refs, np.concatenate(late_batches))
    return EventScan(
        segments=[
            EventSegment(events=ref, late_deltas=context.store.write_array(SEGMENTS, deltas))
            for ref, deltas in zip(refs, late_deltas, strict=True)
        ],
        user_digests=context.store.write_array(USERS, unpack_int64(b"".join(digest_batches)).reshape(-1, 2)),
        suspended_users=suspended_users,
        discounted_items=np.concatenate(discounted_items),
        block_audit=block_audit,
        offset=tail.position.decode(),
    )


def group_by_size[T](segments: Iterable[T], count_rows: Callable[[T], int]) -> list[list[T]]:
    """Return at least one group of consecutive `segments`. Only a single segment's rows exceed MAX_SEGMENT_ROWS."""
    groups: list[list[T]] = [[]]
    row_count = 0
    for segment in segments:
        if row_count and count_rows(segment) and row_count + count_rows(segment) > MAX_SEGMENT_ROWS:
            groups.append([])
            row_count = 0
        groups[-1].append(segment)
        row_count += count_rows(segment)
    return groups


def assign_to_segments(context: StepContext, segments: list[ArrayRef], rows: Words, user_mask: int = -1) -> list[Words]:
    """Return, for each of `segments`, the `rows` of its users. The last one also gets those of all other users."""
    assigned = []
    for segment in segments[:-1]:
        users = read_array(context.store, segment)[:, 2] if len(rows) else NO_KEYS
        is_own = np.isin(rows[:, 2] & user_mask, users & user_mask)
        assigned.append(rows[is_own])
        rows = rows[~is_own]
    return [*assigned, rows]


def _split_by_user(rows: Words) -> Iterator[Words]:
    """Yield slices of `rows` that each have at most MAX_SEGMENT_ROWS rows, or one user."""
    start = 0
    if len(rows) > MAX_SEGMENT_ROWS:
        user_stops = np.append(np.flatnonzero(np.diff(rows[:, 2] & USER_MASK)) + 1, len(rows))
        while len(rows) - start > MAX_SEGMENT_ROWS:
            first, last = user_stops.searchsorted([start, start + MAX_SEGMENT_ROWS], "right")
            stop = int(user_stops[max(first, last - 1)])
            yield rows[start:stop]
            start = stop
    yield rows[start:]
