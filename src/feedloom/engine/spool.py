"""Buffers validated input until the whole call is validated, spilling to disk above `MAX_MEMORY_BYTES`."""

from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import SpooledTemporaryFile
from typing import IO, NamedTuple

MAX_MEMORY_BYTES = 32 << 20
LARGE_INPUT_SIZE = 256  # the record count from which AsyncEngine offloads a call to a thread


class _Segment(NamedTuple):
    bucket: int
    offset: int
    size: int


class Spool:
    """An append-only buffer of byte segments, read back grouped by bucket."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._segments: list[_Segment] = []

    def append(self, data: bytes, bucket: int = 0) -> None:
        offset = self._file.tell()
        self._segments.append(_Segment(bucket=bucket, offset=offset, size=self._file.write(data)))

    def read_chunks(self, min_bytes: int = 0) -> Iterator[bytes]:
        """Yield the segments by bucket and then insertion order, concatenated into chunks of at least `min_bytes`."""
        pending = []
        pending_bytes = 0
        for count, segment in enumerate(sorted(self._segments), 1):
            self._file.seek(segment.offset)
            pending.append(self._file.read(segment.size))
            pending_bytes += segment.size
            if pending_bytes >= min_bytes or count == len(self._segments):
                chunk = b"".join(pending)
                pending.clear()
                pending_bytes = 0
                yield chunk


@contextmanager
def open_spool() -> Iterator[Spool]:
    with SpooledTemporaryFile(MAX_MEMORY_BYTES) as file:
        yield Spool(file)


def is_large(values: object) -> bool:
    """Return whether `values` has at least `LARGE_INPUT_SIZE` elements, or an unknown length."""
    return not isinstance(values, (list, tuple, set, dict)) or len(values) >= LARGE_INPUT_SIZE
