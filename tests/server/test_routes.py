from dataclasses import fields
from inspect import signature

import pytest

from feedloom import AsyncEngine, Engine, Event, Item, Matrix, Predictor
from feedloom.engine.arguments import FeedOptions
from feedloom.server import engine_routes, predictor_schemas, report_routes, schemas, user_routes
from tests.helpers import NOW, make_ids

# These have no route, so that an API key gives no access to the configuration or its files.
CONFIGURATION_METHODS = {"deploy", "rollback", "list_deployments", "get_deployed_config"}
PREDICTOR_CONFIG = {"predictors": {"courses": {"matrices": {"users": {"weight": 3}, "topics": {}}}}}


def list_public_methods(cls):
    return {name for name, value in vars(cls).items() if callable(value) and not name.startswith("_")}


def test_every_library_method_and_parameter_has_a_route():
    route_names = {
        route.name for module in (engine_routes, report_routes, user_routes) for route in module.router.routes
    }
    assert route_names == list_public_methods(AsyncEngine) - {"close", "warm"} - CONFIGURATION_METHODS
    assert set(predictor_schemas.REQUEST_SCHEMAS) == list_public_methods(Predictor) - {"close"}
    for method_name, schema in predictor_schemas.REQUEST_SCHEMAS.items():
        assert {"self", *schema.model_fields} == set(signature(getattr(Predictor, method_name)).parameters), method_name
    assert set(schemas.FeedRequest.model_fields) == {"user", "surface", *FeedOptions.__annotations__}
    for schema, record in ((schemas.Item, Item), (schemas.Event, Event)):
        assert list(schema.model_fields) == [field.name for field in fields(record)]


def test_feed_response_equals_library_page(start_app, server, clock):
    api = start_app()
    api.add_posts(30, lat=40.7, lon=-74.0, tags=["food"])
    api.post_ok(
        "events",
        [
            {"user": f"u{index % 4}", "item": f"p{index % 9}", "type": "like", "time": NOW - index}
            for index in range(20)
        ],
    )
    api.post_ok("follow", {"user": "u1", "authors": ["a20"]})
    assert api.post_ok("build", {}) == {"built": True}
    request = {"limit": 7, "location": [40.7, -74.0], "exclude": ["p10"], "tags": ["food"], "pins": {"p29": 2}}
    with Engine(server.url, clock=clock) as engine:
        page = engine.feed("u1", peek=True, **request)
    expected = [
        {"id": entry.id, "score": entry.score, "sources": entry.sources, "reason": entry.reason}
        for entry in page.entries
    ]
    metadata = {"cursor": None, "degraded": [], "surface": "home", "variant": None, "repeated": False}
    metadata["config_version"] = page.config_version
    assert api.post_ok("feed", {"user": "u1", **request}) == {"entries": expected, **metadata}
    assert (len(expected), expected[1]["id"]) == (7, "p29")


def test_pagination_by_exposure_filter_and_by_cursor(api):
    api.add_posts(5)
    assert (
        api.get_feed_ids("bob", limit=2, request_id="r")
        == api.get_feed_ids("bob", limit=2, request_id="r")
        == ["p0", "p1"]
    )
    assert api.get_feed_ids("bob", limit=2) == ["p2", "p3"]
    assert api.post_ok("seen", {"user": "bob", "ids": ["p0", "p4"]}) == {"seen": [True, False]}
    api.post_ok("users/reset-exposure", {"user": "bob"})
    assert api.get_feed_ids("bob") == make_ids(range(5))
    assert api.get_feed_ids(None, cursor=api.post_ok("feed", {"limit": 3})["cursor"]) == ["p3", "p4"]


def test_items_round_trip(api):
    item = {"id": "a/b?c é", "author": "ann", "lat": 1.5, "lon": 2, "tags": ["x"], "title": "<b>", "quality": 0.5}
    item["text"] = "Line 1\nLine 2"
    item["embedding"] = [0, -2.5]
    api.post_ok(
        "items", [item | {"created": "2027-01-15T09:00:00+01:00", "attributes": {"stock": True}}, {"id": 2**63}]
    )
    api.post_ok("items/update", {"id": item["id"], "title": None, "expires": NOW + 5})
    updated_item, large_id_item, absent = api.post_ok("items/get", {"ids": [item["id"], str(2**63), "absent"]})["items"]
    changed_fields = {
        "created": NOW,
        "attributes": {"stock": True},
        "title": None,
        "expires": NOW + 5,
        "original": None,
    }
    assert (updated_item, large_id_item["id"], absent) == (item | changed_fields, "9223372036854775808", None)
    assert api.get_feed_ids(None, where={"stock": {"all": [True]}}) == [item["id"]]


@pytest.mark.parametrize(
    ("hide_route", "restore_route", "body", "restore_overrides"),
    [
        ("items/remove", "items/restore", {"ids": ["p0"]}, None),
        ("block", "unblock", {"user": "bob", "authors": ["a0"]}, None),
        ("events", "events/undo", [{"user": "bob", "item": "p0", "type": "like"}], None),
        ("users/audience", "users/audience", {"author": "a0", "audience": "nobody"}, {"audience": "public"}),
    ],
)
def test_control_excludes_item_until_reverted(api, hide_route, restore_route, body, restore_overrides):
    api.add_posts(2)
    api.post_ok(hide_route, body)
    assert api.get_feed_ids("bob", peek=True) == ["p1"]
    api.post_ok(restore_route, body | restore_overrides if restore_overrides else body)
    assert api.get_feed_ids("bob", peek=True) == ["p0", "p1"]


def test_user_export_and_erasure(api):
    api.post_ok("follows", [{"user": "bob", "author": author} for author in ("ann", "cy")])
    api.post_ok("unfollow", {"user": "bob", "authors": ["cy"]})
    api.post_ok("users/interests", {"user": "bob", "tags": ["food"]})
    api.post_ok("events", [{"user": "bob", "item": 7, "time": NOW - 1}] * 2)
    export = api.post_ok("users/export", {"user": "bob"})
    assert (export["follows"], export["interests"]) == (["ann"], ["food"])
    assert export["events"] == [{"item": "7", "type": "view", "time": NOW - 1}]
    assert api.post_ok("users/known", {"user": "bob"}) == {"known": True}
    api.post_ok("users/forget", {"user": "bob"})
    assert api.post_ok("users/known", {"user": "bob"}) == {"known": False}


def test_rank_and_why_routes(api):
    api.add_posts(4)
    assert [
        entry["id"] for entry in api.post_ok("rank", {"user": "bob", "ids": ["p3", "p1", "absent"]})["entries"]
    ] == [
        "p1",
        "p3",
    ]
    explanation = api.post_ok("why", {"user": "bob", "item": "p3", "limit": 2})
    assert (explanation["stage"], explanation["rule"], explanation["rank"], list(explanation["sources"])) == (
        "rerank",
        "limit",
        4,
        ["fresh"],
    )
    assert "the page holds 2" in explanation["explanation"]


def test_cart_surface_uses_baskets(api):
    api.post_ok("baskets", {"1": ["tea", "milk"], "2": ["tea", "milk", "jam"], "3": ["soap", "towel"]})
    api.post_ok("build", {"wait": False})
    assert api.get_feed_ids(None, surface="cart", items=["tea"], limit=1) == ["milk"]


def test_predictor_routes_match_library(start_app, server):
    api = start_app(PREDICTOR_CONFIG)

    def call_predictor(name, **arguments):
        return api.post_ok(f"predictors/courses/{name}", arguments)["result"]

    assert call_predictor("add_to_matrix", matrix="users", set="ann", items=["c1", "c2"]) is None
    call_predictor("add_pairs", matrix="users", pairs=[["bob", "c2"], ["bob", "c3"]])
    call_predictor("add_to_matrix", matrix="topics", set="ml", items=["c3"])
    call_predictor("add_item", items=["c4"])
    call_predictor("process")
    assert call_predictor("similarities_for", item="c2", with_scores=True) == [["c3", 1.5], ["c1", 1.5]]
    assert call_predictor("score", matrix="users", item="c1", other="c2") == 0.5
    boost = {"topics": {"values": ["ml"], "weight": 2}}
    assert call_predictor("predictions_for", set="ann", matrix_label="users", boost=boost, with_scores=True) == [
        ["c3", 3.5]
    ]
    assert (call_predictor("related_items", item="c1"), call_predictor("sets_for", item="c3")) == (
        ["c2"],
        ["bob", "ml"],
    )
    with Predictor(server.url, "courses", matrices={"users": Matrix(3), "topics": Matrix()}) as predictor:
        assert predictor.all_items() == call_predictor("all_items") == ["c1", "c2", "c3", "c4"]

    call_predictor("delete_pair_from_matrix", matrix="users", set="bob", item="c3", process=False)
    call_predictor("process_items", items=["c3"])
    assert call_predictor("predictions_for", item_set=["c2"]) == ["c1"]
    call_predictor("delete_from_matrix", matrix="topics", item="c3")
    call_predictor("delete_set", matrix="users", set="bob")
    call_predictor("delete_item", item="c1")
    call_predictor("ensure_similarity_limit_is_obeyed")
    assert (call_predictor("sets_for", item="c3"), call_predictor("items_for", matrix="users", set="ann")) == (
        [],
        ["c2"],
    )
    call_predictor("clean")
    assert call_predictor("all_items") == []


def test_unknown_predictor_or_matrix_is_rejected(start_app):
    api = start_app(PREDICTOR_CONFIG)
    response = api.post("/v1/predictors/course/all_items", json={})
    assert response.status_code == 404
    assert response.json()["error"]["message"] == "there is no predictor 'course'; did you mean 'courses'?"
    response = api.post("/v1/predictors/courses/predictions_for", json={"set": "ann", "matrix_label": "people"})
    assert (response.status_code, response.json()["error"]["field"]) == (422, "matrix_label")


def test_related_items_filters_by_matrix(start_app):
    api = start_app(PREDICTOR_CONFIG)
    for matrix, other in (("users", "b"), ("topics", "c")):
        api.post_ok("predictors/courses/add_to_matrix", {"matrix": matrix, "set": "s", "items": ["a", other]})
    assert api.post_ok("predictors/courses/related_items", {"item": "a"}) == {"result": ["b", "c"]}
    assert api.post_ok("predictors/courses/related_items", {"item": "a", "matrix": "topics"}) == {"result": ["c"]}


def test_predictor_name_may_contain_slash(start_app):
    api = start_app({"predictors": {"shop/eu": {"matrices": {"users": {}}}}})
    api.post_ok("predictors/shop%2Feu/add_item", {"items": ["a"]})
    assert api.post_ok("predictors/shop/eu/all_items", {}) == {"result": ["a"]}
    assert 'route="/v1/predictors/{name}/all_items"' in api.get("/metrics").text
