"""The five features of a candidate that the blend ranker combines, and the conversion of its log score."""

import math

import numpy as np

from feedloom.components.context import AFFINITY_HALF_LIFE, Context
from feedloom.filtering.request_state import REQUEST_STATE, RequestState, get_author_affinity
from feedloom.index.geo import compute_haversine_km
from feedloom.index.popularity import scale_into
from feedloom.kernels.hash_table import create_hash_table, get_value, mix_bits, set_value
from feedloom.kernels.jit import compile_kernel, inline_kernel
from feedloom.kernels.simd import prefetch_element
from feedloom.kernels.types import FLOAT, FLOAT64_ARRAY, INT32_ARRAY, Floats, Rows

FEATURE_NAMES = ("age", "quality", "popularity", "distance", "affinity")
AGE, QUALITY, POPULARITY, DISTANCE, AFFINITY = range(len(FEATURE_NAMES))
_MAX_LINEAR_LOG_SCORE = 300


@inline_kernel
def exponentiate_score(log_score: float) -> float:
    """Return `exp(log_score)`, compressed beyond ±300 so that weights in the hundreds keep the order of scores."""
    excess = abs(log_score) - _MAX_LINEAR_LOG_SCORE
    if excess > 0:
        log_score = math.copysign(_MAX_LINEAR_LOG_SCORE + math.log(1 + excess), log_score)
    return math.exp(log_score)


def compute_features(context: Context, rows: Rows, half_life: float | None = None) -> Floats:
    """Return a matrix of shape (`FEATURE_NAMES`, `rows`). `half_life`, in seconds, is that of the popularity.

    Age is in seconds, quality from 0 to 1, and distance in kilometres. Popularity is the decayed event weight on the
    item, and affinity the user's decayed event weight on its author. An unknown quality or distance is NaN.
    """
    popularity = context.get_popularity_table(half_life)
    return gather_features(context.request_state, rows, popularity.sums, popularity.get_decay_factor(context.now))


@compile_kernel(REQUEST_STATE, INT32_ARRAY, FLOAT64_ARRAY, FLOAT, checked=False)
def gather_features(request_state: RequestState, rows: Rows, popularity_sums: Floats, decay_factor: float) -> Floats:
    """Return the result of `compute_features`, given the sums and the decay factor of its popularity table."""
    items = request_state.eligibility.items
    bounds = request_state.eligibility.bounds
    authors, affinities, _ = get_author_affinity(request_state, AFFINITY_HALF_LIFE)
    author_indices = create_hash_table(4 * len(authors))  # from 1, because 0 means absent
    for index, author in enumerate(authors):
        set_value(author_indices, mix_bits(author), index + 1)

    features = np.empty((len(FEATURE_NAMES), len(rows)))
    for index, row in enumerate(rows):
        prefetch_element(popularity_sums, row)
        item = items[np.uint32(row)]  # an unsigned index skips numba's test for a negative one
        author_index = get_value(author_indices, mix_bits(item.author))
        features[AGE, index] = bounds.now - item.created
        features[QUALITY, index] = item.quality
        features[AFFINITY, index] = affinities[author_index - 1] if author_index else 0.0
        if math.isnan(bounds.lat + item.lat):
            features[DISTANCE, index] = math.nan
        else:
            features[DISTANCE, index] = compute_haversine_km(bounds.lat, bounds.lon, item.lat, item.lon)
    scale_into(popularity_sums, rows, decay_factor, features[POPULARITY])
    return features
