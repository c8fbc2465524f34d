"""Keeps this process's basket index current. It is loaded by the first request that needs it, or by `warm`."""

from typing import Any

from feedloom.index.baskets import BasketIndex
from feedloom.index.key_index import CapacityError
from feedloom.kernels.arrays import unpack_int64
from feedloom.kernels.types import NO_KEYS
from feedloom.storage.baskets import BasketStore
from feedloom.storage.change_log import START_POSITION, LogReadResult, get_sequence_number
from feedloom.storage.keys import Keyspace
from feedloom.storage.lock import CooperativeLock
from feedloom.storage.steps import OFFLOAD_TO_THREAD, Steps

_OFFLOAD_THRESHOLD_BYTES = 1 << 14


class BasketReplica:
    """The `LiveReplica` of the baskets."""

    def __init__(self, keys: Keyspace) -> None:
        self._store = BasketStore(keys)
        self.value = BasketIndex(NO_KEYS)
        self.version_command = ("GET", self._store.log.head.encode())
        self._position = b""  # in the change log; empty before the first load
        self._lock = CooperativeLock()

    def is_current(self, version: Any) -> bool:
        return bool((version or START_POSITION) == self._position)

    def refresh(self) -> Steps[None]:
        """Add every basket written before this call to `value`. Takes one round trip, unless it must load them all."""
        while True:
            start = self._position
            tail = (yield from self._store.log.read_entries(start)) if start else LogReadResult([], start, False)
            if tail.is_contiguous and not tail.entries:
                return
            yield from self._lock.acquire()
            try:
                if (yield from self._apply_tail(start, tail)):
                    return
            finally:
                self._lock.release()

    def _apply_tail(self, start: bytes, tail: LogReadResult) -> Steps[bool]:
        """Apply `tail`, read from `start`. Returns False if another request advanced the index, perhaps too little."""
        if not tail.is_contiguous:
            if self._position != start:
                return False
            yield OFFLOAD_TO_THREAD
            records, position = yield from self._store.load_records()
            self.value = BasketIndex(unpack_int64(records))
            self._position = position
            return True
        positions = [start, *(position for position, _ in tail.entries)]
        if self._position not in positions:
            return get_sequence_number(self._position) > get_sequence_number(tail.position)
        changes = b"".join([payload for _, payload in tail.entries[positions.index(self._position) :]])
        if len(changes) > _OFFLOAD_THRESHOLD_BYTES:
            yield OFFLOAD_TO_THREAD
        try:
            self.value.apply_changes(unpack_int64(changes))
        except CapacityError:
            yield OFFLOAD_TO_THREAD
            self.value = self.value.copy_with_capacity(unpack_int64(changes))
        self._position = tail.position
        return True
