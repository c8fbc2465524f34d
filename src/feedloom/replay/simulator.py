"""Plays a timeline into a real engine, with a simulated clock and a temporary namespace."""

import os
from collections import Counter, deque
from collections.abc import Iterator
from itertools import batched
from typing import Any, Self

from feedloom.components.context import Context
from feedloom.config import ConfigSource
from feedloom.engine import Engine, Page
from feedloom.engine.arguments import parse_request
from feedloom.engine.compiled_surface import CompiledSurface
from feedloom.engine.context_loader import load_context, resolve_surface
from feedloom.engine.user_state import write_user_attributes
from feedloom.errors import StorageError
from feedloom.ingest.options import Progress
from feedloom.replay.schedule import EvaluationRequest, ReplaySchedule
from feedloom.replay.timeline import LogPosition, Timeline, iterate_events
from feedloom.storage.clients import REDIS_ERRORS
from feedloom.storage.steps import Steps


class Simulator:
    """An engine that holds only the records before the simulated time. Exiting the context deletes its keys."""

    def __init__(
        self, timeline: Timeline, config: ConfigSource, redis: Any = None, record_impressions: bool = False
    ) -> None:
        self.timeline = timeline
        self.now = timeline.start_time
        namespace = f"replay-{os.urandom(8).hex()}"
        self.engine = Engine(redis or "memory://", config=config, namespace=namespace, clock=lambda: self.now)
        self.engine.service.runtime.replica.disable_sharing()
        self._record_impressions = record_impressions
        self._is_embedded = not redis
        self._loaded_counts = Counter[str]()  # by kind of record

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        with self.engine:
            try:
                if not self._is_embedded:
                    self._delete_keys()
            except StorageError:
                if exception_type is None:  # do not mask the original exception
                    raise

    @property
    def surfaces(self) -> dict[str, CompiledSurface]:
        """The engine's surfaces by name. Callers may add entries."""
        return self.engine.service.runtime.compiled_config.surfaces

    def play_schedule(self, schedule: ReplaySchedule, progress: Progress, stage: str) -> Iterator[EvaluationRequest]:
        """Yield each request after loading the records and running the builds that precede it."""
        pending_builds = deque(schedule.build_positions)
        for index, request in enumerate(schedule.requests):
            progress(stage, index, len(schedule.requests))
            while pending_builds and pending_builds[0] <= request.position:
                self._advance_to(pending_builds.popleft())
                self.engine.build()
            self._advance_to(request.position)
            yield request

    def get_page(self, request: EvaluationRequest, surface_name: str, limit: int, peek: bool = True) -> Page:
        return self.engine.feed(
            request.user,
            surface_name,
            limit=limit,
            location=request.location,
            items=request.context_items,
            request_attributes=self.timeline.get_request_attributes(request.user, request.position),
            peek=peek,
        )

    def load_context(
        self, request: EvaluationRequest, surface_name: str, limit: int
    ) -> tuple[Context, CompiledSurface]:
        """Return the context that the pipeline would get for `request`, and the user's variant of the surface."""
        runtime = self.engine.service.runtime
        options = {
            "limit": limit,
            "location": request.location,
            "items": request.context_items,
            "request_attributes": self.timeline.get_request_attributes(request.user, request.position),
            "peek": True,
        }
        engine_request = parse_request(request.user, surface_name, options)
        surface = resolve_surface(runtime, engine_request)
        return self.run_steps(load_context(runtime, engine_request, surface))[0], surface

    def run_steps[T](self, steps: Steps[T]) -> T:
        """Run an I/O generator on the engine's Redis client, and return its result."""
        return self.engine.executor.run(steps)

    def _advance_to(self, position: LogPosition) -> None:
        """Set the clock to `position`, and load the earlier records that are not loaded yet."""
        timeline = self.timeline
        self.now = position.time
        if self._take_batch("user_attributes", len(timeline.user_attributes)):
            self.run_steps(write_user_attributes(self.engine.service.runtime, timeline.user_attributes))
        if batch := self._take_batch("items", timeline.count_items_before(self.now)):
            self.engine.add_items(timeline.items[batch])
        if batch := self._take_batch("follows", timeline.count_follows_before(self.now)):
            self.engine.follow_many([follow[:2] for follow in timeline.follows[batch]])
        if batch := self._take_batch("baskets", position.basket_count):
            self.engine.add_baskets({basket.id: basket.items for basket in timeline.baskets[batch]})
        if batch := self._take_batch("events", position.event_count):
            self.engine.record(iterate_events(timeline.events, batch.start, batch.stop))
        if not self._record_impressions:
            return
        if batch := self._take_batch("impressions", timeline.count_impressions_before(self.now)):
            self.engine.record(iterate_events(timeline.impressions, batch.start, batch.stop))

    def _take_batch(self, kind: str, stop: int) -> slice | None:
        """Mark the first `stop` records of `kind` as loaded. Return the slice that is new, or None if it is empty."""
        start = self._loaded_counts[kind]
        if stop <= start:
            return None
        self._loaded_counts[kind] = stop
        return slice(start, stop)

    def _delete_keys(self) -> None:
        client = self.engine.executor.client
        prefix = self.engine.service.runtime.keys.prefix
        try:
            for keys in batched(client.scan_iter(match=prefix + "*", count=1000), 500):
                client.unlink(*keys)
        except REDIS_ERRORS as error:
            raise StorageError(f"the replay's keys, {prefix}*, could not be deleted: {error}") from error
