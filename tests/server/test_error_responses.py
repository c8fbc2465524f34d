import json

import pytest

from feedloom import ConfigError
from feedloom.server import ServerSettings
from feedloom.server.settings import MAX_BATCH_SIZE, MAX_BODY_BYTES

JSON_HEADERS = {"Content-Type": "application/json"}
API_KEY = "0123456789abcdef"
SECOND_API_KEY = "fedcba9876543210"
LIKE = {"user": "bob", "item": "p0", "type": "like"}
INVALID_REQUESTS = [
    ("events", [LIKE, LIKE | {"type": "lkie"}], 1, "type", "did you mean 'like'?"),
    ("events", [LIKE, LIKE, {"user": "bob"}], 2, "item", "[2].item is required"),
    ("events", [LIKE | {"user": "x): time"}, LIKE | {"user": ""}], 1, "user", "user is empty"),
    ("events", [LIKE | {"item": 1.5}], 0, "item", "must be a string or an integer"),
    ("events", [LIKE | {"item": "\ud800"}], 0, "item", "lone surrogate"),
    ("events", [LIKE | {"time": 1.8e12}], 0, "time", "looks like milliseconds"),
    ("events", [LIKE | {"time": float("nan")}], 0, "time", "must be between"),
    ("events", [LIKE | {"time": "2027-01-01T00:00"}], 0, "time", "has no time zone"),
    ("events", [LIKE | {"time": "noon"}], 0, "time", "[0].time should be Unix seconds or a time like"),
    ("events", [LIKE | {"kind": "like"}], 0, "kind", "is not a field"),
    ("events", [LIKE, 7], 1, None, "[1] should be an object"),
    ("events", LIKE, None, None, "the body should be a valid list"),
    ("items", [{"id": "p0"}, {"id": "p1", "lat": 91, "lon": 0}], 1, "lat", "between -90 and 90"),
    ("items", [{"id": "p0", "tags": "food"}], 0, "tags", "should be a valid list"),
    ("items", [{"id": "p0", "attributes": {"size": {}}}], 0, "attributes", "[0].attributes.size should be"),
    ("items/update", {"id": "absent", "title": "x"}, None, "id", "there is no item 'absent'"),
    ("follows", [{"user": "bob", "author": "ann"}, {"user": "bob", "author": ""}], 1, "author", "is empty"),
    ("baskets", {"order-1": ["a", ""]}, None, "order-1", "items[1] is empty"),
    ("feed", {"user": "bob", "limit": 1001}, None, "limit", "from 0 to 1,000"),
    ("feed", {"user": "bob", "surface": "user"}, None, "surface", "there is no surface"),
    ("feed", {"peek": "false"}, None, "peek", "should be a valid boolean"),
    ("feed", {"location": [0, 200]}, None, "location", "between -180 and 180"),
    ("feed", {"cursor": "made-up"}, None, "cursor", "not one that a page gave"),
    ("feed", {"surface": "home", "weights": {"absent": 1}}, None, "weights", "no nominator 'absent'"),
    ("feed", {"boosts": [{"factor": 2}]}, None, "boosts", "exactly one of"),
    ("reload", {"config": "other.toml"}, None, "config", "is not a field"),
]


def get_status_and_code(response):
    return response.status_code, response.json()["error"]["code"]


def test_invalid_input_reports_record_and_field_and_writes_nothing(api, server, subtests):
    for path, body, record, field, expected_message in INVALID_REQUESTS:
        with subtests.test(path=path, expected_message=expected_message):
            response = api.post(f"/v1/{path}", content=json.dumps(body), headers=JSON_HEADERS)
            error = response.json()["error"]
            assert (*get_status_and_code(response), error["record"], error["field"]) == (
                422,
                "invalid_input",
                record,
                field,
            )
            assert expected_message in error["message"]
    assert [key for key in server.client.scan_iter() if not key.endswith(b":format")] == []


def test_union_field_error_describes_the_member_that_was_sent(api):
    for path, body, message in [
        ("rank", {"ids": {"p0": "high"}}, "ids.p0 should be a valid number"),
        ("rank", {"ids": "p0"}, "ids should be a list or an object"),
        (
            "feed",
            {"where": {"size": {"none": [1]}}},
            "where.size.none should be 'any', 'all', 'not', 'gt', 'gte', 'lt', 'lte', 'user' or 'request'",
        ),
        ("feed", {"where": {"size": [1, None]}}, "where.size[1] should be a string, a number or a boolean"),
        ("predictors/a/predictions_for", {"boost": {"users": {"weight": 2}}}, "boost.users.values is required"),
    ]:
        error = api.post(f"/v1/{path}", json=body).json()["error"]
        assert (error["message"], error["field"]) == (message, next(iter(body)))


def test_malformed_request_is_rejected(api):
    for body in (b"[{", b"\xff\xfe\xfd", b"[" * 100_000, b"1" * 5000):
        assert get_status_and_code(api.post("/v1/events", content=body, headers=JSON_HEADERS)) == (400, "invalid_json")
    assert get_status_and_code(api.post("/v1/events", headers=JSON_HEADERS)) == (422, "invalid_input")
    assert get_status_and_code(api.get("/v1/feed")) == (405, "method_not_allowed")
    assert get_status_and_code(api.get("/docs")) == (404, "not_found")


def test_batches_and_bodies_have_limits(api):
    api.post_ok("events", [LIKE] * MAX_BATCH_SIZE)
    assert get_status_and_code(api.post("/v1/events", json=[LIKE] * (MAX_BATCH_SIZE + 1))) == (413, "too_large")
    padded = b"[]".ljust(MAX_BODY_BYTES)
    assert api.post("/v1/events", content=padded, headers=JSON_HEADERS).status_code == 200
    for body in (padded + b" ", iter([padded, b" "])):  # with and without Content-Length
        assert get_status_and_code(api.post("/v1/events", content=body, headers=JSON_HEADERS)) == (413, "too_large")


def test_json_content_type_is_required_even_without_body(api):
    for content_type in ("text/plain", "application/x-www-form-urlencoded", "text/plain; application/json", None):
        headers = {"Content-Type": content_type} if content_type else {}
        assert get_status_and_code(api.post("/v1/feed", content="{}", headers=headers)) == (415, "not_json")
        assert get_status_and_code(api.post("/v1/build", headers=headers)) == (415, "not_json")
    assert api.post("/v1/build", headers={"Content-Type": "Application/JSON; charset=utf-8"}).status_code == 200


def test_loopback_server_accepts_only_allowed_hosts(start_app):
    api = start_app(allowed_hosts=["Feeds.test"])
    for host in ("localhost:8000", "127.0.0.1", "[::1]:9000", "feeds.test:443"):
        assert api.get("/healthz", headers={"Host": host}).status_code == 200
    for host in ("other.test", "localhost.other.test:8000", "127.0.0.1.other.test", ""):
        assert get_status_and_code(api.get("/healthz", headers={"Host": host})) == (421, "wrong_host")


def test_api_key_is_required_on_all_data_routes(start_app):
    api = start_app(host="0.0.0.0", api_keys=[API_KEY, SECOND_API_KEY])  # the test client opens no socket
    for authorization in ("", API_KEY, f"Basic {API_KEY}", f"Bearer {API_KEY}0", "Bearer "):
        assert get_status_and_code(api.post("/v1/feed", json={}, headers={"Authorization": authorization})) == (
            401,
            "unauthorized",
        )
    for key in (API_KEY, SECOND_API_KEY):
        headers = {"Authorization": f"Bearer {key}", "Host": "feeds.test"}
        assert api.post("/v1/feed", json={}, headers=headers).status_code == 200
    assert [api.get(path).status_code for path in ("/metrics", "/openapi.json", "/console/choices")] == [401] * 3
    assert [api.get(path).status_code for path in ("/healthz", "/readyz", "/")] == [200] * 3


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"host": "0.0.0.0"}, "needs an API key"),
        ({"host": ""}, "needs an API key"),
        ({"host": "feeds.test"}, "needs an API key"),
        ({"api_keys": ["short"]}, "at least 16"),
        ({"workers": 2}, "cannot share a memory://"),
        ({"port": 70000}, "from 0 to 65535"),
    ],
)
def test_unsafe_settings_are_rejected(options, expected_message):
    with pytest.raises(ConfigError, match=expected_message):
        ServerSettings("memory://", **options)
