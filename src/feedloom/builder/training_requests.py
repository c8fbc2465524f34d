"""Selects the past events that a build replays as requests."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from feedloom.builder.artifact import Artifact
from feedloom.builder.dataset import BuildDataset, EventPositions
from feedloom.builder.partitioned_dataset import PartitionedDataset
from feedloom.builder.recent_events import RecentEvents
from feedloom.builder.spill import ArrayRef
from feedloom.index.profile import DatasetProfile
from feedloom.index.view import ReplicaView

MIN_REQUESTS = 40  # a surface with fewer is not trained
_MIN_BUDGET = 600  # fewer requests do not move a small dataset's coefficients far enough from the fixed ones
MAX_REQUESTS = 2000
MAX_WINDOW_EVENTS = 100_000
# A build's other steps take time in proportion to these two sizes, and so does training, up to MAX_REQUESTS.
_EVENTS_PER_REQUEST = 1000
_USERS_AND_ITEMS_PER_REQUEST = 100
_MIN_EVENTS = 1000
_WINDOW_FRACTION = 0.1  # of all events
_MAX_USER_FRACTION = 0.05  # of a window's requests, so that one user or crawler cannot decide the result


class TrainingInputs(NamedTuple):
    """What a build has computed by the time that it trains the blends."""

    view: ReplicaView  # with the previous generation's artifacts
    partitions: PartitionedDataset
    recent: RecentEvents
    counts: Sequence[ArrayRef]  # the new generation's; see `Aggregates`
    profile: DatasetProfile
    user_digests: Sequence[ArrayRef]  # each with shape (users, 2)
    artifacts: Mapping[str, Artifact]  # those that were built
    replay_safe_arrays: Mapping[str, Mapping[str, ArrayRef]]  # results of `is_replay_safe` ones, in `local_files`

    @property
    def dataset(self) -> BuildDataset:
        """The latest events, from which the requests are drawn."""
        return self.recent.dataset


def compute_request_budget(dataset: PartitionedDataset) -> int:
    """Return the number of requests to replay in one build, which is 0 for a dataset that is too small."""
    event_count = dataset.event_count
    if event_count < _MIN_EVENTS:
        return 0
    budget = event_count // _EVENTS_PER_REQUEST
    budget += (dataset.user_count + dataset.base.item_count) // _USERS_AND_ITEMS_PER_REQUEST
    return min(max(budget, _MIN_BUDGET), MAX_REQUESTS)


def find_window_start(recent: RecentEvents, fraction: float = _WINDOW_FRACTION) -> float:
    """Return the time after which there are at most `fraction` of the events, and at most MAX_WINDOW_EVENTS."""
    return recent.get_ranked_time(min(int(recent.total_count * fraction), MAX_WINDOW_EVENTS))


def select_requests(recent: RecentEvents, start_time: float, max_count: int) -> EventPositions:
    """Return evenly spaced events after `start_time`, in time order, that a feed could have led to.

    Each is its user's first positive event on an item that already existed.
    """
    dataset = recent.dataset
    events = np.flatnonzero(recent.is_first_positive & (dataset.event_times > start_time))
    events = events[dataset.event_times[events] > dataset.items["created"][dataset.event_items[events]] + 0.001]
    users = dataset.event_users[events]
    later_counts = users.searchsorted(users, "right") - np.arange(len(users)) - 1
    events = events[later_counts < max(len(events) * _MAX_USER_FRACTION, 1)]
    events = events[np.argsort(dataset.event_times[events], kind="stable")]
    selected: EventPositions = events[np.linspace(0, len(events) - 1, min(len(events), max_count), dtype=np.intp)]
    return selected
