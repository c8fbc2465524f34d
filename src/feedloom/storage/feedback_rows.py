"""The encoding of feedback: served items, impressions and engagements.

A *feedback row* is an item key and a stamp. From the highest bit, the stamp has the sign, 42 bits of Unix milliseconds,
2 unused bits, SURPLUS, FORCED, the exposure mode (2 bits), the position from 1 or 0 (10 bits), and five flags.

A *block* is a sequence of words, of one of two kinds:

- A page: a stamp with SERVED, whose position is the item count; the layout id in the low half of a word and a nonce in
  the high half; the item keys; and one byte per item with its source's index in the layout, padded to a word.
- A list: `pair_count << TIME_SHIFT`; the user's key; and that many (item key, stamp) pairs.

The second word of a block is the *owner* of its rows. Key, stamp and owner identify a row. In a log, a page has
the low half of its user's key in place of its layout id, so the low half of every owner identifies the user.
"""

import struct
from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from feedloom.kernels.hash_table import assign_index, create_hash_table, mix_bits
from feedloom.kernels.jit import compile_kernel, inline_kernel
from feedloom.kernels.types import INT, INT64_ARRAY, Indices, Keys, Words
from feedloom.storage.stamps import TIME_SHIFT, UNDONE

RETRACTED = UNDONE  # in a log: the row is removed
SERVED = 2
IMPRESSED = 4
# The row counts toward engagement rates. On a surface with exposure "impressed", and for an item that no page served,
# the trial is the impression. On other surfaces it is the served item.
TRIAL = 8
ENGAGED = 16  # the trial with this key, time and slot got an event of positive weight
KIND_MASK = SERVED | IMPRESSED | TRIAL | ENGAGED
SLOT_SHIFT = 5  # a slot is an exposure mode and a position
POSITION_COUNT = 1 << 10
EXPOSURE_MODES = ("impressed", "served", "off")
SLOT_COUNT = len(EXPOSURE_MODES) * POSITION_COUNT
POSITION_MASK = POSITION_COUNT - 1 << SLOT_SHIFT
SLOT_MASK = 4 * POSITION_COUNT - 1 << SLOT_SHIFT
FORCED = 1 << 17  # the request named the page's variant
SURPLUS = 1 << 18  # never stored: the engagement does not count in its author's rate; see `index.feedback_caps`
LAYOUT_ID_MASK = USER_MASK = (1 << 32) - 1  # of an owner

FlatPairs = NDArray[np.int64]  # (item key, stamp) pairs, flattened
RowTable = NDArray[np.int64]  # shape (row count, 3): item key, stamp and owner
ROW_TABLE = types.Array(types.int64, 2, "C", readonly=True)
NO_ROW_TABLE = np.empty((0, 3), np.int64)
BLOCK_HEADER = struct.Struct("<qq")
_MAX_LIST_ROWS = 16_384  # 256 kB; a log entry holds whole blocks


def encode_page_flags(exposure_mode: str) -> int:
    """Return the stamp of a page without its time and item count."""
    mode_index = EXPOSURE_MODES.index(exposure_mode)
    return SERVED | TRIAL * bool(mode_index) | mode_index * POSITION_COUNT << SLOT_SHIFT


def pack_list_block(pairs: FlatPairs, user_key: int) -> bytes:
    """Return `pairs` as consecutive blocks of at most `_MAX_LIST_ROWS` rows, or b"" if there are none."""
    blocks: list[bytes] = []
    for start in range(0, len(pairs), 2 * _MAX_LIST_ROWS):
        chunk = pairs[start : start + 2 * _MAX_LIST_ROWS]
        blocks += BLOCK_HEADER.pack(len(chunk) // 2 << TIME_SHIFT, user_key), chunk.tobytes()
    return b"".join(blocks)


def split_pages(pages: bytes) -> list[bytes]:
    """Return the page blocks that are concatenated in `pages`, without the last one if it is truncated."""
    blocks = []
    start = 0
    while start + BLOCK_HEADER.size <= len(pages):
        item_count = (BLOCK_HEADER.unpack_from(pages, start)[0] & POSITION_MASK) >> SLOT_SHIFT
        stop = start + BLOCK_HEADER.size + 8 * (item_count + (item_count + 7) // 8)
        if stop <= len(pages):
            blocks.append(pages[start:stop])
        start = stop
    return blocks


def make_log_page(page: bytes, user_digest: bytes) -> bytes:
    """Return the stored `page` as `append_page.lua` logs it."""
    return page[:8] + user_digest[:4] + page[12:]


def retract_page(page: bytes, user_digest: bytes) -> bytes:
    """Return the log block that removes the rows of the stored `page`."""
    return make_log_page(bytes([page[0] | RETRACTED]) + page[1:], user_digest)


@inline_kernel
def get_position(stamp: Any) -> Any:
    return (stamp & POSITION_MASK) >> SLOT_SHIFT


@inline_kernel
def get_slot(stamp: Any) -> Any:
    """Return `POSITION_COUNT * exposure mode + position`."""
    return (stamp & SLOT_MASK) >> SLOT_SHIFT


@compile_kernel(INT64_ARRAY)
def unpack_blocks(words: Words) -> tuple[RowTable, Indices]:
    """Return the rows of the blocks in `words`, and each row's source index or -1. A truncated block is skipped."""
    rows = np.empty((len(words), 3), np.int64)
    sources = np.empty(len(words), np.int32)
    row_count = 0
    start = 0
    while start < len(words):
        header = words[start]
        is_page = header & SERVED != 0
        count = get_position(header) if is_page else header >> TIME_SHIFT
        stop = start + 2 + count + ((count + 7) // 8 if is_page else count)
        if count < 0 or stop > len(words):
            break
        for i in range(count):
            if is_page:
                rows[row_count, 0] = words[start + 2 + i]
                rows[row_count, 1] = header & ~POSITION_MASK | i + 1 << SLOT_SHIFT
                sources[row_count] = words[start + 2 + count + i // 8] >> 8 * (i % 8) & 0xFF
            else:
                rows[row_count, 0] = words[start + 2 + 2 * i]
                rows[row_count, 1] = words[start + 3 + 2 * i]
                sources[row_count] = -1
            rows[row_count, 2] = words[start + 1]
            row_count += 1
        start = stop
    return rows[:row_count], sources[:row_count]


@compile_kernel(INT64_ARRAY, INT64_ARRAY, INT)
def diff_pairs(before: FlatPairs, after: FlatPairs, required_flags: int) -> FlatPairs:
    """Return the pairs that only `after` has and, with RETRACTED, those that only `before` has.

    Both are in order of stamp and then key. Pairs whose stamp lacks one of `required_flags` are ignored.
    """
    changes = np.empty(len(before) + len(after), np.int64)
    size = 0
    i = 0
    j = 0
    while i < len(before) or j < len(after):
        if i < len(before) and before[i + 1] & required_flags != required_flags:
            i += 2
        elif j < len(after) and after[j + 1] & required_flags != required_flags:
            j += 2
        elif j == len(after) or (i < len(before) and (before[i + 1], before[i]) < (after[j + 1], after[j])):
            changes[size] = before[i]
            changes[size + 1] = before[i + 1] | RETRACTED
            size += 2
            i += 2
        elif i == len(before) or before[i] != after[j] or before[i + 1] != after[j + 1]:
            changes[size] = after[j]
            changes[size + 1] = after[j + 1]
            size += 2
            j += 2
        else:
            i += 2
            j += 2
    return changes[:size]


@compile_kernel(INT64_ARRAY, INT64_ARRAY, INT64_ARRAY, nogil=True)
def sum_by_code(keys: Keys, codes: Words, counts: Words) -> Words:
    """Return the sum of `counts` for each distinct key and code, with shape (3, sum count): key, code and sum."""
    indices = create_hash_table(len(keys))
    sums = np.zeros((3, len(keys)), np.int64)
    size = 0
    for i in range(len(keys)):
        index = assign_index(indices, keys[i] ^ mix_bits(codes[i]), size)
        size += index == size
        sums[0, index] = keys[i]
        sums[1, index] = codes[i]
        sums[2, index] += counts[i]
    return sums[:, :size].copy()


def count_rows(rows: RowTable, code_mask: int) -> Words:
    """Return `sum_by_code` of the bits `code_mask` of the stamps. A retracted row counts as -1."""
    stamps = rows[:, 1]
    return sum_by_code(rows[:, 0].copy(), stamps & code_mask, 1 - 2 * (stamps & RETRACTED))


def apply_log_rows(snapshot: RowTable, log_rows: RowTable) -> RowTable:
    """Return the rows that exist after `log_rows`, given a `snapshot` that may reflect any of them already."""
    if not len(log_rows):
        return snapshot
    log_hashes, reversed_indices = np.unique(_hash_rows(log_rows)[::-1], return_index=True)
    latest_rows = log_rows[::-1][reversed_indices]
    unchanged_rows = snapshot[~np.isin(_hash_rows(snapshot), log_hashes)]
    return np.concatenate([unchanged_rows, latest_rows[latest_rows[:, 1] & RETRACTED == 0]])


@compile_kernel(ROW_TABLE, nogil=True)
def _hash_rows(rows: RowTable) -> Keys:
    """Return a hash of each row's identity."""
    hashes = np.empty(len(rows), np.int64)
    for i in range(len(rows)):
        hashes[i] = rows[i, 0] ^ mix_bits(rows[i, 2] ^ mix_bits(rows[i, 1] & ~RETRACTED))
    return hashes
