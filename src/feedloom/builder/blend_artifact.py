"""The learned blends as an artifact. The builder trains them after the other artifacts, on which they depend."""

from collections.abc import Sequence
from typing import ClassVar, Self

import numpy as np

from feedloom.builder.artifact import Artifact, ArtifactName
from feedloom.index.catalogue import Catalogue
from feedloom.models.blend_model import BlendModel, BlendSurface
from feedloom.storage.array_encoding import Arrays

BLENDS = "blends"


class BlendArtifact(Artifact):
    """Its value is a list with the model of each of `surfaces` that has had enough requests to train on."""

    built_in: ClassVar[bool] = True

    name: ArtifactName = BLENDS
    surfaces: list[BlendSurface]

    def merge(self, other: Self) -> Self:
        additions = [surface for surface in other.surfaces if surface not in self.surfaces]
        return self.model_copy(update={"surfaces": self.surfaces + additions})

    def load(self, arrays: Arrays, catalogue: Catalogue) -> list[BlendModel]:
        return decode_models(arrays)


def decode_models(arrays: Arrays) -> list[BlendModel]:
    return [BlendModel.model_validate_json(array.tobytes(), extra="ignore") for array in arrays.values()]


def encode_models(models: Sequence[BlendModel]) -> Arrays:
    """Return the input of `BlendArtifact.load`: one array of UTF-8 JSON for each model."""
    return {str(i): np.frombuffer(model.model_dump_json().encode(), np.uint8) for i, model in enumerate(models)}
