"""The part of a catalogue that maps an item key to its row and its columns."""

from typing import Protocol

from feedloom.index.key_index import KeyIndex
from feedloom.kernels.types import Records


class ItemRows(Protocol):
    """A `Catalogue`, or the two arrays of one that a build sends to its workers."""

    @property
    def items(self) -> Records: ...

    @property
    def row_index(self) -> KeyIndex: ...
