"""A selection from `context` skips the second eligibility check only while it is unmodified and in its request."""

from typing import ClassVar

import numpy as np
import pytest

from feedloom.components.nominator import can_find_newest_item
from feedloom.components.registry import _registry, find_component
from feedloom.plugins import Nominations, Nominator, register
from tests.helpers import make_ids, make_items


@pytest.fixture
def make_plugin_engine(make_engine):
    def make_plugin_engine(function, **options):
        @register("plugin")
        class Plugin(Nominator):
            inline: ClassVar[bool] = True

            def nominate(self, context):
                return function(context)

        engine = make_engine(nominators={"plugin": options}, ranker={"kind": "merged"})
        engine.add_items(make_items(4, author=lambda index: f"a{index}"))
        return engine

    return make_plugin_engine


def select_items(context, count=4):
    return context.best(context.catalogue.find(make_ids(range(count))), np.arange(count, 0, -1), count)


def test_nominations_unpack_like_a_named_tuple():
    nominations = Nominations(rows=[1, 2], scores=[0.5, 0.25])
    rows, scores = nominations
    assert (rows, scores) == (nominations.rows, nominations.scores) == ([1, 2], [0.5, 0.25])
    assert (nominations[0], nominations[1], len(nominations)) == (rows, scores, 2)
    assert tuple(nominations._replace(scores=[1, 0])) == ([1, 2], [1, 0])


def test_selection_is_truncated_to_the_nominators_limit(make_plugin_engine):
    assert make_plugin_engine(select_items, limit=2).feed("bob").ids == ["p0", "p1"]


def test_selection_modified_in_place_is_sorted_and_checked_again(make_plugin_engine):
    def nominate(context):
        nominations = select_items(context, 3)
        nominations.scores[:] = nominations.scores[::-1].copy()
        nominations.rows[1] = 2**31 - 1
        return nominations

    page = make_plugin_engine(nominate).feed("bob")
    assert (page.ids, page.degraded) == (["p2", "p0"], [])


def test_selection_from_another_request_is_checked_again(make_plugin_engine):
    selections = []

    def nominate(context):
        selections.append(select_items(context))
        return selections[0]

    engine = make_plugin_engine(nominate, limit=2)
    engine.block("bob", "a0")
    assert engine.feed("ann").ids == ["p0", "p1"]
    assert engine.feed("bob").ids == ["p1", "p2"]


def test_inline_method_may_return_a_generator_beside_a_suspended_nominator(make_engine, client):
    def read_item(key):
        (item_id,) = yield [("GET", key)]
        return {item_id.decode(): 1}

    @register("returns_generator")
    class ReturnsGenerator(Nominator):
        inline: ClassVar[bool] = True

        def nominate(self, context):
            return read_item("first")

    @register("generator")
    class Generator(Nominator):
        inline: ClassVar[bool] = True

        def nominate(self, context):
            return (yield from read_item("second"))

    client.set("first", "p0")
    client.set("second", "p1")
    engine = make_engine(nominators={"returns_generator": {}, "generator": {}})
    engine.add_items(make_items(2))
    assert sorted(engine.feed("bob").ids) == ["p0", "p1"]


def test_every_component_in_the_package_is_registered_as_built_in():
    components = [component for component in _registry.values() if component.__module__.startswith("feedloom.")]
    assert len(components) >= 19
    assert [component for component in components if not (component.built_in and component.inline)] == []


def test_module_name_does_not_make_a_component_built_in():
    subclass = type("Subclass", (find_component("nominator", "fresh"),), {"__module__": "feedloom.nomination.other"})
    assert (subclass.built_in, subclass.inline) == (False, False)


def test_override_of_nominate_is_not_assumed_to_find_the_newest_item():
    fresh = find_component("nominator", "fresh")

    class Override(fresh):
        inline: ClassVar[bool] = True

        def nominate(self, context):
            return {}

    assert can_find_newest_item(fresh())
    assert not can_find_newest_item(Override())
