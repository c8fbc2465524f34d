"""Runs the I/O generators that share a key one at a time, so that their compare-and-sets do not conflict."""

import os
import threading
from collections import deque
from collections.abc import Hashable
from concurrent.futures import Future
from time import monotonic

from feedloom.storage.steps import Steps, Wait

LEASE_SECONDS = 1.0  # how long one generator may delay the others


class _Queue:
    """The waiters for one key. `expiry_time` is the end of the running generator's lease, by `monotonic`."""

    __slots__ = ("expiry_time", "waiters")

    def __init__(self) -> None:
        self.expiry_time = monotonic() + LEASE_SECONDS
        self.waiters: deque[Future[None]] | None = None


class KeyedQueue:
    """A FIFO queue for each key, which threads and asyncio tasks can share. In a forked process it starts empty.

    It is not a mutex: when a generator's lease expires, all of its waiters run. So a stalled call or a Redis outage
    delays them by one lease, and not by one timeout each.
    """

    def __init__(self) -> None:
        self._reset_process_state()

    def _reset_process_state(self) -> None:
        self._lock = threading.RLock()  # reentrant, because the garbage collector may close a generator at any time
        self._queues: dict[Hashable, _Queue] = {}
        self._pid = os.getpid()

    def run_in_order[T](self, key: Hashable, steps: Steps[T]) -> Steps[T]:
        """Run `steps` after the generators that were queued earlier with `key`."""
        if self._pid != os.getpid():
            self._reset_process_state()
        waiter: Future[None] | None = None
        new_queue = _Queue()
        with self._lock:
            queue = self._queues.setdefault(key, new_queue)
            if queue is not new_queue:
                waiter = Future()
                queue.waiters = queue.waiters or deque()
                queue.waiters.append(waiter)
        try:
            while waiter is not None and not waiter.done():
                if (seconds := queue.expiry_time - monotonic()) <= 0:
                    self._discard_queue(key, queue)
                    break
                yield Wait(futures=[waiter], seconds=seconds)
            return (yield from steps)
        finally:
            self._leave_queue(key, queue, waiter)

    def _discard_queue(self, key: Hashable, queue: _Queue) -> None:
        with self._lock:
            if self._queues.get(key) is queue:
                del self._queues[key]

    def _leave_queue(self, key: Hashable, queue: _Queue, waiter: Future[None] | None) -> None:
        """Remove a generator that has ended. If it held the lease, pass that to the first waiter."""
        with self._lock:
            if self._queues.get(key) is not queue:
                return
            if not queue.waiters:
                del self._queues[key]
            elif waiter is not None and not waiter.done():
                queue.waiters.remove(waiter)
            else:
                queue.expiry_time = monotonic() + LEASE_SECONDS
                queue.waiters.popleft().set_result(None)
