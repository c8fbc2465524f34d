"""The popularity counts at the time of each replayed request, without all counts in memory."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from feedloom.builder.aggregation import COUNTS
from feedloom.builder.dataset import BuildDataset
from feedloom.builder.executor import StepContext
from feedloom.builder.partitioned_dataset import StoredChunk
from feedloom.builder.spill import ArrayRef, SpillStore, read_array
from feedloom.builder.training_requests import TrainingInputs
from feedloom.index.catalogue import Catalogue
from feedloom.index.contributions import compute_contributions, parse_count_columns
from feedloom.index.count_table import CountTable, concatenate_tables
from feedloom.index.counters import EventCounters
from feedloom.index.popularity import DecayedPopularity
from feedloom.kernels.types import Words
from feedloom.storage.stamps import TIME_SHIFT
from feedloom.storage.steps import Steps
from feedloom.storage.summaries import summarize_events


class ReplayCounters(EventCounters):
    """Counters whose entries up to `start_time` stay in spill files, and are read once for each popularity table."""

    def __init__(self, inputs: TrainingInputs, stored: Sequence[tuple[ArrayRef, int]], start_time: float) -> None:
        """`stored` has transposed count columns, and the time in milliseconds before which their entries count."""
        super().__init__(inputs.view.catalogue, inputs.dataset.type_weights, [])
        self._store: SpillStore = inputs.partitions.executor.context.store
        self._stored = stored
        self._latest_counted_time = start_time

    def _build_popularity_table(self, half_life: float, unique_users: bool) -> DecayedPopularity:
        popularity = super()._build_popularity_table(half_life, unique_users)
        for table in self._read_stored_tables():
            self._accumulate_entries(popularity, table)
        popularity.build_bitset()
        return popularity

    def _read_stored_tables(self) -> Iterator[CountTable]:
        for ref, stop_ms in self._stored:
            table = _make_count_table(self._catalogue, read_array(self._store, ref))
            is_counted = (table.stamps >> TIME_SHIFT < stop_ms) & (table.starts == 0) & (table.rows >= 0)
            yield table.select_entries(is_counted)


def create_replay_counters(inputs: TrainingInputs, start_ms: int) -> Steps[tuple[ReplayCounters, CountTable]]:
    """Return the counters just before `start_ms`, and the later entries in time order.

    The generation's counts have rounded times, by which an event could precede its own request. So the entries after
    a boundary, which no bucket spans, are computed again with exact times.
    """
    partitions = inputs.partitions
    start_time = (start_ms - 1) / 1000
    alignment_ms = (
        1 << int((inputs.dataset.now - start_time) * 1000 / 16).bit_length()
    )  # a multiple of the bucket width
    boundary_ms = math.floor(start_time * 1000) // alignment_ms * alignment_ms
    shared = partitions.header, boundary_ms, start_ms
    results = yield from partitions.executor.map_steps(_compute_exact_counts, partitions.chunks, *shared)
    stored = [(ref, boundary_ms) for ref in inputs.counts] + [(ref, start_ms) for ref, _ in results]
    later = concatenate_tables([_make_count_table(inputs.view.catalogue, rows) for _, rows in results])
    order = np.argsort(later.stamps, kind="stable")
    return ReplayCounters(inputs, stored, start_time), later.select_entries(order[later.rows[order] >= 0])


def _compute_exact_counts(
    context: StepContext, chunk: StoredChunk, header: BuildDataset, boundary_ms: int, start_ms: int
) -> tuple[ArrayRef, Words]:
    """Return the transposed count columns from `boundary_ms` to `start_ms`, and those from `start_ms` on."""
    dataset = chunk.load_dataset(context.store, header)
    is_active = np.zeros(len(dataset.user_keys), bool)
    is_active[dataset.event_users[dataset.event_times >= (boundary_ms - 1) / 1000]] = True
    summaries = summarize_events(dataset.encode_events(is_active[dataset.event_users]), round(dataset.now * 1000))
    *columns, values = compute_contributions(summaries, dataset.type_weights, build_time=0.0, now=dataset.now)
    is_exact = columns[1] >> TIME_SHIFT >= boundary_ms
    rows: Any = np.column_stack(
        [column[is_exact] for column in (*columns, values.view(np.int64))[: 5 + bool(len(values))]]
    )
    is_later = rows[:, 1] >> TIME_SHIFT >= start_ms
    return context.store.write_array(COUNTS, rows[~is_later]), rows[is_later]


def _make_count_table(catalogue: Catalogue, rows: Words) -> CountTable:
    contributions = parse_count_columns(rows.T)
    return CountTable(catalogue.row_index.find(contributions.keys), *contributions[1:])
