"""Assembles the columns of the feature groups into the matrix that a model reads."""

from collections.abc import Collection, Sequence
from pkgutil import resolve_name

import numpy as np

from feedloom.components.candidates import Candidates
from feedloom.components.context import Context
from feedloom.errors import InputError
from feedloom.models.model_file import AttributeFeature
from feedloom.models.tree_ensemble import FeatureTable
from feedloom.ranking.model_features.attributes import AttributeFeatures
from feedloom.ranking.model_features.base import FeatureGroup
from feedloom.ranking.model_features.custom import CustomFeature

# "module:class" in this package. A new model has its features in this order.
BUILT_IN_GROUPS = (
    "item:ItemFeatures",
    "popularity:PopularityFeatures",
    "activity:ActivityFeatures",
    "tag_affinity:TagAffinityFeatures",
    "tag_affinity:SignedTagAffinityFeatures",
    "time_of_day:TimeFeatures",
    "recent_locations:RecentLocationFeatures",
    "text:TextFeatures",
    "embedding:EmbeddingFeatures",
    "sources:SourceFeatures",
    "engagement:EngagementFeatures",
)


class FeatureExtractor:
    """Computes features for a model with the nominators `sources`, the plug-in features `custom`, and `attributes`.

    With `required_names`, it returns only those features and runs only their groups. `names` lists the features that it
    returns, and `available_names` all that exist.
    """

    def __init__(
        self,
        sources: Sequence[str],
        custom: Sequence[str],
        required_names: Collection[str] | None = None,
        attributes: Sequence[AttributeFeature] = (),
    ) -> None:
        self.sources = list(sources)
        groups: list[FeatureGroup] = [resolve_name(f"{__package__}.{path}")(self.sources) for path in BUILT_IN_GROUPS]
        groups += map(CustomFeature, custom)
        self.available_names = [name for group in groups for name in group.names]
        self.available_names += [feature.name for feature in attributes]
        groups.append(
            AttributeFeatures(
                [feature for feature in attributes if required_names is None or feature.name in required_names]
            )
        )
        self.names: list[str] = []
        self._groups: list[tuple[FeatureGroup, list[tuple[int, str]]]] = []  # each with its (table row, name) pairs
        for group in groups:
            names = [name for name in group.names if required_names is None or name in required_names]
            if names:
                self._groups.append((group, list(enumerate(names, len(self.names)))))
                self.names += names

    def compute_table(self, context: Context, candidates: Candidates) -> FeatureTable:
        """Return the features, with one row for each of `names` and one column for each candidate."""
        table = np.empty((len(self.names), len(candidates.rows)), np.float32)
        with np.errstate(all="ignore"):
            for group, table_rows in self._groups:
                columns = group.compute_columns(context, candidates)
                for table_row, name in table_rows:
                    table[table_row] = columns[name]
        return table


def check_features(kinds: Sequence[str]) -> None:
    """Raise InputError unless `kinds` are registered plug-in features whose names no other feature can have."""
    if isinstance(kinds, str):
        raise InputError(f"features must be a list of names, not the text {kinds!r}")
    try:
        names = FeatureExtractor([], kinds).names
    except ValueError as error:
        raise InputError(str(error)) from None
    for kind in kinds:
        if names.count(kind) > 1 or "." in kind:
            raise InputError(f"the feature {kind!r} needs a name of its own: it must be unique and contain no '.'")
