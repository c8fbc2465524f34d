"""Holds the arrays that a build's steps pass to each other, in memory while they are small and on disk beyond that.

They are user data, so a file has mode 0600 and no name: the system frees it even if the process is killed.
"""

import math
import mmap
import tempfile
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import batched
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from feedloom.errors import StorageError
from feedloom.index.mapped_records import MappedRecords
from feedloom.kernels.types import Offsets
from feedloom.similarity.types import compute_offsets

MAX_MEMORY_BYTES = 1 << 24  # of one group; a larger group is moved to disk
_RECORDS_PER_WRITE = 4096


class ArrayRef(NamedTuple):
    """The location of a stored C-contiguous array."""

    owner: str  # the process that has the file
    group: str  # the arrays of a group are deleted together
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    def slice_rows(self, start: int, stop: int) -> ArrayRef:
        row_bytes = self.dtype.itemsize * math.prod(self.shape[1:])
        return self._replace(offset=self.offset + start * row_bytes, shape=(stop - start, *self.shape[1:]))


class SpillStore(Protocol):
    def write_array(self, group: str, array: NDArray[Any]) -> ArrayRef: ...

    def read_arrays(self, refs: Sequence[ArrayRef]) -> list[NDArray[Any]]:
        """Return a new, writable array for each of `refs`."""

    def delete_group(self, group: str) -> None: ...


class SpillFiles:
    """A thread-safe `SpillStore` with one file for each group, in `directory` or else the temporary directory."""

    def __init__(self, owner: str = "", directory: str | None = None) -> None:
        self._owner = owner
        self._directory = directory
        self._files: dict[str, tempfile.SpooledTemporaryFile[bytes]] = {}
        self._mappings: list[mmap.mmap] = []
        self._lock = threading.Lock()
        self._is_closed = False

    def write_array(self, group: str, array: NDArray[Any]) -> ArrayRef:
        array = np.asarray(array, order="C")
        with self._lock:
            self.check_open()
            if group not in self._files:
                self._files[group] = tempfile.SpooledTemporaryFile(MAX_MEMORY_BYTES, dir=self._directory)  # noqa: SIM115
            file = self._files[group]
            try:
                offset = file.seek(0, 2)
                if offset + array.nbytes > MAX_MEMORY_BYTES:
                    file.rollover()
                file.write(view_bytes(array))
                file.flush()
            except OSError as error:
                raise StorageError(
                    f"the build cannot write a spill file in {self._directory or 'the temporary directory'}: {error}; "
                    "free some space, or set TMPDIR (on a Dask worker, --local-directory) to another directory"
                ) from error
        return ArrayRef(owner=self._owner, group=group, offset=offset, dtype=array.dtype, shape=array.shape)

    def read_arrays(self, refs: Sequence[ArrayRef]) -> list[NDArray[Any]]:
        arrays = [np.empty(ref.shape, ref.dtype) for ref in refs]
        for ref, array in zip(refs, arrays, strict=True):
            with self._lock:
                if (file := self._files.get(ref.group)) is not None:
                    file.seek(ref.offset)
                if file is None or file.readinto(view_bytes(array)) != array.nbytes:
                    raise StorageError(f"the spill file {ref.group!r} lacks {array.nbytes} bytes at {ref.offset}")
        return arrays

    def delete_group(self, group: str) -> None:
        with self._lock, suppress(OSError):  # closing repeats the flush of a failed write
            if (file := self._files.pop(group, None)) is not None:
                file.close()

    def map_records(self, records: Sequence[bytes]) -> MappedRecords:
        """Return a copy of `records` in a file. They take memory only from their use until `release_pages`."""
        group = f"records {len(self._mappings)}"
        for batch in batched(records, _RECORDS_PER_WRITE):
            self.write_array(group, np.frombuffer(b"".join(batch), np.uint8))
        self.write_array(group, np.zeros(1, np.uint8))  # an empty file cannot be mapped
        self._mappings.append(mmap.mmap(self._files[group].fileno(), 0, access=mmap.ACCESS_READ))
        self.delete_group(group)
        offsets = compute_offsets(np.fromiter(map(len, records), np.int64, len(records)))
        return MappedRecords(self._mappings[-1], offsets.data)

    def release_pages(self) -> None:
        if hasattr(mmap, "MADV_DONTNEED"):
            for mapping in self._mappings:
                mapping.madvise(mmap.MADV_DONTNEED)

    def check_open(self) -> None:
        if self._is_closed:
            raise StorageError("the build has ended, and its spill files are closed")

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        for group in list(self._files):
            self.delete_group(group)
        while self._mappings:
            self._mappings.pop().close()

    def __del__(self) -> None:
        self.close()


class ShardedRows(NamedTuple):
    """One step's output for a shuffle: the rows of shard i are `offsets[i] : offsets[i + 1]`."""

    ref: ArrayRef
    offsets: Offsets


def write_sharded_rows(
    store: SpillStore, group: str, rows: NDArray[Any], shards: NDArray[Any], shard_count: int
) -> ShardedRows:
    """Store `rows`, stably sorted by their `shards`."""
    order = np.argsort(shards.astype(np.min_scalar_type(shard_count)), kind="stable")  # a radix sort up to 16 bits
    offsets = compute_offsets(np.bincount(shards, minlength=shard_count))
    return ShardedRows(ref=store.write_array(group, rows.take(order, axis=0)), offsets=offsets)


def select_shard(outputs: Iterable[ShardedRows], shard: int) -> list[ArrayRef]:
    """Return the rows of `shard` in each of `outputs`."""
    return [ref.slice_rows(int(offsets[shard]), int(offsets[shard + 1])) for ref, offsets in outputs]


def read_array(store: SpillStore, ref: ArrayRef) -> NDArray[Any]:
    return store.read_arrays([ref])[0]


def read_concatenated(store: SpillStore, refs: Sequence[ArrayRef]) -> NDArray[Any]:
    arrays = store.read_arrays(refs)
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def view_bytes(array: NDArray[Any]) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
