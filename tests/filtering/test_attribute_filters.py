"""`where`, tags and `since`, against a brute-force oracle and through each kind of source."""

import operator
import random
from datetime import UTC, datetime

import numpy as np
import pytest

from feedloom import ConfigError, Engine, Event, InputError, Item
from feedloom.engine import request_filters
from feedloom.index.counters import EventCounters

COMPARISONS = {"gt": operator.gt, "gte": operator.ge, "lt": operator.lt, "lte": operator.le}


def get_ids(engine, user=None, **options):
    return set(engine.feed(user, **{"limit": 1000, "peek": True, **options}).ids)


def passes_filters(item, where, tags, exclude_tags, since):
    item_tags = {tag.lower() for tag in item.tags}
    if (tags and item_tags.isdisjoint(tags)) or not item_tags.isdisjoint(exclude_tags) or item.created <= since:
        return False
    bounds = where.get("price", {}).items()
    prices = item.attributes.get("price", [])
    if bounds and not any(all(COMPARISONS[name](price, bound) for name, bound in bounds) for price in prices):
        return False
    return item.attributes.get("colour") not in where.get("colour", {}).get("not", [])


@pytest.mark.parametrize("prefilter_capacity", [0, 1024])
@pytest.mark.parametrize("nominator", ["fresh", "trending", "subscribed_author"])
def test_filters_equal_brute_force_while_items_change(clock, monkeypatch, nominator, prefilter_capacity):
    monkeypatch.setattr(request_filters, "_MIN_PREFILTER_CAPACITY", prefilter_capacity)
    monkeypatch.setattr(request_filters, "_ROWS_PER_PREFILTERED_ROW", 10**6)
    monkeypatch.setattr("feedloom.index.number_index._MAX_RECENT_COUNT", 16)
    monkeypatch.setattr("feedloom.index.popularity._MIN_TOP_K", 8)
    rng = random.Random(1)
    home = {"nominators": {nominator: {"limit": 7}}, "ranker": {"kind": "merged"}}
    engine = Engine("memory://", config={"surfaces": {"home": home}}, namespace=f"n{prefilter_capacity}", clock=clock)

    def make_item(n):
        attributes = {"price": [rng.randrange(80) / 4 for _ in range(rng.randrange(3))], "colour": rng.choice("rgb")}
        tags = rng.sample(["a", "A", "b", "C", "d"], rng.randrange(3))
        return Item(f"p{n}", f"a{n % 5}", clock() - 1000 - n, tags=tags, attributes=attributes)

    items = [make_item(n) for n in range(120)]
    engine.add_items(items)
    engine.follow("bob", *[f"a{n}" for n in range(5)])
    engine.record(Event("ann", item.id, time=item.created) for item in items)  # so newer items are more popular
    for _ in range(40):
        for n in rng.sample(range(len(items)), 5):
            items[n] = make_item(n)
            engine.add_items([items[n]])
        price = {name: rng.randrange(40) / 2 for name in rng.sample(list(COMPARISONS), rng.randrange(3))}
        options = {
            "where": {"price": price, "colour": {"not": rng.sample("rgx", rng.randrange(2))}},
            "tags": rng.sample("abcx", rng.randrange(3)),
            "exclude_tags": rng.sample("acdx", rng.randrange(2)),
            "since": clock() - 1000 - rng.randrange(200),
        }
        expected = [item.id for item in items if passes_filters(item, **options)][:7]
        assert get_ids(engine, "bob", **options) == set(expected), options


def test_numbers_compare_by_value_whatever_their_type(make_engine):
    engine = make_engine()
    values = {"float": 10.0, "int": 10, "text": "10", "single": np.float32(9.99), "flag": True, "word": "ten"}
    engine.add_items([Item("none"), *[Item(name, attributes={"price": value}) for name, value in values.items()]])
    assert get_ids(engine, where={"price": 10.0}) == {"float", "int", "text"}
    assert get_ids(engine, where={"price": 9.99}) == {"single"}
    assert get_ids(engine, where={"price": {"gte": 0}}) == {"float", "int", "text", "single"}
    assert get_ids(engine, where={"price": {"lt": 10}}) == {"single"}
    assert get_ids(engine, where={"price": {"not": [10, "ten"]}}) == {"none", "single", "flag"}
    assert get_ids(engine, where={"weight": {"gte": 0}}) == set()
    assert engine.get_items(["single"])[0].attributes == {"price": 9.99}


def test_negation_tests_the_original_and_ranges_see_inherited_values(make_engine):
    engine = make_engine(extends="home")
    engine.add_items([Item("repost", original="post", tags=["mine"], attributes={"topic": "travel"})])
    assert engine.why(None, "repost", where={"price": {"lt": 6}}).rule == "filter"
    engine.add_items([Item("post", tags=["Spoiler"], attributes={"topic": "visa", "price": 5.5})])
    assert get_ids(engine, where={"topic": {"not": ["visa"]}}) == set()
    assert engine.why(None, "repost", exclude_tags=["spoiler"]).rule == "exclude_tags"
    assert get_ids(engine, where={"topic": "travel", "price": {"lt": 6}}) == {"repost"}


def test_surface_and_request_conditions_both_apply_to_pins_and_ranked_lists(make_engine):
    engine = make_engine(extends="home", where={"in_stock": True, "price": {"lte": 20}})
    engine.add_items(Item(f"p{n}", attributes={"in_stock": n != 10, "price": n}) for n in (5, 10, 15, 25))
    assert get_ids(engine, pins={"p10": 1}) == {"p5", "p15"}
    assert engine.rank("bob", ["p5", "p10", "p15", "p25"], where={"price": {"gt": 5}}).ids == ["p15"]
    explanation = engine.why("bob", "p25")
    assert (explanation.rule, set(explanation.sources)) == ("filter", {"fresh"})


def test_conditions_refer_to_user_and_request_attributes(make_engine):
    engine = make_engine(extends="home", where={"lang": {"user": "languages"}, "price": {"lte": {"request": "budget"}}})
    engine.add_items(Item(lang, attributes={"lang": lang, "price": n}) for n, lang in enumerate(["en", "de", "fr"]))
    engine.set_user_attributes("bob", {"languages": ["en", "fr"], "dislikes": "en"})
    assert get_ids(engine, "bob") == {"en", "fr"}
    assert get_ids(engine, "ann") == get_ids(engine, None) == {"en", "de", "fr"}
    assert get_ids(engine, "bob", request_attributes={"budget": 1.5}) == {"en"}
    assert get_ids(engine, "bob", request_attributes={"budget": "plenty"}) == set()
    assert get_ids(engine, "bob", where={"lang": {"not": {"user": "dislikes"}}}) == {"fr"}
    engine.set_user_attributes("bob", {})
    assert get_ids(engine, "bob") == {"en", "de", "fr"}


def test_since_is_exclusive_and_has_its_own_rule(make_engine, clock):
    engine = make_engine(extends="home", max_age=100)
    engine.add_items(Item(f"p{age}", created=clock() - age) for age in (10, 20, 200))
    assert get_ids(engine, since=datetime.fromtimestamp(clock() - 20, UTC)) == {"p10"}
    assert engine.why(None, "p20", since=clock() - 20).rule == "since"
    assert engine.why(None, "p200", since=clock() - 300).rule == "max_age"


def test_tags_match_in_any_case_and_are_returned_as_written(make_engine):
    engine = make_engine(nominators={"interests": {}}, rerank={"max_per_tag": 2})
    spellings = {"a": ["Straße", "STRASSE"], "b": ["strasse"], "c": ["strasse"], "d": ["CAFÉ"]}
    engine.add_items(Item(name, tags=tags) for name, tags in spellings.items())
    engine.set_interests("bob", ["STRAẞE", "café"])
    assert len(get_ids(engine, "bob", tags=["StraSSe"])) == 2
    assert get_ids(engine, "bob", exclude_tags=["straße"]) == {"d"}
    assert engine.feed("bob", peek=True, boosts=[{"tag": "Café", "factor": 1000}]).ids[0] == "d"
    assert engine.get_items(["a"])[0].tags == ("Straße", "STRASSE")


def test_rare_filter_does_not_extend_the_popularity_cache(server, clock, monkeypatch):
    engine = Engine(server.client, clock=clock, config={"surfaces": {"home": {"nominators": {"trending": {}}}}})
    engine.add_items(Item(f"p{n}", tags=["rare"] if n < 3 else []) for n in range(1500))
    engine.record(Event("ann", f"p{n}", time=clock() - 2000 + n) for n in range(1500))
    monkeypatch.setattr(EventCounters, "extend_top_k", lambda *_: pytest.fail("all items were sorted"))
    assert engine.feed(None, tags=["rare"]).ids == ["p2", "p1", "p0"]
    assert engine.feed(None, tags=[f"unknown{n}" for n in range(1000)]).ids == []


def test_include_own_adds_the_users_items_to_following(make_engine):
    engine = make_engine({"surfaces": {"timeline": {"extends": "following", "include_own": True}}})
    engine.add_items(Item(author, author, created=n) for n, author in enumerate(["ann", "bob", "cy"]))
    engine.follow("bob", "ann")
    engine.set_audience("bob", "followers")
    assert engine.feed("bob", "timeline").ids == ["bob", "ann"]
    assert engine.feed("bob", "following").ids == ["ann"]
    assert engine.feed("cy", "timeline").ids == ["cy"]
    assert engine.feed(None, "timeline").ids == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": {"price": {"lt": "5"}}}, r"where\['price'\]\['lt'\] must be a number"),
        ({"where": {"price": {"gte": float("nan")}}}, r"where\['price'\]\['gte'\] must be between"),
        ({"where": {"price": float("inf")}}, "must be a string, a finite number or a boolean"),
        ({"where": {"price": {"lteq": 5}}}, "has no operator 'lteq'; did you mean 'lte'"),
        ({"where": {"price": {"not": {"gt": 5}}}}, "one key, 'user' or 'request'"),
        ({"where": {"lang": {"user": ["a"]}}}, r"where\['lang'\]\['user'\] must be a string"),
        ({"exclude_tags": "news"}, "exclude_tags must be a list"),
        ({"since": datetime(2025, 1, 1)}, "since has no time zone"),
        ({"request_attributes": {"a": {"b": 1}}}, r"request_attributes\['a'\] must be"),
        ({"request_attributes": {str(n): n for n in range(300)}}, "more than 256 values"),
    ],
)
def test_invalid_filter_is_rejected(options, message):
    with pytest.raises(InputError, match=message):
        Engine("memory://").feed("bob", **options)


def test_invalid_surface_condition_is_a_configuration_error():
    with pytest.raises(ConfigError, match=r"surfaces\.home\.where.*no operator 'below'"):
        Engine("memory://", config={"surfaces": {"home": {"extends": "home", "where": {"price": {"below": 5}}}}})
