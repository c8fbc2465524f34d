"""Pagination cursors: client-held scroll state, for requests that the exposure filter does not paginate."""

import base64
import binascii
import math
import struct
import zlib

import numpy as np

from feedloom.components.request import Request
from feedloom.errors import InputError, format_value
from feedloom.kernels.arrays import unpack_int64
from feedloom.kernels.types import NO_KEYS, Keys

MAX_ITEMS = 10_000
MAX_REJECTED_ITEMS = 40_000
MAX_LENGTH = 11 * (MAX_ITEMS + MAX_REJECTED_ITEMS)  # characters
_SEPARATOR = bytes(8)  # the key 0, which no item has, precedes the rejected keys
_HEADER = struct.Struct("<Idq")  # CRC-32; the creation time and key that bound a chronological scroll


def encode_cursor(before: tuple[float, int], shown: Keys, rejected: Keys = NO_KEYS) -> str | None:
    """Return a URL-safe cursor, or None, which ends the scroll, if `shown` or `rejected` exceeds its limit."""
    if len(shown) > MAX_ITEMS or len(rejected) > MAX_REJECTED_ITEMS:
        return None
    body = _HEADER.pack(0, *before)[4:] + shown.tobytes()
    if len(rejected):
        body += _SEPARATOR + rejected.tobytes()
    return base64.urlsafe_b64encode(zlib.crc32(body).to_bytes(4, "little") + body).decode().rstrip("=")


def apply_cursor(request: Request, cursor: object) -> None:
    """Decode `cursor` into the `before`, `shown` and `rejected` fields of `request`."""
    try:
        if not isinstance(cursor, str) or len(cursor) >= MAX_LENGTH:
            raise ValueError
        packed = base64.urlsafe_b64decode(cursor + "==")
        checksum, created, key = _HEADER.unpack_from(packed)
        if checksum != zlib.crc32(packed[4:]) or math.isnan(created):
            raise ValueError
        keys = unpack_int64(packed[_HEADER.size :])
    except ValueError, binascii.Error, struct.error:
        raise InputError(f"cursor is not one that a page gave: {format_value(cursor, 40)}") from None
    request.before = created, key
    if len(separators := np.flatnonzero(keys == 0)):
        request.shown = keys[: separators[0]]
        request.rejected = keys[separators[0] + 1 :]
    else:
        request.shown = keys
