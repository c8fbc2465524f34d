"""The binary encoding of an embedding: a 9-byte header, then the unit vector in 16-bit fixed point.

A component's error is at most 1 / 65534 of the vector's norm, and the dot product of two codes fits in 32 bits.
"""

import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from feedloom.errors import InputError, format_value
from feedloom.records import MAX_DIMENSION, MAX_NORM, MIN_NORM

Checksums = NDArray[np.uint32]  # of packed embeddings; 0 means no embedding

CODE_SCALE = 32767  # the code of the component 1.0
CODE_DTYPE = np.dtype("<i2")
_HEADER_STRUCT = struct.Struct("<I?f")
HEADER_BYTES = _HEADER_STRUCT.size
_DECODED_DIGITS = 6  # significant digits, relative to the norm


class EmbeddingHeader(NamedTuple):
    space_version: int  # of the `EmbeddingSpace` that the vector belongs to
    is_generated: bool  # whether a model computed it from the item's text
    norm: float


def pack_embedding(values: object, space_version: int = 0, is_generated: bool = False) -> bytes:
    """Validate and encode a sequence of numbers. Raises an InputError that starts with "embedding"."""
    vector = _parse_vector(values)
    with np.errstate(all="ignore"):
        norm = math.sqrt(vector @ vector)
    if not MIN_NORM <= norm <= MAX_NORM:
        raise InputError(_describe_invalid_norm(vector))
    codes = np.rint(vector * (CODE_SCALE / norm)).astype(CODE_DTYPE)
    return _HEADER_STRUCT.pack(space_version, is_generated, norm) + codes.tobytes()


def unpack_embedding(packed: bytes) -> list[float]:
    """Return the vector at its original scale."""
    codes = np.frombuffer(packed, CODE_DTYPE, offset=HEADER_BYTES).astype(np.float64)
    norm = get_header(packed).norm
    vector = codes * (norm / math.sqrt(codes @ codes))
    values: list[float] = vector.round(_DECODED_DIGITS - math.floor(math.log10(norm))).tolist()
    return values


def get_header(packed: bytes) -> EmbeddingHeader:
    return EmbeddingHeader(*_HEADER_STRUCT.unpack_from(packed))


def get_dimension(packed: bytes) -> int:
    return (len(packed) - HEADER_BYTES) // CODE_DTYPE.itemsize


def set_space_version(packed: bytes, space_version: int) -> bytes:
    """Return a copy of `packed` that belongs to the space with `space_version`."""
    return space_version.to_bytes(4, "little") + packed[4:]


def stack_codes(embeddings: Sequence[bytes]) -> NDArray[np.int16]:
    """Return the codes of packed `embeddings` of one dimension, with shape (len(embeddings), dimension)."""
    codes = b"".join([packed[HEADER_BYTES:] for packed in embeddings])
    return np.frombuffer(codes, CODE_DTYPE).reshape(len(embeddings), -1)


def select_latest_space(
    embeddings: list[bytes], min_space: tuple[int, int] = (0, 0)
) -> tuple[tuple[int, int], list[bytes]]:
    """Return the latest (space version, dimension), and the packed `embeddings` with b"" for those of other spaces."""
    samples = {(packed[:4], len(packed)): packed for packed in embeddings if packed}  # one for each space
    spaces = {key: (get_header(packed).space_version, get_dimension(packed)) for key, packed in samples.items()}
    latest_space = max([min_space, *spaces.values()])
    if any(space != latest_space for space in spaces.values()):
        embeddings = [packed if spaces.get((packed[:4], len(packed))) == latest_space else b"" for packed in embeddings]
    return latest_space, embeddings


def compute_checksums(embeddings: Sequence[bytes]) -> Checksums:
    """Return a checksum for each of the packed `embeddings`. It covers the space version."""
    return np.array([crc32(packed) or 1 if packed else 0 for packed in embeddings], np.uint32)


def _parse_vector(values: Any) -> NDArray[np.float64]:
    is_sequence = hasattr(values, "__len__") and hasattr(values, "__getitem__") and not isinstance(values, (str, bytes))
    try:
        if is_sequence and not 0 < len(values) <= MAX_DIMENSION:
            raise InputError(f"embedding has {len(values)} values; it must have between 1 and {MAX_DIMENSION}")
        vector = np.asarray(values if is_sequence else None)
    except TypeError, ValueError:  # ragged lists, or an array with no axes
        vector = np.empty(())
    if vector.ndim != 1 or vector.dtype.kind not in "fiu":
        raise InputError(f"embedding must be a flat sequence of numbers, not {format_value(values)}")
    return vector.astype(np.float64, copy=False)


def _describe_invalid_norm(vector: NDArray[np.float64]) -> str:
    if len(indices := np.flatnonzero(~np.isfinite(vector))):
        return f"embedding[{indices[0]}] must be a finite number, not {vector[indices[0]]}"
    if not vector.any():
        return "embedding is all zeros, so it has no direction; pass None instead"
    return f"embedding must have a norm between {MIN_NORM:.2g} and {MAX_NORM:.2g}"
