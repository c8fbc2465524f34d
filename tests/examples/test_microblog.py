from uuid import uuid4

import pytest
from fastapi.testclient import TestClient

from examples.microblog.app import PAGE_SIZE, create_app
from tests.servers import start_redis_server


@pytest.fixture
def app_client():
    with TestClient(create_app("memory://")) as test_client:
        yield test_client


def make_headers(user):
    return {"X-User": user} if user else {}


def create_post(app_client, user, text="hello", **fields):
    return app_client.post("/posts", json={"text": text, **fields}, headers=make_headers(user)).json()["id"]


def get_page(app_client, user, surface="home", **query):
    response = app_client.post(
        f"/feed/{surface}", params={name: value for name, value in query.items() if value}, headers=make_headers(user)
    )
    assert response.status_code == 200, response.text
    return response.json()


def get_all_post_ids(app_client, user, surface="home"):
    feed_page = get_page(app_client, user, surface)
    ids = [post["id"] for post in feed_page["posts"]]
    while feed_page["has_more"]:
        feed_page = get_page(app_client, user, surface, cursor=feed_page["cursor"])
        ids += [post["id"] for post in feed_page["posts"]]
        assert len(ids) == len(set(ids))
    return ids


def test_a_new_post_is_recommended_to_other_users_only(app_client):
    post = create_post(app_client, "ann", "Rye bread #baking")
    (entry,) = get_page(app_client, "bob")["posts"]
    assert (entry["id"], entry["author"], entry["text"]) == (post, "ann", "Rye bread #baking")
    assert get_page(app_client, "ann")["posts"] == []


@pytest.mark.parametrize("user", ["bob", None])
def test_pagination_returns_every_post_once(app_client, user):
    posts = [create_post(app_client, f"author-{index % 7}") for index in range(2 * PAGE_SIZE + 5)]
    assert sorted(get_all_post_ids(app_client, user)) == sorted(posts)


def test_following_lists_the_followed_authors_newest_first(app_client):
    posts = [create_post(app_client, "ann") for _ in range(PAGE_SIZE + 2)]
    create_post(app_client, "cy")
    app_client.put("/following/ann", headers=make_headers("bob"))
    assert get_all_post_ids(app_client, "bob", "following") == posts[::-1]
    app_client.delete("/following/ann", headers=make_headers("bob"))
    assert get_all_post_ids(app_client, "bob", "following") == []


def test_a_like_raises_the_rank_of_a_post_until_it_is_undone(app_client):
    old = create_post(app_client, "ann")
    new = create_post(app_client, "cy")
    app_client.put(f"/posts/{old}/like", headers=make_headers("bob"))
    assert get_all_post_ids(app_client, None) == [old, new]
    app_client.delete(f"/posts/{old}/like", headers=make_headers("bob"))
    assert get_all_post_ids(app_client, None) == [new, old]


def test_a_retried_request_gets_the_same_posts(app_client):
    for index in range(PAGE_SIZE + 3):
        create_post(app_client, f"author-{index}")
    first = get_page(app_client, "bob", request_id="one")
    assert get_page(app_client, "bob", request_id="one") == first
    assert len(get_page(app_client, "bob", request_id="two")["posts"]) == 3


def test_only_its_author_deletes_a_post(app_client):
    post = create_post(app_client, "ann")
    assert [app_client.delete(f"/posts/{post}", headers=make_headers(user)).status_code for user in (None, "bob")] == [
        401,
        403,
    ]
    assert get_all_post_ids(app_client, None) == [post]
    assert app_client.delete(f"/posts/{post}", headers=make_headers("ann")).status_code == 204
    assert get_all_post_ids(app_client, None) == []


def test_invalid_requests_get_4xx_statuses(app_client):
    assert app_client.put("/posts/nothing/like", headers=make_headers("bob")).status_code == 404
    assert app_client.post("/feed/home", params={"cursor": "made-up"}).status_code == 422


@pytest.mark.parametrize("followed_post_count", [0, PAGE_SIZE + 1])
def test_following_includes_own_posts_once_until_they_are_deleted(app_client, followed_post_count):
    followed = [create_post(app_client, "bob") for _ in range(followed_post_count)]
    own = [create_post(app_client, "ann") for _ in range(3)]
    app_client.put("/following/bob", headers=make_headers("ann"))
    app_client.delete(f"/posts/{own.pop(1)}", headers=make_headers("ann"))
    assert get_all_post_ids(app_client, "ann", "following") == (followed + own)[::-1]


def test_an_idempotency_key_creates_one_post_per_user(app_client):
    key = str(uuid4())
    first, repeated, other = (create_post(app_client, user, idempotency_key=key) for user in ("ann", "ann", "bob"))
    assert first == repeated != other
    assert sorted(get_all_post_ids(app_client, None)) == sorted([first, other])


def test_user_state_reflects_likes_and_follows_until_they_are_undone(app_client):
    post = create_post(app_client, "ann")
    headers = make_headers("bob")
    for method, expected in [("PUT", {"likes": [post], "follows": ["ann"]}), ("DELETE", {"likes": [], "follows": []})]:
        app_client.request(method, f"/posts/{post}/like", headers=headers)
        app_client.request(method, "/following/ann", headers=headers)
        assert app_client.get("/me", headers=headers).json() == expected


def test_a_deleted_post_cannot_be_liked(app_client):
    post = create_post(app_client, "ann")
    app_client.delete(f"/posts/{post}", headers=make_headers("ann"))
    assert app_client.put(f"/posts/{post}/like", headers=make_headers("bob")).status_code == 404
    assert app_client.get("/me", headers=make_headers("bob")).json()["likes"] == []


@pytest.mark.servers
def test_state_persists_across_a_restart_of_the_application_and_redis():
    key = str(uuid4())
    headers = make_headers("bob")
    with start_redis_server("--appendonly", "yes", "--appendfsync", "always") as server:
        with TestClient(create_app(server.url)) as app_client:
            post = create_post(app_client, "ann", idempotency_key=key)
            deleted_post = create_post(app_client, "ann")
            app_client.delete(f"/posts/{deleted_post}", headers=make_headers("ann"))
            app_client.put(f"/posts/{post}/like", headers=headers)
            app_client.put("/following/ann", headers=headers)
            assert get_all_post_ids(app_client, "cy") == [post]
        server.kill()
        server.start()
        with TestClient(create_app(server.url)) as app_client:
            assert create_post(app_client, "ann", idempotency_key=key) == post
            assert app_client.get("/me", headers=headers).json() == {"likes": [post], "follows": ["ann"]}
            assert get_all_post_ids(app_client, "ann", "following") == [post]
            assert get_all_post_ids(app_client, "bob", "following") == [post]
            assert get_all_post_ids(app_client, "cy") == []
            assert app_client.put(f"/posts/{deleted_post}/like", headers=headers).status_code == 404
