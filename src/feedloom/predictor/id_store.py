"""Maps a Predictor's item ids to their stored numbers, with a cache that every read validates.

Numbers are append-only, and each catalogue entry has a chained hash of all entries up to it. The newest entry that a
process has seen, its *checkpoint*, therefore validates the whole cache. Each read compares the checkpoint with Redis in
the same round trip, so a flush, `clean()` or restore that reassigns numbers is detected before a result is returned.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedloom.errors import StorageError
from feedloom.predictor.keyspace import STORAGE_FORMAT, PredictorKeyspace
from feedloom.predictor.types import ITEM_NUMBER_DTYPE, IdRanks, ItemNumbers
from feedloom.storage.executor import RedisExecutor
from feedloom.storage.steps import Command

type ItemIds = NDArray[np.object_]

MAX_FIELDS_PER_COMMAND = 500
MAX_CACHED_IDS = 250_000
MIN_RESULT_SIZE_FOR_ID_TABLE = 200
NUMBER_BYTES = ITEM_NUMBER_DTYPE.itemsize
_HASH_BYTES = 16


class StaleDataError(Exception):
    """Redis no longer holds the data that this call has read. The call must be retried with a new `ItemIdStore`."""


def encode_numbers(numbers: ItemNumbers) -> list[bytes]:
    """Return each of `numbers` as a four-byte hash field."""
    fields: list[bytes] = np.ascontiguousarray(numbers, ITEM_NUMBER_DTYPE).view("V4").tolist()
    return fields


def decode_number(value: bytes) -> int:
    """Return the item number in the first four bytes of `value`."""
    return int.from_bytes(value[:NUMBER_BYTES], "little")


def rank_ids(ids: Sequence[str]) -> IdRanks:
    """Return each id's index in sorted order. Code points sort in the same order as UTF-8 bytes."""
    ranks = np.empty(len(ids), np.int32)
    ranks[sorted(range(len(ids)), key=ids.__getitem__)] = np.arange(len(ids))
    return ranks


class _IdTable(NamedTuple):
    """The id and rank of every number below `len(ids)`. It decodes and sorts a large result without a Python loop."""

    ids: ItemIds
    ranks: IdRanks

    def contains_all(self, numbers: ItemNumbers) -> bool:
        return not len(numbers) or bool(numbers[numbers.argmax()] < len(self.ids))

    def append_ids(self, new_ids: list[str]) -> _IdTable:
        """Return a new table in which `new_ids` have the next numbers."""
        ids = np.concatenate([self.ids, np.array(new_ids, object)])
        nearly_sorted = np.concatenate([self.ranks.argsort(), np.arange(len(self.ids), len(ids))])
        ranks = np.empty(len(ids), np.int32)
        ranks[nearly_sorted] = rank_ids(ids[nearly_sorted].tolist())
        return _IdTable(ids=ids, ranks=ranks)


class ItemIdStore:
    """Performs all reads of one Predictor's keys. It is thread-safe, and must be discarded after a `StaleDataError`."""

    def __init__(self, executor: RedisExecutor, keys: PredictorKeyspace) -> None:
        self.executor = executor
        self.keys = keys
        self.max_list_length = 0  # an upper bound on the entries of a stored list, as of the last read
        self._checkpoint: bytes | None = None  # an item number, then its chained hash
        self._id_by_number: dict[int, str] = {}
        self._number_by_id: dict[str, int] = {}
        self._id_table = _IdTable(ids=np.zeros(0, object), ranks=np.zeros(0, np.int32))
        self._id_table_miss_count = 0

    @property
    def item_count(self) -> int:
        """The count of assigned numbers, as of the last read."""
        checkpoint = self._checkpoint
        return decode_number(checkpoint) + 1 if checkpoint else 0

    def send_reads(self, *commands: Command) -> list[Any]:
        """Return the replies to `commands`, verified to use the same item numbers as the cache.

        Takes one round trip, except on the first call or when another thread moves the checkpoint.
        """
        if self._checkpoint is None and commands:
            self.refresh_metadata()
        verified = self._checkpoint
        replies, newest = self._send_and_verify(commands, [verified])
        while newest != self._checkpoint:
            if self._checkpoint is verified:
                self._checkpoint = newest
                break
            verified = self._checkpoint  # another thread moved it: verify that both are on one hash chain
            newest = self._send_and_verify((), [verified, newest])[1]
        return replies

    def refresh_metadata(self) -> None:
        """Verify the format and the cache, and update `item_count` and `max_list_length`."""
        self.send_reads()

    def read_fields(self, key: str, fields: Sequence[Any], batch_size: int = MAX_FIELDS_PER_COMMAND) -> list[Any]:
        """Return the values of a hash's `fields`, reading `batch_size` per round trip so as not to block Redis."""
        values = []
        for start in range(0, len(fields), batch_size):
            values += self.send_reads(("HMGET", key, *fields[start : start + batch_size]))[0]
        return values

    def scan_key(self, command: str, key: str) -> Iterator[list[bytes]]:
        """Yield the elements of each reply of an SSCAN or HSCAN `command` over `key`."""
        cursor = None
        while cursor != 0:
            cursor, elements = self.send_reads((command, key, cursor or 0, "COUNT", 2 * MAX_FIELDS_PER_COMMAND))[0]
            cursor = int(cursor)
            yield elements

    def get_id_ranks(self, numbers: ItemNumbers) -> IdRanks:
        """Return integers that sort in the same order as the ids of the distinct `numbers`."""
        table = self._id_table
        if table.contains_all(numbers):
            return table.ranks.take(numbers)
        if len(numbers) >= MIN_RESULT_SIZE_FOR_ID_TABLE and self.item_count <= MAX_CACHED_IDS:
            # Extend the table once its misses have cost about as much as loading it would.
            self._id_table_miss_count += len(numbers)
            if self._id_table_miss_count >= self.item_count:
                self._id_table_miss_count = 0
                table = table.append_ids(self.read_ids(np.arange(len(table.ids), self.item_count)))
                self._id_table = table
                if table.contains_all(numbers):
                    return table.ranks.take(numbers)
        return rank_ids(self.get_ids(numbers))

    def get_ids(self, numbers: ItemNumbers) -> list[str]:
        """Return the id of each of `numbers`, from the cache where possible."""
        table = self._id_table
        if not table.contains_all(numbers):
            return self._get_cached_ids(numbers.tolist())
        ids: list[str] = table.ids.take(numbers).tolist()
        return ids

    def read_ids(self, numbers: ItemNumbers) -> list[str]:
        """Return the id of each of `numbers` from Redis, bypassing the cache."""
        entries = self.read_fields(self.keys.catalogue, encode_numbers(numbers))
        if None in entries:
            raise StaleDataError(f"{self.keys.catalogue} has no entry for an item number that other keys refer to")
        return [entry[_HASH_BYTES:].decode() for entry in entries]

    def get_numbers(self, ids: Sequence[str]) -> ItemNumbers:
        """Return the distinct numbers of `ids`, in order. Unknown ids are skipped."""
        numbers = {item_id: self._number_by_id.get(item_id) for item_id in ids}
        if missing := [item_id for item_id, number in numbers.items() if number is None]:
            replies = zip(missing, self.read_fields(self.keys.numbers, missing), strict=True)
            fetched = {item_id: decode_number(reply) for item_id, reply in replies if reply}
            self._number_by_id = _add_to_cache(self._number_by_id, fetched)
            numbers.update(fetched)
        return np.array([number for number in numbers.values() if number is not None], ITEM_NUMBER_DTYPE)

    def check_format(self, stored_format: bytes | int | None) -> None:
        """Raise `StorageError` if `stored_format` is newer than this version reads."""
        if stored_format is not None and int(stored_format) > STORAGE_FORMAT:
            raise StorageError(
                f"{self.keys.prefix}* has storage format {int(stored_format)}, "
                f"but this version reads up to format {STORAGE_FORMAT}; upgrade feedloom"
            )

    def _get_cached_ids(self, numbers: list[int]) -> list[str]:
        """Return the id of each of `numbers`, reading and caching those that are missing."""
        ids: list[Any] = list(map(self._id_by_number.get, numbers))
        if all(ids):
            return ids
        missing = [number for number, cached in zip(numbers, ids, strict=True) if cached is None]
        fetched = dict(zip(missing, self.read_ids(np.array(missing)), strict=True))
        self._id_by_number = _add_to_cache(self._id_by_number, fetched)
        return [cached or fetched[number] for number, cached in zip(numbers, ids, strict=True)]

    def _send_and_verify(
        self, commands: Sequence[Command], checkpoints: list[bytes | None]
    ) -> tuple[list[Any], bytes | None]:
        """Send `commands` and verify `checkpoints` in one round trip. Returns the replies and the newest checkpoint."""
        expected = [checkpoint for checkpoint in checkpoints if checkpoint]
        fields = [checkpoint[:NUMBER_BYTES] for checkpoint in expected]
        read_metadata = ("HMGET", self.keys.catalogue, "format", "newest", "longest", *fields)
        *replies, (stored_format, newest, max_list_length, *entries) = self.executor.send([*commands, read_metadata])
        self.check_format(stored_format)
        self.max_list_length = int(max_list_length or 0)
        for checkpoint, entry in zip(expected, entries, strict=True):
            if entry is None or entry[:_HASH_BYTES] != checkpoint[NUMBER_BYTES:]:
                raise StaleDataError(f"{self.keys.catalogue} was deleted or restored to an earlier state")
        return replies, newest


def _add_to_cache[K, V](cache: dict[K, V], entries: dict[K, V]) -> dict[K, V]:
    """Return `cache` with `entries` added. If that would exceed `MAX_CACHED_IDS`, keep `entries` alone if they fit."""
    if len(cache) + len(entries) > MAX_CACHED_IDS:
        return entries if len(entries) <= MAX_CACHED_IDS else cache
    cache.update(entries)
    return cache
