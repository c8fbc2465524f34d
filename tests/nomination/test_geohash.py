import geohash
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feedloom import Event, Item
from feedloom.index.geo import compute_adjacent_cells
from tests.helpers import HOUR, NOW, make_ids, make_items, make_like_events

TEN_METRES_IN_DEGREES = 0.00009


def make_geohash_engine(make_engine, **options):
    return make_engine(exposure="off", ranker={"kind": "merged"}, nominators={"geohash": options})


@given(st.floats(-80, 80), st.floats(-179.9, 179.9), st.integers(2, 8))
def test_cells_match_the_reference_geohash_library(lat, lon, precision):
    lat, lon = geohash.decode(geohash.encode(lat, lon, 10))  # avoids cell edges, where rounding differs
    centres = [geohash.decode(cell) for cell in geohash.expand(geohash.encode(lat, lon, precision))]
    assert set(compute_adjacent_cells(lat, lon, precision)) == {
        compute_adjacent_cells(*centre, precision)[4] for centre in centres
    }


@pytest.mark.parametrize(
    ("item", "user"),
    [
        ((TEN_METRES_IN_DEGREES, 0), (-1e-7, -1e-7)),
        ((5, -180 + TEN_METRES_IN_DEGREES), (5, 180)),
        ((90, 0), (90 - TEN_METRES_IN_DEGREES, 0)),
    ],
    ids=["cell edge", "antimeridian", "pole"],
)
def test_item_ten_metres_away_is_found_across_cell_boundaries(make_engine, item, user):
    engine = make_geohash_engine(make_engine, widest=6)
    engine.add_items([Item("near", lat=item[0], lon=item[1]), Item("far", lat=1, lon=1), Item("nowhere")])
    assert engine.feed("ann", location=user).ids == ["near"]
    assert engine.feed("ann").ids == []


def test_items_with_sufficient_or_unset_quality_follow_the_configured_order(make_engine):
    engine = make_geohash_engine(make_engine)
    engine.add_items(make_items(4, lat=10, lon=20, quality=[0.9, 0.2, None, 0.5].__getitem__))
    engine.record(make_like_events("u", "p1", "p2", "p3") + make_like_events("v", "p1", "p3"))
    assert engine.feed("ann", location=(10, 20)).ids == ["p0", "p2", "p3"]
    assert make_geohash_engine(make_engine, order="popular").feed("ann", location=(10, 20)).ids == ["p3", "p2", "p0"]


def test_search_widens_in_sparse_cells_and_nearer_items_rank_first(make_engine):
    engine = make_geohash_engine(make_engine, limit=2)
    offsets_and_ages = {"here": (0, 9), "across town": (0.12, 0), "another city": (3, 0)}
    engine.add_items(
        Item(name, None, NOW - age * HOUR, 10 + north, 20) for name, (north, age) in offsets_and_ages.items()
    )
    assert engine.feed("ann", location=(10, 20)).ids == ["here", "across town"]


def test_updated_location_changes_the_items_cell(make_engine):
    engine = make_geohash_engine(make_engine)
    engine.add_items([Item("van", lat=10, lon=20)])
    assert engine.feed("ann", location=(10, 20)).ids == ["van"]
    engine.update_item("van", lat=-30)
    assert [engine.feed("ann", location=(lat, 20)).ids for lat in (10, -30)] == [[], ["van"]]


@pytest.mark.parametrize("quality_stride", [1, 40])
def test_dense_cells_return_exactly_the_most_popular_items(make_engine, quality_stride):
    engine = make_geohash_engine(make_engine, order="popular", limit=5, half_life="1d")
    engine.add_items(make_items(400, lat=10, lon=20, quality=lambda n: 0.1 if n % quality_stride else 0.9))
    engine.record(Event("u", f"p{n}", "like", NOW - 10 * n) for n in range(400))
    expected = make_ids(range(0, 5 * quality_stride, quality_stride))
    assert engine.feed("ann", location=(10, 20)).ids == expected
    engine.record(make_like_events("v", "p360"))
    assert engine.feed("ann", location=(10, 20)).ids == ["p360", *expected[:4]]
