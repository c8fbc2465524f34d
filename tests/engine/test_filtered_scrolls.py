from collections import Counter
from typing import ClassVar

import numpy as np
import pytest

from feedloom import Engine, Item
from feedloom.plugins import Filter, Nominator, Ranker, Rule, register
from tests.helpers import NOW, make_ids, make_items, make_like_events

batch_sizes = []
failing_names = set()


def match_multiples(context, candidates, step):
    batch_sizes.append(len(candidates.rows))
    return np.array([int(item[1:]) % step == step - 1 for item in context.catalogue.ids(candidates.rows)])


@register("keep_multiples")
class MultiplesFilter(Filter):
    inline: ClassVar[bool] = True
    step: int

    def keep(self, context, candidates):
        if self.name in failing_names:
            raise ConnectionError("the service is unavailable")
        return match_multiples(context, candidates, self.step)


@register("keep_multiples")
class MultiplesRule(Rule):
    inline: ClassVar[bool] = True
    step: int

    def adjust(self, context, candidates, scores):
        return np.where(match_multiples(context, candidates, self.step), scores, -np.inf)


@register("keep_multiples")
class MultiplesRanker(Ranker):
    inline: ClassVar[bool] = True
    step: int

    def score(self, context, candidates):
        return np.where(match_multiples(context, candidates, self.step), 1.0, -np.inf)


@register("one_per_brand")
class OnePerBrandRule(Rule):
    inline: ClassVar[bool] = True

    def adjust(self, context, candidates, scores):
        counts = Counter()
        for index in np.argsort(-scores):
            counts[brand := context.catalogue.item(candidates.rows[index]).attributes["brand"]] += 1
            scores[index] = scores[index] if counts[brand] == 1 else -np.inf
        return scores


@register("truncated_list")
class TruncatedListNominator(Nominator):
    inline: ClassVar[bool] = True

    def nominate(self, context):
        return {f"p{index}": -index for index in range(self.limit)}


@pytest.fixture
def create_engine(server, clock):
    def create_populated_engine(items, **surface):
        config = {"exposure": {"error_rate": 1e-9}, "surfaces": {"scroll": surface}}
        engine = Engine(server.client, config=config, clock=clock)
        engine.add_items(items)
        engine.follow("bob", "ann")
        return engine

    yield create_populated_engine
    failing_names.clear()


def configure_dropping(role, step):
    table = {"keep_multiples": {"step": step}}
    ranker = {"kind": "keep_multiples", "step": step}
    return {"filter": {"filters": table}, "rule": {"rerank": {"rules": table}}, "ranker": {"ranker": ranker}}[role]


def read_pages(engine, user, limit=20):
    pages = []
    cursor = None
    for _ in range(100):
        batch_sizes.clear()
        pages.append(page := engine.feed(user, "scroll", limit=limit, cursor=cursor))
        assert not page.degraded
        assert len(batch_sizes) <= 25
        if (cursor := page.cursor) is None and len(page.ids) < limit:
            return pages
        if cursor is None and not engine.seen(user or "nobody", page.ids)[0]:
            return pages
    raise AssertionError("the scroll has not ended after 100 pages")


def join_ids(pages):
    return [item for page in pages for item in page.ids]


@pytest.mark.parametrize("role", ["filter", "rule"])
def test_following_gives_full_pages_in_time_order(create_engine, role):
    engine = create_engine(make_items(4000, author="ann"), extends="following", **configure_dropping(role, 50))
    pages = read_pages(engine, "bob")
    assert join_ids(pages) == make_ids(range(49, 4000, 50))
    assert [len(page.ids) for page in pages[:4]] == [20] * 4


@pytest.mark.parametrize("role", ["filter", "rule", "ranker"])
@pytest.mark.parametrize(
    ("user", "surface"),
    [
        ("bob", {"extends": "following", "candidates": 5, "nominators": {"subscribed_author": {"limit": 5}}}),
        ("bob", {"candidates": 5, "nominators": {"subscribed_author": {"per_author": 5}}}),
        ("bob", {"candidates": 5, "exposure": "impressed", "nominators": {"fresh": {"limit": 5}}}),
        (None, {"candidates": 5, "nominators": {"trending": {"limit": 5}, "fresh": {"limit": 2}}}),
        (None, {"candidates": 5, "nominators": {"trending": {"limit": 5}}}),
    ],
)
def test_scroll_crosses_gaps_longer_than_one_request_examines(create_engine, role, user, surface):
    items = make_items(600, author="ann", created=lambda index: NOW - index // 250)
    engine = create_engine(items, **surface | configure_dropping(role, 200))
    engine.record(make_like_events("cy", *make_ids(range(600))))
    pages = read_pages(engine, user, limit=3)
    assert sorted(join_ids(pages)) == ["p199", "p399", "p599"]
    assert any(not page.ids and page.cursor for page in pages)


def test_cursor_of_a_chronological_scroll_does_not_grow(create_engine):
    engine = create_engine(make_items(24_000, author="ann"), extends="following", **configure_dropping("filter", 2))
    pages = read_pages(engine, "bob", limit=1000)
    assert join_ids(pages) == make_ids(range(1, 24_000, 2))
    assert {len(page.cursor) for page in pages[:-1]} == {27}


def test_home_skips_more_dropped_items_than_a_cursor_can_list(create_engine, monkeypatch):
    monkeypatch.setattr("feedloom.engine.cursor.MAX_REJECTED_ITEMS", 100)
    engine = create_engine(make_items(40_000), extends="home", **configure_dropping("filter", 40_000))
    assert [page.ids for page in read_pages(engine, "bob") if page.ids or page.cursor] == [[], ["p39999"]]


def test_plugin_nominator_is_queried_with_a_larger_limit(create_engine):
    engine = create_engine(make_items(900), nominators={"truncated_list": {}}, **configure_dropping("filter", 300))
    assert engine.feed("bob", "scroll").ids == ["p299", "p599", "p899"]


def test_rule_sees_placed_items_in_fallback_passes_and_later_pages_keep_what_it_dropped(create_engine):
    items = make_items(9, attributes=lambda index: {"brand": index % 3})
    engine = create_engine(
        items, nominators={"trending": {}}, fallback=["fresh"], rerank={"rules": {"one_per_brand": {}}}
    )
    engine.record(make_like_events("cy", "p6"))
    pages = []
    cursor = None
    for _ in range(3):
        page = engine.feed(None, "scroll", cursor=cursor)
        pages.append(page.ids)
        cursor = page.cursor
    assert pages == [["p6", "p1", "p2"], ["p0", "p4", "p5"], ["p3", "p7", "p8"]]


def test_scroll_resumes_after_a_filter_fails(create_engine):
    engine = create_engine(make_items(8, author="ann"), extends="following", **configure_dropping("filter", 2))
    first = engine.feed("bob", "scroll", limit=2)
    failing_names.add("keep_multiples")
    failed = engine.feed("bob", "scroll", limit=2, cursor=first.cursor)
    failing_names.clear()
    resumed = engine.feed("bob", "scroll", limit=2, cursor=failed.cursor)
    assert (first.ids, failed.ids, resumed.ids) == (["p1", "p3"], [], ["p5", "p7"])


@pytest.mark.parametrize(
    ("on_failure", "expected_ids", "expected_text"), [("drop", [], "page is empty"), ("keep", ["p0"], "unfiltered")]
)
def test_failure_log_states_the_effect_on_the_page(create_engine, caplog, on_failure, expected_ids, expected_text):
    failing_names.add(name := f"failing_{on_failure}")
    filters = {name: {"kind": "keep_multiples", "step": 2, "on_failure": on_failure}}
    assert create_engine(make_items(1), extends="home", filters=filters).feed("bob", "scroll").ids == expected_ids
    assert expected_text in caplog.records[0].getMessage()


def test_pin_keeps_its_position_when_later_passes_fill_the_page(create_engine):
    surface = {"nominators": {"fresh": {"limit": 5}}, **configure_dropping("filter", 10)}
    engine = create_engine([*make_items(60), Item("x999", created=0)], **surface)
    page = engine.feed("bob", "scroll", limit=4, pins={"x999": 3})
    assert (page.ids, page.entries[2].reason) == (["p9", "p19", "x999", "p29"], "Pinned")
