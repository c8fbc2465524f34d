"""`Engine` and `AsyncEngine`, which run the calls of `EngineService` on a blocking and an asyncio executor.

To add a call, write its method in `EngineService` and declare it in `_EngineBase`.
"""

import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator
from contextlib import suppress
from functools import wraps
from typing import TYPE_CHECKING, Any, Concatenate, Self, Unpack, overload

from feedloom.config import Config, ConfigSource
from feedloom.engine.arguments import FeedOptions
from feedloom.engine.event_batching import EventBatcher
from feedloom.engine.page import Page
from feedloom.engine.page_records import flush_pending_pages
from feedloom.engine.service import EngineService, Observer
from feedloom.errors import StorageError
from feedloom.records import Event, Id
from feedloom.storage.async_executor import AsyncRedisExecutor
from feedloom.storage.executor import RedisExecutor
from feedloom.storage.steps import Steps


class _PublicCall[**P, T]:
    """Declares a method of `EngineService` as a blocking method of `Engine` and a coroutine of `AsyncEngine`."""

    def __init__(
        self, call: Callable[Concatenate[EngineService, P], Steps[T]], checks_deployment: bool = False
    ) -> None:
        """A call with `checks_deployment` looks for a new deployment itself. Any other is preceded by a due check."""
        self.call = call
        self.checks_deployment = checks_deployment

    if TYPE_CHECKING:  # the types of the methods that `_install_calls` creates

        @overload
        def __get__(self, instance: None, owner: type) -> Callable[Concatenate[Any, P], Any]: ...
        @overload
        def __get__(self, instance: Engine, owner: type) -> Callable[P, T]: ...
        @overload
        def __get__(self, instance: AsyncEngine, owner: type) -> Callable[P, Coroutine[Any, Any, T]]: ...
        def __get__(self, instance: object, owner: type) -> Any: ...


def _prepend_deployment_check(call: Callable[..., Steps[Any]]) -> Callable[..., Steps[Any]]:
    def run_after_check(service: EngineService, arguments: Any, options: Any) -> Steps[Any]:
        yield from service.follower.check()
        return (yield from call(service, *arguments, **options))

    @wraps(call)
    def create_steps(service: EngineService, /, *arguments: Any, **options: Any) -> Steps[Any]:
        if time.monotonic() < service.follower.next_check_time:
            return call(service, *arguments, **options)
        return run_after_check(service, arguments, options)

    return create_steps


_record_events = _prepend_deployment_check(EngineService.record)


def _wrap_blocking(call: Callable[..., Steps[Any]]) -> Callable[..., Any]:
    @wraps(call, assigned=("__name__", "__doc__"))
    def run_call(self: Engine, /, *arguments: Any, **options: Any) -> Any:
        return self.executor.run(call(self.service, *arguments, **options))

    return run_call


def _wrap_async(call: Callable[..., Steps[Any]]) -> Callable[..., Any]:
    @wraps(call, assigned=("__name__", "__doc__"))
    async def run_call(self: AsyncEngine, /, *arguments: Any, **options: Any) -> Any:
        return await self.executor.run(call(self.service, *arguments, **options))

    return run_call


def _install_calls(engine_class: type[_EngineBase], wrap_call: Callable[..., Callable[..., Any]]) -> None:
    """Override each `_PublicCall` with a plain method, which `inspect`, `help` and mocks understand."""
    for name, attribute in vars(_EngineBase).items():
        if isinstance(attribute, _PublicCall) and name not in vars(engine_class):
            call = attribute.call if attribute.checks_deployment else _prepend_deployment_check(attribute.call)
            setattr(engine_class, name, wrap_call(call))


class _EngineBase:
    add_items = _PublicCall(EngineService.add_items)
    update_item = _PublicCall(EngineService.update_item)
    update_attributes = _PublicCall(EngineService.update_attributes)
    get_items = _PublicCall(EngineService.get_items)
    remove_items = _PublicCall(EngineService.remove_items)
    restore_items = _PublicCall(EngineService.restore_items)
    embed_items = _PublicCall(EngineService.embed_items)
    clear_embeddings = _PublicCall(EngineService.clear_embeddings)
    set_audience = _PublicCall(EngineService.set_audience)
    suspend_user = _PublicCall(EngineService.suspend_user)
    reinstate_user = _PublicCall(EngineService.reinstate_user)
    merge_users = _PublicCall(EngineService.merge_users)
    record = _PublicCall(EngineService.record)
    undo = _PublicCall(EngineService.undo)
    add_baskets = _PublicCall(EngineService.add_baskets)
    follow = _PublicCall(EngineService.follow)
    unfollow = _PublicCall(EngineService.unfollow)
    follow_many = _PublicCall(EngineService.follow_many)
    block = _PublicCall(EngineService.block)
    unblock = _PublicCall(EngineService.unblock)
    mute = _PublicCall(EngineService.mute)
    unmute = _PublicCall(EngineService.unmute)
    set_user_attributes = _PublicCall(EngineService.set_user_attributes)
    set_interests = _PublicCall(EngineService.set_interests)
    build = _PublicCall(EngineService.build, checks_deployment=True)
    feed = _PublicCall(EngineService.feed, checks_deployment=True)
    rank = _PublicCall(EngineService.rank, checks_deployment=True)
    why = _PublicCall(EngineService.why)
    suggest_authors = _PublicCall(EngineService.suggest_authors)
    get_item_stats = _PublicCall(EngineService.get_item_stats)
    get_report = _PublicCall(EngineService.get_report)
    seen = _PublicCall(EngineService.seen)
    is_known = _PublicCall(EngineService.is_known)
    reset_exposure = _PublicCall(EngineService.reset_exposure)
    export_user = _PublicCall(EngineService.export_user)
    forget_user = _PublicCall(EngineService.forget_user)
    warm = _PublicCall(EngineService.warm, checks_deployment=True)
    reload = _PublicCall(EngineService.reload, checks_deployment=True)
    deploy = _PublicCall(EngineService.deploy, checks_deployment=True)
    rollback = _PublicCall(EngineService.rollback, checks_deployment=True)
    list_deployments = _PublicCall(EngineService.list_deployments, checks_deployment=True)
    get_deployed_config = _PublicCall(EngineService.get_deployed_config, checks_deployment=True)

    def __init__(
        self,
        redis: Any,
        *,
        config: ConfigSource = None,
        namespace: str = "feedloom",
        clock: Callable[[], float] = time.time,
        observers: Iterable[Observer] = (),
        allow_eviction: bool = False,
    ) -> None:
        """`redis` is a URL or the application's own client. `observers` are called with each page.

        Calls raise StorageError on a Redis that can evict source data, unless `allow_eviction` is set.
        """
        self.service = EngineService(config, namespace, clock, observers, redis)
        self._connect(redis, allow_eviction)

    @property
    def config(self) -> Config:
        return self.service.runtime.compiled_config.config

    def _connect(self, redis: Any, allow_eviction: bool) -> None:
        raise NotImplementedError


class Engine(_EngineBase):
    """Decides what a feed shows next. One engine may serve many threads, and keeps working after a fork."""

    def feed_many[U: Id | None](
        self, users: Iterable[U], surface: str = "home", **options: Unpack[FeedOptions]
    ) -> Iterator[tuple[U, Page]]:
        """Return an iterator of (user, page), with the pages that `feed` would return for `users`, in order.

        Users are served in batches of 64, so up to 63 pages are committed before the iterator returns them.
        """
        batches = self.service.plan_feed_batches(users, surface, options)
        return (pair for steps in batches for pair in self.executor.run(steps))

    def close(self) -> None:
        """Close the connections that the engine opened. The application's own client stays open."""
        with suppress(StorageError):
            self.executor.run(flush_pending_pages(self.service.runtime))
        self.executor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _connect(self, redis: Any, allow_eviction: bool) -> None:
        self.executor = RedisExecutor(redis, allow_eviction=allow_eviction)


class AsyncEngine(_EngineBase):
    """`Engine` for asyncio. Builds, bulk writes and catalogue loads run off the event loop."""

    async def record(self, events: Iterable[Event]) -> None:
        """Store events. Recording an event again has no effect. Small concurrent calls share one write."""
        await self._event_batcher.record_events(events)

    def feed_many[U: Id | None](
        self, users: Iterable[U], surface: str = "home", **options: Unpack[FeedOptions]
    ) -> AsyncIterator[tuple[U, Page]]:
        """`Engine.feed_many`, for `async for`."""
        batches = self.service.plan_feed_batches(users, surface, options)

        async def iterate_pages() -> AsyncIterator[tuple[U, Page]]:
            for steps in batches:
                for pair in await self.executor.run(steps):
                    yield pair

        return iterate_pages()

    async def close(self) -> None:
        if self.service.runtime.pending_pages:
            with suppress(StorageError):
                await self.executor.run(flush_pending_pages(self.service.runtime))
        await self.executor.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _connect(self, redis: Any, allow_eviction: bool) -> None:
        self.executor = AsyncRedisExecutor(redis, allow_eviction=allow_eviction)
        self._event_batcher = EventBatcher(
            write_events=lambda events: self.executor.run(_record_events(self.service, events)),
            get_time=lambda: self.service.runtime.now(),
        )


_install_calls(Engine, _wrap_blocking)
_install_calls(AsyncEngine, _wrap_async)
