"""The kind of artifact that holds a list of scored neighbours for each item or author."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import Field

from feedloom.builder.artifact import Artifact
from feedloom.builder.executor import StepContext
from feedloom.builder.partitioned_dataset import PartitionedDataset
from feedloom.index.artifacts import ArtifactSource
from feedloom.index.catalogue import Catalogue
from feedloom.index.neighbour_index import NeighbourIndex
from feedloom.index.neighbours import MAX_LIST_LENGTH
from feedloom.kernels.types import Indices, Keys, Offsets
from feedloom.storage.array_encoding import Arrays
from feedloom.storage.generations import NEIGHBOUR_DTYPE, GenerationWriter
from feedloom.storage.steps import Steps

ListLength = Annotated[int, Field(ge=1, le=MAX_LIST_LENGTH)]
_PACK_BATCH_SIZE = 4096


class NeighbourArtifact(Artifact):
    """`build` returns `make_neighbour_arrays(...)`, and the loaded value is a `NeighbourIndex`.

    Each list is stored in its own hash field, so a process can serve an index that exceeds its memory.
    """

    has_author_keys: ClassVar[bool] = False
    has_mappable_value: ClassVar[bool] = True

    max_length: ListLength

    def merge(self, other: Self) -> Self:
        """Keep the greater `max_length`. Other settings must be equal, except those that `other` does not set."""
        merged = self.model_copy(update={"max_length": max(self.max_length, other.max_length)})
        explicit = {name: getattr(other, name) for name in other.model_fields_set - {"max_length"}}
        return Artifact.merge(merged, merged.model_copy(update=explicit))

    def load(self, arrays: Arrays, catalogue: Catalogue) -> NeighbourIndex:
        return NeighbourIndex.from_lists(catalogue, self.has_author_keys, dict(_pack_lists(arrays)))

    def write(self, writer: GenerationWriter, arrays: Arrays) -> Steps[None]:
        writer.neighbour_counts[self.name] = yield from writer.write_lists(self.name, _pack_lists(arrays))

    def read(self, source: ArtifactSource) -> Steps[NeighbourIndex]:
        """Return an index that reads lists on demand. It is empty if the generation lacks this artifact."""
        index = NeighbourIndex(
            source.catalogue,
            has_author_keys=self.has_author_keys,
            neighbour_count=source.manifest.neighbours.get(self.name, 0),
            is_unbounded=source.is_embedded,  # an embedded Redis is slow to read, and already holds a larger copy
        )
        self.attach_value(index, source)
        if source.is_serving:
            yield from index.prefetch_lists(source.counters)
        return index

    def attach_value(self, value: NeighbourIndex, source: ArtifactSource) -> None:
        value.read_lists = partial(source.reader.read_lists, source.manifest.name, self.name)


class ShardedNeighbours(NeighbourArtifact):
    """Neighbours that steps compute and write in shards, if the dataset has several chunks."""

    def write_shards(self, dataset: PartitionedDataset) -> Steps[int]:
        """Write the lists that `build` would return for the whole `dataset`, and return their total length."""
        raise NotImplementedError


def write_neighbour_shard(context: StepContext, name: str, arrays: Arrays, seeds: Indices | None = None) -> Steps[int]:
    """Write lists of the artifact `name`, and return their total length. List i is that of `keys[seeds[i]]`."""
    return context.writer.write_lists(name, _pack_lists(arrays, seeds))


def make_neighbour_arrays(keys: Keys, offsets: Offsets, indices: Indices, scores: Any) -> Arrays:
    """Return a CSR matrix in which the neighbours of `keys[i]` are `keys[indices[offsets[i] : offsets[i + 1]]]`.

    `scores` is parallel to `indices`, and descends within each list.
    """
    return {"keys": keys, "offsets": offsets, "indices": indices, "scores": scores}


def _pack_lists(arrays: Arrays, seeds: Indices | None = None) -> Iterator[tuple[int, bytes]]:
    """Yield each key that has neighbours, with its list as NEIGHBOUR_DTYPE bytes."""
    keys = arrays["keys"]
    seed_keys = keys if seeds is None else keys[seeds]
    offsets = arrays["offsets"].tolist()
    for first in range(0, len(seed_keys), _PACK_BATCH_SIZE):
        last = min(first + _PACK_BATCH_SIZE, len(seed_keys))
        start = offsets[first]
        stop = offsets[last]
        entries = np.empty(stop - start, NEIGHBOUR_DTYPE)
        entries["key"] = keys[arrays["indices"][start:stop]]
        entries["score"] = arrays["scores"][start:stop]
        for i, key in enumerate(seed_keys[first:last].tolist(), first):
            if offsets[i] < offsets[i + 1]:
                yield key, entries[offsets[i] - start : offsets[i + 1] - start].tobytes()
