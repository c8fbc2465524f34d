"""Read-only access to the Redis keys of the Ruby gem `predictor`."""

import re
from collections.abc import Iterator
from itertools import batched

from feedloom.errors import InputError
from feedloom.storage.executor import RedisExecutor

_SCAN_COUNT = 500
_KEY_BATCH_SIZE = 50


class GemReader:
    """Reads one recommender. `prefix` is the part of its keys before `:all_items`, such as `predictor:Courses`."""

    def __init__(self, executor: RedisExecutor, prefix: str) -> None:
        self._executor = executor
        self._prefix = prefix

    def read_item_ids(self) -> list[str]:
        """Return the members of the recommender's `all_items`."""
        return next(self._read_members([f"{self._prefix}:all_items".encode()]))

    def read_sets(self, matrix: str) -> Iterator[tuple[str, list[str]]]:
        """Yield the id and item ids of each set. A set id is the rest of its key, and may contain colons."""
        key_prefix = f"{self._prefix}:{matrix}:items:"
        keys = self._scan_set_keys(_escape_glob(key_prefix) + "?*")
        for key, item_ids in zip(keys, self._read_members(keys), strict=True):
            yield _decode_id(key, key).removeprefix(key_prefix), item_ids

    def list_prefixes(self) -> list[str]:
        """Return the prefix of every recommender in the database."""
        return [key.decode(errors="replace").removesuffix(":all_items") for key in self._scan_set_keys("*:all_items")]

    def _scan_set_keys(self, pattern: str) -> list[bytes]:
        """Return the sorted keys of type set that match `pattern`. The gem uses one server, so one SCAN suffices."""
        keys = set()
        cursor = None
        while cursor != 0:
            command = ("SCAN", cursor or 0, "MATCH", pattern, "COUNT", _SCAN_COUNT, "TYPE", "set")
            cursor, batch = self._executor.send([command])[0]
            cursor = int(cursor)
            keys.update(batch)
        return sorted(keys)

    def _read_members(self, keys: list[bytes]) -> Iterator[list[str]]:
        """Yield the members of each of `keys`, in order."""
        for batch in batched(keys, _KEY_BATCH_SIZE):
            replies = self._executor.send([("SSCAN", key, 0, "COUNT", _SCAN_COUNT) for key in batch])
            for key, (cursor, members) in zip(batch, replies, strict=True):
                while int(cursor):
                    cursor, next_members = self._executor.send([("SSCAN", key, cursor, "COUNT", _SCAN_COUNT)])[0]
                    members += next_members
                yield [_decode_id(member, key) for member in members]


def _escape_glob(text: str) -> str:
    """Return a Redis glob pattern that matches only `text`."""
    return re.sub(r"[\\*?\[\]]", r"\\\g<0>", text)


def _decode_id(value: bytes, key: bytes) -> str:
    """Decode `value` as UTF-8, or raise an `InputError` that names `key`."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        raise InputError(f"the id {value!r:.80} at the key {key!r:.200} is not UTF-8") from None
