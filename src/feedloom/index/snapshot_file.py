"""The format of a snapshot: an object graph whose arrays and records are mapped copy-on-write instead of being read.

A file has a checksum of all that follows it, a sequence number, the aligned arrays, a pickle of the objects that refer
to them, and that pickle's length. Only the code that wrote a file reads it, so the layout has no version.
"""

import itertools
import mmap
import os
import pickle
import struct
import threading
from collections.abc import Buffer, Sequence
from contextlib import suppress
from io import BytesIO
from typing import Any, BinaryIO

import numpy as np
from mmh3 import mmh3_x64_128
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from feedloom.index.mapped_records import MappedRecords

_CHECKSUM_BYTES = 16
_INTEGER = struct.Struct("<q")
_CHUNK_BYTES = 1 << 18
_HUGE_PAGE_BYTES = 2 << 20
_ALIGNMENT_BYTES = 64
_RECORD_BATCH_SIZE = 2048
_ALLOWED_PACKAGES = ("feedloom.index.", "feedloom.storage.")
_ALLOWED_GLOBALS = {
    ("_thread", "lock"),
    ("array", "_array_reconstructor"),
    ("array", "array"),
    ("builtins", "range"),
    ("itertools", "count"),
    *(("numpy", scalar_type.__name__) for scalar_type in np.sctypeDict.values()),
}


class DamagedSnapshotError(Exception):
    """A file's content is not what was written under its name."""


def write_snapshot(file: BinaryIO, name: str, sequence_number: int, state: Any, records: Sequence[bytes]) -> None:
    """Write `state` to the empty `file`, which will be called `name`. `records` is the list of records in `state`.

    Two array objects that share memory become independent. An array that is referenced twice stays one array.
    """
    output = _SparseWriter(file)
    output.write_bytes(bytes(_CHECKSUM_BYTES) + _INTEGER.pack(sequence_number))
    pickled = BytesIO()
    _SnapshotPickler(pickled, output, records).dump(state)
    output.write_bytes(pickled.getvalue() + _INTEGER.pack(pickled.tell()))
    output.write_last_page()
    os.pwrite(file.fileno(), _compute_checksum(file.fileno(), name), 0)


def read_sequence_number(file: BinaryIO) -> int:
    """Return the unverified `sequence_number` of `write_snapshot`, or -1 if the file is too short to have one."""
    packed = os.pread(file.fileno(), _INTEGER.size, _CHECKSUM_BYTES)
    return _INTEGER.unpack(packed)[0] if len(packed) == _INTEGER.size else -1


def map_snapshot(file: BinaryIO, name: str) -> Any:
    """Verify `file`, and return its `state`. Writes to its arrays are private to this process."""
    if os.pread(file.fileno(), _CHECKSUM_BYTES, 0) != _compute_checksum(file.fileno(), name):
        raise DamagedSnapshotError("its checksum does not match its content")
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY, trackfd=False)
    with suppress(AttributeError, OSError):  # huge pages save a feed's random reads many TLB misses
        mapping.madvise(mmap.MADV_HUGEPAGE)
    (pickle_length,) = _INTEGER.unpack(mapping[-_INTEGER.size :])
    return _SnapshotUnpickler(BytesIO(mapping[-_INTEGER.size - pickle_length : -_INTEGER.size]), mapping).load()


def _compute_checksum(descriptor: int, name: str) -> bytes:
    """Hash `name`, the file's size, and each chunk that is not all zeros with its offset. Holes are not read.

    It does not use a mapping, through which a read error would be a SIGBUS instead of an OSError.
    """
    size = os.fstat(descriptor).st_size
    hasher = mmh3_x64_128(f"{name} {size}".encode())
    zeros = bytes(_CHUNK_BYTES)
    chunk = bytearray(_CHUNK_BYTES)
    offset = _CHECKSUM_BYTES
    while offset < size:
        data_offset = os.lseek(descriptor, offset, os.SEEK_DATA)
        offset = data_offset - (data_offset - offset) % _CHUNK_BYTES
        del chunk[os.preadv(descriptor, [chunk], offset) :]
        if chunk != zeros:
            hasher.update(_INTEGER.pack(offset))
            hasher.update(chunk)
        offset += _CHUNK_BYTES
    return hasher.digest()


class _SparseWriter:
    """Writes a file in whole huge pages, so that the kernel can cache and map it as such. Zero pages become holes."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._page = np.empty(_HUGE_PAGE_BYTES, np.uint8)
        self._length = 0  # of the used part of `_page`

    def align_offset(self) -> int:
        """Pad to a cache line, and return the file offset."""
        self.write_bytes(bytes(-self._length % _ALIGNMENT_BYTES))
        return self._file.tell() + self._length

    def write_bytes(self, data: Buffer) -> None:
        octets = np.frombuffer(data, np.uint8)
        while len(octets):
            if self._length == _HUGE_PAGE_BYTES:
                if self._page.max():
                    self._file.write(self._page.data)
                else:
                    self._file.seek(_HUGE_PAGE_BYTES, os.SEEK_CUR)
                self._length = 0
            count = min(len(octets), _HUGE_PAGE_BYTES - self._length)
            self._page[self._length : self._length + count] = octets[:count]
            self._length += count
            octets = octets[count:]

    def write_last_page(self) -> None:
        self._file.write(self._page[: self._length].data)
        self._file.flush()


class _SnapshotPickler(pickle.Pickler):
    """Writes arrays and records to `output`, and pickles only references to them."""

    def __init__(self, file: BinaryIO, output: _SparseWriter, records: Sequence[bytes]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._output = output
        self._records = records
        self._references: dict[int, tuple[Any, tuple[Any, ...]]] = {}  # by id; holding the object keeps its id unique

    def reducer_override(self, obj: Any) -> Any:
        """Store a lock as a new one, a numpy scalar by value, and a counter as one that continues from it."""
        if isinstance(obj, threading.Lock):
            return threading.Lock, ()
        if isinstance(obj, np.generic):
            return type(obj), (obj.item(),)
        if isinstance(obj, itertools.count):
            return itertools.count, (next(obj),)
        return NotImplemented

    def persistent_id(self, obj: Any) -> tuple[Any, ...] | None:
        if type(obj) is not np.ndarray and obj is not self._records:
            return None
        if id(obj) not in self._references:
            array: Any = self._write_records() if obj is self._records else obj
            offset = self._output.align_offset()
            self._output.write_bytes(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            layout = offset, dtype_to_descr(array.dtype), array.shape, array.flags.writeable
            self._references[id(obj)] = obj, (len(self._references), obj is self._records, *layout)
        return self._references[id(obj)][1]

    def _write_records(self) -> Any:
        """Write the records consecutively, and return the file offset of each and of their end."""
        lengths = [self._output.align_offset()]
        for batch in itertools.batched(self._records, _RECORD_BATCH_SIZE):
            self._output.write_bytes(b"".join(batch))
            lengths += map(len, batch)
        return np.cumsum(lengths, dtype=np.int64)


class _SnapshotUnpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, mapping: mmap.mmap) -> None:
        super().__init__(file)
        self._mapping = mapping
        self._objects: dict[int, Any] = {}  # by the number in their reference

    def find_class(self, module_name: str, global_name: str) -> Any:
        is_allowed = module_name.startswith(_ALLOWED_PACKAGES) or (module_name, global_name) in _ALLOWED_GLOBALS
        if not is_allowed:
            raise DamagedSnapshotError(f"it refers to {module_name}.{global_name}, which is not part of a view")
        return super().find_class(module_name, global_name)

    def persistent_load(self, reference: Any) -> Any:
        number, is_records, offset, description, shape, is_writable = reference
        if number not in self._objects:
            array: Any = np.ndarray(shape, descr_to_dtype(description), self._mapping, offset)
            array.flags.writeable = is_writable
            self._objects[number] = MappedRecords(self._mapping, array.data) if is_records else array
        return self._objects[number]
