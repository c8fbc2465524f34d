"""The stored state of the `cache` nominator: an array of unserved candidates, oldest first."""

import numpy as np

from feedloom.components.nominations import pack_top_k
from feedloom.filtering.bloom import contains_each
from feedloom.filtering.nominations import PackedNominations
from feedloom.filtering.request_state import REQUEST_STATE, RequestState
from feedloom.index.catalogue_arrays import get_root_keys
from feedloom.kernels.hash_table import create_hash_table, get_value, mix_bits, set_value
from feedloom.kernels.jit import compile_kernel, inline_kernel
from feedloom.kernels.types import BYTES, FLOAT, INT, INT32_ARRAY, HashTable, Mask, Records, Rows, Scores

ENTRY_DTYPE = np.dtype(
    [
        ("key", "<i8"),
        ("added_at", "<u4"),  # the low 32 bits of the Unix time in seconds
        ("nomination_count", "<u2"),
        ("rank", "<u2"),  # 0-based, in the last request that ranked the item within `top`
    ]
)

# A row's outcome is these flags, plus `(rank + 1) << _RANK_SHIFT` if it is among the top rows and was not served.
_NOMINATED = 1
_SERVED = 2
_RETAINED = 4
_RANK_SHIFT = 3


@compile_kernel(REQUEST_STATE, BYTES, FLOAT, INT)
def _score_entries(
    request_state: RequestState, state: bytes, max_age: float, max_nominations: int
) -> tuple[Rows, Scores]:
    """Return each entry's row, or -1 if unknown, and its score: `10 / (10 + rank)`, or 0 if it has expired."""
    entries = np.frombuffer(state, ENTRY_DTYPE)
    row_table = request_state.lookup.row_table
    now = np.int64(request_state.eligibility.bounds.now)
    rows = np.empty(len(entries), np.int32)
    scores = np.zeros(len(entries))
    for i in range(len(entries)):
        rows[i] = get_value(row_table, entries[i].key) - 1
        age = np.int32(now - np.int64(entries[i].added_at))  # modulo 2 ** 32
        if age < max_age and entries[i].nomination_count < max_nominations:
            scores[i] = 10 / (10 + entries[i].rank)
    return rows, scores


@compile_kernel(REQUEST_STATE, BYTES, FLOAT, INT, INT, checked=False)
def select_entries(
    request_state: RequestState, state: bytes, max_age: float, max_nominations: int, limit: int
) -> PackedNominations:
    """Return the best `limit` eligible entries that have not expired."""
    rows, scores = _score_entries(request_state, state, max_age, max_nominations)
    return pack_top_k(request_state, rows, scores, 0.0, limit, 0.0)


@inline_kernel
def _record_outcomes(outcomes: HashTable, nominated: Rows, top_rows: Rows, served: Rows) -> None:
    """Fill `outcomes`, which maps a hashed row to its outcome in this request."""
    for rank, row in enumerate(top_rows):
        set_value(outcomes, mix_bits(row), (rank + 1) << _RANK_SHIFT)
    for row in nominated:
        set_value(outcomes, mix_bits(row), get_value(outcomes, mix_bits(row)) | _NOMINATED)
    for row in served:
        set_value(outcomes, mix_bits(row), _SERVED)


@inline_kernel
def _evict_oldest(entries: Records, is_active: Mask, max_active_count: int) -> int:
    """Remove the oldest active entries in excess of `max_active_count`, in place. Returns the new length."""
    excess_count = -max_active_count
    for i in range(len(entries)):
        excess_count += is_active[i]
    length = 0
    for i in range(len(entries)):
        if is_active[i] and excess_count > 0:
            excess_count -= 1
        else:
            entries[length] = entries[i]
            length += 1
    return length


@compile_kernel(REQUEST_STATE, BYTES, INT32_ARRAY, INT32_ARRAY, INT32_ARRAY, FLOAT, INT, INT, checked=False)
def update_entries(
    request_state: RequestState,
    state: bytes,
    nominated: Rows,
    top_rows: Rows,
    served: Rows,
    max_age: float,
    max_nominations: int,
    max_active_count: int,
) -> bytes:
    """Return `state` without its exposed and expired entries, and with the unserved `top_rows` appended.

    An expired entry is retained, inactive, while its item is in `top_rows`, so that the item is not added again.
    """
    items = request_state.eligibility.items
    now = request_state.eligibility.bounds.now
    old_entries = np.frombuffer(state, ENTRY_DTYPE)
    rows, scores = _score_entries(request_state, state, max_age, max_nominations)
    is_seen = contains_each(request_state.eligibility.bloom_words, get_root_keys(items, rows), now)
    outcomes = create_hash_table(len(old_entries) + len(nominated) + len(top_rows) + len(served))
    _record_outcomes(outcomes, nominated, top_rows, served)

    entries = np.empty(len(old_entries) + len(top_rows), ENTRY_DTYPE)
    is_active = np.empty(len(entries), np.bool_)
    count = 0
    for i, row in enumerate(rows):
        outcome = get_value(outcomes, mix_bits(row))
        rank = (outcome >> _RANK_SHIFT) - 1
        is_exposed = outcome == _SERVED or (not outcome and is_seen[i])
        if row >= 0 and not is_exposed and (scores[i] > 0 or rank >= 0):
            set_value(outcomes, mix_bits(row), outcome | _RETAINED)
            entries[count] = old_entries[i]
            entries[count].nomination_count += outcome & _NOMINATED
            if rank >= 0:
                entries[count].rank = rank
            is_active[count] = scores[i] > 0
            count += 1
    for rank in range(len(top_rows) - 1, -1, -1):  # lowest score first, so that it is evicted first
        if not get_value(outcomes, mix_bits(top_rows[rank])) & (_SERVED | _RETAINED):
            entry = entries[count]
            entry.key = items[top_rows[rank]].key
            entry.added_at = np.int64(now)
            entry.nomination_count = 0
            entry.rank = rank
            is_active[count] = True
            count += 1
    new_state: bytes = entries[: _evict_oldest(entries[:count], is_active, max_active_count)].tobytes()
    return new_state
