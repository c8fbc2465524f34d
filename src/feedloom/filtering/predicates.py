"""The tests of one item against a request's optional filters. `check_eligibility` applies them."""

from typing import Any

import numpy as np

from feedloom.filtering.filter_data import HAS_GROUP, HAS_NUMBER
from feedloom.index.catalogue_arrays import MAX_REPOST_DEPTH
from feedloom.kernels.hash_table import get_value
from feedloom.kernels.jit import inline_kernel
from feedloom.storage.item_records import ADDED
from feedloom.storage.mutes import IS_MUTED


@inline_kernel
def has_bit(bitset: Any, index: Any) -> Any:
    """Return 1 if bit `index` of the int64 `bitset` is set, and otherwise 0."""
    return bitset[np.uint64(index >> 6)] >> (index & 63) & 1


@inline_kernel
def set_bit(bitset: Any, index: Any) -> None:
    bitset[np.uint64(index >> 6)] |= 1 << (index & 63)


@inline_kernel
def _has_any_group(memberships: Any, item: Any, sorted_groups: Any) -> Any:
    """Return whether one of the item's labels is in `sorted_groups`, by a branch-free binary search for each."""
    if len(sorted_groups) == 0:
        return False
    is_found = False
    for i in range(item.label_count):
        group = memberships[np.uint64(item.membership_offset + i)]
        position = 0
        length = len(sorted_groups)
        while length > 1:
            half = length >> 1
            position += half * (sorted_groups[np.uint64(position + half)] <= group)
            length -= half
        is_found |= sorted_groups[np.uint64(position)] == group
    return is_found


@inline_kernel
def passes_clause(eligibility: Any, labels: Any, clause: Any, item: Any) -> Any:
    """Return whether `item` passes `clause`, one of the clauses of the LabelFilter `labels`."""
    memberships = eligibility.memberships
    if clause.kind == HAS_NUMBER:
        is_in_range = False
        for i in range(item.tag_count, item.label_count):
            number = labels.group_numbers[np.uint32(memberships[np.uint64(item.membership_offset + i)])]
            is_in_range |= (number.attribute == clause.attribute) & (clause.low <= number.value <= clause.high)
        return is_in_range
    groups = labels.clause_groups[clause.start : clause.stop]
    if clause.kind == HAS_GROUP:
        return _has_any_group(memberships, item, groups)
    for _ in range(MAX_REPOST_DEPTH + 1):
        if _has_any_group(memberships, item, groups):
            return False
        if item.original < 0:
            break
        item = eligibility.items[np.uint32(item.original)]
    return True


@inline_kernel
def has_muted_author(items: Any, muted_authors: Any, item: Any) -> Any:
    """Return whether the author of `item`, or of one of its originals, is muted."""
    for _ in range(MAX_REPOST_DEPTH + 1):
        if get_value(muted_authors, item.author_key) & IS_MUTED:
            return True
        if item.original < 0:
            break
        item = items[np.uint32(item.original)]
    return False


@inline_kernel
def _starts_with_phrase(phrases: Any, tokens: Any, start: Any) -> Any:
    """Return whether one of `phrases` is at `tokens[start]`. Both arrays end each sequence with the token 0."""
    matched_count = 0  # of the current phrase's tokens, or -1 after a mismatch
    for token in phrases:
        if token == 0:
            if matched_count > 0:
                return True
            matched_count = 0
        elif matched_count >= 0:
            matched_count = matched_count + 1 if tokens[np.uint64(start + matched_count)] == token else -1
    return False


@inline_kernel
def has_muted_word(items: Any, words: Any, row: Any) -> Any:
    """Return whether the row or one of its originals has a phrase of the WordFilter `words`, or is not indexed yet."""
    bit_mask = 64 * len(words.first_token_bitset) - 1
    for _ in range(MAX_REPOST_DEPTH + 1):
        item = items[np.uint32(row)]
        stop = words.spans[np.uint32(row), 1]
        if stop == 0 and item.state & ADDED:  # another thread is adding it
            return True
        for offset in range(words.spans[np.uint32(row), 0], stop):
            is_candidate = has_bit(words.first_token_bitset, words.tokens[np.uint64(offset)] & bit_mask)
            if is_candidate and _starts_with_phrase(words.phrases, words.tokens, offset):
                return True
        row = item.original
        if row < 0:
            break
    return False
