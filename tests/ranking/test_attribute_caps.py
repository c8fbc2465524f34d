"""`rerank.max_per_attribute`. Item i has rank i."""

from collections import Counter
from typing import ClassVar
from unittest.mock import Mock

from hypothesis import given, settings
from hypothesis import strategies as st

from feedloom import Engine, Item
from feedloom.plugins import Filter, register
from feedloom.ranking.rerank import selection
from tests.helpers import NOW, make_ids, make_items

ONE_PER_FAMILY = {"max_per_attribute": {"family": 1}}
VALUES = st.one_of(st.sampled_from(["a", "b", 7, True]), st.lists(st.sampled_from("abc"), min_size=1, unique=True))
ATTRIBUTES = st.fixed_dictionaries({}, optional=dict.fromkeys(["family", "brand", "colour"], VALUES))


@register("first_of_ten")
class FirstOfTenFilter(Filter):
    inline: ClassVar[bool] = True

    def keep(self, context, candidates):
        return [item_id.endswith("0") for item_id in context.catalogue.ids(candidates.rows)]


@settings(max_examples=30)
@given(st.lists(ATTRIBUTES, max_size=15), st.integers(1, 2), st.integers(1, 3))
def test_caps_match_brute_force(attributes, family_cap, brand_cap):
    caps = {"family": family_cap, "brand": brand_cap}
    counts = Counter()
    expected = []
    for index, entry in enumerate(attributes):
        values = {name: value if isinstance(value, list) else [value] for name, value in entry.items()}
        labels = [(name, value) for name in caps for value in values.get(name, ())]
        if all(counts[label] < caps[label[0]] for label in labels):
            counts.update(labels)
            expected.append(index)
    home = {"nominators": {"fresh": {}}, "ranker": {"kind": "newest"}, "rerank": {"max_per_attribute": caps}}
    with Engine("memory://", config={"surfaces": {"home": home}}, clock=lambda: NOW) as engine:
        engine.add_items(make_items(len(attributes), attributes=attributes.__getitem__, tags=["a"]))
        assert engine.feed(None, limit=8).ids == engine.feed(None, limit=8).ids == make_ids(expected[:8])


def test_the_cap_holds_across_fallbacks_and_is_explained(make_engine):
    engine = make_engine(
        nominators={"latest": {"kind": "fresh", "limit": 4}},
        fallback=["fresh"],
        ranker={"kind": "newest"},
        rerank=ONE_PER_FAMILY,
    )
    engine.add_items(make_items(400, attributes=lambda i: {"family": i % 2 if i < 397 else i}))
    assert engine.feed(None, limit=10).ids == make_ids([0, 1, 397, 398, 399])
    explanation = engine.why(None, "p2", limit=10)
    assert (explanation.stage, explanation.rule) == ("rerank", "max_per_attribute")
    assert "family" in explanation.detail


def test_the_cap_holds_across_refills(make_engine):
    engine = make_engine(
        nominators={"fresh": {"limit": 15}},
        filters={"first_of_ten": {}},
        ranker={"kind": "newest"},
        rerank=ONE_PER_FAMILY,
    )
    engine.add_items(make_items(200, attributes=lambda i: {"family": i // 50}))
    assert engine.feed(None, limit=4).ids == make_ids([0, 50, 100, 150])


def test_the_cap_follows_edits_reposts_and_pins(make_engine):
    engine = make_engine(nominators={"fresh": {}}, ranker={"kind": "newest"}, rerank=ONE_PER_FAMILY)
    engine.add_items(make_items(3, attributes={"family": "mug"}))
    assert engine.feed(None).ids == ["p0"]
    assert engine.feed(None, pins={"p2": 2}).ids == ["p2"]
    engine.add_items([Item("p1", attributes={"family": "cup"}), Item("repost", original="p2")])
    assert engine.feed(None).ids == ["repost", "p1"]


def test_a_page_whose_caps_are_known_is_selected_once(make_engine, monkeypatch):
    engine = make_engine(nominators={"fresh": {}}, rerank={"max_per_attribute": {"family": 1}})
    engine.add_items(Item(f"p{i}", attributes={"family": i // 2}) for i in range(10))
    expected = engine.feed(None).ids
    select_page = Mock(wraps=selection._select_page)
    monkeypatch.setattr(selection, "_select_page", select_page)
    assert engine.feed(None, limit=5).ids == expected
    assert select_page.call_count == 1
