"""Group commit: stores the events of concurrent `AsyncEngine.record` calls with one write.

A small write costs several round trips and little else, so a batch costs about as much as one of its calls.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress

from feedloom.engine.spool import LARGE_INPUT_SIZE
from feedloom.records import Event

MAX_CALL_EVENTS = 32  # a larger call is written separately
MAX_BATCH_EVENTS = LARGE_INPUT_SIZE - 1
MAX_DELAY_SECONDS = 0.005  # how long a batch waits for the previous one
BATCH_TIMEOUT_SECONDS = 0.25  # after this, one slow user or node no longer delays the other calls of a batch
# The event loop iterations in which a server answers the previous batch's clients and reads their next requests.
_LINGER_ITERATIONS = 2


class _Batch:
    def __init__(self) -> None:
        self.events: list[Event] = []
        self.callers: list[asyncio.Future[bool]] = []  # the result is whether the batch was stored


class EventBatcher:
    """`write_events` validates and stores events, and `get_time` reads the engine's clock.

    If a batch fails or times out, each of its calls writes its own events, and so gets its own result. That is
    idempotent, because every event is given its time beforehand.
    """

    def __init__(self, write_events: Callable[[Iterable[Event]], Awaitable[None]], get_time: Callable[[], float]):
        self._write_events = write_events
        self._get_time = get_time
        self._bind_loop(None)

    def _bind_loop(self, loop: asyncio.AbstractEventLoop | None) -> None:
        self._loop = loop
        self._pid = os.getpid()
        self._open_batch: _Batch | None = None
        self._latest_task: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    async def record_events(self, events: Iterable[Event]) -> None:
        """Return when Redis has stored `events`."""
        if (timed_events := self._assign_times(events)) is None:
            await self._write_events(events)
        elif not await self._add_to_batch(timed_events):
            await self._write_events(timed_events)

    def _assign_times(self, events: Iterable[Event]) -> list[Event] | None:
        """Return `events` with the current time as each one's default, or None if they cannot join a batch."""
        if not isinstance(events, (list, tuple)) or not 0 < len(events) <= MAX_CALL_EVENTS:
            return None
        if not all(isinstance(event, Event) for event in events):
            return None
        now = self._get_time()
        return [
            Event(event.user, event.item, event.type, now, event.value) if event.time is None else event
            for event in events
        ]

    def _add_to_batch(self, events: list[Event]) -> asyncio.Future[bool]:
        loop = asyncio.get_running_loop()
        if loop is not self._loop or self._pid != os.getpid():
            self._bind_loop(loop)
        batch = self._open_batch
        if batch is None or len(batch.events) + len(events) > MAX_BATCH_EVENTS:
            batch = self._open_batch = _Batch()
            # Not `create_task`, whose factory may start the task before any call has joined the batch.
            task = asyncio.Task(self._write_batch(batch, self._latest_task), loop=loop)
            self._latest_task = task
            self._tasks.add(task)
            task.add_done_callback(lambda _: self._finish_batch(batch, task))
        future = loop.create_future()
        batch.events += events
        batch.callers.append(future)
        return future

    async def _write_batch(self, batch: _Batch, previous_task: asyncio.Task[None] | None) -> None:
        if previous_task is not None and not previous_task.done():
            await asyncio.wait([previous_task], timeout=MAX_DELAY_SECONDS)
        del previous_task  # otherwise each task would keep all earlier ones alive
        for _ in range(_LINGER_ITERATIONS):
            await asyncio.sleep(0)
        if self._open_batch is batch:
            self._open_batch = None
        if len(batch.callers) == 1:
            await self._write_for_caller(batch.events, batch.callers[0])
            return
        with suppress(Exception):  # the call that caused it raises it again
            async with asyncio.timeout(BATCH_TIMEOUT_SECONDS):
                await self._write_events(batch.events)
            _wake_callers(batch, is_stored=True)

    async def _write_for_caller(self, events: list[Event], future: asyncio.Future[bool]) -> None:
        try:
            await self._write_events(events)
        except Exception as error:
            if not future.done():
                future.set_exception(error)
        else:
            if not future.done():
                future.set_result(True)

    def _finish_batch(self, batch: _Batch, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if self._open_batch is batch:  # the task was cancelled
            self._open_batch = None
        _wake_callers(batch, is_stored=False)


def _wake_callers(batch: _Batch, is_stored: bool) -> None:
    for future in batch.callers:
        if not future.done():
            future.set_result(is_stored)
