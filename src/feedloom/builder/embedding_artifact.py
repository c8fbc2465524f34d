"""The approximate nearest neighbour index of the embeddings, for a catalogue that is too large to search exactly."""

import logging
from importlib.util import find_spec
from itertools import compress
from typing import Annotated, ClassVar, Self

import numpy as np
from pydantic import Field
lazy import faiss

from feedloom.builder.artifact import Artifact, ArtifactName
from feedloom.builder.dataset import BuildDataset
from feedloom.index.catalogue import Catalogue
from feedloom.storage.array_encoding import Arrays
from feedloom.storage.embedding_encoding import compute_checksums, select_latest_space, stack_codes
from feedloom.storage.item_records import get_embedding
lazy from feedloom.builder.embedding_training import train_index, tune_probe_count
lazy from feedloom.index.embedding_index import EmbeddingIndex

EMBEDDING_INDEX = "embeddings"
MAX_EXACT_COMPONENTS = 1 << 22  # items times dimension: the default size up to which the search is exact
ItemLimit = Annotated[int, Field(ge=0, le=2**31)]
_log = logging.getLogger("feedloom")


class EmbeddingArtifact(Artifact):
    """Its value is an `EmbeddingIndex`, or None if the build had at most `max_exact_items` vectors or lacked faiss."""

    built_in: ClassVar[bool] = True
    is_replay_safe: ClassVar[bool] = True
    reads_events: ClassVar[bool] = False

    name: ArtifactName = EMBEDDING_INDEX
    max_exact_items: list[ItemLimit | None] = Field(default=[None])  # of each declaring nominator

    def build(self, dataset: BuildDataset) -> Arrays:
        (_, dimension), embeddings = select_latest_space(list(map(get_embedding, dataset.item_records)))
        has_embedding = list(map(bool, embeddings))
        embeddings = list(compress(embeddings, has_embedding))
        if not embeddings or all(len(embeddings) <= resolve_exact_limit(n, dimension) for n in self.max_exact_items):
            return {}
        if find_spec("faiss") is None:
            _log.warning(
                "Requests search all %d embeddings exactly; pip install 'feedloom[faiss]' to index them.",
                len(embeddings),
            )
            return {}
        codes = stack_codes(embeddings)
        index = train_index(codes)
        return {
            "index": faiss.serialize_index(index),
            "probe_count": np.array(tune_probe_count(index, codes)),
            "keys": dataset.item_keys[has_embedding],
            "checksums": compute_checksums(embeddings),
        }

    def load(self, arrays: Arrays, catalogue: Catalogue) -> EmbeddingIndex | None:
        table = catalogue.embeddings
        if not arrays or table is None:
            return None
        index = faiss.deserialize_index(arrays["index"])
        rows = catalogue.row_index.find(arrays["keys"])
        if index.d != table.dimension or not (table.checksums[rows] == arrays["checksums"]).any():
            return None  # the space has changed since the build
        return EmbeddingIndex(index, int(arrays["probe_count"]), table, rows, arrays["checksums"])

    def merge(self, other: Self) -> Self:
        limits = dict.fromkeys([*self.max_exact_items, *other.max_exact_items])
        return self.model_copy(update={"max_exact_items": list(limits)})


def resolve_exact_limit(max_exact_items: int | None, dimension: int) -> int:
    """Return the number of vectors up to which a search is exact."""
    return MAX_EXACT_COMPONENTS // dimension if max_exact_items is None else max_exact_items
