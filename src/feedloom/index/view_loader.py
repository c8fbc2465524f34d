"""Builds a `ReplicaView` from Redis, and applies log entries to one. Callers ensure that a view has one writer."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from feedloom.index.artifacts import ArtifactLoader, ArtifactSource, EventIndex, read_artifacts
from feedloom.index.catalogue import Catalogue
from feedloom.index.contributions import compute_contributions, override_weights, parse_count_columns
from feedloom.index.count_table import CountTable
from feedloom.index.counters import EventCounters
from feedloom.index.key_index import CapacityError
from feedloom.index.profile import DatasetProfile
from feedloom.index.snapshot_cache import SnapshotCache
from feedloom.index.view import ReplicaView
from feedloom.kernels.arrays import unpack_int64
from feedloom.kernels.types import NO_KEYS, Keys, Rows
from feedloom.storage.catalogue import CatalogueStore
from feedloom.storage.change_log import LogReadResult, get_sequence_number
from feedloom.storage.documents import get_outbox
from feedloom.storage.generations import GenerationManifest, GenerationReader, parse_known_fields
from feedloom.storage.item_records import ERASED, get_flags, split_records
from feedloom.storage.keys import PARTITION_COUNT, Keyspace
from feedloom.storage.steps import OFFLOAD_TO_THREAD, Steps, gather_steps
from feedloom.storage.summaries import EventRows
from feedloom.storage.weight_table import EventWeights


class ViewLoader:
    """`artifacts` are those that builds store. Applying an erasure deletes the `snapshots` that precede it."""

    def __init__(
        self,
        keys: Keyspace,
        precisions: range,
        weights: EventWeights,
        artifacts: Sequence[ArtifactLoader],
        is_embedded: bool,
        snapshots: SnapshotCache | None,
    ) -> None:
        self.precisions = precisions
        self.weights = weights
        self.artifacts = artifacts
        self.snapshots = snapshots
        self.store = CatalogueStore(keys)
        self.generations = GenerationReader(keys)
        self.outboxes = [get_outbox(keys, partition) for partition in range(PARTITION_COUNT)]
        self._is_embedded = is_embedded
        self._delta_weights = GenerationManifest(), weights  # the cache of `_get_delta_weights`

    def create_view(self, records: Sequence[bytes], position: bytes, now: float) -> Steps[ReplicaView]:
        """Return a view without artifacts of the published generation, and of `records`, which are at `position`."""
        catalogue = Catalogue(records, self.precisions)
        view = ReplicaView(
            catalogue=catalogue,
            counters=EventCounters(catalogue, self.weights, []),
            manifest=GenerationManifest(),
            profile=DatasetProfile(),
            position=position,
            offsets=[],
            artifacts={},
        )
        view = yield from self.load_counters(view, now)
        if view.catalogue.is_nearly_full():  # of counted items that have no record
            view = yield from self._enlarge_catalogue(view, [], NO_KEYS)
        return view

    def load_counters(self, view: ReplicaView, now: float) -> Steps[ReplicaView]:
        """Return `view` with the published generation's manifest, profile and counts, and the events since."""
        yield OFFLOAD_TO_THREAD
        manifest = yield from self.generations.read_manifest()
        offsets = [offset.encode() for offset in manifest.offsets]
        reads = [log.read_entries(offset) for log, offset in zip(self.outboxes, offsets, strict=True)]
        columns, *tails = yield from gather_steps(self.generations.read_counts(manifest), *reads)
        contributions = parse_count_columns(columns)
        previous = view
        view, rows = yield from self._assign_rows(view, contributions.keys)
        counters = EventCounters(view.catalogue, self.weights, [CountTable(rows, *contributions[1:])])
        profile = parse_known_fields(DatasetProfile, manifest.profile)
        view = replace(view, counters=counters, manifest=manifest, profile=profile, offsets=offsets, artifacts={})
        view = yield from self.apply_outbox_tails(view, range(PARTITION_COUNT), tails, now)
        build_used_tables(view, previous, now)
        return view

    def read_generation_name(self) -> Steps[str]:
        """Return the name of the published generation, or "" if there is none."""
        (name,) = yield [("GET", self.generations.keys.generation_key)]
        return name.decode() if name else ""

    def has_all_artifacts(self, view: ReplicaView) -> bool:
        return len(view.artifacts) == len(self.artifacts)

    def load_artifacts(
        self, view: ReplicaView, artifacts: Iterable[ArtifactLoader], is_serving: bool
    ) -> Steps[ReplicaView]:
        """Return `view` with those of `artifacts` that it lacks."""
        missing = [artifact for artifact in artifacts if artifact.name not in view.artifacts]
        if not missing:
            return view
        yield OFFLOAD_TO_THREAD
        values = yield from read_artifacts(missing, self.make_artifact_source(view, is_serving))
        if event_indexes := [value for value in values.values() if isinstance(value, EventIndex)]:
            deltas = yield from self._read_counted_deltas(view)
            for index in event_indexes:
                index.apply_deltas(deltas, self._get_delta_weights(view))
        return replace(view, artifacts={**view.artifacts, **values})

    def make_artifact_source(self, view: ReplicaView, is_serving: bool) -> ArtifactSource:
        return ArtifactSource(
            reader=self.generations,
            manifest=view.manifest,
            catalogue=view.catalogue,
            counters=view.counters,
            is_serving=is_serving,
            is_embedded=self._is_embedded,
        )

    def apply_all_logs(self, view: ReplicaView, now: float) -> Steps[ReplicaView | None]:
        """Return `view` at the heads of the logs, or None if one of them does not continue from its position."""
        reads = [log.read_entries(offset) for log, offset in zip(self.outboxes, view.offsets, strict=True)]
        catalogue_tail, *tails = yield from gather_steps(self.store.log.read_entries(view.position), *reads)
        if not all(tail.is_contiguous for tail in (catalogue_tail, *tails)):
            return None
        if catalogue_tail.entries:
            view = yield from self.apply_catalogue_tail(view, catalogue_tail)
        return (yield from self.apply_outbox_tails(view, range(PARTITION_COUNT), tails, now))

    def apply_catalogue_tail(self, view: ReplicaView, tail: LogReadResult) -> Steps[ReplicaView]:
        changes = self.parse_changes(tail.entries)
        try:
            apply_changes(view, changes)
        except CapacityError:
            view = yield from self._enlarge_catalogue(view, changes, NO_KEYS)
        return replace(view, position=tail.position)

    def parse_changes(self, entries: Iterable[tuple[bytes, bytes]]) -> list[bytes]:
        """Return the records in the catalogue's log `entries`, and delete the snapshots that precede an erasure."""
        changes = []
        erasure_position = None
        for position, payload in entries:
            records = split_records(payload)
            changes += records
            if any(get_flags(record) & ERASED for record in records):
                erasure_position = position
        if erasure_position and self.snapshots:
            self.snapshots.delete_older_files(get_sequence_number(erasure_position))
        return changes

    def apply_outbox_tails(
        self, view: ReplicaView, partitions: Sequence[int], tails: list[LogReadResult], now: float
    ) -> Steps[ReplicaView]:
        if not tails:
            return view
        deltas = unpack_int64(b"".join([payload for tail in tails for _, payload in tail.entries])).reshape(-1, 3)
        weights = self._get_delta_weights(view)
        contributions = compute_contributions(deltas, weights, view.manifest.built, now)
        view, rows = yield from self._assign_rows(view, contributions.keys)
        offsets = view.offsets.copy()
        for partition, tail in zip(partitions, tails, strict=True):
            offsets[partition] = tail.position
        view.counters.add_entries(CountTable(rows, *contributions[1:]), now)
        for value in view.artifacts.values():
            if isinstance(value, EventIndex):
                value.apply_deltas(deltas, weights)
        return replace(view, offsets=offsets)

    def _read_counted_deltas(self, view: ReplicaView) -> Steps[EventRows]:
        """Return the deltas between the generation's offsets and those of `view`, which its counters already have."""
        starts = [offset.encode() for offset in view.manifest.offsets]
        partitions = view.find_changed_outboxes(starts)
        tails = yield from gather_steps(*[self.outboxes[i].read_entries(starts[i]) for i in partitions])
        payloads = [
            payload
            for partition, tail in zip(partitions, tails, strict=True)
            for position, payload in tail.entries
            if get_sequence_number(position) <= get_sequence_number(view.offsets[partition])
        ]
        return unpack_int64(b"".join(payloads)).reshape(-1, 3)

    def _get_delta_weights(self, view: ReplicaView) -> EventWeights:
        manifest, weights = self._delta_weights  # read once, because a background load has another manifest
        if manifest is not view.manifest:
            weights = override_weights(self.weights, view.manifest.settings.get("event_weights", {}))
            self._delta_weights = view.manifest, weights
        return weights

    def _assign_rows(self, view: ReplicaView, keys: Keys) -> Steps[tuple[ReplicaView, Rows]]:
        """Return a row for each key. An item may be counted before its record arrives, so unknown keys get one too."""
        try:
            return view, view.catalogue.row_index.add(keys)
        except CapacityError:
            view = yield from self._enlarge_catalogue(view, [], keys)
            return view, view.catalogue.row_index.add(keys)

    def _enlarge_catalogue(self, view: ReplicaView, changes: list[bytes], new_keys: Keys) -> Steps[ReplicaView]:
        """Return a view of a larger catalogue. Groups are renumbered, so its artifacts must be loaded again."""
        yield OFFLOAD_TO_THREAD
        catalogue = view.catalogue.copy_with_capacity(changes, new_keys)
        counters = EventCounters(catalogue, self.weights, view.counters.get_count_tables())
        return replace(view, catalogue=catalogue, counters=counters, artifacts={})


def apply_changes(view: ReplicaView, records: list[bytes]) -> None:
    """Apply changed catalogue `records` to the view's catalogue and counters. Raises CapacityError."""
    view.catalogue.apply_changes(records)
    view.counters.update_authors(unpack_int64(b"".join([record[:8] for record in records])))


def build_used_tables(view: ReplicaView, previous: ReplicaView, now: float) -> None:
    """Give `view` the popularity tables that requests have used in `previous`, with the half-lives of its profile."""
    half_lives = {
        previous.profile.long_half_life: view.profile.long_half_life,
        previous.profile.half_life: view.profile.half_life,
    }
    for half_life, unique_users, is_configured in previous.counters.list_cached_tables():
        table = view.counters.get_popularity_table(
            half_lives.get(half_life, half_life), now, unique_users, is_configured
        )
        previous_table = previous.counters.popularity_tables.get((half_life, unique_users))
        if previous_table and (k := len(previous_table.top_k_cache.rows)) > len(table.top_k_cache.rows):
            view.counters.extend_top_k(table, k)
