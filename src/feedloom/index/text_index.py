"""The text index: a build's immutable base segment, and an overlay that follows the catalogue.

Its contents depend only on the generation and on the current records, so every process gives the same results.
An item with tags alone is indexed too, but only if some item has a title or text.
"""

from collections.abc import Sequence
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from feedloom.errors import InputError
from feedloom.index.catalogue import Catalogue
from feedloom.index.text_segment import (
    MAX_DOCUMENT_COUNT,
    Segment,
    TextArrays,
    create_arrays,
    create_base,
    replace_documents,
)
from feedloom.index.text_signatures import SIGNATURE_LENGTH
from feedloom.index.text_terms import TokenizedItems, contains_text, tokenize_records
from feedloom.kernels.types import Records, Rows
from feedloom.storage.array_encoding import Arrays

TEXT_INDEX = "text"  # the artifact's name


def build_text_arrays(items: Records, records: Sequence[bytes]) -> Arrays:
    """Return the base segment of `items`, whose packed records are `records`. It is empty if none has text."""
    if not contains_text(records):
        return {}
    order = np.lexsort((items["key"], items["created"]))
    tokenized = tokenize_records(records[index] for index in order.tolist())
    has_terms = tokenized.term_counts > 0
    indices = order[has_terms]
    return create_base(tokenized._replace(term_counts=tokenized.term_counts[has_terms]))._asdict() | {
        "keys": items["key"][indices],
        "checksums": _compute_checksums(records)[indices],
        "signatures": tokenized.signatures[has_terms],
    }


class TextIndex:
    """`arrays` is None while no item has text. Read it once for each request: a full overlay replaces it."""

    def __init__(self, catalogue: Catalogue, stored: Arrays, may_have_text: bool = True) -> None:
        """`stored` is a result of `build_text_arrays`. Only the records that differ from its own are tokenized.

        If `may_have_text` is false, the caller knows that no record has text, and none is read.
        """
        self.arrays: TextArrays | None = None
        self.signatures = np.zeros((len(catalogue.items), SIGNATURE_LENGTH), np.uint8)  # by row
        # The catalogue references this index through an observer, so a reference to the catalogue would be a cycle.
        self._items = catalogue.items
        self._records = catalogue.records
        self._row_index = catalogue.row_index
        self._base_documents = np.zeros(len(catalogue.items), np.int32)
        if stored:
            self._base = Segment(*[stored[name] for name in Segment._fields])
            self._base_rows = self._match_base_rows(stored)
        else:
            self._base = create_base(tokenize_records([]))
            self._base_rows = np.zeros(0, np.int32)
        if stored or (may_have_text and contains_text(self._records[: len(self._row_index)])):
            self._index_remaining_rows()

    def update_rows(self, rows: Rows) -> None:
        """Index the current records of `rows`."""
        if self.arrays is None:
            if contains_text([self._records[row] for row in rows.tolist()]):
                self._index_remaining_rows()
        elif not self._replace_rows(self.arrays, rows, self._tokenize_rows(rows)):
            overlay_rows = np.flatnonzero(self.arrays.overlay.documents["count"]).astype(np.int32)
            self._create_overlay(np.union1d(overlay_rows, rows))

    def _index_remaining_rows(self) -> None:
        """Create the overlay from every row whose current record the base lacks."""
        self._create_overlay(np.flatnonzero(self._base_documents[: len(self._row_index)] <= 0).astype(np.int32))

    def _match_base_rows(self, stored: Arrays) -> Rows:
        """Fill `_base_documents` and `signatures`. Returns each document's row, or -1 if its record has changed."""
        rows = self._row_index.find(stored["keys"])
        documents = np.flatnonzero(rows >= 0)
        known_rows = rows[documents]
        checksums = _compute_checksums(self._records)
        is_current = checksums[known_rows] == stored["checksums"][documents]
        self._base_documents[known_rows] = np.where(is_current, documents + 1, -documents - 1)
        self.signatures[known_rows] = stored["signatures"][documents]
        rows[documents[~is_current]] = -1
        return rows

    def _create_overlay(self, rows: Rows) -> None:
        """Replace the overlay with one that holds those of `rows` whose terms differ from the base's."""
        items = self._items
        rows = rows[np.lexsort((items["key"][rows], items["created"][rows]))]
        tokenized = self._tokenize_rows(rows)
        if len(items) > MAX_DOCUMENT_COUNT:
            raise InputError(f"the text index supports {MAX_DOCUMENT_COUNT:,} rows; the catalogue has {len(items):,}")
        arrays = create_arrays(self._base, self._base_rows, self._base_documents, tokenized.terms)
        is_complete = self._replace_rows(arrays, rows, tokenized)
        assert is_complete, "create_arrays reserves capacity for these terms"
        self.arrays = arrays

    def _tokenize_rows(self, rows: Rows) -> TokenizedItems:
        return tokenize_records([self._records[row] for row in rows.tolist()])

    def _replace_rows(self, arrays: TextArrays, rows: Rows, tokenized: TokenizedItems) -> bool:
        """Store `tokenized` as the terms of `rows`. Returns False if a new overlay is needed."""
        self.signatures[rows] = tokenized.signatures
        offsets = np.zeros(len(rows) + 1, np.int64)
        np.cumsum(tokenized.term_counts, out=offsets[1:])
        return replace_documents(arrays, self._items, rows, offsets, tokenized.terms, tokenized.weights)


def _compute_checksums(records: Sequence[bytes]) -> NDArray[np.uint32]:
    return np.fromiter(map(crc32, records), np.uint32, len(records))
