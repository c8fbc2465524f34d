import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from feedloom import Engine, Item
from feedloom.index.geo import EARTH_RADIUS_KM, compute_adjacent_cells
from feedloom.nomination.cell_cover import find_covering_cells


def compute_destination(lat, lon, distance, bearing):
    lat, angle = math.radians(lat), distance / EARTH_RADIUS_KM
    sin_lat = math.sin(lat) * math.cos(angle) + math.cos(lat) * math.sin(angle) * math.cos(bearing)
    east = math.atan2(
        math.sin(bearing) * math.sin(angle),
        math.cos(lat) * math.cos(angle) - math.sin(lat) * math.sin(angle) * math.cos(bearing),
    )
    return math.degrees(math.asin(max(min(sin_lat, 1), -1))), (lon + math.degrees(east) + 180) % 360 - 180


@given(st.floats(-90, 90), st.floats(-180, 180), st.floats(0.1, 20_000), st.integers(1, 3))
def test_cover_contains_every_point_of_the_circle_and_no_cell_twice(lat, lon, radius, precision):
    keys = find_covering_cells(lat, lon, radius, precision, 1 << 15).tolist()
    assert len(cover := set(keys)) == len(keys)
    for degrees in range(0, 360, 10):
        point = compute_destination(lat, lon, radius, math.radians(degrees))
        is_southmost_row = point[0] < -90 + 180 / 2 ** (5 * precision // 2)
        assert compute_adjacent_cells(*point, precision)[1 if is_southmost_row else 4] in cover


@pytest.mark.parametrize("nominator", [{}, {"order": "popular"}, {"kind": "gravity"}, {"precision": 9, "widest": 9}])
@pytest.mark.parametrize("location", [(48, 11), (-17, 179.99), (78, -180), (89.9, 30), (-90, 0)])
def test_nominator_returns_exactly_the_items_within_max_distance(server, nominator, location):
    generator, distances = random.Random(0), [0.5 * 1.31**index for index in range(39)]
    items = [Item(f"unplaced{index}") for index in range(300)]  # a cover with more cells than items is not used
    for index, distance in enumerate(distances):
        lat, lon = compute_destination(*location, distance, generator.uniform(0, math.tau))
        items.append(Item(index, lat=lat, lon=lon))
    config = {"surfaces": {"near": {"max_distance": 100, "nominators": {"geohash": nominator}}}}
    with Engine(server.client, config=config) as engine:
        engine.add_items(items)
        for max_distance in (None, 3, 30, 250, 2000, 1e6):
            page = engine.feed(None, "near", location=location, max_distance=max_distance, limit=50)
            expected = {str(index) for index, distance in enumerate(distances) if distance < (max_distance or 100)}
            assert set(page.ids) == expected
