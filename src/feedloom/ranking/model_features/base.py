"""The interface of a feature group, and the constants that groups share."""

import math
from collections.abc import Mapping, Sequence

from numpy.typing import ArrayLike

from feedloom.components.candidates import Candidates
from feedloom.components.context import Context
from feedloom.index.geo import EARTH_RADIUS_KM

Columns = Mapping[str, ArrayLike]  # by feature name: one value for each candidate, or one for all

# In seconds, by the label in the feature names. A process keeps one popularity table for each.
HALF_LIVES = {"10m": 600.0, "1h": 3600.0, "6h": 21600.0, "2d": 172800.0, "14d": 1209600.0, "180d": 15552000.0}
KM_PER_DEGREE = math.radians(EARTH_RADIUS_KM)
MIN_DIVISOR = 1e-300


class FeatureGroup:
    """Features that are computed together. A subclass sets `names` and implements `compute_columns`."""

    names: Sequence[str]

    def __init__(self, sources: Sequence[str]) -> None:
        """`sources` are the names of the nominators with which the model is trained."""
        self.sources = sources

    def compute_columns(self, context: Context, candidates: Candidates) -> Columns:
        """Return a column for each of `names`. A division by zero gives NaN or infinity, with no warning."""
        raise NotImplementedError
