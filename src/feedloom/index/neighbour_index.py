"""One generation's neighbour lists, read from Redis on demand into a bounded cache."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from feedloom.index.catalogue import Catalogue
from feedloom.index.counters import EventCounters
from feedloom.index.neighbours import CAPACITY, MAX_LIST_LENGTH, NeighbourCache
from feedloom.kernels.types import Indices
from feedloom.storage.generations import NEIGHBOUR_DTYPE
from feedloom.storage.steps import Steps


class NeighbourIndex:
    """Seeds and neighbours are catalogue rows, or author groups if `has_author_keys`."""

    def __init__(
        self,
        catalogue: Catalogue,
        *,
        has_author_keys: bool,
        neighbour_count: int,
        is_unbounded: bool,
    ) -> None:
        """`neighbour_count` is the total length of all lists."""
        self._catalogue = catalogue
        self._has_author_keys = has_author_keys
        self._key_index = catalogue.group_index if has_author_keys else catalogue.row_index
        self._neighbour_count = neighbour_count
        self.read_lists: Callable[[Sequence[int]], Steps[list[bytes]]] | None = None  # returns each key's packed list
        self._capacity = max(CAPACITY, neighbour_count + 1) if is_unbounded else CAPACITY
        self.cache = NeighbourCache(self._key_index, self._capacity if neighbour_count else 1)
        self.cache.is_complete = not neighbour_count

    def __getstate__(self) -> dict[str, Any]:
        """Return what a snapshot stores."""
        return vars(self) | {"read_lists": None}

    @classmethod
    def from_lists(cls, catalogue: Catalogue, has_author_keys: bool, lists: Mapping[int, bytes]) -> Self:
        """Return a complete index of packed `lists` by key, which never reads Redis."""
        index = cls(
            catalogue,
            has_author_keys=has_author_keys,
            neighbour_count=sum(map(len, lists.values())) // NEIGHBOUR_DTYPE.itemsize,
            is_unbounded=True,
        )
        seeds = index._key_index.find(np.array(list(lists), np.int64))
        known_lists = [packed for packed, seed in zip(lists.values(), seeds.tolist(), strict=True) if seed >= 0]
        index.cache.is_complete = index.cache.add_lists(seeds[seeds >= 0], known_lists)
        return index

    def fetch_lists(self, seeds: Indices) -> Steps[NeighbourCache]:
        """Return a cache that holds the lists of `seeds`. A full cache is replaced by an empty one."""
        while True:
            cache = self.cache
            if cache.is_complete or self.read_lists is None or not len(missing := cache.find_missing(seeds)):
                return cache
            lists = yield from self.read_lists(self._key_index.keys[missing].tolist())
            if cache.add_lists(missing, lists):
                return cache
            self.cache = NeighbourCache(self._key_index, self._capacity)

    def prefetch_lists(self, counters: EventCounters) -> Steps[None]:
        """Read every list if all fit in the cache. Otherwise fill half of it, with the seeds that have most events."""
        if self.cache.is_complete:
            return
        if self._neighbour_count < self._capacity:
            seeds = self._list_seeds()
            target_count = self._neighbour_count
        else:
            seeds = self._rank_by_event_count(counters)
            target_count = CAPACITY // 2
        batch_size = max(CAPACITY // (2 * MAX_LIST_LENGTH), 1)  # a batch always fits in the free half
        for start in range(0, len(seeds), batch_size):
            cache = yield from self.fetch_lists(seeds[start : start + batch_size])
            cache.is_complete = cache.read_count == self._neighbour_count
            if cache.read_count >= target_count:
                return

    def _list_seeds(self) -> Indices:
        """Return every row or group that may have a list."""
        items = self._catalogue.items[: len(self._catalogue.row_index)]
        if self._has_author_keys:
            return np.unique(items["author"][items["author"] >= 0])
        return np.arange(len(items), dtype=np.int32)

    def _rank_by_event_count(self, counters: EventCounters) -> Indices:
        """Return the rows or groups that have events, in descending order of event count."""
        items = self._catalogue.items
        event_counts = np.zeros(len(items))
        for rows, _, counts, *_ in counters.get_count_tables():
            event_counts += np.bincount(rows, counts, len(items))
        if self._has_author_keys:
            event_counts = np.bincount(items["author"] + 1, event_counts)[1:].astype(float)
        seeds = np.flatnonzero(event_counts > 0).astype(np.int32)
        return seeds[np.argsort(-event_counts[seeds], kind="stable")]
