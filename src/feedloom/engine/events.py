"""Recording and undoing events."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import batched, count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedloom.config import IMPRESSION
from feedloom.engine.compiled_config import IGNORED_TYPE_CODE
from feedloom.engine.feedback import add_recent_impressions, record_feedback
from feedloom.engine.items import register_item_ids
from feedloom.engine.runtime import Runtime
from feedloom.engine.spool import Spool, is_large, open_spool
from feedloom.errors import InputError, format_value, suggest_name
from feedloom.index.catalogue_arrays import MAX_REPOST_DEPTH
from feedloom.kernels.arrays import unpack_int64
from feedloom.kernels.types import Keys, Mask, Stamps
from feedloom.records import MAX_TIMESTAMP, Event, Time, parse_event_value, parse_id, parse_iterable, parse_seconds
from feedloom.storage.catalogue import CatalogueStore
from feedloom.storage.documents import EXPOSURE_DOCUMENT, USER_DOCUMENT, VersionedHash, update_documents
from feedloom.storage.event_segments import select_event_ranges
from feedloom.storage.event_values import NO_VALUES, select_values
from feedloom.storage.event_weights import save_type_weights
from feedloom.storage.events import MAX_EVENTS_PER_COMMIT, apply_events, get_erasure_time, save_type_names
from feedloom.storage.item_records import get_original_key
from feedloom.storage.keys import UserDigest, hash_item_ids, hash_user_id
from feedloom.storage.migration import prepare_write
from feedloom.storage.moved_events import MOVED_FIELD, find_moved, hash_events
from feedloom.storage.segments import NO_VALUE_BITS, RowRanges
from feedloom.storage.stamps import ANY_TIME, TIME_SHIFT, TYPE_MASK, TYPE_SHIFT
from feedloom.storage.steps import OFFLOAD_TO_THREAD, Steps, gather_steps
from feedloom.storage.users import ID_FIELD

_BATCH_SIZE = 1 << 16  # events validated at a time
_WRITE_BATCH_SIZE = 1 << 21  # events in memory while writing
_BUCKET_COUNT = 64  # a large call is partitioned by user, so that each user's document is written about once
_EVENT_BYTES = 24
_ITEM_INDEX_MASK = 0xFFFFFFFF
_NO_EVENT = np.iinfo(np.int64).max
_NUMERIC_TYPES = {float, int, np.float64, np.int64}

EventTable = NDArray[np.int64]
"""Shape (event_count, 3): `user_index << 32 | item_index`, the packed time and type, and the bits of the value."""


class _IdEncoder:
    """Assigns consecutive indices to the distinct ids of a column, and validates each id once."""

    def __init__(self, field: str) -> None:
        self.field = field
        self.ids: list[str] = []
        self._indices: dict[str, int] = defaultdict(count().__next__)

    def encode(self, values: list[Any]) -> NDArray[np.int64]:
        """Return the index in `ids` of each value."""
        if set(map(type, values)) != {str}:
            values = [str(value) if type(value) is int else parse_id(value, self.field) for value in values]
        indices = np.fromiter(map(self._indices.__getitem__, values), np.int64, len(values))
        newest_first = reversed(self._indices)
        new_ids = [parse_id(next(newest_first), self.field) for _ in range(len(self._indices) - len(self.ids))]
        self.ids += reversed(new_ids)
        return indices


class _EventEncoder:
    """Validates batches of events and converts them to tables. `default_time` is in milliseconds."""

    def __init__(self, type_codes: dict[str, int], default_time: int) -> None:
        self.users = _IdEncoder("user")
        self.items = _IdEncoder("item")
        self.stored_types: set[str] = set()
        self._type_codes = type_codes
        self._default_time = default_time

    def encode_batch(self, batch: Sequence[Event], start_index: int) -> EventTable:
        """Return the table of `batch`, without events of ignored types. `start_index` offsets indices in errors."""
        try:
            return self._encode_columns(batch)
        except InputError, AttributeError, KeyError, TypeError, ValueError, OverflowError:
            _raise_first_error(batch, start_index, self._type_codes)
            raise

    def _encode_columns(self, batch: Sequence[Event]) -> EventTable:
        """Encode a column at a time, which is fast but does not identify an invalid event."""
        type_names = [event.type for event in batch]
        batch_types = set(type_names)
        stored_types = {name for name in batch_types if self._type_codes[name] != IGNORED_TYPE_CODE}
        self.stored_types.update(stored_types)
        milliseconds = self._encode_times([event.time for event in batch])
        user_indices = self.users.encode([event.user for event in batch])
        item_indices = self.items.encode([event.item for event in batch])
        type_codes = np.fromiter(map(self._type_codes.__getitem__, type_names), np.int64, len(batch))
        table = np.empty((len(batch), 3), np.int64)
        table[:, 0] = user_indices << 32 | item_indices
        table[:, 1] = milliseconds << TIME_SHIFT | type_codes << TYPE_SHIFT
        table[:, 2] = _encode_values([event.value for event in batch])
        return table if stored_types == batch_types else table[[name in stored_types for name in type_names]]

    def _encode_times(self, times: list[Time | None]) -> NDArray[np.int64]:
        """Return `times` in Unix milliseconds."""
        if set(map(type, times)) <= _NUMERIC_TYPES:
            seconds = np.array(times, float)
            if not 0 <= seconds.min() <= seconds.max() <= MAX_TIMESTAMP:
                raise ValueError
            return np.asarray(np.rint(seconds * 1000), np.int64)
        return np.array(
            [self._default_time if time is None else round(parse_seconds(time, "time") * 1000) for time in times]
        )


def _encode_values(values: list[Any]) -> Any:
    """Return the bits of each of `values` as a float, or of NaN for None."""
    value_types = set(map(type, values))
    if value_types == {type(None)}:
        return NO_VALUE_BITS
    if not value_types <= _NUMERIC_TYPES | {type(None)}:
        values = [None if value is None else parse_event_value(value, "value") for value in values]
    numbers = np.array(values, float)
    if np.count_nonzero(~np.isfinite(numbers)) != values.count(None):
        raise ValueError
    return numbers.view(np.int64)


def record_events(runtime: Runtime, events: Iterable[Event], undo: bool) -> Steps[None]:
    """Validate all `events`, then store them or, if `undo` is set, undo them."""
    if is_large(parse_iterable(events, "events")):
        yield OFFLOAD_TO_THREAD
    now = runtime.now()
    compiled_config = runtime.compiled_config
    type_codes = {name: code for name, code in compiled_config.type_codes.items() if not (undo and name == IMPRESSION)}
    encoder = _EventEncoder(type_codes, default_time=ANY_TIME if undo else round(now * 1000))
    with open_spool() as spool:
        for i, batch in enumerate(batched(events, _BATCH_SIZE)):
            table = encoder.encode_batch(batch, i * _BATCH_SIZE)
            if i == 0 and len(batch) < _BATCH_SIZE:  # the only batch
                spool.append(table.tobytes())
            else:
                _append_by_bucket(spool, table)
        if not encoder.stored_types:
            return
        yield from prepare_write(runtime.keys)
        weights = (
            compiled_config.config.events if compiled_config.is_configured and not compiled_config.is_deployed else {}
        )
        yield from gather_steps(
            save_type_weights(runtime.keys, encoder.stored_types, weights),
            save_type_names(runtime.keys, encoder.stored_types),
        )
        user_ids = {hash_user_id(user): user for user in encoder.users.ids}
        item_keys = hash_item_ids(encoder.items.ids)
        if not undo:  # register ids first, so that no stored event references an unknown item key
            yield from _register_items(runtime, _read_tables(spool), encoder.items.ids, item_keys, now)
        for table in _read_tables(spool):
            yield from _write_table(runtime, table, user_ids, item_keys, undo, now)
    runtime.replica.expect_events()


def validate_event(event: Event, type_codes: dict[str, int]) -> None:
    """Raise InputError if `event` is invalid, or its type is not in `type_codes`."""
    parse_id(event.user, "user")
    parse_id(event.item, "item")
    if not isinstance(event.type, str) or event.type not in type_codes:
        if event.type == IMPRESSION:
            raise InputError("type 'impression' cannot be undone; reset_exposure clears a user's exposures")
        raise InputError(f"type {format_value(event.type)} is unknown; {suggest_name(event.type, type_codes)}")
    if event.time is not None:
        parse_seconds(event.time, "time")
    if event.value is not None:
        parse_event_value(event.value, "value")


def resolve_original_keys(store: CatalogueStore, keys: Keys) -> Steps[Keys]:
    """Return `keys` with each repost replaced by the root of its chain, under which its exposure is recorded."""
    roots, inverse = np.unique(keys, return_inverse=True)
    unresolved = np.arange(len(roots))
    for _ in range(MAX_REPOST_DEPTH):
        records = yield from store.read_records(roots[unresolved].tolist())
        originals = np.array([get_original_key(record) for record in records], np.int64)
        unresolved = unresolved[originals != 0]
        if not len(unresolved):
            break
        roots[unresolved] = originals[originals != 0]
    return roots[inverse]


def _raise_first_error(batch: Sequence[Event], start_index: int, type_codes: dict[str, int]) -> None:
    for i, event in enumerate(batch, start_index):
        if not isinstance(event, Event):
            raise InputError(f"events[{i}] must be an Event, not {format_value(event)}") from None
        try:
            validate_event(event, type_codes)
        except InputError as error:
            location = f"events[{i}] (user {format_value(event.user, 40)}, item {format_value(event.item, 40)})"
            raise error.with_location(location, i) from None


def _append_by_bucket(spool: Spool, table: EventTable) -> None:
    buckets = (table[:, 0] >> 32).astype(np.uint8) % _BUCKET_COUNT
    offsets = np.cumsum(np.bincount(buckets))[:-1]
    for bucket, bucket_table in enumerate(np.split(table[buckets.argsort(kind="stable")], offsets)):
        spool.append(bucket_table.tobytes(), bucket)


def _read_tables(spool: Spool) -> Iterator[EventTable]:
    return (unpack_int64(chunk).reshape(-1, 3) for chunk in spool.read_chunks(_EVENT_BYTES * _WRITE_BATCH_SIZE))


def _classify_events(runtime: Runtime, stamps: Stamps, now: float) -> tuple[Mask, Mask]:
    """Return a mask of the impressions, and a mask of the other events that are within the retention period."""
    is_impression = stamps >> TYPE_SHIFT & TYPE_MASK == runtime.compiled_config.type_codes[IMPRESSION]
    is_action = ~is_impression
    retention_seconds = runtime.compiled_config.config.retention.events
    if retention_seconds is not None:  # otherwise a redelivery would restore expired events
        milliseconds = stamps >> TIME_SHIFT
        is_action &= (milliseconds > (now - retention_seconds) * 1000) | (milliseconds == ANY_TIME)
    return is_impression, is_action


def _register_items(
    runtime: Runtime, tables: Iterable[EventTable], item_ids: list[str], item_keys: Keys, now: float
) -> Steps[None]:
    """Register the id of each item that has an action in `tables`, with the time of its earliest one."""
    earliest = np.full(len(item_ids), _NO_EVENT)
    for table in tables:
        _, is_action = _classify_events(runtime, table[:, 1], now)
        actions = table[is_action]
        np.minimum.at(earliest, actions[:, 0] & _ITEM_INDEX_MASK, actions[:, 1])
    referenced = np.flatnonzero(earliest < _NO_EVENT)
    for start in range(0, len(referenced), _WRITE_BATCH_SIZE):
        indices = referenced[start : start + _WRITE_BATCH_SIZE]
        # Subtract 0.5 ms, because rounding may have put an event's time after the clock.
        times = ((earliest[indices] >> TIME_SHIFT) - 0.5) / 1000
        ids = [item_ids[i] for i in indices.tolist()]
        yield from register_item_ids(runtime.items, ids, item_keys[indices].tolist(), times.tolist())


def _write_table(
    runtime: Runtime, table: EventTable, user_ids: dict[UserDigest, str], item_keys: Keys, undo: bool, now: float
) -> Steps[None]:
    """Write impressions to exposure documents and actions to user documents, and then update feedback documents.

    `user_ids` and `item_keys` are in the order of the table's user and item indices.
    """
    user_indices = table[:, 0] >> 32
    keys = item_keys[table[:, 0] & _ITEM_INDEX_MASK]
    stamps = table[:, 1]
    is_impression, is_action = _classify_events(runtime, stamps, now)
    exposure = runtime.compiled_config.exposure
    user_digests = list(user_ids)

    def apply_actions(document: VersionedHash, keys: Keys, stamps: Stamps, value_bits: Any = None) -> None:
        values = NO_VALUES if value_bits is None else value_bits.view(float)
        if MOVED_FIELD in document.fields and not undo:
            is_new = ~find_moved(document, hash_events(keys, stamps))
            keys = keys[is_new]
            stamps = stamps[is_new]
            values = select_values(values, is_new)
        apply_events(document, keys, stamps, values, undo, round(now * 1000))
        if document.is_changed and ID_FIELD not in document.fields:
            document.put(ID_FIELD, user_ids[document.user_digest].encode())

    def apply_impressions(
        document: VersionedHash, keys: Keys, stamps: Stamps, expiries: NDArray[np.int64], item_keys: Keys
    ) -> None:
        if (erasure_time := get_erasure_time(document)) != ANY_TIME:
            is_after_erasure = stamps >> TIME_SHIFT > erasure_time
            keys = keys[is_after_erasure]
            stamps = stamps[is_after_erasure]
            expiries = expiries[is_after_erasure]
            item_keys = item_keys[is_after_erasure]
        exposure.record_impressions(document, keys, expiries, now)
        if document.ttl_seconds and runtime.compiled_config.is_attribution_enabled:  # some are within the window
            add_recent_impressions(document, item_keys, stamps)

    update_feedback = record_feedback(runtime, user_digests, user_indices, keys, stamps, is_impression, now)
    if is_impression.any():  # first, because a delayed impression causes a duplicate in a feed
        root_keys = yield from resolve_original_keys(runtime.items, keys[is_impression])
        # Vectorized across users, because most have only one or two impressions.
        expiries = exposure.compute_expiries(stamps[is_impression] >> TIME_SHIFT, now)
        columns = [root_keys, stamps[is_impression], expiries, keys[is_impression]]
        update_exposures = _update_by_user(
            runtime, EXPOSURE_DOCUMENT, apply_impressions, user_digests, user_indices[is_impression], columns
        )
        if not is_action.any():  # then the two updates are independent, and share their round trips
            yield from gather_steps(update_exposures, update_feedback)
            return
        yield from update_exposures
    if is_action.any():
        columns = [keys[is_action], stamps[is_action]]
        if not undo and (table[:, 2] != NO_VALUE_BITS).any():
            columns.append(table[is_action, 2])
        yield from _update_by_user(
            runtime, USER_DOCUMENT, apply_actions, user_digests, user_indices[is_action], columns, undo
        )
        yield from update_feedback


def _update_by_user(
    runtime: Runtime,
    kind: str,
    update: Callable[..., None],
    user_digests: list[UserDigest],
    user_indices: NDArray[np.int64],
    columns: list[NDArray[np.int64]],
    undo: bool = False,
) -> Steps[None]:
    """Call `update` with each user's document of `kind` and that user's slice of each column, keys and stamps first."""
    order = np.sort(user_indices << 32 | np.arange(len(user_indices))) & 0xFFFFFFFF  # a stable argsort, but faster
    if kind == USER_DOCUMENT and len(order) > MAX_EVENTS_PER_COMMIT:
        _sort_long_runs(order, user_indices, columns[0], columns[1])
    columns = [column[order] for column in columns]
    for slices in _split_commits(user_indices[order], user_digests):

        def update_document(document: VersionedHash, slices: dict[UserDigest, slice] = slices) -> None:
            user_slice = slices[document.user_digest]
            update(document, *[column[user_slice] for column in columns])

        def select_ranges(document: VersionedHash, slices: dict[UserDigest, slice] = slices) -> RowRanges:
            user_slice = slices[document.user_digest]
            return select_event_ranges(columns[0][user_slice], columns[1][user_slice], undo)

        yield from update_documents(runtime.keys, list(slices), kind, update_document, select_ranges)


def _sort_long_runs(order: NDArray[np.int64], user_indices: NDArray[np.int64], keys: Keys, stamps: Stamps) -> None:
    """Sort the part of `order` of each user who needs several commits by item, so that each touches other segments."""
    counts = np.bincount(user_indices)
    stops = np.cumsum(counts)
    for user in np.flatnonzero(counts > MAX_EVENTS_PER_COMMIT).tolist():
        run = order[stops[user] - counts[user] : stops[user]]
        run[:] = run[np.lexsort((stamps[run], keys[run]))]


def _split_commits(
    user_indices: NDArray[np.int64], user_digests: list[UserDigest]
) -> Iterator[dict[UserDigest, slice]]:
    """Yield each user's slice of the sorted `user_indices`, in rounds of `MAX_EVENTS_PER_COMMIT` events per user."""
    boundaries = (np.flatnonzero(user_indices[1:] != user_indices[:-1]) + 1).tolist()
    starts = [0, *boundaries]
    stops = [*boundaries, len(user_indices)]
    remaining = list(zip([user_digests[i] for i in user_indices[starts].tolist()], starts, stops, strict=True))
    while remaining:
        yield {digest: slice(start, min(stop, start + MAX_EVENTS_PER_COMMIT)) for digest, start, stop in remaining}
        remaining = [
            (digest, start + MAX_EVENTS_PER_COMMIT, stop)
            for digest, start, stop in remaining
            if start + MAX_EVENTS_PER_COMMIT < stop
        ]
