"""Exponential backoff, for every loop that retries."""

import random
import time
from dataclasses import dataclass

from feedloom.errors import StorageError
from feedloom.storage.steps import Wait

CAS_TIMEOUT_SECONDS = 10.0  # how long a compare-and-set retries after its first conflict
_MAX_DOUBLINGS = 64  # prevents a float overflow in a loop that retries without limit


@dataclass(frozen=True, slots=True, kw_only=True)
class Backoff:
    """A delay that doubles with each retry, from `initial_seconds` up to `max_seconds`."""

    initial_seconds: float
    max_seconds: float
    has_jitter: bool = False  # multiply by a uniform random fraction, so that competing callers do not retry together

    def get_delay(self, retry_count: int = 0) -> float:
        """Return the seconds to wait before a retry that follows `retry_count` earlier retries."""
        seconds = min(self.initial_seconds * 2.0 ** min(retry_count, _MAX_DOUBLINGS), self.max_seconds)
        return seconds * random.random() if self.has_jitter else seconds


_CONFLICT_BACKOFF = Backoff(initial_seconds=0.0004, max_seconds=0.03, has_jitter=True)


class ConflictBackoff:
    """Counts the conflicts of one compare-and-set loop, and limits its duration."""

    def __init__(self) -> None:
        self._conflict_count = 0
        self._deadline = 0.0

    def record_conflict(self, key: str | None = None) -> Wait:
        """Return the wait before the next attempt. After CAS_TIMEOUT_SECONDS, raise a StorageError that names `key`."""
        if self._conflict_count == 0:
            self._deadline = time.monotonic() + CAS_TIMEOUT_SECONDS
        self._conflict_count += 1
        if time.monotonic() > self._deadline:
            operation = "compare-and-set" if key is None else f"compare-and-set on {key!r}"
            raise StorageError(
                f"{operation} timed out after {CAS_TIMEOUT_SECONDS:g} s "
                f"and {self._conflict_count} write conflicts; retry the call"
            )
        return Wait(futures=(), seconds=_CONFLICT_BACKOFF.get_delay(self._conflict_count - 1))
