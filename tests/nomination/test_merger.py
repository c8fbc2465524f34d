from collections import Counter
from typing import ClassVar

import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedloom
from feedloom.plugins import Nominator, register
from tests.helpers import NOW, make_ids, make_items


@register("listed")
class FixedScoresNominator(Nominator):
    inline: ClassVar[bool] = True
    scores: dict[str, float]

    def nominate(self, context):
        if "fail" in self.scores:
            raise RuntimeError("simulated failure")
        return self.scores


def make_source(numbers, scale=1.0, **options):
    return {"kind": "listed", "scores": {f"p{n}": scale / (1 + rank) for rank, n in enumerate(numbers)}, **options}


@pytest.fixture(scope="module")
def get_page():
    with feedloom.Engine("memory://", clock=lambda: NOW) as engine:
        engine.add_items(make_items(100))

        def get_page(limit=20, candidates=500, **nominators):
            home = {"nominators": nominators, "candidates": candidates, "ranker": {"kind": "merged"}}
            engine.reload({"surfaces": {"home": home}})
            return engine.feed(None, limit=limit)

        yield get_page


def count_sources(page):
    return Counter(name for entry in page.entries for name in entry.sources)


def test_duplicate_appears_once_with_the_score_of_each_source(get_page):
    entries = get_page(a=make_source([0, 1], 10), b=make_source([2, 1], 0.5)).entries
    assert {entry.id: entry.sources for entry in entries} == {
        "p0": {"a": 10},
        "p1": {"a": 5, "b": 0.25},
        "p2": {"b": 0.5},
    }
    assert entries[0].id == "p1"


def test_score_scale_of_a_source_does_not_change_the_page(get_page):
    pages = [
        get_page(a=make_source(range(30), scale), b=make_source(range(50, 80), weight=1.3)).ids
        for scale in (2**-30, 2**30)
    ]
    assert pages[0] == pages[1]


def test_zero_weight_disables_a_source(get_page):
    assert get_page(a=make_source([0], weight=0), b=make_source([1])).ids == ["p1"]


@given(st.lists(st.lists(st.integers(0, 40), unique=True), min_size=3, max_size=3), st.floats(0.01, 5), st.floats(1, 5))
def test_higher_weight_never_reduces_the_item_count_of_a_source(get_page, lists, weight, factor):
    others = {"b": make_source(lists[1]), "c": make_source(lists[2], weight=2.0)}
    low_weight_page, high_weight_page = (
        get_page(8, 8, a=make_source(lists[0], weight=w), **others) for w in (weight, weight * factor)
    )
    assert count_sources(high_weight_page)["a"] >= count_sources(low_weight_page)["a"]


def test_shares_divide_the_page_and_unused_slots_are_reallocated(get_page):
    minor = make_source(range(50, 80), share=1, weight=100.0)
    assert count_sources(get_page(8, 8, a=make_source(range(30), share=3), b=minor)) == {"a": 6, "b": 2}
    assert count_sources(get_page(8, 8, a=make_source([0], share=3), b=minor)) == {"a": 1, "b": 7}
    assert count_sources(get_page(8, 8, a=make_source([], share=3), b=minor)) == {"b": 8}


def test_limit_counts_only_eligible_items(get_page):
    assert get_page(a=make_source([500, 501, 0, 1, 2], limit=2)).ids == make_ids([0, 1])


def test_failed_nominator_is_reported_and_the_page_is_served(get_page):
    page = get_page(a=make_source([0]), broken={"kind": "listed", "scores": {"fail": 1.0}})
    assert (page.ids, page.degraded) == (["p0"], ["broken"])
