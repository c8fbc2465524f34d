"""Near-duplicate detection: a MinHash signature of the consecutive word pairs in each item's title and text.

Each byte of two signatures is equal with a probability of about the Jaccard index of the two sets of pairs. A byte is
never 0, so a signature of zeros marks an item with too little text to compare.
"""

from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from feedloom.kernels.hash_table import GOLDEN_RATIO_64, mix_bits
from feedloom.kernels.jit import inline_kernel

Signatures = NDArray[np.uint8]  # shape (item count, SIGNATURE_LENGTH)

SIGNATURE_LENGTH = 32
TEXT_SIGNATURES = types.Array(types.uint8, 2, "C", readonly=True)
NO_SIGNATURES: Signatures = np.zeros((0, SIGNATURE_LENGTH), np.uint8)
_MIN_EQUAL_BYTES = 29  # a Jaccard index of about 0.9
_MIN_WORD_COUNT = 6  # shorter titles, such as "Photo of the day", recur on unrelated items
_MAX_HASH = (1 << 32) - 1
_MULTIPLIERS = np.array([pow(0x9E3779B1, 1009 * i + 1, 1 << 32) for i in range(SIGNATURE_LENGTH)], np.uint32)  # odd


@inline_kernel
def write_signature(words: Any, minima: Any, signature: Any) -> None:
    """Write the signature of the word hashes `words`, unless they are too few. `minima` is a uint32 workspace."""
    if len(words) < _MIN_WORD_COUNT:
        return
    for i in range(SIGNATURE_LENGTH):
        minima[i] = _MAX_HASH
    for position in range(1, len(words)):
        pair_hash = np.uint32(mix_bits(words[position - 1] * GOLDEN_RATIO_64 + mix_bits(words[position])))
        for i in range(SIGNATURE_LENGTH):
            minima[i] = min(minima[i], np.uint32(pair_hash * _MULTIPLIERS[i]))
    for i in range(SIGNATURE_LENGTH):
        signature[i] = 1 + minima[i] % np.uint32(255)


@inline_kernel
def is_near_duplicate(signatures: Any, row: Any, other_row: Any) -> Any:
    """Return whether two non-negative rows have nearly the same title and text. `signatures` may be empty."""
    if max(row, other_row) >= len(signatures) or signatures[row, 0] == 0:
        return False
    equal_count = 0
    for i in range(SIGNATURE_LENGTH):
        equal_count += signatures[np.uint32(row), i] == signatures[np.uint32(other_row), i]
    return equal_count >= _MIN_EQUAL_BYTES
