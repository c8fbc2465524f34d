"""Surfaces with an `exposure_scope` have their own exposure filter."""

import pytest

from feedloom import Engine, Event, InputError, Item
from feedloom.operations import export, restore
from tests.helpers import NOW

IDS = [f"p{index}" for index in range(6)]


def create_config(home_exposure="served", email_exposure="served"):
    surface = {"nominators": {"fresh": {}}, "ranker": {"kind": "newest"}}
    email = surface | {"exposure": email_exposure, "exposure_scope": "email"}
    return {"surfaces": {"site": surface | {"exposure": home_exposure}, "daily": email, "weekly": email}}


def add_items(engine):
    engine.add_items(Item(item_id, created=NOW - 1 - index) for index, item_id in enumerate(IDS))
    return engine


def test_scope_is_shared_only_by_its_surfaces(make_engine):
    engine = add_items(make_engine(create_config()))
    assert engine.feed("ann", "site", limit=1).ids == IDS[:1]
    assert engine.feed("ann", "daily", limit=2).ids == IDS[:2]
    assert engine.feed("ann", "weekly", limit=1).ids == IDS[2:3]
    engine.record([Event("ann", "p1", "impression"), Event("ann", "p5", "impression")])
    assert engine.seen("ann", IDS) == [True, False, False, False, False, True]
    assert engine.seen("ann", IDS, exposure_scope="email") == [True] * 3 + [False] * 3
    assert engine.why("ann", "p1", "weekly").rule == "seen"
    assert engine.export_user("ann")["exposures"] == 5
    engine.reset_exposure("ann", exposure_scope="email")
    assert engine.feed("ann", "daily").ids == IDS
    assert engine.feed("ann", "site").ids == IDS[1:5]
    engine.reset_exposure("ann")
    assert engine.export_user("ann")["exposures"] == 0


def test_impression_goes_to_the_scopes_that_served_its_item(make_engine, clock):
    engine = add_items(make_engine(create_config("impressed", "impressed")))
    engine.feed("ann", "daily", limit=3)
    clock.now += 2 * 86400
    engine.feed("ann", "site", limit=1)
    for _ in range(2):
        engine.record([Event("ann", item_id, "impression", clock.now) for item_id in IDS[:2]])
    clock.now += 3600
    assert engine.feed("ann", "daily").ids == IDS[2:]
    assert engine.feed("ann", "site").ids == IDS[1:]


def test_restore_merges_scopes_and_erasure_clears_them(make_engine, tmp_path):
    source = add_items(make_engine(create_config()))
    target = add_items(make_engine(create_config(), namespace="target"))
    source.feed("ann", "daily", limit=2)
    target.feed("ann", "daily", limit=1, exclude=IDS[:2])
    export(source, tmp_path / "backup")
    restore(target, tmp_path / "backup")
    assert target.feed("ann", "daily").ids == IDS[3:]
    target.forget_user("ann")
    assert target.seen("ann", IDS, exposure_scope="email") == [False] * 6


@pytest.mark.parametrize("scope", ["emial", 3, ["email"]])
def test_unknown_scope_is_rejected(scope):
    engine = Engine("memory://", config=create_config())
    with pytest.raises(InputError, match="no surface has the scope"):
        engine.seen("ann", IDS, exposure_scope=scope)
    with pytest.raises(InputError, match="no surface has the scope"):
        engine.reset_exposure("ann", exposure_scope=scope)
