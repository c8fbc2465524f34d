"""The layout of the catalogue's arrays, and the kernels that read them."""

from typing import Any, NamedTuple

import numpy as np
from numba import types

from feedloom.kernels.arrays import copy_range
from feedloom.kernels.jit import compile_kernel, inline_kernel, make_record_array_type
from feedloom.kernels.types import HASH_TABLE, INT32_ARRAY, WRITABLE_INT32_ARRAY, Groups, HashTable, Keys, Records, Rows
from feedloom.storage.item_records import FOLLOWERS_ONLY, NOBODY

# An item fits one cache line.
ITEM_DTYPE = np.dtype(
    [
        ("key", "i8"),
        ("author_key", "i8"),
        ("created", "f8"),  # Unix seconds
        ("expires", "f8"),  # Unix seconds
        ("lat", "f4"),  # NaN without a location
        ("lon", "f4"),
        ("quality", "f4"),  # NaN if not set
        ("author", "i4"),  # the author's group, or -1
        ("original", "i4"),  # the row of the reposted item, or -1
        ("membership_offset", "i4"),  # the offset of the item's groups in `memberships`
        ("tag_count", "u2"),  # the number of its tags, which are its first groups
        ("label_count", "u2"),  # the number of its tags and attribute values, which follow the tags
        ("group_count", "u2"),  # the number of all its groups
        ("state", "u2"),  # the flags of `storage.item_records`
    ]
)
# A posting list of rows, sorted by (created, key). `audience` holds an author's audience flags.
GROUP_DTYPE = np.dtype([("start", "i4"), ("count", "i4"), ("capacity", "i4"), ("audience", "i4")])
ITEM_ARRAY = make_record_array_type(ITEM_DTYPE)
GROUP_ARRAY = make_record_array_type(GROUP_DTYPE)

ALL_ITEMS_KEY = 1  # the key of the group that contains every item
ALL_ITEMS_GROUP = np.zeros(1, np.int32)  # that group's index, as an array
MAX_REPOST_DEPTH = 64
_MAX_KEY = (1 << 63) - 1
AUDIENCE_MASK = FOLLOWERS_ONLY | NOBODY  # copied from the author to each item, to save the eligibility check a load


class CatalogueArrays(NamedTuple):
    """A catalogue's arrays, as one kernel argument."""

    items: Records  # ITEM_DTYPE, by row
    group_lists: Records  # GROUP_DTYPE, by group
    postings: Rows  # the rows of each group
    memberships: Groups  # the groups of each item
    row_table: HashTable  # item key -> row + 1
    group_table: HashTable  # group key -> group + 1
    group_keys: Keys  # by group


CATALOGUE_ARRAYS = types.NamedTuple(
    [ITEM_ARRAY, GROUP_ARRAY, WRITABLE_INT32_ARRAY, WRITABLE_INT32_ARRAY, HASH_TABLE, HASH_TABLE, types.int64[::1]],
    CatalogueArrays,
)


@inline_kernel
def find_root_row(items: Any, row: Any) -> Any:
    """Return the row at the end of the repost chain that starts at `row`, following at most MAX_REPOST_DEPTH links."""
    for _ in range(MAX_REPOST_DEPTH):
        if items[row].original < 0:
            break
        row = items[row].original
    return row


@compile_kernel(ITEM_ARRAY, INT32_ARRAY, checked=False)
def get_root_keys(items: Records, rows: Rows) -> Keys:
    """Return the key of each row's root item (see `find_root_row`), or 0 for a negative row."""
    keys = np.empty(len(rows), np.int64)
    for i, row in enumerate(rows):
        keys[i] = items[find_root_row(items, row)].key if row >= 0 else 0
    return keys


@inline_kernel
def count_older(items: Any, postings: Any, group_list: Any, created: Any, key: Any) -> Any:
    """Return the number of rows in `group_list` that sort before `(created, key)`, by binary search."""
    low = 0
    high: int = group_list.count
    middle = high - 1  # test the newest row first, because the result is usually `count`
    while low < high:
        item = items[postings[group_list.start + middle]]
        if (item.created, item.key) < (created, key):
            low = middle + 1
        else:
            high = middle
        middle = (low + high) // 2
    return low


@inline_kernel
def count_existing(items: Any, postings: Any, group_list: Any, now: Any) -> Any:
    """Return the number of rows in `group_list` that are not future-dated. They come first."""
    return count_older(items, postings, group_list, now, _MAX_KEY)


@compile_kernel(GROUP_ARRAY, WRITABLE_INT32_ARRAY, INT32_ARRAY, checked=False)
def concatenate_members(group_lists: Records, postings: Rows, groups: Groups) -> Rows:
    """Return the rows of each of `groups` in turn. Groups that are out of range are skipped."""
    total_count = 0
    for group in groups:
        if 0 <= group < len(group_lists):
            total_count += group_lists[group].count
    rows = np.empty(total_count, np.int32)
    row_count = 0
    for group in groups:
        if 0 <= group < len(group_lists):
            group_list = group_lists[group]
            copy_range(rows, row_count, postings, group_list.start, group_list.count)
            row_count += group_list.count
    return rows
