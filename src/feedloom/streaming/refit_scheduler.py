"""Runs `feedloom refit` on a schedule, in a child process, on one worker at a time.

Workers coordinate through two expiring keys: one marks the interval's refit as started, and the other is the lease of a
running one.
"""

import logging
import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress

from feedloom.engine import Engine
from feedloom.errors import StorageError
from feedloom.storage.keys import Keyspace
from feedloom.storage.steps import Steps
from feedloom.streaming.settings import WorkerSettings

_LEASE_TTL_SECONDS = 60
_SHUTDOWN_TIMEOUT_SECONDS = 5.0
_REFIT_COMMAND = (sys.executable, "-P", "-m", "feedloom.cli", "refit")
_log = logging.getLogger("feedloom")


class RefitScheduler:
    def __init__(self, settings: WorkerSettings, command: Sequence[str] = _REFIT_COMMAND) -> None:
        assert settings.refit_interval_seconds is not None
        self._interval_ms = max(round(settings.refit_interval_seconds * 1000), 1)
        self._command = [*command, f"--namespace={settings.namespace}", *settings.refit_arguments]
        self._redis_url = settings.redis_url
        prefix = Keyspace(settings.namespace).shared_prefix
        self._started_key = prefix + "refit:started"
        self._lease_key = prefix + "refit:lease"
        self._token = os.urandom(8).hex().encode()
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def poll(self, engine: Engine) -> None:
        """Start a refit if one is due, or renew the lease of the running one. Never waits for the refit."""
        with suppress(StorageError):  # the build scheduler and the consumer report an outage
            if self._process is None:
                if engine.service.follower.rejection is None and engine.executor.run(self._acquire_lease()):
                    self._start_process()
            elif (exit_status := self._process.poll()) is None:
                engine.executor.run(self._update_lease(is_running=True))
            else:
                self._process = None
                if exit_status:
                    _log.error("The refit failed with exit status %d; retrying after the interval.", exit_status)
                engine.executor.run(self._update_lease(is_running=False))

    def close(self) -> None:
        """Abort a running refit. Its lease expires."""
        if self._process is None:
            return
        self._process.terminate()
        try:
            self._process.wait(_SHUTDOWN_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._process = None

    def _start_process(self) -> None:
        _log.info("Starting a refit.")
        environment = os.environ | {"FEEDLOOM_REDIS": self._redis_url}  # an argument would expose a password
        try:
            self._process = subprocess.Popen(self._command, env=environment, stdin=subprocess.DEVNULL)
        except OSError as error:
            _log.error("Starting the refit failed; retrying after the interval: %s", error)

    def _acquire_lease(self) -> Steps[bool]:
        if any((yield [("GET", self._started_key), ("GET", self._lease_key)])):
            return False
        _, owner = yield [
            ("SET", self._lease_key, self._token, "NX", "EX", _LEASE_TTL_SECONDS),
            ("GET", self._lease_key),
        ]
        if owner != self._token:
            return False
        yield [("SET", self._started_key, self._token, "PX", self._interval_ms)]
        return True

    def _update_lease(self, is_running: bool) -> Steps[None]:
        """Renew or release the lease, unless another worker has taken it after it expired."""
        (owner,) = yield [("GET", self._lease_key)]
        if owner in (None, self._token):
            renewal = ("SET", self._lease_key, self._token, "EX", _LEASE_TTL_SECONDS)
            yield [renewal if is_running else ("DEL", self._lease_key)]
