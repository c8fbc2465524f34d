"""Statistics of the user's recent events, and the candidate's age and popularity relative to them."""

import math
from typing import Any, NamedTuple

from feedloom.components.candidates import Candidates
from feedloom.components.context import Context
from feedloom.index.catalogue_arrays import ITEM_ARRAY
from feedloom.kernels.jit import compile_kernel, inline_kernel
from feedloom.kernels.types import FLOAT, FLOAT64_ARRAY, INT32_ARRAY, Floats, Records, Rows
from feedloom.ranking.model_features.base import HALF_LIVES, KM_PER_DEGREE, Columns, FeatureGroup

_RECENT_EVENT_COUNT = 32
_SESSION_SECONDS = 3600
_MIN_AGE_SECONDS = 60.0
_STEP_OFFSET_KM = 0.01  # keeps the logarithm of a distance finite


class ActivityStatistics(NamedTuple):
    """Statistics of the user's recent events. The means are NaN if there is no event."""

    idle_seconds: float  # since the latest event
    session_event_count: float
    mean_weight: float
    typical_age: float  # geometric mean, in seconds, of the item's age at the event
    typical_popularity: float  # geometric mean of 1 + the item's long-term popularity
    mean_trend: float  # medium-term popularity over 1 + long-term popularity
    typical_step_km: float  # geometric mean of the distance between consecutive items
    last_item_age: float  # seconds


class ActivityFeatures(FeatureGroup):
    names = (
        "events",
        "idle",
        "events_lately",
        "event_weight",
        "usual_age",
        "usual_popularity",
        "usual_trend",
        "usual_step",
        "age_to_idle",
        "age_to_usual",
        "age_to_last",
        "popularity_to_usual",
        "popularity_to_age",
        "people",
        "popularity_to_people",
    )

    def compute_columns(self, context: Context, candidates: Candidates) -> Columns:
        now = context.now
        history = context.history
        items = context.catalogue.items
        recent_rows = history.rows[:_RECENT_EVENT_COUNT]
        long_term_table = context.get_popularity_table(HALF_LIVES["180d"])
        medium_term = context.get_popularity_table(HALF_LIVES["14d"]).get_values(recent_rows, now)
        long_term = long_term_table.get_values(recent_rows, now)
        statistics = ActivityStatistics._make(
            _compute_statistics(items, recent_rows, history.weights, history.ages, medium_term, long_term, now)
        )
        ages = now - items["created"][candidates.rows] + 1
        popularity = long_term_table.get_values(candidates.rows, now) + 1
        unique_users = context.get_popularity_table(HALF_LIVES["180d"], True).get_values(candidates.rows, now)
        return {
            "events": len(history.rows),
            "idle": statistics.idle_seconds,
            "events_lately": statistics.session_event_count,
            "event_weight": statistics.mean_weight,
            "usual_age": statistics.typical_age,
            "usual_popularity": statistics.typical_popularity,
            "usual_trend": statistics.mean_trend,
            "usual_step": statistics.typical_step_km,
            "age_to_idle": ages / (statistics.idle_seconds + 1),
            "age_to_usual": ages / statistics.typical_age,
            "age_to_last": ages / (statistics.last_item_age + 1),
            "popularity_to_usual": popularity / statistics.typical_popularity,
            "popularity_to_age": popularity / ages,
            "people": unique_users,
            "popularity_to_people": popularity / (unique_users + 1),
        }


@inline_kernel
def _compute_equirectangular_km(item: Any, other: Any) -> float:
    """Return the approximate distance between two catalogue records."""
    east_degrees = (item.lon - other.lon + 180) % 360 - 180
    return KM_PER_DEGREE * math.hypot(item.lat - other.lat, east_degrees * math.cos(math.radians(item.lat)))


@compile_kernel(ITEM_ARRAY, INT32_ARRAY, *[FLOAT64_ARRAY] * 4, FLOAT, checked=False)
def _compute_statistics(
    items: Records, rows: Rows, weights: Floats, ages: Floats, medium_term: Floats, long_term: Floats, now: float
) -> tuple[float, ...]:
    """Return the fields of `ActivityStatistics` for the first `len(rows)` events, which are newest first."""
    session_event_count = 0.0
    weight_sum = 0.0
    log_age_sum = 0.0
    log_popularity_sum = 0.0
    trend_sum = 0.0
    log_step_sum = 0.0
    for index, row in enumerate(rows):
        if ages[index] < _SESSION_SECONDS:
            session_event_count += 1
        popularity = max(long_term[index], 0.0) + 1
        weight_sum += weights[index]
        log_age_sum += math.log(max(now - ages[index] - items[row].created, _MIN_AGE_SECONDS))
        log_popularity_sum += math.log(popularity)
        trend_sum += max(medium_term[index], 0.0) / popularity
        if index > 0:
            log_step_sum += math.log(_compute_equirectangular_km(items[row], items[rows[index - 1]]) + _STEP_OFFSET_KM)
    count = float(len(rows))
    return (
        ages[0] if count else math.nan,
        session_event_count,
        weight_sum / count,
        math.exp(log_age_sum / count),
        math.exp(log_popularity_sum / count),
        trend_sum / count,
        math.exp(log_step_sum / (count - 1)) if count > 1 else math.nan,
        now - items[rows[0]].created if count else math.nan,
    )
