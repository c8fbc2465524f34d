"""The spill store of a Dask cluster. Each worker has an actor that owns its files and serves them to the others.

Dask releases an actor when its client disconnects, so the files outlive neither the worker nor the build.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.metadata import version
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from distributed import get_worker
from numpy.typing import NDArray

from feedloom.builder.executor import WorkerLostError
from feedloom.builder.spill import ArrayRef, SpillFiles, view_bytes

_MAX_REPLY_BYTES = 1 << 22  # bounds the memory of a worker that many others read from
POLL_SECONDS = 1.0  # between checks that the workers are alive
_BYTE = np.dtype(np.uint8)

type _ByteRange = tuple[str, int, int]  # group, offset and length
_local_actors: WeakValueDictionary[str, SpillActor] = WeakValueDictionary()  # by owner


class SpillActor:
    """Its `owner` is random, so that a restarted worker is not mistaken for the one whose files are gone."""

    def __init__(self) -> None:
        self.owner = os.urandom(8).hex()
        self.files = SpillFiles(self.owner, get_worker().local_directory)
        _local_actors[self.owner] = self

    def get_identity(self) -> str:
        return f"{self.owner} {version('feedloom')}"

    def read_ranges(self, owner: str, ranges: Sequence[_ByteRange]) -> bytes:
        if owner != self.owner:
            raise WorkerLostError("a Dask worker was restarted")
        refs = [ArrayRef(owner, group, offset, _BYTE, (length,)) for group, offset, length in ranges]
        return b"".join([array.data for array in self.files.read_arrays(refs)])

    def delete_group(self, group: str) -> None:
        self.files.delete_group(group)

    def close_files(self) -> None:
        self.files.close()


def get_local_files(owner: str) -> SpillFiles:
    """Return the files of the actor `owner`, which was created in this process."""
    if (actor := _local_actors.get(owner)) is None:
        raise WorkerLostError("a Dask worker was restarted")
    return actor.files


class ClusterStore:
    """A `SpillStore` that writes to the files of `local_owner`, which only a worker has, and reads any worker's."""

    def __init__(self, actors: Mapping[str, Any], check_workers: Callable[[], None], local_owner: str = "") -> None:
        """`actors` has a handle for each owner. `check_workers` raises WorkerLostError if one has stopped."""
        self._actors = actors
        self._check_workers = check_workers
        self._local_owner = local_owner

    def write_array(self, group: str, array: NDArray[Any]) -> ArrayRef:
        return get_local_files(self._local_owner).write_array(group, array)

    def read_arrays(self, refs: Sequence[ArrayRef]) -> list[NDArray[Any]]:
        arrays: dict[int, NDArray[Any]] = {}
        for owner in dict.fromkeys(ref.owner for ref in refs):
            own_refs = {i: ref for i, ref in enumerate(refs) if ref.owner == owner}
            read = get_local_files(owner).read_arrays if owner == self._local_owner else self._read_remote_arrays
            arrays.update(zip(own_refs, read(list(own_refs.values())), strict=True))
        return [arrays[i] for i in range(len(refs))]

    def delete_group(self, group: str) -> None:
        for actor in self._actors.values():
            call_actor(actor, self._check_workers, "delete_group", group)

    def _read_remote_arrays(self, refs: Sequence[ArrayRef]) -> list[NDArray[Any]]:
        owner = refs[0].owner
        arrays = [np.empty(ref.shape, ref.dtype) for ref in refs]
        for ranges, targets in _plan_requests(refs, arrays):
            reply = memoryview(call_actor(self._actors[owner], self._check_workers, "read_ranges", owner, ranges))
            for target in targets:
                target[:] = reply[: len(target)]
                reply = reply[len(target) :]
        return arrays


def call_actor(actor: Any, check_workers: Callable[[], None], method: str, *arguments: Any) -> Any:
    """Return the result of the actor's `method`. Dask alone would retry the connection to a dead worker for long."""
    try:
        future = getattr(actor, method)(*arguments)
        while True:
            try:
                return future.result(timeout=POLL_SECONDS)
            except TimeoutError:
                if future.done():
                    return future.result()
                check_workers()
    except (OSError, RuntimeError) as error:
        raise WorkerLostError(f"a Dask worker is unreachable ({error})") from error


def _plan_requests(
    refs: Sequence[ArrayRef], arrays: Sequence[NDArray[Any]]
) -> Iterator[tuple[list[_ByteRange], list[memoryview]]]:
    """Yield the byte ranges of each request for `refs`, and the parts of `arrays` that they fill."""
    ranges: list[_ByteRange] = []
    targets: list[memoryview] = []
    byte_count = 0
    for ref, array in zip(refs, arrays, strict=True):
        for start in range(0, array.nbytes, _MAX_REPLY_BYTES):
            target = view_bytes(array)[start : start + _MAX_REPLY_BYTES]
            if byte_count + len(target) > _MAX_REPLY_BYTES:
                yield ranges, targets
                ranges, targets, byte_count = [], [], 0
            ranges.append((ref.group, ref.offset + start, len(target)))
            targets.append(target)
            byte_count += len(target)
    if ranges:
        yield ranges, targets
