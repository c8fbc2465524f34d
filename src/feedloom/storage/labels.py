"""Labels: the keys of tags and attribute values, by which items are indexed and filtered."""

import struct
from collections.abc import Iterable
from functools import lru_cache
from hashlib import blake2b

import numpy as np

from feedloom.records import Attribute, convert_to_number, format_attribute
from feedloom.storage.keys import to_key

# A numeric attribute value: the key of its label, the key of its attribute, and the number.
NUMBER = np.dtype([("label", "<i8"), ("attribute", "<i8"), ("value", "<f8")])
_NUMBER_STRUCT = struct.Struct("<qqd")
_CACHE_SIZE = 1 << 14


def _hash_label(attribute: str, text: str) -> int:
    return to_key(blake2b(attribute.encode() + b"\xff" + text.encode(), digest_size=8).digest())


@lru_cache(maxsize=_CACHE_SIZE)
def hash_tag(tag: str) -> int:
    """Return the label key of `tag`, which is equal for tags that differ only in case."""
    return _hash_label("", tag.casefold())


@lru_cache(maxsize=_CACHE_SIZE)
def hash_attribute_name(name: str) -> int:
    """Return the key of the attribute `name`. No label has this key, because values are not empty."""
    return _hash_label(name, "")


@lru_cache(maxsize=_CACHE_SIZE)
def encode_attribute_value(name: str, text: str) -> tuple[int, bytes]:
    """Return the label key of a value's `text`, and its packed NUMBER, which is empty unless it is a number."""
    key = _hash_label(name, text)
    number = convert_to_number(text)
    return key, b"" if number is None else _NUMBER_STRUCT.pack(key, hash_attribute_name(name), number)


def hash_attribute_values(name: str, values: Iterable[Attribute]) -> list[int]:
    """Return the label keys of the attribute `name`. Values compare as text: `7` equals "7", and `True` "true"."""
    return [encode_attribute_value(name, format_attribute(value))[0] for value in values]
