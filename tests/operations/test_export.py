import gzip
import json

import pytest

from feedloom import Event, InputError, Item, ingest
from feedloom.operations import export, restore
from tests import sample_dataset
from tests.helpers import NOW, make_ids, make_items, make_like_events

FRESH_SURFACE = {"nominators": {"fresh": {}}}


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "backup"


def test_restored_namespace_equals_its_source(make_engine, directory):
    source, copy = sample_dataset.apply_writes(make_engine()), make_engine(namespace="{copy}:*")
    sample_dataset.read_pages(source, peek=False)
    export(source, directory)
    for _ in range(2):
        restore(copy, directory)
    copy.build()
    source.build()  # a build estimates the position bias from the pages served so far
    assert sample_dataset.read_state(copy) == sample_dataset.read_state(source)

    later_writes = [
        ("add_items", [[Item("banned", "u1"), Item("never", "u1")]]),
        *sample_dataset.generate_writes()[2:9],
    ]
    later_writes += [
        ("record", [make_like_events("u3", "never")]),
        ("add_items", sample_dataset.generate_writes()[0][1]),
        ("build", []),
    ]
    assert sample_dataset.read_state(sample_dataset.apply_writes(copy, later_writes)) == sample_dataset.read_state(
        sample_dataset.apply_writes(source, later_writes)
    )


def test_exported_files_are_readable_by_ingest(make_engine, directory):
    rows = export(sample_dataset.apply_writes(make_engine()), directory)
    with ingest.read(**{kind: directory / f"{kind}.jsonl.gz" for kind in ("items", "follows")}) as log:
        assert log.counts["follows"] == rows["follows"] > 100
    assert b'"u9"' not in b"".join(gzip.decompress(path.read_bytes()) for path in directory.glob("*.gz"))
    assert directory.stat().st_mode & 0o77 == 0


def test_restore_keeps_writes_made_after_the_export(make_engine, directory, clock):
    old, live = make_engine(**FRESH_SURFACE), make_engine(namespace="live", **FRESH_SURFACE)
    old.add_items([*make_items(6, title="old"), Item("hers", "eve", NOW - 1)])
    old.record([*make_like_events("ann", "p0"), *make_like_events("eve", "p0"), Event("ann", "p1", "impression")])
    old.follow("ann", "eve", "bob")
    old.set_interests("ann", ["old"])
    old.add_baskets({"order": ["p0", "p1"]})
    old.remove_items(["p5"])
    export(old, directory)
    clock.now += 5
    live.add_items(make_items(6, title="new")[3:])
    live.record([Event("ann", "p2", "impression")])
    live.remove_items(["p4"])
    live.set_interests("ann", ["new"])
    live.add_baskets({"order": ["p0", "p3"]})
    live.forget_user("eve")
    restore(live, directory)

    assert [item.title for item in live.get_items(["p0", "p3"])] == ["old", "new"]
    assert live.feed(None).ids == make_ids(range(4))
    assert live.seen("ann", make_ids(range(4))) == [False, True, True, False]
    ann = live.export_user("ann")
    assert (ann["follows"], ann["interests"], len(ann["events"])) == (["bob"], ["new"], 1)
    assert live.export_user("eve") == live.export_user("nobody") | {"user": "eve"}
    bought = [entry.id for entry in live.feed(None, "cart", items=["p0"]).entries if "cart" in entry.sources]
    assert bought == ["p3"]


def test_an_event_of_a_type_that_is_no_longer_configured_is_restored(make_engine, directory):
    make_engine({"events": {"wave": 2}}).record([Event("ann", "p0", "wave")])
    export(make_engine(), directory)
    restore(copy := make_engine(namespace="copy"), directory)
    assert copy.export_user("ann")["events"] == [{"item": "p0", "type": "wave", "time": NOW}]


@pytest.mark.parametrize(
    ("name", "corrupt_bytes", "message"),
    [
        ("events.jsonl.gz", lambda old: old[:-9], "events.jsonl.gz was damaged or changed"),
        ("exposures.jsonl.gz", None, "is not a complete export: .*exposures.jsonl.gz"),
        ("manifest.json", lambda old: b"[]", "is not the manifest of an export"),
        ("manifest.json", lambda old: json.dumps(json.loads(old) | {"version": 3}).encode(), "upgrade feedloom"),
        ("manifest.json", lambda old: b'"other"'.join(old.rsplit(b'"mutes"', 1)), "mutes.jsonl.gz was damaged"),
    ],
)
def test_corrupt_export_is_rejected_before_any_write(make_engine, client, directory, name, corrupt_bytes, message):
    (engine := make_engine()).record(make_like_events("ann", "p0"))
    export(engine, directory)
    client.flushall()
    path = directory / name
    path.write_bytes(corrupt_bytes(path.read_bytes())) if corrupt_bytes else path.unlink()
    with pytest.raises(InputError, match=message):
        restore(engine, directory)
    assert not list(client.scan_iter())


def test_export_has_a_version_that_release_0_2_1_rejects(make_engine, directory):
    """That release reads only version 1, and would ignore mutes, event values, embeddings and feedback."""
    (engine := make_engine()).add_items(make_items(1))
    export(engine, directory)
    assert json.loads((directory / "manifest.json").read_bytes())["version"] == 2


def test_failed_export_leaves_no_files(make_engine, directory):
    with pytest.raises(InputError, match="'test' is empty"):
        export(make_engine(), directory)
    assert list(directory.parent.iterdir()) == []
    (engine := make_engine()).add_items(make_items(1))
    with pytest.raises(InputError, match="cannot write"):
        export(engine, directory / "absent")
    export(engine, directory)
    with pytest.raises(InputError, match="already exists"):
        export(engine, directory)


@pytest.mark.parametrize("name", [".", "../link"])
def test_existing_empty_directory_is_filled_and_not_replaced(make_engine, directory, monkeypatch, name):
    directory.mkdir()
    directory.with_name("link").symlink_to(directory)
    monkeypatch.chdir(directory)
    with pytest.raises(InputError, match="is empty"):
        export(engine := make_engine(), name)
    engine.add_items(make_items(1))
    export(engine, name)
    restore(copy := make_engine(namespace="copy"), ".")
    assert copy.get_items(["p0"]) == engine.get_items(["p0"])
    assert {path.stat().st_mode & 0o777 for path in directory.iterdir()} == {0o600}


@pytest.mark.parametrize("exported", ["before", "after"])
def test_restore_keeps_an_item_that_reuses_an_erased_id(make_engine, clock, tmp_path, exported):
    (engine := make_engine(**FRESH_SURFACE)).add_items([Item("post", "eve")])
    export(engine, tmp_path / "before")
    engine.forget_user("eve")
    export(engine, tmp_path / "after")
    engine.restore_items(["post"])
    engine.add_items([Item("post", "zed", title="new")])
    clock.now += 5
    restore(engine, tmp_path / exported)
    assert engine.feed(None).ids == ["post"]
    assert engine.get_items(["post"])[0].title == "new"


def test_later_export_erases_users_that_an_earlier_one_restored(make_engine, clock, tmp_path):
    source, copy = make_engine(), make_engine(namespace="copy")
    source.add_items([*make_items(1), Item("hers", "eve"), Item("his", "idle")])
    source.record([*make_like_events("eve", "p0"), Event("eve", "p0", "impression")])
    source.follow("eve", "ann")
    source.follow("ann", "eve")
    source.set_interests("eve", ["secret"])
    export(source, tmp_path / "earlier")
    clock.now += 5
    source.forget_user("eve")
    source.forget_user("idle")
    clock.now += 5
    source.record([Event("eve", "p0", "like", clock.now)])
    export(source, tmp_path / "later")
    for name in ("earlier", "later", "later"):
        restore(copy, tmp_path / name)
    for user in ("eve", "ann", "idle"):
        assert copy.export_user(user) == source.export_user(user)
    assert copy.get_items(["hers", "his"]) == [None, None]
