"""A loaded faiss index of the embeddings that existed at a build. It needs the `faiss` extra."""

import math
from typing import Any

import faiss
import numpy as np
from numpy.typing import NDArray

from feedloom.index.embeddings import EmbeddingTable
from feedloom.kernels.types import NO_ROWS, Indices, Mask, Rows
from feedloom.storage.embedding_encoding import CODE_SCALE, Checksums

_MIN_SCANNED_PER_RESULT = 4


class EmbeddingIndex:
    """Finds approximate neighbours among the rows whose vector is unchanged since the build."""

    def __init__(self, index: Any, probe_count: int, table: EmbeddingTable, rows: Rows, checksums: Checksums) -> None:
        """`rows` and `checksums` have one entry for each vector of the inverted file `index`. A row may be -1."""
        self.table = table
        self.probe_count = probe_count  # the number of lists that gave the target recall at the build
        self.vector_count = len(rows)
        self.faiss_index = index
        self._rows = rows
        self._indexed_checksums: Checksums = np.zeros_like(table.checksums)  # by row
        self._indexed_checksums[rows[rows >= 0]] = checksums[rows >= 0]
        self._unindexed_cache = (0, NO_ROWS)  # a length of `table.changed_rows`, and the unindexed rows at that length
        self.list_unindexed_rows()

    def search_rows(self, query: NDArray[np.int16], count: int, probe_count: int) -> Rows:
        """Return at most `count` rows that are near the codes `query`, from the nearest `probe_count` lists."""
        rows = self._rows[search_index(self.faiss_index, query, count, probe_count)]
        is_unchanged: Mask = self.table.checksums[rows] == self._indexed_checksums[rows]
        return rows[is_unchanged & (rows >= 0)]

    def list_unindexed_rows(self) -> Rows:
        """Return the rows whose vector was added or changed after the build. They must be searched exactly."""
        change_count, rows = self._unindexed_cache
        if new_rows := self.table.changed_rows[change_count:]:
            rows = np.concatenate([rows, np.frombuffer(new_rows, np.int32)])
            checksums = self.table.checksums[rows]
            rows = np.unique(rows[(checksums != 0) & (checksums != self._indexed_checksums[rows])])
            self._unindexed_cache = change_count + len(new_rows), rows
        return rows


def search_index(index: Any, query: NDArray[np.int16], count: int, probe_count: int) -> Indices:
    """Return the positions in `index` of at most `count` neighbours of the codes `query`.

    faiss searches a single query on the calling thread, so a request starts no OpenMP threads, which a fork breaks.
    """
    min_probe_count = math.ceil(_MIN_SCANNED_PER_RESULT * count * index.nlist / index.ntotal)
    parameters = faiss.SearchParametersIVF()
    parameters.nprobe = max(probe_count, min_probe_count)
    _, (positions,) = index.search(query[None] * np.float32(1 / CODE_SCALE), count, params=parameters)
    found_positions: Indices = positions[positions >= 0]
    return found_positions
