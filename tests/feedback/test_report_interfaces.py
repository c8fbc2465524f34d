"""Reports and item statistics through `AsyncEngine`, HTTP and the command line."""

import json

import pytest
from fastapi.testclient import TestClient

from feedloom import AsyncEngine, Engine, Event, Item
from feedloom.cli import main
from feedloom.server import ServerSettings, create_app
from tests.helpers import NOW

HOME = {"nominators": {"fresh": {}}, "experiment": "june", "variants": {"control": {}, "new": {}}}
CONFIG = {"surfaces": {"home": HOME}}


@pytest.fixture
def engine(server, clock):
    """An engine whose users all click in the variant "new", and never in the control."""
    with Engine(server.url, config=CONFIG, clock=clock) as engine:
        engine.add_items([Item("a"), Item("b")])
        pages = [engine.feed(user) for user in range(40)]
        engine.record(Event(page.user, "a", "click") for page in pages if page.variant == "new")
        yield engine


def test_http_returns_the_librarys_results(engine, server, clock):
    app = create_app(ServerSettings(server.url, build_every=None), AsyncEngine(server.url, config=CONFIG, clock=clock))
    with TestClient(app, base_url="http://127.0.0.1:8000") as api:
        page = api.post("/v1/feed", json={"user": "tester", "variant": "new"}).json()
        assert (page["variant"], page["config_version"]) == ("new", engine.feed(None).config_version)
        for by in ("variant", "source", "position"):
            report = api.post("/v1/report", json={"by": by, "start": "2027-01-01T00:00:00Z"}).json()
            assert report == json.loads(json.dumps(engine.get_report(by=by, start=report["start"]).to_dict()))
            assert sum(row["served_count"] for row in report["rows"]) == 80
        stats = api.post("/v1/items/stats", json={"ids": ["b", "unknown"]}).json()
        assert stats == {"stats": [{"served_count": 41, "impression_count": 0, "event_counts": {}}, None]}
        for body in ({"by": "author"}, {"surface": "hom"}, {"start": NOW, "end": 1}):
            assert api.post("/v1/report", json=body).status_code in (400, 422)


def test_command_needs_no_configuration(engine, server, capsys):
    assert main(["report", "--redis", server.url]) == 0
    output = " ".join(capsys.readouterr().out.split())
    assert "Experiment june" in output and "click rate" in output
    assert "CTR of new against control: +50.00 percentage points" in output and "; significant" in output
    assert main(["report", "--redis", server.url, "--by", "position", "--json"]) == 0
    assert [row["group"] for row in json.loads(capsys.readouterr().out)["rows"]] == [1, 2]
    assert main(["report", "--redis", server.url, "--end", "2020-01-01"]) == 0
    assert "no stored pages" in capsys.readouterr().err
    assert main(["report", "--redis", server.url, "--start", "soon"]) == 1
    assert "--start" in capsys.readouterr().err
