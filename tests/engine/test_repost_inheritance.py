from itertools import permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from feedloom import Item
from feedloom.index.catalogue import Catalogue
from feedloom.storage.item_records import ADDED, ItemRecord
from tests.helpers import NOW

CHAIN = [
    Item("post", "ann", NOW - 30, tags=["food"], attributes={"lang": "en", "sensitive": True}),
    Item("quote", "bob", NOW - 20, attributes={"lang": "de"}, original="post"),
    Item("repost", "cy", NOW - 10, original="quote"),
]


def read_following(engine, **request):
    return engine.feed("reader", "following", **request).ids


@pytest.mark.parametrize("items", list(permutations(CHAIN)))
def test_repost_inherits_through_a_chain_in_any_order_of_arrival(make_engine, items):
    engine = make_engine()
    engine.follow("reader", "cy")
    for item in items:
        engine.add_items([item])
        read_following(engine)
    for reader in (engine, make_engine()):
        assert read_following(reader, tags=["food"], where={"lang": "de", "sensitive": True}) == ["repost"]
        assert read_following(reader, where={"lang": "en"}) == []
    assert engine.get_items(["repost"]) == [CHAIN[2]]


def test_edits_reach_reposts(make_engine):
    engine = make_engine()
    engine.add_items(CHAIN)
    engine.follow("reader", "cy")
    assert read_following(engine, where={"sensitive": False}) == []
    engine.update_item("post", tags=["music"], attributes={"sensitive": False})
    assert read_following(engine, tags=["music"], where={"sensitive": False}) == ["repost"]
    assert read_following(engine, tags=["food"]) == []
    engine.update_item("quote", tags=["news"])
    assert [read_following(engine, tags=[tag]) for tag in ("music", "news")] == [[], ["repost"]]


def test_inherited_tags_count_for_interests_boosts_and_caps(make_engine):
    engine = make_engine(extends="following", rerank={"max_per_tag": 1})
    engine.add_items([*CHAIN, Item("soup", "cy", NOW - 100, tags=["food"]), Item("untagged", "cy", NOW - 1)])
    engine.follow("reader", "cy")
    assert engine.feed("reader").ids == ["untagged", "repost"]
    assert read_following(engine, boosts=[{"tag": "food", "factor": 20}]) == ["repost", "untagged", "soup"]
    assert make_engine(nominators={"interests": {}}).feed(None, interests=["food"]).ids == ["repost", "soup"]


records = st.builds(
    ItemRecord,
    id=st.sampled_from("abcd"),
    flags=st.just(ADDED),
    created=st.just(NOW),
    original=st.sampled_from([None, *"abcde"]),
    tags=st.sampled_from([(), ["x"], ["y"]]),
    attributes=st.dictionaries(st.sampled_from("kl"), st.integers(0, 1)),
).filter(lambda record: record.id != record.original)


@given(st.lists(records, min_size=1, max_size=10))
def test_incremental_labels_equal_a_brute_force_walk_even_with_cycles(changes):
    catalogue, latest = Catalogue([], range(0)), {record.id: record for record in changes}
    for record in changes:
        catalogue.apply_changes([record.pack()])
    for record in latest.values():
        chain = [record]
        while len(chain) < 5 and chain[-1].original in latest:
            chain.append(latest[chain[-1].original])
        tags = next((ancestor.tags for ancestor in chain if ancestor.tags), ())
        attributes = {name: value for ancestor in reversed(chain) for name, value in ancestor.attributes.items()}
        (row,) = catalogue.find([record.id])
        assert (list(catalogue.item(row).tags), catalogue.item(row).attributes or {}) == (list(tags), attributes)
        assert [tag for tag in "xy" if row in catalogue.get_members(catalogue.tags([tag]))] == list(tags)
        assert catalogue.items[row]["label_count"] == len(tags) + len(attributes)


@pytest.mark.parametrize("original", ["post", "repost"])
def test_reposter_is_not_recommended_the_item_until_the_repost_is_removed(make_engine, original):
    engine = make_engine()
    engine.add_items([*CHAIN, Item("control", "di"), Item("own", "reader", original=original)])
    engine.follow("reader", "cy")
    assert engine.feed("reader", peek=True).ids == ["control"]
    assert engine.why("reader", "post").rule == "acted"
    assert read_following(engine) == ["repost"]
    engine.remove_items(["own"])
    assert len(engine.feed("reader").ids) == 2
