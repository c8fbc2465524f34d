"""Moves a batch of rows between the catalogue's posting lists, shifting each list at most twice."""

from typing import Any

import numpy as np

from feedloom.index.catalogue_arrays import count_older
from feedloom.kernels.arrays import copy_range
from feedloom.kernels.jit import inline_kernel, make_record_array_type

# A group's part in the current batch. `inserted` and `removed` are 0 between batches.
GROUP_CHANGE_DTYPE = np.dtype(
    [
        ("inserted", "i4"),  # the number of rows that remain to be inserted
        ("removed", "i4"),
        ("first_removed", "i4"),  # the lowest position of a removed row
        ("final_count", "i4"),
    ]
)
GROUP_CHANGE_ARRAY = make_record_array_type(GROUP_CHANGE_DTYPE)
_REMOVED_ROW = -1


@inline_kernel
def contains_group(groups: Any, group: Any, likely_index: Any) -> Any:
    """Return whether `groups` contains `group`, testing `likely_index` first."""
    if likely_index < len(groups) and groups[likely_index] == group:
        return True
    is_found = False
    for other in groups:
        is_found |= other == group
    return is_found


@inline_kernel
def plan_removal(arrays: Any, change: Any, group: Any, item: Any) -> Any:
    """Count the removal of `item` from `group` in `change`, and return the item's offset in `postings`."""
    group_list = arrays.group_lists[group]
    position = count_older(arrays.items, arrays.postings, group_list, item.created, item.key)
    change.first_removed = min(change.first_removed, position) if change.removed else position
    change.removed += 1
    return group_list.start + position


@inline_kernel
def compute_new_capacity(group_list: Any, change: Any) -> Any:
    """Return the capacity with which the list must be relocated, or 0 if it has space for `change`."""
    final_count = group_list.count + change.inserted - change.removed
    return 2 * final_count if final_count > group_list.capacity else 0


@inline_kernel
def remove_rows(arrays: Any, changes: Any, changed_groups: Any, offsets: Any) -> None:
    """Delete the entries of `postings` at `offsets`, which `plan_removal` returned."""
    postings = arrays.postings
    for offset in offsets:
        postings[offset] = _REMOVED_ROW
    for group in changed_groups:
        change = changes[group]
        if change.removed:
            group_list = arrays.group_lists[group]
            target = np.uint64(group_list.start + change.first_removed)
            for source in range(target, np.uint64(group_list.start + group_list.count)):
                row = postings[source]
                postings[target] = row
                target += np.uint64(row != _REMOVED_ROW)
            group_list.count -= change.removed
            change.removed = 0


@inline_kernel
def reserve_space(arrays: Any, changes: Any, changed_groups: Any, allocated_count: Any) -> Any:
    """Move each list that is too small to `postings[allocated_count:]`. Returns the new `allocated_count`."""
    for group in changed_groups:
        group_list = arrays.group_lists[group]
        change = changes[group]
        change.final_count = group_list.count + change.inserted
        capacity = compute_new_capacity(group_list, change)
        if capacity:
            copy_range(arrays.postings, allocated_count, arrays.postings, group_list.start, group_list.count)
            group_list.start = allocated_count
            group_list.capacity = capacity
            allocated_count += capacity
    return allocated_count


@inline_kernel
def insert_row(arrays: Any, change: Any, group: Any, row: Any) -> None:
    """Do one step of a backward merge. A group's rows must be inserted newest first, after `reserve_space`.

    Until the last insertion, the list's `count` covers only the entries that have not been shifted.
    """
    postings = arrays.postings
    group_list = arrays.group_lists[group]
    item = arrays.items[row]
    position = count_older(arrays.items, postings, group_list, item.created, item.key)
    shift = change.inserted
    for offset in range(group_list.start + group_list.count - 1, group_list.start + position - 1, -1):
        postings[np.uint64(offset + shift)] = postings[np.uint64(offset)]
    postings[group_list.start + position + shift - 1] = row
    change.inserted -= 1
    group_list.count = position if change.inserted else change.final_count
