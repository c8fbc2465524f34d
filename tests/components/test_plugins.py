import asyncio
import sys
import threading
from contextvars import ContextVar
from typing import ClassVar

import numpy as np
import pytest

from feedloom import AsyncEngine, ConfigError, Item
from feedloom.components.invocation import _MAX_OVERDUE_CALLS
from feedloom.components.registry import find_component
from feedloom.plugins import Filter, Nominator, Ranker, Rule, register
from tests import sample_dataset
from tests.helpers import make_ids, make_items, make_like_events

FRESH = {"nominators": {"fresh": {}}, "ranker": {"kind": "merged"}}
ROLES = {
    "nominator": (Nominator, "nominate", lambda table: {"nominators": {"fresh": {}, "mine": table}}),
    "filter": (Filter, "keep", lambda table: {"filters": {"mine": table}}),
    "ranker": (Ranker, "score", lambda table: {"ranker": {"kind": "mine", **table}}),
    "rule": (Rule, "adjust", lambda table: {"rerank": {"rules": {"mine": table}}}),
}
MODULE = """
from feedloom.plugins import Nominator

class Picks(Nominator):
    def nominate(self, context):
        return {"p2": 1}
"""


def make_plugin_surface(role, method, **options):
    """Registers `method` as the plug-in "mine", and returns a surface of the newest items that uses it."""
    base, name, make_table = ROLES[role]
    register("mine")(type("Mine", (base,), {name: staticmethod(method)}))
    return FRESH | make_table({"deadline": "1m"} | options)


@pytest.fixture
def make_populated_engine(make_engine):
    make_engine().add_items(make_items(4, author=lambda n: f"a{n}"))
    return make_engine


@pytest.fixture
def blocking_method():
    """A plug-in's method that does not return until the test is test_finished. `calls` lists its threads."""
    test_finished = threading.Event()

    def method(*_):
        method.calls.append(threading.current_thread())
        test_finished.wait()

    method.calls = []
    yield method
    test_finished.set()


def test_nominator_gets_options_eligibility_and_provenance(make_populated_engine):
    @register("picks")
    class Picks(Nominator):
        ids: list[str]
        reason: str = "Editor's pick"

        def nominate(self, context):
            return {name: 10 - n for n, name in enumerate(self.ids)}

    engine = make_populated_engine(
        nominators={"picks": {"ids": ["absent", *make_ids([0, 1, 3, 2])], "limit": 1, "deadline": "1m"}}
    )
    engine.remove_items(["p0"])
    engine.block("bob", "a1")
    (entry,) = engine.feed("bob").entries
    assert (entry.id, entry.sources, entry.reason) == ("p3", {"picks": 7}, "Editor's pick")
    assert engine.feed("bob").ids == ["p2"]
    with pytest.raises(ConfigError, match=r"nominators\.picks\.idz: unknown key; did you mean 'ids'"):
        make_populated_engine(nominators={"picks": {"idz": []}})


def test_nominators_that_read_redis_share_a_round_trip(make_populated_engine, client, monkeypatch):
    @register("listed")
    class Listed(Nominator):
        def nominate(self, context):
            (name,) = yield [("GET", f"pick:{self.name}")]
            return {name.decode(): 1}

    client.set("pick:a", "p1")
    client.set("pick:b", "p3")
    client.lpush("pick:c", "not a string")
    engine = make_populated_engine(nominators={name: {"kind": "listed", "deadline": "1m"} for name in "abc"})
    batches, send = [], engine.executor.send
    monkeypatch.setattr(engine.executor, "send", lambda batch: batches.append(list(batch)) or send(batch))
    page = engine.feed(None)
    assert (sorted(page.ids), page.degraded) == (["p1", "p3"], ["c"])
    assert [("GET", f"pick:{name}") for name in "abc"] in batches


def test_nominator_stores_state_for_each_user(make_populated_engine):
    @register("round_robin")
    class RoundRobin(Nominator):
        inline: ClassVar[bool] = True

        def nominate(self, context):
            return {f"p{len(context.memory(self.name))}": 1}

        def remember(self, context, outcome):
            return context.memory(self.name) + b"." * len(outcome.served)

    engine = make_populated_engine(nominators={"round_robin": {}}, exposure="off")
    assert [engine.feed(user).ids for user in ("bob", "bob", "cy")] == [["p0"], ["p1"], ["p0"]]


def test_filter_ranker_and_rule_change_the_page_and_are_reported_by_why(make_populated_engine):
    def is_p0(context, candidates):
        return np.array(context.catalogue.ids(candidates.rows)) == "p0"

    engine = make_populated_engine(**make_plugin_surface("filter", lambda *arguments: ~is_p0(*arguments)))
    assert (engine.feed(None).ids, engine.why(None, "p0").rule) == (make_ids([1, 2, 3]), "mine")
    engine = make_populated_engine(**make_plugin_surface("ranker", lambda _, candidates: -candidates.merged))
    assert engine.feed(None).ids == make_ids([3, 2, 1, 0])
    engine = make_populated_engine(
        **make_plugin_surface("rule", lambda *arguments: np.where(is_p0(*arguments[:2]), -np.inf, arguments[2]))
    )
    assert (engine.feed(None).ids, engine.why(None, "p0").rule) == (make_ids([1, 2, 3]), "rule")


def test_fallback_continues_past_filtered_candidates(make_engine):
    def keep_every_100th(context, candidates):
        return [name.endswith("00") for name in context.catalogue.ids(candidates.rows)]

    engine = make_engine(**make_plugin_surface("filter", keep_every_100th), fallback=["fresh"])
    engine.add_items(make_items(700))
    assert engine.feed("bob", limit=5).ids == make_ids(range(100, 600, 100))


@pytest.mark.parametrize("role", ["nominator", "ranker", "rule"])
def test_failed_plugin_is_reported_and_the_page_is_served(make_populated_engine, role, caplog):
    failing_methods = [
        lambda *_: 1 / 0,
        lambda *_: sys.exit(),
        lambda *_: None,
        lambda *_: [1.0],
        lambda *_: {"p0": "high"},
    ]
    for method in [*failing_methods, lambda *_: [np.nan] * 4, lambda *_: (yield "GET key")]:
        page = make_populated_engine(**make_plugin_surface(role, method)).feed(None)
        assert (page.ids, page.degraded) == (make_ids(range(4)), ["ranker" if role == "ranker" else "mine"])
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("role", ["nominator", "ranker", "rule"])
def test_slow_plugin_times_out_once_and_the_page_is_served(make_populated_engine, blocking_method, role, caplog):
    surface = make_plugin_surface(role, blocking_method, deadline="20ms")
    surface["nominators"] = surface["nominators"] | {"fresh": {"limit": 1}}
    page = make_populated_engine(**surface, fallback=["fresh"]).feed("bob")
    assert (page.ids, len(page.degraded), len(blocking_method.calls)) == (make_ids(range(4)), 1, 1)
    assert "missed its deadline of 0.02 s" in caplog.text


def test_wait_for_a_slow_nominator_is_attributed_to_its_stage(make_populated_engine, blocking_method):
    surface = make_plugin_surface("nominator", blocking_method, deadline="200ms")
    page = make_populated_engine(**surface | {"nominators": {"item_similarity": {}} | surface["nominators"]}).feed(
        "bob"
    )
    assert [stage.name for stage in page.stages if "nominator" in stage.name][-1] == "nominator:mine"
    assert {stage.name: stage.seconds for stage in page.stages}["nominator:mine"] > 0.01


@pytest.mark.parametrize(("options", "ids"), [({}, []), ({"on_failure": "keep"}, make_ids(range(4)))])
def test_filter_timeout_drops_all_candidates_unless_on_failure_is_keep(
    make_populated_engine, blocking_method, options, ids
):
    engine = make_populated_engine(
        **make_plugin_surface("filter", blocking_method, deadline="20ms", **options), fallback=["fresh"]
    )
    page = engine.feed("bob")
    assert (page.ids, page.degraded, len(blocking_method.calls)) == (ids, ["mine"], 1)
    assert engine.seen("bob", ["p0"]) == [bool(ids)]


def test_hanging_plugin_uses_a_bounded_number_of_threads(make_populated_engine, blocking_method):
    engine = make_populated_engine(**make_plugin_surface("nominator", blocking_method, deadline="1ms"))
    assert all(engine.feed(None).degraded == ["mine"] for _ in range(50))
    assert len(blocking_method.calls) <= _MAX_OVERDUE_CALLS


def test_slow_nominators_run_concurrently_outside_the_event_loop():
    barrier, tenant = threading.Barrier(3), ContextVar("tenant")

    def nominate(context):
        barrier.wait(60)
        return {tenant.get(): 1}

    async def main():
        make_plugin_surface("nominator", nominate)
        nominators = {name: {"kind": "mine", "deadline": "2m"} for name in "ab"}
        async with AsyncEngine("memory://", config={"surfaces": {"home": {"nominators": nominators}}}) as engine:
            await engine.add_items(make_items(2, created=None))
            tenant.set("p1")
            request = asyncio.create_task(engine.feed("bob"))
            while barrier.n_waiting < 2 and not request.done():
                await asyncio.sleep(0.001)
            barrier.wait(60)
            return await request

    assert [(entry.id, entry.sources) for entry in asyncio.run(main()).entries] == [("p1", {"a": 1, "b": 1})]


@pytest.mark.parametrize("kind", ["item_similarity", "similar_author", "geohash", "cache", "fresh"])
def test_empty_subclass_returns_the_same_pages_as_the_built_in(make_engine, kind):
    register("same")(type("Same", (find_component("nominator", kind),), {}))

    def get_pages(namespace, table):
        engine = sample_dataset.apply_writes(
            make_engine(namespace=namespace, nominators={"trending": {}, "mine": table})
        )
        served = [engine.feed(user, limit=5, location=sample_dataset.LOCATION) for user in sample_dataset.USERS[:3] * 4]
        assert any("mine" in entry.sources for page in served for entry in page.entries)
        return served

    assert get_pages("a", {"kind": "same", "deadline": "1m"}) == get_pages("b", {"kind": kind})


def test_bytes_result_is_not_accepted_as_packed_nominations(make_populated_engine):
    page = make_populated_engine(**make_plugin_surface("nominator", lambda context: bytes(24))).feed(None)
    assert (page.ids, page.degraded) == (make_ids(range(4)), ["mine"])


def test_built_in_can_be_subclassed_but_not_replaced(make_populated_engine):
    class ReversedTrending(find_component("nominator", "trending")):
        def nominate(self, context):
            rows, scores = super().nominate(context)
            return context.best(rows, -scores, self.limit)

    with pytest.raises(ConfigError, match="'trending' is a built-in nominator"):
        register("trending")(ReversedTrending)
    engine = make_populated_engine(nominators={"cooler": {"kind": "trending"}}, ranker={"kind": "merged"})
    engine.record(make_like_events("cy", "p0", "p1") + make_like_events("di", "p0"))
    register("cooler")(ReversedTrending)
    assert (
        make_populated_engine(nominators={"cooler": {"deadline": "1m"}}).feed(None).ids
        == engine.feed(None).ids[::-1]
        == ["p1", "p0"]
    )
    assert not ReversedTrending.inline


def test_invalid_class_is_rejected_at_registration():
    class Awaits(Nominator):
        async def nominate(self, context):
            return {}

    class Misspelt(Filter):
        def kepe(self, context, candidates):
            return []

    for component, message in [(Awaits, "plain `def`"), (dict, "must subclass"), (Misspelt, "must define keep")]:
        with pytest.raises(ConfigError, match=message):
            register("mine")(component)


def test_plugin_is_loaded_from_an_entry_point(make_populated_engine, tmp_path, monkeypatch):
    (tmp_path / "shop_picks.py").write_text(MODULE)
    (info := tmp_path / "shop_picks-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: shop-picks\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[feedloom.plugins]\npicks = shop_picks:Picks\nbroken = shop_absent:Picks\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert make_populated_engine(nominators={"picks": {"deadline": "1m"}}).feed(None).ids == ["p2"]
    with pytest.raises(ConfigError, match=r"'broken' \(shop_absent:Picks\) failed to load"):
        make_populated_engine(nominators={"broken": {}})


def test_configuration_cannot_name_a_module(make_engine):
    with pytest.raises(ConfigError, match=r"there is no nominator 'os:getcwd'"):
        make_engine(nominators={"mine": {"kind": "os:getcwd"}})


def test_nominator_failure_does_not_disable_a_filter_of_the_same_name(make_populated_engine):
    @register("broken")
    class Broken(Nominator):
        def nominate(self, context):
            raise RuntimeError

    @register("only_one")
    class OnlyOne(Filter):
        def keep(self, context, candidates):
            return [name == "p1" for name in context.catalogue.ids(candidates.rows)]

    filters = {"ads": {"kind": "only_one", "deadline": "1m"}}
    page = make_populated_engine(nominators={"fresh": {}, "ads": {"kind": "broken"}}, filters=filters).feed(None)
    assert (page.ids, page.degraded) == (["p1"], ["ads"])


def test_request_never_sees_a_partial_update(make_populated_engine):
    @register("interrupted")
    class Interrupted(Nominator):
        inline: ClassVar[bool] = True

        def nominate(self, context):
            engine.remove_items(["secret"])
            engine.set_audience("shy", "public")
            engine.add_items(make_items(1200, "new"))  # exceeds the catalogue's capacity
            engine.warm()
            return {"secret": 1}

    engine = make_populated_engine(nominators={"interrupted": {}})
    engine.set_audience("shy", "nobody")
    engine.add_items([Item("secret", "shy", created=0)])
    page = engine.feed("bob")
    assert ("secret" in page.ids, page.degraded) == (False, [])
