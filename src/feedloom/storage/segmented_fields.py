"""Moves a document's long lists of rows to segments, and presents the rows that a call selects as the same fields.

So the code that changes events or feedback rows is the same for a short history and for a long one. It must depend only
on the rows in the selected ranges. The document's version covers its segments.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from feedloom.storage.backoff import ConflictBackoff
from feedloom.storage.documents import CHUNK_BYTES, SEGMENTED_FIELD, VERSION_FIELD, VersionedHash
from feedloom.storage.segments import ALL_ROWS, NO_RANGES, RangeSelector, RowRanges, SegmentRows, SegmentTable
from feedloom.storage.steps import Steps, gather_steps, parse_map_reply

MAX_INLINE_ROWS = 2 * CHUNK_BYTES // 16  # a field with more rows, and so with a third chunk, moves to segments
_MIN_SEGMENTED_ROWS = MAX_INLINE_ROWS // 2  # fewer move back


class SegmentedFields(ABC):
    """The tables of one document. A subclass converts between its fields and their rows."""

    table_names: ClassVar[tuple[bytes, ...]]  # each is also the field that presents that table's rows
    field_names: ClassVar[tuple[bytes, ...]]  # all the fields that derive from the tables

    def __init__(self, document: VersionedHash, ranges: RowRanges) -> None:
        self.tables = {name: SegmentTable(name, ranges) for name in self.table_names}
        self.is_whole = ranges is ALL_ROWS
        self._is_stored = SEGMENTED_FIELD in document.fields
        self._stored_fields = {field: document.get(field) for field in self.field_names}

    @abstractmethod
    def present_rows(self, document: VersionedHash) -> None:
        """Put the selected rows of `tables` in the fields of `document`."""

    @abstractmethod
    def extract_rows(self, document: VersionedHash) -> tuple[dict[bytes, SegmentRows], dict[bytes, bytes]]:
        """Return the rows in the fields of `document` by table, which may add to `tables`, and the fields to store."""

    def load_rows(self, document: VersionedHash) -> Steps[bool]:
        """Read and present the selected rows. Returns False if `document` has changed since it was read."""
        if not (yield from self._read_ranges(document, {name: table.ranges for name, table in self.tables.items()})):
            return False
        self.present_rows(document)
        document.forget_changes(self.field_names)
        return True

    def prepare_commit(self, document: VersionedHash) -> Steps[None]:
        """Replace the presented rows with the stored fields, and set the document's `segment_arguments`."""
        if self._is_stored and not document.has_changed(self.field_names):
            document.segment_arguments = [0, 0]
            return
        if self.is_whole and all(len(document.get(name)) < 16 * _MIN_SEGMENTED_ROWS for name in self.table_names):
            rows: dict[bytes, SegmentRows] = {}
            fields = {field: document.get(field) for field in self.field_names} | {SEGMENTED_FIELD: b""}
        else:
            rows, fields = self.extract_rows(document)
        if self._is_stored:
            for field, value in self._stored_fields.items():
                document.put(field, value)
            document.forget_changes(self.field_names)
            ranges = {name: self._find_unread_ranges(name, table_rows) for name, table_rows in rows.items()}
            yield from self._read_ranges(document, ranges)  # if it fails, the commit conflicts too
        for field, value in fields.items():
            document.put(field, value)
        changes = [segment for name in rows for segment in self.tables[name].replace_rows(rows[name])]
        document.segment_arguments = [*changes, int(not (self._is_stored and rows)), len(changes)]

    def _find_unread_ranges(self, name: bytes, rows: SegmentRows) -> RowRanges:
        table = self.tables[name]
        return table.find_missing_ranges(rows) if name in self.table_names else table.ranges

    def _read_ranges(self, document: VersionedHash, ranges_by_table: dict[bytes, RowRanges]) -> Steps[bool]:
        script_keys = [document.key, document.segments_key]
        reads = [
            (self.tables[name], command)
            for name, ranges in ranges_by_table.items()
            for command in self.tables[name].make_read_commands(script_keys, document.fields[VERSION_FIELD], ranges)
        ]
        replies = yield [command for _, command in reads]
        for (table, _), reply in zip(reads, replies, strict=True):
            table.add_segments(reply or [])
        return all(isinstance(reply, list) for reply in replies)


def load_segments(
    documents: Sequence[VersionedHash], fields_type: type[SegmentedFields], select: RangeSelector
) -> Steps[None]:
    """Present the rows that `select` chooses in each of `documents` that is segmented. It may be read again first."""

    def load_document(document: VersionedHash) -> Steps[None]:
        backoff = ConflictBackoff()
        while SEGMENTED_FIELD in document.fields and (ranges := select(document)) is not NO_RANGES:
            segments = fields_type(document, ranges)
            if (yield from segments.load_rows(document)):
                document.segments = segments
                return
            yield backoff.record_conflict(document.key)
            (reply,) = yield [("HGETALL", document.key)]
            document.fields = parse_map_reply(reply)

    if segmented := [document for document in documents if SEGMENTED_FIELD in document.fields]:
        yield from gather_steps(*map(load_document, segmented))


def prepare_segments(documents: Sequence[VersionedHash], fields_type: type[SegmentedFields]) -> Steps[None]:
    """Prepare the commit of each of the changed `documents` that is segmented, or has become too long."""
    third_chunks = [name + b"/2" for name in fields_type.table_names]
    preparations = []
    for document in documents:
        if document.segments is not None:
            preparations.append(document.segments.prepare_commit(document))
        elif SEGMENTED_FIELD in document.fields:
            if document.has_changed(fields_type.field_names):
                raise AssertionError(f"the rows of {document.key!r} were changed without reading their segments")
        elif any(map(document.fields.get, third_chunks)):
            preparations.append(fields_type(document, ALL_ROWS).prepare_commit(document))
    if preparations:
        yield from gather_steps(*preparations)
