"""Starts a build when one is due, for `feedloom serve` and `feedloom worker`.

Schedulers coordinate through Redis alone: the manifest describes the latest build, and the lease shows a running one.
"""

import asyncio
import logging
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable
from threading import Thread
from typing import Literal, NamedTuple, Protocol

from feedloom.builder.settings import resolve_build_settings
from feedloom.engine import AsyncEngine, Engine
from feedloom.engine.build_context import create_build_context
from feedloom.engine.page_records import flush_pending_pages
from feedloom.engine.runtime import Runtime
from feedloom.errors import FeedloomError, StorageError
from feedloom.index.feedback_counts import FEEDBACK_ARRAYS
from feedloom.storage.change_log import START_POSITION
from feedloom.storage.documents import get_outbox
from feedloom.storage.generations import LEASE_TTL_SECONDS, GenerationManifest, GenerationReader
from feedloom.storage.keys import PARTITION_COUNT
from feedloom.storage.pages import get_feedback_log
from feedloom.storage.steps import Steps, gather_steps

POLL_SECONDS = 1.0
INITIAL_INTERVAL_SECONDS = 2.0  # between a new namespace's first builds; it doubles with each build
RETRY_SECONDS = 30.0  # after a failed build, for this scheduler; another may build at once
_FEEDBACK_INTERVAL_SECONDS = 86400.0  # between builds that only fold expired feedback into the item totals
_SKIPPED_EXIT_CODE = 3
_log = logging.getLogger("feedloom")

Outcome = Literal["built", "skipped", "failed"]


class BuildStatus(NamedTuple):
    last_build_time: float
    is_due: bool


def get_build_status(runtime: Runtime, interval: float | None) -> Steps[BuildStatus]:
    """A build is due if none is running, `interval` has passed, and its result could differ from the latest one."""
    generations = GenerationReader(runtime.keys)
    is_running = yield from generations.is_building()  # before the manifest, or a build that ends between is missed
    manifest, (catalogue_position, *offsets) = yield from gather_steps(
        generations.read_manifest(), _read_positions(runtime)
    )
    if interval is None or is_running or {catalogue_position, *offsets} == {START_POSITION.decode()}:
        return BuildStatus(last_build_time=manifest.built, is_due=False)
    has_new_events = offsets[:PARTITION_COUNT] != manifest.offsets
    feedback_offsets = manifest.log_offsets.get(FEEDBACK_ARRAYS, [START_POSITION.decode()] * PARTITION_COUNT)
    now = runtime.now()
    if manifest.name and abs(now - manifest.built) < min(interval, _get_ramp_interval(manifest, has_new_events)):
        return BuildStatus(last_build_time=manifest.built, is_due=False)
    retention = runtime.compiled_config.config.retention
    if (
        has_new_events
        or offsets[PARTITION_COUNT:] != feedback_offsets
        or (FEEDBACK_ARRAYS in manifest.array_chunks and now - manifest.built > _FEEDBACK_INTERVAL_SECONDS)
        or catalogue_position != manifest.catalogue_position
        or (manifest.next_event_time is not None and manifest.next_event_time <= now)
        or (retention.events, retention.items, retention.removals) != (None, None, None)
    ):
        return BuildStatus(last_build_time=manifest.built, is_due=True)
    resolved = yield from resolve_build_settings(create_build_context(runtime), manifest)
    has_new_settings = resolved.settings.model_dump(mode="json") != manifest.settings
    can_restore_artifact = any(name in resolved.artifacts for name in manifest.missing_code)
    return BuildStatus(last_build_time=manifest.built, is_due=has_new_settings or can_restore_artifact)


def _read_positions(runtime: Runtime) -> Steps[list[str]]:
    """Return the head of the catalogue's change log, then of each outbox, and then of each feedback log."""
    logs = [runtime.items.log]
    for get_log in (get_outbox, get_feedback_log):
        logs += [get_log(runtime.keys, partition) for partition in range(PARTITION_COUNT)]
    heads = yield [("GET", log.head) for log in logs]
    return [(head or START_POSITION).decode() for head in heads]


def _get_ramp_interval(manifest: GenerationManifest, has_new_events: bool) -> float:
    """Return the shorter interval of a new namespace, which applies only while its counts fit one chunk."""
    if manifest.chunks > 1:
        return float("inf")
    exponent = 0 if has_new_events and not manifest.chunks else min(manifest.sequence_number, 32)
    return INITIAL_INTERVAL_SECONDS * 2.0**exponent


class BuildJob(Protocol):
    def get_outcome(self) -> Outcome | None:
        """Return None while the build runs. Never blocks."""

    def close(self) -> None:
        """Abort the build if it is running. Its lease expires, and the next builder deletes its output."""


class BuildScheduler:
    """`interval` is in seconds, or None never to build. `on_outcome` is called with "built" or "failed"."""

    def __init__(
        self, interval: float | None, start_build: Callable[[], BuildJob], on_outcome: Callable[[Outcome], None]
    ) -> None:
        self.interval = interval
        self._start_build = start_build
        self._on_outcome = on_outcome
        self.last_build_time = 0.0
        self._job: BuildJob | None = None
        self._start_time = 0.0
        self._retry_time = 0.0
        self._has_storage_error = False

    def poll(self, engine: Engine) -> None:
        """Start a build if one is due. Never waits for a build."""
        try:
            engine.executor.run(self._poll_once(engine.service.runtime))
        except StorageError as error:
            self._log_storage_error(error)

    async def poll_forever(self, engine: AsyncEngine) -> None:
        try:
            while True:
                try:
                    await engine.executor.run(self._poll_once(engine.service.runtime))
                except StorageError as error:
                    self._log_storage_error(error)
                except Exception:  # nothing awaits this task, so an uncaught error would end all builds silently
                    _log.exception("The build scheduler failed, and retries in %g s.", RETRY_SECONDS)
                    await asyncio.sleep(RETRY_SECONDS)
                await asyncio.sleep(POLL_SECONDS)
        finally:
            self.close()

    def close(self) -> None:
        if self._job is not None:
            self._job.close()
            self._job = None

    def _poll_once(self, runtime: Runtime) -> Steps[None]:
        yield from flush_pending_pages(runtime)  # an idle server has no next request to send them
        yield from runtime.replica.poll_while_idle(runtime.now())
        # A child process takes seconds to reach the lease. This advisory key stops other schedulers starting one too.
        claim_key = runtime.keys.shared_prefix + "build-claim"
        claim = "SET", claim_key, 1, "PX", int(LEASE_TTL_SECONDS * 1000)
        if self._job is not None:
            if (outcome := self._job.get_outcome()) is None:
                yield [claim]
            else:
                self.close()
                self._record_outcome(outcome)
                yield [("DEL", claim_key)]
        self.last_build_time, is_due = yield from get_build_status(runtime, self.interval)
        self._has_storage_error = False
        if is_due and self._job is None and time.monotonic() >= self._retry_time:
            (is_claimed,) = yield [(*claim, "NX")]
            if is_claimed:
                self._job = self._start_build()
                self._start_time = time.monotonic()

    def _record_outcome(self, outcome: Outcome) -> None:
        if outcome == "skipped":
            _log.info("Another process has taken this build.")
            return
        self._on_outcome(outcome)
        if outcome == "built":
            _log.info("Built in %.0f s.", time.monotonic() - self._start_time)
        else:
            self._retry_time = time.monotonic() + min(RETRY_SECONDS, self.interval or 0)

    def _log_storage_error(self, error: StorageError) -> None:
        if not self._has_storage_error:
            _log.warning("Cannot tell whether a build is due: %s", error)
        self._has_storage_error = True


class ProcessBuild:
    """A build in a low-priority child process. It shares no GIL with its parent, which survives an OOM kill of it."""

    def __init__(self, url: str, config: str | None, namespace: str, interval: float | None) -> None:
        context = multiprocessing.get_context("spawn")  # a fork would copy locks that other threads hold
        self._process = context.Process(target=_run_child_build, args=(url, config, namespace, interval))
        self._process.start()
        _log.info("Building, in process %d.", self._process.pid)

    def get_outcome(self) -> Outcome | None:
        if (exit_code := self._process.exitcode) is None:
            return None
        if exit_code in (0, _SKIPPED_EXIT_CODE):
            return "skipped" if exit_code else "built"
        _log.error("The build %s.", f"was killed by signal {-exit_code}" if exit_code < 0 else "failed")
        return "failed"

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._process.close()


class TaskBuild:
    """A build on this process's threads, for an engine that a child process cannot open, such as memory://."""

    def __init__(self, engine: AsyncEngine) -> None:
        self._task = asyncio.create_task(engine.build(wait=False))
        _log.info("Building.")

    def get_outcome(self) -> Outcome | None:
        if not self._task.done():
            return None
        if error := self._task.exception():
            _log.error("The build failed: %s", error, exc_info=None if isinstance(error, FeedloomError) else error)
            return "failed"
        return "built" if self._task.result() else "skipped"

    def close(self) -> None:
        self._task.cancel()


def _run_child_build(url: str, config: str | None, namespace: str, interval: float | None) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal also sends it to the parent, which closes this job
    Thread(target=_exit_with_parent, daemon=True).start()
    if hasattr(os, "nice"):
        os.nice(10)
    try:
        with Engine(url, config=config, namespace=namespace) as engine:
            engine.executor.run(engine.service.follower.update())
            status = engine.executor.run(get_build_status(engine.service.runtime, interval))
            is_built = status.is_due and engine.build(wait=False)
    except FeedloomError as error:
        sys.exit(f"feedloom: {error}")
    sys.exit(0 if is_built else _SKIPPED_EXIT_CODE)


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
