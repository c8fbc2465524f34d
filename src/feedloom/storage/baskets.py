"""Baskets in Redis: one record under each basket's id, and a log of changes in the same slot.

A record is 64-bit words: a hash of the basket's id, the number of its items, and their keys in ascending order.
"""

import struct
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from hashlib import blake2b

from feedloom.storage.change_log import ChangeLog, create_token, scan_hashes
from feedloom.storage.keys import Keyspace
from feedloom.storage.steps import Command, Script, Steps

SHARD_COUNT = 64
LOGGED_BYTES = 8 << 20  # the size of the change log; a process that is further behind reloads the baskets
_HEADER_BYTES = 16
_WRITE_BATCH_SIZE = 256
_MAX_WRITE_BYTES = 1 << 18
_REPLACE_BASKETS = Script("append_log", "replace_baskets")


def pack_basket(basket_id: bytes, items: Collection[int]) -> bytes:
    """Return the record of a basket. `items` are distinct item keys."""
    id_hash = blake2b(basket_id, digest_size=8).digest()
    return id_hash + struct.pack(f"<{len(items) + 1}q", len(items), *sorted(items))


def unpack_basket(record: bytes) -> tuple[int, ...]:
    """Return the item keys in `record`."""
    return struct.unpack_from(f"<{(len(record) - _HEADER_BYTES) // 8}q", record, _HEADER_BYTES)


class BasketStore:
    """Reads and writes the basket records of one namespace."""

    def __init__(self, keys: Keyspace) -> None:
        self.log = ChangeLog(keys.prefix + "{b}:changes")
        self.shards = [f"{keys.prefix}{{b}}:baskets:{shard}" for shard in range(SHARD_COUNT)]
        self._trim_marker_key = keys.prefix + "{b}:scrub"

    def write_records(self, records: Mapping[bytes, bytes]) -> Steps[None]:
        """Store `records`, which are keyed by basket id. A record with no items deletes the basket."""
        yield list(self._make_replace_commands(records))

    def check_existence(self, basket_ids: Sequence[bytes]) -> Steps[list[bool]]:
        """Return whether each of `basket_ids` is stored."""
        replies = yield [
            ("HEXISTS", self._get_shard(pack_basket(basket_id, ())), basket_id) for basket_id in basket_ids
        ]
        return [bool(reply) for reply in replies]

    def scan_records(self, visit: Callable[[dict[bytes, bytes]], Steps[None]]) -> Steps[None]:
        """Call `visit` with batches of records, keyed by basket id. Each record is visited at least once."""
        return scan_hashes(self.shards, visit)

    def load_records(self) -> Steps[tuple[bytes, bytes]]:
        """Return all records concatenated, and their log position. A basket's last record replaces its earlier ones."""
        snapshot = yield from self.log.read_snapshot(self.shards)
        return b"".join([*snapshot.fields.values(), *snapshot.payloads]), snapshot.position

    def trim_erased_records(self) -> Steps[None]:
        """Delete the log entries that may hold a deleted basket."""
        return self.log.trim_to_marker(self._trim_marker_key)

    def _get_shard(self, record: bytes) -> str:
        return self.shards[record[0] % SHARD_COUNT]

    def _make_replace_commands(self, records: Mapping[bytes, bytes]) -> Iterator[Command]:
        """Yield calls of `lua/replace_baskets.lua`, each small enough that it blocks Redis only briefly."""
        fixed_keys = [self.log.stream, self.log.head, self._trim_marker_key]
        shard_indices: dict[str, int] = {}  # in the script's KEYS, from 1
        arguments: list[bytes | int] = []
        byte_count = 0
        for record_count, (basket_id, record) in enumerate(records.items(), 1):
            shard_index = shard_indices.setdefault(self._get_shard(record), len(fixed_keys) + len(shard_indices) + 1)
            arguments += (shard_index, basket_id, record)
            byte_count += len(record)
            if record_count == len(records) or len(arguments) == 3 * _WRITE_BATCH_SIZE or byte_count > _MAX_WRITE_BYTES:
                yield _REPLACE_BASKETS([*fixed_keys, *shard_indices], [create_token(), LOGGED_BYTES, *arguments])
                shard_indices.clear()
                arguments.clear()
                byte_count = 0
