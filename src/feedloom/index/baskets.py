"""The in-memory basket index: each basket's items, and each item's baskets sorted by key.

Keys are hashes, so a prefix of an item's list is a uniform sample of its baskets, and the same in every process.
"""

from typing import NamedTuple

import numpy as np

from feedloom.errors import InputError
from feedloom.index.basket_arrays import (
    ALLOCATED_POSTINGS,
    BASKET_DTYPE,
    ITEM_LIST_DTYPE,
    LIVE_LINES,
    BasketArrays,
    collect_item_keys,
    find_record_offsets,
    pack_baskets,
    upsert_baskets,
)
from feedloom.index.cooccurrence import sum_cooccurrences
from feedloom.index.key_index import CapacityError, KeyIndex
from feedloom.index.postings import GROWTH_FACTOR, MIN_SPARE_ENTRIES, allocate_lists
from feedloom.index.validation import parse_count, parse_flag, parse_keys
from feedloom.kernels.top_k import select_top_ints
from feedloom.kernels.types import NO_KEYS, NO_SCORES, Indices, Keys, Offsets, Scores, Words
from feedloom.records import parse_number

_MIN_SPARE_ITEMS = 1024
_MIN_SPARE_BASKETS = 1024
_MAX_BEST_SELLERS = 5000
_MAX_QUERY_ITEMS = 10_000  # the time of a query is quadratic in its items
_MAX_EXPONENT = 10  # keeps basket weights positive and finite, which the kernel's buffer sizes rely on


class CooccurrenceCounts(NamedTuple):
    """The items that share baskets with the items of a query."""

    keys: Keys
    shared: Scores  # the summed weight of the shared baskets
    baskets: Indices  # the number of all baskets that contain the item


class _BestSellers(NamedTuple):
    usage: bytes  # the value of `BasketArrays.usage` for which this result is valid
    keys: Keys
    basket_counts: Scores


class BasketIndex:
    """The arrays are never reallocated, and kernels hold the GIL, so requests read without a lock."""

    def __init__(self, records: Words) -> None:
        """Index the concatenated `records` of `storage.baskets`. The last record of each basket applies."""
        offsets = _find_latest_records(records)
        offsets = offsets[records[offsets + 1] > 0]  # an empty basket is a deletion
        item_keys, basket_counts = np.unique(collect_item_keys(records, offsets), return_counts=True)
        self._item_index = KeyIndex(item_keys, len(item_keys) // 4 + _MIN_SPARE_ITEMS)
        item_lists = np.zeros(len(self._item_index.keys), ITEM_LIST_DTYPE)
        items = np.arange(len(item_keys), dtype=np.int32)
        usage = np.zeros(4, np.int64)
        usage[ALLOCATED_POSTINGS], postings_length = allocate_lists(item_lists, items, basket_counts)
        basket_capacity = int(len(offsets) * GROWTH_FACTOR) + _MIN_SPARE_BASKETS
        self._arrays = BasketArrays(
            baskets=np.zeros(basket_capacity, BASKET_DTYPE),
            basket_slots=np.zeros(1 << (basket_capacity * 3 // 2).bit_length(), np.int32),
            lines=np.zeros(int(basket_counts.sum() * GROWTH_FACTOR) + MIN_SPARE_ENTRIES, np.int32),
            item_lists=item_lists,
            postings=np.zeros(postings_length, np.int32),
            item_table=self._item_index.table,
            item_keys=self._item_index.keys,
            usage=usage,
        )
        self._sum_buffer = np.zeros(len(item_lists))
        self._priority_buffer = np.zeros(len(item_lists), np.int32)
        self._best_sellers = _BestSellers(usage=b"", keys=NO_KEYS, basket_counts=NO_SCORES)
        self._upsert_records(records, offsets)

    @property
    def line_count(self) -> int:
        """The sum of all baskets' sizes."""
        return int(self._arrays.usage[LIVE_LINES])

    @property
    def nbytes(self) -> int:
        """The total size of the arrays, in bytes."""
        return sum(array.nbytes for array in (*self._arrays, self._sum_buffer, self._priority_buffer))

    def apply_changes(self, changes: Words) -> None:
        """Apply changed records, given oldest first. Raises CapacityError."""
        offsets = _find_latest_records(changes)
        self._item_index.add(collect_item_keys(changes, offsets))
        self._upsert_records(changes, offsets)

    def copy_with_capacity(self, changes: Words) -> BasketIndex:
        """Return a larger copy with `changes` applied."""
        return BasketIndex(np.concatenate([pack_baskets(self._arrays), changes]))

    def count_cooccurrences(
        self, items: Keys, sample: int, *, whole: bool = False, overlap: float = 0.0, size: float = 0.0
    ) -> CooccurrenceCounts:
        """Return the other items in the baskets that contain any of `items`, or all of them if `whole` is true.

        A basket that has n of `items` among its m items has the weight `n ** overlap / m ** size`. If more than
        `sample` baskets match, that many are read and the sums are scaled up to estimate the total.
        """
        query_keys = np.fromiter(dict.fromkeys(parse_keys(items, "items").tolist()), np.int64)
        if len(query_keys) > _MAX_QUERY_ITEMS:
            raise InputError(f"items has {len(query_keys)} distinct keys; the maximum is {_MAX_QUERY_ITEMS}")
        result = sum_cooccurrences(
            self._arrays,
            self._sum_buffer,
            self._priority_buffer,
            query_keys,
            min(parse_count(sample, "sample"), self.line_count),  # a sample of `lines` already reads every basket
            parse_flag(whole, "whole"),
            parse_number(overlap, "overlap", 0, _MAX_EXPONENT),
            parse_number(size, "size", 0, _MAX_EXPONENT),
        )
        return CooccurrenceCounts._make(result)

    def best_sellers(self) -> tuple[Keys, Scores]:
        """Return the keys of the items that are in the most baskets, in descending order, and their basket counts."""
        cached = self._best_sellers
        usage = self._arrays.usage.tobytes()
        if cached.usage != usage:
            keys = self._item_index.keys
            basket_counts = self._arrays.item_lists["count"][: len(self._item_index)].astype(np.int64)
            order = select_top_ints(basket_counts, keys, _MAX_BEST_SELLERS)
            cached = _BestSellers(usage=usage, keys=keys[order], basket_counts=basket_counts[order].astype(float))
            self._best_sellers = cached
        return cached.keys, cached.basket_counts

    def _upsert_records(self, records: Words, offsets: Offsets) -> None:
        if not upsert_baskets(self._arrays, records, offsets):
            raise CapacityError


def _find_latest_records(records: Words) -> Offsets:
    """Return the offset of the last record of each basket, sorted by basket key."""
    offsets = find_record_offsets(records)[::-1]
    _, first_occurrences = np.unique(records[offsets], return_index=True)
    return offsets[first_occurrences]
