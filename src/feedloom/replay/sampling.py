"""Samples evaluation requests from a timeline, with one sampler for each mode."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from random import Random
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedloom.config.events import EventWeight, get_event_settings
from feedloom.errors import InputError, suggest_name
from feedloom.ingest import EventColumns
from feedloom.replay.array_types import Coordinates, Mask, RecordIndices, Timestamps, UserIndices
from feedloom.replay.schedule import EvaluationRequest, ReplaySchedule
from feedloom.replay.timeline import LogPosition, Timeline, hash_to_fraction
from feedloom.storage.stamps import TYPE_SHIFT, compute_type_code
from feedloom.storage.weight_table import (
    encode_event_weights,
)

SESSION_TIMEOUT_SECONDS = 1800.0
_MAX_BASKET_SIZE = 1000


class RequestSampler(ABC):
    """Makes requests from records, which are events or baskets, indexed in time order.

    A target is a record that a recommender could have predicted. Every `start` and `stop` is a record index, and
    `stop` is exclusive.
    """

    target_description: str  # for error messages
    times: Timestamps  # of each record
    target_indices: RecordIndices

    @abstractmethod
    def get_position(self, index: int) -> LogPosition:
        """Return the position just before the record at `index`."""

    @abstractmethod
    def sample_requests(self, start: int, stop: int, max_requests: int) -> list[EvaluationRequest]:
        """Return at most `max_requests` requests for the targets in the range, in time order."""

    def get_targets(self, start: int, stop: int) -> RecordIndices:
        return self.target_indices[(start <= self.target_indices) & (self.target_indices < stop)]

    def create_schedule(self, start: int, stop: int, max_requests: int, build_count: int) -> ReplaySchedule:
        """Sample requests, and space the builds evenly over the range. The first build precedes every request."""
        requests = self.sample_requests(start, stop, max_requests)
        if not requests:
            return ReplaySchedule(requests=[], build_positions=[])
        build_indices = np.unique(np.linspace(start, stop, build_count, endpoint=False).astype(int))
        build_positions = [self.get_position(index) for index in build_indices.tolist()]
        build_positions[0] = min(build_positions[0], requests[0].position)
        return ReplaySchedule(requests=requests, build_positions=build_positions)


class NextItemSampler(RequestSampler):
    """Makes a request just before an event, whose item is the relevant item."""

    target_description = "event of interest on an item that already existed, and was new to its user and not their own"

    def __init__(self, timeline: Timeline, target_types: Mapping[str, EventWeight], allow_repeats: bool) -> None:
        events = timeline.events
        self.timeline = timeline
        self.times = events.time
        self._items = _build_item_columns(timeline)

        is_target = find_positive_events(events, target_types)
        is_target &= self._items.creation_times[events.item] < events.time
        is_target &= self._items.authors[events.item] != events.user
        if not allow_repeats:
            user_item_pairs = events.user.astype(np.int64) << 32 | events.item
            is_target &= is_first_occurrence(user_item_pairs)
        self.target_indices = np.flatnonzero(is_target)

        self._is_returning = ~is_first_occurrence(events.user)
        has_location = ~np.isnan(self._items.coordinates[events.item, 0])
        self._previous_located_events = _find_previous_events(events.user, has_location)

    def get_position(self, index: int) -> LogPosition:
        return self.timeline.find_position(float(self.times[index]))._replace(event_count=index)

    def sample_requests(self, start: int, stop: int, max_requests: int) -> list[EvaluationRequest]:
        indices = sample_evenly(self.get_targets(start, stop), max_requests)
        return [self._create_request(index, self.get_position(index), [index]) for index in indices]

    def _create_request(self, index: int, position: LogPosition, relevant_events: list[int]) -> EvaluationRequest:
        """Return a request by the user of event `index`, from the location of their latest located item."""
        events = self.timeline.events
        located_event = self._previous_located_events[index]
        location = None
        if located_event >= 0:
            location = tuple(self._items.coordinates[events.item[located_event]].tolist())
        return EvaluationRequest(
            position=position,
            user=events.users[events.user[index]],
            relevant_items=list(dict.fromkeys(events.items[item] for item in events.item[relevant_events])),
            is_returning=bool(self._is_returning[index]),
            location=location,
        )


class SessionSampler(NextItemSampler):
    """Makes a request at the start of a session. The items of all the session's targets are relevant."""

    def __init__(
        self, timeline: Timeline, target_types: Mapping[str, EventWeight], allow_repeats: bool, seed: int
    ) -> None:
        super().__init__(timeline, target_types, allow_repeats)
        self._seed = seed
        events = timeline.events

        # Impressions also start and extend sessions.
        users = np.r_[events.user, timeline.impressions.user]
        times = np.r_[events.time, timeline.impressions.time]
        order = np.lexsort((times, users))
        user_changed = np.diff(users[order]) != 0
        timed_out = np.diff(times[order]) > SESSION_TIMEOUT_SECONDS
        starts_session = np.r_[True, user_changed | timed_out]
        sessions = np.empty(len(order), np.int64)
        sessions[order] = np.cumsum(starts_session) - 1

        self._event_sessions = sessions[: len(events)]
        self._session_start_times = times[order][starts_session]
        self._first_events = np.full(len(self._session_start_times), len(events))  # by session
        np.minimum.at(self._first_events, self._event_sessions, np.arange(len(events)))

    def sample_requests(self, start: int, stop: int, max_requests: int) -> list[EvaluationRequest]:
        """Sample users rather than sessions, so that each sampled user's exposure history accumulates."""
        events = self.timeline.events
        targets_by_session = self._group_targets(start, stop)

        def get_sampling_key(session: int) -> tuple[float, int]:
            user = events.users[events.user[self._first_events[session]]]
            return hash_to_fraction(self._seed, user), session

        requests = []
        for session in sorted(targets_by_session, key=get_sampling_key)[:max_requests]:
            position = self.timeline.find_position(float(self._session_start_times[session]))
            requests.append(self._create_request(self._first_events[session], position, targets_by_session[session]))
        return sorted(requests, key=lambda request: (request.position, request.user))

    def _group_targets(self, start: int, stop: int) -> dict[int, list[int]]:
        """Map each session that starts in the range to its targets whose items existed when it started."""
        if start >= stop:
            return {}
        targets = self.get_targets(start, stop)
        start_times = self._session_start_times[self._event_sessions[targets]]
        item_existed = self._items.creation_times[self.timeline.events.item[targets]] < start_times
        targets_by_session: dict[int, list[int]] = {}
        for index in targets[(start_times >= self.times[start]) & item_existed].tolist():
            targets_by_session.setdefault(self._event_sessions[index], []).append(index)
        return targets_by_session


class LeaveOneOutSampler(RequestSampler):
    """Holds out one item of a basket. The context is the other items or, with `single_context_item`, one of them."""

    target_description = "basket of two or more items"

    def __init__(self, timeline: Timeline, single_context_item: bool, seed: int) -> None:
        self.timeline = timeline
        self.times = timeline.basket_times
        self.target_indices = np.flatnonzero([len(basket.items) > 1 for basket in timeline.baskets])
        self._single_context_item = single_context_item
        self._seed = seed

    def get_position(self, index: int) -> LogPosition:
        return self.timeline.find_position(float(self.times[index]))._replace(basket_count=index)

    def sample_requests(self, start: int, stop: int, max_requests: int) -> list[EvaluationRequest]:
        return [self._create_request(index) for index in sample_evenly(self.get_targets(start, stop), max_requests)]

    def _create_request(self, index: int) -> EvaluationRequest:
        basket = self.timeline.baskets[index]
        rng = Random(hash_to_fraction(self._seed, basket.id))
        held_out_item, *context_items = rng.sample(basket.items, min(len(basket.items), _MAX_BASKET_SIZE))
        if self._single_context_item:
            context_items = context_items[:1]
        return EvaluationRequest(
            position=self.get_position(index), user=None, relevant_items=[held_out_item], context_items=context_items
        )


def resolve_target_types(
    event_weights: Mapping[str, EventWeight], requested_types: Collection[str]
) -> dict[str, EventWeight]:
    """Return the weights of the types that can make an item relevant: `requested_types`, or else all positive ones."""
    positive_types = {name for name, weight in event_weights.items() if get_event_settings(weight).max_weight > 0}
    for name in requested_types:
        if name not in positive_types:
            suggestion = suggest_name(name, positive_types)
            raise InputError(f"the target {name!r} is not an event type that shows interest; {suggestion}")
    return {name: event_weights[name] for name in sorted(requested_types or positive_types)}


def find_positive_events(events: EventColumns, event_weights: Mapping[str, EventWeight]) -> Mask:
    """Mark the events whose type and value have a positive weight in `event_weights`."""
    type_stamps = np.array([compute_type_code(name) << TYPE_SHIFT for name in events.types], np.int64)
    return encode_event_weights(event_weights).compute_weights(type_stamps[events.type], events.value) > 0


def sample_evenly(indices: RecordIndices, max_count: int) -> list[int]:
    """Return at most `max_count` evenly spaced elements of `indices`."""
    positions = np.linspace(0, len(indices) - 1, min(max_count, len(indices))).astype(int)
    return [int(index) for index in indices[positions]]


class _ItemColumns(NamedTuple):
    """Arrays with one entry for each id in `EventColumns.items`."""

    creation_times: Timestamps  # inf if the item is not in the catalogue
    authors: UserIndices  # -1 if there is no author, or the author has no events
    coordinates: Coordinates  # NaN if unknown


def _build_item_columns(timeline: Timeline) -> _ItemColumns:
    events = timeline.events
    creation_times = np.full(len(events.items), math.inf)
    authors = np.full(len(events.items), -1)
    coordinates = np.full((len(events.items), 2), math.nan)
    if not timeline.items:  # the engine then dates an item by its first event
        np.minimum.at(creation_times, events.item, events.time)
    item_indices = {item_id: index for index, item_id in enumerate(events.items)}
    user_indices = {user_id: index for index, user_id in enumerate(events.users)}
    for item in timeline.items:
        index = item_indices.get(str(item.id))
        if index is None:
            continue
        creation_times[index] = item.created
        authors[index] = -1 if item.author is None else user_indices.get(str(item.author), -1)
        if item.lat is not None:
            coordinates[index] = item.lat, item.lon
    return _ItemColumns(creation_times=creation_times, authors=authors, coordinates=coordinates)


def is_first_occurrence(values: NDArray[np.integer]) -> Mask:
    is_first = np.zeros(len(values), bool)
    is_first[np.unique(values, return_index=True)[1]] = True
    return is_first


def _find_previous_events(users: UserIndices, mask: Mask) -> RecordIndices:
    """For each event, return the index of the same user's latest earlier event for which `mask` is true, or -1."""
    order = np.argsort(users, kind="stable")  # by user, then by time
    sorted_users = users[order]
    masked_positions = np.where(mask[order], np.arange(len(order)), -1)
    previous_positions = np.r_[-1, np.maximum.accumulate(masked_positions)][:-1]
    has_previous = (previous_positions >= 0) & (sorted_users[previous_positions] == sorted_users)
    previous_events = np.empty(len(order), np.int64)
    previous_events[order] = np.where(has_previous, order[previous_positions], -1)
    return previous_events
