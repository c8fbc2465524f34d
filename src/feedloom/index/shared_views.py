"""Obtains a complete view: from the machine's snapshot if that is current, or else by building and publishing one."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from feedloom.index.snapshot_cache import SnapshotCache
from feedloom.index.view import ReplicaView
from feedloom.index.view_loader import ViewLoader, build_used_tables
from feedloom.kernels.memory import release_free_memory
from feedloom.storage.catalogue import merge_records
from feedloom.storage.change_log import START_POSITION, get_sequence_number
from feedloom.storage.steps import OFFLOAD_TO_THREAD, Steps

type Clock = Callable[[], float]


class PreviousView(NamedTuple):
    """The view that is being replaced, and a copy of its records, since requests go on changing its catalogue."""

    view: ReplicaView
    item_records: Sequence[bytes]  # by row, so some are empty
    audience_records: list[bytes]

    @classmethod
    def from_view(cls, view: ReplicaView) -> PreviousView:
        """The caller holds the lock that excludes changes to `view`."""
        return cls(view, view.catalogue.records.copy(), view.catalogue.list_audience_records())


class SharedViewLoader:
    """`common_tables` are the (half-life, `unique_users`) of the popularity tables that a first snapshot holds."""

    def __init__(self, loader: ViewLoader, common_tables: Sequence[tuple[float, bool]]) -> None:
        self._loader = loader
        self._common_tables = common_tables
        self._shared_artifacts = [artifact for artifact in loader.artifacts if artifact.is_shared]

    def load_view(self, clock: Clock, is_serving: bool, previous: PreviousView | None = None) -> Steps[ReplicaView]:
        """Return a new view of the published generation. Only a process that `is_serving` writes a snapshot."""
        yield OFFLOAD_TO_THREAD
        loader = self._loader
        view = None
        if loader.snapshots:
            generation = yield from loader.read_generation_name()
            loader.snapshots.delete_other_generations(generation)
            view = yield from self._map_view(loader.snapshots, generation, clock())
        if view is None:
            view = yield from self._build_view(clock, is_serving, previous)
            if view.is_large:
                release_free_memory()
        view = yield from loader.load_artifacts(view, loader.artifacts, is_serving)
        if previous is not None:
            build_used_tables(view, previous.view, clock())
            if previous.view.catalogue.word_index is not None:
                view.catalogue.load_word_index()
        return view

    def delete_old_snapshots(self) -> Steps[None]:
        """Delete the snapshots of generations that are not the published one."""
        if snapshots := self._loader.snapshots:
            snapshots.delete_other_generations((yield from self._loader.read_generation_name()))

    def _build_view(self, clock: Clock, is_serving: bool, previous: PreviousView | None) -> Steps[ReplicaView]:
        """Index the current records anew, so that no array has a trace of an erased one, and share the result."""
        loader = self._loader
        snapshots = loader.snapshots
        view = yield from loader.create_view(*(yield from self._read_records(previous)), clock())
        # Every empty log continues from START_POSITION, so such a snapshot would match any database.
        if not snapshots or not is_serving or not view.is_large or view.position == START_POSITION:
            return view
        generation = view.manifest.name
        if mapped_view := (yield from self._map_view(snapshots, generation, clock())):  # another process was faster
            return mapped_view
        view = yield from loader.load_artifacts(view, self._shared_artifacts, is_serving)
        if previous is not None:
            build_used_tables(view, previous.view, clock())
        if not view.counters.popularity_tables:
            profile_tables = [(view.profile.half_life, False), (view.profile.long_half_life, False)]
            view.counters.preload_tables([*profile_tables, *self._common_tables], clock())
            view.counters.extend_top_k(view.counters.popularity_tables[profile_tables[0]], 0)
        path = self._get_path(snapshots, generation)
        if snapshots.write_file(path, get_sequence_number(view.position), view, view.catalogue.records):
            return (yield from self._map_view(snapshots, generation, clock())) or view
        return view

    def _read_records(self, previous: PreviousView | None) -> Steps[tuple[list[bytes], bytes]]:
        """Return every record and their log position. With `previous`, only the changes since are read if possible."""
        store = self._loader.store
        if previous is not None:
            tail = yield from store.log.read_entries(previous.view.position)
            if tail.is_contiguous:
                records = [*filter(None, previous.item_records), *previous.audience_records]
                return merge_records(records, self._loader.parse_changes(tail.entries)), tail.position
        return (yield from store.load_records())

    def _map_view(self, snapshots: SnapshotCache, generation: str, now: float) -> Steps[ReplicaView | None]:
        """Return the snapshot of `generation` with the changes since, or None. An outdated snapshot is deleted."""
        loader = self._loader
        path = self._get_path(snapshots, generation)
        stored: ReplicaView | None = snapshots.map_file(path)
        if stored is None:
            return None
        source = loader.make_artifact_source(stored, is_serving=True)
        for artifact in self._shared_artifacts:
            artifact.attach_value(stored.artifacts[artifact.name], source)
        view = None
        try:
            view = yield from loader.apply_all_logs(stored, now)
        finally:  # if Redis fails, an erasure during the write may go unnoticed
            if view is None or view.catalogue is not stored.catalogue or view.catalogue.is_nearly_full():
                snapshots.delete_file(path)
                view = None
        return view if path.exists() else None  # an erasure in the log has deleted it

    def _get_path(self, snapshots: SnapshotCache, generation: str) -> Path:
        loader = self._loader
        artifacts = sorted(map(repr, self._shared_artifacts))
        weights = [array.tolist() for array in loader.weights]
        return snapshots.get_path(generation, repr((loader.precisions, weights, artifacts)))
