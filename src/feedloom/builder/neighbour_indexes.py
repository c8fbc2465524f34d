"""The built-in neighbour artifacts: similar items, similar authors and next items."""

from typing import ClassVar

import numpy as np
from pydantic import Field

from feedloom.builder.artifact import Artifact, ArtifactName
from feedloom.builder.dataset import BuildDataset
from feedloom.builder.executor import StepContext
from feedloom.builder.neighbour_artifact import (
    ListLength,
    ShardedNeighbours,
    make_neighbour_arrays,
    write_neighbour_shard,
)
from feedloom.builder.partitioned_dataset import PartitionedDataset, StoredChunk
from feedloom.builder.spill import ArrayRef, ShardedRows, read_concatenated, select_shard, write_sharded_rows
from feedloom.builder.text_artifact import TextArtifact
from feedloom.config.schema import EngineMatrixSettings, SimilaritySettings
from feedloom.index.neighbours import AUTHOR_INDEX, ITEM_INDEX, NEXT_INDEX
from feedloom.index.text_index import TEXT_INDEX
from feedloom.kernels.types import NO_KEYS, NO_ROWS, NO_SCORES, Indices, Keys
from feedloom.similarity.types import IncidenceMatrix
from feedloom.storage.array_encoding import Arrays
from feedloom.storage.steps import Steps
lazy from feedloom.builder.similarity_shards import SimilarityJob, write_similarity_shards
lazy from feedloom.models.transitions import MAX_DISTANCE, Windows, compute_transitions, list_windows
lazy from feedloom.similarity.top_k import compute_neighbours  # only a process that builds loads these kernels

_WINDOWS = "windows"  # the spill group


class _SimilarityNeighbours(ShardedNeighbours):
    """Neighbours by set similarity. A component leaves `matrices` unset; it comes from `[similarity]`."""

    matrices: dict[str, EngineMatrixSettings] = Field(default_factory=dict)

    def build(self, dataset: BuildDataset) -> Arrays:
        keys, targets = self._list_targets(dataset)
        memberships = {"users": dataset.get_positive_pairs(targets[dataset.event_items])} | self._list_item_sets(
            dataset
        )
        is_seed = None if self.has_author_keys else dataset.is_seed_item
        matrices = [
            IncidenceMatrix(*memberships[name], **dict(settings))
            for name, settings in self.matrices.items()
            if settings.weight and len(memberships[name][0])
        ]
        if not matrices:
            return make_neighbour_arrays(NO_KEYS, np.zeros(1, np.int64), NO_ROWS, NO_SCORES)
        lists = compute_neighbours(
            matrices, len(keys), self.max_length, rotate_ties=not self.has_author_keys, is_requested=is_seed
        )
        return make_neighbour_arrays(keys, lists.offsets, lists.items.astype(np.int32, copy=False), lists.scores)

    def write_shards(self, dataset: PartitionedDataset) -> Steps[int]:
        keys, targets = self._list_targets(dataset.base)
        job = SimilarityJob(name=self.name, keys=keys, limit=self.max_length, rotate_ties=not self.has_author_keys)
        return write_similarity_shards(dataset, job, self.matrices, targets, self._list_item_sets(dataset.base))

    def _list_targets(self, dataset: BuildDataset) -> tuple[Keys, Indices]:
        """Return the keys that are compared, and for each item the index of the key that gets its events, or -1."""
        raise NotImplementedError

    def _list_item_sets(self, dataset: BuildDataset) -> dict[str, tuple[Indices, Indices]]:
        """Return the (set index, key index) pairs of each matrix that does not depend on events."""
        return {}


class ItemNeighbours(_SimilarityNeighbours):
    """Items that share users, tags or an author."""

    built_in: ClassVar[bool] = True

    name: ArtifactName = ITEM_INDEX
    max_length: ListLength = 50

    def _list_targets(self, dataset: BuildDataset) -> tuple[Keys, Indices]:
        return dataset.item_keys, np.arange(dataset.item_count, dtype=np.int32)

    def _list_item_sets(self, dataset: BuildDataset) -> dict[str, tuple[Indices, Indices]]:
        authored_items = np.flatnonzero(dataset.items["author"] >= 0).astype(np.int32)
        return {"tags": dataset.tag_pairs, "author": (dataset.items["author"][authored_items], authored_items)}


class AuthorNeighbours(_SimilarityNeighbours):
    """Authors whose items share users."""

    built_in: ClassVar[bool] = True
    has_author_keys: ClassVar[bool] = True

    name: ArtifactName = AUTHOR_INDEX
    max_length: ListLength = 20

    def _list_targets(self, dataset: BuildDataset) -> tuple[Keys, Indices]:
        author_keys, author_indices = np.unique(dataset.items["author_key"], return_inverse=True)
        return author_keys, np.where(dataset.items["author"] >= 0, author_indices, -1).astype(np.int32)


class NextItems(ShardedNeighbours):
    """Items that are near the seed in users' histories.

    An item d positions after the seed adds 1 / d to its score, and one d positions before it adds 0.5 / d.
    """

    built_in: ClassVar[bool] = True

    name: ArtifactName = NEXT_INDEX
    max_length: ListLength = 50

    def build(self, dataset: BuildDataset) -> Arrays:
        windows = _list_windows(dataset)
        if dataset.is_seed_item is not None:
            windows = windows[dataset.is_seed_item[windows[:, MAX_DISTANCE]]]
        return self.compute_lists(dataset, windows)

    def write_shards(self, dataset: PartitionedDataset) -> Steps[int]:
        executor = dataset.executor
        shard_count = len(dataset.chunks)
        windows = yield from executor.map_steps(_store_windows, dataset.chunks, dataset.header, shard_count)
        shards = (select_shard(windows, shard) for shard in range(shard_count))
        entry_counts = yield from executor.map_steps(_write_transitions, shards, dataset.header, self)
        executor.context.store.delete_group(_WINDOWS)
        return sum(entry_counts)

    def compute_lists(self, dataset: BuildDataset, windows: Windows) -> Arrays:
        """Return the lists of the items whose events are `windows`."""
        lists = compute_transitions(windows, dataset.item_count, self.max_length)
        return make_neighbour_arrays(dataset.item_keys, *lists)


def _list_windows(dataset: BuildDataset) -> Windows:
    events = dataset.first_positive_events
    return list_windows(dataset.event_users[events], dataset.event_items[events])


def _store_windows(context: StepContext, chunk: StoredChunk, header: BuildDataset, shard_count: int) -> ShardedRows:
    windows = _list_windows(chunk.load_dataset(context.store, header))
    return write_sharded_rows(context.store, _WINDOWS, windows, windows[:, MAX_DISTANCE] % shard_count, shard_count)


def _write_transitions(
    context: StepContext, refs: list[ArrayRef], header: BuildDataset, artifact: NextItems
) -> Steps[int]:
    def compute_shard() -> tuple[Arrays, Indices]:
        arrays = artifact.compute_lists(header, read_concatenated(context.store, refs))
        seeds = np.flatnonzero(np.diff(arrays["offsets"])).astype(np.int32)
        return {**arrays, "offsets": np.append(arrays["offsets"][seeds], arrays["offsets"][-1])}, seeds

    return (
        yield from write_neighbour_shard(context, artifact.name, *(yield from context.writer.compute(compute_shard)))
    )


def create_default_artifacts(similarity: SimilaritySettings) -> dict[str, Artifact]:
    """Return the artifacts that are built even if no component asks, so that a surface added later works at once."""
    return {
        ITEM_INDEX: ItemNeighbours.model_validate({"matrices": similarity.items}),
        AUTHOR_INDEX: AuthorNeighbours.model_validate({"matrices": similarity.authors}),
        TEXT_INDEX: TextArtifact(),
    }
