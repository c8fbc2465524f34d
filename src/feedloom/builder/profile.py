"""Computes the `DatasetProfile` from the latest events."""

from dataclasses import replace

import numpy as np

from feedloom.builder.dataset import BuildDataset, EventPositions
from feedloom.builder.partitioned_dataset import PartitionedDataset
from feedloom.builder.recent_events import RecentEvents
from feedloom.index.geo import compute_distances
from feedloom.index.profile import DatasetProfile
from feedloom.kernels.jit import compile_kernel
from feedloom.kernels.types import FLOAT, FLOAT64_ARRAY, INT, INT32_ARRAY, Floats, Indices, Keys, Words
from feedloom.storage.steps import Steps

_MIN_EVENTS = 200  # with fewer, a statistic keeps its default
_MAX_RECENT_EVENTS = 40_000
_MAX_HALF_LIFE_EVENTS = 500_000
_HALF_LIVES = 1800.0 * 2.0 ** np.arange(13)  # half an hour to 85 days
_CONTROL_SHIFT = 50  # the control for an event is the event this many positions earlier in time


def compute_profile(partitions: PartitionedDataset, recent: RecentEvents) -> Steps[DatasetProfile]:
    """Measure from the recent events that are a user's first on an item, because a feed rarely shows an item twice."""
    writer = partitions.executor.context.writer
    if recent.total_count < _MIN_EVENTS:
        return DatasetProfile()
    events = yield from writer.compute(_sample_events, recent)
    if len(events) < _MIN_EVENTS:
        return DatasetProfile()
    profile = yield from writer.compute(_measure_events, recent, events)
    return replace(profile, **(yield from _compute_loyalty(partitions, recent.dataset, events)))


def _sample_events(recent: RecentEvents) -> EventPositions:
    """Return the events to measure, sorted by user and then by item."""
    dataset = recent.dataset
    start_time = recent.get_ranked_time(min((recent.total_count - 1) // 2, _MAX_RECENT_EVENTS - 1))
    events = np.flatnonzero(recent.is_first & (dataset.event_times >= start_time) & (dataset.event_weights > 0))
    events = events[dataset.event_times[events] > dataset.items["created"][dataset.event_items[events]] + 0.001]
    order = np.argsort(dataset.event_users[events].astype(np.int64) << 32 | dataset.event_items[events])
    sorted_events: EventPositions = events[order]
    return sorted_events


def _measure_events(recent: RecentEvents, events: EventPositions) -> DatasetProfile:
    dataset = recent.dataset
    created = dataset.items["created"][dataset.event_items[events]]
    times = dataset.event_times[events]
    return DatasetProfile(
        half_life=_select_half_life(dataset, events),
        typical_age=max(float(np.median(times - created)), 60.0),
        novelty=_compute_novelty(dataset, created, times),
        evidence=1.0,
        **_compute_locality(recent, events),
    )


def _compute_novelty(dataset: BuildDataset, created: Floats, times: Floats) -> float:
    """Compare the log recency rank of each event's item with that of a random item that existed at the time."""
    creation_times = np.sort(dataset.items["created"])
    existing_counts = creation_times.searchsorted(times)
    recency_ranks = existing_counts - creation_times.searchsorted(created)
    random_log_ranks = np.maximum(np.log(existing_counts) - 1, 1)
    return float(np.clip(1 - np.log(recency_ranks).mean() / random_log_ranks.mean(), 0, 1))


def _compute_loyalty(
    partitions: PartitionedDataset, dataset: BuildDataset, events: EventPositions
) -> Steps[dict[str, float]]:
    """Return the log odds ratio that a user already knows the author of their own event, against a control event's.

    The result is empty if too few `events` have an author.
    """
    authors = dataset.items["author"]
    events = events[authors[dataset.event_items[events]] >= 0]
    if len(events) < _MIN_EVENTS:
        return {}
    events = events[np.lexsort((dataset.event_items[events], dataset.event_times[events]))]
    event_authors = authors[dataset.event_items[events]]
    queries = (
        dataset.user_keys[dataset.event_users[events]],
        np.array([event_authors, np.roll(event_authors, _CONTROL_SHIFT)]),
        dataset.event_times[events],
    )
    known_counts = np.sum((yield from partitions.map_chunks(_count_known_authors, *queries)), axis=0)
    own_odds, control_odds = (known_counts + 1) / (len(events) - known_counts + 1)
    return {"loyalty": float(np.clip(np.log(own_odds / control_odds), 0, 3))}


def _count_known_authors(dataset: BuildDataset, user_keys: Keys, authors: Indices, times: Floats) -> Words:
    """Count, for each row of `authors`, the columns whose user has an event on that author before the column's time."""
    is_present = np.isin(user_keys, dataset.user_keys)
    if not is_present.any():
        return np.zeros(len(authors), np.int64)
    users = dataset.user_keys.searchsorted(user_keys[is_present])
    history = np.flatnonzero(np.isin(dataset.event_users, users))
    history_authors = dataset.items["author"][dataset.event_items[history]]
    pairs, first_indices = np.unique(
        (dataset.event_users[history].astype(np.int64) << 32) + history_authors, return_index=True
    )
    queries = (users << 32) + authors[:, is_present]
    indices = np.minimum(pairs.searchsorted(queries), len(pairs) - 1)
    is_known = (pairs[indices] == queries) & (dataset.event_times[history[first_indices[indices]]] < times[is_present])
    known_counts: Words = is_known.sum(axis=1)
    return known_counts


def _compute_locality(recent: RecentEvents, events: EventPositions) -> dict[str, float]:
    """Compare the distance from a user's previous item to their next with the distance to a random event's item.

    The result is empty if too few such items have a location.
    """
    dataset = recent.dataset
    events = events[recent.previous_items[events] >= 0]
    origins = recent.previous_items[events]
    destinations = dataset.event_items[events]
    distances = compute_distances(dataset.items, origins, destinations)
    control_distances = compute_distances(dataset.items, origins, np.random.default_rng(0).permutation(destinations))
    is_located = ~np.isnan(distances + control_distances)
    if is_located.sum() < _MIN_EVENTS:
        return {}
    return {
        "locality": float(np.clip(2 * (distances[is_located] < control_distances[is_located]).mean() - 1, 0, 1)),
        "typical_km": max(float(np.median(distances[is_located])), 0.05),
    }


def _select_half_life(dataset: BuildDataset, targets: EventPositions) -> float:
    """Return the half-life at which decayed popularity best predicts `targets`. A tie goes to the longer one."""
    events = np.flatnonzero(dataset.event_weights > 0)
    if len(events) > _MAX_HALF_LIFE_EVENTS:
        times = dataset.event_times[events]
        events = events[times >= np.partition(times, -_MAX_HALF_LIFE_EVENTS)[-_MAX_HALF_LIFE_EVENTS]]
    events = events[np.argsort(dataset.event_times[events], kind="stable")]
    columns = (
        dataset.event_items[events],
        dataset.event_times[events],
        dataset.event_weights[events],
        np.isin(events, targets).astype(np.int32),
    )
    return float(max(_HALF_LIVES[::-1], key=lambda value: _score_half_life(*columns, dataset.item_count, value)))


@compile_kernel(INT32_ARRAY, FLOAT64_ARRAY, FLOAT64_ARRAY, INT32_ARRAY, INT, FLOAT, nogil=True)
def _score_half_life(
    items: Indices, times: Floats, weights: Floats, is_target: Indices, item_count: int, half_life: float
) -> float:
    """Sum the quadratic score `2 * p[item] - sum(p ** 2)` over the target events, which are in time order.

    `p` is each item's fraction of the decayed popularity. Popular items dominate this score, as they do a page.
    """
    popularity = np.zeros(item_count)
    update_times = np.full(item_count, times[0])
    total = 0.0
    sum_of_squares = 0.0
    score = 0.0
    for i, item in enumerate(items):
        decay = np.exp2((times[max(i - 1, 0)] - times[i]) / half_life)
        decayed = popularity[item] * np.exp2((update_times[item] - times[i]) / half_life)
        total *= decay
        sum_of_squares = sum_of_squares * decay * decay
        if is_target[i] and sum_of_squares > 0:
            score += 2 * decayed / total - sum_of_squares / total**2
        popularity[item] = decayed + weights[i]
        update_times[item] = times[i]
        total += weights[i]
        sum_of_squares = sum_of_squares + popularity[item] ** 2 - decayed**2
    return score
