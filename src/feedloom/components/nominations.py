"""The result of a nominator, and the kernels that produce it in packed form."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from feedloom.filtering.newest import select_newest
from feedloom.filtering.nominations import (
    NO_PACKED_NOMINATIONS,
    PackedNominations,
    pack_nominations,
    unpack_nominations,
)
from feedloom.filtering.request_state import REQUEST_STATE, RequestState
from feedloom.filtering.top_k import select_top_k
from feedloom.kernels.hash_table import create_index_set, find_or_insert
from feedloom.kernels.jit import compile_kernel
from feedloom.kernels.types import FLOAT, FLOAT64_ARRAY, INT, INT32_ARRAY, NO_ROWS, NO_SCORES, Groups, Rows, Scores


class Nominations:
    """Catalogue rows and a nominator's score for each. It unpacks as `rows, scores`.

    The selection methods of `Context` return it sorted and checked for eligibility, in a packed form that the merger
    reads directly. Reading `rows` or `scores` replaces that form with writable arrays, which the engine checks again.
    """

    __slots__ = ("_arrays", "_packed", "_request_state")
    __match_args__ = ("rows", "scores")
    _packed: PackedNominations
    _request_state: RequestState  # the one in which the packed rows are eligible

    def __init__(self, rows: Rows = NO_ROWS, scores: Scores = NO_SCORES) -> None:
        self._arrays: tuple[Rows, Scores] | None = (rows, scores)

    @classmethod
    def from_packed(cls, packed: PackedNominations, request_state: RequestState) -> Nominations:
        """Wrap the output of a kernel whose rows are sorted by descending score and eligible in `request_state`."""
        nominations = object.__new__(cls)
        nominations._arrays = None
        nominations._packed = packed
        nominations._request_state = request_state
        return nominations

    def get_packed(self, request_state: RequestState) -> PackedNominations | None:
        """Return the packed form, or None unless the rows are known to be sorted and eligible in `request_state`."""
        if self._arrays is None:
            return self._packed if self._request_state is request_state else None
        return NO_PACKED_NOMINATIONS if self._arrays[0] is NO_ROWS and self._arrays[1] is NO_SCORES else None

    @property
    def rows(self) -> Rows:
        return self._unpack_arrays()[0]

    @property
    def scores(self) -> Scores:
        return self._unpack_arrays()[1]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._unpack_arrays())

    def __len__(self) -> int:
        return 2

    def __getitem__(self, index: Any) -> Any:
        return self._unpack_arrays()[index]

    def __repr__(self) -> str:
        return f"Nominations(rows={self.rows!r}, scores={self.scores!r})"

    def _replace(self, *, rows: Rows | None = None, scores: Scores | None = None) -> Nominations:
        """Return a copy with other `rows` or `scores`, as a named tuple does."""
        return Nominations(self.rows if rows is None else rows, self.scores if scores is None else scores)

    def _unpack_arrays(self) -> tuple[Rows, Scores]:
        if self._arrays is None:
            self._arrays = unpack_nominations(self._packed)
        return self._arrays


NO_NOMINATIONS = Nominations()


@compile_kernel(REQUEST_STATE, INT32_ARRAY, FLOAT64_ARRAY, FLOAT, INT, FLOAT, checked=False)
def pack_top_k(
    request_state: RequestState, rows: Rows, scores: Scores, min_score: float, limit: int, min_quality: float
) -> PackedNominations:
    """Return the result of `select_top_k`, packed."""
    return pack_nominations(*select_top_k(request_state, rows, scores, min_score, limit, min_quality))


@compile_kernel(REQUEST_STATE, INT32_ARRAY, FLOAT64_ARRAY, INT, INT, FLOAT, FLOAT, checked=False)
def pack_newest(
    request_state: RequestState,
    groups: Groups,
    boosts: Scores,
    per_group_limit: int,
    limit: int,
    min_created: float,
    min_quality: float,
) -> PackedNominations:
    """Return the result of `select_newest`, packed. A repeated group counts once, with its largest boost.

    `boosts` has one entry per group, or is empty for a boost of 1.
    """
    hash_set = create_index_set(len(groups))
    distinct_groups = np.empty(len(groups) + 1, np.int32)  # find_or_insert writes a sentinel
    max_boosts = np.zeros(len(groups))
    count = 0
    for i, group in enumerate(groups):
        boost = boosts[i] if i < len(boosts) else 1.0
        if group >= 0 and 0 <= boost < np.inf:
            position = find_or_insert(hash_set, distinct_groups, count, group)
            max_boosts[position] = max(max_boosts[position], boost)
            if position == count:
                count += 1
    rows, scores = select_newest(
        request_state, distinct_groups[:count], max_boosts[:count], per_group_limit, limit, min_created, min_quality
    )
    return pack_nominations(rows, scores)
