"""EASE's largest weights, as neighbour lists."""

from collections.abc import Iterable
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from feedloom.builder.artifact import ArtifactName
from feedloom.builder.dataset import BuildDataset, EventPositions
from feedloom.builder.executor import StepContext
from feedloom.builder.neighbour_artifact import (
    ListLength,
    ShardedNeighbours,
    make_neighbour_arrays,
    write_neighbour_shard,
)
from feedloom.builder.order_statistics import find_ranked_values, sample_values
from feedloom.builder.partitioned_dataset import PartitionedDataset, StoredChunk
from feedloom.builder.spill import ArrayRef, read_array
from feedloom.kernels.types import Floats, Indices, Words
from feedloom.storage.array_encoding import Arrays
from feedloom.storage.steps import Steps
lazy from feedloom.models.ease import train_ease  # only a process that builds imports scipy

EASE_INDEX = "e"
DEFAULT_REGULARISATION = 200.0
Regularisation = Annotated[float, Field(ge=1, le=1e9)]
ModelSize = Annotated[int, Field(ge=2, le=30_000)]

_MAX_DEFAULT_ITEMS = 4000  # a 64 MB matrix
_OPERATIONS_PER_PAIR = 8000  # training takes item_count ** 3 operations, so this makes its time linear in the log
_MAX_ITEMS_PER_USER = 500  # the latest; a user's cost is quadratic
_MIN_USER_COUNT = 2
_PAIRS = "ease pairs"  # the spill group


class EaseNeighbours(ShardedNeighbours):
    """Trained on the `max_items` items with the most recent users. By default their number grows with the log."""

    built_in: ClassVar[bool] = True

    name: ArtifactName = EASE_INDEX
    max_length: ListLength = 50
    regularisation: Regularisation = DEFAULT_REGULARISATION
    max_items: ModelSize | None = None

    def build(self, dataset: BuildDataset) -> Arrays:
        events = dataset.select_interactions()
        times = dataset.event_times[events]
        totals = np.zeros((2, dataset.item_count))
        if len(events):
            latest_time = float(times.max())
            totals = _sum_popularity(dataset, events, latest_time, float(np.median(latest_time - times)))
        selected_items = self._select_items(totals)
        return self.train_lists(dataset, selected_items, [_list_pairs(dataset, events, selected_items)])

    def write_shards(self, dataset: PartitionedDataset) -> Steps[int]:
        """One step trains the model. It holds the Gram matrix, and one chunk's pairs at a time."""
        executor = dataset.executor
        counts, samples = zip(*(yield from dataset.map_chunks(_sample_times)), strict=True)
        if not (event_count := sum(counts)):
            return 0
        latest_time = float(np.concatenate(samples).max())
        middle_ranks = [(event_count - 1) // 2, event_count // 2]
        median_age = float(
            np.mean(latest_time - (yield from find_ranked_values(dataset, _get_times, samples, middle_ranks)))
        )
        totals = np.zeros((2, dataset.base.item_count))

        def add_totals(result: tuple[Indices, Floats]) -> None:
            totals[:, result[0]] += result[1]

        yield from dataset.visit_chunks(_sum_chunk_popularity, latest_time, median_age, consume=add_totals)
        selected_items = self._select_items(totals)
        refs = yield from executor.map_steps(_store_pairs, dataset.chunks, dataset.header, selected_items)
        entry_counts = yield from executor.map_steps(_write_lists, [refs], dataset.header, selected_items, self)
        executor.context.store.delete_group(_PAIRS)
        return sum(entry_counts)

    def train_lists(self, dataset: BuildDataset, selected_items: Indices, batches: Iterable[Words]) -> Arrays:
        """`batches` are results of `_list_pairs`."""
        lists = train_ease(
            batches=(((pairs >> 32).astype(np.int32), pairs.astype(np.int32)) for pairs in batches),
            item_count=len(selected_items),
            regularisation=self.regularisation,
            max_length=self.max_length,
        )
        return make_neighbour_arrays(dataset.item_keys[selected_items], *lists)

    def _select_items(self, totals: Floats) -> Indices:
        """Return the ascending indices of the most popular items, given the result of `_sum_popularity`."""
        counts, popularity = totals
        candidates = np.flatnonzero(counts >= _MIN_USER_COUNT)
        max_count = self.max_items or min(round((_OPERATIONS_PER_PAIR * counts.sum()) ** (1 / 3)), _MAX_DEFAULT_ITEMS)
        return np.sort(candidates[np.argsort(-popularity[candidates], kind="stable")[:max_count]]).astype(np.int32)


def _sum_popularity(dataset: BuildDataset, events: EventPositions, latest_time: float, median_age: float) -> Floats:
    """Return the number of `events` on each item, and the same decayed with `median_age`, with shape (2, items)."""
    items = dataset.event_items[events]
    decays = np.exp2((dataset.event_times[events] - latest_time) / max(median_age, 1.0))
    return np.array([np.bincount(items, weights, dataset.item_count) for weights in (None, decays)], float)


def _list_pairs(dataset: BuildDataset, events: EventPositions, selected_items: Indices) -> Words:
    """Return the sorted `user << 32 | index into selected_items` of each user's latest `events` on those items."""
    index_by_item = np.full(dataset.item_count, -1, np.int32)
    index_by_item[selected_items] = np.arange(len(selected_items))
    events = events[index_by_item[dataset.event_items[events]] >= 0]
    users = dataset.event_users[events]
    later_counts = np.cumsum(np.bincount(users))[users] - np.arange(len(users))
    events = events[later_counts <= _MAX_ITEMS_PER_USER]
    return np.sort(dataset.event_users[events].astype(np.int64) << 32 | index_by_item[dataset.event_items[events]])


def _get_times(dataset: BuildDataset) -> Floats:
    return dataset.event_times[dataset.select_interactions()]


def _sample_times(dataset: BuildDataset) -> tuple[int, Floats]:
    times = _get_times(dataset)
    return len(times), sample_values(times)


def _sum_chunk_popularity(dataset: BuildDataset, latest_time: float, median_age: float) -> tuple[Indices, Floats]:
    """Return the items with interactions, and their columns of `_sum_popularity`."""
    totals = _sum_popularity(dataset, dataset.select_interactions(), latest_time, median_age)
    items = np.flatnonzero(totals[0]).astype(np.int32)
    return items, totals[:, items]


def _store_pairs(context: StepContext, chunk: StoredChunk, header: BuildDataset, selected_items: Indices) -> ArrayRef:
    dataset = chunk.load_dataset(context.store, header)
    return context.store.write_array(_PAIRS, _list_pairs(dataset, dataset.select_interactions(), selected_items))


def _write_lists(
    context: StepContext, refs: list[ArrayRef], header: BuildDataset, selected_items: Indices, artifact: EaseNeighbours
) -> Steps[int]:
    batches = (read_array(context.store, ref) for ref in refs)
    arrays = yield from context.writer.compute(artifact.train_lists, header, selected_items, batches)
    return (yield from write_neighbour_shard(context, artifact.name, arrays))
