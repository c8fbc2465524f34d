"""Suspension, merging and author suggestions over HTTP."""


def test_suspend_and_reinstate(api):
    api.add_posts(2)
    api.post_ok("users/suspend", {"user": "a0"})
    assert api.get_feed_ids("bob") == ["p1"]
    api.post_ok("users/reinstate", {"user": "a0"})
    assert api.get_feed_ids("bob") == ["p0"]


def test_merge(api):
    api.add_posts(2)
    assert api.get_feed_ids("guest", limit=1) == ["p0"]
    api.post_ok("users/merge", {"source": "guest", "target": 7})
    assert api.get_feed_ids(7) == ["p1"]
    assert api.post("/v1/users/merge", json={"source": "guest"}).is_client_error


def test_suggest_authors(api):
    api.add_posts(2)
    authors = api.post_ok("authors/suggest", {"user": "a0", "limit": 5})["authors"]
    assert authors == [{"id": "a1", "score": 0.001, "reason": "Posted recently"}]
    assert api.post("/v1/authors/suggest", json={"limit": -1}).is_client_error
