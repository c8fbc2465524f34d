"""Treats a user's repost of an item as an action on that item."""

import numpy as np

from feedloom.filtering.key_flags import IS_ACTED, add_key_flags
from feedloom.index.catalogue_arrays import CATALOGUE_ARRAYS, CatalogueArrays, find_root_row
from feedloom.kernels.hash_table import get_value
from feedloom.kernels.jit import compile_kernel
from feedloom.kernels.types import FLOAT, HASH_TABLE, INT, HashTable
from feedloom.storage.item_records import REMOVED


@compile_kernel(HASH_TABLE, CATALOGUE_ARRAYS, INT, FLOAT)
def mark_reposted_items(key_flags: HashTable, arrays: CatalogueArrays, user_key: int, now: float) -> HashTable:
    """Return `key_flags` with IS_ACTED on the root item of each repost by `user_key` that exists at `now`."""
    group = get_value(arrays.group_table, user_key) - 1
    if group < 0:
        return key_flags
    group_list = arrays.group_lists[group]
    root_keys = np.empty(group_list.count, np.int64)
    root_count = 0
    for row in arrays.postings[group_list.start : group_list.start + group_list.count]:
        item = arrays.items[row]
        if item.original >= 0 and item.created <= now and not item.state & REMOVED:
            root_keys[root_count] = arrays.items[find_root_row(arrays.items, row)].key
            root_count += 1
    return add_key_flags(key_flags, root_keys[:root_count], np.full(root_count, IS_ACTED)) if root_count else key_flags
