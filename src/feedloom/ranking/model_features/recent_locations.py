"""The candidate's distance from the items on which the user recently had a positive event."""

import math

import numpy as np
from numpy.typing import NDArray

from feedloom.components.candidates import Candidates
from feedloom.components.context import Context
from feedloom.index.catalogue_arrays import ITEM_ARRAY
from feedloom.kernels.jit import compile_kernel
from feedloom.kernels.types import FLOAT64_ARRAY, INT32_ARRAY, Floats, Records, Rows
from feedloom.ranking.model_features.base import KM_PER_DEGREE, Columns, FeatureGroup

_MAX_EVENT_COUNT = 32
_SQUARED_BANDWIDTH_KM = np.float32(0.04)  # of the Cauchy density kernel: 200 m


class RecentLocationFeatures(FeatureGroup):
    names = ("haunts_nearest", "haunts_density")

    def compute_columns(self, context: Context, candidates: Candidates) -> Columns:
        history = context.history
        min_squared_km, densities = _compute_proximity(
            context.catalogue.items, candidates.rows, history.rows[:_MAX_EVENT_COUNT], history.weights
        )
        return {"haunts_nearest": min_squared_km, "haunts_density": densities}


@compile_kernel(ITEM_ARRAY, INT32_ARRAY, INT32_ARRAY, FLOAT64_ARRAY, checked=False)
def _compute_proximity(
    items: Records, rows: Rows, history_rows: Rows, event_weights: Floats
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """For each of `rows`, return the squared kilometres to the nearest recent location, and their kernel density.

    The arithmetic is in float32, which doubles the width of the vectorised inner loop.
    """
    latitudes = np.empty(len(rows), np.float32)
    longitudes = np.empty(len(rows), np.float32)
    for index, row in enumerate(rows):
        latitudes[index] = items[row].lat
        longitudes[index] = items[row].lon
    min_squared_km = np.full(len(rows), np.inf, np.float32)
    densities = np.zeros(len(rows), np.float32)
    location_count = 0
    for event_index, row in enumerate(history_rows):
        latitude = items[row].lat
        longitude = items[row].lon
        if event_weights[event_index] <= 0 or math.isnan(latitude):
            continue
        location_count += 1
        km_per_longitude_degree = np.float32(KM_PER_DEGREE * math.cos(math.radians(latitude)))
        for index in range(len(rows)):
            north_km = (latitudes[index] - latitude) * np.float32(KM_PER_DEGREE)
            east_degrees = abs(longitudes[index] - longitude)
            east_km = min(east_degrees, np.float32(360) - east_degrees) * km_per_longitude_degree
            squared_km = north_km * north_km + east_km * east_km
            min_squared_km[index] = squared_km if squared_km < min_squared_km[index] else min_squared_km[index]
            densities[index] += _SQUARED_BANDWIDTH_KM / (_SQUARED_BANDWIDTH_KM + squared_km)
    for index in range(len(rows)):
        if min_squared_km[index] == np.inf:
            min_squared_km[index] = math.nan
        densities[index] /= np.float32(location_count)
    return min_squared_km, densities
