"""Splits text into tokens for exact, case-insensitive matching of words and phrases.

A token is a run of letters and digits, one symbol or emoji, or one character of a script whose words are not delimited
by spaces. Combining marks belong to the preceding token. A phrase matches wherever its tokens are consecutive.
"""

import sys
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from feedloom.kernels.hash_table import mix_bits
from feedloom.kernels.jit import compile_kernel, make_array_type
from feedloom.kernels.types import Offsets

Tokens = NDArray[np.int32]  # non-zero 32-bit hashes; END_TOKEN ends each text

END_TOKEN = 0
_UNCLASSIFIED, _SEPARATOR, _LETTER, _STANDALONE, _MARK, _IGNORED = range(6)
# Korean has spaces, but attaches particles to its words.
_UNSPACED_NAME_PREFIXES = (
    "BALINESE", "BOPOMOFO", "CJK", "HANGUL", "HIRAGANA", "IDEOGRAPHIC", "JAVANESE", "KATAKANA", "KHMER", "LAO",
    "MYANMAR", "NEW TAI", "TAI ", "THAI", "TIBETAN", "YI ",
)  # fmt: skip
_ZERO_WIDTH_SPACE = "\u200b"
_classes = np.zeros(sys.maxunicode + 1, np.uint8)  # by code point, filled on first use


def tokenize_texts(texts: Sequence[str]) -> tuple[Tokens, Offsets]:
    """Return the concatenated tokens of `texts`, and `len(texts) + 1` offsets into them."""
    joined = "\0".join([text.replace("\0", " ") for text in texts]) + "\0" if texts else ""
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKD", joined).casefold())
    code_points = np.frombuffer(folded.encode("utf-32-le"), np.uint32)
    tokens, offsets, is_complete = _split_tokens(code_points, _classes)
    if not is_complete:
        for code_point in np.unique(code_points[_classes[code_points] == _UNCLASSIFIED]).tolist():
            _classes[code_point] = _classify_character(chr(code_point))
        tokens, offsets, _ = _split_tokens(code_points, _classes)
    return tokens, offsets


def _classify_character(character: str) -> int:
    category = unicodedata.category(character)
    name = unicodedata.name(character, "")
    if name.startswith("VARIATION SELECTOR") or (category == "Cf" and character != _ZERO_WIDTH_SPACE):
        return _IGNORED
    if category[0] == "M":
        return _MARK
    if category[0] in "LN":
        return _STANDALONE if name.startswith(_UNSPACED_NAME_PREFIXES) else _LETTER
    return _STANDALONE if category in ("Sc", "Sm", "So") else _SEPARATOR


@compile_kernel(make_array_type(types.uint32), make_array_type(types.uint8))
def _split_tokens(code_points: Any, classes: Any) -> tuple[Tokens, Offsets, bool]:
    """Tokenize texts that each end with code point 0. The last result is False if a code point is unclassified."""
    tokens = np.empty(len(code_points), np.int32)
    text_count = 0
    for code_point in code_points:
        text_count += code_point == 0
    offsets = np.zeros(text_count + 1, np.int64)
    text_count = 0
    token_count = 0
    token_class = _SEPARATOR  # of the first character of the current token
    token_hash = 0
    for code_point in code_points:
        character_class = classes[code_point]
        if character_class == _UNCLASSIFIED:
            return tokens, offsets, False
        if character_class == _IGNORED:
            continue
        if character_class != _MARK and not (character_class == _LETTER and token_class == _LETTER):
            if token_class != _SEPARATOR:
                tokens[token_count] = np.int32(token_hash) or 1
                token_count += 1
            token_class = character_class
            token_hash = 0
        token_hash = mix_bits(token_hash + code_point)
        if code_point == 0:
            tokens[token_count] = END_TOKEN
            token_count += 1
            text_count += 1
            offsets[text_count] = token_count
    return tokens[:token_count], offsets, True
