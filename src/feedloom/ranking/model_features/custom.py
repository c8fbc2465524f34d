"""A feature that a plug-in registers, as a group of one."""

import numpy as np

from feedloom.components.candidates import Candidates
from feedloom.components.context import Context
from feedloom.components.ranking import Feature
from feedloom.components.registry import find_component, list_kinds
from feedloom.errors import ConfigError, suggest_name
from feedloom.ranking.model_features.base import Columns, FeatureGroup


class CustomFeature(FeatureGroup):
    def __init__(self, kind: str) -> None:
        """Raises ValueError if no feature is registered as `kind`."""
        super().__init__(sources=())
        feature_class = find_component(Feature.role, kind)
        if feature_class is None or not issubclass(feature_class, Feature):
            raise ValueError(f"no feature {kind!r} is registered; {suggest_name(kind, list_kinds(Feature.role))}")
        self._feature = feature_class(name=kind, kind=kind)
        self.names = (kind,)

    def compute_columns(self, context: Context, candidates: Candidates) -> Columns:
        column = np.empty(len(candidates.rows), np.float32)
        try:
            column[:] = self._feature.values(context, candidates.copy())
        except Exception as error:
            raise ConfigError(f"the feature {self._feature.name!r} failed: {error!r}") from error
        return {self._feature.name: column}
