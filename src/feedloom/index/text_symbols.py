"""Decodes UTF-8 JSON text into symbols: case-folded, compatibility-decomposed code points, each with its class.

The table of symbols is filled one Unicode block at a time, when a text first uses that block.
"""

import unicodedata
from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from feedloom.kernels.jit import inline_kernel
from feedloom.kernels.types import Mask

SymbolTable = NDArray[np.int32]  # shape (code point count, MAX_SYMBOLS), padded with 0; all 0 in an unloaded block

# A symbol is `code_point << CLASS_BITS | class`.
SEPARATOR = 1
LETTER = 2
DIGIT = 3
SYLLABLE = 4  # of a script that has no spaces between words
IDEOGRAPH = 5
MARK = 6  # part of the preceding character
IGNORED = 7
CLASS_BITS = 3
CLASS_MASK = (1 << CLASS_BITS) - 1

MAX_SYMBOLS = 4  # for one code point; a longer decomposition is truncated
SYMBOL_TABLE = types.int32[:, ::1]
BLOCK_COUNT = 0x1100
_BLOCK_BITS = 8
_BACKSLASH = ord("\\")
_UNICODE_ESCAPE = ord("u")
_SPACE = ord(" ")

_IGNORED_MARKS = (  # accents, Hebrew and Arabic vowel points, and variation selectors
    range(0x300, 0x370),
    range(0x591, 0x5C8),
    range(0x64B, 0x660),
    range(0xFE00, 0xFE10),
    range(0xE0100, 0xE01F0),
)
_SYLLABLES = (  # Thai and Lao, Myanmar, Hangul initials, Khmer, and kana
    range(0xE00, 0xF00),
    range(0x1000, 0x10A0),
    range(0x1100, 0x1160),
    range(0x1780, 0x1800),
    range(0x3040, 0x3200),
)
_IDEOGRAPHS = (range(0x3005, 0x3008), range(0x3400, 0xA000), range(0xF900, 0xFB00), range(0x20000, 0x40000))
_HANGUL_VOWELS_AND_FINALS = range(0x1160, 0x1200)
_ZERO_WIDTH_SPACE = 0x200B

symbol_table: SymbolTable = np.zeros((BLOCK_COUNT << _BLOCK_BITS, MAX_SYMBOLS), np.int32)  # untouched pages are free


def load_blocks(is_missing: Mask) -> None:
    """Fill the blocks of `symbol_table` for which `is_missing` is true. Concurrent calls write equal values."""
    for block in np.flatnonzero(is_missing).tolist():
        code_points = range(block << _BLOCK_BITS, (block + 1) << _BLOCK_BITS)
        symbol_table[code_points.start : code_points.stop] = np.array(list(map(_list_symbols, code_points)), np.int32)


def _list_symbols(code_point: int) -> list[int]:
    """Return the row of `symbol_table` for `code_point`."""
    folded = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", chr(code_point)).casefold())
    symbols = [ord(character) << CLASS_BITS | _classify_character(character) for character in folded]
    return (symbols + [0] * MAX_SYMBOLS)[:MAX_SYMBOLS]


def _classify_character(character: str) -> int:
    code_point = ord(character)
    category = unicodedata.category(character)
    if category == "Cf":  # such as a soft hyphen or a joiner
        return SEPARATOR if code_point == _ZERO_WIDTH_SPACE else IGNORED
    if category[0] == "M" or code_point in _HANGUL_VOWELS_AND_FINALS:
        return IGNORED if any(code_point in marks for marks in _IGNORED_MARKS) else MARK
    if category[0] not in "LN":
        return SEPARATOR
    if any(code_point in ideographs for ideographs in _IDEOGRAPHS):
        return IDEOGRAPH
    if category[0] == "N":
        return DIGIT
    return SYLLABLE if any(code_point in syllables for syllables in _SYLLABLES) else LETTER


@inline_kernel
def decode_symbols(encoded: Any, table: Any, is_missing: Any, symbols: Any) -> Any:
    """Write the symbols of the JSON bytes `encoded` to `symbols`, and return their number.

    `symbols` needs two elements for each byte. A character in an unloaded block sets that block's `is_missing`.
    """
    symbol_count = 0
    offset = 0
    while offset < len(encoded):
        code_point = np.int64(encoded[offset])
        offset += 1
        if code_point == _BACKSLASH:  # JSON escapes only quotes, backslashes and control characters
            offset += 5 if encoded[offset] == _UNICODE_ESCAPE else 1
            code_point = np.int64(_SPACE)
        elif code_point >= 0x80:
            continuation_count = 1 + (code_point >= 0xE0) + (code_point >= 0xF0)
            code_point &= 0x3F >> continuation_count
            for _ in range(continuation_count):
                code_point = code_point << 6 | encoded[offset] & 0x3F
                offset += 1
        if table[code_point, 0] == 0:
            is_missing[code_point >> _BLOCK_BITS] = True
        for i in range(MAX_SYMBOLS):
            symbol = table[code_point, i]
            if symbol == 0:
                break
            symbols[symbol_count] = symbol
            symbol_count += symbol & CLASS_MASK != IGNORED
    return symbol_count
