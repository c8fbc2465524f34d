"""Segments: tables of rows in order of item, of which a call reads and writes only the ranges that it needs.

A row is an item key, a stamp and the bits of a value. Its *position* is its table's name, its item key and its stamp
without flags, encoded so that bytes compare like those numbers. A *segment* is a member of a sorted set: a position,
the number of stored columns, and the rows from that position up to the next segment's.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedloom.kernels.arrays import unpack_int64
from feedloom.kernels.types import Keys, Mask, Stamps
from feedloom.storage.stamps import FLAG_MASK
from feedloom.storage.steps import Command, CommandBatch, Script

SegmentRows = NDArray[np.int64]  # shape (count, 3)
RowRanges = NDArray[np.int64]  # shape (count, 4): the item key and stamp of the first position, and of the last
Positions = NDArray[np.bytes_]
RangeSelector = Callable[[Any], RowRanges]  # it is called with each segmented document

MIN_WORD = -(1 << 63)
MAX_WORD = (1 << 63) - 1
NO_VALUE_BITS = int(np.float64(np.nan).view(np.int64))
ALL_ROWS: RowRanges = np.array([[MIN_WORD, MIN_WORD, MAX_WORD, MAX_WORD]])
NO_RANGES: RowRanges = ALL_ROWS[:0]
MAX_SEGMENT_ROWS = 128
_POSITION_BYTES = 17
_RANGES_PER_COMMAND = 512  # bounds the time for which a script blocks Redis
_READ_SEGMENTS = Script("read_segments")


def select_all_rows(_: object) -> RowRanges:
    return ALL_ROWS


def select_no_rows(_: object) -> RowRanges:
    """Select only the document itself. In a segmented one, the events are only the latest, and must not be changed."""
    return NO_RANGES


def select_ranges(ranges: RowRanges, _: object) -> RowRanges:
    """Select the same `ranges` in every document, with `functools.partial`."""
    return ranges


def make_ranges(items: Keys, first_stamps: Any = MIN_WORD, last_stamps: Any = MAX_WORD) -> RowRanges:
    """Return a range for each of `items`. The inclusive bounds on its stamps are arrays or integers."""
    return np.column_stack(np.broadcast_arrays(items, first_stamps, items, last_stamps))


def make_rows(items: Keys, stamps: Stamps | int = 0, value_bits: Any = NO_VALUE_BITS) -> SegmentRows:
    return np.column_stack(np.broadcast_arrays(items, stamps, value_bits))


def sort_by_time(rows: SegmentRows) -> SegmentRows:
    """Return `rows` in the order of a document's field: by stamp without flags, and then by item key."""
    return rows[np.lexsort((rows[:, 0], rows[:, 1] & ~FLAG_MASK))]


def unpack_segments(segments: list[bytes]) -> SegmentRows:
    """Return the rows of `segments`. The last column is omitted from a segment without values, and a zero stamp too."""
    widths = np.array([segment[_POSITION_BYTES] for segment in segments], np.int64)
    row_widths = np.repeat(
        widths, [(len(segment) - _POSITION_BYTES) // 8 // segment[_POSITION_BYTES] for segment in segments]
    )
    rows = make_rows(np.zeros(len(row_widths), np.int64))
    for width in set(widths.tolist()):
        payloads = [segment[_POSITION_BYTES + 1 :] for segment in segments if segment[_POSITION_BYTES] == width]
        rows[row_widths == width, :width] = unpack_int64(b"".join(payloads)).reshape(-1, width)
    return rows


def make_table_command(key: str, name: bytes) -> Command:
    """Return the command that reads all segments of the table `name`, whatever the version of their document."""
    return "ZRANGEBYLEX", key, b"[" + name, b"(" + bytes([name[0] + 1])


class SegmentTable:
    """A local copy of the segments that cover `ranges` in the table `name`, which is one byte."""

    def __init__(self, name: bytes, ranges: RowRanges) -> None:
        self.name = name
        self.ranges = ranges
        self._segments: dict[bytes, bytes] = {}  # by position

    def make_read_commands(self, script_keys: list[str], version: bytes, ranges: RowRanges) -> CommandBatch:
        """Return the calls of `lua/read_segments.lua` for `ranges`. Pass each reply to `add_segments`."""
        bounds = self.encode_positions(ranges.reshape(-1, 2)).reshape(-1, 2)
        bounds = bounds[bounds[:, 0].argsort()]
        batches = [bounds[start : start + _RANGES_PER_COMMAND] for start in range(0, len(bounds), _RANGES_PER_COMMAND)]
        return [
            _READ_SEGMENTS(script_keys, [version, batch.tobytes(), np.sort(batch[:, 1])[-1:].tobytes()])
            for batch in batches
        ]

    def add_segments(self, segments: list[bytes]) -> None:
        self._segments.update((segment[:_POSITION_BYTES], segment) for segment in segments)

    def get_rows(self) -> SegmentRows:
        """Return the rows within `ranges`, in order of position."""
        rows = self._unpack_rows()
        return rows if self.ranges is ALL_ROWS else rows[self._find_in_ranges(rows)]

    def find_missing_ranges(self, rows: SegmentRows) -> RowRanges:
        """Return the ranges that must be read before `rows` can be stored, as some may be outside `ranges`."""
        if self.ranges is ALL_ROWS:
            return NO_RANGES
        rows = _sort_by_position(rows)
        items, stamps, _ = rows[~self._find_in_ranges(rows)].T
        return make_ranges(items, stamps, stamps)

    def replace_rows(self, rows: SegmentRows) -> list[bytes]:
        """Replace the rows within `ranges` with `rows`. Returns changed segments, and deleted ones' positions."""
        if self.ranges is not ALL_ROWS:
            stored = self._unpack_rows()
            rows = np.concatenate([stored[~self._find_in_ranges(stored)], rows])
        rows = _sort_by_position(rows)
        positions = self.encode_positions(rows)
        starts = sorted({self.name + bytes(_POSITION_BYTES - 1), *self._segments})
        offsets = [*positions.searchsorted(np.array(starts, positions.dtype)).tolist(), len(rows)]
        changes = []
        for position, (start, stop) in zip(starts, pairwise(offsets), strict=True):
            if stop - start > MAX_SEGMENT_ROWS:
                piece_count = (stop - start) // MAX_SEGMENT_ROWS + 1
                splits = positions.searchsorted(
                    positions[start + np.arange(1, piece_count) * (stop - start) // piece_count]
                )
                for split in sorted(set(splits.tolist()) - {start}, reverse=True):
                    changes.append(_pack_segment(positions[split : split + 1].tobytes(), rows[split:stop]))
                    stop = split
            segment = _pack_segment(position, rows[start:stop])
            if segment != self._segments.get(position, position):
                changes.append(segment)
        return changes

    def encode_positions(self, rows: NDArray[np.int64]) -> Positions:
        """Return the position of each of `rows`, from its first two columns."""
        words = (rows[:, :2] & [-1, ~FLAG_MASK] ^ MIN_WORD).astype(">i8", order="C")
        encoded = np.empty((len(rows), _POSITION_BYTES), np.uint8)
        encoded[:, 0] = self.name[0]
        encoded[:, 1:] = words.view(np.uint8)
        return encoded.view(f"S{_POSITION_BYTES}").ravel()

    def _unpack_rows(self) -> SegmentRows:
        return unpack_segments([self._segments[position] for position in sorted(self._segments)])

    def _find_in_ranges(self, sorted_rows: SegmentRows) -> Mask:
        positions = self.encode_positions(sorted_rows)
        starts = positions.searchsorted(self.encode_positions(self.ranges[:, :2]))
        stops = positions.searchsorted(self.encode_positions(self.ranges[:, 2:]), "right")
        length = len(positions) + 1
        is_in_range: Mask = np.cumsum(np.bincount(starts, minlength=length) - np.bincount(stops, minlength=length)) > 0
        return is_in_range[:-1]


def _sort_by_position(rows: SegmentRows) -> SegmentRows:
    return rows[np.lexsort((rows[:, 1], rows[:, 0]))]


def _pack_segment(position: bytes, rows: SegmentRows) -> bytes:
    if not len(rows):
        return position
    width = 3 if (rows[:, 2] != NO_VALUE_BITS).any() else 2 if rows[:, 1].any() else 1
    return position + bytes([width]) + rows[:, :width].tobytes()
