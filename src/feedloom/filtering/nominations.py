"""A nominator's result, and the packed form in which it reaches the merger.

The packed form is `bytes`, which costs a fraction of two arrays to pass between kernels and Python.
"""

from typing import Any, NamedTuple

import numpy as np

from feedloom.kernels.jit import compile_kernel, inline_kernel, inline_source
from feedloom.kernels.types import BYTES, FLOAT64_ARRAY, INT32_ARRAY, NO_ROWS, NO_SCORES, Rows, Scores

PackedNominations = bytes  # entries, best first, then a terminator with row -1, so that lists can be concatenated
NOMINATION_DTYPE = np.dtype([("score", "f8"), ("row", "i4")])
_ENTRY_BYTES = NOMINATION_DTYPE.itemsize
_RANK_CONSTANT = 10  # the k of reciprocal rank fusion


class ScoredRows(NamedTuple):
    """Catalogue rows, best first, and the nominator's own score for each."""

    rows: Rows = NO_ROWS
    scores: Scores = NO_SCORES


@compile_kernel(INT32_ARRAY, FLOAT64_ARRAY, checked=False)
def pack_nominations(rows: Rows, scores: Scores) -> PackedNominations:
    """Return the packed form of `rows` and `scores`, which must have the same length."""
    entries = np.empty(len(rows) + 1, NOMINATION_DTYPE)
    for i, row in enumerate(rows):
        entries[i].row = row
        entries[i].score = scores[i]
    entries[-1].row = -1
    entries[-1].score = 0.0
    packed: PackedNominations = entries.tobytes()
    return packed


@inline_kernel
def normalise_score(score: float, rank: int, last_score: float, first_score: float) -> float:
    """Return 1 for a list's first entry, and less for a lower `rank` or `score`, whatever the units of the scores."""
    min_score = min(last_score, 0.0)
    scaled_score = (score - min_score) / (first_score - min_score) if first_score > min_score else 1.0
    return (scaled_score + _RANK_CONSTANT / (_RANK_CONSTANT + rank)) / 2


@inline_source
def view_entries(packed: Any) -> Any:
    """In a kernel: return the entries of `packed`, without the terminator and without copying."""
    return np.frombuffer(packed, NOMINATION_DTYPE)[:-1]


@compile_kernel(BYTES, checked=False)
def unpack_nominations(packed: PackedNominations) -> ScoredRows:
    """Return the rows and scores of `packed` as new arrays."""
    entries = view_entries(packed)
    rows = np.empty(len(entries), np.int32)
    scores = np.empty(len(entries))
    for i, entry in enumerate(entries):
        rows[i] = entry.row
        scores[i] = entry.score
    return ScoredRows(rows, scores)


NO_PACKED_NOMINATIONS = pack_nominations(NO_ROWS, NO_SCORES)


def count_nominations(packed: PackedNominations) -> int:
    """Return the number of entries, excluding the terminator."""
    return len(packed) // _ENTRY_BYTES - 1


def truncate_nominations(packed: PackedNominations, limit: int) -> PackedNominations:
    """Return the first `limit` entries of `packed`."""
    return packed[: limit * _ENTRY_BYTES] + NO_PACKED_NOMINATIONS if count_nominations(packed) > limit else packed
