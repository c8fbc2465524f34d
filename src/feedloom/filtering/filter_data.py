"""The native form of a request's optional filters: `where`, tags and the user's mutes."""

from typing import NamedTuple

import numpy as np
from numba import types

from feedloom.index.number_index import GROUP_NUMBER_ARRAY
from feedloom.kernels.jit import make_record_array_type
from feedloom.kernels.types import HASH_TABLE, INT32_ARRAY, Groups, HashTable, Indices, Offsets, Records, Words

# The kinds of clause.
HAS_GROUP = 0  # the item is in one of the clause's groups
HAS_NUMBER = 1  # the item has a value of `attribute` from `low` to `high`, inclusive
LACKS_GROUPS = 2  # neither the item nor any of its originals is in one of the clause's groups

CLAUSE_DTYPE = np.dtype(
    [
        ("kind", "i4"),
        ("status", "i4"),  # of an item that fails the clause
        ("start", "i4"),  # the clause's groups are `clause_groups[start:stop]`
        ("stop", "i4"),
        ("attribute", "i8"),
        ("low", "f8"),
        ("high", "f8"),
    ]
)
CLAUSE_ARRAY = make_record_array_type(CLAUSE_DTYPE)
WORD_SPANS = types.int64[:, ::1]


class LabelFilter(NamedTuple):
    """The clauses that an item must all pass."""

    clauses: Records  # CLAUSE_DTYPE
    clause_groups: Groups  # ascending within each clause
    group_numbers: Records  # see `NumberIndex`


class WordFilter(NamedTuple):
    """The user's muted phrases, and the catalogue's tokens. See `index.words` and `WordArrays`."""

    phrases: Indices  # the tokens of each phrase, followed by END_TOKEN
    first_token_bitset: Words  # has the bit for the low bits of each phrase's first token
    spans: Offsets
    tokens: Indices


LABEL_FILTER = types.NamedTuple([CLAUSE_ARRAY, INT32_ARRAY, GROUP_NUMBER_ARRAY], LabelFilter)
WORD_FILTER = types.NamedTuple([INT32_ARRAY, types.int64[::1], WORD_SPANS, INT32_ARRAY], WordFilter)


class RequestFilters(NamedTuple):
    labels: LabelFilter
    words: WordFilter
    muted_authors: HashTable  # author key -> the flags of `storage.mutes`
    row_bitset: Words  # a superset of the rows that pass, if few do; otherwise empty


REQUEST_FILTERS = types.NamedTuple([LABEL_FILTER, WORD_FILTER, HASH_TABLE, types.int64[::1]], RequestFilters)
