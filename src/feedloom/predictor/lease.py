"""The lease that lets one process at a time write a Predictor's neighbour lists."""

import secrets
import threading
import time
from contextlib import suppress
from typing import Any, Self

from feedloom.errors import StorageError
from feedloom.predictor.id_store import ItemIdStore, StaleDataError
from feedloom.predictor.keyspace import STORAGE_FORMAT
from feedloom.storage.backoff import Backoff
from feedloom.storage.steps import Script

LEASE_TTL_SECONDS = 5.0  # how long a killed process blocks other writers
RENEWALS_PER_TTL = 5

_POLL_BACKOFF = Backoff(initial_seconds=0.001, max_seconds=0.02)
_LEASE = Script("lease", package="feedloom.predictor")


class WriteLease:
    """A context manager that waits for the lease, and renews it on a thread until `commit` or the end of the block.

    Every write raises `StaleDataError` if the lease has been lost.
    """

    def __init__(self, store: ItemIdStore) -> None:
        self.stored_settings = ""  # the JSON settings of all stored lists, or "" if they may differ
        self.removal_count = 0  # the removals that were pending when the lease was acquired
        self._store = store
        self._token = secrets.token_hex(8)
        self._released = threading.Event()
        self._max_list_length = 0

    def __enter__(self) -> Self:
        keys = self._store.keys
        self._store.refresh_metadata()
        retry_count = 0
        while not self._try_action("acquire"):
            time.sleep(_POLL_BACKOFF.get_delay(retry_count))
            retry_count += 1
        try:
            threading.Thread(target=self._renew_until_released, name="feedloom-lease", daemon=True).start()
            (settings, max_list_length), self.removal_count = self._store.send_reads(
                ("HMGET", keys.catalogue, "settings", "longest"), ("LLEN", keys.removals)
            )
        except BaseException:
            self.__exit__()
            raise
        self.stored_settings = (settings or b"").decode()
        self._max_list_length = int(max_list_length or 0)
        return self

    def __exit__(self, *_: object) -> None:
        if not self._released.is_set():
            self._released.set()
            with suppress(StorageError):  # the lease expires anyway
                self._try_action("release")

    def raise_max_list_length(self, length: int) -> None:
        """Raise the stored bound on list lengths to at least `length`. Readers size their commands by it."""
        if length > self._max_list_length:
            self._run_action("set_max_length", length)
            self._max_list_length = length

    def write_fields(self, deleted_fields: list[bytes], fields_and_values: list[bytes]) -> None:
        """Atomically delete and set fields of the lists hash. `fields_and_values` alternates the two."""
        self._run_action("write", len(deleted_fields), *deleted_fields, *fields_and_values)

    def clear_settings(self) -> None:
        """Delete the stored settings. Call it before writing with other settings, so that a crash forces a rebuild."""
        self._run_action("clear_settings")

    def commit(self, settings: str, removal_count: int, limit: int | None) -> None:
        """Store the lists' `settings` and `limit`, drop the oldest `removal_count` removals, and release the lease."""
        max_list_length = self._max_list_length if limit is None else min(limit, self._max_list_length)
        self._run_action("commit", settings, removal_count, STORAGE_FORMAT, max_list_length)
        self._released.set()

    def _renew_until_released(self) -> None:
        while not self._released.wait(LEASE_TTL_SECONDS / RENEWALS_PER_TTL):
            with suppress(StorageError):
                self._try_action("renew")

    def _run_action(self, action: str, *arguments: Any) -> None:
        if not self._try_action(action, *arguments):
            raise StaleDataError(f"the lease {self._store.keys.lease} expired or was deleted")

    def _try_action(self, action: str, *arguments: Any) -> bool:
        """Run one action of `lua/lease.lua`. Returns False, with nothing written, unless this token has the lease."""
        keys = self._store.keys
        script_keys = [keys.lease, keys.lists, keys.catalogue, keys.removals]
        command = _LEASE(script_keys, [self._token, int(LEASE_TTL_SECONDS * 1000), action, *arguments])
        return bool(self._store.executor.send([command])[0])
