"""A repost inherits the tags, and each attribute, that it does not state. Stored records keep only what was stated."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from feedloom.kernels.types import Keys, Records
from feedloom.storage import item_records
from feedloom.storage.item_records import ERASED, ItemRecord
from feedloom.storage.keys import hash_item_id


class RecordColumns(NamedTuple):
    headers: Records  # `item_records.HEADER`, by record
    labels: Keys  # concatenated
    numbers: Records  # `labels.NUMBER`, concatenated

    def split_batches(self, batch_size: int) -> Iterator[tuple[slice, RecordColumns]]:
        """Yield the indices and the columns of each `batch_size` consecutive records."""
        label_start = number_start = 0
        for start in range(0, len(self.headers), batch_size):
            indices = slice(start, start + batch_size)
            headers = self.headers[indices]
            label_stop = label_start + int(headers["labels"].sum())
            number_stop = number_start + int(headers["numbers"].sum())
            labels = self.labels[label_start:label_stop]
            yield indices, RecordColumns(headers, labels, self.numbers[number_start:number_stop])
            label_start, number_start = label_stop, number_stop


class LabelResolver:
    """Resolves inheritance for a batch of packed `records`, following at most `max_depth` originals.

    `get_record` returns the packed record, or b"", for the key of an original that is not in the batch.
    """

    def __init__(self, records: Sequence[bytes], get_record: Callable[[int], bytes], max_depth: int) -> None:
        self._records, self._get_record, self._max_depth = records, get_record, max_depth
        self._originals: dict[str, ItemRecord | None] = {}

    def build_columns(self) -> RecordColumns:
        """Return the columns of the batch, with inherited labels included."""
        headers, labels = item_records.unpack_columns(self._records)
        repost_indices = np.flatnonzero(headers["original"]).tolist()
        if not repost_indices:
            return RecordColumns(headers, labels, item_records.unpack_numbers(self._records, headers))
        resolved = list(self._records)
        for index in repost_indices:
            record = ItemRecord.unpack(resolved[index])
            if self.inherit_labels(record):
                resolved[index] = record.pack()
        headers, labels = item_records.unpack_columns(resolved)
        return RecordColumns(headers, labels, item_records.unpack_numbers(resolved, headers))

    def inherit_labels(self, record: ItemRecord) -> bool:
        """Add the inherited tags and attributes to `record`. Returns whether there were any."""
        tags, original_id = record.tags, record.original
        attributes: dict[str, Any] = record.attributes
        for _ in range(self._max_depth):
            if original_id is None or (original := self._find_original(original_id)) is None:
                break
            tags, attributes, original_id = tags or original.tags, original.attributes | attributes, original.original
        has_inherited = (len(tags), len(attributes)) != (len(record.tags), len(record.attributes))
        record.tags, record.attributes = tags, attributes
        return has_inherited

    def _find_original(self, item_id: str) -> ItemRecord | None:
        if item_id not in self._originals:
            key = hash_item_id(item_id)
            packed = self._records_by_key.get(key) or self._get_record(key)
            exists = packed and item_records.get_flags(packed) and not item_records.get_flags(packed) & ERASED
            self._originals[item_id] = ItemRecord.unpack(packed) if exists else None
        return self._originals[item_id]

    @cached_property
    def _records_by_key(self) -> dict[int, bytes]:
        return {item_records.get_key(record): record for record in self._records}
