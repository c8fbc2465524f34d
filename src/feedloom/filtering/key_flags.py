"""A request's hash table from item and author keys to flags.

Each slot has three words: the key, its flags, and a 64-bit signature of the excluded keys that hash to that slot.
"""

from typing import Any

import numpy as np

from feedloom.index.catalogue_arrays import ITEM_ARRAY, find_root_row
from feedloom.kernels.hash_table import compute_slot_count, find_slot, get_value
from feedloom.kernels.jit import compile_kernel, inline_kernel
from feedloom.kernels.types import FLOAT, HASH_TABLE, INT64_ARRAY, HashTable, Keys, Records, Words
from feedloom.storage.stamps import UNDONE

IS_ACTED = 1 << 0  # the user has an event on the item
IS_EXCLUDED = 1 << 1  # the request excludes the item
IS_SHOWN = 1 << 2  # the item is in the pagination cursor
IS_HELD = 1 << 3  # the item was served and awaits an impression
IS_OWN = 1 << 4  # the author is the user
IS_BLOCKED = 1 << 5  # the author and the user have a block, in either direction
IS_FOLLOWED = 1 << 6  # the user follows the author
IS_EXHAUSTED = 1 << 7  # an earlier pass tried the item, or reached the author's cap; reposts do not inherit it
_KEY, _FLAGS, _SIGNATURE = range(3)  # the columns of the table


@inline_kernel
def _set_flags(key_flags: Any, key: Any, flags: Any) -> None:
    slot = find_slot(key_flags, key)
    key_flags[slot, _KEY] = key
    key_flags[slot, _FLAGS] |= flags
    if flags != IS_FOLLOWED:
        key_flags[key & len(key_flags) - 1, _SIGNATURE] |= 1 << (key >> 32 & 63)


@inline_kernel
def may_be_excluded(key_flags: Any, key: Any) -> Any:
    """Return 0 only if `key` has no flag but IS_FOLLOWED. Unlike a look-up, this has no unpredictable branch."""
    return key_flags[np.uint64(key & len(key_flags) - 1), _SIGNATURE] >> (key >> 32 & 63) & 1


@compile_kernel(
    INT64_ARRAY, INT64_ARRAY, INT64_ARRAY, INT64_ARRAY, INT64_ARRAY, INT64_ARRAY, INT64_ARRAY, INT64_ARRAY, FLOAT
)
def create_key_flags(
    events: Words,
    follows: Words,
    blocks: Words,
    blockers: Words,
    held: Words,
    excluded: Keys,
    shown: Keys,
    user: Keys,
    now: float,
) -> HashTable:
    """Return the table for one request.

    `events`, `follows`, `blocks`, `blockers` and `held` are document fields with two words per entry, the key first.
    `user` holds the user's author key, and is empty for an anonymous request.
    """
    document_entry_count = (len(events) + len(follows) + len(blocks) + len(blockers) + len(held)) // 2
    key_flags = np.zeros((compute_slot_count(document_entry_count + len(excluded) + len(shown) + 1), 3), np.int64)
    for offset in range(0, len(events), 2):
        if not events[offset + 1] & UNDONE:
            _set_flags(key_flags, events[offset], IS_ACTED)
    for key in follows[::2]:
        _set_flags(key_flags, key, IS_FOLLOWED)
    for entries in (blocks, blockers):
        for key in entries[::2]:
            _set_flags(key_flags, key, IS_BLOCKED)
    for offset in range(0, len(held), 2):
        if held[offset + 1] > now * 1000:
            _set_flags(key_flags, held[offset], IS_HELD)
    for key in excluded:
        _set_flags(key_flags, key, IS_EXCLUDED)
    for key in shown:
        _set_flags(key_flags, key, IS_SHOWN)
    for key in user:
        _set_flags(key_flags, key, IS_OWN)
    return key_flags


@compile_kernel(HASH_TABLE, INT64_ARRAY, INT64_ARRAY)
def add_key_flags(key_flags: HashTable, keys: Keys, flags: Words) -> HashTable:
    """Return a copy of `key_flags` in which each of `keys` also has the corresponding `flags`."""
    entry_count = len(keys)
    for slot in range(len(key_flags)):
        entry_count += key_flags[slot, _FLAGS] != 0
    result = np.zeros((compute_slot_count(entry_count), 3), np.int64)
    for slot in range(len(key_flags)):
        if key_flags[slot, _FLAGS]:
            _set_flags(result, key_flags[slot, _KEY], key_flags[slot, _FLAGS])
    for i, key in enumerate(keys):
        _set_flags(result, key, flags[i])
    return result


@compile_kernel(HASH_TABLE, ITEM_ARRAY, HASH_TABLE)
def flag_originals(key_flags: HashTable, items: Records, row_table: HashTable) -> HashTable:
    """Return `key_flags` with the IS_ACTED and IS_EXCLUDED flags of each repost copied to its root item."""
    root_keys = np.empty(len(key_flags), np.int64)
    root_flags = np.empty(len(key_flags), np.int64)
    root_count = 0
    for slot in range(len(key_flags)):
        flags = key_flags[slot, _FLAGS] & (IS_ACTED | IS_EXCLUDED)
        row = get_value(row_table, key_flags[slot, _KEY]) - 1 if flags else -1
        if row >= 0 and items[row].original >= 0:
            root_keys[root_count] = items[find_root_row(items, row)].key
            root_flags[root_count] = flags
            root_count += 1
    return add_key_flags(key_flags, root_keys[:root_count], root_flags[:root_count]) if root_count else key_flags
