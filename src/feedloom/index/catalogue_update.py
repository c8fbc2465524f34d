"""The kernels that write stored records into the catalogue's arrays. Each holds the GIL, so it is atomic."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import types

from feedloom.index.catalogue_arrays import ALL_ITEMS_KEY, AUDIENCE_MASK, CATALOGUE_ARRAYS, CatalogueArrays
from feedloom.index.geo import compute_cell_key
from feedloom.index.key_index import KEY_INDEX_ARRAYS, assign_indices
from feedloom.index.posting_update import (
    GROUP_CHANGE_ARRAY,
    compute_new_capacity,
    contains_group,
    insert_row,
    plan_removal,
    remove_rows,
    reserve_space,
)
from feedloom.kernels.arrays import copy_range
from feedloom.kernels.hash_table import get_value
from feedloom.kernels.jit import compile_kernel, inline_kernel, make_record_array_type
from feedloom.kernels.top_k import select_top_floats
from feedloom.kernels.types import INT, INT32_ARRAY, INT64_ARRAY, Counts, Groups, Keys, Mask, Offsets, Records, Rows
from feedloom.storage.item_records import ADDED, ERASED, HEADER, REFERENCED, REMOVED

_HEADER_ARRAY = make_record_array_type(HEADER, readonly=True)
_MEMBERSHIPS = 0  # indices into `allocated_counts`
_POSTINGS = 1


class RecordIndices(NamedTuple):
    """The rows and groups of a batch of records."""

    is_complete: bool  # False if a key index was full; the other fields are then invalid
    has_added_items: bool
    has_reposts: bool
    has_embeddings: bool
    rows: Rows
    groups: Groups  # those of record i are `groups[group_offsets[i] : group_offsets[i + 1]]`
    group_offsets: Offsets


@compile_kernel(_HEADER_ARRAY, INT64_ARRAY, INT, INT)
def compute_group_keys(
    headers: Records, labels: Keys, precision_start: int, precision_stop: int
) -> tuple[Keys, Offsets]:
    """Return the concatenated group keys of the records, and `len(headers) + 1` offsets into them.

    A record's groups are its labels, its author, all items, and its geohash cell at each precision, in that order.
    A removed record's last group is its author's removed items, whose key is the complement of the author's.
    """
    keys = np.empty(len(labels) + len(headers) * (3 + max(precision_stop - precision_start, 0)), np.int64)
    offsets = np.zeros(len(headers) + 1, np.int64)
    key_count = 0
    label_offset = 0
    for i in range(len(headers)):
        header = headers[i]
        if header.state & (ADDED | REFERENCED) and not header.state & ERASED:
            copy_range(keys, key_count, labels, label_offset, header.labels)
            key_count += header.labels
            if header.author:
                keys[key_count] = header.author
                key_count += 1
            keys[key_count] = ALL_ITEMS_KEY
            key_count += 1
            if not math.isnan(header.lat):
                for precision in range(precision_start, precision_stop):
                    keys[key_count] = compute_cell_key(header.lat, header.lon, precision)
                    key_count += 1
            if header.state & REMOVED and header.author:
                keys[key_count] = ~header.author
                key_count += 1
        label_offset += header.labels
        offsets[i + 1] = key_count
    return keys[:key_count], offsets


@compile_kernel(
    KEY_INDEX_ARRAYS, KEY_INDEX_ARRAYS, types.boolean[::1], _HEADER_ARRAY, INT64_ARRAY, INT, INT, checked=False
)
def assign_record_indices(
    row_index: Any,
    group_index: Any,
    is_reposted: Mask,
    headers: Records,
    labels: Keys,
    precision_start: int,
    precision_stop: int,
) -> RecordIndices:
    """Assign rows to the records and their originals, and indices to their groups. Updates `is_reposted`, by row."""
    group_keys, group_offsets = compute_group_keys(headers, labels, precision_start, precision_stop)
    item_keys = np.empty(2 * len(headers), np.int64)  # those of the records, then those of their originals
    key_count = len(headers)
    has_added_items = False
    has_embeddings = False
    for i, header in enumerate(headers):
        item_keys[i] = header.key
        if header.original:
            item_keys[key_count] = header.original
            key_count += 1
        if header.state & ADDED:
            has_added_items = True
        if header.embedding_length:
            has_embeddings = True
    rows = assign_indices(row_index, item_keys[:key_count])
    groups = assign_indices(group_index, group_keys)
    for row in rows[len(headers) :]:
        is_reposted[row] = True
    return RecordIndices(
        is_complete=len(rows) == key_count and len(groups) == len(group_keys),
        has_added_items=has_added_items,
        has_reposts=key_count > len(headers),
        has_embeddings=has_embeddings,
        rows=rows[: len(headers)],
        groups=groups,
        group_offsets=group_offsets,
    )


@inline_kernel
def _find_first_posted(arrays: Any, state: Any, author_key: Any, group_count: Any) -> Any:
    """Return the index among an item's groups from which their posting lists contain it.

    Feeds scan posting lists, so those omit the items that no request can be served. Memberships keep every group.
    """
    if state & REMOVED:
        return max(group_count - (author_key != 0), 0)
    return 0 if state & ADDED or not arrays.group_lists[0].audience else group_count


@inline_kernel
def _drop_unlisted_postings(arrays: Any, headers: Any) -> None:
    """On the first ADDED record, empty the list of all items, which until then has those that events reference.

    That group has no audience, so its field `audience` records that this has happened.
    """
    all_items = arrays.group_lists[0]
    for header in headers:
        if header.state & ADDED and not all_items.audience:
            all_items.audience = ADDED
            all_items.count = 0


@inline_kernel
def _plan_record(arrays: Any, changes: Any, item: Any, header: Any, groups: Any, plan: Any, counts: Any) -> Any:
    """Count the item's removals and insertions in `changes`, and append them to `plan`.

    `plan` is (changed groups, offsets of removed postings, whether each of `groups` is an insertion). `counts` has the
    lengths of the first two, and the new lengths are returned.
    """
    changed_groups, removed_offsets, is_inserted = plan
    changed_count, removed_count = counts
    old_groups = arrays.memberships[item.membership_offset : item.membership_offset + item.group_count]
    old_groups = old_groups[_find_first_posted(arrays, item.state, item.author_key, len(old_groups)) :]
    first_posted = _find_first_posted(arrays, header.state, header.author, len(groups))
    is_moved = item.created != header.created
    for i, group in enumerate(old_groups):
        if is_moved or not contains_group(groups[first_posted:], group, i):
            change = changes[group]
            changed_groups[changed_count] = group
            changed_count += change.inserted + change.removed == 0
            removed_offsets[removed_count] = plan_removal(arrays, change, group, item)
            removed_count += 1
    for i, group in enumerate(groups):
        is_inserted[i] = i >= first_posted and (is_moved or not contains_group(old_groups, group, i))
        if is_inserted[i]:
            change = changes[group]
            changed_groups[changed_count] = group
            changed_count += change.inserted + change.removed == 0
            change.inserted += 1
    return changed_count, removed_count


@inline_kernel
def _write_memberships(arrays: Any, allocated_counts: Any, item: Any, groups: Any) -> None:
    if len(groups) > item.group_count:
        item.membership_offset = allocated_counts[_MEMBERSHIPS]
        allocated_counts[_MEMBERSHIPS] += len(groups)
    item.group_count = len(groups)
    copy_range(arrays.memberships, item.membership_offset, groups, 0, len(groups))


@inline_kernel
def _write_fields(arrays: Any, item: Any, header: Any, groups: Any) -> None:
    """Set the fields of `item`, except those of its memberships."""
    item.key = header.key
    item.created = header.created
    item.author_key = header.author
    item.expires = header.expires
    item.state = header.state
    item.lat = header.lat
    item.lon = header.lon
    item.quality = header.quality
    item.tag_count = 0
    item.label_count = 0
    item.author = -1
    item.original = -1
    if len(groups):
        item.tag_count = header.tags
        item.label_count = header.labels
        if header.author:
            item.author = groups[header.labels]
            item.state |= arrays.group_lists[item.author].audience
    if header.original:
        item.original = get_value(arrays.row_table, header.original) - 1
        arrays.items[item.original].key = header.original  # the original may have no record


@compile_kernel(
    CATALOGUE_ARRAYS,
    types.int64[::1],
    GROUP_CHANGE_ARRAY,
    _HEADER_ARRAY,
    INT32_ARRAY,
    INT32_ARRAY,
    INT64_ARRAY,
    checked=False,
)
def upsert_rows(
    arrays: CatalogueArrays,
    allocated_counts: Counts,
    changes: Records,
    headers: Records,
    rows: Rows,
    groups: Groups,
    group_offsets: Offsets,
) -> bool:
    """Write each header to its row, and move the row from its old groups to its new ones. `rows` must be distinct.

    `allocated_counts` holds the allocated lengths of `memberships` and `postings`, and `changes` is a workspace by
    group. Returns False, with no row changed, if the arrays are full.
    """
    _drop_unlisted_postings(arrays, headers)
    old_group_count = 0
    membership_count = allocated_counts[_MEMBERSHIPS]
    for i, row in enumerate(rows):
        group_count = group_offsets[i + 1] - group_offsets[i]
        old_group_count += arrays.items[row].group_count
        membership_count += group_count if group_count > arrays.items[row].group_count else 0
    changed_groups = np.empty(min(old_group_count + len(groups), len(changes)) + 1, np.int32)
    removed_offsets = np.empty(old_group_count, np.int64)
    is_inserted = np.empty(len(groups), np.bool_)
    counts = 0, 0
    for i, row in enumerate(rows):
        start, stop = group_offsets[i], group_offsets[i + 1]
        plan = changed_groups, removed_offsets, is_inserted[start:stop]
        counts = _plan_record(arrays, changes, arrays.items[row], headers[i], groups[start:stop], plan, counts)
    changed_groups = changed_groups[: counts[0]]

    posting_count = allocated_counts[_POSTINGS]
    for group in changed_groups:
        posting_count += compute_new_capacity(arrays.group_lists[group], changes[group])
    if posting_count > len(arrays.postings) or membership_count > len(arrays.memberships):
        for group in changed_groups:
            changes[group].inserted = 0
            changes[group].removed = 0
        return False

    remove_rows(arrays, changes, changed_groups, removed_offsets[: counts[1]])
    allocated_counts[_POSTINGS] = reserve_space(arrays, changes, changed_groups, allocated_counts[_POSTINGS])
    creation_times = np.empty(len(headers))
    keys = np.empty(len(headers), np.int64)
    for i, header in enumerate(headers):
        new_groups = groups[group_offsets[i] : group_offsets[i + 1]]
        _write_memberships(arrays, allocated_counts, arrays.items[rows[i]], new_groups)
        _write_fields(arrays, arrays.items[rows[i]], header, new_groups)
        creation_times[i] = header.created
        keys[i] = header.key
    for i in select_top_floats(creation_times, keys, len(keys)):  # newest first
        for offset in range(group_offsets[i], group_offsets[i + 1]):
            if is_inserted[offset]:
                insert_row(arrays, changes[groups[offset]], groups[offset], rows[i])
    return True


@compile_kernel(CATALOGUE_ARRAYS, INT32_ARRAY, INT32_ARRAY)
def write_audiences(arrays: CatalogueArrays, authors: Groups, audience_flags: Any) -> None:
    """Set the audience flags of each of `authors`, and of all their items."""
    for i, author in enumerate(authors):
        group_list = arrays.group_lists[author]
        group_list.audience = audience_flags[i]
        for row in arrays.postings[group_list.start : group_list.start + group_list.count]:
            item = arrays.items[row]
            item.state = item.state & ~AUDIENCE_MASK | audience_flags[i]
