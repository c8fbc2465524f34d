"""The catalogue's packed records in a mapped snapshot, with this process's changes in a dict."""

from collections.abc import Iterator, Sequence
from mmap import mmap
from typing import overload


class MappedRecords(Sequence[bytes]):
    """Stands in for a list with one record for each row. Indices must not be negative."""

    __slots__ = ("_changes", "_mapping", "_offsets")

    def __init__(self, mapping: mmap, offsets: memoryview) -> None:
        """The stored record of `row` is `mapping[offsets[row] : offsets[row + 1]]`."""
        self._mapping = mapping
        self._offsets = offsets
        self._changes: dict[int, bytes] = {}

    def __len__(self) -> int:
        return len(self._offsets) - 1

    @overload
    def __getitem__(self, row: int) -> bytes: ...
    @overload
    def __getitem__(self, row: slice) -> list[bytes]: ...
    def __getitem__(self, row: int | slice) -> bytes | list[bytes]:
        if type(row) is slice:
            return [self[index] for index in range(len(self))[row]]
        offsets = self._offsets
        return self._changes.get(row) or self._mapping[offsets[row] : offsets[row + 1]]

    def __setitem__(self, row: int, record: bytes) -> None:
        self._changes[row] = record

    def __iter__(self) -> Iterator[bytes]:
        return map(self.__getitem__, range(len(self)))

    def copy(self) -> MappedRecords:
        """Return a copy that shares the mapping, and that later assignments do not affect."""
        records = MappedRecords(self._mapping, self._offsets)
        records._changes = self._changes.copy()
        return records
