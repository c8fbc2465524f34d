"""A `BuildDataset` whose events are stored in *chunks*. A chunk has all the events of its users, and all the items."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from feedloom.builder.dataset import EVENT_FIELDS, BuildDataset, concatenate_datasets
from feedloom.builder.event_scan import EventSegment, group_by_size
from feedloom.builder.executor import BuildExecutor, StepContext
from feedloom.builder.spill import ArrayRef, SpillStore
from feedloom.kernels.types import NO_ROWS
from feedloom.storage.event_values import NO_VALUES, expand_values
from feedloom.storage.steps import Steps

_CHUNKS = "chunks"  # the spill group


class StoredChunk(NamedTuple):
    arrays: dict[str, ArrayRef]  # by field of `BuildDataset`
    event_count: int
    user_count: int

    @classmethod
    def from_dataset(cls, store: SpillStore, dataset: BuildDataset) -> Self:
        arrays = {name: getattr(dataset, name) for name in (*EVENT_FIELDS, "user_keys", "late_deltas")}
        if np.isnan(dataset.event_values).all():
            arrays["event_values"] = NO_VALUES
        refs = {name: store.write_array(_CHUNKS, array) for name, array in arrays.items()}
        return cls(arrays=refs, event_count=len(dataset.event_times), user_count=dataset.user_count)

    def load_dataset(self, store: SpillStore, items: BuildDataset) -> BuildDataset:
        """Return `items` with this chunk's events."""
        arrays: dict[str, Any] = dict(zip(self.arrays, store.read_arrays(list(self.arrays.values())), strict=True))
        arrays["event_values"] = expand_values(arrays["event_values"], self.event_count)
        return replace(items, **arrays)


@dataclass(frozen=True)
class PartitionedDataset:
    """A dataset that fits one chunk has exactly one. User indices are valid only within a chunk."""

    executor: BuildExecutor
    base: BuildDataset  # with no events
    header: BuildDataset  # the same without records and tags, for steps
    chunks: Sequence[StoredChunk]

    @property
    def event_count(self) -> int:
        return sum(chunk.event_count for chunk in self.chunks)

    @property
    def user_count(self) -> int:
        return sum(chunk.user_count for chunk in self.chunks)

    def visit_chunks(
        self, function: Callable[..., Any], *arguments: Any, consume: Callable[[Any], object]
    ) -> Steps[None]:
        """Call `consume` with the step `function(chunk's dataset, *arguments)` for each chunk."""
        return self.executor.run_steps(_apply_to_chunk, self.chunks, self.header, function, *arguments, consume=consume)

    def map_chunks[T](self, function: Callable[..., T], *arguments: Any) -> Steps[list[T]]:
        """Return the step `function(chunk's dataset, *arguments)` for each chunk."""
        return self.executor.map_steps(_apply_to_chunk, self.chunks, self.header, function, *arguments)

    def iterate_chunks(self) -> Iterator[BuildDataset]:
        """Load each chunk into this process in turn."""
        return (chunk.load_dataset(self.executor.context.store, self.base) for chunk in self.chunks)

    def load_all(self) -> BuildDataset:
        """Load every event into this process."""
        return concatenate_datasets(list(self.iterate_chunks()))


def create_header(base: BuildDataset) -> BuildDataset:
    return replace(base, item_records=(), tag_pairs=(NO_ROWS, NO_ROWS))


def group_segments(segments: Sequence[EventSegment]) -> list[list[EventSegment]]:
    """Return the segments of each chunk."""
    return group_by_size(segments, lambda segment: segment.events.shape[0] + segment.late_deltas.shape[0])


def _apply_to_chunk(
    context: StepContext, chunk: StoredChunk, header: BuildDataset, function: Callable[..., Any], *arguments: Any
) -> Any:
    return function(chunk.load_dataset(context.store, header), *arguments)
