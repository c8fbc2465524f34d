"""Released names may be added to, but not removed or renamed."""

import pytest

from feedloom import Engine, InputError, Item, operations
from feedloom.ingest.sample import World
from feedloom.plugins import Ranker, register
from tests.released import snapshots
from tests.released.snapshots import NOW, read_expected


def assert_still_present(name, actual):
    expected = read_expected(name)
    assert expected
    assert sorted(expected - actual) == []


def assert_has_attributes(value, names):
    assert [name for name in names.split() if not hasattr(value, name)] == []


def test_import_paths():
    assert_still_present("import_paths", snapshots.list_import_paths())


def test_signatures_accept_released_calls():
    assert_still_present("parameters", snapshots.list_parameters())
    assert sorted(snapshots.list_required_parameters() - read_expected("required_parameters")) == []


def test_command_options():
    assert_still_present("command_options", snapshots.list_command_options())


def test_config_keys():
    assert_still_present("config_keys", snapshots.list_config_keys())


def test_stored_and_exported_fields(server, tmp_path):
    assert_still_present("stored_fields", snapshots.list_stored_fields(server, tmp_path))


def test_http_fields_and_openapi_names(server):
    assert_still_present("http_fields", snapshots.list_http_fields(server))


def test_json_output_of_commands(server, tmp_path):
    assert_still_present("command_fields", snapshots.list_command_fields(server, tmp_path))


def test_request_options_and_result_attributes(server):
    with Engine(server.url, clock=lambda: NOW) as engine:
        snapshots.populate_engine(engine)
        options = {"limit": 5, "location": (1.0, 2.0), "items": [], "exclude": [], "tags": ["food"], "cursor": None}
        options |= {"peek": True, "where": {}, "max_distance": 5, "weights": {}, "pins": {}, "boosts": []}
        page = engine.feed("eve", "home", interests=["food"], request_id=None, **options)
        assert_has_attributes(page, "ids entries cursor degraded surface variant repeated stages")
        assert_has_attributes(page.entries[0], "id score sources reason title author item")
        assert_has_attributes(page.stages[0], "name items seconds")
        assert_has_attributes(engine.why("eve", "p0"), "stage rule sources")
        assert_has_attributes(operations.examine(engine).findings[0], "level message")
        with pytest.raises(InputError) as raised:
            engine.add_items([Item("p", quality=7)])
        assert (raised.value.record, raised.value.field) == (0, "quality")
    with World().read() as log:
        assert_has_attributes(log, "counts last_moment skipped notes")


@register("released_attributes")
class AttributeCheckingRanker(Ranker):
    inline = True

    def score(self, context, candidates):
        assert_has_attributes(context, "user location now items catalogue")
        assert_has_attributes(context.catalogue, "ids find item tags")
        assert_has_attributes(candidates, "rows merged sources scores")
        return [7.0] * len(candidates.rows)


def test_attributes_that_plugins_read():
    surface = {"nominators": {"fresh": {}}, "ranker": {"kind": "released_attributes"}}
    with Engine("memory://", config={"surfaces": {"home": surface}}) as engine:
        engine.add_items([Item("p1")])
        assert [entry.score for entry in engine.feed("bob").entries] == [7.0]
