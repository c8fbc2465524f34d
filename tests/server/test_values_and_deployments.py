"""Event values over HTTP, and a server that follows deployments."""

import pytest

from feedloom import Engine
from tests.servers import wait_until


def test_value_is_stored_exactly(api, server):
    api.post_ok(
        "events", [{"user": "ann", "item": "a", "type": "rating", "value": value} for value in (None, 0.1 + 0.2)]
    )
    with Engine(server.url) as engine:
        assert [event["value"] for event in engine.export_user("ann")["events"]] == [0.1 + 0.2]


@pytest.mark.parametrize("value", ["NaN", "1e999", '"4"', "true"])
def test_invalid_value_is_rejected(api, value):
    body = f'[{{"user": "ann", "item": "a", "value": {value}}}]'
    response = api.post("/v1/events", content=body, headers={"Content-Type": "application/json"})
    assert response.status_code in (400, 422)
    assert response.json()["error"]["code"] in ("invalid_input", "invalid_json")


def test_idle_server_follows_and_reports_a_version_that_it_cannot_load(start_app, server):
    api = start_app()
    with Engine(server.url, config={}) as deployer:
        version = deployer.deploy({"predictors": {"courses": {"matrices": {"users": {}}}}})
        wait_until(lambda: 'feedloom_config_reloads_total{outcome="loaded"} 1' in api.get("/metrics").text)
        assert api.post_ok("feed", {"user": "bob"})["config_version"] == version
        assert api.post_ok("predictors/courses/all_items", {}) == {"result": []}
    server.client.set("feedloom:feedloom:{c}:deployment", "lost")
    history = server.client.get("feedloom:feedloom:{c}:deployment:history")
    lost_entry = b', {"version": "v", "time": 0, "name": "lost"}]'
    server.client.set("feedloom:feedloom:{c}:deployment:history", history.replace(b"]", lost_entry, 1))
    wait_until(lambda: "feedloom_deployment_rejected 1" in api.get("/metrics").text)
    assert api.post_ok("feed", {"user": "bob"})["config_version"] == version
