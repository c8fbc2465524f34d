"""Removed and unlisted items are absent from the lists that feeds scan, and return when they become servable."""

import random

import numpy as np
import pytest

from feedloom import Event, Item
from feedloom.index.removed_items import find_authored_rows, list_item_rows
from tests.helpers import NOW, make_items

pytestmark = pytest.mark.parametrize("client", ["redis"], indirect=True)
SURFACE = {"nominators": {"trending": {}, "fresh": {}, "geohash": {}}, "exposure": "off"}


def get_view(engine):
    engine.feed(None)
    return engine.service.runtime.replica.view


def list_scanned_ids(engine):
    """Return the ids in all posting lists but those of removed items, and the ids in the top-k cache."""
    view = get_view(engine)
    catalogue = view.catalogue
    is_scanned = ~np.isin(catalogue.group_index.keys, ~catalogue.items["author_key"])
    posted_rows = catalogue.get_members(np.flatnonzero(is_scanned).astype(np.int32))
    (table,) = view.counters.popularity_tables.values()
    return set(catalogue.ids(posted_rows)), set(catalogue.ids(table.top_k_cache.rows))


def test_lists_have_exactly_the_servable_items_after_any_changes(make_engine):
    engine, generator = make_engine(**SURFACE), random.Random(0)
    added, viewed, removed = set(), set(), set()
    for step in range(150):
        ids = {f"p{generator.randrange(30)}" for _ in range(3)}
        action = generator.choice(["view", "remove", "restore"] + ["add"] * (step > 20))
        if action == "add":
            fields = {"author": generator.choice([None, "ann", "bob"]), "tags": generator.sample("xyz", 2)}
            engine.add_items(Item(item, created=NOW - generator.randrange(2), lat=1, lon=1, **fields) for item in ids)
            added |= ids
        elif action == "view":
            engine.record(Event("cy", item, "view", NOW - 5) for item in ids)
            viewed |= ids
        else:
            getattr(engine, f"{action}_items")(ids)
            removed = removed | ids if action == "remove" else removed - ids
        servable = (added or viewed) - removed
        assert list_scanned_ids(engine) == (servable, servable & viewed)
        catalogue = get_view(engine).catalogue
        assert sorted(catalogue.ids(list_item_rows(catalogue))) == sorted(added | viewed)
        by_ann = {item.id for item in engine.get_items(added) if item.author == "ann"}
        assert set(catalogue.ids(find_authored_rows(catalogue, "ann"))) == by_ann
    assert list_scanned_ids(make_engine(**SURFACE)) == list_scanned_ids(engine)


def test_item_restored_after_an_audience_change_has_that_audience(make_engine):
    engine = make_engine(**SURFACE)
    engine.add_items(make_items(1, author="ann"))
    for audience, expected_ids in (("followers", []), ("public", ["p0"])):
        engine.remove_items(["p0"])
        assert engine.feed(None).ids == []
        engine.set_audience("ann", audience)
        assert engine.feed(None).ids == []
        engine.restore_items(["p0"])
        assert engine.feed(None).ids == expected_ids


def test_removed_item_is_exported_and_erased_with_its_author(make_engine):
    engine = make_engine(**SURFACE)
    engine.add_items(make_items(1, author="ann"))
    engine.remove_items(["p0"])
    assert [item["id"] for item in engine.export_user("ann")["items"]] == ["p0"]
    engine.forget_user("ann")
    assert engine.get_items(["p0"]) == [None]


def test_why_lists_the_sources_that_a_removed_item_would_have(make_engine):
    engine = make_engine(**SURFACE)
    engine.add_items(make_items(3, lat=1, lon=1))
    engine.record([Event("ann", "p1", "like", NOW)])
    expected = engine.why(None, "p1", location=(1, 1)).sources
    engine.remove_items(["p1"])
    assert engine.why(None, "p1", location=(1, 1)).sources == pytest.approx(expected)
    assert list(expected) == list(SURFACE["nominators"])
