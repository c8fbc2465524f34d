"""Decayed popularity at each of `HALF_LIVES`."""

import numpy as np

from feedloom.components.candidates import Candidates
from feedloom.components.context import Context
from feedloom.ranking.model_features.base import HALF_LIVES, MIN_DIVISOR, Columns, FeatureGroup

_VALUE_NAMES = [f"popularity_{label}" for label in HALF_LIVES]
_RELATIVE_NAMES = [f"{name}_to_best" for name in _VALUE_NAMES]
_TREND_NAMES = [f"{name}_trend" for name in _VALUE_NAMES[:-1]]


class PopularityFeatures(FeatureGroup):
    """`_to_best` divides by the maximum over the candidates, and `_trend` by the value at the next longer half-life."""

    names = tuple(
        name
        for label in HALF_LIVES
        for name in (f"popularity_{label}", f"popularity_{label}_to_best", f"popularity_{label}_trend")
        if name in (*_VALUE_NAMES, *_RELATIVE_NAMES, *_TREND_NAMES)
    )

    def compute_columns(self, context: Context, candidates: Candidates) -> Columns:
        tables = map(context.get_popularity_table, HALF_LIVES.values())
        values = np.array([table.get_values(candidates.rows, context.now) for table in tables])
        relative_values = values * (1 / values.max(axis=1, keepdims=True, initial=MIN_DIVISOR))
        return {
            **dict(zip(_VALUE_NAMES, values, strict=True)),
            **dict(zip(_RELATIVE_NAMES, relative_values, strict=True)),
            **dict(zip(_TREND_NAMES, values[:-1] / values[1:], strict=True)),
        }
