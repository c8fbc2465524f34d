"""The events of a user with a long history, in segments; see `storage.segmented_fields`.

The table EVENTS_FIELD has every event. An item's *leading* events, which are its summary and its counted votes, have
the stamp's sign bit set and so precede its repeats. They decide the effect of a new event on every count.

The document keeps a copy of the latest events, for feeds, and the table _ACTED_TABLE lists the items that have any.
"""

import numpy as np

from feedloom.kernels.types import Keys, Mask, Stamps
from feedloom.storage.documents import SEGMENTED_FIELD, VersionedHash
from feedloom.storage.event_values import NO_VALUES
from feedloom.storage.events import EVENTS_FIELD, VALUES_FIELD, get_event_pairs, get_event_values
from feedloom.storage.segmented_fields import SegmentedFields
from feedloom.storage.segments import (
    MAX_WORD,
    MIN_WORD,
    NO_VALUE_BITS,
    RowRanges,
    SegmentRows,
    SegmentTable,
    make_ranges,
    make_rows,
    make_table_command,
    sort_by_time,
    unpack_segments,
)
from feedloom.storage.stamps import COUNTED, DISLIKE, LIKE, TIME_SHIFT, TYPE_MASK, TYPE_SHIFT, UNDONE
from feedloom.storage.steps import Steps
from feedloom.storage.summaries import find_summary_events

RECENT_EVENTS_PER_TYPE = 1024  # at least the length of a request's history
_ACTED_TABLE = b"k"


def select_event_ranges(items: Keys, stamps: Stamps, undo: bool) -> RowRanges:
    """Return the ranges that `apply_events` depends on, for the same arguments."""
    if undo:  # any repeat can become a leading event
        return make_ranges(np.unique(items))
    last_stamps = np.where(_is_vote(stamps), MAX_WORD, stamps)  # a late vote can make the next one count
    return np.concatenate([make_ranges(np.unique(items), MIN_WORD, -1), make_ranges(items, stamps, last_stamps)])


def add_acted_items(document: VersionedHash) -> Steps[None]:
    """Prepend to the latest events of a segmented `document` an uncounted event on each item that has any."""
    (segments,) = yield [make_table_command(document.segments_key, _ACTED_TABLE)]
    _put_rows(document, np.concatenate([unpack_segments(segments), _get_rows(document)]))


class EventSegments(SegmentedFields):
    table_names = (EVENTS_FIELD,)
    field_names = (EVENTS_FIELD, VALUES_FIELD)
    _selected_rows = _other_recent_rows = make_rows(np.zeros(0, np.int64))

    def present_rows(self, document: VersionedHash) -> None:
        table = self.tables[EVENTS_FIELD]
        self._selected_rows = sort_by_time(table.get_rows() & [-1, MAX_WORD, -1])
        if not self.is_whole:
            recent_rows = _get_rows(document)
            is_selected = np.isin(recent_rows[:, 0], self._selected_rows[:, 0])
            is_selected[is_selected] = np.isin(
                table.encode_positions(recent_rows[is_selected]), table.encode_positions(self._selected_rows)
            )
            self._other_recent_rows = recent_rows[~is_selected]
        _put_rows(document, self._selected_rows)

    def extract_rows(self, document: VersionedHash) -> tuple[dict[bytes, SegmentRows], dict[bytes, bytes]]:
        now_ms = max(document.now_ms, int(document.fields.get(SEGMENTED_FIELD, 0)))
        rows = _get_rows(document)
        all_recent_rows = rows if self.is_whole else sort_by_time(np.concatenate([self._other_recent_rows, rows]))
        fields = _pack_fields(all_recent_rows[_find_recent(all_recent_rows[:, 1], now_ms)])

        acted_items = _find_acted_items(rows)
        toggled_items = np.setxor1d(_find_acted_items(self._selected_rows), acted_items, assume_unique=True)
        self.tables[_ACTED_TABLE] = SegmentTable(_ACTED_TABLE, make_ranges(toggled_items, 0, 0))
        acted_rows = make_rows(np.intersect1d(toggled_items, acted_items, assume_unique=True))

        summary_indices = find_summary_events(make_rows(rows[:, 0], rows[:, 1], 0), get_event_values(document), now_ms)
        rows[_is_vote(rows[:, 1]) & (rows[:, 1] & COUNTED != 0), 1] |= MIN_WORD
        rows[summary_indices, 1] |= MIN_WORD
        return {EVENTS_FIELD: rows, _ACTED_TABLE: acted_rows}, fields | {SEGMENTED_FIELD: b"%d" % now_ms}


def _is_vote(stamps: Stamps) -> Mask:
    type_codes = stamps >> TYPE_SHIFT & TYPE_MASK
    is_vote: Mask = (type_codes == LIKE) | (type_codes == DISLIKE)
    return is_vote


def _find_acted_items(rows: SegmentRows) -> Keys:
    return np.unique(rows[rows[:, 1] & UNDONE == 0, 0])


def _find_recent(stamps: Stamps, now_ms: int) -> Mask:
    """Mark the latest RECENT_EVENTS_PER_TYPE of each type. Uncounted and future-dated ones are separate classes."""
    classes = stamps & (1 << TIME_SHIFT) - 1 | (stamps >> TIME_SHIFT > now_ms).astype(np.int64) << TIME_SHIFT
    order = classes.argsort(kind="stable")
    sorted_classes = classes[order]
    is_recent = np.ones(len(stamps), np.bool_)
    is_displaced = sorted_classes[:-RECENT_EVENTS_PER_TYPE] == sorted_classes[RECENT_EVENTS_PER_TYPE:]
    is_recent[order[:-RECENT_EVENTS_PER_TYPE]] = ~is_displaced
    return is_recent


def _get_rows(document: VersionedHash) -> SegmentRows:
    items, stamps = get_event_pairs(document).T
    values = get_event_values(document)
    return make_rows(items, stamps, values.view(np.int64) if len(values) else NO_VALUE_BITS)


def _pack_fields(rows: SegmentRows) -> dict[bytes, bytes]:
    values = rows[:, 2] if (rows[:, 2] != NO_VALUE_BITS).any() else NO_VALUES
    return {EVENTS_FIELD: rows[:, :2].tobytes(), VALUES_FIELD: values.tobytes()}


def _put_rows(document: VersionedHash, rows: SegmentRows) -> None:
    for field, value in _pack_fields(rows).items():
        document.put(field, value)
