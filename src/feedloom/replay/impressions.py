"""Samples labelled requests for a model of several objectives, from logged impressions or else from events."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from feedloom.config import Config
from feedloom.config.events import MAX_WEIGHT, get_event_settings
from feedloom.errors import InputError, suggest_name
from feedloom.ingest import EventColumns
from feedloom.records import parse_number
from feedloom.replay.array_types import Mask, RecordIndices
from feedloom.replay.sampling import NextItemSampler, find_positive_events, is_first_occurrence, sample_evenly
from feedloom.replay.schedule import EvaluationRequest
from feedloom.replay.timeline import Timeline
from feedloom.storage.attribution import find_latest_rows
from feedloom.storage.feedback_rows import RowTable
from feedloom.storage.stamps import TIME_SHIFT

_PAGE_TIMEOUT_SECONDS = 30.0  # a user's next impression after a longer gap starts another page


class _Pages(NamedTuple):
    """Impressions grouped into pages, which are in time order. Page i has `indices[starts[i] : stops[i]]`."""

    indices: RecordIndices
    starts: RecordIndices
    stops: RecordIndices


def parse_objectives(objectives: Mapping[str, float], config: Config) -> dict[str, float]:
    """Return the validated weights of `objectives`, by event type."""
    if not isinstance(objectives, Mapping):
        raise InputError(f"objectives must map event types to weights, not {objectives!r:.80}")
    weights = {}
    for name, weight in objectives.items():
        if name not in config.events:
            raise InputError(f"the objective {name!r:.80} is not an event type; {suggest_name(name, config.events)}")
        weights[name] = parse_number(weight, f"objectives[{name!r}]", -MAX_WEIGHT, MAX_WEIGHT)
    if not any(weight > 0 for weight in weights.values()):
        raise InputError(f"objectives needs at least one positive weight, not {weights!r:.80}")
    return weights


def get_default_objectives(config: Config, targets: Sequence[str]) -> dict[str, float]:
    """Return the weights in `[events]` of `targets`, or else of all types. A type with values has its largest."""
    weights = {}
    for name in targets or config.events:
        settings = get_event_settings(config.events[name])
        if weight := settings.max_weight if settings.weights_by_value else settings.weight:
            weights[name] = weight
    return weights


class ImpressionSampler(NextItemSampler):
    """Makes a request at the start of each page of impressions. Their labels are the types of their later events.

    Without `is_logged`, a user's first event on an item stands for its impression, on a page of its own. Events from
    `cutoff` on, in Unix seconds, label nothing.
    """

    def __init__(
        self, timeline: Timeline, config: Config, objectives: Mapping[str, float], cutoff: float, is_logged: bool
    ) -> None:
        super().__init__(timeline, {}, allow_repeats=True)
        self.objectives = dict(objectives)
        self.is_logged = is_logged
        events = timeline.events
        is_label = _find_objective_events(events, config, objectives) & (events.time < cutoff)
        self._impressions = timeline.impressions if is_logged else events
        rows = _make_row_table(self._impressions)
        if is_logged:
            impression_indices = np.arange(len(rows))
        else:
            impression_indices = np.flatnonzero(is_label)
            impression_indices = impression_indices[is_first_occurrence(rows[impression_indices, 0])]

        pairs = _make_row_table(events)[is_label, :2].ravel()
        matches = find_latest_rows(rows[impression_indices], pairs, round(config.attribution.window * 1000), 0)
        self._labels: dict[int, set[str]] = {}  # by index in `_impressions`
        for match, event_type in zip(matches.tolist(), events.type[is_label].tolist(), strict=True):
            if match >= 0:
                self._labels.setdefault(int(impression_indices[match]), set()).add(events.types[event_type])

        if is_logged:
            self._pages = _group_pages(self._impressions)
        else:
            starts = np.arange(len(impression_indices))
            self._pages = _Pages(indices=impression_indices, starts=starts, stops=starts + 1)
        self._page_times = self._impressions.time[self._pages.indices[self._pages.starts]]
        self._events_by_user = np.argsort(events.user, kind="stable")
        self._user_offsets = events.user[self._events_by_user].searchsorted(np.arange(len(events.users) + 1))
        self._cutoff = cutoff

    def sample_requests(self, start: int, stop: int, max_requests: int) -> list[EvaluationRequest]:
        pages = sample_evenly(self._find_pages(start, stop), max_requests)
        return [self._create_page_request(page) for page in pages]

    def sample_engaged_requests(self, start: int, stop: int, max_requests: int) -> list[EvaluationRequest]:
        """Like `sample_requests`, but only for the pages that have a relevant item."""
        pages = sample_evenly(self.find_engaged_pages(start, stop), max_requests)
        return [self._create_page_request(page) for page in pages]

    def find_engaged_pages(self, start: int, stop: int) -> RecordIndices:
        """Return the pages with a relevant item. A logged page needs a second item, or there is nothing to order."""
        is_relevant = np.zeros(len(self._impressions), bool)
        is_relevant[[index for index in self._labels if self._is_relevant(index)]] = True
        relevant_counts = np.r_[0, np.cumsum(is_relevant[self._pages.indices])]
        pages = self._find_pages(start, stop)
        starts = self._pages.starts[pages]
        stops = self._pages.stops[pages]
        is_engaged: Mask = (relevant_counts[stops] > relevant_counts[starts]) & (stops - starts > self.is_logged)
        return pages[is_engaged]

    def _is_relevant(self, impression_index: int) -> bool:
        return sum(self.objectives[name] for name in sorted(self._labels.get(impression_index, ()))) > 0

    def _find_pages(self, start: int, stop: int) -> RecordIndices:
        """Return the pages that start between the events at the indices `start` and `stop`, and before the cutoff."""
        stop_time = min(self.times[stop], self._cutoff) if stop < len(self.times) else self._cutoff
        return np.arange(self._page_times.searchsorted(self.times[start]), self._page_times.searchsorted(stop_time))

    def _create_page_request(self, page: int) -> EvaluationRequest:
        impressions = self._impressions
        indices = self._pages.indices[self._pages.starts[page] : self._pages.stops[page]].tolist()
        user = impressions.user[indices[0]]
        position = self.timeline.find_position(float(self._page_times[page]))
        labels: dict[str, set[str]] = {}
        relevant_items = set()
        for index in indices:
            item = impressions.items[impressions.item[index]]
            labels.setdefault(item, set()).update(self._labels.get(index, ()))
            if self._is_relevant(index):
                relevant_items.add(item)

        request = EvaluationRequest(position=position, user=impressions.users[user], relevant_items=())
        user_events = self._events_by_user[self._user_offsets[user] : self._user_offsets[user + 1]]
        if len(user_events):  # the next event, or else the last, gives the location
            earlier_count = int(user_events.searchsorted(position.event_count))
            request = self._create_request(user_events[min(earlier_count, len(user_events) - 1)], position, [])
            request = request._replace(is_returning=earlier_count > 0)
        return request._replace(relevant_items=sorted(relevant_items), labels=labels)


def _find_objective_events(events: EventColumns, config: Config, objectives: Mapping[str, float]) -> Mask:
    """Mark the events of the types in `objectives`. If a type's values have weights, only positive ones count."""
    valued_types = {
        name: config.events[name] for name in objectives if get_event_settings(config.events[name]).weights_by_value
    }
    is_plain_type = np.array([name in objectives and name not in valued_types for name in events.types], bool)
    is_objective: Mask = is_plain_type[events.type] | find_positive_events(events, valued_types)
    return is_objective


def _make_row_table(columns: EventColumns) -> RowTable:
    """Return feedback rows whose key identifies both the user and the item. No key is 0."""
    keys = (columns.user.astype(np.int64) + 1) << 32 | columns.item
    stamps = np.round(columns.time * 1000).astype(np.int64) << TIME_SHIFT
    return np.column_stack([keys, stamps, np.zeros_like(keys)])


def _group_pages(impressions: EventColumns) -> _Pages:
    indices = np.argsort(impressions.user, kind="stable")  # by user, then by time
    user_changed = np.diff(impressions.user[indices], prepend=-1) != 0
    timed_out = np.diff(impressions.time[indices], prepend=0) > _PAGE_TIMEOUT_SECONDS
    starts = np.flatnonzero(user_changed | timed_out)
    stops = np.r_[starts[1:], len(indices)]
    order = np.argsort(indices[starts])
    return _Pages(indices=indices, starts=starts[order], stops=stops[order])
