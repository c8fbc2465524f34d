"""Near-duplicate items on the built-in surfaces."""

import numpy as np
import pytest

from feedloom import Engine, Item
from tests.embeddings import save_model
from tests.helpers import HOUR, NOW, make_items

HEADLINE = "Central bank raises interest rates for the third time this year"


@pytest.fixture
def engine():
    with Engine("memory://", clock=lambda: NOW) as engine:
        yield engine


def make_vectors(count, dimension=32, seed=0):
    return np.random.default_rng(seed).normal(size=(count, dimension))


def count_copies(item_ids):
    return sum(item_id.startswith("copy") for item_id in item_ids)


@pytest.mark.parametrize("copy_count", [2, 400])
def test_items_with_nearly_equal_embeddings_do_not_share_a_page(engine, copy_count):
    vectors = make_vectors(31)
    copies = vectors[30] + 0.03 * make_vectors(copy_count, seed=1)
    engine.add_items(make_items(30, created=NOW - 20 * HOUR, embedding=lambda i: vectors[i].tolist()))
    engine.add_items(make_items(copy_count, "copy", embedding=lambda i: copies[i].tolist()))
    page_ids = engine.feed(None).ids
    assert (len(page_ids), count_copies(page_ids)) == (20, 1)


@pytest.mark.parametrize("surface", ["home", "nearby", "related"])
def test_items_with_nearly_equal_text_do_not_share_a_page(engine, surface):
    titles = [HEADLINE, HEADLINE.upper(), f"{HEADLINE}!"]
    engine.add_items(make_items(3, "copy", title=titles.__getitem__, lat=1.0, lon=1.0))
    engine.add_items([Item("seed", created=NOW - HOUR, title="Why do interest rates matter?")])
    engine.add_baskets({"order": ["seed", "copy0", "copy1", "copy2"]})
    options = {"location": (1.0, 1.0), "items": ["seed"]}
    page_ids = engine.feed(None, surface, **options).ids
    assert count_copies(page_ids) == 1
    rules = [engine.why(None, f"copy{i}", surface, **options).rule for i in range(3)]
    assert rules == [None if f"copy{i}" in page_ids else "near_duplicate" for i in range(3)]


@pytest.mark.parametrize(
    "fields",
    [
        {"title": "Untitled"},
        {"title": "Weekly discussion thread"},
        {"title": "My photo of the day"},
        {"title": lambda i: f"The complete history of Rome, part {i}"},
        {"title": HEADLINE, "embedding": lambda i: make_vectors(1, seed=i)[0].tolist()},
        {"title": HEADLINE, "lat": lambda i: i / 100, "lon": 0.0},
        {"embedding": lambda i: [np.cos(i / 10), np.sin(i / 10)]},
    ],
    ids=["one word", "three words", "five words", "series", "embeddings differ", "locations differ", "two dimensions"],
)
def test_distinct_items_are_not_collapsed(engine, fields):
    engine.add_items(make_items(12, **fields))
    assert len(engine.feed(None).ids) == 12


def test_an_item_without_an_embedding_is_compared_by_text(engine):
    engine.add_items(make_items(2, "copy", title=HEADLINE, embedding=lambda i: [1.0, 2.0] if i else None))
    assert len(engine.feed(None).ids) == 1


def test_a_repost_is_compared_by_the_text_of_its_original(engine):
    engine.add_items(make_items(2, "copy", title=HEADLINE, author=lambda i: f"author{i}"))
    engine.add_items([Item("repost", "ann", original="copy0")])
    assert len(engine.feed(None, pins={"repost": 1}).ids) == 1


def test_pins_supplied_lists_and_following_keep_near_duplicates(engine):
    engine.add_items(make_items(3, "copy", title=HEADLINE, author="ann"))
    engine.follow("bob", "ann")
    assert engine.feed(None, pins={"copy2": 1, "copy1": 2}).ids == ["copy2", "copy1"]
    assert len(engine.rank(None, ["copy0", "copy1", "copy2"]).ids) == 3
    assert len(engine.feed("bob", "following").ids) == 3


@pytest.mark.parametrize(("title", "expected_count"), [("bread", 3), ("bread dough oven bike wheel saddle", 1)])
def test_generated_embeddings_are_compared_only_for_a_long_enough_text(make_engine, tmp_path, title, expected_count):
    engine = make_engine(save_model(tmp_path / "model"))
    words = title.split()
    engine.add_items(make_items(3, title=lambda i: " ".join(words[i:] + words[:i])))
    assert len(engine.feed(None).ids) == expected_count
