"""A build stores its settings, and a builder without a configuration reuses them."""

import json

import pytest

from feedloom import Event, Item
from feedloom.storage.generations import GenerationReader
from tests.helpers import NOW

SURFACES = {
    name: {"exposure": "off", "nominators": {name: {"neighbours": 80, "limit": 200}}}
    for name in ("item_similarity", "next_item")
}
CONFIG = {"events": {"listen": 2, "skip": -4, "view": 0}, "surfaces": SURFACES}


def record_together(engine, event_type, *items):
    engine.record(
        Event(f"fan{user}", item, event_type, NOW - 500 + index)
        for user in range(3)
        for index, item in enumerate(items)
    )


def get_neighbours(engine, item, surface="item_similarity"):
    return engine.feed(None, surface, items=[item], limit=200).ids


def read_manifest(engine):
    return engine.executor.run(GenerationReader(engine.service.runtime.keys).read_manifest())


def rewrite_manifest(client, engine, change):
    key = GenerationReader(engine.service.runtime.keys).get_shard_key(read_manifest(engine).name, 0)
    client.hset(key, "manifest", json.dumps(change(json.loads(client.hget(key, "manifest")))))


def test_unconfigured_builder_reproduces_every_index(make_engine):
    application = make_engine(CONFIG | {"similarity": {"items": {"tags": {"weight": 0}, "author": {"weight": 5}}}})
    application.add_items([Item("p0", "ann"), Item("same-author", "ann")] + [Item(f"p{n}") for n in range(1, 100)])
    record_together(application, "listen", *(f"p{n}" for n in range(100)))
    application.build()
    expected = {surface: get_neighbours(application, "p0", surface) for surface in SURFACES}
    assert len(expected["item_similarity"]) == 80
    assert expected["item_similarity"][0] == "same-author"
    assert expected["next_item"]
    for _ in range(2):
        make_engine().build()
        assert {surface: get_neighbours(application, "p0", surface) for surface in SURFACES} == expected


@pytest.mark.parametrize("has_earlier_build", [False, True])
def test_build_uses_the_weights_of_an_application_that_only_records(make_engine, has_earlier_build):
    if has_earlier_build:
        make_engine().build()
    application = make_engine(CONFIG)
    record_together(application, "listen", "seed", "listened")
    record_together(application, "skip", "skipped")
    record_together(application, "view", "viewed")
    record_together(make_engine(), "view", "viewed")  # an unconfigured writer does not replace the stored weight
    make_engine().build()
    assert get_neighbours(application, "seed") == ["listened"]


def test_type_recorded_after_the_last_configured_build_has_its_weight(make_engine):
    make_engine({}).build()
    application = make_engine(CONFIG)
    record_together(application, "listen", "seed", "listened")
    record_together(application, "skip", "skipped")
    make_engine().build()
    assert get_neighbours(application, "seed") == ["listened"]


def test_only_an_explicit_zero_disables_a_type(make_engine):
    application = make_engine(CONFIG)
    record_together(application, "listen", "seed", "listened")
    make_engine({"events": {"like": 7}}).build()
    assert get_neighbours(application, "seed") == ["listened"]
    for builder in (make_engine({"events": {"listen": 0}}), make_engine()):
        builder.build()
        assert get_neighbours(application, "seed") == []


def test_namespace_without_stored_settings_keeps_its_indexes(make_engine, client, caplog):
    application = make_engine(CONFIG)
    record_together(application, "listen", "seed", "listened")
    application.build()
    released_fields = "name", "built", "offsets", "chunks", "profile", "neighbours"
    rewrite_manifest(client, application, lambda manifest: {name: manifest[name] for name in released_fields})
    client.delete(application.service.runtime.keys.shared_prefix + "type-weights")
    make_engine().build()
    assert [get_neighbours(application, "seed", surface) for surface in SURFACES] == [["listened"]] * 2
    assert "event types 'listen', so this build uses 1" in caplog.text


def test_unknown_stored_settings_are_ignored(make_engine, client):
    def add_unknown_keys(manifest):
        declaration = manifest["settings"]["artifacts"]["i"]
        manifest["settings"]["models"] = declaration["version"] = declaration["settings"]["embeddings"] = {}
        return manifest

    application = make_engine(CONFIG)
    application.build()
    expected = read_manifest(application).settings
    rewrite_manifest(client, application, add_unknown_keys)
    make_engine().build()
    assert read_manifest(application).settings == expected


def test_unconfigured_builder_does_not_apply_stored_retention(make_engine, clock):
    application = make_engine({"retention": {"events": "1d", "items": "1d"}})
    application.add_items([Item("p")])
    application.record([Event("bob", "p")])
    application.build()
    clock.now += 2 * 86400
    make_engine().build()
    assert application.is_known("bob")
    assert application.get_items(["p"])[0].id == "p"
