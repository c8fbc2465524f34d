"""Named numpy arrays as a sequence of chunks: consecutive NPY records, without pickles. The first holds the names."""

from collections.abc import Mapping, Sequence
from io import BytesIO
from typing import Any

import numpy as np
from numpy.typing import NDArray

Arrays = Mapping[str, NDArray[Any]]
CHUNK_BYTES = 1 << 19


def encode_arrays(arrays: Arrays) -> list[bytes]:
    """Return chunks of at most CHUNK_BYTES each."""
    buffer = BytesIO()
    for array in (np.array(list(arrays), str), *arrays.values()):
        np.save(buffer, array, allow_pickle=False)
    chunks = []
    for start in reversed(range(0, buffer.tell(), CHUNK_BYTES)):  # from the end, so that the buffer shrinks
        buffer.seek(start)
        chunks.append(buffer.read())
        buffer.truncate(start)
    return chunks[::-1]


def decode_arrays(chunks: Sequence[bytes]) -> Arrays:
    """Return the arrays in `chunks`. Raises ValueError if a chunk is empty, which means that Redis lost it."""
    if not all(chunks):
        raise ValueError(f"Redis lacks {chunks.count(b'')} of {len(chunks)} array chunks; run a build")
    buffer = BytesIO(b"".join(chunks))
    return {name: np.load(buffer, allow_pickle=False) for name in np.load(buffer, allow_pickle=False).tolist()}
