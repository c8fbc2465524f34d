"""The data that kernels need about one request, in a native struct that is passed as a single pointer."""

from typing import NamedTuple, Protocol

import numpy as np
from numba import types
from numba.experimental import structref

from feedloom.filtering.filter_data import REQUEST_FILTERS, RequestFilters
from feedloom.index.catalogue_arrays import GROUP_ARRAY, ITEM_ARRAY
from feedloom.index.history import UserHistory, sum_decayed_weights
from feedloom.kernels.arrays import take_rows
from feedloom.kernels.hash_table import find_indices
from feedloom.kernels.jit import compile_kernel
from feedloom.kernels.top_k import select_top_scores
from feedloom.kernels.types import (
    BOOL,
    FLOAT,
    HASH_TABLE,
    INT,
    INT64_ARRAY,
    WRITABLE_INT32_ARRAY,
    Groups,
    HashTable,
    Keys,
    Records,
    Rows,
    Scores,
    Words,
)


class EligibilityBounds(NamedTuple):
    """The scalar inputs of the eligibility check. Times are in Unix seconds."""

    now: float
    min_created: float  # the earliest eligible creation time
    lat: float  # NaN without a location
    lon: float
    max_km: float  # infinite without a limit
    before_created: float  # chronological pagination has served the items with (created, key) >= this pair
    before_key: int
    required_flag: int  # the catalogue flag that makes an item servable
    exempt_row: int  # a row that `why` forces to be eligible, to report what later stages do with it; or -1


class EligibilityData(NamedTuple):
    """The inputs of every eligibility check. The first four are those of `CatalogueArrays`."""

    items: Records
    group_lists: Records
    postings: Rows
    memberships: Groups
    key_flags: HashTable  # see `filtering.key_flags`
    bloom_words: Words
    bounds: EligibilityBounds


class CatalogueLookup(NamedTuple):
    """The catalogue's key tables."""

    row_table: HashTable  # item key -> row + 1
    group_table: HashTable  # group key -> group + 1
    group_keys: Keys
    typical_age: float  # seconds; see `DatasetProfile`


class UserSignals(NamedTuple):
    """The user's recent events and followed authors."""

    history: UserHistory
    follows: Words  # two words per author, the key first


class RequestState(Protocol):
    """Only kernels can read these fields."""

    eligibility: EligibilityData
    lookup: CatalogueLookup
    signals: UserSignals
    has_filters: bool
    has_prefilter: bool  # whether `filters.row_bitset` applies
    filters: RequestFilters  # set only if `has_filters`
    affinity: tuple[Groups, Scores, int]  # the cached result of `get_author_affinity`
    affinity_half_life: float  # its argument, or NaN
    tie_salt: int  # if not 0, it is hashed with the item keys that break ties between scores


@structref.register
class _RequestStateType(types.StructRef):  # type: ignore[misc]
    pass


structref.define_boxing(_RequestStateType, structref.StructRefProxy)

ELIGIBILITY_BOUNDS = types.NamedTuple([FLOAT] * 6 + [INT] * 3, EligibilityBounds)
_ELIGIBILITY_DATA = types.NamedTuple(
    [
        ITEM_ARRAY,
        GROUP_ARRAY,
        WRITABLE_INT32_ARRAY,
        WRITABLE_INT32_ARRAY,
        HASH_TABLE,
        INT64_ARRAY,
        ELIGIBILITY_BOUNDS,
    ],
    EligibilityData,
)
_CATALOGUE_LOOKUP = types.NamedTuple([HASH_TABLE, HASH_TABLE, types.int64[::1], FLOAT], CatalogueLookup)
_USER_HISTORY = types.NamedTuple([types.int32[::1], types.float64[::1], types.float64[::1]], UserHistory)
_USER_SIGNALS = types.NamedTuple([_USER_HISTORY, INT64_ARRAY], UserSignals)
REQUEST_STATE = _RequestStateType(
    [
        ("eligibility", _ELIGIBILITY_DATA),
        ("lookup", _CATALOGUE_LOOKUP),
        ("signals", _USER_SIGNALS),
        ("has_filters", BOOL),
        ("has_prefilter", BOOL),
        ("filters", REQUEST_FILTERS),
        ("affinity", types.Tuple([types.int32[::1], types.float64[::1], INT])),
        ("affinity_half_life", FLOAT),
        ("tie_salt", INT),
    ]
)


@compile_kernel(_ELIGIBILITY_DATA, _CATALOGUE_LOOKUP, _USER_SIGNALS)
def create_request_state(eligibility: EligibilityData, lookup: CatalogueLookup, signals: UserSignals) -> RequestState:
    """Return a new request state with no filters and an empty affinity cache."""
    request_state: RequestState = structref.new(REQUEST_STATE)
    request_state.eligibility = eligibility
    request_state.lookup = lookup
    request_state.signals = signals
    request_state.has_filters = False
    request_state.has_prefilter = False
    request_state.affinity_half_life = np.nan
    request_state.tie_salt = 0
    return request_state


@compile_kernel(REQUEST_STATE, HASH_TABLE, INT)
def copy_request_state(request_state: RequestState, key_flags: HashTable, exempt_row: int) -> RequestState:
    """Return a copy of `request_state` with different key flags and a different exempt row."""
    original = request_state.eligibility
    eligibility = EligibilityData(
        items=original.items,
        group_lists=original.group_lists,
        postings=original.postings,
        memberships=original.memberships,
        key_flags=key_flags,
        bloom_words=original.bloom_words,
        bounds=EligibilityBounds(*original.bounds[:-1], exempt_row),
    )
    copy = create_request_state(eligibility, request_state.lookup, request_state.signals)
    copy.tie_salt = request_state.tie_salt
    if request_state.has_filters:
        copy.filters = request_state.filters
        copy.has_filters = True
        copy.has_prefilter = request_state.has_prefilter and exempt_row < 0
    return copy


@compile_kernel(REQUEST_STATE, INT64_ARRAY)
def set_tie_salt(request_state: RequestState, seed_keys: Keys) -> None:
    """Make the order of equal scores depend on the set `seed_keys`, so that equal items take turns as related items."""
    request_state.tie_salt = 0
    for key in seed_keys:
        request_state.tie_salt += key


@compile_kernel(REQUEST_STATE, checked=False)
def get_history(request_state: RequestState) -> UserHistory:
    """Return the user's history, for callers in Python."""
    return request_state.signals.history


@compile_kernel(REQUEST_STATE, checked=False)
def find_followed_authors(request_state: RequestState) -> Groups:
    """Return the group of each author that the user follows, or -1."""
    return find_indices(request_state.lookup.group_table, request_state.signals.follows[::2])


@compile_kernel(REQUEST_STATE, INT, FLOAT, checked=False)
def get_recent_items(request_state: RequestState, max_count: int, half_life: float) -> tuple[Rows, Scores]:
    """Return the user's latest `max_count` distinct items, and the decayed sum of event weights for each."""
    history = request_state.signals.history
    return sum_decayed_weights(history.rows, history.weights, history.ages, half_life, max(max_count, 0))


@compile_kernel(REQUEST_STATE, FLOAT, checked=False)
def get_author_affinity(request_state: RequestState, half_life: float) -> tuple[Groups, Scores, int]:
    """Return the history's authors by descending affinity, their affinities, and how many of those are positive.

    An author's affinity is the decayed sum of the user's event weights on their items.
    """
    if half_life != request_state.affinity_half_life:
        items = request_state.eligibility.items
        history = request_state.signals.history
        event_authors = np.empty(len(history.rows), np.int32)
        for i, row in enumerate(history.rows):
            event_authors[i] = items[row].author
        authors, sums = sum_decayed_weights(event_authors, history.weights, history.ages, half_life, len(event_authors))
        positive_count = 0
        for affinity in sums:
            positive_count += affinity > 0
        order = select_top_scores(sums, request_state.lookup.group_keys, authors, len(authors))
        authors, sums = take_rows(authors, sums, order)
        request_state.affinity = authors, sums, positive_count
        request_state.affinity_half_life = half_life
    return request_state.affinity


@compile_kernel(REQUEST_STATE, FLOAT, INT, checked=False)
def get_top_authors(request_state: RequestState, half_life: float, max_count: int) -> Groups:
    """Return at most `max_count` authors with positive affinity, highest first."""
    authors, _, positive_count = get_author_affinity(request_state, half_life)
    return authors[: min(positive_count, max_count)]
