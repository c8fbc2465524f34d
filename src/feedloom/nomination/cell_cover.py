"""The geohash cells that cover a circle on the globe."""

import math

import numpy as np

from feedloom.index.geo import EARTH_RADIUS_KM, compute_cell_key
from feedloom.kernels.jit import compile_kernel
from feedloom.kernels.types import FLOAT, INT, Keys

_MARGIN_KM = 0.01  # distances are computed from float32 coordinates, and cells from float64 ones


@compile_kernel(FLOAT, FLOAT, FLOAT, INT, INT)
def find_covering_cells(lat: float, lon: float, radius_km: float, precision: int, max_count: int) -> Keys:
    """Return the keys of the cells in the circle's bounding box, or no keys if there are more than `max_count`."""
    column_count = 1 << ((5 * precision + 1) // 2)
    row_count = 1 << (5 * precision // 2)
    width = 360 / column_count
    height = 180 / row_count
    angle = (radius_km + _MARGIN_KM) / EARTH_RADIUS_KM
    south = lat - math.degrees(angle)
    north = lat + math.degrees(angle)
    first_row = int((max(south, -90.0) + 90) / height)
    last_row = min(int((north + 90) / height), row_count - 1)
    first_column = 0
    box_columns = column_count  # a circle that contains a pole spans every longitude
    if south > -90 and north < 90:
        half_width = math.degrees(math.asin(min(math.sin(angle) / math.cos(math.radians(lat)), 1.0)))
        first_column = math.floor((lon - half_width + 180) / width)
        box_columns = min(math.floor((lon + half_width + 180) / width) - first_column + 1, column_count)
    cell_count = (last_row - first_row + 1) * box_columns
    keys = np.empty(cell_count if cell_count <= max_count else 0, np.int64)
    for index in range(len(keys)):
        row = first_row + index // box_columns
        column = (first_column + index % box_columns) % column_count
        keys[index] = compute_cell_key((row + 0.5) * height - 90, (column + 0.5) * width - 180, precision)
    return keys
