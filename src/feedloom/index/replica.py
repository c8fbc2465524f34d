"""Keeps this process's read model current. A request's first round trip reads versions; only changes are fetched.

A large view that serves pages is replaced in the background, when a generation is published or its arrays are nearly
full. Until then requests apply the catalogue's changes to it, so a removal never waits for a load.
"""

import logging
import math
import os
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from feedloom.errors import StorageError
from feedloom.index.artifacts import ArtifactLoader, LiveReplica
from feedloom.index.catalogue import Catalogue
from feedloom.index.event_totals import EventTotals
from feedloom.index.feedback_replica import FeedbackReplica
from feedloom.index.key_index import CapacityError
from feedloom.index.shared_views import Clock, PreviousView, SharedViewLoader
from feedloom.index.snapshot_cache import SnapshotCache
from feedloom.index.view import ReplicaView
from feedloom.index.view_loader import ViewLoader, apply_changes
from feedloom.storage.catalogue import parse_latest_change
from feedloom.storage.change_log import START_POSITION, LogReadResult
from feedloom.storage.keys import FORMAT_MARKER, Keyspace
from feedloom.storage.lock import CooperativeLock
from feedloom.storage.migration import ensure_format
from feedloom.storage.steps import OFFLOAD_TO_THREAD, Command, CommandBatch, Spawn, Steps, gather_steps
from feedloom.storage.weight_table import EventWeights

COUNTER_LAG = 1.0  # seconds between reads of the outbox heads, by the engine's clock or the real one
RETRY_SECONDS = 1.0  # between the starts of background loads
# A request loads after this many background loads in a row did not finish, as when each call has its own event loop.
MAX_BACKGROUND_ATTEMPTS = 3
_MAX_EARLY_POLLS = 16  # additional reads in that interval, for events that this process recorded
_OFFLOAD_THRESHOLD_BYTES = 1 << 17
_MIN_UNUSED_ROWS = 1024  # below this, fragmentation does not justify a reload
_log = logging.getLogger("feedloom")


class Replica:
    """The catalogue, counters and artifacts of one namespace, shared by all requests of an engine."""

    def __init__(
        self,
        keys: Keyspace,
        precisions: range,
        weights: EventWeights,
        artifacts: Iterable[ArtifactLoader],
        embedded: bool,
        served: float = -math.inf,
        *,
        snapshots: SnapshotCache | None = None,
        common_tables: Sequence[tuple[float, bool]] = (),
        loads_in_background: bool = False,
    ) -> None:
        """`served` is the initial `last_serve_time`. See `SharedViewLoader` for `common_tables`."""
        self.keys = keys
        self.precisions = precisions
        self.weights = weights
        self.is_embedded = embedded
        self._loads_in_background = loads_in_background
        self.last_serve_time = served  # `perf_counter` at the latest page
        self.view: ReplicaView | None = None
        self.feedback = FeedbackReplica(keys)
        self.event_totals = EventTotals(keys)
        self.live_replicas: dict[str, LiveReplica] = {}
        stored_artifacts = []
        for artifact in artifacts:
            if (live_replica := artifact.create_live_replica(keys)) is None:
                stored_artifacts.append(artifact)
            else:
                self.live_replicas[artifact.name] = live_replica
        self._loader = ViewLoader(keys, precisions, weights, stored_artifacts, embedded, snapshots)
        self._shared_loader = SharedViewLoader(self._loader, common_tables)
        store = self._loader.store
        version_keys = keys.format_key, store.log.head, store.latest_change_key, keys.generation_key
        self._short_check: Command = ("MGET", *(key.encode() for key in version_keys))
        self._full_check: Command = (*self._short_check, *(log.head.encode() for log in self._loader.outboxes))
        self._poll_time = -math.inf
        self._poll_monotonic_time = -math.inf
        self._expects_events = False
        self._early_poll_count = 0
        self._pid = os.getpid()
        self._refresh_lock = CooperativeLock()
        self._started_refresh = 0  # the sequence number of the latest refresh that started
        self._completed_refresh = 0  # and of the latest that succeeded
        self._initial_unused_rows = 0  # just after the latest full load
        self._replacement_lock = CooperativeLock()
        self._needs_replacement = False  # even if the view's generation is the published one
        self._attempt_count = 0  # of background loads since a view was last loaded
        self._next_attempt_time = -math.inf  # by `monotonic`
        self._waits_for_generation = False  # whether the next request loads a new generation itself

    @property
    def is_serving(self) -> bool:
        """Whether this process has served a page. Only then does it prefetch neighbours and write snapshots."""
        return self.last_serve_time > -math.inf

    def disable_sharing(self) -> None:
        """Use no snapshot, and load inside calls, as a simulation needs."""
        self._loader.snapshots = None
        self._loads_in_background = False

    def delete_snapshots(self) -> None:
        """Delete this machine's copies of the namespace, after an erasure."""
        if self._loader.snapshots:
            self._loader.snapshots.delete_namespace()

    def expect_events(self) -> None:
        """Make the next request read the outboxes, because this process has just recorded events."""
        self._expects_events = True

    def make_version_check(self, now: float) -> Command:
        """Return the command whose reply `sync` takes."""
        if abs(now - self._poll_time) >= COUNTER_LAG or time.monotonic() - self._poll_monotonic_time >= COUNTER_LAG:
            self._poll_time = now
            self._poll_monotonic_time = time.monotonic()
            self._early_poll_count = 0
        elif not self._expects_events or (
            self._early_poll_count >= _MAX_EARLY_POLLS and abs(now - time.time()) < COUNTER_LAG
        ):
            return self._short_check
        self._expects_events = False
        self._early_poll_count += 1
        return self._full_check

    def send_with_live_checks(self, batch: CommandBatch, names: Sequence[str]) -> Steps[list[Any]]:
        """Return the replies to `batch`, and refresh the live artifacts in `names`. No change costs no round trip."""
        live_replicas = [self.live_replicas[name] for name in names]
        replies: list[Any] = yield [*batch, *[live_replica.version_command for live_replica in live_replicas]]
        for live_replica in reversed(live_replicas):
            if not live_replica.is_current(replies.pop()):
                yield from live_replica.refresh()
        return replies

    def load_all(self, now: float) -> Steps[None]:
        """Make the view and every live artifact current, waiting for a new generation."""
        if self._can_defer_loading():
            yield from self._replace_view(now)
        yield from self.get_current_view(now)
        for live_replica in self.live_replicas.values():
            yield from live_replica.refresh()

    def follow_own_build(self, now: float) -> Steps[None]:
        """Make the next request use the generation that this process has just published."""
        yield from self._shared_loader.delete_old_snapshots()
        if self._can_defer_loading():
            yield from self._replace_view(now)
        else:
            self._waits_for_generation = True

    def poll_while_idle(self, now: float) -> Steps[None]:
        """Keep a large view current without requests, so that it follows erasures and never falls behind the logs."""
        if self._can_defer_loading() and time.monotonic() - self._poll_monotonic_time >= COUNTER_LAG:
            yield from self.get_current_view(now)

    def get_current_view(self, now: float) -> Steps[ReplicaView]:
        (reply,) = yield [self.make_version_check(now)]
        return (yield from self.sync_view(reply, now))

    def sync_view(self, reply: list[Any], now: float) -> Steps[ReplicaView]:
        """Return a view whose catalogue is at least as new as the version check's `reply`.

        Concurrent requests share one refresh.
        """
        stored_format, position, latest_change, generation, *heads = reply
        if stored_format != FORMAT_MARKER and stored_format is not None:
            yield from ensure_format(self.keys, stored_format)
            ((_, position, latest_change, generation, *heads),) = yield [self._full_check]
        if self._pid != os.getpid():
            self._reset_after_fork()
        position = position or START_POSITION
        generation = (generation or b"").decode()
        earlier_refresh = self._started_refresh  # any later refresh starts after `reply` was read
        if latest_change and self.view is not None and self.view.position != position:
            self._apply_latest_change(position, *parse_latest_change(latest_change))
        while True:
            view = self.view
            if view is not None and (view.position == position or self._completed_refresh > earlier_refresh):
                if not (heads and view.find_changed_outboxes(heads)):
                    if view.manifest.name == generation and not self._needs_replacement:
                        return view
                    if self._completed_refresh > earlier_refresh or self._can_defer_loading():
                        break
                if self._refresh_lock.is_locked:  # counts and artifacts may lag, so do not wait for them
                    self.expect_events()
                    return view
            if self._refresh_lock.try_acquire():
                try:
                    self._started_refresh += 1
                    view = yield from self._refresh_view(position, generation, heads, now)
                    view = yield from self._publish_view(view)
                    self._completed_refresh = self._started_refresh
                    break
                finally:
                    self._refresh_lock.release()
            awaited_refresh = self._started_refresh
            if (yield from self._refresh_lock.wait_for_release()) and self._completed_refresh < awaited_refresh:
                yield [self._short_check]  # it failed; if Redis hangs, the waiters time out together, not one by one
        if (view.manifest.name != generation or self._needs_replacement) and self._is_attempt_due():
            self._next_attempt_time = time.monotonic() + RETRY_SECONDS
            self._attempt_count += 1
            yield Spawn(self._replace_view_in_background(now))
        return view

    def _can_defer_loading(self) -> bool:
        """Return whether requests keep using the view while its replacement loads."""
        return (
            self._loads_in_background
            and self.is_serving
            and self.view is not None
            and self.view.is_large
            and not self._waits_for_generation
            and (self._attempt_count < MAX_BACKGROUND_ATTEMPTS or self._is_attempt_running())
        )

    def _is_attempt_running(self) -> bool:
        return self._replacement_lock.is_locked or time.monotonic() < self._next_attempt_time

    def _is_attempt_due(self) -> bool:
        return self._can_defer_loading() and not self._is_attempt_running()

    def _apply_latest_change(self, head: bytes, previous: bytes, position: bytes, payload: bytes) -> None:
        """Save a round trip if only one change is missing. It is no refresh: another request's `head` may be newer."""
        if not self._refresh_lock.try_acquire():
            return
        try:
            if (view := self.view) and (view.position, head) == (previous, position):
                apply_changes(view, self._loader.parse_changes([(position, payload)]))
                self.view = replace(view, position=position)
                self._check_capacity(view)
        except CapacityError:
            pass  # the refresh that follows enlarges the catalogue
        finally:
            self._refresh_lock.release()

    def _check_capacity(self, view: ReplicaView) -> None:
        if view.is_large and view.catalogue.is_nearly_full() and self._can_defer_loading():
            self._needs_replacement = True

    def _publish_view(self, view: ReplicaView) -> Steps[ReplicaView]:
        """Load the artifacts that `view` lacks, and give it to requests. The caller holds the refresh lock."""
        if not self._loader.has_all_artifacts(view):
            view = yield from self._loader.load_artifacts(view, self._loader.artifacts, self.is_serving)
        if self.view is None or view.manifest is not self.view.manifest:
            self._needs_replacement = self._waits_for_generation = False
            self._attempt_count = 0
        self.view = view
        self._check_capacity(view)
        return view

    def _refresh_view(self, position: bytes, generation: str, heads: list[Any], now: float) -> Steps[ReplicaView]:
        """Return the view at these versions. It has no artifacts if its generation or catalogue is a new object."""
        view = self.view
        if view is None:
            return (yield from self._load_view(lambda: now))
        loader = self._loader
        is_deferred = self._can_defer_loading()
        is_rebuilt = not is_deferred and (view.manifest.name != generation or self._needs_replacement)
        partitions = [] if is_rebuilt else view.find_changed_outboxes(heads)
        reads = [loader.outboxes[partition].read_entries(view.offsets[partition]) for partition in partitions]
        if view.position != position:
            reads.append(loader.store.log.read_entries(view.position))
        tails: list[LogReadResult] = yield from gather_steps(*reads)
        if sum(len(payload) for tail in tails for _, payload in tail.entries) > _OFFLOAD_THRESHOLD_BYTES:
            yield OFFLOAD_TO_THREAD
        if view.position != position:
            if not tails[-1].is_contiguous:  # the view could serve removed items, so the request has to wait
                return (yield from self._load_view(lambda: now))
            view = yield from loader.apply_catalogue_tail(view, tails.pop())
            if loader.has_all_artifacts(view):  # other requests may use it during the rest of the refresh
                self.view = view
        if is_rebuilt:
            yield from self._shared_loader.delete_old_snapshots()
            # A mapping would keep the deleted file's blocks, and with them any erased records.
            if view.catalogue.is_mapped or self._needs_replacement or self._is_fragmented(view.catalogue):
                return (yield from self._load_view(lambda: now, PreviousView.from_view(view)))
            return (yield from loader.load_counters(view, now))
        if not all(tail.is_contiguous for tail in tails):
            if not is_deferred:
                return (yield from loader.load_counters(view, now))
            self._needs_replacement = True
            partitions = [partition for partition, tail in zip(partitions, tails, strict=True) if tail.is_contiguous]
            tails = [tail for tail in tails if tail.is_contiguous]
        return (yield from loader.apply_outbox_tails(view, partitions, tails, now))

    def _load_view(self, clock: Clock, previous: PreviousView | None = None) -> Steps[ReplicaView]:
        view = yield from self._shared_loader.load_view(clock, self.is_serving, previous)
        self._initial_unused_rows = 0 if view.catalogue.is_mapped else _count_unused_rows(view.catalogue)
        return view

    def _is_fragmented(self, catalogue: Catalogue) -> bool:
        """Return whether half the rows are those of deleted items, which only a full load frees."""
        new_unused_rows = _count_unused_rows(catalogue) - self._initial_unused_rows
        return new_unused_rows > max(len(catalogue.row_index) // 2, _MIN_UNUSED_ROWS)

    def _replace_view_in_background(self, now: float) -> Steps[None]:
        try:
            yield from self._replace_view(now)
        except Exception as error:  # nothing reads this job's result
            is_expected = isinstance(error, StorageError)
            _log.warning("Loading the generation failed, and will be retried: %s", error, exc_info=not is_expected)

    def _replace_view(self, now: float) -> Steps[None]:
        """If the view is outdated, load another beside it, and switch to that once it has caught up with the logs."""
        yield OFFLOAD_TO_THREAD
        clock = time.time if abs(now - time.time()) < COUNTER_LAG else lambda: now  # a load takes seconds
        yield from self._replacement_lock.acquire()
        try:
            generation = yield from self._loader.read_generation_name()
            yield from self._refresh_lock.acquire()
            try:
                if self.view is None or (self.view.manifest.name == generation and not self._needs_replacement):
                    self._attempt_count = 0
                    return
                previous = PreviousView.from_view(self.view)
            finally:
                self._refresh_lock.release()
            view = yield from self._load_view(clock, previous)
            feedback = FeedbackReplica(self.keys)
            if self.feedback.value is not None:
                yield from feedback.read_current_counts(view.catalogue, view.manifest.name, clock())
            if current_view := (yield from self._loader.apply_all_logs(view, clock())):
                yield from self._switch_view(current_view, feedback, clock())
        finally:
            self._replacement_lock.release()

    def _switch_view(self, view: ReplicaView, feedback: FeedbackReplica, now: float) -> Steps[None]:
        """Publish `view`, after applying the changes that requests may have applied to the old one."""
        yield from self._refresh_lock.acquire()
        try:
            if current_view := (yield from self._loader.apply_all_logs(view, now)):
                yield from self._publish_view(current_view)
                feedback.expect_entries(set(range(len(view.offsets))))
                self.feedback = feedback
        finally:
            self._refresh_lock.release()

    def _reset_after_fork(self) -> None:
        """Discard the view if a thread, which does not exist in this process, was changing it."""
        if self._refresh_lock.is_locked or (self.view and self.view.counters.lock.locked()):
            self.view = None
        self._refresh_lock = CooperativeLock()
        self._replacement_lock = CooperativeLock()
        self._pid = os.getpid()


def _count_unused_rows(catalogue: Catalogue) -> int:
    return int((catalogue.items["state"][: len(catalogue.row_index)] == 0).sum())
