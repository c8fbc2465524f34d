"""An item that was created before its author was forgotten is dropped, however it arrives."""

import random

import pytest

from feedloom import Item, ingest
from feedloom.operations import export, restore
from feedloom.storage.keys import Keyspace
from tests.helpers import HOUR, NOW, make_items
from tests.interleaving import run_interleaved

LATE_ITEM = Item("late", "ann", NOW - HOUR, title="private")


@pytest.fixture
def engine(make_engine, clock):
    engine = make_engine()
    engine.set_audience("ann", "followers")
    engine.forget_user("ann")
    clock.now += 5
    return engine


def test_only_items_created_up_to_the_erasure_are_dropped(engine):
    times = {"ancient": -1e9, "before": NOW - HOUR, "same": NOW, "after": NOW + 0.001, "undated": None}
    engine.add_items([*(Item(name, "ann", time) for name, time in times.items()), Item("other", "bob", NOW - HOUR)])
    assert set(engine.feed(None, limit=9).ids) == {"after", "undated", "other"}
    assert {item["id"] for item in engine.export_user("ann")["items"]} == {"after", "undated"}
    assert engine.get_items(["ancient", "before", "same"]) == [None] * 3


def test_dropped_item_hides_its_reposts_and_an_undated_redelivery(engine):
    engine.add_items([LATE_ITEM, Item("repost", "bob", original="late")])
    engine.add_items([Item("late", "ann", title="private")])
    assert engine.feed(None).ids == []


def test_late_item_does_not_replace_another_item_with_its_id(engine):
    engine.add_items([Item("late", "bob", title="public")])
    engine.add_items([LATE_ITEM])
    assert [entry.title for entry in engine.feed(None).entries] == ["public"]


@pytest.mark.parametrize(
    ("item", "fields"),
    [(Item("post", None, NOW - HOUR), {"author": "ann"}), (Item("post", "ann"), {"created": NOW - HOUR})],
)
def test_update_that_dates_an_item_before_the_erasure_erases_it(engine, item, fields):
    engine.add_items([item])
    engine.update_item("post", **fields)
    assert (engine.feed(None).ids, engine.get_items(["post"])) == ([], [None])


def test_item_created_after_the_erasure_can_be_updated(engine):
    engine.add_items([Item("post", "ann")])
    engine.update_item("post", title="new")
    assert [entry.title for entry in engine.feed(None).entries] == ["new"]


def test_bulk_add_drops_only_the_forgotten_authors_items(engine):
    items = make_items(5000, author=lambda n: "bob" if n % 7 else "ann")
    engine.add_items(items)
    assert [item is None for item in engine.get_items(item.id for item in items)] == [n % 7 == 0 for n in range(5000)]


def test_import_drops_late_items(engine, tmp_path):
    (tmp_path / "items.csv").write_text(f"item,author,created\nlate,ann,{NOW - HOUR}\nother,bob,{NOW - HOUR}\n")
    with ingest.read(items=tmp_path / "items.csv") as log:
        ingest.load(log, engine)
    assert engine.feed(None).ids == ["other"]


def test_restored_namespace_drops_late_items(engine, make_engine, tmp_path):
    engine.add_items([Item("new", "ann")])
    export(engine, tmp_path)
    restore(copy := make_engine(namespace="copy"), tmp_path)
    copy.add_items([LATE_ITEM])
    assert copy.feed(None).ids == ["new"]


def test_user_forgotten_in_format_1_has_late_items_dropped(engine, make_engine, client):
    keys = Keyspace("test")
    client.delete(keys.shared_prefix + "forgotten")
    client.set(keys.format_key, 1)
    (upgraded := make_engine()).add_items([LATE_ITEM, Item("new", "ann")])
    assert upgraded.feed(None).ids == ["new"]


def test_add_items_racing_forget_user_publishes_nothing(make_engine):
    engine, generator = make_engine(), random.Random(0)
    for n in range(40):
        author = f"author{n}"
        engine.set_audience(author, "nobody")
        engine.add_items([Item(f"existing{n}", author, NOW - HOUR)])
        run_interleaved(
            engine,
            generator,
            engine.service.forget_user(author),
            engine.service.add_items(
                [Item(f"{name}{n}", author, NOW - HOUR, title="t") for name in ("new", "existing")]
            ),
        )
        assert engine.get_items([f"new{n}", f"existing{n}"]) == [None, None]
    assert engine.feed(None).ids == []
