"""MMR and DPP against brute force. Item i has rank i."""

import numpy as np
import pytest

from feedloom import Engine
from feedloom.errors import ConfigError
from tests.helpers import NOW, make_items

DPP_RIDGE = 0.05
DPP_BLOCK_SIZE = 50


def create_engine(nominators=None, fallback=(), **rerank):
    home = {"nominators": nominators or {"fresh": {}}, "ranker": {"kind": "newest"}, "rerank": rerank}
    return Engine("memory://", config={"surfaces": {"home": home | {"fallback": fallback}}}, clock=lambda: NOW)


def read_page(engine, items, limit):
    with engine:
        engine.add_items(items)
        return [int(item_id[1:]) for item_id in engine.feed(None, limit=limit).ids]


def compute_similarities(items):
    def compare(item, other):
        if item.embedding and other.embedding:
            return np.dot(item.embedding, other.embedding)
        return len({*item.tags} & {*other.tags}) / (len({*item.tags} | {*other.tags}) or 1)

    return np.array([[compare(item, other) for other in items] for item in items])


def compute_gains(similarities, page, candidates, method, diversity):
    """Return the gain of each of `candidates`, which are in rank order, after `page`."""
    matrix = (1 - DPP_RIDGE) * similarities
    np.fill_diagonal(matrix, 1)
    block = page[len(page) - len(page) % DPP_BLOCK_SIZE :]

    def compute_log_determinant(indices):
        return np.linalg.slogdet(matrix[np.ix_(indices, indices)]).logabsdet

    def compute_redundancy(index):
        if method == "mmr":
            return similarities[index, page].max(initial=0)
        return compute_log_determinant(block) - compute_log_determinant([*block, index])

    return {
        index: (1 - diversity) * 10 / (10 + rank) - diversity * compute_redundancy(index)
        for rank, index in enumerate(candidates)
        if index not in page
    }


def make_random_items(count, dimension, embedded_fraction, seed=0):
    generator = np.random.default_rng(seed)
    vectors = generator.normal(size=(4, dimension))[generator.integers(4, size=count)]
    vectors += 0.5 * generator.normal(size=vectors.shape)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    return make_items(
        count,
        tags=lambda _: generator.choice(list("uvwxyz"), generator.integers(4), replace=False).tolist(),
        embedding=lambda i: vectors[i].tolist() if generator.random() < embedded_fraction else None,
    )


@pytest.mark.parametrize("diversity", [0.1, 0.5, 1.0])
@pytest.mark.parametrize(
    ("method", "dimension", "embedded_fraction", "limit"),
    [("mmr", 8, 1, 12), ("mmr", 8, 0.5, 12), ("dpp", 40, 1, 12), ("dpp", 3, 1, 60), ("dpp", 3, 0, 12)],
)
def test_each_position_has_the_highest_gain(method, dimension, embedded_fraction, limit, diversity):
    items = make_random_items(limit + 15, dimension, embedded_fraction)
    page = read_page(create_engine(diversity=diversity, diversity_method=method), items, limit)
    similarities = compute_similarities(items)
    assert len(page) == limit
    assert page != sorted(page)
    for position, index in enumerate(page):
        gains = compute_gains(similarities, page[:position], range(len(items)), method, diversity)
        assert gains[index] == pytest.approx(max(gains.values()), abs=2e-3)  # vectors are stored in 16 bits


@pytest.mark.parametrize("method", ["mmr", "dpp"])
def test_a_fallback_is_diverse_from_the_items_already_placed(method):
    items = make_random_items(25, 16, 1)
    engine = create_engine({"latest": {"kind": "fresh", "limit": 3}}, ["fresh"], diversity=0.5, diversity_method=method)
    page = read_page(engine, items, 10)
    for position in range(3, 10):
        gains = compute_gains(compute_similarities(items), page[:position], range(3, 25), method, 0.5)
        assert gains[page[position]] == pytest.approx(max(gains.values()), abs=2e-3)


def test_dpp_fills_the_page_when_only_some_items_have_embeddings():
    page = read_page(create_engine(diversity=0.9, diversity_method="dpp"), make_random_items(80, 2, 0.6), 70)
    assert len(set(page)) == 70


@pytest.mark.parametrize(
    "rerank",
    [
        {"diversity_method": "random"},
        {"max_author_share": 0},
        {"interest_share": 1.5},
        {"deduplicate": "yes"},
        {"max_per_attribute": {"family": 0}},
        {"max_per_attribute": 1},
    ],
)
def test_an_invalid_setting_is_named(rerank):
    with pytest.raises(ConfigError, match=rf"surfaces\.home\.rerank\.{next(iter(rerank))}"):
        create_engine(**rerank)
