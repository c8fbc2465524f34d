"""Keeps an engine that has no configuration of its own on the namespace's deployed one.

There is no polling thread. A call checks the deployment's name at most once per CHECK_INTERVAL_SECONDS, and a page
adds that check to its first round trip. A new version loads in the background while calls use the previous one.
"""

import logging
import math
import socket
from collections.abc import Callable
from copy import copy
from time import monotonic

from feedloom.engine.compiled_config import CompiledConfig, compile_config
from feedloom.errors import ConfigError, InputError, StorageError
from feedloom.storage.deployments import Deployment, DeploymentStore
from feedloom.storage.keys import Keyspace
from feedloom.storage.lock import CooperativeLock
from feedloom.storage.steps import OFFLOAD_TO_THREAD, Spawn, Steps, Wait, continue_generator, resume_generator

CHECK_INTERVAL_SECONDS = 1.0
RETRY_SECONDS = 60.0  # after a version failed to load; the application may have registered its plug-in since
# The call that finds a new version waits for it as long as the engine has been idle, within these bounds. So a busy
# engine never stalls, and an idle one does not answer from a version that was replaced long ago.
MIN_WAIT_SECONDS = 0.05
MAX_WAIT_SECONDS = 5.0
_log = logging.getLogger("feedloom")

ApplyConfig = Callable[[CompiledConfig], Steps[None]]


class DeploymentFollower:
    """`apply_config` makes a configuration the engine's. It is called with `lock` held."""

    def __init__(self, keys: Keyspace, apply_config: ApplyConfig, is_following: bool) -> None:
        self.is_following = is_following
        self.next_check_time = -math.inf if is_following else math.inf  # by `monotonic`
        self.rejection: str | None = None  # why the current deployment is not in use
        self.lock = CooperativeLock()
        self._store = DeploymentStore(keys)
        self._apply_config = apply_config
        self._applied: Deployment | None = None
        self._latest_name: bytes | None = None  # of the latest deployment that was applied or rejected
        self._retry_time = math.inf

    def stop(self) -> None:
        """Stop following, because the engine now has its own configuration."""
        self.is_following = False
        self.next_check_time = math.inf
        self.rejection = None

    def update(self, report: bool = True) -> Steps[None]:
        """Check now, and wait until any new version is in use or rejected. `report` lets it store a rejection."""
        if self.is_following:
            (name,) = yield [self._store.version_command]
            if self._is_outdated(name):
                yield from self._load_with_lock(report)
            self._schedule_check()

    def check(self) -> Steps[None]:
        """Run a check that is due, in a round trip of its own."""
        wait_seconds = self._start_check()
        (name,) = yield [self._store.version_command]
        yield from self._finish_check(name, wait_seconds)

    def run_with_check[T](self, create_steps: Callable[[], Steps[T]]) -> Steps[T]:
        """Run a request whose first batch is safe to discard, and add a check that is due to that batch.

        If a new version is in use after the check, the request restarts.
        """
        applied = self._applied
        steps = create_steps()
        try:
            is_done, request = resume_generator(steps, None)
        except InputError:  # the surface may exist only in a newer version
            yield from self.update()
            return (yield from create_steps())
        try:
            if isinstance(request, list) and not is_done:
                wait_seconds = self._start_check()
                batch = copy(request)
                batch.append(self._store.version_command)
                *replies, name = yield batch
                if not isinstance(name, Exception):  # the batch may be error-tolerant
                    yield from self._finish_check(name, wait_seconds)
                if self._applied is not applied:
                    steps.close()
                    return (yield from create_steps())
                is_done, request = resume_generator(steps, replies)
            elif not is_done:
                yield from self.check()
            return request if is_done else (yield from continue_generator(steps, request))
        finally:
            steps.close()

    def retry_after_update(self, create_steps: Callable[[], Steps[None]]) -> Steps[None]:
        """Run a write that validates before it writes. If it is invalid, and there is a new version, run it again."""
        applied = self._applied
        try:
            yield from create_steps()
        except InputError:
            yield from self.update()
            if self._applied is applied:
                raise
            yield from create_steps()

    def _start_check(self) -> float:
        """Return how long the caller may wait for a new version. That is infinite until a check has succeeded."""
        if self.next_check_time == -math.inf:
            return math.inf
        overdue_seconds = monotonic() - self.next_check_time
        self._schedule_check()
        return min(max(overdue_seconds, MIN_WAIT_SECONDS), MAX_WAIT_SECONDS)

    def _finish_check(self, name: bytes | None, wait_seconds: float) -> Steps[None]:
        """Load the deployment `name` if it is new, waiting at most `wait_seconds`."""
        is_outdated = self._is_outdated(name)
        if is_outdated and wait_seconds == math.inf:
            yield from self._load_with_lock(report=True)
        elif is_outdated:
            future = yield Spawn(self._load_in_background())
            yield Wait(futures=[future], seconds=wait_seconds)
        self._schedule_check()

    def _schedule_check(self) -> None:
        self.next_check_time = monotonic() + CHECK_INTERVAL_SECONDS if self.is_following else math.inf

    def _is_outdated(self, name: bytes | None) -> bool:
        return name != self._latest_name or monotonic() >= self._retry_time

    def _load_in_background(self) -> Steps[None]:
        if not self.lock.try_acquire():
            return
        try:
            yield from self._load_latest(report=True)
        except Exception as error:  # nothing reads this job's result
            is_expected = isinstance(error, StorageError)
            _log.warning("Loading the deployment failed, and will be retried: %s", error, exc_info=not is_expected)
        finally:
            self.lock.release()

    def _load_with_lock(self, report: bool) -> Steps[None]:
        yield from self.lock.acquire()
        try:
            yield from self._load_latest(report)
        finally:
            self.lock.release()

    def _load_latest(self, report: bool) -> Steps[None]:
        """Apply the newest deployment that this process can load, or the built-in configuration if there is none."""
        history = yield from self._store.read_history()
        current = history.current
        name = current.name.encode() if current else None
        if not self.is_following or not self._is_outdated(name):
            return
        yield OFFLOAD_TO_THREAD
        errors = []
        for deployment in reversed(history.deployments):
            if deployment == self._applied or (error := (yield from self._try_deployment(deployment))) is None:
                break
            errors.append(error)
        else:
            if self._applied is not None and not history.is_truncated:
                yield from self._apply_config(compile_config())
                self._applied = None
                _log.info("Using the built-in configuration.")
        rejection = errors[0] if errors else None
        if current and rejection and (name, rejection) != (self._latest_name, self.rejection):
            version = self._applied.version if self._applied else "the built-in configuration"
            _log.error("Cannot load the deployed version %s, so keeping %s: %s", current.version, version, rejection)
        is_reported = current is not None and report and bool(rejection or self.rejection)
        self.rejection = rejection
        self._latest_name = name
        self._retry_time = monotonic() + RETRY_SECONDS if rejection else math.inf
        if current and is_reported:
            yield from self._store.report_rejection(current, socket.gethostname(), rejection)

    def _try_deployment(self, deployment: Deployment) -> Steps[str | None]:
        """Apply `deployment`, or return the reason why it cannot be loaded."""
        try:
            bundle = yield from self._store.read_bundle(deployment)
            compiled_config = compile_config(bundle)
        except StorageError:
            raise
        except Exception as error:  # a plug-in's validators may raise any exception
            return str(error) if isinstance(error, ConfigError) else repr(error)
        compiled_config.is_deployed = True
        yield from self._apply_config(compiled_config)
        self._applied = deployment
        _log.info("Using the deployed version %s.", deployment.version)
        return None
