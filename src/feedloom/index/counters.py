"""Holds a process's event counts, and keeps a `DecayedPopularity` up to date for each half-life in use."""

import itertools
import math
import threading
from collections.abc import Iterable
from copy import copy

import numpy as np
from numba import types

from feedloom.index.catalogue import Catalogue
from feedloom.index.catalogue_arrays import ITEM_ARRAY
from feedloom.index.count_table import NEGATED, CountTable, concatenate_tables, sum_counts
from feedloom.index.popularity import DecayedPopularity
from feedloom.kernels.jit import compile_kernel
from feedloom.kernels.types import (
    BOOL,
    FLOAT,
    FLOAT64_ARRAY,
    INT,
    INT32_ARRAY,
    INT64_ARRAY,
    NO_ROWS,
    WRITABLE_INT32_ARRAY,
    Counts,
    Floats,
    Keys,
    Mask,
    Records,
    Rows,
    Scores,
    Stamps,
)
from feedloom.storage.event_values import (
    Values,
    get_event_value,
)
from feedloom.storage.item_records import ADDED, ERASED, REFERENCED, REMOVED
from feedloom.storage.stamps import FIRST, TIME_SHIFT, get_seconds
from feedloom.storage.weight_table import (
    WEIGHT_TABLE,
    EventWeights,
    get_weight,
)

# A popularity table takes 8 bytes per item. Configured half-lives and plug-ins' have separate LRU limits, so that a
# plug-in that varies its half-life evicts no configured table.
MAX_CONFIGURED_TABLES = 64
MAX_PLUGIN_TABLES = 32
_PRELOAD_UPDATE_COUNT = 64  # updates after which a preloaded table that no request has used is dropped
_MAX_CLOCK_SKEW_SECONDS = 2.0  # between concurrent requests
_MAX_MERGED_SEGMENT_LENGTH = 1 << 16  # a segment with this many entries is not merged again
_MAX_TABLE_AGE_HALF_LIVES = 100  # sums would overflow 1,024 half-lives after a table's reference time

type _TableKey = tuple[float, bool]  # half-life and `unique_users`


class EventCounters:
    """Updates take `lock`. Reading a cached popularity table does not."""

    def __init__(self, catalogue: Catalogue, weights: EventWeights, tables: list[CountTable]) -> None:
        self.lock = threading.Lock()
        self.popularity_tables: dict[_TableKey, DecayedPopularity] = {}
        self._catalogue = catalogue
        self._weights = weights
        self._authors = catalogue.items["author_key"].astype(np.int32)  # by row: the user whose entries are not summed
        self._has_users = np.zeros(len(catalogue.items), bool)  # by row: whether any counted entry names its user
        self._is_servable = np.zeros(len(catalogue.items), bool)  # by row: published, and not removed
        self._required_flag = 0  # of a servable row
        self._update_servable_rows(NO_ROWS)
        self._segments = [CountTable()]  # the counted entries; each segment is sorted by row
        self._pending = concatenate_tables(tables)  # entries that are not counted until the clock reaches them
        self._latest_counted_time = -math.inf
        self._next_pending_time = -math.inf
        self._last_used: dict[bool, dict[_TableKey, int]] = {True: {}, False: {}}  # by `configured`
        self._use_counter = itertools.count()
        self._preloaded_keys: list[_TableKey] = []
        self._preload_updates_left = 0

    def get_count_tables(self) -> list[CountTable]:
        """Return all entries, counted and pending."""
        with self.lock:
            return [*self._segments, self._pending]

    def add_entries(self, table: CountTable, now: float) -> None:
        """Add the entries of `table`. Those that are later than `now` are counted when the clock reaches them."""
        with self.lock:
            self._count_due_entries(table, now)

    def update_authors(self, keys: Keys) -> None:
        """Follow a catalogue change to the items `keys`: recount those whose author changed, and update the caches."""
        with self.lock:
            rows = self._catalogue.row_index.find(keys)
            changed_rows = _copy_author_keys(self._authors, self._has_users, self._catalogue.items, rows)
            if len(changed_rows) and self.popularity_tables:
                self._recount_rows(self.popularity_tables.values(), changed_rows)
            if len(toggled_rows := self._update_servable_rows(rows)):
                changed_rows = np.concatenate([changed_rows, toggled_rows])
            if len(changed_rows):
                for popularity in self.popularity_tables.values():
                    popularity.update_caches(changed_rows)

    def get_popularity_table(
        self, half_life: float, now: float, unique_users: bool = False, configured: bool = True
    ) -> DecayedPopularity:
        """Return the popularity table for `half_life`, building it if it is not cached.

        `configured` is False for a half-life that a plug-in chose, which selects the LRU limit that applies.
        """
        key = half_life, unique_users
        self._last_used[configured][key] = next(self._use_counter)
        popularity = self.popularity_tables.get(key)
        if popularity and self._latest_counted_time - _MAX_CLOCK_SKEW_SECONDS <= now < self._next_pending_time:
            return popularity
        with self.lock:
            if now < self._latest_counted_time - _MAX_CLOCK_SKEW_SECONDS:  # the clock was set back
                self._reset_counts()
            self._count_due_entries(CountTable(), now)
            if key not in self.popularity_tables:
                self.popularity_tables[key] = self._build_popularity_table(half_life, unique_users)
            popularity = self.popularity_tables[key]
            self._evict_tables()
        return popularity

    def copy_with_servable_row(self, row: int) -> EventCounters:
        """Return an independent copy whose top-k caches can contain `row`, whatever its state in the catalogue."""
        with self.lock:
            result = copy(self)
            result.lock = threading.Lock()
            result._segments = self._segments.copy()
            result._last_used = {True: {}, False: {}}
            result._is_servable = self._is_servable.copy()
            result._is_servable[row] = True
            result.popularity_tables = {}
            for key, table in self.popularity_tables.items():
                result.popularity_tables[key] = table.copy_with_mask(result._is_servable)
        return result

    def preload_tables(self, keys: Iterable[_TableKey], now: float) -> None:
        """Build the tables that requests are expected to use. Unused ones are soon dropped, as updating them costs."""
        with self.lock:
            self._count_due_entries(CountTable(), now)
            self._preloaded_keys = [key for key in dict.fromkeys(keys) if key not in self.popularity_tables]
            self._preload_updates_left = _PRELOAD_UPDATE_COUNT
            for key in self._preloaded_keys:
                self.popularity_tables[key] = self._build_popularity_table(*key)

    def list_cached_tables(self) -> list[tuple[float, bool, bool]]:
        """Return `(half_life, unique_users, configured)` for each cached popularity table that has been used."""
        return [
            (*key, configured)
            for configured, keys in self._last_used.items()
            for key in list(keys)
            if key in self.popularity_tables
        ]

    def extend_top_k(self, popularity: DecayedPopularity, k: int) -> None:
        """Rebuild the top-k cache of `popularity` with at most `k` rows."""
        with self.lock:
            popularity.build_top_k(k)

    # The caller of each method below holds the lock.

    def _update_servable_rows(self, rows: Rows) -> Rows:
        """Update `_is_servable` for `rows`, or for all after the first added item. Returns the rows that changed."""
        required_flag = ADDED if self._catalogue.has_added_items else REFERENCED
        if required_flag != self._required_flag:
            self._required_flag = required_flag
            rows = np.arange(len(self._is_servable), dtype=np.int32)
        return _copy_servable_flags(self._is_servable, self._catalogue.items, rows, required_flag)

    def _evict_tables(self) -> None:
        """Drop the least recently used tables beyond each limit."""
        retained_keys = set(self._preloaded_keys)
        for configured, max_count in ((True, MAX_CONFIGURED_TABLES), (False, MAX_PLUGIN_TABLES)):
            last_used = self._last_used[configured].copy()  # readers update the original without the lock
            keys = sorted(last_used, key=last_used.__getitem__)
            for key in keys[:-max_count]:
                del self._last_used[configured][key]
            retained_keys.update(keys[-max_count:])
        self.popularity_tables = {key: table for key, table in self.popularity_tables.items() if key in retained_keys}

    def _reset_counts(self) -> None:
        """Make every entry pending, and drop all popularity tables."""
        self._pending = concatenate_tables([*self._segments, self._pending])
        self._segments = [CountTable()]
        self.popularity_tables = {}
        self._latest_counted_time = -math.inf
        self._next_pending_time = -math.inf

    def _build_popularity_table(self, half_life: float, unique_users: bool) -> DecayedPopularity:
        reference_time = max(self._latest_counted_time, 0.0)
        popularity = DecayedPopularity(
            half_life, unique_users, reference_time, self._catalogue.row_index.keys, self._is_servable
        )
        for segment in self._segments:
            self._accumulate_entries(popularity, segment)
        retracted_rows = np.concatenate([segment.rows[segment.counts < 0] for segment in self._segments])
        self._recount_rows([popularity], retracted_rows)
        popularity.build_bitset()
        return popularity

    def _count_due_entries(self, entries: CountTable, now: float) -> None:
        """Count the new `entries` and the pending ones that apply at `now`. The others become or stay pending."""
        if now >= self._next_pending_time:
            entries = concatenate_tables([self._pending, entries])
            self._pending = CountTable()
            self._next_pending_time = math.inf
        first_future_stamp = (round(now * 1000) + 1) << TIME_SHIFT
        latest_stamp = _find_latest_stamp(entries.stamps, entries.starts)
        if len(entries.rows) and latest_stamp >= first_future_stamp:
            due_stamps = np.maximum(entries.stamps, entries.starts)
            is_future = due_stamps >= first_future_stamp
            self._pending = concatenate_tables([self._pending, entries.select_entries(is_future)])
            earliest_time = (int(due_stamps[is_future].min()) >> TIME_SHIFT) / 1000 - 0.0005  # `now` is rounded to 1 ms
            self._next_pending_time = min(self._next_pending_time, earliest_time)
            entries = entries.select_entries(~is_future)
            latest_stamp = _find_latest_stamp(entries.stamps, entries.starts)
        if len(entries.rows):
            self._latest_counted_time = max(self._latest_counted_time, (latest_stamp >> TIME_SHIFT) / 1000)
            _mark_rows_with_users(self._has_users, entries.rows, entries.users)
            self._append_segment(entries)
            self._update_popularity_tables(entries)

    def _append_segment(self, entries: CountTable) -> None:
        """Store `entries`, merged with the latest segments of similar length so that there are few to search."""
        while self._segments and len(self._segments[-1].rows) < min(2 * len(entries.rows), _MAX_MERGED_SEGMENT_LENGTH):
            entries = concatenate_tables([self._segments.pop(), entries])
        self._segments.append(entries.sort_by_row())

    def _update_popularity_tables(self, entries: CountTable) -> None:
        """Add newly counted `entries` to each table. A table whose reference time is too old is dropped instead."""
        if self._preloaded_keys:
            self._preload_updates_left -= 1
            if not self._preload_updates_left:
                self._preloaded_keys = []
                self._evict_tables()
        self.popularity_tables = {
            key: popularity
            for key, popularity in self.popularity_tables.items()
            if self._latest_counted_time - popularity.reference_time < _MAX_TABLE_AGE_HALF_LIVES * popularity.half_life
        }
        for popularity in self.popularity_tables.values():
            self._accumulate_entries(popularity, entries)
        if self.popularity_tables and len(retracted_rows := entries.rows[entries.counts < 0]):
            self._recount_rows(self.popularity_tables.values(), retracted_rows)
        for popularity in self.popularity_tables.values():
            popularity.update_caches(entries.rows)

    def _recount_rows(self, popularity_tables: Iterable[DecayedPopularity], rows: Rows) -> None:
        """Recompute the sums of `rows` from their integer counts.

        Subtracting a retracted event instead would leave a rounding error that can exceed the weight of old events.
        """
        rows = np.unique(rows)
        entries = concatenate_tables([segment.select_rows(rows) for segment in self._segments])
        entries = entries.select_entries((entries.users == 0) | (entries.users != self._authors[entries.rows]))
        net_rows, stamps, counts, values = sum_counts(entries.rows, entries.stamps, entries.counts, entries.values)
        net_entries = CountTable(
            rows=net_rows,
            stamps=stamps,
            counts=counts,
            users=np.zeros_like(net_rows),
            starts=np.zeros_like(stamps),
            values=values,
        )
        for popularity in popularity_tables:
            popularity.sums[rows] = 0
            self._accumulate_entries(popularity, net_entries)

    def _accumulate_entries(self, popularity: DecayedPopularity, entries: CountTable) -> None:
        _add_decayed_weights(
            popularity.sums,
            entries.rows,
            entries.stamps,
            entries.counts,
            entries.users,
            entries.values,
            self._authors,
            self._weights.codes,
            self._weights.table,
            popularity.reference_time,
            popularity.half_life,
            popularity.unique_users,
        )


@compile_kernel(INT64_ARRAY, INT64_ARRAY)
def _find_latest_stamp(stamps: Stamps, starts: Stamps) -> int:
    """Return the maximum of the parallel arrays `stamps` and `starts`, or 0 if they are empty."""
    latest_stamp = 0
    for index, stamp in enumerate(stamps):
        latest_stamp = max(latest_stamp, stamp, starts[index])
    return latest_stamp


@compile_kernel(types.boolean[::1], INT32_ARRAY, INT32_ARRAY)
def _mark_rows_with_users(has_users: Mask, rows: Rows, users: Rows) -> None:
    for index, row in enumerate(rows):
        has_users[row] |= users[index] != 0


@compile_kernel(types.boolean[::1], ITEM_ARRAY, INT32_ARRAY, INT)
def _copy_servable_flags(is_servable: Mask, items: Records, rows: Rows, required_flag: int) -> Rows:
    """Set `is_servable[rows]` from the states in `items`. Returns the rows where it changed."""
    changed_rows = np.empty(len(rows), np.int32)
    changed_count = 0
    for row in rows:
        if row >= 0 and is_servable[row] != (items[row].state & (required_flag | REMOVED | ERASED) == required_flag):
            is_servable[row] = not is_servable[row]
            changed_rows[changed_count] = row
            changed_count += 1
    return changed_rows[:changed_count]


@compile_kernel(WRITABLE_INT32_ARRAY, types.boolean[::1], ITEM_ARRAY, INT32_ARRAY)
def _copy_author_keys(authors: Rows, has_users: Mask, items: Records, rows: Rows) -> Rows:
    """Copy the author keys of `rows` from `items` to `authors`. Returns the changed rows where `has_users` is set."""
    changed_rows = np.empty(len(rows), np.int32)
    changed_count = 0
    for row in rows:
        if row >= 0 and authors[row] != np.int32(items[row].author_key):
            authors[row] = np.int32(items[row].author_key)
            if has_users[row]:
                changed_rows[changed_count] = row
                changed_count += 1
    return changed_rows[:changed_count]


@compile_kernel(
    types.float64[::1],
    INT32_ARRAY,
    INT64_ARRAY,
    INT32_ARRAY,
    INT32_ARRAY,
    FLOAT64_ARRAY,
    INT32_ARRAY,
    INT64_ARRAY,
    WEIGHT_TABLE,
    FLOAT,
    FLOAT,
    BOOL,
)
def _add_decayed_weights(
    sums: Scores,
    rows: Rows,
    stamps: Stamps,
    counts: Counts,
    users: Rows,
    values: Values,
    authors: Rows,
    type_codes: Keys,
    weight_table: Floats,
    reference_time: float,
    half_life: float,
    unique_users: bool,
) -> None:
    """Add each entry's weight at `reference_time` to `sums[row]`, unless its user is the row's author."""
    for i, stamp in enumerate(stamps):
        if users[i] and users[i] == authors[rows[i]]:
            continue
        weight = get_weight(stamp, get_event_value(values, i), type_codes, weight_table)
        if stamp & NEGATED:
            weight = -weight
        if unique_users:
            weight = 1.0 if weight > 0 and stamp & FIRST else 0.0
        sums[rows[i]] += counts[i] * weight * np.exp2((get_seconds(stamp) - reference_time) / half_life)
