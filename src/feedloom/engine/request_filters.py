"""Compiles the filters of a request, its surface and its user, and attaches them to the request's state."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numba import types

from feedloom.components.context import Context
from feedloom.config.conditions import RANGE_OPERATORS, AttributeReference, Condition
from feedloom.filtering.eligibility import EXCLUDED_TAG, MUTED_TAG, UNMATCHED
from feedloom.filtering.filter_data import (
    CLAUSE_ARRAY,
    CLAUSE_DTYPE,
    HAS_GROUP,
    HAS_NUMBER,
    LACKS_GROUPS,
    WORD_SPANS,
    LabelFilter,
    RequestFilters,
    WordFilter,
)
from feedloom.filtering.predicates import set_bit
from feedloom.filtering.prefilter import Prefilter, collect_members, count_members
from feedloom.filtering.request_state import REQUEST_STATE, RequestState
from feedloom.index.catalogue import Catalogue
from feedloom.index.catalogue_arrays import ALL_ITEMS_GROUP
from feedloom.index.number_index import GROUP_NUMBER_ARRAY
from feedloom.index.word_index import NO_WORD_ARRAYS
from feedloom.kernels.hash_table import create_hash_table, get_value, set_value
from feedloom.kernels.jit import compile_kernel
from feedloom.kernels.types import INT32_ARRAY, INT64_ARRAY, NO_ROWS, Groups, Indices, Records, Words
from feedloom.records import Attribute, convert_to_number, format_attribute
from feedloom.storage.labels import hash_attribute_name, hash_attribute_values, hash_tag
from feedloom.storage.mutes import MUTED_KEYS_FIELD, MUTES_FIELD, get_muted_terms
from feedloom.storage.steps import OFFLOAD_TO_THREAD, Steps
lazy from feedloom.index.words import tokenize_texts

# A filter that passes at most one row in this many, or at most the minimum count, becomes a prefilter.
_ROWS_PER_PREFILTERED_ROW = 16
_MIN_PREFILTER_CAPACITY = 1024
_TOKEN_BITSET_WORDS = 2048
_NO_BITSET = np.zeros(0, np.int64)


def attach_filters(context: Context, surface_conditions: Sequence[Condition]) -> Steps[None]:
    """Add all filters to `context.request_state`, which must be new, and set `context.prefilter`."""
    request = context.request
    catalogue = context.catalogue
    document = context.user_document
    muted_tags, muted_words = get_muted_terms(document) if MUTES_FIELD in document.fields else ([], [])
    phrases = NO_ROWS
    word_arrays = NO_WORD_ARRAYS
    if muted_words:
        if not (catalogue.word_index and catalogue.word_index.is_complete):
            yield OFFLOAD_TO_THREAD
        word_arrays = catalogue.load_word_index().arrays
        phrases, _ = tokenize_texts(muted_words)

    builder = _ClauseBuilder(catalogue)
    if request.tags:
        builder.add_labels(HAS_GROUP, UNMATCHED, map(hash_tag, request.tags))
    for condition in (*surface_conditions, *request.where):
        if (values := _resolve_operand(context, condition)) is not None:
            builder.add_condition(condition, values)
    builder.finish_ranges()
    if request.exclude_tags:
        builder.add_labels(LACKS_GROUPS, EXCLUDED_TAG, map(hash_tag, request.exclude_tags))
    if muted_tags:
        builder.add_labels(LACKS_GROUPS, MUTED_TAG, map(hash_tag, muted_tags))

    _store_filters(
        context.request_state,
        np.array(builder.clauses, CLAUSE_DTYPE),
        np.array(builder.clause_groups, np.int32),
        catalogue.number_index.group_numbers,
        phrases,
        *word_arrays,
        document.get_words(MUTED_KEYS_FIELD),
        _create_prefilter(context, builder),
    )


def _resolve_operand(context: Context, condition: Condition) -> list[Attribute] | None:
    """Return the values of the operand, or None if it refers to an attribute that is not set."""
    operand = condition.operand
    if not isinstance(operand, AttributeReference):
        return operand
    attributes = context.user_attributes if operand.source == "user" else context.request_attributes
    values = attributes.get(operand.name, [])
    return (values if isinstance(values, list) else [values]) or None


class _ClauseBuilder:
    """Collects the entries of a LabelFilter, and for each positive clause the groups that pass it."""

    def __init__(self, catalogue: Catalogue) -> None:
        self.clauses: list[tuple[int, int, int, int, int, float, float]] = []  # the fields of CLAUSE_DTYPE
        self.clause_groups: list[int] = []
        self.passing_groups: list[Groups] = []
        self.max_prefilter_size = max(len(catalogue.items) // _ROWS_PER_PREFILTERED_ROW, _MIN_PREFILTER_CAPACITY)
        self._catalogue = catalogue
        self._ranges: dict[str, tuple[float, float]] = {}  # by attribute: inclusive bounds

    def add_labels(self, kind: int, status: int, label_keys: Iterable[int]) -> None:
        """Add a clause of `kind`. Labels that no item has are dropped."""
        groups = sorted(set(self._catalogue.group_index.find(np.fromiter(label_keys, np.int64)).tolist()) - {-1})
        start = len(self.clause_groups)
        self.clause_groups += groups
        self.clauses.append((kind, status, start, len(self.clause_groups), 0, 0.0, 0.0))
        if kind == HAS_GROUP:
            self.passing_groups.append(np.array(groups, np.int32))

    def add_condition(self, condition: Condition, values: list[Attribute]) -> None:
        """Add `condition`, whose operand has `values`. Call `finish_ranges` after the last one."""
        if condition.operator in RANGE_OPERATORS:
            for value in values:
                self._narrow_range(condition, value)
            return
        keys = hash_attribute_values(condition.attribute, values)
        if condition.operator == "all":
            for key in keys:
                self.add_labels(HAS_GROUP, UNMATCHED, [key])
        else:
            self.add_labels(LACKS_GROUPS if condition.operator == "not" else HAS_GROUP, UNMATCHED, keys)

    def finish_ranges(self) -> None:
        """Add one clause for all bounds on each attribute."""
        for attribute, (low, high) in self._ranges.items():
            key = hash_attribute_name(attribute)
            self.clauses.append((HAS_NUMBER, UNMATCHED, 0, 0, key, low, high))
            groups = self._catalogue.number_index.find_groups(key, low, high, self.max_prefilter_size)
            if groups is not None:
                self.passing_groups.append(groups)

    def _narrow_range(self, condition: Condition, value: Attribute) -> None:
        low, high = self._ranges.get(condition.attribute, (-math.inf, math.inf))
        bound = value if type(value) is float else convert_to_number(format_attribute(value))
        if bound is None:  # a user's or request's value that is not a number
            low = math.inf
        elif condition.operator in ("gt", "gte"):
            low = max(low, bound if condition.operator == "gte" else math.nextafter(bound, math.inf))
        else:
            high = min(high, bound if condition.operator == "lte" else math.nextafter(bound, -math.inf))
        self._ranges[condition.attribute] = low, high


def _create_prefilter(context: Context, builder: _ClauseBuilder) -> Words:
    """Set `context.prefilter` from the most selective filter, if few rows pass it. Returns the bitset of those rows."""
    min_created = context.request.min_created
    alternatives = [(groups, -math.inf) for groups in builder.passing_groups]
    if min_created > -math.inf:
        alternatives.append((ALL_ITEMS_GROUP, min_created))
    max_count = builder.max_prefilter_size
    best_alternative = None
    for alternative in alternatives:
        count = count_members(context.request_state, *alternative, max_count)
        if count <= max_count:
            max_count = count
            best_alternative = alternative
    if best_alternative is None:
        return _NO_BITSET
    rows, bitset = collect_members(context.request_state, *best_alternative)
    context.prefilter = Prefilter(groups=best_alternative[0], rows=rows)
    return bitset


@compile_kernel(
    REQUEST_STATE,
    CLAUSE_ARRAY,
    INT32_ARRAY,
    GROUP_NUMBER_ARRAY,
    INT32_ARRAY,
    WORD_SPANS,
    INT32_ARRAY,
    INT64_ARRAY,
    types.int64[::1],
    checked=False,
)
def _store_filters(
    request_state: RequestState,
    clauses: Records,
    clause_groups: Groups,
    group_numbers: Records,
    phrases: Indices,
    word_spans: Any,
    word_tokens: Indices,
    muted_pairs: Words,
    row_bitset: Words,
) -> None:
    """Set the fields `filters`, `has_filters` and `has_prefilter`. `muted_pairs` is the value of MUTED_KEYS_FIELD."""
    muted_authors = create_hash_table(len(muted_pairs))
    for offset in range(0, len(muted_pairs), 2):
        key = muted_pairs[offset]
        set_value(muted_authors, key, get_value(muted_authors, key) | muted_pairs[offset + 1])
    first_token_bitset = np.zeros(_TOKEN_BITSET_WORDS if len(phrases) else 0, np.int64)
    for i, token in enumerate(phrases):
        if i == 0 or phrases[i - 1] == 0:
            set_bit(first_token_bitset, token & 64 * _TOKEN_BITSET_WORDS - 1)
    request_state.filters = RequestFilters(
        LabelFilter(clauses, clause_groups, group_numbers),
        WordFilter(phrases, first_token_bitset, word_spans, word_tokens),
        muted_authors,
        row_bitset,
    )
    request_state.has_filters = True
    request_state.has_prefilter = len(row_bitset) > 0
