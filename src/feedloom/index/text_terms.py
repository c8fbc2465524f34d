"""The tokenizer: converts packed item records to weighted terms and MinHash signatures, with no Python call per item.

A term is a non-zero 32-bit hash. Its weight is BM25F's saturated frequency. Field lengths are compared with fixed
typical lengths instead of the catalogue's averages, so an item's weights depend on that item alone.
"""

from collections.abc import Iterable, Sequence
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numpy.typing import NDArray

from feedloom.index.text_signatures import NO_SIGNATURES, SIGNATURE_LENGTH, Signatures, write_signature
from feedloom.index.text_symbols import (
    BLOCK_COUNT,
    CLASS_BITS,
    CLASS_MASK,
    DIGIT,
    IDEOGRAPH,
    LETTER,
    MARK,
    SYLLABLE,
    SYMBOL_TABLE,
    SymbolTable,
    decode_symbols,
    load_blocks,
    symbol_table,
)
from feedloom.kernels.hash_table import GOLDEN_RATIO_64, compute_slot_count, find_or_insert, mix_bits
from feedloom.kernels.jit import compile_kernel, inline_kernel
from feedloom.kernels.types import BOOL, BYTES, INT32_ARRAY, Counts, Mask
from feedloom.storage.item_records import HEADER

Terms = NDArray[np.int32]
TermWeights = NDArray[np.uint8]  # from 1 to MAX_WEIGHT

WEIGHT_BITS = 6
MAX_WEIGHT = (1 << WEIGHT_BITS) - 1
_SATURATION = 1.2  # BM25's k1
_LENGTH_NORMALISATION = 0.5  # BM25's b
_STEM_LENGTH = 6  # letters
_LONG_WORD_FREQUENCY = 0.55  # of a longer word and of its stem: after saturation, the two match like one short word
_BATCH_SIZE = 1024
_HEADER_SIZE = HEADER.itemsize

# Indices in a packed record's JSON list:
_TITLE = 1
_TAGS = 3
_TEXT = 5
_FIELDS = ((_TITLE, 1.0, 8.0), (_TEXT, 0.5, 50.0), (_TAGS, 1.0, 4.0))  # index, weight, and typical word count
_QUOTE, _BACKSLASH, _COMMA, _NULL_INITIAL, _PLURAL_SUFFIX = b'"\\,ns'
_OPEN_LIST, _CLOSE_LIST, _OPEN_OBJECT, _CLOSE_OBJECT = b"[]{}"
_TOKEN_DTYPE = np.dtype([("hash", "i8"), ("frequency", "f8")])


class TokenizedItems(NamedTuple):
    """Each item's distinct terms, in order of first occurrence."""

    term_counts: Counts  # int32, by item
    terms: Terms  # of all items, concatenated
    weights: TermWeights  # parallel to `terms`
    signatures: Signatures  # by item


_NO_ITEMS = TokenizedItems(np.zeros(0, np.int32), np.zeros(0, np.int32), np.zeros(0, np.uint8), NO_SIGNATURES)


def contains_text(records: Sequence[bytes]) -> bool:
    """Return whether the title or text of any packed record has a term. It tokenizes no tags of the others."""
    return any(len(_tokenize_batch(batch, requires_text=True).terms) for batch in batched(records, _BATCH_SIZE))


def tokenize_records(records: Iterable[bytes]) -> TokenizedItems:
    """Return the terms of the title, text and tags of each packed record. A record may be empty."""
    results = [_tokenize_batch(batch, requires_text=False) for batch in batched(records, _BATCH_SIZE)]
    if len(results) == 1:
        return results[0]
    return TokenizedItems(*map(np.concatenate, zip(_NO_ITEMS, *results, strict=True)))


def _tokenize_batch(records: Sequence[bytes], requires_text: bool) -> TokenizedItems:
    payload = b"".join(records)
    lengths = np.fromiter(map(len, records), np.int32, len(records))
    while True:
        is_missing = np.zeros(BLOCK_COUNT, bool)
        term_counts, terms, weights, signatures = _tokenize_payload(
            payload, lengths, symbol_table, is_missing, requires_text
        )
        if not is_missing.any():
            return TokenizedItems(term_counts, terms.copy(), weights.copy(), signatures)  # frees the unused capacity
        load_blocks(is_missing)


@inline_kernel
def _locate_fields(record: Any, bounds: Any) -> None:
    """Set `bounds[i]` to the start and stop of element i of the record's JSON list, or to 0 if it is null or absent."""
    for field in range(len(bounds)):
        bounds[field, 0] = 0
        bounds[field, 1] = 0
    offset = _HEADER_SIZE
    while offset < len(record) and record[offset] != 0xFF:
        offset += 1
    start = offset + 2
    offset = start
    field = 0
    depth = 0
    while offset < len(record) and depth >= 0 and field < len(bounds):
        byte = record[offset]
        if byte == _QUOTE:
            offset += 1
            while record[offset] != _QUOTE:
                offset += 1 + (record[offset] == _BACKSLASH)
        depth += (byte == _OPEN_LIST) + (byte == _OPEN_OBJECT) - (byte == _CLOSE_LIST) - (byte == _CLOSE_OBJECT)
        if depth < 0 or (depth == 0 and byte == _COMMA):
            if record[start] != _NULL_INITIAL:
                bounds[field, 0] = start
                bounds[field, 1] = offset
            field += 1
            start = offset + 1
        offset += 1


@inline_kernel
def _hash_symbols(symbols: Any, start: Any, stop: Any) -> Any:
    value = 0
    for i in range(start, stop):
        value = (value ^ value >> 29 ^ symbols[i]) * GOLDEN_RATIO_64
    return value


@inline_kernel
def _append_token(tokens: Any, token_count: Any, token_hash: Any, frequency: Any) -> Any:
    tokens[token_count].hash = token_hash
    tokens[token_count].frequency = frequency
    return token_count + 1


@inline_kernel
def _append_word(tokens: Any, token_count: Any, symbols: Any, start: Any, stop: Any, has_digit: Any) -> Any:
    """Append the word without a plural "s" and, if it is long and has no digit, its prefix as a stem."""
    if not has_digit and stop - start > 3 and symbols[stop - 1] >> CLASS_BITS == _PLURAL_SUFFIX:
        stop -= 1
    if has_digit or stop - start <= _STEM_LENGTH:
        return _append_token(tokens, token_count, _hash_symbols(symbols, start, stop), 1.0)
    token_count = _append_token(tokens, token_count, _hash_symbols(symbols, start, stop), _LONG_WORD_FREQUENCY)
    return _append_token(tokens, token_count, _hash_symbols(symbols, start, start + _STEM_LENGTH), _LONG_WORD_FREQUENCY)


@inline_kernel
def _split_symbols(symbols: Any, tokens: Any, words: Any) -> Any:
    """Write the tokens of `symbols`, and the hash of each word. Returns the numbers of both.

    In a script without spaces, each character is a word. Its tokens are the pairs of adjacent characters, and each
    character that is an ideograph or has no neighbour.
    """
    token_count = 0
    word_count = 0
    previous_start = -1  # of the preceding character, if it is of a script without spaces
    stop = 0
    while stop < len(symbols):
        start = stop
        first_class = symbols[start] & CLASS_MASK
        is_spaced = first_class in (LETTER, DIGIT)
        stop += 1
        if not is_spaced and first_class not in (SYLLABLE, IDEOGRAPH):
            previous_start = -1
            continue
        has_digit = first_class == DIGIT
        next_class = 0
        while stop < len(symbols):
            next_class = symbols[stop] & CLASS_MASK
            if next_class != MARK and not (is_spaced and next_class in (LETTER, DIGIT)):
                break
            has_digit |= next_class == DIGIT
            stop += 1
        words[word_count] = _hash_symbols(symbols, start, stop)
        if is_spaced:
            token_count = _append_word(tokens, token_count, symbols, start, stop, has_digit)
        else:
            if previous_start >= 0:
                token_count = _append_token(tokens, token_count, _hash_symbols(symbols, previous_start, stop), 1.0)
            if first_class == IDEOGRAPH or (previous_start < 0 and next_class not in (SYLLABLE, IDEOGRAPH)):
                token_count = _append_token(tokens, token_count, words[word_count], 1.0)
        word_count += 1
        previous_start = -1 if is_spaced else start
    return token_count, word_count


@inline_kernel
def _weigh_terms(tokens: Any, term_set: Any, frequencies: Any, terms: Any, weights: Any) -> Any:
    """Write the distinct terms of `tokens` and their weights, and return their number. The other two are workspaces."""
    for slot in range(len(term_set)):
        term_set[slot] = 0
    term_count = 0
    for token in tokens:
        term = np.int32(mix_bits(token.hash))
        position = find_or_insert(term_set, terms, term_count, np.int32(term + (term == 0)))
        if position == term_count:
            frequencies[position] = 0.0
            term_count += 1
        frequencies[position] += token.frequency
    for i in range(term_count):
        weights[i] = np.ceil(MAX_WEIGHT * frequencies[i] / (frequencies[i] + _SATURATION))
    return term_count


@compile_kernel(BYTES, INT32_ARRAY, SYMBOL_TABLE, types.boolean[::1], BOOL)
def _tokenize_payload(
    payload: bytes, lengths: Counts, table: SymbolTable, is_missing: Mask, requires_text: bool
) -> tuple[Counts, Terms, TermWeights, Signatures]:
    """Return the fields of `TokenizedItems` for concatenated records. They are invalid if `is_missing` is set.

    With `requires_text`, an item with neither title nor text gets no terms.
    """
    data = np.frombuffer(payload, np.uint8)
    max_length = 0
    for length in lengths:
        max_length = max(max_length, length)
    # A byte yields at most two symbols, and a symbol at most two tokens.
    symbols = np.empty(2 * max_length, np.int32)
    words = np.empty(2 * max_length, np.int64)
    tokens = np.empty(4 * max_length, _TOKEN_DTYPE)
    frequencies = np.empty(len(tokens))
    term_set = np.empty(compute_slot_count(len(tokens)), np.int32)
    bounds = np.empty((_TEXT + 1, 2), np.int64)
    term_counts = np.zeros(len(lengths), np.int32)
    terms = np.empty(4 * len(data), np.int32)
    weights = np.empty(len(terms), np.uint8)
    signatures = np.zeros((len(lengths), SIGNATURE_LENGTH), np.uint8)
    minima = np.empty(SIGNATURE_LENGTH, np.uint32)
    offset = 0
    total_count = 0
    for item, length in enumerate(lengths):
        record = data[offset : offset + length]
        offset += length
        _locate_fields(record, bounds)
        token_count = 0
        word_count = 0
        for field, weight, typical_length in _FIELDS:
            if field == _TAGS:
                if requires_text and not token_count:
                    break
                write_signature(words[:word_count], minima, signatures[item])
            symbol_count = decode_symbols(record[bounds[field, 0] : bounds[field, 1]], table, is_missing, symbols)
            added_tokens, added_words = _split_symbols(symbols[:symbol_count], tokens[token_count:], words[word_count:])
            scale = weight / (1 - _LENGTH_NORMALISATION + _LENGTH_NORMALISATION * added_words / typical_length)
            for i in range(token_count, token_count + added_tokens):
                tokens[i].frequency *= scale
            token_count += added_tokens
            word_count += added_words
        slots = term_set[: compute_slot_count(token_count)]
        term_count = _weigh_terms(tokens[:token_count], slots, frequencies, terms[total_count:], weights[total_count:])
        term_counts[item] = term_count
        total_count += term_count
    return term_counts, terms[:total_count], weights[:total_count], signatures
