"""A user's events, stored in the user's document as one array of (item key, stamp) pairs in time order.

A long history is stored in segments, and these functions get the part that they need; see `storage.event_segments`.
An undone event stays in the array, so that its redelivery has no effect. Each change to a summary (see
`storage.summaries`) is appended to the partition's outbox, from which every process updates its popularity counters.
"""

from itertools import chain

import numpy as np

from feedloom.kernels.arrays import copy_range, unpack_int64
from feedloom.kernels.hash_table import create_hash_table, get_value, mix_bits, set_value
from feedloom.kernels.jit import compile_kernel
from feedloom.kernels.top_k import select_top_ints
from feedloom.kernels.types import BOOL, INT, INT64_ARRAY, NO_KEYS, Keys, Mask, Stamps
from feedloom.storage.documents import VersionedHash
from feedloom.storage.event_values import (
    NO_VALUES,
    Values,
    concatenate_values,
    insert_value_rows,
    match_values,
)
from feedloom.storage.feedback_rows import diff_pairs, pack_list_block
from feedloom.storage.keys import Keyspace, to_key
from feedloom.storage.moved_events import expire_moved
from feedloom.storage.stamps import (
    ANY_TIME,
    COUNTED,
    FLAG_MASK,
    LIKE,
    SAVE,
    TIME_SHIFT,
    UNDONE,
    compute_type_code,
    get_type_code,
    is_vote,
)
from feedloom.storage.steps import Steps, parse_map_reply
from feedloom.storage.summaries import EventPairs, EventRows, diff_summaries
from feedloom.storage.suspension import (
    DISCOUNT_BOUND_FIELD,
    MAX_ITEM_KEY,
    drop_discounted,
    find_discounted,
    is_suspended,
)

EVENTS_FIELD = b"e"
VALUES_FIELD = b"ev"  # parallel to the events; see `storage.event_values`
ERASED_AT_FIELD = b"z"  # the Unix milliseconds at which the user was forgotten
OUTBOX_NUMBER_FIELD = b"s"  # the sequence number of the outbox entry that holds the document's latest deltas
MAX_EVENTS_PER_COMMIT = 16_384  # for one user; bounds the time for which a commit blocks Redis


@compile_kernel(INT64_ARRAY, INT64_ARRAY, INT64_ARRAY, BOOL, INT)
def _merge_events(stored: EventPairs, items: Keys, stamps: Stamps, undo: bool, erasure_ms: int) -> EventPairs:
    """Return the flattened pairs `stored` with the events (`items`, `stamps`) recorded or undone, and COUNTED updated.

    New events at or before `erasure_ms` are skipped. The result does not depend on the order in which events arrive.
    """
    descending_order = select_top_ints(stamps, items, len(items))
    undone_at_any_time = create_hash_table(len(items) if undo else 0)  # a set of (item, type code)
    merged = np.empty(len(stored) + 2 * len(items), np.int64)
    size = 0
    position = 0  # in `stored`
    for index in descending_order[::-1]:
        item = items[index]
        stamp = stamps[index]
        if stamp >> TIME_SHIFT == ANY_TIME:
            set_value(undone_at_any_time, item ^ mix_bits(get_type_code(stamp)), 1)
        if stamp >> TIME_SHIFT <= erasure_ms:
            continue
        while position < len(stored) and (stored[position + 1] & ~FLAG_MASK, stored[position]) <= (stamp, item):
            merged[size] = stored[position]
            merged[size + 1] = stored[position + 1]
            size += 2
            position += 2
        if size == 0 or merged[size - 2] != item or merged[size - 1] & ~FLAG_MASK != stamp:
            merged[size] = item
            merged[size + 1] = stamp
            size += 2
        if undo:
            merged[size - 1] |= UNDONE
    copy_range(merged, size, stored, position, len(stored) - position)
    size += len(stored) - position

    latest_types = create_hash_table(size // 2)  # 1 + the type code of each item's latest vote, and of its latest save
    for position in range(0, size, 2):
        item = merged[position]
        stamp = merged[position + 1] & ~COUNTED
        type_code = get_type_code(stamp)
        if undo and get_value(undone_at_any_time, item ^ mix_bits(type_code)):
            stamp |= UNDONE
        is_counted = not stamp & UNDONE
        if is_counted and (type_code == SAVE or is_vote(stamp)):
            key = item ^ mix_bits(SAVE if type_code == SAVE else LIKE)
            is_counted = get_value(latest_types, key) != type_code + 1
            set_value(latest_types, key, type_code + 1)
        merged[position + 1] = stamp | COUNTED if is_counted else stamp
    return merged[:size]


@compile_kernel(INT64_ARRAY, INT64_ARRAY)
def compute_deltas(events: EventPairs, users: Keys) -> EventRows:
    """Return the COUNTED ones of the flattened `events`, with shape (count, 3). `users` has each event's user key."""
    rows = np.empty((len(users), 3), np.int64)
    row_count = 0
    for index, user in enumerate(users):
        stamp = events[2 * index + 1]
        if stamp & COUNTED:
            rows[row_count, 0] = events[2 * index]
            rows[row_count, 1] = stamp & ~FLAG_MASK
            rows[row_count, 2] = user
            row_count += 1
    return rows[:row_count]


def get_event_pairs(document: VersionedHash) -> EventPairs:
    """Return all events of `document`, with shape (event count, 2)."""
    return unpack_int64(document.get(EVENTS_FIELD)).reshape(-1, 2)


def get_event_values(document: VersionedHash) -> Values:
    """Return the value of each event of `document`, or an empty array if none has one."""
    return np.frombuffer(document.get(VALUES_FIELD), "<f8") if VALUES_FIELD in document.fields else NO_VALUES


def get_erasure_time(document: VersionedHash) -> int:
    """Return the Unix milliseconds at which the user was forgotten, or ANY_TIME. Events up to then are ignored."""
    return int(document.fields.get(ERASED_AT_FIELD, ANY_TIME))


def apply_events(
    document: VersionedHash, items: Keys, stamps: Stamps, values: Values, undo: bool, now_ms: int = 0
) -> None:
    """Record or undo events in `document`. `now_ms` only shortens the outbox entry; see `diff_summaries`."""
    merged = _merge_events(document.get_words(EVENTS_FIELD), items, stamps, undo, get_erasure_time(document))
    if len(values):
        stored = document.get_words(EVENTS_FIELD)
        sources = np.concatenate([stored, np.column_stack([items, stamps]).ravel()])
        source_values = concatenate_values([get_event_values(document), values], [len(stored) // 2, len(values)])
        values = match_values(merged, sources, source_values)
    _replace_events(document, merged, items, now_ms, values)


def recount_events(document: VersionedHash) -> None:
    """Recompute COUNTED, and set the deltas of a format 1 `document`, which has no values, to all its summaries."""
    events = _recompute_counted(document.get_words(EVENTS_FIELD))
    document.put(EVENTS_FIELD, events.tobytes())
    deltas, _ = diff_summaries(
        NO_KEYS, NO_VALUES, events, NO_VALUES, events[::2].copy(), to_key(document.user_digest), 0
    )
    document.deltas = deltas.tobytes()


def erase_events(document: VersionedHash, until_ms: int) -> None:
    """Delete up to MAX_EVENTS_PER_COMMIT events, newest first, and retract their summaries.

    An event dated after `until_ms` is marked UNDONE instead, because the erasure time would not block its redelivery.
    """
    pairs = get_event_pairs(document).copy()
    is_past = pairs[:, 1] >> TIME_SHIFT <= until_ms
    erased_indices = np.flatnonzero(is_past | (pairs[:, 1] & UNDONE == 0))[-MAX_EVENTS_PER_COMMIT:]
    pairs[erased_indices, 1] = pairs[erased_indices, 1] & ~COUNTED | UNDONE
    remaining = np.delete(pairs, erased_indices[is_past[erased_indices]], axis=0)
    _replace_events(document, remaining.ravel(), pairs[erased_indices, 0], until_ms)


def delete_expired_events(document: VersionedHash, until_ms: int) -> None:
    """Delete the events at or before `until_ms`. The next build drops the counts of items that have none left."""
    expire_moved(document, until_ms)
    pairs = get_event_pairs(document)
    if len(pairs) and pairs[0, 1] >> TIME_SHIFT <= until_ms:
        is_expired = pairs[:, 1] >> TIME_SHIFT <= until_ms
        remaining = _recompute_counted(pairs[~is_expired].ravel())
        _replace_events(document, remaining, np.intersect1d(pairs[is_expired, 0], remaining[::2]))


def delete_events(document: VersionedHash, is_deleted: Mask) -> None:
    """Delete the events that the mask selects, and retract their summaries."""
    pairs = get_event_pairs(document)
    _replace_events(document, _recompute_counted(pairs[~is_deleted].ravel()), pairs[is_deleted, 0])


def move_discount_bound(document: VersionedHash, now_ms: int) -> None:
    """Discount about MAX_EVENTS_PER_COMMIT more events if the user is suspended, and otherwise count as many again."""
    events = document.get_words(EVENTS_FIELD), get_event_values(document)
    items = np.sort(events[0][::2])
    was_discounted = find_discounted(document, items)
    old_events = drop_discounted(document, *events)
    if is_suspended(document):
        pending = items[~was_discounted]
        bound = b"%d" % (pending[MAX_EVENTS_PER_COMMIT] if len(pending) > MAX_EVENTS_PER_COMMIT else MAX_ITEM_KEY)
    else:
        pending = items[was_discounted]
        bound = b"%d" % (int(pending[-MAX_EVENTS_PER_COMMIT]) - 1) if len(pending) > MAX_EVENTS_PER_COMMIT else b""
    document.put(DISCOUNT_BOUND_FIELD, bound)
    changed_items = items[find_discounted(document, items) != was_discounted]
    _set_deltas(document, old_events, drop_discounted(document, *events), changed_items, now_ms)


def save_type_names(keys: Keyspace, names: set[str]) -> Steps[None]:
    """Store the name of each type code, so that an export can name a type that the configuration no longer has."""
    if unsaved_names := names - keys.saved_types:
        pairs = [(compute_type_code(name), name) for name in unsaved_names]
        yield [("HSET", keys.shared_prefix + "types", *chain.from_iterable(pairs))]
        keys.saved_types |= unsaved_names


def read_type_names(keys: Keyspace) -> Steps[dict[int, str]]:
    """Return the name of each type code that has been recorded."""
    (reply,) = yield [("HGETALL", keys.shared_prefix + "types")]
    return {int(code): name.decode() for code, name in parse_map_reply(reply).items()}


def _recompute_counted(events: EventPairs) -> EventPairs:
    """Return a copy of the flattened `events` with COUNTED updated."""
    return _merge_events(events, NO_KEYS, NO_KEYS, False, ANY_TIME)


def _replace_events(
    document: VersionedHash, events: EventPairs, items: Keys, now_ms: int = 0, values: Values = NO_VALUES
) -> None:
    """Store the flattened `events`, and set the deltas of `document` to the changes in the summaries of `items`.

    Without `values`, each event keeps its stored value.
    """
    document.now_ms = now_ms
    stored = document.get_words(EVENTS_FIELD)
    stored_values = get_event_values(document)
    if len(stored_values) and not len(values):
        values = match_values(events, stored, stored_values)
    old_events = drop_discounted(document, stored, stored_values)
    _set_deltas(document, old_events, drop_discounted(document, events, values), items, now_ms)
    if len(stored_values) or len(values):
        document.put(VALUES_FIELD, values.tobytes())
    document.put(EVENTS_FIELD, events.tobytes())


def _set_deltas(
    document: VersionedHash, old: tuple[EventPairs, Values], new: tuple[EventPairs, Values], items: Keys, now_ms: int
) -> None:
    """Set the log entries of the commit of `document` to the change from the `old` events on `items` to the `new`."""
    user_key = to_key(document.user_digest)
    deltas, delta_values = diff_summaries(*old, *new, items, user_key, now_ms)
    if len(delta_values):
        deltas = insert_value_rows(deltas.reshape(-1, 3), delta_values)
    document.deltas = deltas.tobytes()
    document.count_deltas = pack_list_block(diff_pairs(old[0], new[0], COUNTED), user_key)
