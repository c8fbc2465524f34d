"""The read model that one request sees."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from feedloom.index.catalogue import Catalogue
from feedloom.index.counters import EventCounters
from feedloom.index.profile import DatasetProfile
from feedloom.storage.change_log import START_POSITION
from feedloom.storage.generations import GenerationManifest

# A view below both sizes loads in about 0.1 s, so it gets no snapshot, and a request loads its generations.
MIN_LARGE_ROW_COUNT = 10_000
_MIN_LARGE_CHUNK_COUNT = 16  # of its generation's counts


@dataclass(frozen=True, kw_only=True)
class ReplicaView:
    """What one request reads. Its parts agree on row numbers, and stay usable after a newer view replaces it."""

    catalogue: Catalogue
    counters: EventCounters
    manifest: GenerationManifest
    profile: DatasetProfile
    position: bytes  # in the catalogue's change log
    offsets: list[bytes]  # in each outbox
    artifacts: Mapping[str, Any]  # loaded values by name; incomplete only during a refresh that has to load them

    @property
    def is_large(self) -> bool:
        return len(self.catalogue.row_index) >= MIN_LARGE_ROW_COUNT or self.manifest.chunks >= _MIN_LARGE_CHUNK_COUNT

    def find_changed_outboxes(self, heads: list[Any]) -> list[int]:
        """Return the partitions whose entry of `heads`, a position or None, is not this view's offset."""
        offsets = self.offsets
        return [partition for partition, head in enumerate(heads) if (head or START_POSITION) != offsets[partition]]
