"""The latest events of a partitioned dataset, from which the profile is measured and the blends are trained."""

import math
from typing import NamedTuple

import numpy as np

from feedloom.builder.dataset import EVENT_FIELDS, BuildDataset, EventPositions
from feedloom.builder.first_events import find_first_events
from feedloom.builder.order_statistics import find_bounds, sample_values
from feedloom.builder.partitioned_dataset import PartitionedDataset
from feedloom.kernels.types import Floats, Indices, Mask
from feedloom.storage.array_encoding import Arrays
from feedloom.storage.event_values import expand_values
from feedloom.storage.steps import Steps

MAX_RECENT_EVENTS = 600_000  # covers the blend's window of requests and the older events of its time split
_FIELDS = EVENT_FIELDS[1:]  # all but `event_users`


class RecentEvents(NamedTuple):
    """The other arrays are parallel to the events of `dataset`, and describe them within their users' histories."""

    dataset: BuildDataset  # the MAX_RECENT_EVENTS latest events, and as many of the latest positive ones
    is_first: Mask  # whether it is the user's first event on its item
    is_first_positive: Mask
    previous_items: Indices  # of the user's previous event, or -1
    located_items: Indices  # of the user's last earlier event on an item with a location, or -1
    total_count: int  # of all events

    def get_ranked_time(self, rank: int) -> float:
        """Return the time of the event that has `rank` later ones. `rank` is less than MAX_RECENT_EVENTS."""
        return float(np.partition(self.dataset.event_times, -1 - rank)[-1 - rank])


def read_recent_events(dataset: PartitionedDataset) -> Steps[RecentEvents]:
    start_times = [-math.inf, -math.inf]  # of all events, and of positive ones
    if dataset.event_count > MAX_RECENT_EVENTS:
        samples = yield from dataset.map_chunks(_sample_times)
        start_times = [find_bounds(column, MAX_RECENT_EVENTS)[0] for column in zip(*samples, strict=True)]
    parts: list[Arrays] = []

    def add_part(part: Arrays) -> None:
        parts.append(part)
        if sum(len(part["event_times"]) for part in parts) > 3 * MAX_RECENT_EVENTS:  # many events have one time
            parts[:] = [_merge_parts(parts)]

    yield from dataset.visit_chunks(_select_events, *start_times, consume=add_part)
    columns = yield from dataset.executor.context.writer.compute(_merge_parts, parts)
    if np.isnan(columns["event_values"]).all():
        columns["event_values"] = expand_values(np.empty(0), len(columns["event_times"]))
    return RecentEvents(
        dataset=dataset.base.replace_columns(columns.pop("user_keys"), {name: columns.pop(name) for name in _FIELDS}),
        total_count=dataset.event_count,
        **columns,
    )


def _sample_times(dataset: BuildDataset) -> tuple[Floats, Floats]:
    return sample_values(dataset.event_times), sample_values(dataset.event_times[dataset.event_weights > 0])


def _select_events(dataset: BuildDataset, start_time: float, positive_start_time: float) -> Arrays:
    """Return the columns of the events since the start times."""
    users = dataset.event_users
    items = dataset.event_items
    is_positive = dataset.event_weights > 0
    events = np.flatnonzero(dataset.event_times >= np.where(is_positive, positive_start_time, start_time))
    is_first = np.zeros(len(items), bool)
    is_first[find_first_events(users, items, ~is_first, is_first, dataset.item_count)] = True
    is_first_positive = np.zeros(len(items), bool)
    is_first_positive[dataset.first_positive_events] = True
    located_events = np.where(np.isnan(dataset.items["lat"])[items], -1, np.arange(len(items)))
    last_located_events = np.concatenate([[-1], np.maximum.accumulate(located_events)])

    def get_own_items(earlier_events: EventPositions) -> Indices:
        return np.where((earlier_events >= 0) & (users[earlier_events] == users[events]), items[earlier_events], -1)

    return {
        **{name: getattr(dataset, name)[events] for name in _FIELDS},
        "user_keys": dataset.user_keys[users[events]],
        "is_first": is_first[events],
        "is_first_positive": is_first_positive[events],
        "previous_items": get_own_items(events - 1),
        "located_items": get_own_items(last_located_events[events]),
    }


def _merge_parts(parts: list[Arrays]) -> dict[str, np.ndarray]:
    """Return the latest events of `parts`, sorted by user and then by time. A tie goes to the greater user key."""
    if len(parts) == 1 and len(parts[0]["event_times"]) <= MAX_RECENT_EVENTS:
        return dict(parts[0])

    def concatenate_column(name: str) -> np.ndarray:
        return np.concatenate([part[name] for part in parts])

    events = np.argsort(concatenate_column("user_keys"), kind="stable")
    if len(events) > MAX_RECENT_EVENTS:
        by_time = np.argsort(concatenate_column("event_times")[events], kind="stable")
        is_positive = (concatenate_column("event_weights") > 0)[events[by_time]]
        events = events[np.union1d(by_time[-MAX_RECENT_EVENTS:], by_time[is_positive][-MAX_RECENT_EVENTS:])]
    return {name: concatenate_column(name)[events] for name in parts[0]}
