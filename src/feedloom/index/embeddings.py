"""The catalogue's embeddings, as a matrix with one row for each catalogue row."""

from array import array
from collections.abc import Sequence
from itertools import batched

import numpy as np

from feedloom.index.embedding_kernels import (
    Codes,
    Vectors,
    compute_centred_cosines,
    compute_cosines,
    decode_rows,
    resolve_vector_rows,
)
from feedloom.index.embedding_queries import Queries, cluster_seeds
from feedloom.index.validation import parse_indices
from feedloom.kernels.arrays import allocate_aligned
from feedloom.kernels.types import NO_ROWS, Floats, Mask, Records, Rows, Scores
from feedloom.storage.embedding_encoding import (
    HEADER_BYTES,
    Checksums,
    compute_checksums,
    get_header,
    select_latest_space,
    stack_codes,
)
from feedloom.storage.item_records import get_embedding

_MEAN_PRIOR_COUNT = 100  # shrinks the mean of a few vectors toward zero
_BATCH_SIZE = 16_384  # bounds the temporary copies of a full load


class EmbeddingTable:
    """The vectors of one space. A row has none if its record has none, or has one of an earlier space."""

    def __init__(self, items: Records, space_version: int, dimension: int) -> None:
        self.space_version = space_version
        self.dimension = dimension
        self.codes: Codes = allocate_aligned(len(items) * dimension, np.int16).reshape(len(items), dimension)
        self.checksums: Checksums = np.zeros(len(items), np.uint32)
        self.is_generated: Mask = np.zeros(len(items), np.bool_)  # whether a model computed the vector from text
        self.changed_rows = array("i")  # an append-only log of the rows whose vector was set, replaced or deleted
        self._items = items
        self._code_sum = np.zeros(dimension, np.int64)  # exact, so it does not depend on the order of writes
        self._vector_count = 0
        self._row_cache = (0, NO_ROWS)  # the length of `changed_rows`, and the result of `list_rows` at that length

    def get_unit_vectors(self, rows: Rows) -> Vectors:
        """Return shape (len(rows), dimension), with zeros for a row that has no vector. A repost has its original's."""
        return decode_rows(self.codes, self.resolve_rows(rows))

    def has_vectors(self, rows: Rows) -> Mask:
        return self.resolve_rows(rows) >= 0

    def resolve_rows(self, rows: Rows) -> Rows:
        """Return each row if it has a vector, or else the root of its repost chain if that has one, or else -1."""
        return resolve_vector_rows(self._items, self.checksums, parse_indices(rows, "rows"))

    def compute_similarities(self, seeds: Rows, rows: Rows) -> Scores:
        """Return cosines with shape (seeds, rows). `seeds` must have vectors, and a row without one gives NaN."""
        return compute_cosines(self.codes, self.resolve_rows(rows), self.codes[self.resolve_rows(seeds)])

    def compute_centred_similarities(self, seeds: Rows, rows: Rows) -> Scores:
        """Like `compute_similarities`, after subtracting the catalogue's mean, so that unrelated items are near 0."""
        mean = (self._code_sum / (self._vector_count + _MEAN_PRIOR_COUNT)).astype(np.int16)
        return compute_centred_cosines(self.codes, self.resolve_rows(rows), self.codes[self.resolve_rows(seeds)], mean)

    def compute_queries(self, seeds: Rows, weights: Floats, max_count: int) -> Queries:
        """Return at most `max_count` weighted centroids of the `seeds` that have a vector and a positive weight."""
        return cluster_seeds(self.codes, self.resolve_rows(seeds), weights, max_count)

    def list_rows(self) -> Rows:
        """Return the ascending rows that have a vector."""
        change_count, rows = self._row_cache
        if change_count != len(self.changed_rows):
            change_count = len(self.changed_rows)
            rows = np.flatnonzero(self.checksums).astype(np.int32)
            self._row_cache = change_count, rows
        return rows

    def write_rows(self, rows: Rows, embeddings: Sequence[bytes]) -> None:
        """Set the vectors of the distinct `rows` from packed `embeddings`, each empty or of this table's space."""
        checksums = compute_checksums(embeddings)
        is_changed = checksums != self.checksums[rows]
        if not is_changed.any():
            return
        no_vector = bytes(HEADER_BYTES + self.codes[0].nbytes)
        for batch in batched(np.flatnonzero(is_changed).tolist(), _BATCH_SIZE):
            batch_rows = rows[list(batch)]
            codes = stack_codes([embeddings[i] or no_vector for i in batch])
            self._code_sum += codes.sum(axis=0, dtype=np.int64) - self.codes[batch_rows].sum(axis=0, dtype=np.int64)
            self.codes[batch_rows] = codes
        self._vector_count += int(np.count_nonzero(checksums)) - int(np.count_nonzero(self.checksums[rows]))
        self.is_generated[rows] = [bool(packed) and get_header(packed).is_generated for packed in embeddings]
        self.checksums[rows] = checksums
        self.changed_rows.frombytes(rows[is_changed].tobytes())


def update_table(
    table: EmbeddingTable | None, items: Records, rows: Rows, records: Sequence[bytes]
) -> EmbeddingTable | None:
    """Apply the packed `records` of `rows`. Returns `table`, or a new table if they have a later space."""
    space = (table.space_version, table.dimension) if table else (0, 0)
    latest_space, embeddings = select_latest_space(list(map(get_embedding, records)), space)
    if latest_space != space:
        table = EmbeddingTable(items, *latest_space)
    if table is not None:
        table.write_rows(rows, embeddings)
    return table
