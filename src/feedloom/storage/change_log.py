"""Change logs, which let each process update its replica by reading only what changed. See `lua/append_log.lua`."""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from feedloom.storage.steps import Command, Script, Steps, parse_map_reply

START_POSITION = b"0-0"
_READ_BATCH_SIZE = 500
_SCAN_BATCH_SIZE = 256
_TRIM_LOG = Script("trim_to_position", "trim_log")
_REDACT_LOG = Script("redact_log", "trim_log")


def create_token() -> int:
    """Return the random second part of a new entry's position."""
    return int.from_bytes(os.urandom(6), "little")


def get_sequence_number(position: bytes) -> int:
    """Return the first part of `position`, a stream id. It increases with each entry."""
    return int(position.partition(b"-")[0])


def scan_hashes(shards: Sequence[str], visit: Callable[[dict[bytes, bytes]], Steps[None]]) -> Steps[None]:
    """Call `visit` with batches of the fields of the hashes `shards`. Each field is visited at least once."""
    cursors = dict.fromkeys(shards, b"0")
    while cursors:
        replies = yield [("HSCAN", shard, cursor, "COUNT", _SCAN_BATCH_SIZE) for shard, cursor in cursors.items()]
        yield from visit({field: value for _, pairs in replies for field, value in parse_map_reply(pairs).items()})
        cursors = {shard: cursor for shard, (cursor, _) in zip(cursors, replies, strict=True) if int(cursor)}


class LogReadResult(NamedTuple):
    """The entries that a reader had not read, and its new position."""

    entries: list[tuple[bytes, bytes]]  # position, payload
    position: bytes
    is_contiguous: bool  # False if the entries do not continue from the reader's position, so that it must reload


def parse_contiguous_range(position: bytes, reply: list[Any]) -> LogReadResult | None:
    """Return the entries in the `reply` to `make_range_command(position)`, or None if it has a gap or is truncated."""
    entries = []
    for entry_position, (previous_position, payload) in reply:
        if previous_position != position:
            return None
        position = entry_position
        entries.append((position, payload))
    return None if len(reply) == _READ_BATCH_SIZE else LogReadResult(entries, position, is_contiguous=True)


class LogSnapshot(NamedTuple):
    """Applying `payloads` in order to `fields` gives the state at `position`."""

    fields: dict[bytes, bytes]
    payloads: list[bytes]  # of the entries that were appended during the scan
    position: bytes


class ChangeLog:
    """A Redis stream of chained entries, and the key `head`, which holds the position of the last one."""

    def __init__(self, name: str) -> None:
        self.stream = name
        self.head = name + ":head"

    def read_entries(self, position: bytes) -> Steps[LogReadResult]:
        """Return the entries after `position`, at least up to the head at the time of the call."""
        head, batch = yield [("GET", self.head), self.make_range_command(position)]
        if not head:  # entries without a head are invalid, and the next append deletes them
            return LogReadResult(entries=[], position=START_POSITION, is_contiguous=position == START_POSITION)
        head_number = get_sequence_number(head)
        entries = []
        is_contiguous = True
        while True:
            for entry_position, (previous_position, payload) in batch:
                if previous_position != position:
                    is_contiguous = False
                position = entry_position
                entries.append((position, payload))
            if len(batch) < _READ_BATCH_SIZE or get_sequence_number(position) >= head_number:
                break
            (batch,) = yield [self.make_range_command(position)]
        if entries and get_sequence_number(position) >= head_number:
            return LogReadResult(entries=entries, position=position, is_contiguous=is_contiguous)
        return LogReadResult(entries=entries, position=head, is_contiguous=is_contiguous and position == head)

    def read_snapshot(self, shards: Sequence[str]) -> Steps[LogSnapshot]:
        """Scan the hashes `shards`, whose changes this log records. The scan restarts if the log has a gap."""
        fields: dict[bytes, bytes] = {}
        payloads: list[bytes] = []
        position = START_POSITION
        is_contiguous = False

        def add_batch(batch: dict[bytes, bytes]) -> Steps[None]:
            nonlocal position, is_contiguous
            fields.update(batch)
            result = yield from self.read_entries(
                position
            )  # after each batch, before a bulk write can trim unread entries
            payloads.extend(payload for _, payload in result.entries)
            position = result.position
            is_contiguous = is_contiguous and result.is_contiguous

        while not is_contiguous:
            (head,) = yield [("GET", self.head)]
            fields.clear()
            payloads.clear()
            position = head or START_POSITION
            is_contiguous = True
            yield from scan_hashes(shards, add_batch)
        return LogSnapshot(fields=fields, payloads=payloads, position=position)

    def trim_entries(self, position: bytes, marker_key: str | None = None, shards: Sequence[str] = ()) -> Steps[None]:
        """Delete the entries before `position`, bytes included. Then delete `marker_key` if it holds `position`.

        With the catalogue's `shards` and a `marker_key`, entries are redacted instead; see `lua/redact_log.lua`.
        """
        script = _REDACT_LOG if shards else _TRIM_LOG
        script_keys = [self.stream, self.stream + ":copy"]
        if marker_key is not None:
            script_keys += [marker_key, *shards]
        is_first_call = True
        is_done = False
        while not is_done:
            (is_done,) = yield [script(script_keys, [position, int(is_first_call)])]
            is_first_call = False

    def trim_to_marker(self, marker_key: str, shards: Sequence[str] = ()) -> Steps[None]:
        """Trim to the position in `marker_key`, which a write sets when earlier entries hold data that it deleted."""
        (position,) = yield [("GET", marker_key)]
        if position:
            yield from self.trim_entries(position, marker_key, shards)

    def make_range_command(self, position: bytes) -> Command:
        """Return the command that reads one batch of the entries after `position`."""
        return ("XRANGE", self.stream, b"(" + position, "+", "COUNT", _READ_BATCH_SIZE)
