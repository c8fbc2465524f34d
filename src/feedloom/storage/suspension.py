"""A user's suspension, as stored in their user document.

SUSPENDED_FIELD is the source of truth. The events stay stored, but those on items with keys up to DISCOUNT_BOUND_FIELD
are in no outbox, count or build. The bound moves in several commits, so that a long history blocks Redis only briefly.
"""

import numpy as np

from feedloom.kernels.types import Keys, Mask
from feedloom.storage.documents import VersionedHash
from feedloom.storage.event_values import Values, select_values
from feedloom.storage.summaries import EventPairs

SUSPENDED_FIELD = b"S"
DISCOUNT_BOUND_FIELD = b"Sk"  # an item key in decimal; absent if every event counts
MAX_ITEM_KEY = (1 << 63) - 1


def is_suspended(document: VersionedHash) -> bool:
    return bool(document.fields.get(SUSPENDED_FIELD))


def find_discounted(document: VersionedHash, items: Keys) -> Mask:
    """Return a mask of the `items` on which the user's events do not count."""
    bound = document.fields.get(DISCOUNT_BOUND_FIELD)
    return items <= int(bound) if bound else np.zeros(len(items), np.bool_)


def drop_discounted(document: VersionedHash, events: EventPairs, values: Values) -> tuple[EventPairs, Values]:
    """Return the user's flattened `events` and their `values`, without those that do not count."""
    if DISCOUNT_BOUND_FIELD not in document.fields:
        return events, values
    is_kept = ~find_discounted(document, events[::2])
    return events.reshape(-1, 2)[is_kept].ravel(), select_values(values, is_kept)
