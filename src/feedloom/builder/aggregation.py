"""The steps that turn the scanned segments into the dataset's chunks and the generation's popularity counts."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from feedloom.builder.dataset import BuildDataset, ItemTable
from feedloom.builder.event_scan import SEGMENTS, EventSegment
from feedloom.builder.executor import BuildExecutor, StepContext
from feedloom.builder.partitioned_dataset import PartitionedDataset, StoredChunk, create_header, group_segments
from feedloom.builder.spill import (
    ArrayRef,
    ShardedRows,
    read_array,
    read_concatenated,
    select_shard,
    write_sharded_rows,
)
from feedloom.index.contributions import (
    compact_contributions,
    compute_contributions,
    parse_count_columns,
    select_latest_stamps,
    select_unlisted_stamps,
)
from feedloom.kernels.types import NO_KEYS, Keys, Stamps, Words
from feedloom.storage.generations import count_chunks
from feedloom.storage.segments import NO_VALUE_BITS
from feedloom.storage.stamps import TIME_SHIFT
from feedloom.storage.steps import Steps
from feedloom.storage.summaries import summarize_events

COUNTS = "counts"  # spill groups
_PARTIAL_COUNTS = "partial counts"


class Aggregates(NamedTuple):
    dataset: PartitionedDataset
    counts: list[ArrayRef]  # by ascending range of item keys: the transposed result of `compact_contributions`
    count_chunk_count: int  # as written to the generation
    count_column_count: int
    next_event_time: float | None  # when another build would index events that this one only counts


class _ChunkResult(NamedTuple):
    chunk: StoredChunk
    counts: ShardedRows
    unlisted_stamps: Stamps
    next_event_time: float | None


def aggregate_events(
    executor: BuildExecutor, segments: Sequence[EventSegment], base: BuildDataset, table: ItemTable
) -> Steps[Aggregates]:
    """Replace `segments` with chunks of `base`, and write the counts."""
    store = executor.context.store
    header = create_header(base)
    executor.cache_value(header)
    groups = group_segments(segments)
    results: list[_ChunkResult] = []
    unlisted_stamps = NO_KEYS

    def add_result(result: _ChunkResult) -> None:
        nonlocal unlisted_stamps
        unlisted_stamps = select_latest_stamps(np.concatenate([unlisted_stamps, result.unlisted_stamps]))
        results.append(result._replace(unlisted_stamps=NO_KEYS))

    yield from executor.run_steps(_aggregate_chunk, groups, header, table, len(groups), consume=add_result)
    store.delete_group(SEGMENTS)
    partial_counts = [result.counts for result in results]
    column_count = max(counts.ref.shape[1] for counts in partial_counts)
    counts = [partial_counts[0].ref]
    if len(groups) > 1:
        shards = (select_shard(partial_counts, shard) for shard in range(len(groups)))
        counts = yield from executor.map_steps(_merge_counts, shards, table, unlisted_stamps, column_count)
        store.delete_group(_PARTIAL_COUNTS)
    first_chunks = [0, *accumulate(count_chunks(ref.shape[0]) for ref in counts)]
    yield from executor.map_steps(_write_counts, zip(counts, first_chunks, strict=False))
    times = [result.next_event_time for result in results if result.next_event_time is not None]
    return Aggregates(
        dataset=PartitionedDataset(executor, base, header, [result.chunk for result in results]),
        counts=counts,
        count_chunk_count=first_chunks[-1],
        count_column_count=column_count,
        next_event_time=min(times, default=None),
    )


def _aggregate_chunk(
    context: StepContext, segments: Sequence[EventSegment], header: BuildDataset, table: ItemTable, shard_count: int
) -> _ChunkResult:
    store = context.store
    now = header.now
    events = read_concatenated(store, [segment.events for segment in segments])
    late_deltas = read_concatenated(store, [segment.late_deltas for segment in segments])
    chunk = StoredChunk.from_dataset(store, header.replace_events(table, events, late_deltas))
    next_event_time = now if len(late_deltas) else _find_next_event_time(events, now)
    events = np.concatenate([summarize_events(events, round(now * 1000)), late_deltas])
    contributions = compute_contributions(events, header.type_weights, now, now)
    del events
    unlisted_stamps = select_unlisted_stamps(contributions, table)
    counts = compact_contributions(contributions, table, unlisted_stamps)
    del contributions
    group = _PARTIAL_COUNTS if shard_count > 1 else COUNTS
    return _ChunkResult(
        chunk=chunk,
        counts=write_sharded_rows(store, group, counts.T, _get_key_shards(counts[0], shard_count), shard_count),
        unlisted_stamps=unlisted_stamps,
        next_event_time=next_event_time,
    )


def _find_next_event_time(events: Words, now: float) -> float | None:
    times_ms = events[:, 1] >> TIME_SHIFT
    future_times_ms = times_ms[times_ms > round(now * 1000)]
    return int(future_times_ms.min()) / 1000 if len(future_times_ms) else None


def _get_key_shards(keys: Keys, shard_count: int) -> Keys:
    """Return the index of each key's range, among `shard_count` equal ascending ranges."""
    shards: Keys = ((keys >> 32) + (1 << 31)) * shard_count >> 32
    return shards


def _merge_counts(
    context: StepContext, refs: list[ArrayRef], table: ItemTable, unlisted_stamps: Stamps, column_count: int
) -> ArrayRef:
    parts = context.store.read_arrays(refs)
    contributions = parse_count_columns(np.concatenate([_pad_counts(part, column_count) for part in parts]).T)
    del parts
    counts = compact_contributions(contributions, table, unlisted_stamps).T
    return context.store.write_array(COUNTS, _pad_counts(counts, column_count))


def _pad_counts(rows: Words, column_count: int) -> Words:
    """Return `rows` with a column of values, if `column_count` requires one."""
    if rows.shape[1] == column_count:
        return rows
    return np.pad(rows, ((0, 0), (0, 1)), constant_values=NO_VALUE_BITS)


def _write_counts(context: StepContext, shard: tuple[ArrayRef, int]) -> Steps[None]:
    ref, first_chunk = shard
    yield from context.writer.write_counts(read_array(context.store, ref).T, first_chunk)
