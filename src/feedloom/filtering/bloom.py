"""A scalable Bloom filter that is sliced by time.

The filter is a sequence of blocks. Each block belongs to one slice, a quarter of the window long, and is dropped when
that slice expires, so at most five slices exist. Each slice has a fifth of the error rate, and gives its block i the
fraction 4 / ((i + 4)(i + 5)) of that, a series that sums to 1. A block of m bits and k probes that holds n keys has the
false positive rate δ ≈ (1 − e^(−kn/m))^k; with the optimal k, m = −n ln δ / ln² 2.

A block is 64-bit words: the expiry in Unix milliseconds; `capacity << 32 | key_count`; `word_count << 32 |
probe_count`; and `word_count` words of bits.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numba import types

from feedloom.errors import InputError
from feedloom.kernels.arrays import copy_range
from feedloom.kernels.hash_table import GOLDEN_RATIO_64, create_hash_table, get_value, mix_bits, set_value
from feedloom.kernels.jit import compile_kernel, inline_kernel
from feedloom.kernels.types import FLOAT, INT, INT64_ARRAY, Keys, Mask, Words

SLICE_COUNT = 5
_EXPIRY, _USAGE, _SHAPE = range(3)  # the header words of a block
_HEADER_WORDS = 3
_LOW_32_BITS = (1 << 32) - 1
_MIN_BLOCK_CAPACITY = 32
_ERROR_RATE_MARGIN = 0.9  # the formula slightly underestimates the error rate of small blocks
_WRITABLE_MASK = types.boolean[::1]


@inline_kernel
def _get_key_count(words: Any, block: Any) -> Any:
    return words[block + _USAGE] & _LOW_32_BITS


@inline_kernel
def _get_capacity(words: Any, block: Any) -> Any:
    return words[block + _USAGE] >> 32


@inline_kernel
def _get_probe_count(words: Any, block: Any) -> Any:
    return words[block + _SHAPE] & _LOW_32_BITS


@inline_kernel
def _get_word_count(words: Any, block: Any) -> Any:
    return words[block + _SHAPE] >> 32


@inline_kernel
def _get_block_end(words: Any, block: Any) -> Any:
    """Return the offset of the block that follows the one at offset `block`."""
    return block + _HEADER_WORDS + _get_word_count(words, block)


@inline_kernel
def _hash_probe_pair(key: Any, pair_index: Any) -> Any:
    """Return two independent 32-bit probes. Double hashing would multiply the error rate of a small block."""
    return np.uint64(mix_bits(key + (pair_index + 1) * GOLDEN_RATIO_64))


@inline_kernel
def _compute_bit_index(bits: Any, probe_pair: Any, half: Any) -> Any:
    """Map the low (`half` is 0) or high (1) probe of `probe_pair` to a bit of `bits`."""
    probe = probe_pair >> np.uint64(32 * half) & np.uint64(_LOW_32_BITS)
    return (probe * np.uint64(len(bits) * 64)) >> np.uint64(32)


@inline_kernel
def _test_bit(bits: Any, probe_pair: Any, half: Any) -> Any:
    bit_index = _compute_bit_index(bits, probe_pair, half)
    return np.uint64(bits[bit_index >> np.uint64(6)]) >> (bit_index & np.uint64(63)) & np.uint64(1)


@inline_kernel
def _insert_key(bits: Any, probe_count: Any, key: Any) -> None:
    for probe_index in range(probe_count):
        bit_index = _compute_bit_index(bits, _hash_probe_pair(key, probe_index >> 1), probe_index & 1)
        bits[bit_index >> np.uint64(6)] |= 1 << np.int64(bit_index & np.uint64(63))


@inline_kernel
def _search_block(bits: Any, probe_count: Any, keys: Any, first_pairs: Any, candidates: Any, output: Any) -> None:
    """Set `output[i]` if the block contains `keys[i]`. `candidates` is a work buffer of the same length.

    Each probe rejects about half of the remaining keys, so a branch on it is unpredictable. Instead, each pass compacts
    the indices of the remaining keys without branching.
    """
    candidate_count = np.uint64(0)
    for i in range(len(keys)):
        candidates[candidate_count] = i
        candidate_count += _test_bit(bits, first_pairs[i], 0) & _test_bit(bits, first_pairs[i], 1)
    pair_index = 1
    while candidate_count and 2 * pair_index < probe_count:
        previous_candidates = candidates[:candidate_count]
        skip_second_probe = np.uint64(2 * pair_index + 1 == probe_count)
        candidate_count = np.uint64(0)
        for i in previous_candidates:
            probe_pair = _hash_probe_pair(keys[i], pair_index)
            candidates[candidate_count] = i
            candidate_count += _test_bit(bits, probe_pair, 0) & (_test_bit(bits, probe_pair, 1) | skip_second_probe)
        pair_index += 1
    for i in candidates[:candidate_count]:
        output[i] = True


@compile_kernel(INT64_ARRAY, INT64_ARRAY, INT, INT, _WRITABLE_MASK)
def _search_blocks(words: Words, keys: Keys, min_expiry_ms: int, max_expiry_ms: int, output: Mask) -> None:
    """Write to `output` whether each key is in a block whose expiry is in the inclusive range."""
    first_pairs = np.empty(len(keys), np.uint64)
    candidates = np.empty(len(keys), np.uint32)
    for i in range(len(keys)):
        first_pairs[i] = _hash_probe_pair(keys[i], 0)
        output[i] = False
    block = 0
    while block < len(words):
        if min_expiry_ms <= words[block + _EXPIRY] <= max_expiry_ms:
            bits = words[block + _HEADER_WORDS : _get_block_end(words, block)]
            _search_block(bits, _get_probe_count(words, block), keys, first_pairs, candidates, output)
        block = _get_block_end(words, block)


@compile_kernel(INT64_ARRAY, INT64_ARRAY, FLOAT, _WRITABLE_MASK)
def search_filter(words: Words, keys: Keys, now: float, output: Mask) -> None:
    """Write to `output` whether each key is in the filter at `now`, in Unix seconds."""
    _search_blocks(words, keys, int(now * 1000) + 1, 1 << 62, output)


@compile_kernel(INT64_ARRAY, INT64_ARRAY, FLOAT)
def contains_each(words: Words, keys: Keys, now: float) -> Mask:
    """Return whether each key is in the filter at `now`, in Unix seconds."""
    is_present = np.empty(len(keys), np.bool_)
    search_filter(words, keys, now, is_present)
    return is_present


def count_keys(words: Words, now: float) -> int:
    """Return the number of keys in the blocks that have not expired at `now`."""
    return sum(int(block[_USAGE] & _LOW_32_BITS) for block in _iterate_blocks(words) if block[_EXPIRY] > now * 1000)


def merge_filters(first: Words, second: Words) -> bytes:
    """Return the union of two filters. Its error rate is at most the sum of theirs."""
    return b"".join(dict.fromkeys(block.tobytes() for block in (*_iterate_blocks(second), *_iterate_blocks(first))))


def _iterate_blocks(words: Words) -> Iterator[Words]:
    """Yield each block. Raises InputError for an invalid length, because the kernels do not check bounds."""
    block = 0
    while block < len(words):
        max_word_count = len(words) - block - _HEADER_WORDS
        word_count = int(words[block + _SHAPE] >> 32) if max_word_count > 0 else 0
        if not 0 < word_count <= max_word_count:
            raise InputError(
                f"an exposure filter is damaged: the block at word {block} of {len(words)} has an invalid length"
            )
        yield words[block : block + _HEADER_WORDS + word_count]
        block += _HEADER_WORDS + word_count


def compute_expiry(time_ms: Any, window: float) -> Any:
    """Return the expiry, in Unix milliseconds, of an exposure at `time_ms`: 1 to 1.25 times `window` seconds later."""
    slice_ms = math.ceil(window * 1000 / (SLICE_COUNT - 1))
    return (time_ms // slice_ms + SLICE_COUNT) * slice_ms


@inline_kernel
def _fold_bits(bits: Any, word_count: Any) -> None:
    """Fold `2 * word_count` words into `word_count`. A bit index scales with the length, so adjacent bits merge."""
    for i in range(word_count):
        low_word = bits[2 * i]
        high_word = bits[2 * i + 1]
        folded = 0
        for bit in range(32):
            folded |= (low_word >> 2 * bit & 3 != 0) << bit
            folded |= (high_word >> 2 * bit & 3 != 0) << bit + 32
        bits[i] = folded


@compile_kernel(INT64_ARRAY, INT, FLOAT)
def _compact_filter(words: Words, current_expiry_ms: int, now: float) -> Words:
    """Return a copy without expired blocks, in which half-empty blocks of earlier slices are folded to fit."""
    output = np.empty(len(words), np.int64)
    output_length = 0
    block = 0
    while block < len(words):
        if words[block + _EXPIRY] > now * 1000:
            word_count = _get_word_count(words, block)
            capacity = _get_capacity(words, block)
            key_count = _get_key_count(words, block)
            copy_range(output, output_length, words, block, _HEADER_WORDS + word_count)
            if words[block + _EXPIRY] < current_expiry_ms:
                while word_count % 2 == 0 and max(key_count, _MIN_BLOCK_CAPACITY // 4) <= capacity // 2:
                    word_count //= 2
                    capacity //= 2
                    _fold_bits(output[output_length + _HEADER_WORDS :], word_count)
            output[output_length + _USAGE] = capacity << 32 | key_count
            output[output_length + _SHAPE] = word_count << 32 | _get_probe_count(words, block)
            output_length += _HEADER_WORDS + word_count
        block = _get_block_end(words, block)
    return output[:output_length]


@inline_kernel
def _plan_block(words: Any, expiry_ms: Any) -> Any:
    """Return the number of blocks in the slice that expires at `expiry_ms`, and a capacity for its next block.

    A slice starts at the size of the previous one, and then grows by half, which leaves little capacity unused.
    """
    block_count = 0
    slice_key_count = 0
    total_key_count = 0
    previous_key_count = 0
    previous_expiry_ms = 0
    block = 0
    while block < len(words):
        block_expiry_ms = words[block + _EXPIRY]
        key_count = _get_key_count(words, block)
        total_key_count += key_count
        if block_expiry_ms == expiry_ms:
            block_count += 1
            slice_key_count += key_count
        elif previous_expiry_ms <= block_expiry_ms < expiry_ms:
            if block_expiry_ms != previous_expiry_ms:
                previous_key_count = 0
            previous_key_count += key_count
            previous_expiry_ms = block_expiry_ms
        block = _get_block_end(words, block)
    return block_count, slice_key_count // 2 if block_count else min(previous_key_count, total_key_count // 4)


@compile_kernel(INT64_ARRAY, INT, INT, FLOAT)
def _append_block(words: Words, expiry_ms: int, min_capacity: int, error_rate: float) -> Words:
    """Return a copy of the filter with an empty block appended. `error_rate` is that of the whole filter."""
    block_count, planned_capacity = _plan_block(words, expiry_ms)
    capacity = max(_MIN_BLOCK_CAPACITY, min_capacity, planned_capacity)
    block_error_rate = error_rate * _ERROR_RATE_MARGIN / SLICE_COUNT * 4 / ((block_count + 4) * (block_count + 5))
    bits_per_key = -math.log(block_error_rate) / math.log(2) ** 2
    word_count = math.ceil(capacity * bits_per_key / 64)
    alignment = 1 << max(math.frexp(word_count)[1] - 4, 0)  # a multiple of a power of two can be folded
    word_count = (word_count + alignment - 1) // alignment * alignment
    block = len(words)
    output = np.zeros(block + _HEADER_WORDS + word_count, np.int64)
    copy_range(output, 0, words, 0, block)
    output[block + _EXPIRY] = expiry_ms
    output[block + _USAGE] = int(word_count * 64 / bits_per_key) << 32
    output[block + _SHAPE] = word_count << 32 | max(round(bits_per_key * math.log(2)), 4)
    return output


@inline_kernel
def _find_last_block(words: Any, expiry_ms: Any) -> Any:
    """Return the offset of the last block that expires at `expiry_ms`, or -1."""
    last_block = -1
    block = 0
    while block < len(words):
        if words[block + _EXPIRY] == expiry_ms:
            last_block = block
        block = _get_block_end(words, block)
    return last_block


@compile_kernel(INT64_ARRAY, INT64_ARRAY, INT, FLOAT, FLOAT, checked=False)
def add_keys(old_words: Words, keys: Keys, expiry_ms: int, now: float, error_rate: float) -> bytes:
    """Return a compacted copy of the filter, with `keys` added to the slice that expires at `expiry_ms`."""
    words = _compact_filter(old_words, expiry_ms, now)
    block = _find_last_block(words, expiry_ms)
    is_present = np.empty(len(keys), np.bool_)
    _search_blocks(words, keys, expiry_ms, expiry_ms, is_present)  # a match in an earlier slice would expire too soon
    added_keys = create_hash_table(len(keys))
    for i, key in enumerate(keys):
        if is_present[i] or get_value(added_keys, key):
            continue
        set_value(added_keys, key, 1)
        if block < 0 or _get_key_count(words, block) >= _get_capacity(words, block):
            block = len(words)
            words = _append_block(words, expiry_ms, len(keys) - i, error_rate)
        _insert_key(words[block + _HEADER_WORDS : _get_block_end(words, block)], _get_probe_count(words, block), key)
        words[block + _USAGE] += 1
    packed: bytes = words.tobytes()
    return packed
