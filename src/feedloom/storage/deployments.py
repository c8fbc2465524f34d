"""Deployed configurations: immutable bundles, and a bounded history of them that changes by compare-and-set.

A bundle is written with an expiry, which the commit removes, so an interrupted deployment leaves nothing for long.
"""

import json
import os
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace

from feedloom.config.bundle import ConfigBundle
from feedloom.errors import StorageError
from feedloom.storage.backoff import ConflictBackoff
from feedloom.storage.keys import Keyspace
from feedloom.storage.steps import Command, ErrorTolerantBatch, Script, Steps, parse_map_reply

MAX_HISTORY_LENGTH = 10
REJECTION_TTL_SECONDS = 180  # a process repeats its report while the cause lasts
_CHUNK_BYTES = 512 << 10
_UNCOMMITTED_TTL_SECONDS = 3600
_DROPPED_TTL_SECONDS = 60  # for the processes that are reading it
_MAX_TOKEN_COUNT = 64
_COMMIT = Script("commit_deployments")


@dataclass(frozen=True)
class Deployment:
    """One stored configuration. `version` is the `Page.config_version` of the pages that it makes."""

    version: str
    time: float  # Unix seconds
    name: str  # of its bundle's key; unique, even if the same configuration is deployed again


@dataclass(frozen=True)
class DeploymentHistory:
    deployments: list[Deployment] = field(default_factory=list)  # oldest first; the last is in force
    is_truncated: bool = False  # whether older ones were dropped
    tokens: list[str] = field(default_factory=list)  # of the latest commits, to recognise one that was resent

    @property
    def current(self) -> Deployment | None:
        return self.deployments[-1] if self.deployments else None

    def append(self, deployment: Deployment) -> DeploymentHistory:
        """Return a history in which `deployment` is in force."""
        return replace(
            self,
            deployments=[*self.deployments, deployment][-MAX_HISTORY_LENGTH:],
            is_truncated=self.is_truncated or len(self.deployments) == MAX_HISTORY_LENGTH,
        )


class DeploymentStore:
    def __init__(self, keys: Keyspace) -> None:
        self._current_key = keys.shared_prefix + "deployment"
        self._history_key = self._current_key + ":history"
        self.version_command: Command = ("GET", self._current_key)  # its reply is the current deployment's name

    def list_keys(self) -> Steps[list[str]]:
        """Return the keys of the history and of its bundles."""
        history = yield from self.read_history()
        return [
            self._current_key,
            self._history_key,
            *(self._get_bundle_key(entry.name) for entry in history.deployments),
        ]

    def read_history(self) -> Steps[DeploymentHistory]:
        (encoded,) = yield [("GET", self._history_key)]
        return _decode_history(encoded)

    def update_history(self, change: Callable[[DeploymentHistory], DeploymentHistory]) -> Steps[DeploymentHistory]:
        """Apply `change` atomically and exactly once, and return its result. After a conflict it runs again."""
        token = os.urandom(8).hex()
        backoff = ConflictBackoff()
        new = DeploymentHistory()
        while True:
            (encoded,) = yield [("GET", self._history_key)]
            old = _decode_history(encoded)
            if token in old.tokens:  # the commit succeeded, but its reply was lost
                return new
            new = change(old)
            if new == old:
                return new
            new = replace(new, tokens=[*old.tokens, token][-_MAX_TOKEN_COUNT:])
            added = [self._get_bundle_key(entry.name) for entry in new.deployments if entry not in old.deployments]
            dropped = [self._get_bundle_key(entry.name) for entry in old.deployments if entry not in new.deployments]
            current_name = new.current.name if new.current else ""
            arguments = encoded or "", json.dumps(asdict(new)), current_name, len(added), _DROPPED_TTL_SECONDS
            (status,) = yield [_COMMIT([self._history_key, self._current_key, *added, *dropped], arguments)]
            if status > 0:
                return new
            if status < 0:
                raise StorageError("the uploaded configuration expired before it was committed; retry the call")
            yield backoff.record_conflict(self._history_key)

    def write_bundle(self, packed: bytes) -> Steps[str]:
        """Store a packed `ConfigBundle` until `update_history` adds it, and return its name."""
        name = os.urandom(8).hex()
        key = self._get_bundle_key(name)
        for index, start in enumerate(range(0, len(packed), _CHUNK_BYTES)):
            yield [("HSET", key, index, packed[start : start + _CHUNK_BYTES])]
            yield [("EXPIRE", key, _UNCOMMITTED_TTL_SECONDS)]
        return name

    def delete_bundle(self, name: str) -> Steps[None]:
        """Delete a bundle that was never added to the history."""
        yield [("UNLINK", self._get_bundle_key(name))]

    def read_bundle(self, deployment: Deployment) -> Steps[ConfigBundle]:
        """Raises ConfigError if the bundle's key is gone or incomplete."""
        chunks: list[bytes] = []
        while not chunks or len(chunks[-1]) == _CHUNK_BYTES:
            (chunk,) = yield [("HGET", self._get_bundle_key(deployment.name), len(chunks))]
            chunks.append(chunk or b"")
        return ConfigBundle.unpack(b"".join(chunks))

    def report_rejection(self, deployment: Deployment, host: str, reason: str | None) -> Steps[None]:
        """Record why `host` cannot load `deployment`, or with None that it now can. A read-only client skips this."""
        key = f"{self._current_key}:rejections:{deployment.name}"
        if reason is None:
            yield ErrorTolerantBatch([("HDEL", key, host)])
        else:
            yield ErrorTolerantBatch([("HSET", key, host, json.dumps([time.time(), reason[:2000]]))])
            yield ErrorTolerantBatch([("EXPIRE", key, REJECTION_TTL_SECONDS)])

    def read_rejections(self, deployment: Deployment) -> Steps[dict[str, str]]:
        """Return the reason of each host that recently failed to load `deployment`."""
        (reply,) = yield [("HGETALL", f"{self._current_key}:rejections:{deployment.name}")]
        reports = {host.decode(): json.loads(report) for host, report in sorted(parse_map_reply(reply).items())}
        min_time = time.time() - REJECTION_TTL_SECONDS
        return {host: reason for host, (report_time, reason) in reports.items() if report_time > min_time}

    def _get_bundle_key(self, name: str) -> str:
        return f"{self._current_key}:bundle:{name}"


def _decode_history(encoded: bytes | None) -> DeploymentHistory:
    if not encoded:
        return DeploymentHistory()
    fields = json.loads(encoded)
    return DeploymentHistory(
        deployments=[
            Deployment(version=entry["version"], time=entry["time"], name=entry["name"])
            for entry in fields["deployments"]
        ],
        is_truncated=fields["is_truncated"],
        tokens=fields["tokens"],
    )
