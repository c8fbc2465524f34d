"""`BuildDataset`: the catalogue and the events as arrays, from which artifacts are built."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from feedloom.builder.first_events import find_first_events
from feedloom.index.catalogue import Catalogue
from feedloom.index.key_index import KeyIndex
from feedloom.index.mapped_records import MappedRecords
from feedloom.kernels.hash_table import GOLDEN_RATIO_64
from feedloom.kernels.types import NO_KEYS, NO_ROWS, Floats, Groups, Indices, Keys, Mask, Records, Words
from feedloom.storage.event_values import (
    NO_VALUES,
    Values,
    expand_values,
    insert_value_rows,
    select_values,
    split_value_rows,
)
from feedloom.storage.item_records import get_ids
from feedloom.storage.stamps import TIME_SHIFT, TYPE_MASK, TYPE_SHIFT
from feedloom.storage.summaries import EventRows, find_summary_events
from feedloom.storage.weight_table import (
    EventWeights,
    find_effective_events,
)

DEFAULT_EVENT_WEIGHT = 1.0  # for a stored event type whose weight is neither configured nor stored
EVENT_FIELDS = "event_users", "event_items", "event_times", "event_weights", "event_values", "event_types"
_NO_DELTAS = np.empty((0, 3), np.int64)
EventPositions = NDArray[np.intp]  # positions in a dataset's `event_*` arrays


class ItemTable(NamedTuple):
    """What the steps of a build need in order to look up item keys."""

    items: Records  # the catalogue's, by row
    row_index: KeyIndex
    index_by_row: Indices  # in the dataset, or -1; the last element serves row -1

    @classmethod
    def from_catalogue(cls, catalogue: Catalogue) -> Self:
        rows = np.flatnonzero(catalogue.items["group_count"] > 0)
        rows = rows[np.argsort(catalogue.row_index.keys[rows])]
        index_by_row = np.full(len(catalogue.items) + 1, -1, np.int32)
        index_by_row[rows] = np.arange(len(rows))
        return cls(items=catalogue.items, row_index=catalogue.row_index, index_by_row=index_by_row)


@dataclass(frozen=True)
class BuildDataset:
    """Items and users are indexed from 0 in the order of their keys, so no result depends on the order of writes.

    The `event_*` arrays are parallel, and sorted by user and then by time. They hold the events that popularity counts,
    up to `now`, except those of authors on their own items. Indices are valid only within this dataset.
    """

    now: float  # Unix seconds
    items: Records  # of index.catalogue.ITEM
    item_records: Sequence[bytes]  # packed, one for each item
    tag_pairs: tuple[Groups, Indices]  # parallel arrays of tag and item
    event_users: Indices
    event_items: Indices
    event_times: Floats  # Unix seconds
    event_weights: Floats
    event_values: Floats  # NaN for none
    event_types: Indices  # type codes
    user_keys: Keys  # by user index
    type_weights: EventWeights
    late_deltas: EventRows  # summaries that were written during the build's scan, and that the `event_*` arrays lack
    is_seed_item: Mask | None = None  # if set, no other item's neighbours will be read, so they need not be built

    @classmethod
    def from_catalogue(cls, catalogue: Catalogue, table: ItemTable, weights: EventWeights, now: float) -> Self:
        """Return a dataset with no events."""
        rows = np.flatnonzero(table.index_by_row >= 0)
        rows[table.index_by_row[rows]] = rows.copy()
        items = catalogue.items[rows]
        return cls(
            now=now,
            items=items,
            item_records=_select_records(catalogue.records, rows),
            tag_pairs=_list_tag_pairs(catalogue, items),
            event_users=NO_ROWS,
            event_items=NO_ROWS,
            event_times=NO_VALUES,
            event_weights=NO_VALUES,
            event_values=NO_VALUES,
            event_types=NO_ROWS,
            user_keys=NO_KEYS,
            type_weights=weights,
            late_deltas=_NO_DELTAS,
        )

    def replace_events(self, table: ItemTable, events: Words, late_deltas: EventRows = _NO_DELTAS) -> Self:
        """`events` has shape (event count, 3): item key, packed event and user key. Those after `now` are dropped."""
        weights = self.type_weights
        events, values = _select_counted_events(events, weights, round(self.now * 1000))
        event_rows = table.row_index.find(events[:, 0].copy())
        event_items = table.index_by_row[event_rows]
        is_by_author = table.items["author_key"][event_rows] == events[:, 2]
        order = np.flatnonzero((event_items >= 0) & ~is_by_author)
        order = order[np.argsort(events[order, 2], kind="stable")]
        stamps = events[order, 1]
        type_codes = (stamps >> TYPE_SHIFT & TYPE_MASK).astype(np.int32)
        values = select_values(values, order)
        event_weights = weights.compute_weights(stamps, values)
        event_weights[~np.isin(type_codes, weights.codes)] = DEFAULT_EVENT_WEIGHT
        columns = {
            "event_items": event_items[order],
            "event_times": (stamps >> TIME_SHIFT) / 1000,
            "event_weights": event_weights,
            "event_values": expand_values(values, len(stamps)),
            "event_types": type_codes,
            "late_deltas": late_deltas,
        }
        return self.replace_columns(events[order, 2], columns)

    def replace_columns(self, event_user_keys: Keys, columns: Mapping[str, Any]) -> Self:
        """Return a dataset with the fields `columns`, for events whose users have the ascending `event_user_keys`."""
        event_users = np.cumsum(np.diff(event_user_keys, prepend=event_user_keys[:1]) != 0, dtype=np.int32)
        user_keys = event_user_keys[np.diff(event_users, prepend=-1) > 0]
        return replace(self, event_users=event_users, user_keys=user_keys, **columns)

    @property
    def item_count(self) -> int:
        return len(self.items)

    @property
    def user_count(self) -> int:
        return int(self.event_users[-1]) + 1 if len(self.event_users) else 0

    @cached_property
    def item_keys(self) -> Keys:
        """The ascending 64-bit key of each item, which is the same in every process."""
        return _view_read_only(self.items["key"].copy())

    @cached_property
    def item_ids(self) -> list[str]:
        return get_ids(self.item_records)

    @cached_property
    def first_positive_events(self) -> EventPositions:
        """Each user's first positive event on each item, sorted by user and then by time."""
        is_positive = self.event_weights > 0
        no_veto = np.zeros_like(is_positive)
        return _view_read_only(
            find_first_events(self.event_users, self.event_items, is_positive, no_veto, self.item_count)
        )

    def select_interactions(self, type_codes: Collection[int] | None = None) -> EventPositions:
        """Return each pair's first positive event of `type_codes`, or of any type, unless it has a negative event."""
        is_candidate = self.event_weights > 0
        if type_codes is not None:
            is_candidate &= np.isin(self.event_types, list(type_codes))
        return find_first_events(
            self.event_users, self.event_items, is_candidate, self.event_weights < 0, self.item_count
        )

    def select_events(self, events: EventPositions | Mask, now: float) -> Self:
        """Return the dataset at `now`, with only the ascending `events`. Users and items keep their indices."""
        arrays: dict[str, Any] = {name: getattr(self, name)[events] for name in EVENT_FIELDS}
        return replace(self, now=now, late_deltas=_NO_DELTAS, **arrays)

    def encode_events(self, events: EventPositions | Mask) -> EventRows:
        """Return `events` as (item key, stamp, user key) rows, with their value rows."""
        stamps = np.rint(self.event_times[events] * 1000).astype(np.int64) << TIME_SHIFT
        stamps |= self.event_types[events] << TYPE_SHIFT
        item_keys = self.item_keys[self.event_items[events]]
        rows = np.column_stack([item_keys, stamps, self.user_keys[self.event_users[events]]])
        return insert_value_rows(rows, self.event_values[events])

    def get_positive_pairs(self, targets: Indices) -> tuple[Indices, Indices]:
        """Return the (user, target) pairs whose event weights have a positive sum. A pair may occur more than once.

        `targets` has one index for each event, such as its item or its author, or -1 to skip the event.
        """
        has_target = targets >= 0
        users = self.event_users[has_target]
        targets = targets[has_target]
        weights = self.event_weights[has_target]
        if weights.min(initial=1) > 0:
            return users, targets
        pairs, pair_indices = np.unique(users.astype(np.int64) << 32 | targets, return_inverse=True)
        pairs = pairs[np.bincount(pair_indices, weights) > 1e-9]
        return (pairs >> 32).astype(np.int32), (pairs & 0xFFFFFFFF).astype(np.int32)

    def make_read_only(self) -> Self:
        """Return a view whose arrays reject writes, so that one plug-in cannot change the input of another."""
        arrays: dict[str, Any] = {
            name: _view_read_only(getattr(self, name)) for name in ("items", "user_keys", "late_deltas", *EVENT_FIELDS)
        }
        tags, tagged_items = self.tag_pairs
        return replace(self, tag_pairs=(_view_read_only(tags), _view_read_only(tagged_items)), **arrays)


class _RecordSelection(Sequence[bytes]):
    """The `records` at `rows`, which are read on demand."""

    def __init__(self, records: Sequence[bytes], rows: NDArray[np.intp]) -> None:
        self._records = records
        self._rows = rows.data

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        rows = self._rows[index]
        return [self._records[row] for row in rows] if isinstance(index, slice) else self._records[rows]

    def __iter__(self) -> Iterator[bytes]:
        return map(self._records.__getitem__, self._rows)


def _select_records(records: Sequence[bytes], rows: NDArray[np.intp]) -> Sequence[bytes]:
    """Return the current `records` at `rows`. Mapped ones are not copied into memory."""
    if isinstance(records, MappedRecords):
        return _RecordSelection(records.copy(), rows)
    return [records[row] for row in rows.tolist()]


def concatenate_datasets(datasets: Sequence[BuildDataset]) -> BuildDataset:
    """Return one dataset with the events of `datasets`, which have the same items and different users."""
    if len(datasets) == 1:
        return datasets[0]
    user_keys = np.concatenate([dataset.user_keys[dataset.event_users] for dataset in datasets])
    order = np.argsort(user_keys, kind="stable")
    columns = {
        name: np.concatenate([getattr(dataset, name) for dataset in datasets])[order] for name in EVENT_FIELDS[1:]
    }
    columns["late_deltas"] = np.concatenate([dataset.late_deltas for dataset in datasets])
    return datasets[0].replace_columns(user_keys[order], columns)


def _select_counted_events(events: EventRows, weights: EventWeights, now_ms: int) -> tuple[EventRows, Values]:
    """Return the `events` that are in force at `now_ms`, without value rows, and their values."""
    events, values = split_value_rows(events)
    indices = find_summary_events(events, weights.mask_values(events[:, 1], values), now_ms)
    indices = indices[events[indices, 1] >> TIME_SHIFT <= now_ms]
    if len(values):
        pair_keys = events[indices, 0] * GOLDEN_RATIO_64 + events[indices, 2]
        indices = indices[find_effective_events(events[indices, 1], pair_keys, values[indices], *weights)]
    return events[indices], select_values(values, indices)


def _list_tag_pairs(catalogue: Catalogue, items: Records) -> tuple[Groups, Indices]:
    tag_counts = items["tag_count"]
    tagged_items = np.repeat(np.arange(len(items), dtype=np.int32), tag_counts)
    membership_shifts = items["membership_offset"] - (np.cumsum(tag_counts, dtype=np.int64) - tag_counts)
    return catalogue.memberships[np.arange(len(tagged_items)) + membership_shifts[tagged_items]], tagged_items


def _view_read_only(array: NDArray[Any]) -> NDArray[Any]:
    view = array.view()
    view.flags.writeable = False
    return view
