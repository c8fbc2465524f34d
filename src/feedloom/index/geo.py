"""Geohash cells as positions on an integer grid, and great-circle distances. Coordinates are in degrees."""

import math
from typing import Any

import numpy as np

from feedloom.kernels.hash_table import mix_bits
from feedloom.kernels.jit import compile_kernel, inline_kernel
from feedloom.kernels.types import FLOAT, FLOAT64_ARRAY, INT, Floats, Keys, Records

EARTH_RADIUS_KM = 6371.0088
_MAX_PLANAR_RADIANS = 0.005  # about 30 km, within which the planar formula has a relative error of about 1e-6


@inline_kernel
def _locate_cell(lat: Any, lon: Any, precision: Any) -> Any:
    """Return the column and row of the cell that contains a point, and the grid's column and row counts."""
    # A geohash of n characters has 5n bits, which alternate between longitude and latitude.
    column_count = 1 << ((5 * precision + 1) // 2)
    row_count = 1 << (5 * precision // 2)
    column = int((np.float64(lon) + 180) / 360 * column_count)
    row = int((np.float64(lat) + 90) / 180 * row_count)
    return column % column_count, min(row, row_count - 1), column_count, row_count


@inline_kernel
def _hash_cell(column: Any, row: Any, precision: Any) -> Any:
    return mix_bits(precision << 60 | column << 30 | row)


@inline_kernel
def compute_cell_key(lat: Any, lon: Any, precision: Any) -> Any:
    """Return the group key of the cell that contains a point, for a geohash of `precision` characters."""
    column, row, _, _ = _locate_cell(lat, lon, precision)
    return _hash_cell(column, row, precision)


@compile_kernel(FLOAT, FLOAT, INT, checked=False)
def compute_adjacent_cells(lat: float, lon: float, precision: int) -> Keys:
    """Return the keys of a point's cell and its neighbours: nine, or six at a pole. Longitude wraps around."""
    centre_column, centre_row, column_count, row_count = _locate_cell(lat, lon, precision)
    cell_keys = np.empty(9, np.int64)
    cell_count = 0
    for row in range(max(centre_row - 1, 0), min(centre_row + 2, row_count)):
        for column in range(centre_column - 1, centre_column + 2):
            cell_keys[cell_count] = _hash_cell(column % column_count, row, precision)
            cell_count += 1
    return cell_keys[:cell_count]


@inline_kernel
def compute_haversine_km(lat: Any, lon: Any, other_lat: Any, other_lon: Any) -> Any:
    """Return the great-circle distance between two points, or NaN if a coordinate is NaN."""
    lat_delta = math.radians(other_lat - lat)
    lon_delta = math.radians(other_lon - lon)
    if abs(lat_delta) < _MAX_PLANAR_RADIANS and abs(lon_delta) < _MAX_PLANAR_RADIANS:
        # Expand the cosine of the mean latitude around `lat`, so that the trigonometry is invariant in callers' loops.
        cos_lat = math.cos(math.radians(lat))
        sin_lat = math.sin(math.radians(lat))
        cos_mean_lat = cos_lat - lat_delta / 2 * (sin_lat + lat_delta / 4 * cos_lat)
        return EARTH_RADIUS_KM * math.sqrt(lat_delta**2 + (lon_delta * cos_mean_lat) ** 2)
    cos_product = math.cos(math.radians(lat)) * math.cos(math.radians(other_lat))
    haversine = math.sin(lat_delta / 2) ** 2 + cos_product * math.sin(lon_delta / 2) ** 2
    return 2 * EARTH_RADIUS_KM * math.asin(math.sqrt(1.0 if haversine > 1 else haversine))


def compute_distances(locations: Records, origins: Any, destinations: Any) -> Floats:
    """Return the kilometres between `locations[origins]` and `locations[destinations]`, which have `lat` and `lon`."""
    lat = locations["lat"]
    lon = locations["lon"]
    return _compute_paired_distances(
        lat[origins].astype(float),
        lon[origins].astype(float),
        lat[destinations].astype(float),
        lon[destinations].astype(float),
    )


@compile_kernel(FLOAT64_ARRAY, FLOAT64_ARRAY, FLOAT64_ARRAY, FLOAT64_ARRAY)
def _compute_paired_distances(lat: Floats, lon: Floats, other_lat: Floats, other_lon: Floats) -> Floats:
    distances = np.empty(len(lat))
    for i in range(len(lat)):
        distances[i] = compute_haversine_km(lat[i], lon[i], other_lat[i], other_lon[i])
    return distances
