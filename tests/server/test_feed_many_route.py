"""`feed_many` and exposure scopes over HTTP."""


def test_pages_follow_the_order_of_users(api):
    api.post_ok("items", [{"id": "mug", "created": 10}, {"id": "hat", "created": 20}])
    pages = api.post_ok("feeds", {"users": ["ann", 7, "ann"], "limit": 1})["pages"]
    assert [entry["user"] for entry in pages] == ["ann", "7", "ann"]
    assert {pages[index]["page"]["entries"][0]["id"] for index in (0, 2)} == {"mug", "hat"}


def test_too_many_users_and_unknown_scopes_are_rejected(start_app):
    client = start_app()
    assert client.post("/v1/feeds", json={"users": list(range(257))}).status_code == 422
    assert "users times limit" in client.post("/v1/feeds", json={"users": list(range(26)), "limit": 1000}).text
    response = client.post("/v1/seen", json={"user": "ann", "ids": [], "exposure_scope": "email"})
    assert "no surface has the scope" in response.text
