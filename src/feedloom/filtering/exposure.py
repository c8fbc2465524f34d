"""Reads and updates what a user has been shown: a Bloom filter, and the served items that await an impression."""

import math
from typing import NamedTuple

import numpy as np

from feedloom.config.schema import ExposureSettings
from feedloom.filtering import bloom
from feedloom.filtering.request_state import REQUEST_STATE, RequestState
from feedloom.filtering.serving_log import append_servings, get_timed_keys, merge_timed_keys
from feedloom.index.catalogue_arrays import get_root_keys
from feedloom.kernels.arrays import unpack_int64
from feedloom.kernels.jit import compile_kernel
from feedloom.kernels.types import FLOAT, INT, INT32_ARRAY, Keys, Rows, Words
from feedloom.storage.documents import VersionedHash

FILTER_FIELD = b"x"  # the document field of the Bloom filter
HELD_FIELD = b"h"  # (item key, release time in Unix milliseconds) pairs
CAP_LOG_FIELD = b"c"  # the serving log that frequency caps count
_SCOPE_LOG_FIELD = b"l"  # a named scope's serving log, which assigns impressions to that scope
_TTL_MARGIN_SECONDS = 3600


class ExposureScope(NamedTuple):
    """The fields of the exposure document that hold one scope's state."""

    filter_field: bytes
    held_field: bytes
    log_field: bytes | None  # the default scope has no log

    @classmethod
    def from_name(cls, name: str | None) -> ExposureScope:
        """Return the scope `name`, or the default scope for None."""
        if name is None:
            return cls(filter_field=FILTER_FIELD, held_field=HELD_FIELD, log_field=None)
        suffix = f":{name}".encode()
        return cls(
            filter_field=FILTER_FIELD + suffix, held_field=HELD_FIELD + suffix, log_field=_SCOPE_LOG_FIELD + suffix
        )


DEFAULT_SCOPE = ExposureScope.from_name(None)


class ExposureFilter:
    """The methods modify `document` in memory, and the caller commits it. `now` is in Unix seconds."""

    def __init__(self, settings: ExposureSettings, cap_window: float = 0.0) -> None:
        self.cap_window = cap_window  # the longest of any frequency cap, in seconds
        self.window = settings.window
        self.error_rate = settings.error_rate
        self.hold_seconds = settings.hold
        self.ttl_seconds = math.ceil(max(1.25 * self.window, self.hold_seconds, cap_window)) + _TTL_MARGIN_SECONDS

    def contains_keys(self, document: VersionedHash, scope: ExposureScope, keys: Keys, now: float) -> list[bool]:
        """Return whether each item key is in the Bloom filter."""
        is_present: list[bool] = bloom.contains_each(document.get_words(scope.filter_field), keys, now).tolist()
        return is_present

    def count_exposures(self, document: VersionedHash, now: float) -> int:
        """Return the number of unexpired keys in the Bloom filters of all scopes."""
        scopes = [DEFAULT_SCOPE, *list_named_scopes(document)]
        return sum(bloom.count_keys(document.get_words(scope.filter_field), now) for scope in scopes)

    def record_served(
        self, document: VersionedHash, scope: ExposureScope, request_state: RequestState, rows: Rows, now: float
    ) -> None:
        """Add `rows` to the Bloom filter. `request_state` must have been created from `document`."""
        expiry_ms = bloom.compute_expiry(round(now * 1000), self.window)
        document.put(scope.filter_field, _add_rows(request_state, rows, expiry_ms, self.error_rate))
        document.ttl_seconds = self.ttl_seconds

    def hold_served(self, document: VersionedHash, scope: ExposureScope, keys: Keys, now: float) -> None:
        """Hold the items `keys` back for `hold_seconds`, while their impressions may arrive."""
        release_times_ms = np.full(len(keys), round((now + self.hold_seconds) * 1000))
        new_entries = np.column_stack([keys, release_times_ms])
        held_entries = get_timed_keys(document, scope.held_field, now)
        document.put(scope.held_field, held_entries.tobytes() + new_entries.tobytes())
        document.ttl_seconds = self.ttl_seconds

    def log_served(self, document: VersionedHash, log_field: bytes, keys: Keys, now: float) -> None:
        """Append the items `keys` to a named scope's log, so that `record_impressions` can find their scope."""
        append_servings(document, log_field, keys, now, self.window)

    def count_served(self, document: VersionedHash, keys: Keys, now: float) -> None:
        """Count a serving of each of the items `keys` toward frequency caps."""
        append_servings(document, CAP_LOG_FIELD, keys, now, self.cap_window)
        document.ttl_seconds = max(document.ttl_seconds, math.ceil(self.cap_window) + _TTL_MARGIN_SECONDS)

    def compute_expiries(self, times_ms: Words, now: float) -> Words:
        """Return the expiry of an impression at each of `times_ms`. A time after `now` is treated as `now`."""
        expiries_ms: Words = bloom.compute_expiry(np.minimum(times_ms, round(now * 1000)), self.window)
        return expiries_ms

    def record_impressions(self, document: VersionedHash, keys: Keys, expiries_ms: Words, now: float) -> None:
        """Record each impression in the named scopes that served its item, or else in the default scope.

        An item that the default scope has held is recorded there too.
        """
        if not (scopes := list_named_scopes(document)):
            self._add_impressions(document, DEFAULT_SCOPE, keys, expiries_ms, now)
            return
        is_in_named_scope = np.zeros(len(keys), bool)
        for scope in scopes:
            assert scope.log_field is not None
            is_served = np.isin(keys, get_timed_keys(document, scope.log_field, now - self.window)[:, 0])
            self._add_impressions(document, scope, keys[is_served], expiries_ms[is_served], now)
            is_in_named_scope |= is_served
        is_default = ~is_in_named_scope | np.isin(keys, document.get_words(HELD_FIELD)[::2])
        self._add_impressions(document, DEFAULT_SCOPE, keys[is_default], expiries_ms[is_default], now)

    def _add_impressions(
        self, document: VersionedHash, scope: ExposureScope, keys: Keys, expiries_ms: Words, now: float
    ) -> None:
        """Add each key to the Bloom filter until its expiry, and release the held items that it now covers."""
        distinct_expiries_ms = sorted(set(expiries_ms.tolist()))
        for expiry_ms in distinct_expiries_ms:
            if expiry_ms > now * 1000:
                slice_keys = keys[expiries_ms == expiry_ms] if len(distinct_expiries_ms) > 1 else keys
                words = document.get_words(scope.filter_field)
                document.put(scope.filter_field, bloom.add_keys(words, slice_keys, expiry_ms, now, self.error_rate))
                document.ttl_seconds = self.ttl_seconds
        if len(keys) and scope.held_field in document.fields:
            held_entries = get_timed_keys(document, scope.held_field, now)
            covered_keys = keys[expiries_ms > (now + self.hold_seconds) * 1000]
            document.put(scope.held_field, held_entries[~np.isin(held_entries[:, 0], covered_keys)].tobytes())


def list_named_scopes(document: VersionedHash) -> list[ExposureScope]:
    """Return the named scopes that have served items to the user of the exposure `document`."""
    prefix = _SCOPE_LOG_FIELD + b":"
    return [
        ExposureScope.from_name(field.removeprefix(prefix).decode())
        for field in document.fields
        if field.startswith(prefix) and b"/" not in field
    ]


def merge_exposure_field(document: VersionedHash, field: bytes, value: bytes) -> None:
    """Merge another document's `value` into `field`, idempotently. A field with no union keeps its stored value."""
    stored_value = document.get(field)
    kind = field.partition(b":")[0]
    if kind == FILTER_FIELD:
        document.put(field, bloom.merge_filters(unpack_int64(stored_value), unpack_int64(value)))
    elif stored_value and kind in (HELD_FIELD, CAP_LOG_FIELD, _SCOPE_LOG_FIELD):
        document.put(field, merge_timed_keys(unpack_int64(stored_value), unpack_int64(value)))
    else:
        document.put(field, stored_value or value)


@compile_kernel(REQUEST_STATE, INT32_ARRAY, INT, FLOAT, checked=False)
def _add_rows(request_state: RequestState, rows: Rows, expiry_ms: int, error_rate: float) -> bytes:
    """Return the request's Bloom filter with the root key of each row added."""
    eligibility = request_state.eligibility
    keys = get_root_keys(eligibility.items, rows)
    return bloom.add_keys(eligibility.bloom_words, keys, expiry_ms, eligibility.bounds.now, error_rate)
