"""Generations: a build's counts, artifacts and manifest, written under a new name and then published atomically."""

import json
import os
import time
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from itertools import batched
from typing import Any

import numpy as np

from feedloom.errors import StorageError
from feedloom.kernels.arrays import unpack_int64
from feedloom.kernels.types import Words
from feedloom.storage.array_encoding import Arrays, decode_arrays, encode_arrays
from feedloom.storage.backoff import Backoff
from feedloom.storage.change_log import START_POSITION, ChangeLog, LogReadResult, get_sequence_number
from feedloom.storage.documents import get_outbox
from feedloom.storage.keys import PARTITION_COUNT, Keyspace
from feedloom.storage.steps import CommandBatch, ErrorTolerantBatch, Script, Steps, Wait, gather_steps, start_thread

SHARDS = 16  # hashes for each generation
NEIGHBOUR_DTYPE = np.dtype([("key", "<i8"), ("score", "<f4")])  # a list is an array of these, by descending score
LEASE_TTL_SECONDS = 8.0  # seconds without a renewal after which another builder may take over
_PREVIOUS_GENERATION_TTL_SECONDS = 60  # for requests that began on it
_COUNT_ROWS_PER_CHUNK = 1 << 15
_LIST_BATCH_SIZE = 4096
_COUNTS_PREFIX = "popularity"
_LEASE_BACKOFF = Backoff(initial_seconds=0.01, max_seconds=0.05)
_LEASE_SCRIPT = Script("lease")


@dataclass(frozen=True)
class GenerationManifest:
    """The field names are stored, as JSON keys."""

    name: str = ""  # empty before the first build
    built: float = 0.0  # by the engine's clock
    # The outbox positions up to which the counts are complete.
    offsets: list[str] = field(default_factory=lambda: [START_POSITION.decode()] * PARTITION_COUNT)
    chunks: int = 0  # of the counts
    count_columns: int = 5  # of each of those chunks; a sixth holds event values
    profile: dict[str, float] = field(default_factory=dict)
    neighbours: dict[str, int] = field(default_factory=dict)  # the total list length of each neighbour artifact
    array_chunks: dict[str, int] = field(default_factory=dict)  # the chunk count of each other artifact
    # For arrays that logs continue, the positions in those logs up to which they are complete.
    log_offsets: dict[str, list[str]] = field(default_factory=dict)
    artifact_errors: dict[str, str] = field(default_factory=dict)  # why each declared artifact that is absent is so
    missing_code: list[str] = field(default_factory=list)  # those of them whose class the builder lacked
    settings: dict[str, Any] = field(default_factory=dict)  # a serialised BuildSettings; empty if 0.2.1 built it
    catalogue_position: str = START_POSITION.decode()  # the head of the catalogue's log when the build began
    next_event_time: float | None = None  # of the earliest event dated after `built`, which the artifacts exclude
    sequence_number: int = 0  # builds since the latest one that followed a generation without counts


def parse_known_fields[T](cls: type[T], values: Mapping[str, Any]) -> T:
    """Construct the dataclass `cls` from `values`, ignoring unknown keys, which a later version may have written."""
    names = {definition.name for definition in fields(cls)}  # type: ignore[arg-type]
    return cls(**{name: value for name, value in values.items() if name in names})


class GenerationReader:
    """Reads the published generation."""

    def __init__(self, keys: Keyspace) -> None:
        self.keys = keys
        self.registry_key = keys.shared_prefix + "generations"  # a set of the generations that may have keys
        self._lease_key = keys.shared_prefix + "builder"

    def get_shard_key(self, generation: str, number: int) -> str:
        """Return the key of the generation's hash for `number`, which is a chunk index or a seed's key."""
        return f"{self.keys.partition_prefixes[number % SHARDS]}build:{generation}"

    def read_manifest(self) -> Steps[GenerationManifest]:
        """Return the published manifest, or an empty one if there is none."""
        (name,) = yield [("GET", self.keys.generation_key)]
        if not name:
            return GenerationManifest()
        (text,) = yield [("HGET", self.get_shard_key(name.decode(), 0), "manifest")]
        if not text:
            return GenerationManifest(name=name.decode())
        return parse_known_fields(GenerationManifest, json.loads(text))

    def is_building(self) -> Steps[bool]:
        (holder,) = yield [("GET", self._lease_key)]
        return holder is not None

    def read_counts(self, manifest: GenerationManifest) -> Steps[Words]:
        """Return the columns of `index.contributions.Contributions`, with shape (5 or 6, row count)."""
        chunks = yield from self._read_chunks(manifest.name, _COUNTS_PREFIX, manifest.chunks)
        blocks = [unpack_int64(zlib.decompress(chunk)).reshape(manifest.count_columns, -1) for chunk in chunks if chunk]
        return np.concatenate([np.empty((manifest.count_columns, 0), np.int64), *blocks], axis=1)

    def read_array_chunks(self, manifest: GenerationManifest, artifact: str) -> Steps[list[bytes]]:
        """Return the input of `decode_arrays` for `artifact`."""
        return self._read_chunks(manifest.name, _get_array_prefix(artifact), manifest.array_chunks[artifact])

    def read_logged_arrays(
        self, name: str, logs: Sequence[ChangeLog]
    ) -> Steps[tuple[Arrays | None, list[bytes], list[LogReadResult]]]:
        """Return the published arrays `name` or None, their offsets in `logs`, and the entries after those."""
        manifest = yield from self.read_manifest()
        while True:
            offsets = [offset.encode() for offset in manifest.log_offsets.get(name, ())] or [START_POSITION] * len(logs)
            chunks, *tails = yield from gather_steps(
                self._read_chunks(manifest.name, _get_array_prefix(name), manifest.array_chunks.get(name, 0)),
                *(log.read_entries(offset) for log, offset in zip(logs, offsets, strict=True)),
            )
            if not all(tail.is_contiguous for tail in tails):
                latest_manifest = yield from self.read_manifest()
                if latest_manifest.name != manifest.name:  # a build has trimmed the logs meanwhile
                    manifest = latest_manifest
                    continue
            return decode_arrays(chunks) if chunks and all(chunks) else None, offsets, tails

    def read_lists(self, generation: str, artifact: str, keys: Sequence[int]) -> Steps[list[bytes]]:
        """Return the packed neighbour list of each key, which is empty if it has none."""
        indices_by_shard: dict[int, list[int]] = {}
        for i, key in enumerate(keys):
            indices_by_shard.setdefault(key % SHARDS, []).append(i)
        replies = yield [
            ("HMGET", self.get_shard_key(generation, shard), *[_get_list_field(artifact, keys[i]) for i in indices])
            for shard, indices in indices_by_shard.items()
        ]
        lists = [b""] * len(keys)
        for indices, reply in zip(indices_by_shard.values(), replies, strict=True):
            for i, packed in zip(indices, reply, strict=True):
                lists[i] = packed or b""
        return lists

    def _read_chunks(self, generation: str, prefix: str, chunk_count: int) -> Steps[list[bytes]]:
        """Return the chunks in order. One that Redis lacks is empty."""
        chunks = []
        for indices in batched(range(chunk_count), SHARDS):
            replies = yield [("HGET", self.get_shard_key(generation, i), f"{prefix}:{i}") for i in indices]
            chunks += [reply or b"" for reply in replies]
        return chunks


class GenerationWriter(GenerationReader):
    """Writes a new generation, under a lease that excludes other builders."""

    def __init__(self, keys: Keyspace, name: str | None = None) -> None:
        """With a `name`, it adds to the generation of a writer in another process, and shares that one's lease."""
        super().__init__(keys)
        self.name = name or os.urandom(6).hex()
        self.neighbour_counts: dict[str, int] = {}  # for the manifest's `neighbours`
        self.array_chunk_counts: dict[str, int] = {}  # for its `array_chunks`
        self._renewal_time = 0.0
        self._is_published = False

    def acquire_lease(self, wait: bool) -> Steps[bool]:
        """Acquire the lease. Returns False if another builder holds it and `wait` is false."""
        retry_count = 0
        while not (yield from self._run_lease_script("take")):
            if not wait:
                return False
            yield Wait(futures=(), seconds=_LEASE_BACKOFF.get_delay(retry_count))
            retry_count += 1
        return True

    def release_lease(self) -> Steps[None]:
        """Release the lease, and delete this generation unless it was published."""
        if not self._is_published:
            yield from self._delete_generations([self.name])
        yield from self._run_lease_script("release")

    def delete_orphans(self) -> Steps[None]:
        """Delete the output of crashed builders. A generation with a TTL was published, and may still have readers."""
        _, current, registered = yield from _send_writes(
            [("SADD", self.registry_key, self.name), ("GET", self.keys.generation_key), ("SMEMBERS", self.registry_key)]
        )
        names = [name.decode() for name in registered if name not in (current, self.name.encode())]
        ttls = yield [("TTL", self.get_shard_key(name, 0)) for name in names]
        yield from self._require_lease("renew")  # proves that none of `names` belongs to a later builder
        yield from self._delete_generations([name for name, ttl in zip(names, ttls, strict=True) if ttl < 0])

    def renew_lease(self) -> Steps[None]:
        if time.monotonic() - self._renewal_time > LEASE_TTL_SECONDS / 8:
            yield from self._require_lease("renew")

    def compute[T](self, function: Callable[..., T], *arguments: Any) -> Steps[T]:
        """Return `function(*arguments)`, which runs on another thread while this one renews the lease."""
        future = start_thread(function, *arguments)
        while not future.done():
            yield Wait(futures=[future], seconds=1.0)
            yield from self.renew_lease()
        return future.result()

    def write_lists(self, artifact: str, lists: Iterable[tuple[int, bytes]]) -> Steps[int]:
        """Store (key, packed neighbour list) pairs, and return the total length of the lists."""
        byte_count = 0
        for batch in batched(lists, _LIST_BATCH_SIZE):
            fields_by_shard: dict[int, list[bytes]] = {}
            for key, packed in batch:
                fields_by_shard.setdefault(key % SHARDS, []).extend((_get_list_field(artifact, key), packed))
                byte_count += len(packed)
            yield from _send_writes(
                [("HSET", self.get_shard_key(self.name, shard), *pairs) for shard, pairs in fields_by_shard.items()]
            )
            yield from self.renew_lease()
        return byte_count // NEIGHBOUR_DTYPE.itemsize

    def write_arrays(self, artifact: str, arrays: Arrays) -> Steps[None]:
        chunks = yield from self.compute(encode_arrays, arrays)
        yield from self._write_chunks(_get_array_prefix(artifact), chunks)
        self.array_chunk_counts[artifact] = len(chunks)

    def write_counts(self, counts: Words, first_chunk: int) -> Steps[None]:
        """Store `counts`, with shape (5 or 6, row count), as `count_chunks(row count)` chunks from `first_chunk` on."""
        starts = range(0, counts.shape[1], _COUNT_ROWS_PER_CHUNK)
        chunks = (zlib.compress(counts[:, start : start + _COUNT_ROWS_PER_CHUNK].tobytes(), 1) for start in starts)
        yield from self._write_chunks(_COUNTS_PREFIX, chunks, first_chunk)

    def publish(self, manifest: GenerationManifest) -> Steps[None]:
        """Make this generation current, then delete the generations and outbox entries that it replaces."""
        _, previous, registered = yield from _send_writes(
            [
                ("HSET", self.get_shard_key(self.name, 0), "manifest", json.dumps(asdict(manifest))),
                ("GET", self.keys.generation_key),
                ("SMEMBERS", self.registry_key),
            ]
        )
        try:
            yield from self._require_lease("publish")
        except StorageError:  # the command may have succeeded, and been resent after another builder took over
            self._is_published = (yield [("GET", self.keys.generation_key)]) == [self.name.encode()]
            raise
        self._is_published = True
        previous_keys = [self.get_shard_key(previous.decode(), shard) for shard in range(SHARDS)] if previous else []
        yield [("EXPIRE", key, _PREVIOUS_GENERATION_TTL_SECONDS) for key in previous_keys]
        trims = [
            get_outbox(self.keys, partition).trim_entries(b"%d" % (get_sequence_number(offset.encode()) + 1))
            for partition, offset in enumerate(manifest.offsets)
            if offset.encode() != START_POSITION
        ]
        yield from gather_steps(*trims)
        obsolete = [name.decode() for name in registered if name not in (previous, self.name.encode())]
        yield from self._delete_generations(obsolete)

    def _write_chunks(self, prefix: str, chunks: Iterable[bytes], first_chunk: int = 0) -> Steps[None]:
        for i, chunk in enumerate(chunks, first_chunk):
            yield from _send_writes([("HSET", self.get_shard_key(self.name, i), f"{prefix}:{i}", chunk)])
            yield from self.renew_lease()

    def _run_lease_script(self, action: str) -> Steps[bool]:
        """Run an action of lease.lua, and return whether this builder held the lease."""
        self._renewal_time = time.monotonic()
        keys = [self._lease_key, self.keys.shared_prefix + "last-builder", self.keys.generation_key]
        (is_held,) = yield from _send_writes([_LEASE_SCRIPT(keys, [self.name, int(LEASE_TTL_SECONDS * 1000), action])])
        return bool(is_held)

    def _require_lease(self, action: str) -> Steps[None]:
        if not (yield from self._run_lease_script(action)):
            raise StorageError(
                f"the build lost its lease {self._lease_key!r}: another builder took over, or Redis lost this build's "
                "data; run the build again"
            )

    def _delete_generations(self, names: list[str]) -> Steps[None]:
        yield [("UNLINK", self.get_shard_key(name, shard)) for name in names for shard in range(SHARDS)]
        yield [("SREM", self.registry_key, name) for name in names]


def count_chunks(row_count: int) -> int:
    """Return the number of chunks that `write_counts` stores `row_count` rows in."""
    return -(-row_count // _COUNT_ROWS_PER_CHUNK)


def _send_writes(batch: CommandBatch) -> Steps[list[Any]]:
    """Return the replies. An error reply is raised inside the build, so that one which filled Redis can clean up."""
    replies: list[Any] = yield ErrorTolerantBatch(batch)
    for reply in replies:
        if isinstance(reply, Exception):
            raise StorageError(f"Redis refused a write of the build: {reply}") from reply
    return replies


def _get_list_field(artifact: str, key: int) -> bytes:
    return key.to_bytes(8, "little", signed=True) + artifact.encode()


def _get_array_prefix(artifact: str) -> str:
    return f"artifact:{artifact}"
