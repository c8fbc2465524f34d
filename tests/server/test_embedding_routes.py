"""Embeddings over HTTP."""

from tests.embeddings import save_model


def test_items_with_embeddings_are_related(start_app):
    api = start_app()
    api.post_ok("items", [{"id": name, "embedding": [1, y]} for name, y in (("seed", 0), ("far", 9), ("near", 0.5))])
    assert api.get_feed_ids(None, surface="related", items=["seed"]) == ["near", "far"]
    for embedding in ([1, 2, 3], [0, 0], ["1", "2"], [1] * 9000):
        response = api.post("/v1/items", json=[{"id": "invalid", "embedding": embedding}])
        assert (response.status_code, "embedding" in response.text) == (422, True)
    assert api.post("/v1/items/embed", json={}).status_code == 409


def test_embeddings_are_cleared_and_generated_again(start_app, tmp_path):
    api = start_app(save_model(tmp_path / "model"))
    api.post_ok("items", [{"id": "a", "title": "bread"}, {"id": "b", "title": "dough"}])
    assert api.post_ok("items/embed", {}) == {"embedded": 0}
    api.post_ok("items/clear-embeddings", {})
    assert api.post_ok("items/embed", {}) == {"embedded": 2}
