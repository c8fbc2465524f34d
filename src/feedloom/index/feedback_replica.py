"""Keeps this process's `FeedbackCounts` current. They are loaded by the first request that reads them."""

import math
import time
from typing import Any, NamedTuple

import numpy as np

from feedloom.index.catalogue import Catalogue
from feedloom.index.feedback_caps import set_shard
from feedloom.index.feedback_counts import FEEDBACK_ARRAYS, FeedbackCounts
from feedloom.kernels.arrays import unpack_int64
from feedloom.storage.change_log import START_POSITION, LogReadResult, parse_contiguous_range
from feedloom.storage.feedback_rows import unpack_blocks
from feedloom.storage.generations import GenerationReader
from feedloom.storage.keys import PARTITION_COUNT, Keyspace
from feedloom.storage.lock import CooperativeLock
from feedloom.storage.pages import get_feedback_log
from feedloom.storage.steps import OFFLOAD_TO_THREAD, CommandBatch, Steps, gather_steps

POLL_SECONDS = 1.0  # between reads of the logs' heads, by the engine's clock or the real one
_OFFLOAD_THRESHOLD_BYTES = 1 << 18


class FeedbackPoll(NamedTuple):
    """Commands for a request's first round trip: perhaps the logs' heads, then a range for each of `partitions`."""

    commands: CommandBatch
    partitions: list[int]
    offsets: list[bytes]  # from which the ranges start


class FeedbackReplica:
    """A poll also reads the logs that probably changed, so that steady traffic needs no further round trip."""

    def __init__(self, keys: Keyspace) -> None:
        self.value: FeedbackCounts | None = None
        self.generation = ""  # of `value`
        self.written_partitions: set[int] = set()  # those whose log this process has appended to since the last poll
        self._expects_entries = False  # whether it has recorded impressions or events since then
        self._generations = GenerationReader(keys)
        self._logs = [get_feedback_log(keys, partition) for partition in range(PARTITION_COUNT)]
        self._heads_command = ("MGET", *(log.head.encode() for log in self._logs))
        self._offsets = [START_POSITION] * PARTITION_COUNT  # replaced, never modified
        self._active_partitions: set[int] = set()  # those that had changed at the last periodic poll
        self._poll_time = -math.inf
        self._poll_monotonic_time = -math.inf
        self._lock = CooperativeLock()

    def expect_entries(self, partitions: set[int]) -> None:
        """Make the next request read the logs of `partitions`, to which this process has just appended."""
        self.written_partitions |= partitions
        self._expects_entries |= bool(partitions)

    def make_poll(self, now: float, reads_own_pages: bool) -> FeedbackPoll | None:
        """Return the poll that is due, if any. With `reads_own_pages`, it is due after each page of this process."""
        is_periodic = (
            abs(now - self._poll_time) >= POLL_SECONDS or time.monotonic() - self._poll_monotonic_time >= POLL_SECONDS
        )
        if not (is_periodic or self._expects_entries or (reads_own_pages and self.written_partitions)):
            return None
        self._expects_entries = False
        written_partitions = self.written_partitions
        self.written_partitions = set()
        partitions = list(written_partitions.union(self._active_partitions) if is_periodic else written_partitions)
        offsets = self._offsets
        commands = [self._logs[partition].make_range_command(offsets[partition]) for partition in partitions]
        if is_periodic:
            self._poll_time = now
            self._poll_monotonic_time = time.monotonic()
            commands.insert(0, self._heads_command)
        return FeedbackPoll(commands=commands, partitions=partitions, offsets=offsets)

    def read_current_counts(self, catalogue: Catalogue, generation: str, now: float) -> Steps[FeedbackCounts]:
        """Return counts that include every log entry that was written before this call."""
        yield from self._lock.acquire()
        try:
            self._poll_time = -math.inf
            poll = self.make_poll(now, reads_own_pages=True)
            replies = yield poll.commands if poll else []
            return (yield from self._refresh_counts(catalogue, generation, poll, replies))
        finally:
            self._lock.release()

    def sync_counts(
        self, catalogue: Catalogue, generation: str, poll: FeedbackPoll | None, replies: list[Any]
    ) -> Steps[FeedbackCounts]:
        """Return the counts by the rows of `catalogue`, after applying the `replies` to `poll`.

        While another request refreshes them, it returns the current ones.
        """
        value = self.value
        if not self._lock.try_acquire():
            if value is not None and value.catalogue is catalogue:
                self._poll_time = -math.inf
                return value
            yield from self._lock.acquire()
        try:
            return (yield from self._refresh_counts(catalogue, generation, poll, replies))
        finally:
            self._lock.release()

    def _refresh_counts(
        self, catalogue: Catalogue, generation: str, poll: FeedbackPoll | None, replies: list[Any]
    ) -> Steps[FeedbackCounts]:
        value = self.value
        if value is None or generation != self.generation:
            return (yield from self._load_counts(catalogue, generation))
        if value.catalogue is not catalogue:
            yield OFFLOAD_TO_THREAD
            value = value.copy_for_catalogue(catalogue)
            self.value = value
        if poll is not None:
            tails = yield from self._read_tails(poll, replies)
            if not all(tail.is_contiguous for tail in tails.values()):
                return (yield from self._load_counts(catalogue, generation))
            self._offsets = yield from _apply_tails(value, self._offsets, tails)
        return value

    def _read_tails(self, poll: FeedbackPoll, replies: list[Any]) -> Steps[dict[int, LogReadResult]]:
        """Return the new entries by partition. A round trip reads those that the `replies` to `poll` lack."""
        offsets = self._offsets
        tails = {}
        incomplete_partitions = set()
        has_heads = len(replies) > len(poll.partitions)
        for partition, reply in zip(poll.partitions, replies[has_heads:], strict=True):
            tail = parse_contiguous_range(offsets[partition], reply) if poll.offsets is offsets else None
            if tail is None:
                incomplete_partitions.add(partition)
            elif tail.entries:
                tails[partition] = tail
        if has_heads:
            for partition, head in enumerate(replies[0]):
                if (head or START_POSITION) == offsets[partition]:
                    continue
                if partition not in tails or all(position != head for position, _ in tails[partition].entries):
                    incomplete_partitions.add(partition)
            self._active_partitions = incomplete_partitions | tails.keys()
        if incomplete_partitions:
            reads = [self._logs[partition].read_entries(offsets[partition]) for partition in incomplete_partitions]
            tails |= zip(incomplete_partitions, (yield from gather_steps(*reads)), strict=True)
        return tails

    def _load_counts(self, catalogue: Catalogue, generation: str) -> Steps[FeedbackCounts]:
        """Load the published generation, which may be later than `generation`, and the log entries since."""
        yield OFFLOAD_TO_THREAD
        arrays, offsets, tails = yield from self._generations.read_logged_arrays(FEEDBACK_ARRAYS, self._logs)
        value = FeedbackCounts.from_arrays(catalogue, arrays)
        self._offsets = yield from _apply_tails(value, offsets, dict(enumerate(tails)))
        self.value = value
        self.generation = generation
        return value


def _apply_tails(value: FeedbackCounts, offsets: list[bytes], tails: dict[int, LogReadResult]) -> Steps[list[bytes]]:
    """Add the entries of `tails` to `value`, and return the offsets after them."""
    if not tails:
        value.match_new_items()
        return offsets
    blocks = {partition: b"".join([payload for _, payload in tail.entries]) for partition, tail in tails.items()}
    if sum(map(len, blocks.values())) > _OFFLOAD_THRESHOLD_BYTES:
        yield OFFLOAD_TO_THREAD
    tables = [set_shard(unpack_blocks(unpack_int64(packed))[0], partition) for partition, packed in blocks.items()]
    value.add_rows(np.concatenate(tables))
    offsets = offsets.copy()
    for partition, tail in tails.items():
        offsets[partition] = tail.position
    return offsets
