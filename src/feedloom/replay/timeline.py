"""An interaction log held in memory, in playback order."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from hashlib import blake2b
from typing import NamedTuple

import numpy as np

from feedloom.config import IMPRESSION
from feedloom.errors import InputError
from feedloom.ingest import EventColumns, Log
from feedloom.records import Attributes, Event, Item, parse_bounded_attributes, parse_id
from feedloom.replay.array_types import Mask

UNDATED_EFFECTS = {
    "events": "count as older than all others",
    "items": "count as present from the start",
    "follows": "count as present from the start, which may overestimate nominators that use them",
    "baskets": "count as present from the start",
}


class LogPosition(NamedTuple):
    """A time in Unix seconds, and the numbers of earlier events and baskets, which order records of equal time."""

    time: float
    event_count: int
    basket_count: int


class Timeline:
    """The records of a log, sorted by time. The input's row order has no effect.

    With `basket_mode`, baskets are the test data. If none has a time, they get pseudo-random times after all other
    records, and `is_shuffled` is true.
    """

    def __init__(self, log: Log, basket_mode: bool = False) -> None:
        _check_test_data(log, basket_mode)
        all_events = log.event_columns()
        is_impression = np.array([name == IMPRESSION for name in all_events.types], bool)[all_events.type]
        if not basket_mode and is_impression.all():
            raise InputError("this test needs events that show interest, and the input has only impressions")
        self.events = _filter_events(all_events, ~is_impression)
        self.impressions = _filter_events(all_events, is_impression)
        self.user_attributes = {
            parse_id(user, "user_attributes: a user"): parse_bounded_attributes(
                attributes, f"user_attributes[{user!r}]"
            )
            for user, attributes in log.user_attributes.items()
        }
        self._request_attributes = log.request_attributes
        self.record_counts = log.counts
        self.undated_counts = dict(log.undated)

        end_time = max(log.last_moment or 0.0, 0.0)
        baskets = list(log.baskets())
        known_times = [basket.time for basket in baskets if basket.time is not None]
        self.is_shuffled = basket_mode and not known_times
        if self.is_shuffled:
            basket_times = [end_time + 1 + hash_to_fraction(basket.id) for basket in baskets]
        else:
            basket_times = [basket.time or 0.0 for basket in baskets]
        order = np.argsort(basket_times, kind="stable")
        self.baskets = [baskets[index] for index in order]
        self.basket_times = np.array(basket_times, float)[order]

        dated_event_times = all_events.time[all_events.time > 0]
        self.start_time = min([*dated_event_times[:1].tolist(), *known_times[:1], end_time])

        self.items = list(map(_compact_embedding, log.items()))
        self.item_times = [_get_creation_time(item) for item in self.items]
        for item in self.items[: log.undated.get("items", 0)]:  # undated items sort first
            item.created = self.start_time - 1
        self.follows = list(log.follows())
        self.follow_times = [-math.inf if follow.time is None else follow.time for follow in self.follows]

    def describe_undated_records(self) -> list[str]:
        """Return a report note for each kind of record that has rows without a time."""
        effects = dict(UNDATED_EFFECTS)
        if self.is_shuffled:
            effects["baskets"] = "are split at random"
        return [
            f"{count:,} {kind} have no time, so they {effects[kind]}." for kind, count in self.undated_counts.items()
        ]

    def get_request_attributes(self, user: str | None, position: LogPosition) -> Attributes | None:
        """Return the attributes of the user's request at `position`, if the log has any."""
        attributes = self._request_attributes(user, position.time) if self._request_attributes else None
        return None if attributes is None else parse_bounded_attributes(attributes, "request_attributes")

    def find_position(self, time: float) -> LogPosition:
        """Return the position just before all records at `time`."""
        return LogPosition(
            time=time,
            event_count=int(self.events.time.searchsorted(time)),
            basket_count=int(self.basket_times.searchsorted(time)),
        )

    def count_items_before(self, time: float) -> int:
        return bisect_left(self.item_times, time)

    def count_follows_before(self, time: float) -> int:
        return bisect_left(self.follow_times, time)

    def count_impressions_before(self, time: float) -> int:
        return int(self.impressions.time.searchsorted(time))


def iterate_events(columns: EventColumns, start: int, stop: int) -> Iterator[Event]:
    """Yield rows `start` to `stop - 1` of `columns` as `Event` objects."""
    arrays = columns.user, columns.item, columns.type, columns.time, columns.value
    for user, item, event_type, time, value in zip(*[array[start:stop].tolist() for array in arrays], strict=True):
        yield Event(
            user=columns.users[user],
            item=columns.items[item],
            type=columns.types[event_type],
            time=time,
            value=None if math.isnan(value) else value,
        )


def hash_to_fraction(*values: object) -> float:
    """Hash `values` to a uniformly distributed number in [0, 1), the same in every process."""
    return int.from_bytes(blake2b(repr(values).encode(), digest_size=6).digest()) / 2**48


def _check_test_data(log: Log, basket_mode: bool) -> None:
    kind = "baskets" if basket_mode else "events"
    if not log.counts.get(kind):
        raise InputError(f"this test needs {kind}, and the input has none")
    if not basket_mode and log.undated.get("events") == log.counts["events"]:
        raise InputError("the events have no times, so they cannot be played in order; add a time column")


def _filter_events(columns: EventColumns, mask: Mask) -> EventColumns:
    return replace(
        columns,
        time=columns.time[mask],
        user=columns.user[mask],
        item=columns.item[mask],
        type=columns.type[mask],
        value=columns.value[mask],
    )


def _compact_embedding(item: Item) -> Item:
    """Convert the item's embedding, in place, to a float32 array, which has an eighth of a list's size."""
    if item.embedding is not None:
        item.embedding = np.array(item.embedding, np.float32)
    return item


def _get_creation_time(item: Item) -> float:
    """Return `item.created` in Unix seconds, or -inf if the item is undated."""
    if item.created is None:
        return -math.inf
    assert isinstance(item.created, float)
    return item.created
