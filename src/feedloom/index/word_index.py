"""The tokens of each item's title and text, in order. A process builds this only once a user has muted a word."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedloom.kernels.types import NO_ROWS, Rows
from feedloom.storage.item_records import unpack_texts
lazy from feedloom.index.words import tokenize_texts

_BATCH_SIZE = 2048  # rows; other threads run between batches
_GROWTH_FACTOR = 1.5


class WordArrays(NamedTuple):
    """The tokens of `row` are `tokens[spans[row, 0] : spans[row, 1]]`. The stop is 0 for a row that is not indexed."""

    spans: NDArray[np.int64]  # shape (row capacity, 2)
    tokens: NDArray[np.int32]


NO_WORD_ARRAYS = WordArrays(spans=np.zeros((0, 2), np.int64), tokens=NO_ROWS)


class WordIndex:
    """Tokens are only appended. When they fill their array, `arrays` is replaced, so requests read without a lock."""

    def __init__(self, records: Sequence[bytes]) -> None:
        """`records` is the catalogue's own list, by row."""
        self.arrays = WordArrays(spans=np.zeros((len(records), 2), np.int64), tokens=NO_ROWS)
        self.is_complete = False
        self._records = records
        self._token_count = 0
        self._next_row = 0  # the first row that `index_all_rows` has not reached
        self._lock = threading.Lock()

    def index_all_rows(self) -> None:
        """Index the rows that exist. Concurrent callers share the work."""
        while not self.is_complete:
            with self._lock:
                stop = min(self._next_row + _BATCH_SIZE, len(self._records))
                self._index_rows([row for row in range(self._next_row, stop) if self._records[row]])
                self._next_row = stop
                self.is_complete = stop == len(self._records)

    def update_rows(self, rows: Rows) -> None:
        """Index `rows` again, after their records have changed."""
        for start in range(0, len(rows), _BATCH_SIZE):
            with self._lock:
                self._index_rows(rows[start : start + _BATCH_SIZE].tolist())

    def _index_rows(self, rows: list[int]) -> None:
        if not rows:
            return
        new_tokens, offsets = tokenize_texts(unpack_texts([self._records[row] for row in rows]))
        if self._token_count + len(new_tokens) > len(self.arrays.tokens):
            self._reallocate_tokens(len(new_tokens))
        spans, tokens = self.arrays
        row_offsets = self._token_count + offsets[::2]  # each row has a title and a text
        tokens[self._token_count : self._token_count + len(new_tokens)] = new_tokens
        spans[rows] = np.column_stack([row_offsets[:-1], row_offsets[1:]])
        self._token_count += len(new_tokens)

    def _reallocate_tokens(self, extra_count: int) -> None:
        """Copy the tokens that rows still refer to into an array with space for `extra_count` more."""
        old_spans, old_tokens = self.arrays
        lengths = old_spans[:, 1] - old_spans[:, 0]
        self._token_count = int(lengths.sum())
        tokens = np.empty(int((self._token_count + extra_count) * _GROWTH_FACTOR) + len(old_spans), np.int32)
        stops = np.cumsum(lengths)
        starts = stops - lengths
        for first in range(0, len(lengths), _BATCH_SIZE):
            batch = slice(first, first + _BATCH_SIZE)
            targets = np.arange(starts[first], stops[batch][-1])
            tokens[targets] = old_tokens[targets + np.repeat(old_spans[batch, 0] - starts[batch], lengths[batch])]
        self.arrays = WordArrays(spans=np.column_stack([starts, stops]) * (lengths > 0)[:, None], tokens=tokens)
