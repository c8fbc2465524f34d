"""`max_author_share` of `fresh` and `trending`. Item i is the i-th newest and the i-th most popular."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feedloom import Engine, Event
from tests.helpers import NOW, make_ids, make_items

RUNS = st.lists(st.tuples(st.sampled_from(["a", "b", "c", None]), st.sampled_from([1, 2, 7, 270])), max_size=5)


def read_nominations(kind, authors, limit, **options):
    nominators = {kind: {"limit": limit, "max_author_share": 0.25}}
    config = {"surfaces": {"home": {"nominators": nominators, "ranker": {"kind": "merged"}}}}
    with Engine("memory://", config=config, clock=lambda: NOW) as engine:
        tags = options.get("tags") or []
        items = make_items(len(authors), author=authors.__getitem__, tags=lambda i: tags[: 1 + i % 2])
        engine.add_items(items)
        if kind == "trending":
            engine.record(Event("ann", item.id, "like", item.created) for item in items)
        return engine.feed(None, limit=100, **options).ids


def select_reference_ids(authors, limit, excluded=()):
    counts = Counter()
    author_ranks = {}
    for index, author in enumerate(authors):
        if index not in excluded:
            counts[author] += bool(author)
            author_ranks[index] = counts[author]
    selections = [
        [index for index, rank in author_ranks.items() if rank <= cap] for cap in range(limit // 4, limit + 1)
    ]
    return make_ids(next((indices for indices in selections if len(indices) >= limit), selections[-1])[:limit])


@pytest.mark.parametrize("tags", [[], ["x", "y"]])
@settings(max_examples=25)
@given(RUNS, st.sampled_from([4, 12]), st.sets(st.integers(0, 12)))
def test_fresh_matches_brute_force(tags, runs, limit, excluded):
    authors = [author for author, length in runs for _ in range(length)]
    item_ids = read_nominations("fresh", authors, limit, exclude=make_ids(excluded), tags=tags or None)
    assert item_ids == select_reference_ids(authors, limit, excluded)


@pytest.mark.parametrize("authors", ["a" * 200 + "bcb" * 5, "a" * 30, "abcdefghijkl"])
def test_trending_matches_brute_force(authors):
    assert read_nominations("trending", authors, 8) == select_reference_ids(authors, 8)


def test_fresh_skips_bulk_uploads_beyond_its_scan_length():
    authors = "ab" * 9000 + "c" + "a" * 500 + "d"
    assert read_nominations("fresh", authors, 4) == make_ids([0, 1, 18000, 18501])
