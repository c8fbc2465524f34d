"""Integer ids over MAX_ID_LENGTH, which release 0.2.1 stored, stay readable, removable and restorable."""

import pytest

from feedloom import Engine, Event, InputError, Item
from feedloom.operations import export, restore
from feedloom.records import MAX_ID_LENGTH, accept_long_integer_ids

LONG_ID = 10**MAX_ID_LENGTH


@pytest.fixture
def engine(client, clock):
    engine = Engine(client, clock=clock)
    with accept_long_integer_ids():
        engine.add_items([Item(LONG_ID, author=LONG_ID + 1, tags=[LONG_ID]), Item("p1")])
        engine.record([Event("ann", LONG_ID, "like"), Event(LONG_ID + 2, "p1", "like")])
        engine.add_baskets({LONG_ID: [LONG_ID, "p1"]})
    return engine


@pytest.mark.parametrize("id_type", [int, str])
def test_stored_item_can_be_read_removed_and_restored(engine, id_type):
    assert [item.id for item in engine.get_items(["p1", id_type(LONG_ID)])] == ["p1", str(LONG_ID)]
    engine.remove_items([id_type(LONG_ID)])
    assert engine.feed("bob", peek=True).ids == ["p1"]
    engine.restore_items([id_type(LONG_ID)])
    assert sorted(engine.feed("bob", peek=True).ids) == [str(LONG_ID), "p1"]


def test_id_that_is_not_stored_is_rejected_and_nothing_is_removed(engine):
    for method in (engine.get_items, engine.remove_items):
        for item_id in (LONG_ID + 5, "x" * (MAX_ID_LENGTH + 1), 10**5000):
            with pytest.raises(InputError, match=r"ids\[1\] is longer than 1024 characters"):
                method(["p1", item_id])
    assert len(engine.feed("bob", peek=True).ids) == 2


def test_stored_user_can_be_exported_and_forgotten(engine):
    assert len(engine.export_user(LONG_ID + 2)["events"]) == 1
    engine.forget_user(LONG_ID + 2)
    assert engine.export_user(LONG_ID + 2)["events"] == []
    engine.forget_user(LONG_ID + 1)
    assert engine.get_items([LONG_ID]) == [None]


def test_export_restores_completely(engine, client, clock, tmp_path):
    row_counts = export(engine, tmp_path / "source")
    assert (row_counts["items"], row_counts["events"], row_counts["baskets"]) == (2, 2, 2)
    copy = Engine(client, namespace="copy", clock=clock)
    restore(copy, tmp_path / "source")
    assert export(copy, tmp_path / "copy") == row_counts
    assert copy.get_items([LONG_ID]) == engine.get_items([LONG_ID])
    assert copy.export_user("ann") == engine.export_user("ann")
    with pytest.raises(InputError, match="longer than 1024 characters"):
        copy.add_items([Item(LONG_ID)])
