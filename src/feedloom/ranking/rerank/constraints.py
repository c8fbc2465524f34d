"""Constraints between the items of one page.

A hard constraint (reposts, near-duplicates, caps) rejects a candidate for the rest of the page; only a pin can exceed a
cap. The author share is a cap that rises if the page would otherwise end short. Spacing is a penalty at one position.

To add a constraint, record what it needs in `record_item`, and test it in `check_hard_constraints` (with a new code in
`rejections`) or in `compute_penalty`.
"""

from typing import Any, NamedTuple

import numpy as np

from feedloom.filtering.author_cap import compute_author_cap, find_min_author_cap
from feedloom.index.catalogue_arrays import find_root_row
from feedloom.kernels.hash_table import create_hash_table, get_value, mix_bits, set_value
from feedloom.kernels.jit import inline_kernel, inline_source
from feedloom.kernels.types import Groups, HashTable, Indices, Records, Rows
from feedloom.ranking.rerank.attribute_caps import UNRESOLVED, GroupCaps
from feedloom.ranking.rerank.rejections import MAX_PER_ATTRIBUTE, MAX_PER_AUTHOR, MAX_PER_TAG, NOT_REJECTED, REPOST
from feedloom.ranking.rerank.settings import NO_CAP, SelectionSettings
from feedloom.ranking.rerank.similarity import ItemContent, are_near_duplicates

# Larger than any difference between two gains, so spacing is violated only if every allowed candidate violates it.
SPACING_PENALTY = 4.0
_SCALARS_DTYPE = np.dtype([("author_share_cap", "i8"), ("recorded_count", "i8")])


class ConstraintState(NamedTuple):
    """What the constraints know about the page so far. It exists only inside a kernel."""

    settings: SelectionSettings
    items: Records
    memberships: Groups
    content: ItemContent
    attribute_caps: GroupCaps  # empty without `max_per_attribute`
    counts: HashTable  # by root item, author, tag or attribute value: the number of items on the page
    last_positions: HashTable  # by author or tag: its last position, from 1
    recorded_rows: Rows  # the first `recorded_count` are the page's items, including the pins of later positions
    scalars: Records  # one element


@inline_source
def create_constraint_state(
    settings: SelectionSettings,
    content: ItemContent,
    attribute_caps: GroupCaps,
    rows: Rows,
    order: Indices,
    placed_rows: Rows,
    limit: int,
    pin_count: int,
) -> ConstraintState:
    """Return the state of an empty page, which will get `placed_rows` and then some of `rows[order]`."""
    items = content.items
    label_count = 0
    if _has_tag_constraints(settings) or len(attribute_caps):
        label_count = max(_find_max_label_count(items, rows), _find_max_label_count(items, placed_rows))
    key_count = (limit + pin_count) * (2 + label_count)
    scalars = np.empty(1, _SCALARS_DTYPE)
    scalars[0].recorded_count = 0
    scalars[0].author_share_cap = NO_CAP
    if settings.max_author_share < 1:
        min_cap = compute_author_cap(settings.max_author_share, limit)
        scalars[0].author_share_cap = find_min_author_cap(items, rows, order, placed_rows, min_cap, limit)
    return ConstraintState(
        settings=settings,
        items=items,
        memberships=content.memberships,
        content=content,
        attribute_caps=attribute_caps,
        counts=create_hash_table(key_count),
        last_positions=create_hash_table(key_count),
        recorded_rows=np.empty(limit + pin_count, np.int32),
        scalars=scalars,
    )


@inline_kernel
def _has_tag_constraints(settings: SelectionSettings) -> bool:
    return settings.max_per_tag < NO_CAP or settings.tag_spacing > 0


@inline_kernel
def _get_constrained_tags(state: ConstraintState, row: int) -> range:
    """Return the indices in `memberships` of the item's tags, or an empty range if no constraint reads tags."""
    item = state.items[row]
    tag_count = np.int64(item.tag_count) if _has_tag_constraints(state.settings) else 0
    return range(item.membership_offset, item.membership_offset + tag_count)


@inline_kernel
def _hash_root_row(state: ConstraintState, row: int) -> Any:
    """Return the key of the item's original in `counts`. The complement keeps rows distinct from groups."""
    return mix_bits(~np.int64(find_root_row(state.items, row)))


@inline_kernel
def _get_constrained_attributes(state: ConstraintState, row: int) -> range:
    """Return the indices in `memberships` of the item's attribute values, or an empty range if none has a cap."""
    item = state.items[row]
    label_count = np.int64(item.label_count) if len(state.attribute_caps) else 0
    return range(item.membership_offset + item.tag_count, item.membership_offset + label_count)


@inline_kernel
def _find_max_label_count(items: Records, rows: Rows) -> int:
    max_count = 0
    for row in rows:
        max_count = max(max_count, items[row].label_count)
    return max_count


@inline_kernel
def _increment_count(counts: HashTable, key: int) -> None:
    set_value(counts, key, get_value(counts, key) + 1)


@inline_kernel
def record_item(state: ConstraintState, row: int) -> None:
    """Count the item toward the hard constraints. A pin is counted before its position is reached."""
    _increment_count(state.counts, _hash_root_row(state, row))
    author = state.items[row].author
    if author >= 0:
        _increment_count(state.counts, mix_bits(author))
    for index in _get_constrained_tags(state, row):
        _increment_count(state.counts, mix_bits(state.memberships[index]))
    for index in _get_constrained_attributes(state, row):
        _increment_count(state.counts, mix_bits(state.memberships[index]))
    state.recorded_rows[state.scalars[0].recorded_count] = row
    state.scalars[0].recorded_count += 1


@inline_kernel
def record_position(state: ConstraintState, row: int, position: int) -> None:
    """Record the item's `position`, from 0, for the spacing constraints."""
    author = state.items[row].author
    if author >= 0:
        set_value(state.last_positions, mix_bits(author), position + 1)
    for index in _get_constrained_tags(state, row):
        set_value(state.last_positions, mix_bits(state.memberships[index]), position + 1)


@inline_kernel
def is_duplicate(state: ConstraintState, row: int) -> bool:
    """Return whether the page has this item, its original or another repost of that original."""
    return bool(get_value(state.counts, _hash_root_row(state, row)) > 0)


@inline_kernel
def _has_reached_cap(state: ConstraintState, group: int, cap: int) -> bool:
    return cap < NO_CAP and get_value(state.counts, mix_bits(group)) >= cap


@inline_kernel
def check_hard_constraints(state: ConstraintState, row: int) -> int:
    """Return the rejection code of a repost or a cap, or `NOT_REJECTED`. `has_near_duplicate` is the other test."""
    if is_duplicate(state, row):
        return REPOST
    author = state.items[row].author
    if author >= 0 and _has_reached_cap(state, author, state.settings.max_per_author):
        return MAX_PER_AUTHOR
    for index in _get_constrained_tags(state, row):
        if _has_reached_cap(state, state.memberships[index], state.settings.max_per_tag):
            return MAX_PER_TAG
    for index in _get_constrained_attributes(state, row):
        cap = state.attribute_caps[state.memberships[index]]
        if cap != UNRESOLVED and _has_reached_cap(state, state.memberships[index], cap):
            return MAX_PER_ATTRIBUTE
    return NOT_REJECTED


@inline_kernel
def has_near_duplicate(state: ConstraintState, row: int) -> bool:
    """Return whether `deduplicate` rejects the item. This compares it with every item of the page."""
    content = state.content
    if state.settings.deduplicate and (len(content.codes) or len(content.signatures)):
        for index in range(state.scalars[0].recorded_count):
            if are_near_duplicates(content, row, state.recorded_rows[index]):
                return True
    return False


@inline_kernel
def exceeds_author_share(state: ConstraintState, row: int) -> bool:
    """Return whether the item's author has as many items on the page as the author share now allows."""
    author = state.items[row].author
    return bool(author >= 0 and _has_reached_cap(state, author, state.scalars[0].author_share_cap))


@inline_kernel
def relax_author_share(state: ConstraintState) -> bool:
    """Allow each author one more item. Returns false if the cap already excluded no candidate."""
    scalars = state.scalars[0]
    if scalars.author_share_cap > scalars.recorded_count:
        return False
    scalars.author_share_cap += 1
    return True


@inline_kernel
def _violates_spacing(state: ConstraintState, group: int, position: int, spacing: int) -> bool:
    last_position = get_value(state.last_positions, mix_bits(group))
    return bool(last_position > 0 and position - last_position < spacing)


@inline_kernel
def compute_penalty(state: ConstraintState, row: int, position: int) -> float:
    """Return the non-negative penalty of the soft constraints for the item at `position`."""
    author = state.items[row].author
    if author >= 0 and _violates_spacing(state, author, position, state.settings.author_spacing):
        return SPACING_PENALTY
    for index in _get_constrained_tags(state, row):
        if _violates_spacing(state, state.memberships[index], position, state.settings.tag_spacing):
            return SPACING_PENALTY
    return 0.0
