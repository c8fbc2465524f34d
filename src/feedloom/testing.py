"""Contract suites for plug-ins. Inherit one in a pytest module, and name your class:

    class TestEditorsPicks(NominatorContract):
        component = EditorsPicks
        options = {"limit": 10}

They run on an in-process Redis, so they need the extra `memory`.
"""

import asyncio
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, ClassVar

import fakeredis
import numpy as np

from feedloom.components.base import Component
from feedloom.components.candidates import Candidates
from feedloom.components.context import Context
from feedloom.components.registry import register_temporarily
from feedloom.engine import AsyncEngine, Engine, Page
from feedloom.records import Event, Item

NOW = 1_800_000_000.0
LOCATION = (48.14, 11.58)
_COMPONENT_NAME = "under_test"


class Contract:
    """The tests for every kind of plug-in. Override `items`, `prepare` or `requests` to supply its data."""

    component: ClassVar[type[Component]]
    options: ClassVar[Mapping[str, Any]] = {}

    def items(self) -> list[Item]:
        """Return item-0 to item-59, by author-0 to author-5, an hour apart and near LOCATION, and an id-only item."""
        return [Item("bare")] + [
            Item(
                f"item-{n}",
                author=f"author-{n % 6}",
                created=NOW - 3600 * (n + 1),
                lat=LOCATION[0] + n / 5000,
                lon=LOCATION[1],
                tags=[f"tag-{n % 4}"],
                quality=n / 60,
                title=f"Item {n}",
            )
            for n in range(60)
        ]

    def prepare(self, engine: Engine, redis: Any) -> None:
        """Write test data, after the items are added and before the build. `redis` is a client of the same server."""
        engine.record(
            Event(f"user-{user}", f"item-{item}", "like", NOW - 60 * item)
            for user in range(8)
            for item in range(user, user + 24, 2 + user % 3)
        )
        engine.add_baskets({f"order-{n}": [f"item-{n % 5}", f"item-{5 + n % 7}"] for n in range(20)})
        engine.follow("user-0", "author-1", "author-2")
        engine.set_interests("user-0", ["tag-3"])

    def requests(self) -> list[dict[str, Any]]:
        """Return the keyword arguments of each `feed` call, including edge cases."""
        return [
            {"user": "user-0", "location": LOCATION},
            {"user": "user-1", "items": ["item-0", "item-1"]},
            {"user": "stranger", "location": (-90.0, 180.0), "items": ["unknown"]},
            {"user": None},
            {"user": "user-2", "tags": ["tag-1"], "limit": 1},
            {"user": "user-3", "tags": ["unknown"]},
            {"user": "a:{b}* \n é", "limit": 1000},
        ]

    def test_it_answers_every_kind_of_request_page_after_page(self) -> None:
        with self._open_engine() as (engine, _):
            pages = [_assert_not_degraded(engine.feed(**request)) for request in self.requests() * 3]
        assert any(page.entries for page in pages), "no request returned an item; override prepare() to supply data"

    def test_it_answers_on_an_empty_site(self) -> None:
        with self._register_component() as settings, Engine("memory://", **settings) as engine:
            for request in self.requests():
                assert not _assert_not_degraded(engine.feed(**request)).entries

    def test_a_peek_changes_nothing(self) -> None:
        with self._open_engine() as (engine, server):
            redis = fakeredis.FakeRedis(server=server)
            before = {key: redis.dump(key) for key in redis.scan_iter()}
            assert self._peek_pages(engine) == self._peek_pages(engine), "the same request returned a different page"
            assert {key: redis.dump(key) for key in redis.scan_iter()} == before, "the plug-in wrote to Redis"

    def test_threads_and_asyncio_get_the_same_pages(self) -> None:
        async def peek_pages_async(server: Any) -> list[Page]:
            with self._register_component() as settings:
                engine = AsyncEngine(fakeredis.FakeAsyncRedis(server=server), **settings)
            return await asyncio.gather(*[engine.feed(**request, peek=True) for request in self.requests()])

        with self._open_engine() as (engine, server), ThreadPoolExecutor(3) as pool:
            expected = self._peek_pages(engine)
            assert list(pool.map(self._peek_pages, [engine] * 3)) == [expected] * 3, "threads returned different pages"
            assert asyncio.run(peek_pages_async(server)) == expected, "AsyncEngine returned different pages"

    def test_the_order_in_which_items_arrived_does_not_matter(self) -> None:
        with self._open_engine() as (first, _), self._open_engine(reverse_items=True) as (second, _):
            page_ids = [[page.ids for page in self._peek_pages(engine)] for engine in (first, second)]
        assert page_ids[0] == page_ids[1], "the result depends on row numbers, which differ between processes"

    def _make_surface(self, table: dict[str, Any]) -> dict[str, Any]:
        raise NotImplementedError

    @contextmanager
    def _register_component(self, component: type[Component] | None = None) -> Iterator[dict[str, Any]]:
        """Yield an engine's keyword arguments. The `deadline` is long, so that a busy machine fails no test."""
        with register_temporarily(component or self.component) as kind:
            surface = self._make_surface({"deadline": "1m", **self.options, "kind": kind})
            yield {"config": {"surfaces": {"home": surface}}, "clock": lambda: NOW}

    @contextmanager
    def _open_engine(
        self, reverse_items: bool = False, component: type[Component] | None = None
    ) -> Iterator[tuple[Engine, Any]]:
        server = fakeredis.FakeServer()
        redis = fakeredis.FakeRedis(server=server)
        with self._register_component(component) as settings, Engine(redis, **settings) as engine:
            engine.warm()  # a warm engine assigns rows in insertion order
            engine.add_items(self.items()[:: -1 if reverse_items else 1])
            self.prepare(engine, redis)
            engine.build()
            yield engine, server

    def _peek_pages(self, engine: Engine) -> list[Page]:
        return [_assert_not_degraded(engine.feed(**request, peek=True)) for request in self.requests()]


class NominatorContract(Contract):
    def _make_surface(self, table: dict[str, Any]) -> dict[str, Any]:
        return {"nominators": {_COMPONENT_NAME: table}, "ranker": {"kind": "merged"}}


class _CandidatesContract(Contract):
    _method_name: ClassVar[str]
    _base_surface: ClassVar[Mapping[str, Any]] = {"nominators": {"fresh": {}, "trending": {}, "item_similarity": {}}}

    def test_it_leaves_the_candidates_as_they_were(self) -> None:
        method = getattr(self.component, self._method_name)
        changed_fields: set[str] = set()

        def call_and_compare(component: Component, context: Context, candidates: Candidates, *arguments: Any) -> Any:
            before = [np.copy(column) for column in candidates]
            result = method(component, context, candidates, *arguments)
            columns = zip(candidates._fields, candidates, before, strict=True)
            changed_fields.update(name for name, new, old in columns if not np.array_equal(np.asarray(new), old))
            return result

        spy = type("Spy", (self.component,), {self._method_name: call_and_compare})
        with self._open_engine(component=spy) as (engine, _):
            self._peek_pages(engine)
        assert not changed_fields, f"the plug-in modified the candidates' {', '.join(sorted(changed_fields))}"


class FilterContract(_CandidatesContract):
    _method_name = "keep"

    def _make_surface(self, table: dict[str, Any]) -> dict[str, Any]:
        return {**self._base_surface, "filters": {_COMPONENT_NAME: table}}


class RankerContract(_CandidatesContract):
    _method_name = "score"

    def _make_surface(self, table: dict[str, Any]) -> dict[str, Any]:
        return {**self._base_surface, "ranker": table}


class RuleContract(_CandidatesContract):
    _method_name = "adjust"

    def _make_surface(self, table: dict[str, Any]) -> dict[str, Any]:
        return {**self._base_surface, "rerank": {"rules": {_COMPONENT_NAME: table}}}


def _assert_not_degraded(page: Page) -> Page:
    assert not page.degraded, f"the plug-in failed on a request by {page.user!r}; the captured log has its traceback"
    return page
