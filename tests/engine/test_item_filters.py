"""Eligibility by expiry, age, attributes and distance."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from feedloom import Engine, InputError, Item
from tests.helpers import DAY, HOUR, MINUTE, NOW, make_ids, make_items, make_like_events

NEWEST = {"nominators": {"fresh": {}}, "ranker": {"kind": "newest"}}
LOCATION = 48.0, 11.0
DEGREES_PER_KM = 1 / 111.2  # of latitude
EVERY_SOURCE = (
    "item_similarity",
    "subscribed_author",
    "interacted_author",
    "geohash",
    "interests",
    "trending",
    "fresh",
)


def test_item_is_ineligible_after_expiry_until_expires_is_cleared(make_engine, clock):
    engine = make_engine(**NEWEST)
    engine.add_items(make_items(2, expires=lambda n: None if n else NOW + HOUR))
    clock.now += HOUR - 1
    assert engine.feed(None).ids == ["p0", "p1"]
    clock.now += 1
    assert engine.feed(None).ids == ["p1"]
    engine.update_item("p0", expires=None)
    assert engine.feed(None).ids == ["p0", "p1"]


@pytest.mark.parametrize("source", EVERY_SOURCE)
def test_max_age_applies_to_every_nominator(make_engine, source):
    engine = make_engine(nominators={source: {}}, max_age="1d")
    common_fields = {"author": "ann", "lat": LOCATION[0], "lon": LOCATION[1], "tags": ["food"]}
    ages = {"seed": HOUR, "young": DAY - MINUTE, "old": DAY + MINUTE}
    engine.add_items(Item(name, created=NOW - age, **common_fields) for name, age in ages.items())
    engine.record(make_like_events("bob", "seed") + make_like_events("cy", *ages))
    engine.follow("bob", "ann")
    engine.build()
    request = {"location": LOCATION, "interests": ["food"], "peek": True}
    assert engine.feed("bob", **request).ids == ["young"]
    assert sorted(make_engine(nominators={source: {}}).feed("bob", **request).ids) == ["old", "young"]


def test_max_age_applies_to_fallbacks_pins_and_supplied_lists(make_engine):
    engine = make_engine(nominators={"subscribed_author": {}}, fallback=["fresh"], max_age="150s")
    engine.add_items(make_items(4))
    assert engine.feed("bob", pins={"p3": 1}, peek=True).ids == ["p0", "p1"]
    assert engine.rank("bob", ["p3", "p1"]).ids == ["p1"]


def test_where_matches_a_scalar_any_or_all(make_engine):
    engine = make_engine(**NEWEST)
    attributes = [
        {"lang": "de", "stock": True},
        {"lang": ["de", "en"], "stock": False},
        {"lang": "en", "size": 7},
        None,
    ]
    engine.add_items(make_items(4, attributes=attributes.__getitem__, tags=lambda n: ["de"] if n > 1 else []))
    for where, expected in [
        ({"lang": "de"}, [0, 1]),
        ({"lang": ["de", "en"]}, [0, 1, 2]),
        ({"lang": {"all": ["de", "en"]}}, [1]),
        ({"lang": "de", "stock": True}, [0]),
        ({"stock": False}, [1]),
        ({"size": "7"}, [2]),
        ({"lang": "fr"}, []),
        ({"lang": []}, []),
        ({"colour": "de"}, []),
        ({}, [0, 1, 2, 3]),
    ]:
        assert engine.feed(None, where=where).ids == make_ids(expected), where
    assert engine.feed(None, where={"lang": "en"}, tags=["de"]).ids == ["p2"]
    engine.update_item("p0", attributes={"lang": "de", "stock": False})
    assert engine.feed(None, where={"stock": False}).ids == ["p0", "p1"]


LETTERS = st.lists(st.sampled_from("abc"), max_size=3, unique=True)


@given(
    st.lists(st.dictionaries(st.sampled_from("xy"), LETTERS), min_size=1, max_size=8),
    st.dictionaries(st.sampled_from("xyz"), st.dictionaries(st.sampled_from(["any", "all"]), LETTERS)),
)
def test_where_agrees_with_brute_force(attributes, where):
    def matches_where(item_attributes):
        quantifiers = {"any": any, "all": all}
        return all(
            quantifiers[mode](value in item_attributes.get(name, ()) for value in values)
            for name in where
            for mode, values in where[name].items()
        )

    with Engine("memory://", config={"surfaces": {"home": NEWEST}}, clock=lambda: NOW) as engine:
        engine.add_items(make_items(len(attributes), attributes=attributes.__getitem__))
        assert engine.feed(None, where=where).ids == make_ids(
            n for n, item_attributes in enumerate(attributes) if matches_where(item_attributes)
        )


@pytest.mark.parametrize("source", ["fresh", "trending", "subscribed_author", "geohash"])
def test_selective_filter_still_returns_a_full_page(make_engine, source):
    engine = make_engine(nominators={source: {"limit": 20}}, candidates=20)
    rare_indices = range(1980, 2000)  # the oldest, and the least liked
    language = {"attributes": lambda n: {"lang": "is" if n in rare_indices else "en"}}
    engine.add_items(make_items(2000, author="ann", lat=LOCATION[0], lon=LOCATION[1], **language))
    engine.record(make_like_events("cy", *make_ids(range(2000))) + make_like_events("di", *make_ids(range(1980))))
    engine.follow("bob", "ann")
    assert sorted(engine.feed("bob", where={"lang": "is"}, location=LOCATION).ids) == make_ids(rare_indices)


def test_max_distance_comes_from_the_surface_or_the_request(make_engine):
    engine = make_engine({"surfaces": {"nearby": {"extends": "nearby", "max_distance": 2.5}}})
    engine.add_items([*make_items(8, lat=lambda n: LOCATION[0] + n * DEGREES_PER_KM, lon=LOCATION[1]), Item("nowhere")])
    assert sorted(engine.feed(None, "nearby", location=LOCATION).ids) == make_ids(range(3))
    assert sorted(engine.feed(None, "nearby", location=LOCATION, max_distance=5.5).ids) == make_ids(range(6))
    assert sorted(engine.feed(None, "home", location=LOCATION, max_distance=1.5).ids) == make_ids(range(2))
    with pytest.raises(InputError, match="max_distance needs a location"):
        engine.feed(None, "nearby", max_distance=1)


def test_max_distance_is_measured_across_the_date_line(make_engine):
    engine = make_engine()
    engine.add_items([Item("across", lat=0, lon=-179.999), Item("far", lat=0, lon=179.9)])
    assert engine.feed(None, "nearby", location=(0, 179.999), max_distance=1).ids == ["across"]
