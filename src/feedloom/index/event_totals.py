"""Each item's number of events by type. Only `get_item_stats` reads them, so only it loads them."""

from collections import Counter, defaultdict

import numpy as np

from feedloom.kernels.arrays import unpack_int64
from feedloom.storage.change_log import LogReadResult
from feedloom.storage.documents import get_event_count_log
from feedloom.storage.feedback_rows import count_rows, unpack_blocks
from feedloom.storage.generations import GenerationReader
from feedloom.storage.keys import PARTITION_COUNT, Keyspace
from feedloom.storage.lock import CooperativeLock
from feedloom.storage.stamps import TYPE_MASK, TYPE_SHIFT
from feedloom.storage.steps import OFFLOAD_TO_THREAD, Steps, gather_steps

EVENT_TOTAL_ARRAYS = ":events"  # the name of a generation's totals
TYPE_BITS = TYPE_MASK << TYPE_SHIFT


class EventTotals:
    """A generation's totals, and the changes in the event count logs since."""

    def __init__(self, keys: Keyspace) -> None:
        self._generations = GenerationReader(keys)
        self._logs = [get_event_count_log(keys, partition) for partition in range(PARTITION_COUNT)]
        self._generation: str | None = None
        self._offsets: list[bytes] = []
        self._sums = np.empty((3, 0), np.int64)  # item keys in ascending order, type bits and counts
        self._changes: defaultdict[int, Counter[int]] = defaultdict(Counter)  # by item key and type code
        self._lock = CooperativeLock()

    def read_totals(self, generation: str, item_keys: list[int]) -> Steps[list[Counter[int]]]:
        """Return the current number of counted events of each item, by type code."""
        yield OFFLOAD_TO_THREAD
        yield from self._lock.acquire()
        try:
            yield from self._refresh(generation)
            starts = self._sums[0].searchsorted(item_keys).tolist()
            stops = self._sums[0].searchsorted(item_keys, "right").tolist()
            return [
                Counter({bits >> TYPE_SHIFT: count for bits, count in self._sums[1:, start:stop].T.tolist()})
                + self._changes.get(key, Counter())
                for key, start, stop in zip(item_keys, starts, stops, strict=True)
            ]
        finally:
            self._lock.release()

    def _refresh(self, generation: str) -> Steps[None]:
        tails: list[LogReadResult] = []
        if generation == self._generation:
            reads = [log.read_entries(offset) for log, offset in zip(self._logs, self._offsets, strict=True)]
            tails = yield from gather_steps(*reads)
        if not tails or not all(tail.is_contiguous for tail in tails):
            arrays, _, tails = yield from self._generations.read_logged_arrays(EVENT_TOTAL_ARRAYS, self._logs)
            self._sums = self._sums[:, :0] if arrays is None else arrays["sums"]
            self._changes.clear()
        rows, _ = unpack_blocks(unpack_int64(b"".join([payload for tail in tails for _, payload in tail.entries])))
        for key, bits, count in count_rows(rows, TYPE_BITS).T.tolist():
            self._changes[key][bits >> TYPE_SHIFT] += count
        self._offsets = [tail.position for tail in tails]
        self._generation = generation
