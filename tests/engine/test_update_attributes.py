"""Merging updates of attributes, and their cost to other processes."""

import random

import pytest

from feedloom import Engine, InputError, Item
from feedloom.index.catalogue import Catalogue
from feedloom.storage import catalogue as catalogue_storage
from feedloom.storage.item_records import ADDED, ItemRecord


def test_update_merges_and_none_deletes(make_engine):
    engine = make_engine()
    engine.add_items([Item(1, "ann", title="Mug", attributes={"price": 9.99, "in_stock": True, "sale": True}), Item(2)])
    (before,) = engine.get_items([1])
    engine.remove_items([2])
    engine.update_attributes({1: {"in_stock": False, "sale": None, "absent": None}, "2": {"sizes": iter([38, 39.5])}})
    before.attributes = {"price": 9.99, "in_stock": False}
    assert engine.get_items([1]) == [before]
    assert engine.get_items([2])[0].attributes == {"sizes": [38, 39.5]}
    assert engine.feed(None).ids == engine.feed(None, where={"in_stock": False, "price": {"lt": 10}}).ids == ["1"]


@pytest.mark.parametrize(
    ("update", "message"),
    [
        ({"unknown": {"price": 1}}, "there is no item 'unknown'"),
        ({"b": {"price": float("nan")}}, r"updates\['b'\]\['price'\] must be a string, a finite number"),
        ({"b": None}, r"updates\['b'\] must be a mapping"),
        ({"b": {"sizes": range(256)}}, "would have more than 256"),
    ],
)
def test_invalid_update_writes_nothing(update, message):
    engine = Engine("memory://")
    engine.add_items([Item("a"), Item("b", tags=["x"])])
    with pytest.raises(InputError, match=message):
        engine.update_attributes({"a": {"price": 1}} | update)
    assert engine.get_items(["a"])[0].attributes is None


def test_bulk_update_keeps_a_readers_catalogue(server, clock, monkeypatch):
    monkeypatch.setattr(catalogue_storage, "LOGGED_CHANGES", 10)
    writer, reader = (Engine(server.client, clock=clock) for _ in range(2))
    writer.add_items(Item(f"p{n}", attributes={"in_stock": True, "price": n / 8}) for n in range(6400))
    reader.warm()
    catalogue = reader.service.runtime.replica.view.catalogue
    writer.update_attributes({f"p{n}": {"in_stock": False, "price": -n / 8} for n in range(800)})
    assert len(reader.feed(None, limit=100, where={"in_stock": False, "price": {"gt": -10}}).ids) == 80
    assert reader.service.runtime.replica.view.catalogue is catalogue


def test_batched_changes_keep_every_posting_list_sorted():
    rng = random.Random(0)

    def make_record(n):
        return ItemRecord(f"p{n}", ADDED, created=rng.randrange(4), tags=rng.sample("abcdef", rng.randrange(4)))

    records = {n: make_record(n) for n in range(60)}
    catalogue = Catalogue([record.pack() for record in records.values()], range(0))
    for _ in range(60):
        changes = {n: make_record(n) for n in rng.sample(range(150), rng.randrange(1, 40))}
        records |= changes
        catalogue.apply_changes([record.pack() for record in changes.values()])
        for tag in "abcdef":
            rows = catalogue.get_members(catalogue.tags([tag]))
            assert sorted(catalogue.ids(rows)) == sorted(record.id for record in records.values() if tag in record.tags)
            order = catalogue.items[rows][["created", "key"]].tolist()
            assert order == sorted(order)
    assert catalogue.item(int(catalogue.find(["p0"])[0])).attributes == {}
