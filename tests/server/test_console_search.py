"""The console's searches: what they match, and their limits."""

import pytest
from fastapi.testclient import TestClient

from feedloom import AsyncEngine, Engine, Event, Item
from feedloom.server import ServerSettings, console_search, create_app
from tests.helpers import NOW, make_ids, make_items

AWKWARD_TITLE = 'The "Straße" C:\\dir\t日本語 (a+b)'


@pytest.fixture
def engine(server, clock):
    with Engine(server.url, clock=clock) as engine:
        yield engine


@pytest.fixture
def api(server, clock):
    app = create_app(ServerSettings(server.url, build_every=None), AsyncEngine(server.url, clock=clock))
    with TestClient(app, base_url="http://localhost") as api:
        yield api


def find_item_ids(api, query):
    return [item["id"] for item in api.post("/console/items", json={"query": query}).json()["matches"]]


def test_each_word_must_be_in_the_id_author_or_title(engine, api):
    engine.add_items(make_items(1200, title="Filler"))
    engine.add_items([Item("old", "Éve", NOW - 1e6, title=AWKWARD_TITLE, text="hidden"), Item("gone", "ann")])
    engine.record([Event("bob", "referenced")])
    engine.remove_items(["old"])
    engine.forget_user("ann")
    for query in [AWKWARD_TITLE, "STRASSE", "éVE the", "c:\\dir", "本", "(a+b)", '"', "OLD"]:
        assert find_item_ids(api, query) == ["old"], query
    for query in ["hidden", "null", "filler éve", ".*", "gone", "ann"]:
        assert find_item_ids(api, query) == [], query
    assert find_item_ids(api, "refer") == ["referenced"]
    assert find_item_ids(api, "filler") == make_ids(range(10))
    assert find_item_ids(api, "p11")[:2] == ["p11", "p110"]


def test_item_scan_reports_its_timeout_and_still_finds_an_exact_id_or_author(engine, api, monkeypatch):
    engine.add_items(make_items(3, title="Filler", author=lambda index: f"a{index}"))
    monkeypatch.setattr(console_search, "ITEM_SCAN_TIMEOUT_SECONDS", 0)
    result = api.post("/console/items", json={"query": "filler"}).json()
    assert result == {"matches": [], "has_more": False, "scanned_count": 0}
    assert (find_item_ids(api, "p1"), find_item_ids(api, "a2")) == (["p1"], ["p2"])


def test_user_search_is_bounded_and_omits_forgotten_users(engine, api, monkeypatch):
    def find_users(query):
        return api.post("/console/users", json={"query": query}).json()

    engine.record([Event(user, "p0") for user in [*make_ids(range(30), "User"), "ann", "joanna"]])
    engine.block("User0", "joanna")
    assert find_users("ann") == {"matches": ["ann", "joanna"], "has_more": False, "scanned_count": None}
    engine.forget_user("joanna")
    assert find_users("ANN")["matches"] == ["ann"]
    result = find_users("user")
    assert (len(set(result["matches"])), result["has_more"]) == (10, True)
    monkeypatch.setattr(console_search, "MAX_SCANNED_USERS", 0)
    assert find_users("User1") == {"matches": ["User1"], "has_more": False, "scanned_count": 0}


@pytest.mark.parametrize("path", ["/console/items", "/console/users"])
def test_invalid_query_is_rejected(api, path):
    for body in [{}, {"query": 1}, {"query": "x" * 5000}]:
        response = api.post(path, json=body)
        assert response.is_client_error
        assert "query" in response.json()["error"]["message"]
