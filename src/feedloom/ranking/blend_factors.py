"""The learned blend's features that do not depend on a candidate's sources, and their coefficients before training.

To add a factor, add a `FactorGroup` to FACTOR_GROUPS. Training and serving both call `compute_factors`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import types
from numpy.typing import NDArray

from feedloom.components.context import Context
from feedloom.filtering.request_state import REQUEST_STATE, RequestState
from feedloom.filtering.tag_affinity import score_tag_affinity
from feedloom.index.popularity import scale_into
from feedloom.index.profile import DatasetProfile
from feedloom.kernels.jit import compile_kernel, inline_kernel
from feedloom.kernels.types import FLOAT, FLOAT64_ARRAY, INT, INT32_ARRAY, Rows, Scores
from feedloom.ranking.features import AFFINITY, AGE, DISTANCE, POPULARITY, QUALITY, gather_features
from feedloom.ranking.model_features.base import HALF_LIVES

FeatureMatrix = NDArray[np.float32]  # shape (features, candidates)
FEATURE_MATRIX = types.float32[:, ::1]

_AGE_LABELS = "30m", "4h", "1d", "7d", "60d", "max"  # the upper ends of the age ranges
_LOG_AGE_BOUNDARIES = np.log([60, 1800, 14400, 86400, 604800, 5184000, 1e11]).astype(np.float32)
_HALF_LIFE_LABELS = "1h", "2d", "180d"
_RELATIVE_POPULARITY_SCALE = 100
_LINEAR_LIMIT = np.float32(1e-3)  # below this, log(1 + x) is x to within a millionth


class Factor(NamedTuple):
    """One feature. A larger value is better, unless its coefficient may be negative."""

    name: str
    option: str  # the ranker's option that multiplies its coefficient
    get_fixed_coefficient: Callable[[DatasetProfile], float]  # in log odds; the prior of training
    min_coefficient: float  # so that no dataset can reverse or cancel the meaning of a stated preference
    exposure_bias: float = 0.0  # the fraction of it that engagement rates replace, because it reflects what was shown


class FactorGroup(NamedTuple):
    """`write_values(context, rows, half_life, output)` fills one row of `output` for each of `factors`."""

    factors: list[Factor]
    write_values: Callable[[Context, Rows, float | None, FeatureMatrix], None]


def compute_factors(context: Context, rows: Rows, half_life: float | None) -> FeatureMatrix:
    """Return the value of each of FACTORS for the valid `rows`. A `half_life` replaces all those of the popularity."""
    values = np.empty((len(FACTORS), len(rows)), np.float32)
    start = 0
    for factors, write_values in FACTOR_GROUPS:
        write_values(context, rows, half_life, values[start : start + len(factors)])
        start += len(factors)
    return values


@inline_kernel
def compute_log1p(value: float) -> float:
    """Return `log(1 + value)` in single precision, or 0 for a negative `value`."""
    single = np.float32(min(max(value, 0.0), 1e30))
    return single if single < _LINEAR_LIMIT else np.log(np.float32(1) + single)  # type: ignore[return-value]


def _write_item_values(context: Context, rows: Rows, half_life: float | None, output: FeatureMatrix) -> None:
    table = context.view.counters.get_popularity_table(half_life or HALF_LIVES[_HALF_LIFE_LABELS[-1]], context.now)
    decay_factor = table.get_decay_factor(context.now)
    _transform_item_features(context.request_state, rows, table.sums, decay_factor, context.profile.typical_km, output)


@compile_kernel(REQUEST_STATE, INT32_ARRAY, FLOAT64_ARRAY, FLOAT, FLOAT, FEATURE_MATRIX, checked=False)
def _transform_item_features(
    request_state: RequestState, rows: Rows, sums: Scores, decay_factor: float, typical_km: float, output: FeatureMatrix
) -> None:
    """Write _ITEM_FACTORS. An unknown quality counts as 0.5, and an unknown distance as `typical_km`."""
    features = gather_features(request_state, rows, sums, decay_factor)
    tag_affinities = score_tag_affinity(request_state, rows)
    log_ages = np.empty(len(tag_affinities), np.float32)
    for i in range(len(tag_affinities)):
        quality = features[QUALITY, i]
        distance = features[DISTANCE, i]
        affinity = features[AFFINITY, i] / (0.5 + abs(features[AFFINITY, i]))
        output[0, i] = 0 if math.isnan(quality) else np.log(np.float32(0.5 + quality))
        output[1, i] = 0 if math.isnan(distance) else -np.log(np.float32(0.03 + 0.97 * distance / typical_km))
        output[2, i] = max(affinity, 0.0)
        output[3, i] = min(affinity, 0.0)
        output[4, i] = tag_affinities[i]
        output[5, i] = -compute_log1p(-features[POPULARITY, i])
        log_ages[i] = np.log(np.float32(60 + max(features[AGE, i], 0.0)))
    for age_range in range(len(_LOG_AGE_BOUNDARIES) - 1):
        low = _LOG_AGE_BOUNDARIES[age_range]
        high = _LOG_AGE_BOUNDARIES[age_range + 1]
        for i in range(len(log_ages)):
            output[6 + age_range, i] = low - min(max(log_ages[i], low), high)


def _write_popularity_values(context: Context, rows: Rows, half_life: float | None, output: FeatureMatrix) -> None:
    get_table = context.view.counters.get_popularity_table
    now = context.now
    for index, label in enumerate(_HALF_LIFE_LABELS):
        table = get_table(half_life or HALF_LIVES[label], now)
        _transform_popularity(table.sums, rows, table.get_decay_factor(now), 2 * index, output)


@compile_kernel(FLOAT64_ARRAY, INT32_ARRAY, FLOAT, INT, FEATURE_MATRIX, checked=False)
def _transform_popularity(sums: Scores, rows: Rows, decay_factor: float, first: int, output: FeatureMatrix) -> None:
    """Write the log popularity to `output[first]`, and the same relative to the top candidate's to the next row."""
    values = np.empty(len(rows))
    scale_into(sums, rows, decay_factor, values)
    max_value = 1e-300
    for value in values:
        max_value = max(max_value, value)
    relative_scale = _RELATIVE_POPULARITY_SCALE / max_value
    for i, value in enumerate(values):
        output[first, i] = compute_log1p(value)
        output[first + 1, i] = compute_log1p(value * relative_scale)


def _make_age_factor(label: str, scale: float) -> Factor:
    """Return the factor for the log age within one range. Together they are a falling, piecewise linear function."""
    return Factor(f"age_to_{label}", "freshness", lambda profile: scale * profile.novelty, 0.02, exposure_bias=1.0)


def _make_popularity_factors(label: str) -> list[Factor]:
    """Return the factors of one half-life. Their signs are free, so that a difference can measure a rise."""

    def get_fixed_coefficient(profile: DatasetProfile) -> float:
        nearest = min(_HALF_LIFE_LABELS, key=lambda other: abs(math.log(HALF_LIVES[other] / profile.half_life)))
        return 0.6 * profile.evidence * (1 - profile.novelty / 2) * (label == nearest)

    return [
        Factor(f"popularity_{label}", "popularity", lambda _: 0.0, -math.inf, exposure_bias=1.0),
        Factor(f"relative_popularity_{label}", "popularity", get_fixed_coefficient, -math.inf, exposure_bias=1.0),
    ]


_ITEM_FACTORS = [
    Factor("quality", "quality", lambda _: 1.0, 0.5),
    Factor("distance", "distance", lambda profile: 1.25 * profile.locality, 0.1),
    Factor("liked_author", "affinity", lambda profile: 0.5 * profile.loyalty, 0.05, exposure_bias=1.0),
    Factor("disliked_author", "affinity", lambda _: 1.5, 1.0),
    Factor("tags", "affinity", lambda _: 0.7, 0.1, exposure_bias=1.0),
    Factor("net_dislikes", "popularity", lambda _: 1.5, 1.0),
    *map(_make_age_factor, _AGE_LABELS, (0.3, 0.6, 0.8, 0.8, 0.8, 0.8), strict=True),
]
_POPULARITY_FACTORS = [factor for label in _HALF_LIFE_LABELS for factor in _make_popularity_factors(label)]
FACTOR_GROUPS = [
    FactorGroup(factors=_ITEM_FACTORS, write_values=_write_item_values),
    FactorGroup(factors=_POPULARITY_FACTORS, write_values=_write_popularity_values),
]
FACTORS = [factor for group in FACTOR_GROUPS for factor in group.factors]
