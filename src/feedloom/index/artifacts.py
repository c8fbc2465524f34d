"""The serving side of artifacts: what the replica needs in order to load one, or to keep one current."""

import logging
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

from feedloom.index.catalogue import Catalogue
from feedloom.index.counters import EventCounters
from feedloom.storage.generations import GenerationManifest, GenerationReader
from feedloom.storage.keys import Keyspace
from feedloom.storage.steps import Command, Steps
from feedloom.storage.summaries import EventRows
from feedloom.storage.weight_table import (
    EventWeights,
)

_log = logging.getLogger("feedloom")


class ArtifactSource(NamedTuple):
    """The generation that an artifact is read from, and the process state that it is loaded into."""

    reader: GenerationReader
    manifest: GenerationManifest
    catalogue: Catalogue
    counters: EventCounters
    is_serving: bool  # whether the process serves pages, so that prefetching is worthwhile
    is_embedded: bool  # whether Redis runs inside the process


class LiveReplica(Protocol):
    """An in-memory copy of data that changes between builds. A request checks its version in the first round trip."""

    @property
    def value(self) -> Any:
        """The result of `context.get_artifact`."""

    @property
    def version_command(self) -> Command:
        """The Redis command that reads the current version."""

    def is_current(self, version: Any) -> bool:
        """Return whether `value` is at `version`, the reply to `version_command`."""

    def refresh(self) -> Steps[None]:
        """Apply to `value` every change that was written before this call."""


class EventIndex:
    """The base class of a loaded value that follows the outboxes, from the generation's offsets on, as counters do."""

    def apply_deltas(self, deltas: EventRows, weights: EventWeights) -> None:
        """Apply the summaries `deltas`, which have each user's in the order of writing. Their items have rows."""
        raise NotImplementedError


class ArtifactLoader(Protocol):
    """The part of `builder.artifact.Artifact` that the replica calls."""

    @property
    def name(self) -> str: ...

    @property
    def is_shared(self) -> bool: ...

    def read(self, source: ArtifactSource) -> Steps[Any]: ...

    def attach_value(self, value: Any, source: ArtifactSource) -> None: ...

    def create_live_replica(self, keys: Keyspace) -> LiveReplica | None: ...


class ArtifactLoadError(Exception):
    """Stored arrays are incomplete, or a loader raised. It disables one artifact for one generation."""


def read_artifacts(loaders: Iterable[ArtifactLoader], source: ArtifactSource) -> Steps[dict[str, Any]]:
    """Return the loaded value of each artifact by name. The value of one that fails to load is None."""
    values: dict[str, Any] = {}
    for loader in loaders:
        if error := source.manifest.artifact_errors.get(loader.name):
            _log.error("Generation %s lacks the artifact %r: %s.", source.manifest.name, loader.name, error)
        try:
            values[loader.name] = yield from loader.read(source)
        except ArtifactLoadError:
            values[loader.name] = None
            _log.exception("The artifact %r failed to load; its value is None until the next build.", loader.name)
    return values
