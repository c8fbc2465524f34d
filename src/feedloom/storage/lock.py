"""A mutex for I/O generators. A waiter yields, so it blocks neither an event loop nor the generators beside it."""

import os
import threading
from concurrent.futures import Future

from feedloom.storage.steps import Steps, Wait

_POLL_SECONDS = 1.0  # the longest wait before a waiter checks the lock again


class CooperativeLock:
    """A non-reentrant lock that threads and asyncio tasks can share. In a forked process it starts unlocked."""

    def __init__(self) -> None:
        self._reset_process_state()

    def _reset_process_state(self) -> None:
        self._state_lock = threading.Lock()
        self._waiters: list[Future[None]] | None = None  # None while the lock is free
        self._pid = os.getpid()

    @property
    def is_locked(self) -> bool:
        """Whether the lock is held, or was held at the fork if this process has not tried to acquire it."""
        return self._waiters is not None

    def acquire(self) -> Steps[None]:
        """Wait until the lock is free, and take it. The caller must call `release` in a `finally` block."""
        while not self.try_acquire():
            yield from self.wait_for_release()

    def try_acquire(self) -> bool:
        """Take the lock if it is free, and return whether it was."""
        if self._pid != os.getpid():  # the thread that held the lock does not exist in this process
            self._reset_process_state()
        with self._state_lock:
            if self._waiters is not None:
                return False
            self._waiters = []
            return True

    def wait_for_release(self) -> Steps[bool]:
        """Wait at most _POLL_SECONDS for the current holder, and return whether it released the lock."""
        waiters = self._waiters
        if waiters is None:
            return True
        released: Future[None] = Future()
        released.set_running_or_notify_cancel()  # so that the executor cannot cancel it
        waiters.append(released)
        if self._waiters is not waiters:  # another thread's `release` may have missed the new future
            return True
        yield Wait(futures=[released], seconds=_POLL_SECONDS)
        return released.done()

    def release(self) -> None:
        """Free the lock and wake its waiters. Does nothing if the lock is free."""
        waiters = self._waiters
        if waiters is not None:
            self._waiters = None
            for released in waiters:
                released.set_result(None)
