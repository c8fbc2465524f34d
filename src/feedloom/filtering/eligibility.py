"""Decides whether a user may be shown an item. Every nominator and stage uses `check_eligibility` for this."""

import math
from typing import Any

import numpy as np

from feedloom.filtering.bloom import search_filter
from feedloom.filtering.key_flags import (
    IS_ACTED,
    IS_BLOCKED,
    IS_EXCLUDED,
    IS_EXHAUSTED,
    IS_FOLLOWED,
    IS_HELD,
    IS_OWN,
    IS_SHOWN,
    add_key_flags,
    may_be_excluded,
)
from feedloom.filtering.predicates import has_muted_author, has_muted_word, passes_clause
from feedloom.filtering.request_state import REQUEST_STATE, RequestState, copy_request_state
from feedloom.index.catalogue_arrays import AUDIENCE_MASK, MAX_REPOST_DEPTH
from feedloom.index.geo import compute_haversine_km
from feedloom.kernels.hash_table import get_value
from feedloom.kernels.jit import compile_kernel, inline_kernel
from feedloom.kernels.simd import prefetch_element
from feedloom.kernels.types import INT, INT32_ARRAY, INT64_ARRAY, WRITABLE_INT32_ARRAY, Keys, Rows
from feedloom.storage import item_records
from feedloom.storage.item_records import FOLLOWERS_ONLY, NOBODY
from feedloom.storage.mutes import HAS_MUTED_REPOSTS

Statuses = Rows  # one of the codes below for each row

# SHOWN and higher codes mean that the item is eligible, but that the user has been exposed to it.
ELIGIBLE, UNKNOWN, REMOVED, FUTURE, EXPIRED, TOO_OLD, OWN, BLOCKED = range(8)
AUDIENCE, ACTED, EXCLUDED, UNMATCHED, TOO_FAR, TOO_DEEP, EXCLUDED_TAG = range(8, 15)
MUTED_AUTHOR, MUTED_REPOST, MUTED_TAG, MUTED_WORD, SHOWN, HELD, SEEN = range(15, 22)
REJECTION_RULES = {  # status -> the rule name and the explanation that `why` reports
    UNKNOWN: ("unknown", "it is not in the catalogue"),
    REMOVED: ("removed", "it, or the item that it reposts, was removed"),
    FUTURE: ("future", "it is created after the engine's clock"),
    EXPIRED: ("expired", "it has expired"),
    TOO_OLD: ("max_age", "it is older than the surface's max_age"),
    OWN: ("own", "it is the user's own"),
    BLOCKED: ("blocked", "there is a block between the user and its author"),
    AUDIENCE: ("audience", "its author's audience leaves the user out"),
    ACTED: ("acted", "the user has already acted on it"),
    EXCLUDED: ("excluded", "the request excludes it, or has it as context"),
    UNMATCHED: ("filter", "its tags or attributes do not match the request's or the surface's filter"),
    TOO_FAR: ("max_distance", "it is not known to be within max_distance"),
    TOO_DEEP: ("repost_chain", f"its chain of reposts does not end within {MAX_REPOST_DEPTH} steps"),
    EXCLUDED_TAG: ("exclude_tags", "it, or the item that it reposts, has a tag that the request excludes"),
    MUTED_AUTHOR: ("muted_author", "the user has muted its author, or the author of the item that it reposts"),
    MUTED_REPOST: ("muted_reposts", "it is a repost, and the user has muted its author's reposts"),
    MUTED_TAG: ("muted_tag", "it, or the item that it reposts, has a tag that the user has muted"),
    MUTED_WORD: ("muted_word", "it, or the item that it reposts, contains a word that the user has muted"),
    SHOWN: ("cursor", "the scroll has already passed it"),
    HELD: ("held", "it was served lately, and is held back while an impression may arrive"),
    SEEN: ("seen", "the user's Bloom filter has it as seen"),
}
SINCE_RULE = ("since", "it was not created after the request's since")  # TOO_OLD, if `since` is the cause
_PREFETCH_DISTANCE = 24  # rows
_FILTER_BLOCK_SIZE = 64  # rows


@inline_kernel
def _prefetch_item_ahead(items: Any, rows: Any, index: Any) -> None:
    prefetch_element(items, rows[np.uint64(min(index + _PREFETCH_DISTANCE, len(rows) - 1))])


@inline_kernel
def _check_filters(eligibility: Any, filters: Any, row: Any) -> Any:
    """Return the status that follows from the request's `filters`."""
    items = eligibility.items
    item = items[np.uint32(row)]
    for clause in filters.labels.clauses:
        if not passes_clause(eligibility, filters.labels, clause, item):
            return clause.status
    if has_muted_author(items, filters.muted_authors, item):
        return MUTED_AUTHOR
    if item.original >= 0 and get_value(filters.muted_authors, item.author_key) & HAS_MUTED_REPOSTS:
        return MUTED_REPOST
    if len(filters.words.phrases) and has_muted_word(items, filters.words, row):
        return MUTED_WORD
    return ELIGIBLE


@inline_kernel
def _write_filter_statuses(eligibility: Any, filters: Any, rows: Any, statuses: Any) -> None:
    """Check blocks of rows. Each loop prefetches what the next one reads, so that a block's cache misses overlap."""
    row_count = len(eligibility.items)
    has_words = len(filters.words.phrases) > 0
    for start in range(0, len(rows), _FILTER_BLOCK_SIZE):
        block = rows[start : start + _FILTER_BLOCK_SIZE]
        for row in block:
            prefetch_element(eligibility.items, row)
            if has_words:
                prefetch_element(filters.words.spans, 2 * row)
        for row in block:
            if 0 <= row < row_count:
                if len(filters.labels.clauses):
                    prefetch_element(eligibility.memberships, eligibility.items[np.uint32(row)].membership_offset)
                if has_words:
                    prefetch_element(filters.words.tokens, filters.words.spans[np.uint32(row), 0])
        for i, row in enumerate(block):
            if 0 <= row < row_count:
                statuses[start + i] = _check_filters(eligibility, filters, row)


@inline_kernel
def _write_distance_statuses(eligibility: Any, rows: Any, statuses: Any) -> None:
    bounds = eligibility.bounds
    for i, row in enumerate(rows):
        _prefetch_item_ahead(eligibility.items, rows, i)
        if 0 <= row < len(eligibility.items) and statuses[i] == ELIGIBLE:
            item = eligibility.items[np.uint32(row)]
            distance_km = compute_haversine_km(bounds.lat, bounds.lon, item.lat, item.lon)
            statuses[i] = ELIGIBLE if distance_km <= bounds.max_km else TOO_FAR  # a NaN distance is too far


@compile_kernel(REQUEST_STATE, INT32_ARRAY, WRITABLE_INT32_ARRAY)
def _check_request_filters(request_state: RequestState, rows: Rows, statuses: Statuses) -> None:
    """Write the status of each row that fails the request's filters or its distance limit.

    Most requests have neither, and are faster when this code is not inlined into `check_eligibility`.
    """
    eligibility = request_state.eligibility
    if request_state.has_filters:
        _write_filter_statuses(eligibility, request_state.filters, rows, statuses)
    if eligibility.bounds.max_km < math.inf:
        _write_distance_statuses(eligibility, rows, statuses)


@inline_kernel
def _check_availability(bounds: Any, item: Any) -> Any:
    """Return the status that follows from the item's own catalogue state and creation time."""
    if not item.state & bounds.required_flag or item.state & item_records.ERASED:
        return REMOVED if item.state & item_records.REMOVED else UNKNOWN
    if item.created > bounds.now:
        return FUTURE
    if item.created < bounds.min_created:
        return TOO_OLD
    return ELIGIBLE


@inline_kernel
def _check_author(key_flags: Any, item: Any, depth: Any) -> Any:
    """Return the status that follows from the user's relationship to the author of `item`, at repost `depth`."""
    if item.state & AUDIENCE_MASK | may_be_excluded(key_flags, item.author_key) and item.author >= 0:
        author_flags = get_value(key_flags, item.author_key)
        if author_flags & IS_OWN:
            return OWN
        if author_flags & IS_BLOCKED:
            return BLOCKED
        if item.state & NOBODY or (item.state & FOLLOWERS_ONLY and not author_flags & IS_FOLLOWED):
            return AUDIENCE
        if author_flags & IS_EXHAUSTED and depth == 0:
            return EXCLUDED
    return ELIGIBLE


@inline_kernel
def _check_item_flags(item_flags: Any) -> Any:
    """Return the status that follows from the combined key flags of an item and its originals."""
    if item_flags & (IS_EXCLUDED | IS_EXHAUSTED):
        return EXCLUDED
    if item_flags & IS_ACTED:
        return ACTED
    if item_flags & IS_HELD:
        return HELD
    if item_flags & IS_SHOWN:
        return SHOWN
    return ELIGIBLE


@inline_kernel
def _check_repost_chain(eligibility: Any, item: Any) -> Any:
    """Check `item` and each of its originals, as a repost is ineligible if they are. Returns (status, root key)."""
    key_flags = eligibility.key_flags
    item_flags = 0
    depth = 0
    while True:
        if item.state & item_records.REMOVED:
            return REMOVED, 0
        if item.expires <= eligibility.bounds.now:
            return EXPIRED, 0
        author_status = _check_author(key_flags, item, depth)
        if author_status != ELIGIBLE:
            return author_status, 0
        if may_be_excluded(key_flags, item.key):
            item_flags |= get_value(key_flags, item.key) & ~(IS_EXHAUSTED if depth else 0)
        if item.original < 0:
            break
        if depth == MAX_REPOST_DEPTH:
            return TOO_DEEP, 0
        item = eligibility.items[np.uint32(item.original)]
        depth += 1
    return _check_item_flags(item_flags) if item_flags else ELIGIBLE, item.key


@inline_kernel
def _check_item(eligibility: Any, item: Any, filter_status: Any) -> Any:
    """Return the item's status, ignoring the Bloom filter, and the key of its root item if it is ELIGIBLE."""
    bounds = eligibility.bounds
    status = _check_availability(bounds, item)
    if status != ELIGIBLE:
        return status, 0
    if filter_status != ELIGIBLE:
        return filter_status, 0
    status, root_key = _check_repost_chain(eligibility, item)
    if status == ELIGIBLE and (item.created, item.key) >= (bounds.before_created, bounds.before_key):
        return SHOWN, 0
    return status, root_key


@inline_kernel
def _check_rows(eligibility: Any, rows: Any, statuses: Any, bloom_keys: Any, bloom_indices: Any) -> Any:
    """Complete `statuses`, which holds the request filters' results, with every status except SEEN.

    Writes the keys to search in the Bloom filter, and the index in `rows` of each. Returns their number.
    """
    key_count = np.uint64(0)
    for i in range(len(rows)):
        _prefetch_item_ahead(eligibility.items, rows, i)
        row = rows[i]
        if np.uint64(row) >= np.uint64(len(eligibility.items)):
            statuses[i] = UNKNOWN
        elif row == eligibility.bounds.exempt_row:
            statuses[i] = ELIGIBLE
        else:
            item = eligibility.items[np.uint32(row)]
            status, root_key = _check_item(eligibility, item, statuses[i])
            statuses[i] = status
            if status == ELIGIBLE:
                bloom_keys[key_count] = root_key
                bloom_indices[key_count] = i
                key_count += np.uint64(1)
                if item.original >= 0:  # it may have been shown before it became a repost
                    bloom_keys[key_count] = item.key
                    bloom_indices[key_count] = i
                    key_count += np.uint64(1)
    return key_count


@compile_kernel(REQUEST_STATE, INT32_ARRAY, WRITABLE_INT32_ARRAY)
def check_eligibility(request_state: RequestState, rows: Rows, statuses: Statuses) -> None:
    """Write the status of each row to `statuses`. A row that is out of range is UNKNOWN."""
    eligibility = request_state.eligibility
    is_seen = np.empty(2 * len(rows), np.bool_)
    bloom_keys = np.empty(2 * len(rows), np.int64)
    bloom_indices = np.empty(2 * len(rows), np.uint32)
    for row in rows[:_PREFETCH_DISTANCE]:
        prefetch_element(eligibility.items, row)
    for i in range(len(rows)):
        statuses[i] = ELIGIBLE
    if request_state.has_filters or eligibility.bounds.max_km < math.inf:
        _check_request_filters(request_state, rows, statuses)
    key_count = _check_rows(eligibility, rows, statuses, bloom_keys, bloom_indices)
    search_filter(eligibility.bloom_words, bloom_keys[:key_count], eligibility.bounds.now, is_seen)
    for i in range(key_count):
        statuses[bloom_indices[i]] |= SEEN * is_seen[i]  # branch-free: `is_seen` is unpredictable


@compile_kernel(REQUEST_STATE, INT32_ARRAY)
def get_statuses(request_state: RequestState, rows: Rows) -> Statuses:
    """Return the status of each row."""
    statuses = np.empty(len(rows), np.int32)
    check_eligibility(request_state, rows, statuses)
    return statuses


@compile_kernel(REQUEST_STATE, INT)
def exempt_row(request_state: RequestState, row: int) -> RequestState:
    """Return a copy of `request_state` in which `row` is always ELIGIBLE."""
    return copy_request_state(request_state, request_state.eligibility.key_flags, row)


@compile_kernel(REQUEST_STATE, INT64_ARRAY)
def exclude_exhausted(request_state: RequestState, keys: Keys) -> RequestState:
    """Return a copy of `request_state` in which the items and authors with `keys` are EXCLUDED."""
    eligibility = request_state.eligibility
    key_flags = add_key_flags(eligibility.key_flags, keys, np.full(len(keys), IS_EXHAUSTED))
    return copy_request_state(request_state, key_flags, eligibility.bounds.exempt_row)
