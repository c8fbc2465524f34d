"""The layout of the basket index's arrays, and the kernels that update them.

A packed record, as in `storage.baskets`, is 64-bit words: the basket's key, its item count, and its item keys.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types

from feedloom.index.postings import compute_relocation_size, insert_entry, relocate_if_full, remove_entry
from feedloom.kernels.hash_table import get_value
from feedloom.kernels.jit import compile_kernel, inline_kernel, make_record_array_type
from feedloom.kernels.types import (
    HASH_TABLE,
    INT64_ARRAY,
    WRITABLE_INT32_ARRAY,
    Counts,
    HashTable,
    Indices,
    Keys,
    Offsets,
    Records,
    Words,
)

# A basket's items are `lines[start : start + size]`. `signature` is the union of their `get_signature_bit`.
BASKET_DTYPE = np.dtype([("key", "i8"), ("signature", "i8"), ("start", "u4"), ("size", "i4")])
ITEM_LIST_DTYPE = np.dtype([("start", "i8"), ("count", "i4"), ("capacity", "i4")])  # baskets, sorted by key
ALLOCATED_BASKETS, ALLOCATED_LINES, ALLOCATED_POSTINGS, LIVE_LINES = range(4)  # indices into `usage`
_RECORD_HEADER_WORDS = 2
_MAX_SHIFTS_PER_POSTING = 50  # beyond this, a rebuild costs less than the update


class BasketArrays(NamedTuple):
    """A basket index's arrays, as one kernel argument. Item indices are unrelated to catalogue rows."""

    baskets: Records  # BASKET_DTYPE
    basket_slots: Indices  # an open-addressing table: basket key -> basket index + 1
    lines: Indices  # the item indices of each basket
    item_lists: Records  # ITEM_LIST_DTYPE, by item index
    postings: Indices  # the basket indices of each item
    item_table: HashTable  # item key -> item index + 1
    item_keys: Keys  # by item index
    usage: Counts


BASKET_ARRAYS = types.NamedTuple(
    [
        make_record_array_type(BASKET_DTYPE),
        WRITABLE_INT32_ARRAY,
        WRITABLE_INT32_ARRAY,
        make_record_array_type(ITEM_LIST_DTYPE),
        WRITABLE_INT32_ARRAY,
        HASH_TABLE,
        types.int64[::1],
        types.int64[::1],
    ],
    BasketArrays,
)


@inline_kernel
def get_signature_bit(item_key: Any) -> Any:
    """Return the item's bit in a basket's 64-bit signature."""
    return 1 << (item_key & 63)


@compile_kernel(INT64_ARRAY)
def find_record_offsets(records: Words) -> Offsets:
    """Return the offset of each of the concatenated `records`."""
    offsets = np.empty(len(records) // _RECORD_HEADER_WORDS, np.int64)
    record_count = 0
    offset = 0
    while offset < len(records):
        offsets[record_count] = offset
        record_count += 1
        offset += _RECORD_HEADER_WORDS + records[offset + 1]
    return offsets[:record_count]


@compile_kernel(INT64_ARRAY, INT64_ARRAY)
def collect_item_keys(records: Words, offsets: Offsets) -> Keys:
    """Return the concatenated item keys of the records at `offsets`."""
    keys = np.empty(len(records), np.int64)
    key_count = 0
    for offset in offsets:
        for i in range(records[offset + 1]):
            keys[key_count] = records[offset + _RECORD_HEADER_WORDS + i]
            key_count += 1
    return keys[:key_count]


@compile_kernel(BASKET_ARRAYS)
def pack_baskets(arrays: BasketArrays) -> Words:
    """Return the concatenated records of all non-empty baskets."""
    records = np.empty(_RECORD_HEADER_WORDS * len(arrays.baskets) + len(arrays.lines), np.int64)
    offset = 0
    for basket in arrays.baskets:
        if basket.size:
            records[offset] = basket.key
            records[offset + 1] = basket.size
            offset += _RECORD_HEADER_WORDS
            for i in range(basket.size):
                records[offset + i] = arrays.item_keys[arrays.lines[basket.start + i]]
            offset += basket.size
    return records[:offset]


@inline_kernel
def _find_position(arrays: Any, item_list: Any, basket_key: Any) -> Any:
    """Return the position in `item_list` at which `basket_key` is or belongs, by binary search."""
    low = 0
    high: int = item_list.count
    middle = high - 1  # test the last entry first, because a bulk load always appends
    while low < high:
        if arrays.baskets[arrays.postings[item_list.start + middle]].key < basket_key:
            low = middle + 1
        else:
            high = middle
        middle = (low + high) // 2
    return low


@inline_kernel
def _stage_lines(arrays: Any, item_keys: Any) -> Any:
    """Write a basket's item indices after the allocated `lines`. Returns False if the basket does not fit."""
    start = arrays.usage[ALLOCATED_LINES]
    if arrays.usage[ALLOCATED_BASKETS] == len(arrays.baskets) or start + len(item_keys) > len(arrays.lines):
        return False
    required_postings = arrays.usage[ALLOCATED_POSTINGS]
    for i in range(len(item_keys)):
        item = get_value(arrays.item_table, item_keys[i]) - 1
        arrays.lines[start + i] = item
        required_postings += compute_relocation_size(arrays.item_lists[item])
    return required_postings <= len(arrays.postings)


@inline_kernel
def _assign_basket_index(arrays: Any, basket_key: Any) -> Any:
    """Return the index of the basket with `basket_key`, allocating an empty basket for a new key."""
    slots = arrays.basket_slots
    slot = basket_key & (len(slots) - 1)
    while slots[slot] and arrays.baskets[slots[slot] - 1].key != basket_key:
        slot = (slot + 1) & (len(slots) - 1)
    if not slots[slot]:
        arrays.usage[ALLOCATED_BASKETS] += 1
        slots[slot] = arrays.usage[ALLOCATED_BASKETS]
        arrays.baskets[slots[slot] - 1].key = basket_key
    return slots[slot] - 1


@inline_kernel
def _remove_from_lists(arrays: Any, basket: Any) -> Any:
    """Remove `basket` from the posting list of each of its items. Returns the number of entries shifted."""
    shift_count = 0
    for i in range(basket.size):
        item_list = arrays.item_lists[arrays.lines[basket.start + i]]
        shift_count += remove_entry(arrays.postings, item_list, _find_position(arrays, item_list, basket.key))
    return shift_count


@inline_kernel
def _commit_lines(arrays: Any, basket: Any, item_keys: Any) -> None:
    """Replace the lines of `basket` with those that `_stage_lines` wrote for `item_keys`."""
    signature = 0
    for item_key in item_keys:
        signature |= get_signature_bit(item_key)
    arrays.usage[LIVE_LINES] += len(item_keys) - basket.size
    basket.signature = signature
    basket.start = arrays.usage[ALLOCATED_LINES]
    basket.size = len(item_keys)
    arrays.usage[ALLOCATED_LINES] += len(item_keys)


@inline_kernel
def _add_to_lists(arrays: Any, basket_index: Any) -> Any:
    """Insert a basket into the posting list of each of its items. Returns the number of entries shifted."""
    basket = arrays.baskets[basket_index]
    usage = arrays.usage
    shift_count = 0
    for i in range(basket.size):
        item_list = arrays.item_lists[arrays.lines[basket.start + i]]
        usage[ALLOCATED_POSTINGS] = relocate_if_full(arrays.postings, item_list, usage[ALLOCATED_POSTINGS])
        position = _find_position(arrays, item_list, basket.key)
        shift_count += insert_entry(arrays.postings, item_list, position, basket_index)
    return shift_count


@compile_kernel(BASKET_ARRAYS, INT64_ARRAY, INT64_ARRAY)
def upsert_baskets(arrays: BasketArrays, records: Words, offsets: Offsets) -> bool:
    """Insert or replace the basket of each record at `offsets`. `item_table` must contain all their items.

    Returns False, with every basket either fully updated or unchanged, if the arrays are full or a rebuild would cost
    less.
    """
    shift_budget = _MAX_SHIFTS_PER_POSTING * len(arrays.postings)
    for offset in offsets:
        items_offset = offset + _RECORD_HEADER_WORDS
        item_keys = records[items_offset : items_offset + records[offset + 1]]
        if shift_budget < 0 or not _stage_lines(arrays, item_keys):
            return False
        basket_index = _assign_basket_index(arrays, records[offset])
        basket = arrays.baskets[basket_index]
        shift_budget -= _remove_from_lists(arrays, basket)
        _commit_lines(arrays, basket, item_keys)
        shift_budget -= _add_to_lists(arrays, basket_index)
    return True
