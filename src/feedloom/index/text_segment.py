"""The arrays of the text index, and the kernels that fill and change them.

A segment is an inverted index together with its documents' terms. The *base* segment comes from a build and never
changes. The *overlay* holds every item whose terms differ from the base's, and its document indices are rows.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numpy.typing import NDArray

from feedloom.index.catalogue_arrays import ITEM_ARRAY
from feedloom.index.postings import (
    allocate_lists,
    compute_relocation_size,
    insert_entry,
    relocate_if_full,
    remove_entry,
)
from feedloom.index.text_terms import WEIGHT_BITS, Terms, TermWeights, TokenizedItems
from feedloom.kernels.arrays import copy_range
from feedloom.kernels.hash_table import compute_slot_count
from feedloom.kernels.jit import compile_kernel, inline_kernel, make_record_array_type
from feedloom.kernels.types import INT32_ARRAY, INT64_ARRAY, WRITABLE_INT32_ARRAY, Indices, Offsets, Records, Rows

Postings = NDArray[np.uint32]  # `document << WEIGHT_BITS | weight`

MAX_DOCUMENT_COUNT = 1 << (32 - WEIGHT_BITS)
LIST_DTYPE = np.dtype([("term", "i4"), ("start", "u4"), ("count", "i4"), ("capacity", "i4")])
DOCUMENT_DTYPE = np.dtype([("start", "u4"), ("count", "i4")])  # a range of `terms` and `weights`
_SORT_KEY_DTYPE = np.dtype([("created", "f8"), ("key", "i8")])
# The elements of `TextArrays.overlay_counts`:
DOCUMENT_COUNT = 0
_LIST_COUNT = 1
_POSTING_COUNT = 2
_TERM_COUNT = 3
_MIN_SPARE_LISTS = 4096
_MIN_SPARE_TERMS = 16384
_MAX_SHIFTS_PER_POSTING = 200  # beyond this, a new overlay costs less than insertion


class Segment(NamedTuple):
    lists: Records  # LIST_DTYPE: a hash table by term, with linear probing; term 0 marks a free slot
    postings: Postings  # each list is sorted by its items' (created, key)
    documents: Records  # DOCUMENT_DTYPE
    terms: Terms
    weights: TermWeights


class TextArrays(NamedTuple):
    """A text index, as one kernel argument."""

    base: Segment
    overlay: Segment
    base_rows: Rows  # by base document: its row, or -1 if the item has other terms now
    base_documents: Indices  # by row: 1 + its base document, negated if the item has other terms now; or 0
    sort_keys: Records  # by row: the (created, key) that orders it in the overlay's lists
    overlay_counts: Offsets  # the used part of each of the overlay's arrays


_WEIGHTS = types.uint8[::1]
_LISTS = make_record_array_type(LIST_DTYPE)
_SEGMENT = types.NamedTuple(
    [_LISTS, types.uint32[::1], make_record_array_type(DOCUMENT_DTYPE), WRITABLE_INT32_ARRAY, _WEIGHTS], Segment
)
TEXT_ARRAYS = types.NamedTuple(
    [
        _SEGMENT,
        _SEGMENT,
        WRITABLE_INT32_ARRAY,
        WRITABLE_INT32_ARRAY,
        make_record_array_type(_SORT_KEY_DTYPE),
        types.int64[::1],
    ],
    TextArrays,
)


def create_base(items: TokenizedItems) -> Segment:
    """Return the segment of `items`, which are sorted by (created, key)."""
    distinct_terms, lengths = np.unique(items.terms, return_counts=True)
    lists = np.zeros(compute_slot_count(len(distinct_terms)), LIST_DTYPE)
    lists["start"][_insert_terms(lists, distinct_terms)] = np.cumsum(lengths) - lengths
    documents = np.zeros(len(items.term_counts), DOCUMENT_DTYPE)
    documents["start"] = np.cumsum(items.term_counts) - items.term_counts
    documents["count"] = items.term_counts
    postings = np.empty(len(items.terms), np.uint32)
    segment = Segment(lists=lists, postings=postings, documents=documents, terms=items.terms, weights=items.weights)
    _fill_postings(segment)
    return segment


def create_arrays(base: Segment, base_rows: Rows, base_documents: Indices, terms: Terms) -> TextArrays:
    """Return arrays with an empty overlay that has capacity for documents with these `terms`, and for more."""
    row_count = len(base_documents)
    distinct_terms, lengths = np.unique(terms, return_counts=True)
    lists = np.zeros(compute_slot_count(len(distinct_terms) * 3 // 2 + _MIN_SPARE_LISTS), LIST_DTYPE)
    posting_count, _ = allocate_lists(lists, _insert_terms(lists, distinct_terms), lengths)
    term_capacity = 2 * len(terms) + _MIN_SPARE_TERMS
    overlay = Segment(
        lists=lists,
        postings=np.zeros(posting_count + 2 * term_capacity, np.uint32),
        documents=np.zeros(row_count, DOCUMENT_DTYPE),
        terms=np.zeros(term_capacity, np.int32),
        weights=np.zeros(term_capacity, np.uint8),
    )
    return TextArrays(
        base=base,
        overlay=overlay,
        base_rows=base_rows,
        base_documents=base_documents,
        sort_keys=np.zeros(row_count, _SORT_KEY_DTYPE),
        overlay_counts=np.array([0, len(distinct_terms), posting_count, 0], np.int64),
    )


@inline_kernel
def get_first_slot(lists: Any, term: Any) -> Any:
    """Return the slot of `lists` at which the search for `term` starts."""
    return np.uint64(np.uint32(term)) & np.uint64(len(lists) - 1)


@inline_kernel
def find_list_slot(lists: Any, term: Any) -> Any:
    """Return the slot of `lists` that holds `term`, or else the free slot for it, whose list is empty."""
    slot = get_first_slot(lists, term)
    while lists[slot].term != 0 and lists[slot].term != term:
        slot = (slot + np.uint64(1)) & np.uint64(len(lists) - 1)
    return slot


@compile_kernel(_LISTS, INT32_ARRAY)
def _insert_terms(lists: Records, terms: Terms) -> Indices:
    """Give each of `terms` an empty list, and return their slots."""
    slots = np.empty(len(terms), np.int32)
    for i, term in enumerate(terms):
        slots[i] = find_list_slot(lists, term)
        lists[slots[i]].term = term
    return slots


@compile_kernel(_SEGMENT, nogil=True)
def _fill_postings(segment: Segment) -> None:
    for index, document in enumerate(segment.documents):
        for i in range(document.start, document.start + document.count):
            posting_list = segment.lists[find_list_slot(segment.lists, segment.terms[i])]
            segment.postings[posting_list.start + posting_list.count] = index << WEIGHT_BITS | segment.weights[i]
            posting_list.count += 1


@inline_kernel
def _has_terms(segment: Any, index: Any, terms: Any, weights: Any) -> Any:
    """Return whether the document at `index` has exactly these `terms` and `weights`."""
    document = segment.documents[index]
    if document.count != len(terms):
        return False
    for i in range(len(terms)):
        if segment.terms[document.start + i] != terms[i] or segment.weights[document.start + i] != weights[i]:
            return False
    return True


@inline_kernel
def _find_position(arrays: Any, posting_list: Any, row: Any) -> Any:
    """Return the number of documents in the overlay's `posting_list` that sort before `row`."""
    sort_key = arrays.sort_keys[row]
    low = 0
    high: int = posting_list.count
    middle = high - 1  # test the newest first, because the result is usually `count`
    while low < high:
        other = arrays.sort_keys[arrays.overlay.postings[posting_list.start + middle] >> WEIGHT_BITS]
        if (other.created, other.key) < (sort_key.created, sort_key.key):
            low = middle + 1
        else:
            high = middle
        middle = (low + high) // 2
    return low


@inline_kernel
def _has_capacity(arrays: Any, terms: Any) -> Any:
    """Return whether a document with `terms` fits in the overlay."""
    overlay = arrays.overlay
    posting_count = arrays.overlay_counts[_POSTING_COUNT]
    list_count = arrays.overlay_counts[_LIST_COUNT]
    for term in terms:
        posting_list = overlay.lists[find_list_slot(overlay.lists, term)]
        posting_count += compute_relocation_size(posting_list)
        list_count += posting_list.term == 0
    has_term_capacity = arrays.overlay_counts[_TERM_COUNT] + len(terms) <= len(overlay.terms)
    return has_term_capacity and posting_count <= len(overlay.postings) and 2 * list_count <= len(overlay.lists)


@inline_kernel
def _remove_document(arrays: Any, row: Any) -> Any:
    """Remove `row` from the overlay, if it is there. Returns the number of postings shifted."""
    overlay = arrays.overlay
    document = overlay.documents[row]
    shift_count = 0
    for term in overlay.terms[document.start : document.start + document.count]:
        posting_list = overlay.lists[find_list_slot(overlay.lists, term)]
        shift_count += remove_entry(overlay.postings, posting_list, _find_position(arrays, posting_list, row))
    arrays.overlay_counts[DOCUMENT_COUNT] -= document.count > 0
    document.count = 0
    return shift_count


@inline_kernel
def _add_document(arrays: Any, row: Any, terms: Any, weights: Any) -> Any:
    """Add `row`, whose sort key is set, to the overlay. Returns the number of postings shifted."""
    overlay = arrays.overlay
    counts = arrays.overlay_counts
    document = overlay.documents[row]
    document.start = counts[_TERM_COUNT]
    document.count = len(terms)
    copy_range(overlay.terms, document.start, terms, 0, len(terms))
    copy_range(overlay.weights, document.start, weights, 0, len(terms))
    counts[_TERM_COUNT] += len(terms)
    counts[DOCUMENT_COUNT] += 1
    shift_count = 0
    for i, term in enumerate(terms):
        posting_list = overlay.lists[find_list_slot(overlay.lists, term)]
        counts[_LIST_COUNT] += posting_list.term == 0
        posting_list.term = term
        counts[_POSTING_COUNT] = relocate_if_full(overlay.postings, posting_list, counts[_POSTING_COUNT])
        position = _find_position(arrays, posting_list, row)
        shift_count += insert_entry(overlay.postings, posting_list, position, row << WEIGHT_BITS | weights[i])
    return shift_count


@compile_kernel(TEXT_ARRAYS, ITEM_ARRAY, INT32_ARRAY, INT64_ARRAY, INT32_ARRAY, _WEIGHTS)
def replace_documents(
    arrays: TextArrays, items: Records, rows: Rows, offsets: Offsets, all_terms: Terms, all_weights: TermWeights
) -> bool:
    """Give `rows[i]` the terms and weights in `offsets[i] : offsets[i + 1]`. It is fastest for rows in list order.

    Returns False, with valid arrays and some rows unchanged, if a new overlay is needed.
    """
    shift_count = 0
    for i, row in enumerate(rows):
        terms = all_terms[offsets[i] : offsets[i + 1]]
        weights = all_weights[offsets[i] : offsets[i + 1]]
        sort_key = arrays.sort_keys[row]
        base_document = abs(arrays.base_documents[row]) - 1
        is_in_base = base_document >= 0 and _has_terms(arrays.base, base_document, terms, weights)
        is_in_overlay = len(terms) > 0 and not is_in_base
        if is_in_overlay:
            if sort_key.created == items[row].created and _has_terms(arrays.overlay, row, terms, weights):
                continue
            if not _has_capacity(arrays, terms) or shift_count > _MAX_SHIFTS_PER_POSTING * len(arrays.overlay.postings):
                return False
        if arrays.overlay.documents[row].count:
            shift_count += _remove_document(arrays, row)
        if base_document >= 0:
            arrays.base_rows[base_document] = row if is_in_base else -1
            arrays.base_documents[row] = base_document + 1 if is_in_base else -base_document - 1
        if is_in_overlay:
            sort_key.created = items[row].created
            sort_key.key = items[row].key
            shift_count += _add_document(arrays, row, terms, weights)
    return True
