"""Bounded logs of the items that were served to a user, in fields of their exposure document."""

from collections import Counter
from operator import itemgetter

import numpy as np

from feedloom.kernels.types import Keys, Words
from feedloom.storage.documents import VersionedHash

MAX_LOG_LENGTH = 4096  # entries
_ENTRY_BYTES = 16

type TimedKeys = Words  # shape (entries, 2): an item key and Unix milliseconds


def get_timed_keys(document: VersionedHash, field: bytes, after_seconds: float) -> TimedKeys:
    """Return the entries of `field` whose time is later than the Unix time `after_seconds`."""
    entries = document.get_words(field).reshape(-1, 2)
    return entries[entries[:, 1] > after_seconds * 1000]


def append_servings(document: VersionedHash, field: bytes, keys: Keys, now: float, window: float) -> None:
    """Log a serving of each of `keys`. Keep the latest MAX_LOG_LENGTH entries of the last `window` seconds."""
    stored = document.get(field)
    if stored and int.from_bytes(stored[8:_ENTRY_BYTES], "little") <= (now - window) * 1000:  # the oldest has expired
        stored = get_timed_keys(document, field, now - window).tobytes()
    new_entries = np.empty((len(keys), 2), np.int64)
    new_entries[:, 0] = keys
    new_entries[:, 1] = round(now * 1000)
    document.put(field, (stored + new_entries.tobytes())[-MAX_LOG_LENGTH * _ENTRY_BYTES :])


def merge_timed_keys(first: Words, second: Words) -> bytes:
    """Return the latest MAX_LOG_LENGTH entries of two flattened logs. Entries that both have are not duplicated."""
    first_counts, second_counts = (Counter(map(tuple, log.reshape(-1, 2).tolist())) for log in (first, second))
    entries = sorted((first_counts | second_counts).elements(), key=itemgetter(1))
    return np.array(entries[-MAX_LOG_LENGTH:], np.int64).tobytes()
