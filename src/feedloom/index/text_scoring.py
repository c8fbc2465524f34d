"""BM25 queries made from seed items, and the exact similarity of any item to those seeds.

The similarity of an item to a seed is the sum of `idf ** 1.5 * seed weight * item weight` over the seed's query terms,
divided by that sum for the seed itself. The exponent lies between BM25's, which suits typed queries, and that of
TF-IDF's cosine, because a whole document has more common words than a typed query.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import types

from feedloom.index.catalogue_arrays import ITEM_ARRAY, find_root_row
from feedloom.index.text_segment import DOCUMENT_COUNT, TEXT_ARRAYS, TextArrays, find_list_slot, get_first_slot
from feedloom.index.text_terms import Terms
from feedloom.kernels.hash_table import create_index_set, find_member, find_or_insert
from feedloom.kernels.jit import compile_kernel, inline_kernel
from feedloom.kernels.simd import prefetch_element
from feedloom.kernels.types import (
    FLOAT64_ARRAY,
    INT,
    INT32_ARRAY,
    WRITABLE_INT32_ARRAY,
    Floats,
    Indices,
    Records,
    Rows,
    Scores,
)

MAX_QUERY_TERMS = 32  # for each seed: those with the highest weight times IDF
_PREFETCH_DISTANCE = 8


class TextQuery(NamedTuple):
    """The queries of several seeds, over one set of terms."""

    term_set: Indices  # an index set over `terms`
    terms: Terms
    weights: Floats  # shape (term capacity, seed count): the similarity per unit of an item's term weight
    seed_terms: Indices  # shape (seed count, MAX_QUERY_TERMS): indices into `terms`, best first, padded with -1


TEXT_QUERY = types.NamedTuple(
    [WRITABLE_INT32_ARRAY, WRITABLE_INT32_ARRAY, types.float64[:, ::1], types.int32[:, ::1]], TextQuery
)


@inline_kernel
def _locate_terms(arrays: Any, row: Any) -> Any:
    """Return whether the terms of `row` are in the base segment, and their start and count."""
    base_document = arrays.base_documents[row] - 1
    document = arrays.base.documents[base_document] if base_document >= 0 else arrays.overlay.documents[row]
    return base_document >= 0, np.int64(document.start), np.int64(document.count)


@inline_kernel
def find_text_row(arrays: Any, items: Any, row: Any) -> Any:
    """Return `row` if it has terms, or else its root's row if it is a repost of an item with terms, or else -1."""
    if not 0 <= row < len(arrays.base_documents):
        return -1
    if arrays.base_documents[row] > 0 or arrays.overlay.documents[row].count:
        return row
    root_row = find_root_row(items, row)
    return root_row if _locate_terms(arrays, root_row)[2] else -1


@compile_kernel(TEXT_ARRAYS, ITEM_ARRAY, INT32_ARRAY, FLOAT64_ARRAY, INT, checked=False)
def select_text_seeds(
    arrays: TextArrays, items: Records, rows: Rows, weights: Scores, max_count: int
) -> tuple[Rows, Scores]:
    """Return the text rows and weights of the first `max_count` of `rows` that have text and a positive weight."""
    seeds = np.empty(len(rows), np.int32)
    seed_weights = np.empty(len(rows))
    seed_count = 0
    for i, row in enumerate(rows):
        if seed_count == max_count:
            break
        seeds[seed_count] = find_text_row(arrays, items, row)
        seed_weights[seed_count] = weights[i]
        seed_count += seeds[seed_count] >= 0 and weights[i] > 0
    return seeds[:seed_count], seed_weights[:seed_count]


@inline_kernel
def _rank_terms(arrays: Any, terms: Any, weights: Any, best_indices: Any, best_values: Any) -> Any:
    """Write the indices of the terms with the highest `weight * idf ** 1.5`, and those values. Returns their number.

    Document frequencies include the base's replaced documents, until the next build.
    """
    base_lists = arrays.base.lists
    overlay_lists = arrays.overlay.lists
    document_count = len(arrays.base.documents) + arrays.overlay_counts[DOCUMENT_COUNT]
    for term in terms:
        prefetch_element(base_lists, np.int64(get_first_slot(base_lists, term)))
        prefetch_element(overlay_lists, np.int64(get_first_slot(overlay_lists, term)))
    best_count = 0
    for i, term in enumerate(terms):
        frequency = base_lists[find_list_slot(base_lists, term)].count
        frequency += overlay_lists[find_list_slot(overlay_lists, term)].count
        idf = math.log((document_count + 1) / (frequency + 0.5))
        # A term that only the seed has matches nothing, so it ranks last.
        value = weights[i] * idf * math.sqrt(idf) * (1 if frequency > 1 else -1)
        position = best_count
        while position and best_values[position - 1] < value:  # insertion sort, with one spare element
            best_indices[position] = best_indices[position - 1]
            best_values[position] = best_values[position - 1]
            position -= 1
        best_indices[position] = i
        best_values[position] = value
        best_count = min(best_count + 1, MAX_QUERY_TERMS)
    return best_count


@compile_kernel(TEXT_ARRAYS, INT32_ARRAY, checked=False)
def create_query(arrays: TextArrays, seeds: Rows) -> TextQuery:
    """Return the query of `seeds`, which come from `select_text_seeds`."""
    capacity = 0
    for seed in seeds:
        capacity += min(_locate_terms(arrays, seed)[2], MAX_QUERY_TERMS)
    query = TextQuery(
        create_index_set(2 * capacity),  # most lookups miss, and a sparse set ends those early
        np.empty(capacity + 1, np.int32),
        np.zeros((capacity, len(seeds))),
        np.empty((len(seeds), MAX_QUERY_TERMS), np.int32),
    )
    best_indices = np.empty(MAX_QUERY_TERMS + 1, np.int32)
    best_values = np.empty(MAX_QUERY_TERMS + 1)
    term_count = 0
    for seed_index, seed in enumerate(seeds):
        is_in_base, start, count = _locate_terms(arrays, seed)
        terms = (arrays.base.terms if is_in_base else arrays.overlay.terms)[start : start + count]
        weights = (arrays.base.weights if is_in_base else arrays.overlay.weights)[start : start + count]
        best_count = _rank_terms(arrays, terms, weights, best_indices, best_values)
        self_similarity = 0.0
        for i in range(best_count):
            self_similarity += abs(best_values[i]) * weights[best_indices[i]]
        for i in range(MAX_QUERY_TERMS):
            position = -1
            if i < best_count:
                position = find_or_insert(query.term_set, query.terms, term_count, terms[best_indices[i]])
                term_count += position == term_count
                query.weights[position, seed_index] = abs(best_values[i]) / self_similarity
            query.seed_terms[seed_index, i] = position
    return query


@inline_kernel
def _add_similarities(query: Any, terms: Any, weights: Any, similarities: Any) -> None:
    """Add to `similarities` those of the item with `terms` and `weights` to each seed."""
    for i, term in enumerate(terms):
        position = find_member(query.term_set, query.terms, term)
        if position >= 0:
            for seed_index in range(len(similarities)):
                similarities[seed_index] += query.weights[position, seed_index] * weights[i]


@compile_kernel(TEXT_ARRAYS, ITEM_ARRAY, TEXT_QUERY, INT32_ARRAY, checked=False)
def compute_similarities(arrays: TextArrays, items: Records, query: TextQuery, rows: Rows) -> Floats:
    """Return the similarity of each of `rows` to each seed, with shape (rows, seeds). It is NaN without text."""
    ranges = np.empty((len(rows), 3), np.int64)  # a separate loop, so that its cache misses overlap
    for i, row in enumerate(rows):
        text_row = find_text_row(arrays, items, row)
        ranges[i, 0], ranges[i, 1], ranges[i, 2] = _locate_terms(arrays, text_row) if text_row >= 0 else (False, 0, 0)
    similarities = np.zeros((len(rows), len(query.seed_terms)))
    base = arrays.base
    overlay = arrays.overlay
    for i in range(-_PREFETCH_DISTANCE, len(rows)):
        if i + _PREFETCH_DISTANCE < len(rows) and ranges[i + _PREFETCH_DISTANCE, 0]:
            prefetch_element(base.terms, ranges[i + _PREFETCH_DISTANCE, 1])
            prefetch_element(base.weights, ranges[i + _PREFETCH_DISTANCE, 1])
        if i < 0:
            continue
        start = ranges[i, 1]
        stop = start + ranges[i, 2]
        if ranges[i, 0]:
            _add_similarities(query, base.terms[start:stop], base.weights[start:stop], similarities[i])
        elif start < stop:
            _add_similarities(query, overlay.terms[start:stop], overlay.weights[start:stop], similarities[i])
        else:
            for seed_index in range(len(query.seed_terms)):
                similarities[i, seed_index] = math.nan
    return similarities
