"""The item features that the blend ranker also uses."""

from feedloom.components.candidates import Candidates
from feedloom.components.context import Context
from feedloom.ranking.features import AFFINITY, AGE, DISTANCE, QUALITY, compute_features
from feedloom.ranking.model_features.base import HALF_LIVES, Columns, FeatureGroup


class ItemFeatures(FeatureGroup):
    names = ("age", "quality", "distance", "affinity")

    def compute_columns(self, context: Context, candidates: Candidates) -> Columns:
        # The popularity row is unused. This half-life avoids the creation of another popularity table.
        table = compute_features(context, candidates.rows, HALF_LIVES["2d"])
        return {"age": table[AGE], "quality": table[QUALITY], "distance": table[DISTANCE], "affinity": table[AFFINITY]}
