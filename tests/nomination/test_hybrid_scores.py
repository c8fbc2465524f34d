"""The built-in surfaces with embeddings, and rescoring by both text and embedding similarity."""

import numpy as np
import pytest

from feedloom import Item
from tests.helpers import get_source_scores, make_like_events

ITEMS = [
    Item("seed", title="rye bread", embedding=[1, 0, 0]),
    Item("both", title="rye loaf", embedding=[1, 0.5, 0]),
    Item("text", title="rye loaf", embedding=[0, 0, 1]),
    Item("vector", title="pumpernickel", embedding=[1, 0, -0.6]),
    Item("untitled", embedding=[0.1, 1, 0]),
    Item("neither", title="golf", embedding=[-1, 0, 0]),
]


@pytest.fixture
def client(server):
    return server.client


def test_both_nominators_give_the_mean_of_the_text_and_centred_similarities(make_engine):
    engine = make_engine(nominators={"text_similarity": {"popularity": 0}}, fallback=[], exposure="off")
    engine.add_items([*ITEMS, Item("deleted", embedding=[0, 1, 0])])
    engine.warm()
    engine.update_item("deleted", embedding=None)
    text_scores = get_source_scores(engine.feed(None, items=["seed"]), "text_similarity")
    vectors = np.array([item.embedding / np.linalg.norm(item.embedding) for item in ITEMS])
    vectors -= vectors.sum(axis=0) / (len(ITEMS) + 100)
    cosines = vectors @ vectors[0] / np.linalg.norm(vectors, axis=1) / np.linalg.norm(vectors[0])
    expected = {
        item.id: (cosine + text_scores.get(item.id, 0)) / 2 if item.title else cosine
        for item, cosine in zip(ITEMS[1:], cosines[1:], strict=True)
    }
    page = engine.feed(None, "related", items=["seed"])
    assert get_source_scores(page, "embedding_similarity") == pytest.approx(expected, abs=1e-3)
    assert get_source_scores(page, "text_similarity") == pytest.approx({i: expected[i] for i in text_scores}, abs=1e-3)
    assert (page.ids[0], page.ids[-1]) == ("both", "neither")


def test_popularity_multiplies_the_hybrid_score(make_engine):
    engine = make_engine()
    engine.add_items(ITEMS)
    before = get_source_scores(engine.feed(None, "related", items=["seed"]), "embedding_similarity")
    engine.record(event for user in range(3) for event in make_like_events(user, "vector"))
    after = get_source_scores(engine.feed(None, "related", items=["seed"]), "embedding_similarity")
    assert after["vector"] == pytest.approx(before["vector"] * 4**0.2, rel=1e-3)


def test_related_uses_plain_cosines_without_text(make_engine):
    engine = make_engine()
    engine.add_items(Item(item.id, embedding=item.embedding) for item in ITEMS)
    page = engine.feed(None, "related", items=["seed"])
    assert get_source_scores(page, "embedding_similarity")["both"] == pytest.approx(1.25**-0.5, abs=1e-4)
    assert page.ids[2:] == ["untitled", "text", "neither"]


def test_home_recommends_by_the_embeddings_of_the_history(make_engine):
    engine = make_engine()
    engine.add_items(Item(item.id, embedding=item.embedding) for item in ITEMS)
    engine.record(make_like_events("ann", "seed"))
    assert set(engine.feed("ann").ids[:2]) == {"both", "vector"}
