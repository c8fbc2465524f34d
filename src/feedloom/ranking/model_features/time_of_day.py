"""The request's position in the daily and weekly cycles."""

from feedloom.components.candidates import Candidates
from feedloom.components.context import Context
from feedloom.ranking.model_features.base import Columns, FeatureGroup

_EPOCH_WEEKDAY = 3  # 1 January 1970 was a Thursday


class TimeFeatures(FeatureGroup):
    """Both are in UTC. `utc_hour` has a fraction, and `utc_weekday` is 0 on Monday."""

    names = ("utc_hour", "utc_weekday")

    def compute_columns(self, context: Context, candidates: Candidates) -> Columns:
        day, seconds = divmod(context.now, 86400)
        return {"utc_hour": seconds / 3600, "utc_weekday": (day + _EPOCH_WEEKDAY) % 7}
