"""The text index as an artifact. The build stores its base segment, and the loaded index follows the catalogue."""

import logging
from functools import partial
from typing import ClassVar

from feedloom.builder.artifact import Artifact, ArtifactName
from feedloom.builder.dataset import BuildDataset
from feedloom.index.artifacts import ArtifactLoadError, ArtifactSource
from feedloom.index.catalogue import Catalogue
from feedloom.index.text_index import TEXT_INDEX, TextIndex, build_text_arrays
from feedloom.kernels.types import NO_ROWS, Rows
from feedloom.storage.array_encoding import Arrays
from feedloom.storage.generations import GenerationWriter
from feedloom.storage.steps import Steps

_log = logging.getLogger("feedloom")


class TextArtifact(Artifact):
    """Its value is a `TextIndex` of every item that was written before the request, even if no build has run."""

    built_in: ClassVar[bool] = True
    has_mappable_value: ClassVar[bool] = True
    is_replay_safe: ClassVar[bool] = True  # it does not depend on events
    reads_events: ClassVar[bool] = False

    name: ArtifactName = TEXT_INDEX

    def build(self, dataset: BuildDataset) -> Arrays:
        return build_text_arrays(dataset.items, dataset.item_records)

    def load(self, arrays: Arrays, catalogue: Catalogue) -> TextIndex:
        return TextIndex(catalogue, arrays)

    def write(self, writer: GenerationWriter, arrays: Arrays) -> Steps[None]:
        if arrays:
            yield from super().write(writer, arrays)

    def read(self, source: ArtifactSource) -> Steps[TextIndex]:
        """Return an index that observes the catalogue. Without a stored segment, every item is tokenized."""
        try:
            index: TextIndex | None = yield from super().read(source)
        except ArtifactLoadError:
            index = None
            _log.exception("The stored text index failed to load; each process indexes all items until the next build.")
        catalogue = source.catalogue
        if index is None:
            # An earlier generation's index has observed this catalogue, and published signatures if it saw any text.
            may_have_text = self.name not in catalogue.observers or len(catalogue.text_signatures) > 0
            index = TextIndex(catalogue, {}, may_have_text)
        self.attach_value(index, source)
        return index

    def attach_value(self, value: TextIndex, source: ArtifactSource) -> None:
        source.catalogue.observers[self.name] = partial(_update_index, value)
        _update_index(value, source.catalogue, NO_ROWS)


def _update_index(index: TextIndex, catalogue: Catalogue, rows: Rows) -> None:
    """Index the changed `rows`, and publish the signatures once an item has text."""
    index.update_rows(rows)
    if index.arrays is not None:
        catalogue.text_signatures = index.signatures
