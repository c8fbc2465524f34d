import json

import pytest

from feedloom import Engine, Event, InputError
from feedloom.cli import main
from feedloom.ingest import load, read
from feedloom.pagelog import PageLog
from tests.helpers import DAY, HOUR, NOW, make_items


@pytest.mark.parametrize(
    ("exposure", "expected_type"), [("served", "impression"), ("impressed", "served"), ("off", "served")]
)
def test_imported_page_log_reproduces_the_surfaces_exposure(make_engine, clock, tmp_path, exposure, expected_type):
    path, engine = tmp_path / "pages.jsonl", make_engine(extends="home", exposure=exposure)
    engine.add_items(make_items(3))
    page = engine.feed("bob")
    PageLog(path)(page)
    assert [json.loads(line)["type"] for line in path.read_text().splitlines()] == [expected_type] * 3
    clock.now += HOUR
    imported = make_engine(namespace="imported")
    with read(events=path) as log:
        load(log, imported)
    assert imported.seen("bob", page.ids) == engine.seen("bob", page.ids) == [exposure == "served"] * 3
    assert imported.export_user("bob")["events"] == []


def test_reader_omits_served_rows_from_the_events_that_replay_and_fit_use():
    rows = [{"user": "bob", "item": kind, "type": kind, "time": NOW} for kind in ("served", "like")]
    with read(events=rows) as log:
        assert log.event_columns().items == ["like"]
        assert log.notes == ["Rows of type 'served', which is neither exposure nor interest, left out: 1."]


def test_record_validates_served_events_and_stores_nothing(server):
    with Engine(server.url) as engine:
        engine.record([Event("bob", "p0", "served")])
        engine.undo([Event("bob", "p0", "served")])
        with pytest.raises(InputError, match="user is empty"):
            engine.record([Event("", "p0", "served")])
    assert server.client.dbsize() == 0


def test_record_keeps_the_other_events_of_a_batch(make_engine):
    engine = make_engine()
    engine.record([Event("bob", "p0", "served"), Event("bob", "p1", "like"), Event("cy", "p1", "served")])
    assert [event["item"] for event in engine.export_user("bob")["events"]] == ["p1"]
    assert engine.feed("cy").ids == ["p1"]


def test_configured_event_type_named_served_keeps_its_meaning(make_engine):
    config = {"events": {"served": 2}}
    engine = make_engine(config)
    with read(events=[{"user": "bob", "item": "soup", "type": "served", "time": NOW}], config=config) as log:
        load(log, engine)
    assert [event["type"] for event in engine.export_user("bob")["events"]] == ["served"]


def test_page_log_has_one_row_per_served_item(client, clock, tmp_path):
    log = PageLog(tmp_path / "pages-%Y-%m-%d.jsonl")
    config = {"surfaces": {"home": {"nominators": {"fresh": {}}, "variants": {"only": {}}}}}
    engine = Engine(client, config=config, clock=clock, observers=[log])
    engine.add_items(make_items(3, prefix='"\n'))
    user = 'bob",\n'
    for _ in range(2):
        page = engine.feed(user, limit=2, request_id="r")
    engine.feed(user, peek=True)
    engine.why(user, "p0")
    engine.feed(None)
    clock.now += DAY
    engine.feed(user, variant="only")
    first, second = (
        [json.loads(line) for line in path.read_text().splitlines()] for path in sorted(tmp_path.iterdir())
    )
    page_fields = {"user": user, "type": "impression", "time": NOW, "surface": "home", "variant": "only"}
    page_fields |= {"request_id": "r", "config_version": page.config_version, "sources": ["fresh"]}
    assert first == [page_fields | {"item": item, "position": n} for n, item in enumerate(page.ids, 1)]
    assert [(row["time"], row["request_id"], row["is_variant_forced"]) for row in second] == [(NOW + DAY, None, True)]


def test_page_log_is_imported_as_impressions(server, clock, tmp_path):
    path = tmp_path / "pages.jsonl"
    engine = Engine("memory://", observers=[PageLog(path)])
    engine.add_items(make_items(4, created=None))
    served = engine.feed("007", limit=2).ids
    assert main(["import", "--redis", server.url, "--events", str(path)]) == 0
    item_ids = [f"p{n}" for n in range(4)]
    assert Engine(server.url).seen("007", item_ids) == [item in served for item in item_ids]


def test_page_is_returned_when_an_observer_raises(client, caplog):
    engine = Engine(client, observers=[lambda page: 1 / 0])
    engine.add_items(make_items(1, created=None))
    assert engine.feed("bob").ids == ["p0"]
    assert "an observer failed" in caplog.text
