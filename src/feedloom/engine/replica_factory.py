"""Creates an engine's replica for a configuration."""

import math

from feedloom.engine.compiled_config import CompiledConfig
from feedloom.index.replica import Replica
from feedloom.index.snapshot_cache import SnapshotCache, find_snapshot_directory
from feedloom.nomination.gravity import GravityNominator
from feedloom.nomination.hybrid_scores import POPULARITY_HALF_LIFE
from feedloom.ranking.model_features.base import HALF_LIVES
from feedloom.storage.keys import Keyspace

# The (half-life, `unique_users`) of the popularity tables that the built-in rankers and nominators read.
_COMMON_TABLES = [
    *((half_life, False) for half_life in HALF_LIVES.values()),
    (GravityNominator.model_fields["half_life"].default, False),
    (POPULARITY_HALF_LIFE, True),
]


class ReplicaFactory:
    """`server_address` is None for a store inside this process, which is never copied to disk."""

    def __init__(self, keys: Keyspace, is_embedded: bool, server_address: str | None) -> None:
        self._keys = keys
        self._is_embedded = is_embedded
        self._loads_in_background = server_address is not None
        self._snapshots = None
        if server_address is not None and (directory := find_snapshot_directory()):
            self._snapshots = SnapshotCache(directory, keys.namespace, server_address)

    def create_replica(self, compiled_config: CompiledConfig, last_serve_time: float = -math.inf) -> Replica:
        return Replica(
            self._keys,
            compiled_config.precisions,
            compiled_config.event_weights,
            compiled_config.artifacts.values(),
            self._is_embedded,
            last_serve_time,
            snapshots=self._snapshots,
            common_tables=_COMMON_TABLES,
            loads_in_background=self._loads_in_background,
        )
