from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedloom
from tests.helpers import NOW, make_ids, make_items


def read_page_indices(authors, tags, limit=20, **constraints):
    """Return the page's item indices, where item i has rank i."""
    home = {"nominators": {"fresh": {}}, "ranker": {"kind": "newest"}, "rerank": constraints}
    with feedloom.Engine("memory://", config={"surfaces": {"home": home}}, clock=lambda: NOW) as engine:
        engine.add_items(make_items(len(authors), author=authors.__getitem__, tags=lambda i: list(tags[i])))
        return [int(item[1:]) for item in engine.feed(None, limit=limit).ids]


def get_group_kind(group):
    return "author" if group in "abc" else "tag"


@given(
    st.lists(st.tuples(st.sampled_from(["a", "b", "c", None]), st.sets(st.sampled_from("wxyz"))), max_size=25),
    st.tuples(st.integers(1, 6), st.integers(1, 6), st.integers(0, 2), st.integers(0, 2)),
)
def test_caps_and_spacing_agree_with_brute_force(items, settings):
    constraints = dict(zip(["max_per_author", "max_per_tag", "author_spacing", "tag_spacing"], settings, strict=True))
    groups = [tags | {author} - {None} for author, tags in items]
    page = []
    while len(page) < 10:
        group_counts = Counter(group for i in page for group in groups[i])
        capped = {
            group for group, count in group_counts.items() if count >= constraints[f"max_per_{get_group_kind(group)}"]
        }
        recent = {
            group
            for distance, i in enumerate(reversed(page))
            for group in groups[i]
            if distance < constraints[f"{get_group_kind(group)}_spacing"]
        }
        allowed = [i for i in range(len(items)) if i not in page and not groups[i] & capped]
        spaced = [i for i in allowed if not groups[i] & recent]
        if not allowed:
            break
        page.append((spaced or allowed)[0])
    assert read_page_indices([author for author, _ in items], [tags for _, tags in items], 10, **constraints) == page


@pytest.mark.parametrize(("authors", "tags"), [("aaab", [""] * 4), ([None] * 4, "xxxy")], ids=["authors", "tags"])
def test_diversity_promotes_dissimilar_items(authors, tags):
    assert read_page_indices(authors, tags) == [0, 1, 2, 3]
    assert read_page_indices(authors, tags, diversity=0.5) == [0, 3, 1, 2]


def test_a_fallback_fills_a_page_that_a_cap_left_short(make_engine):
    engine = make_engine(nominators={"subscribed_author": {}}, fallback=["fresh"], rerank={"max_per_author": 2})
    engine.add_items(make_items(600, author=lambda i: "prolific" if i < 597 else f"a{i}"))
    engine.follow("ann", "prolific")
    assert engine.feed("ann", limit=5).ids == make_ids([0, 1, 597, 598, 599])
