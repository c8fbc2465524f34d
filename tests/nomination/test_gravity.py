import pytest

from feedloom import Item
from tests.helpers import get_source_scores, make_like_events


def test_score_is_popularity_over_squared_distance(make_engine):
    engine = make_engine(nominators={"gravity": {}})
    engine.add_items(Item(name, lat=km / 111.195, lon=0.0) for name, km in {"here": 0, "hot": 0.3, "cold": 0.3}.items())
    engine.record(make_like_events("ann", "hot"))
    expected = pytest.approx({"hot": 0.31, "here": 0.1, "cold": 0.01}, rel=0.01)
    assert get_source_scores(engine.feed("bob", location=(0.0, 0.0)), "gravity") == expected
    assert engine.feed("cy").ids == []
