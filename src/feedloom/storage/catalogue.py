"""The catalogue in Redis: one packed record for each item, and one for each author with a restricted audience.

The records and their change log share a hash slot, so one script writes a record and logs the change atomically.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import batched, chain
from typing import Any, NamedTuple

from feedloom.storage.backoff import ConflictBackoff
from feedloom.storage.change_log import ChangeLog, create_token
from feedloom.storage.item_records import (
    AUDIENCE,
    AUTHOR_KEY_SLICE,
    ERASED,
    get_created,
    get_flags,
    is_added,
    make_tombstone,
    split_records,
)
from feedloom.storage.keys import Keyspace, UserDigest
from feedloom.storage.steps import Command, Script, Steps

SHARD_COUNT = 64
# The change log keeps this many changes, or one for every _RECORDS_PER_LOGGED_CHANGE records if that is more.
# A process that is further behind reloads the catalogue.
LOGGED_CHANGES = 20_000
_RECORDS_PER_LOGGED_CHANGE = 4
_AUDIENCE_SUFFIX = b"a"  # ends the hash field of an audience record, so that no item key can collide with it
_READ_BATCH_SIZE = 4096
_WRITE_BATCH_SIZE = 256
_MAX_WRITE_BYTES = 1 << 19
_REPLACE_ITEMS = Script("append_log", "replace_items")
_MARK_FORGOTTEN = Script("mark_forgotten")

_ErasureTimes = dict[bytes, bytes]  # a packed author key -> the Unix milliseconds, in decimal, of `forget_user`


class _RecordChange(NamedTuple):
    key_index: int  # in the `keys` of `CatalogueStore.update`
    old: bytes
    new: bytes


class CatalogueStore:
    """Reads and writes the records of items or, with `audiences`, those of authors. `load` returns both."""

    def __init__(self, keys: Keyspace, audiences: bool = False) -> None:
        self.log = ChangeLog(keys.shared_prefix + "changes")
        self.latest_change_key = self.log.stream + ":last"  # see `parse_latest_change`
        self.shards = [f"{keys.shared_prefix}items:{shard}" for shard in range(SHARD_COUNT)]
        self._field_suffix = _AUDIENCE_SUFFIX if audiences else b""
        self._trim_marker_key = keys.shared_prefix + "scrub"
        self._erasure_times_key = keys.shared_prefix + "forgotten"

    def read_records(self, keys: Sequence[int]) -> Steps[list[bytes]]:
        """Return the packed record for each of `keys`, or b"" where there is none."""
        records = [b""] * len(keys)
        for batch in batched(range(len(keys)), _READ_BATCH_SIZE):
            indices_by_shard: dict[int, list[int]] = {}
            for index in batch:
                indices_by_shard.setdefault(keys[index] % SHARD_COUNT, []).append(index)
            replies = yield [
                ("HMGET", self.shards[shard], *[self._get_field(keys[index]) for index in indices])
                for shard, indices in indices_by_shard.items()
            ]
            for indices, reply in zip(indices_by_shard.values(), replies, strict=True):
                for index, record in zip(indices, reply, strict=True):
                    records[index] = record or b""
        return records

    def update_records(
        self,
        keys: Sequence[int],
        change: Callable[[int, bytes], bytes],
        known: list[bytes] | None = None,
        *,
        trim_log: bool = False,
        is_patch: bool = False,
    ) -> Steps[None]:
        """Atomically replace the record for each of the distinct `keys` with `change(index in keys, record or b"")`.

        `known` holds the records, if the caller has just read them. With `trim_log`, the next build deletes the
        replaced records from the change log.

        A new record that was created before its author was forgotten is stored as a tombstone. If its id belongs to
        another item by now, that item stays, unless `is_patch` says that the new record is that same item.
        """
        erasure_times: _ErasureTimes = {}  # read only after a conflict, so most calls never read them

        def change_unless_erased(index: int, old: bytes) -> bytes:
            new = change(index, old)
            if not _predates_erasure(new, erasure_times):
                return new
            is_reused_id = not is_patch and is_added(old) and not _predates_erasure(old, erasure_times)
            return old if is_reused_id else make_tombstone(new)

        for index_batch in batched(range(len(keys)), _READ_BATCH_SIZE):
            pending_indices = list(index_batch)
            records = [known[index] for index in pending_indices] if known else None
            backoff = ConflictBackoff()
            while True:
                if records is None:
                    records = yield from self.read_records([keys[index] for index in pending_indices])
                apply_change = change_unless_erased if erasure_times else change
                changes = [
                    _RecordChange(key_index=index, old=old, new=new)
                    for index, old in zip(pending_indices, records, strict=True)
                    if (new := apply_change(index, old)) != old
                ]
                conflicts = yield from self._write_changes(keys, changes, erasure_times, trim_log)
                if not conflicts:
                    break
                pending_indices = [conflict.key_index for conflict in conflicts]
                records = None
                erasure_times |= yield from self._read_erasure_times([conflict.new for conflict in conflicts])
                yield backoff.record_conflict(self.shards[keys[pending_indices[0]] % SHARD_COUNT])

    def load_records(self) -> Steps[tuple[list[bytes], bytes]]:
        """Return every packed record, and the log position that they reflect."""
        records, payloads, position = yield from self.log.read_snapshot(self.shards)
        return merge_records(records.values(), split_records(b"".join(payloads))), position

    def mark_forgotten(self, times: Mapping[UserDigest, int]) -> Steps[None]:
        """Make `update` drop each author's items that were created up to the author's time, in Unix milliseconds."""
        script_keys = [self._erasure_times_key, self.log.head, self._trim_marker_key]
        for batch in batched([(author[:8], time) for author, time in times.items()], _WRITE_BATCH_SIZE):
            yield [_MARK_FORGOTTEN(script_keys, [*chain.from_iterable(batch)])]

    def trim_erased_records(self) -> Steps[None]:
        """Delete erased and expired records from the log, which stays contiguous."""
        return self.log.trim_to_marker(self._trim_marker_key, self.shards)

    def _read_erasure_times(self, records: list[bytes]) -> Steps[_ErasureTimes]:
        """Return the erasure times of those authors of `records` who were forgotten."""
        authors = list({record[AUTHOR_KEY_SLICE] for record in records})
        (times,) = yield [("HMGET", self._erasure_times_key, *authors)]
        return {author: time for author, time in zip(authors, times, strict=True) if time}

    def _write_changes(
        self, keys: Sequence[int], changes: list[_RecordChange], erasure_times: _ErasureTimes, trim_log: bool
    ) -> Steps[list[_RecordChange]]:
        """Write `changes` in one round trip, and return those that conflicted."""
        max_record_bytes = max((len(change.new) for change in changes), default=1)
        batch_size = max(1, min(_WRITE_BATCH_SIZE, _MAX_WRITE_BYTES // max_record_bytes))
        batches = list(batched(changes, batch_size))
        replies = yield [self._make_replace_command(keys, batch, erasure_times, trim_log) for batch in batches]
        return [batch[index] for batch, indices in zip(batches, replies, strict=True) for index in indices]

    def _make_replace_command(
        self, keys: Sequence[int], changes: Sequence[_RecordChange], erasure_times: _ErasureTimes, trim_log: bool
    ) -> Command:
        """Return the call of `lua/replace_items.lua` that writes `changes`."""
        known_times = {}
        if erasure_times:
            authors = {change.new[AUTHOR_KEY_SLICE] for change in changes}
            known_times = {author: erasure_times[author] for author in authors if author in erasure_times}
            trim_log = trim_log or any(is_added(change.old) and get_flags(change.new) & ERASED for change in changes)
        fixed_keys = [
            self.log.stream,
            self.log.head,
            self.latest_change_key,
            self._trim_marker_key,
            self._erasure_times_key,
        ]
        shard_indices: dict[str, int] = {}  # in the script's KEYS, from 1
        arguments: list[Any] = [create_token(), LOGGED_CHANGES, int(trim_log), len(known_times)]
        arguments += chain.from_iterable(known_times.items())
        for change in changes:
            key = keys[change.key_index]
            shard_index = shard_indices.setdefault(
                self.shards[key % SHARD_COUNT], len(fixed_keys) + len(shard_indices) + 1
            )
            arguments += (shard_index, self._get_field(key), change.old, change.new)
        arguments.append(SHARD_COUNT // _RECORDS_PER_LOGGED_CHANGE)
        return _REPLACE_ITEMS([*fixed_keys, *shard_indices], arguments)

    def _get_field(self, key: int) -> bytes:
        return key.to_bytes(8, "little", signed=True) + self._field_suffix


def merge_records(records: Iterable[bytes], changes: Sequence[bytes]) -> list[bytes]:
    """Return the distinct `records` after `changes`, which are given oldest first, without the deleted ones."""
    if changes:
        records = {
            record[:8] + _AUDIENCE_SUFFIX if get_flags(record) & AUDIENCE else record[:8]: record
            for record in chain(records, changes)
        }.values()
    return list(filter(get_flags, records))


def parse_latest_change(stored: bytes) -> list[bytes]:
    """Split the copy of the log's last entry into the previous position, the entry's position and its payload."""
    return stored.split(b" ", 2)


def _predates_erasure(packed: bytes, erasure_times: _ErasureTimes) -> bool:
    """Return whether `created`, rounded to a millisecond, is at or before the erasure time of the record's author."""
    milliseconds = erasure_times.get(packed[AUTHOR_KEY_SLICE])
    return milliseconds is not None and get_created(packed) * 1000 < int(milliseconds) + 0.5
