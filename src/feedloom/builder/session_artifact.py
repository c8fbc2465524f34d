"""The session index as an artifact. A generation stores the latest interactions, and each process adds later ones."""

from functools import cached_property
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from feedloom.builder.artifact import Artifact, ArtifactName
from feedloom.builder.dataset import BuildDataset
from feedloom.index.artifacts import ArtifactSource
from feedloom.index.catalogue import Catalogue
from feedloom.index.sessions import Interactions, SessionIndex, compute_interaction_changes, sort_interactions
from feedloom.kernels.hash_table import GOLDEN_RATIO_64
from feedloom.kernels.types import Keys
from feedloom.storage.array_encoding import Arrays
from feedloom.storage.stamps import compute_type_code
from feedloom.storage.steps import Steps

SESSIONS = "sessions"
DEFAULT_MAX_INTERACTIONS = 200_000
InteractionCount = Annotated[int, Field(ge=1, le=50_000_000)]


class SessionArtifact(Artifact):
    """Its value is a `SessionIndex`, which is never None: without stored arrays it has only the events since."""

    built_in: ClassVar[bool] = True
    has_mappable_value: ClassVar[bool] = True
    is_replay_safe: ClassVar[bool] = True  # a search ignores the interactions that are later than its clock

    name: ArtifactName = SESSIONS
    types: list[str] | None = None  # of the positive events that count; None for all
    max_interactions: InteractionCount = DEFAULT_MAX_INTERACTIONS

    def build(self, dataset: BuildDataset) -> Arrays:
        """Return the latest interactions, including the changes that were written during the build's scan."""
        events = dataset.select_interactions(self._type_codes)
        item_keys = dataset.item_keys[dataset.event_items[events]]
        times_ms = np.rint(dataset.event_times[events] * 1000).astype(np.int64)
        interactions = np.column_stack([item_keys, times_ms, dataset.user_keys[dataset.event_users[events]]])
        if len(dataset.late_deltas):
            changes = compute_interaction_changes(dataset.late_deltas, dataset.type_weights, self._type_codes)
            is_removed = np.isin(_hash_pairs(interactions), _hash_pairs(changes.removed))
            interactions = np.concatenate([interactions[~is_removed], changes.added])
        return self._select_latest(interactions)

    def merge_arrays(self, first: Arrays, second: Arrays) -> Arrays:
        return self._select_latest(np.concatenate([first["interactions"], second["interactions"]]))

    def load(self, arrays: Arrays, catalogue: Catalogue) -> SessionIndex:
        return SessionIndex(catalogue, arrays["interactions"], self.max_interactions, self._type_codes)

    def read(self, source: ArtifactSource) -> Steps[SessionIndex]:
        index = yield from super().read(source)
        return index or self.load({"interactions": np.empty((0, 3), np.int64)}, source.catalogue)

    def _select_latest(self, interactions: Interactions) -> Arrays:
        max_count = self.max_interactions + 1  # the extra one sets the horizon
        if len(interactions) > max_count:
            interactions = interactions[interactions[:, 1] >= np.partition(interactions[:, 1], -max_count)[-max_count]]
        return {"interactions": sort_interactions(interactions)[-max_count:]}

    @cached_property
    def _type_codes(self) -> frozenset[int] | None:
        return None if self.types is None else frozenset(map(compute_type_code, self.types))


def _hash_pairs(interactions: Interactions) -> Keys:
    return interactions[:, 0] * GOLDEN_RATIO_64 + interactions[:, 2]
