"""Hashes of the events and impressions that `merge_users` moved out of a user, which reject their redelivery.

MOVED_FIELD holds the Unix milliseconds of the latest one, and then the sorted hashes. They name no item and no target.
"""

import numpy as np
from mmh3 import mmh3_x64_128_digest

from feedloom.kernels.arrays import unpack_int64
from feedloom.kernels.types import Keys, Mask, Stamps
from feedloom.storage.documents import VersionedHash
from feedloom.storage.stamps import FLAG_MASK, TIME_SHIFT

MOVED_FIELD = b"em"


def hash_events(items: Keys, stamps: Stamps) -> Keys:
    """Return a hash of each event's item, time and type."""
    pairs = np.column_stack([items, stamps & ~FLAG_MASK]).astype("<i8")
    return unpack_int64(b"".join([mmh3_x64_128_digest(pair.tobytes())[:8] for pair in pairs]))


def hash_impressions(items: Keys, stamps: Stamps) -> Keys:
    """Return a hash of each impression's item and time. `stamps` are of events or of feedback rows."""
    return ~hash_events(items, stamps >> TIME_SHIFT << TIME_SHIFT)


def find_moved(document: VersionedHash, hashes: Keys) -> Mask:
    """Return a mask of the `hashes` that the user `document` has as moved."""
    return np.isin(hashes, document.get_words(MOVED_FIELD)[1:])


def add_moved(document: VersionedHash, hashes: Keys, latest_ms: int) -> None:
    """Add the `hashes` of events, of which the latest is at `latest_ms`."""
    if len(hashes):
        words = document.get_words(MOVED_FIELD)
        _store_hashes(document, np.union1d(words[1:], hashes), max([latest_ms, *words[:1].tolist()]))


def remove_moved(document: VersionedHash, hashes: Keys) -> None:
    """Accept the events with `hashes` again, because they are moving back to this user."""
    if len(words := document.get_words(MOVED_FIELD)):
        _store_hashes(document, np.setdiff1d(words[1:], hashes), int(words[0]))


def expire_moved(document: VersionedHash, until_ms: int) -> None:
    """Delete the hashes if all their events are at or before `until_ms`."""
    if document.fields.get(MOVED_FIELD) and document.get_words(MOVED_FIELD)[0] <= until_ms:
        document.put(MOVED_FIELD, b"")


def _store_hashes(document: VersionedHash, hashes: Keys, latest_ms: int) -> None:
    document.put(MOVED_FIELD, np.insert(hashes, 0, latest_ms).tobytes() if len(hashes) else b"")
