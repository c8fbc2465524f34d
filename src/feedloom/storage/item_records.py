"""The binary encoding of a catalogue record.

A packed record is HEADER, the id in UTF-8, the byte 0xFF, a JSON array of the text fields, a `labels.NUMBER` for each
numeric attribute value, the embedding if there is one (see `embedding_encoding`), and an 8-byte key for each label,
tags first.
"""

import json
import math
import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import numpy as np

from feedloom.errors import InputError
from feedloom.kernels.arrays import unpack_int64
from feedloom.kernels.types import Keys, Offsets, Records
from feedloom.records import Item, format_attribute
from feedloom.storage.embedding_encoding import get_header, unpack_embedding
from feedloom.storage.keys import hash_item_id, hash_user_id, to_key
from feedloom.storage.labels import NUMBER, encode_attribute_value, hash_tag

# A record's flags. Writing a record with no flags deletes it.
ADDED = 1  # the item came from `add_items`
REFERENCED = 2  # an event or a basket names the item
REMOVED = 4
ERASED = 8  # only the id remains
AUDIENCE = 16  # the record is an author's audience, not an item
FOLLOWERS_ONLY = 32
NOBODY = 64
SUSPENDED = 128  # in an audience record; the author's audience is kept for their reinstatement
AUDIENCES = {"public": 0, "followers": FOLLOWERS_ONLY, "nobody": NOBODY}

HEADER = np.dtype(
    [(name, "<i8") for name in ("key", "author", "original")]
    + [(name, "<f8") for name in ("created", "expires", "lat", "lon", "quality")]
    + [("length", "<u4"), ("labels", "<u2"), ("tags", "<u2"), ("state", "<u2"), ("numbers", "<u2")]
    + [("embedding_length", "<u4")]
)
AUTHOR_KEY_SLICE = slice(8, 16)
CREATED_SLICE = slice(24, 32)
_ORIGINAL_KEY_SLICE = slice(16, 24)
_HEADER_STRUCT = struct.Struct("<3q5dIHHHHI")  # the same layout as HEADER
_LENGTHS_STRUCT = struct.Struct("<64xIH6xI")  # HEADER's length, labels and embedding_length
_CREATED_INDEX = 3  # in the tuple of _HEADER_STRUCT
_FLAGS_INDEX = 11
_LENGTH_OFFSET = 64  # in bytes
_FLAGS_OFFSET = 72
_TEXT_FIELD_COUNT = 6
_TITLE_INDEX = 1  # among the text fields
_TEXT_INDEX = 5

to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
get_flags: Callable[[bytes], int] = itemgetter(_FLAGS_OFFSET)  # of a packed record


@dataclass(slots=True)
class ItemRecord:
    """An item's validated fields, and its flags. The field names match `Item` and are keys in exported data."""

    id: str
    flags: int = 0
    author: str | None = None
    created: float | None = None
    expires: float | None = None
    lat: float | None = None
    lon: float | None = None
    quality: float | None = None
    title: str | None = None
    original: str | None = None
    tags: Sequence[str] = ()
    attributes: dict[str, Any] = field(default_factory=dict)
    text: str | None = None
    embedding: bytes = b""  # packed

    def pack(self, key: int | None = None) -> bytes:
        """Return the packed record. `key` defaults to the item key of `id`."""
        labels = list(dict.fromkeys(map(hash_tag, self.tags))) if self.tags else []
        tag_count = len(labels)
        packed_numbers = b""
        for name, values in self.attributes.items():
            for value in values if isinstance(values, list) else [values]:
                label, packed_number = encode_attribute_value(name, format_attribute(value))
                labels.append(label)
                packed_numbers += packed_number
        text_fields = [self.author, self.title, self.original, self.tags or None, self.attributes or None, self.text]
        while text_fields and text_fields[-1] is None:
            text_fields.pop()
        packed_labels = struct.pack(f"<{len(labels)}q", *labels)
        encoded_fields = to_json(text_fields).encode()
        body = b"".join([self.id.encode(), b"\xff", encoded_fields, packed_numbers, self.embedding, packed_labels])
        numbers = (self.created, self.expires, self.lat, self.lon, self.quality)
        header = _HEADER_STRUCT.pack(
            hash_item_id(self.id) if key is None else key,
            0 if self.author is None else to_key(hash_user_id(self.author)),
            0 if self.original is None else hash_item_id(self.original),
            *[math.nan if number is None else number for number in numbers],
            _HEADER_STRUCT.size + len(body),
            len(labels),
            tag_count,
            self.flags,
            len(packed_numbers) // NUMBER.itemsize,
            len(self.embedding),
        )
        return header + body

    @classmethod
    def unpack(cls, packed: bytes) -> ItemRecord:
        """Return the record that `packed` encodes."""
        header = _HEADER_STRUCT.unpack_from(packed)
        _, _, _, *numbers, byte_count, label_count, _, flags, number_count, embedding_length = header
        embedding_start = byte_count - 8 * label_count - embedding_length
        text_stop = embedding_start - NUMBER.itemsize * number_count
        item_id, _, encoded_fields = packed[_HEADER_STRUCT.size : text_stop].partition(b"\xff")
        text_fields = json.loads(encoded_fields)
        text_fields += [None] * (_TEXT_FIELD_COUNT - len(text_fields))
        author, title, original, tags, attributes, text = text_fields
        created, expires, lat, lon, quality = (None if math.isnan(number) else number for number in numbers)
        return cls(
            id=item_id.decode(),
            flags=flags,
            author=author,
            created=created,
            expires=expires,
            lat=lat,
            lon=lon,
            quality=quality,
            title=title,
            original=original,
            tags=tags or (),
            attributes=attributes or {},
            text=text,
            embedding=packed[embedding_start : embedding_start + embedding_length],
        )

    def to_item(self) -> Item:
        """Return the public `Item` with these fields, except a generated embedding."""
        item = Item(*[getattr(self, name) for name in Item.__slots__])
        item.tags = tuple(self.tags)
        item.attributes = self.attributes or None
        item.embedding = unpack_embedding(self.embedding) if self.has_supplied_embedding else None
        return item

    @property
    def has_supplied_embedding(self) -> bool:
        return bool(self.embedding) and not get_header(self.embedding).is_generated


def get_id(packed: bytes) -> str:
    """Return the id of a packed record."""
    return get_ids([packed])[0]


def get_ids(records: Iterable[bytes]) -> list[str]:
    """Return the id of each packed record."""
    start = _HEADER_STRUCT.size
    return [packed[start : packed.index(0xFF, start)].decode() for packed in records]


def get_key(packed: bytes) -> int:
    """Return the item key of a packed record, or the author key of an audience record."""
    return to_key(packed)


def get_created(packed: bytes) -> float:
    """Return the creation time in Unix seconds, or NaN if the record has none."""
    created: float = _HEADER_STRUCT.unpack_from(packed)[_CREATED_INDEX]
    return created


def get_original_key(packed: bytes) -> int:
    """Return the item key of the record's `original`, or 0 if it has none."""
    return to_key(packed[_ORIGINAL_KEY_SLICE])


def get_embedding(packed: bytes) -> bytes:
    """Return the packed embedding of a packed record, or b""."""
    byte_count, label_count, embedding_length = _LENGTHS_STRUCT.unpack_from(packed)
    stop = byte_count - 8 * label_count
    return packed[stop - embedding_length : stop]


def update_header(packed: bytes, flags: int | None = None, created: float | None = None) -> bytes:
    """Return a copy of `packed` with `flags` and `created` replaced. None keeps the present value."""
    header = list(_HEADER_STRUCT.unpack_from(packed))
    if flags is not None:
        header[_FLAGS_INDEX] = flags
    if created is not None:
        header[_CREATED_INDEX] = created
    return _HEADER_STRUCT.pack(*header) + packed[_HEADER_STRUCT.size :]


def is_added(packed: bytes) -> bool:
    """Return whether `packed`, which may be empty, is of an item that was added and has not been erased."""
    return bool(packed) and get_flags(packed) & (ADDED | ERASED) == ADDED


def make_tombstone(packed: bytes) -> bytes:
    """Return the record that replaces an item of a forgotten author. It has the item's id and no other field."""
    return ItemRecord(id=get_id(packed), flags=ADDED | ERASED | REMOVED).pack()


def check_same_id(packed: bytes, item_id: str) -> None:
    """Raise InputError if `packed`, the record under the key of `item_id`, exists and has another id."""
    if packed and get_id(packed) != item_id:
        raise InputError(f"the item ids {item_id!r} and {get_id(packed)!r} have the same 64-bit hash; rename the first")


def unpack_columns(records: Sequence[bytes]) -> tuple[Records, Keys]:
    """Return the headers of `records` as one array of HEADER, and their concatenated label keys."""
    headers = np.frombuffer(b"".join([record[: _HEADER_STRUCT.size] for record in records]), HEADER)
    label_counts = headers["labels"].tolist()
    labels = [record[-8 * count :] for record, count in zip(records, label_counts, strict=True) if count]
    return headers, unpack_int64(b"".join(labels))


def unpack_numbers(records: Sequence[bytes], headers: Records) -> Records:
    """Return the concatenated NUMBER entries of `records`, whose `headers` are from `unpack_columns`."""
    indices = np.flatnonzero(headers["numbers"])
    stops = _get_number_stops(headers[indices])
    starts = stops - NUMBER.itemsize * headers["numbers"][indices]
    ranges = zip(indices.tolist(), starts.tolist(), stops.tolist(), strict=True)
    return np.frombuffer(b"".join([records[index][start:stop] for index, start, stop in ranges]), NUMBER)


def unpack_texts(records: Sequence[bytes]) -> list[str]:
    """Return two strings for each record, its title and its text, which are empty if it has none."""
    headers, _ = unpack_columns(records)
    stops = _get_number_stops(headers) - NUMBER.itemsize * headers["numbers"]
    encoded_lists = [
        packed[packed.index(0xFF, _HEADER_STRUCT.size) + 1 : stop]
        for packed, stop in zip(records, stops.tolist(), strict=True)
    ]
    return [
        (index < len(text_fields) and text_fields[index]) or ""
        for text_fields in json.loads(b"[%s]" % b",".join(encoded_lists))
        for index in (_TITLE_INDEX, _TEXT_INDEX)
    ]


def _get_number_stops(headers: Records) -> Offsets:
    """Return the byte offset at which each record's NUMBER entries end."""
    stops: Offsets = headers["length"].astype(np.int64) - 8 * headers["labels"] - headers["embedding_length"]
    return stops


def split_records(payload: bytes) -> list[bytes]:
    """Return the packed records that are concatenated in `payload`."""
    records = []
    start = 0
    while start < len(payload):
        stop = start + int.from_bytes(payload[start + _LENGTH_OFFSET : start + _LENGTH_OFFSET + 4], "little")
        records.append(payload[start:stop])
        start = stop
    return records
