"""Score fusion: joins the nominators' lists into one set of candidates.

A candidate's merged score is the sum of `weight * normalised_score` over the sources that nominated it. The normalised
score is 1 for a source's first item and falls with both rank and score, whatever the source's units. Raising a weight
raises only that source's items, so it never reduces their number among the candidates.
"""

from collections.abc import Sequence

import numpy as np

from feedloom.components.candidates import Candidates
from feedloom.filtering.nominations import NOMINATION_DTYPE, PackedNominations, normalise_score
from feedloom.index.catalogue import Catalogue
from feedloom.index.catalogue_arrays import ITEM_ARRAY
from feedloom.kernels.hash_table import create_index_set, find_or_insert
from feedloom.kernels.jit import compile_kernel, inline_kernel
from feedloom.kernels.top_k import write_top_scores
from feedloom.kernels.types import (
    BYTES,
    FLOAT64_ARRAY,
    INT,
    INT64_ARRAY,
    Counts,
    Floats,
    Indices,
    Offsets,
    Records,
    Rows,
    Scores,
)

_ACCUMULATOR_DTYPE = np.dtype(  # one for each distinct row
    [
        ("merged_score", "f8"),
        ("max_contribution", "f8"),
        ("main_source", "i4"),  # the source of max_contribution
        ("next_source", "i2"),  # 1 + the last source that contributed, so that a repeated row counts once per source
        ("is_selected", "i2"),
    ]
)


def merge_nominations(
    catalogue: Catalogue,
    sources: Sequence[str],
    nominations: list[PackedNominations],
    weights: Floats,
    size: int,
    quotas: Counts,
) -> Candidates:
    """Return the `size` items with the highest merged scores, plus the first `quotas[i]` items of each source `i`.

    `sources`, `nominations` and `weights` have one entry per source. So has `quotas`, unless it is empty.
    """
    packed = b"".join(nominations)
    rows, merged_scores, ranks, main_sources, offsets = _merge_lists(catalogue.items, packed, weights, size, quotas)
    return Candidates(rows, merged_scores, ranks, main_sources, offsets, packed, sources)


# The loops below run once per nominated row in every feed. They use arithmetic in place of unpredictable branches, and
# unsigned indices, for which numba omits the test for a negative index.


@inline_kernel
def _index_rows(entries: Records, hash_set: Indices, distinct_rows: Rows, indices: Indices, offsets: Offsets) -> int:
    """Fill `distinct_rows`, each entry's index into it, and each source's offset. Returns the distinct row count."""
    distinct_count = 0
    source = 0
    for i, entry in enumerate(entries):
        if entry.row < 0:  # the terminator of a source's list
            source += 1
            offsets[source] = i + 1
        else:
            index = find_or_insert(hash_set, distinct_rows, distinct_count, entry.row)
            indices[i] = index
            distinct_count += index == distinct_count
    return distinct_count


@inline_kernel
def _accumulate_source(
    entries: Records, indices: Indices, source: int, weight: float, quota: int, accumulators: Records
) -> None:
    """Add the contributions of one source's non-empty `entries` to `accumulators[indices]`."""
    last_score = entries[-1].score
    first_score = entries[0].score
    rank = 0
    for i in range(len(entries)):
        accumulator = accumulators[np.uint32(indices[i])]
        rank = rank if entries[i].score == entries[np.uint64(rank)].score else i  # tied scores share a rank
        if accumulator.next_source <= source:
            contribution = weight * normalise_score(entries[i].score, rank, last_score, first_score)
            is_largest = contribution > accumulator.max_contribution
            accumulator.main_source += (source - accumulator.main_source) * is_largest
            accumulator.max_contribution = max(accumulator.max_contribution, contribution)
            accumulator.merged_score += contribution
            accumulator.next_source = source + 1
            accumulator.is_selected |= i < quota


@inline_kernel
def _clear_accumulators(accumulators: Records) -> None:
    for accumulator in accumulators:
        accumulator.merged_score = 0
        accumulator.max_contribution = 0
        accumulator.main_source = 0
        accumulator.next_source = 0
        accumulator.is_selected = 0


@inline_kernel
def _write_ranks(indices: Indices, offsets: Offsets, output_indices: Indices, ranks: Indices) -> None:
    """Set `ranks[output_indices[index], source]` to the first rank of each distinct row `index` in each source."""
    for source in range(len(offsets) - 1):
        source_indices = indices[offsets[source] : offsets[source + 1] - 1]
        for rank in range(len(source_indices) - 1, -1, -1):
            ranks[np.uint32(output_indices[np.uint32(source_indices[np.uint64(rank)])]), source] = rank


@compile_kernel(ITEM_ARRAY, BYTES, FLOAT64_ARRAY, INT, INT64_ARRAY, checked=False)
def _merge_lists(
    items: Records, packed: bytes, weights: Floats, size: int, quotas: Counts
) -> tuple[Rows, Scores, Indices, Indices, Offsets]:
    """Return the candidates' rows, merged scores, ranks and main sources, and each source's offset in `packed`.

    The ranks have shape (candidates, sources), with -1 where a source did not nominate the candidate.
    """
    entries = np.frombuffer(packed, NOMINATION_DTYPE)
    source_count = len(weights)
    indices = np.empty(len(entries), np.int32)
    rows = np.empty(len(entries), np.int32)
    offsets = np.zeros(source_count + 1, np.int64)
    distinct_count = _index_rows(entries, create_index_set(len(entries)), rows, indices, offsets)

    accumulators = np.empty(distinct_count, _ACCUMULATOR_DTYPE)
    _clear_accumulators(accumulators)
    for source in range(source_count):
        start = offsets[source]
        stop = offsets[source + 1] - 1
        quota = quotas[source] if source < len(quotas) else 0
        if start < stop:
            _accumulate_source(entries[start:stop], indices[start:stop], source, weights[source], quota, accumulators)

    merged_scores = np.empty(distinct_count)
    for index in range(distinct_count):
        merged_scores[index] = accumulators[index].merged_score
    order = np.empty(distinct_count, np.int32)
    for index in order[: write_top_scores(merged_scores, items["key"], rows, size, order)]:
        accumulators[np.uint32(index)].is_selected = 1

    count = np.uint64(0)
    main_sources = np.empty(distinct_count, np.int32)
    output_indices = np.empty(distinct_count, np.int32)  # 1-based, and 0 for a row that is not selected
    for index in range(distinct_count):
        accumulator = accumulators[index]
        rows[count] = rows[index]
        merged_scores[count] = accumulator.merged_score
        main_sources[count] = accumulator.main_source
        output_indices[index] = (np.int64(count) + 1) * accumulator.is_selected
        count += np.uint64(accumulator.is_selected)
    ranks = np.full((np.int64(count) + 1, source_count), -1, np.int32)  # ranks[0] absorbs the unselected rows
    _write_ranks(indices, offsets, output_indices, ranks)
    return rows[:count], merged_scores[:count], ranks[1:], main_sources[:count], offsets
