"""`embedding_similarity`, exact and through the index, against brute force."""

import numpy as np
import pytest

from feedloom import Event, Item
from feedloom.builder import embedding_artifact
from tests.helpers import NOW, get_source_scores, make_like_events

ITEM_COUNT = 1500
CLUSTER_COUNT = 15
DIMENSION = 24


def generate_vectors():
    """Return unit vectors. Item `i` is in cluster `i % CLUSTER_COUNT`."""
    generator = np.random.default_rng(0)
    centres = generator.normal(size=(CLUSTER_COUNT, DIMENSION))
    vectors = centres[np.arange(ITEM_COUNT) % CLUSTER_COUNT] + 0.4 * generator.normal(size=(ITEM_COUNT, DIMENSION))
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


VECTORS = generate_vectors()


@pytest.fixture
def client(server):
    return server.client


@pytest.fixture
def make_searcher(make_engine):
    def make_searcher(**options):
        nominators = {"embedding_similarity": {"limit": 20, **options}}
        return make_engine(nominators=nominators, fallback=[], ranker={"kind": "merged"}, exposure="off", rerank={})

    return make_searcher


@pytest.fixture(params=["exact", "index"])
def engine(request, make_searcher):
    engine = make_searcher(max_exact_items=0 if request.param == "index" else ITEM_COUNT)
    engine.add_items(
        Item(i, created=NOW - i, embedding=vector, attributes={"rare": i % 97 == 0, "odd": i % 2 == 1})
        for i, vector in enumerate(VECTORS)
    )
    engine.build()
    engine.warm()
    assert (engine.service.runtime.replica.view.artifacts["embeddings"] is None) == (request.param == "exact")
    return engine


def find_nearest_ids(seed, candidates, count):
    return [str(i) for i in sorted(set(candidates) - {seed}, key=lambda i: -VECTORS[i] @ VECTORS[seed])[:count]]


def test_results_are_the_nearest_items_with_their_cosines(engine):
    hit_count = 0
    for seed in range(20):
        scores = get_source_scores(engine.feed(None, items=[seed], limit=20), "embedding_similarity")
        assert scores == pytest.approx({i: VECTORS[int(i)] @ VECTORS[seed] for i in scores}, abs=1e-4)
        hit_count += len(scores.keys() & find_nearest_ids(seed, range(ITEM_COUNT), 20))
    assert hit_count >= 0.98 * 400


@pytest.mark.parametrize(("where", "step", "start"), [({"rare": True}, 97, 0), ({"odd": True}, 2, 1)])
def test_eligibility_applies_before_the_limit(engine, where, step, start):
    page = engine.feed(None, items=[4], where=where, limit=15)
    assert page.ids == find_nearest_ids(4, range(start, ITEM_COUNT, step), 15)


def test_excluding_the_nearest_items_still_fills_the_page(engine):
    nearest_ids = find_nearest_ids(0, range(ITEM_COUNT), ITEM_COUNT)
    engine.remove_items(nearest_ids[:-5])
    assert engine.feed(None, items=[0]).ids == nearest_ids[-5:]


def test_new_and_edited_items_need_no_build(engine):
    first_id, second_id, *_ = engine.feed(None, items=[0]).ids
    engine.add_items([Item("new", embedding=VECTORS[0])])
    assert engine.feed(None, items=[0]).ids[:2] == ["new", first_id]
    assert engine.feed(None, items=["new"]).ids[:2] == ["0", first_id]
    engine.update_item(first_id, embedding=VECTORS[1])
    engine.update_item(second_id, embedding=None)
    assert not {first_id, second_id} & set(engine.feed(None, items=[0], limit=20).ids)
    assert engine.feed(None, items=[1]).ids[0] == first_id
    engine.update_item(first_id, embedding=VECTORS[int(first_id)])
    page = engine.feed(None, items=[0], limit=20)
    assert (page.ids[:2], len(page.ids)) == (["new", first_id], 20)


def test_index_of_an_earlier_space_is_not_used(engine, make_searcher):
    engine.clear_embeddings()
    engine.add_items([Item("a", embedding=VECTORS[0]), Item("b", embedding=VECTORS[1])])
    for searcher in (engine, make_searcher(max_exact_items=0)):
        page = searcher.feed(None, items=["a"])
        assert (page.ids, page.degraded) == (["b"], [])


def test_each_interest_gets_a_share_of_the_page(engine):
    engine.record([*make_like_events("ann", 0, 1, 2, 15, 16, 17), Event("ann", 3, "dislike", NOW)])
    clusters = [int(item_id) % CLUSTER_COUNT for item_id in engine.feed("ann", limit=12).ids]
    assert (len(clusters), set(clusters)) == (12, {0, 1, 2})
    assert min(map(clusters.count, range(3))) >= 3


def test_min_similarity_bounds_the_results(engine, make_searcher):
    cosines = np.sort(VECTORS @ VECTORS[0])
    searcher = make_searcher(min_similarity=float(cosines[-7] + cosines[-6]) / 2, max_exact_items=0)
    assert searcher.feed(None, items=[0]).ids == find_nearest_ids(0, range(ITEM_COUNT), 5)


def test_seeds_without_vectors_give_no_items(make_searcher):
    engine = make_searcher()
    engine.add_items([Item("plain"), Item("repost", original="a")])
    assert engine.feed(None, items=["plain"]).ids == []
    engine.add_items([Item("a", embedding=[1, 0]), Item("opposite", embedding=[-1, 0])])
    assert [engine.feed(None, items=[seed]).ids for seed in ("plain", "unknown")] == [[], []]
    assert engine.feed(None, items=["repost"]).ids == ["opposite"]
    assert engine.why(None, "opposite", items=["a"]).sources == {"embedding_similarity": -1}


def test_build_without_faiss_leaves_the_search_exact(make_searcher, monkeypatch, caplog):
    monkeypatch.setattr(embedding_artifact, "find_spec", lambda name: None)
    engine = make_searcher(max_exact_items=0)
    engine.add_items(Item(i, embedding=vector) for i, vector in enumerate(VECTORS[:50]))
    engine.build()
    assert "pip install 'feedloom[faiss]'" in caplog.text
    assert engine.feed(None, items=[0], limit=5).ids == find_nearest_ids(0, range(50), 5)


@pytest.mark.parametrize("vectors", [[[1, 0]], [[1, 0]] * 200, [[1], [-1], [2]]], ids=["one", "equal", "scalar"])
def test_index_accepts_degenerate_vectors(make_searcher, vectors):
    engine = make_searcher(max_exact_items=0)
    engine.add_items(Item(i, embedding=vector) for i, vector in enumerate(vectors))
    engine.build()
    page = engine.feed(None, items=[0], limit=10)
    assert (len(page.ids), page.degraded) == (min(len(vectors) - 1, 10), [])


def test_every_redis_value_is_under_a_megabyte(make_searcher, client):
    engine = make_searcher(max_exact_items=0)
    engine.add_items(Item(i, embedding=v) for i, v in enumerate(np.random.default_rng(0).normal(size=(200, 8192))))
    engine.build()
    sizes = [len(value) for key in client.scan_iter(_type="hash") for value in client.hvals(key)]
    for key in client.scan_iter(_type="stream"):
        sizes += [len(value) for _, fields in client.xrange(key) for value in fields.values()]
    assert sum(sizes) > 4_000_000
    assert max(sizes) < 1_000_000
