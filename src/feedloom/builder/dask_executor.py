"""Runs the steps of a build on the workers of a Dask cluster, which use Redis and each other's spill files directly."""

import os
import pickle
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import closing, suppress
from functools import partial
from importlib.metadata import version
from inspect import isgeneratorfunction
from typing import Any, NamedTuple

from distributed import Client, KilledWorker, get_client, get_worker

from feedloom.builder.dask_store import POLL_SECONDS, ClusterStore, SpillActor, call_actor, get_local_files
from feedloom.builder.executor import BuildExecutor, Step, StepContext, WorkerLostError
from feedloom.builder.spill import SpillFiles
from feedloom.errors import ConfigError, FeedloomError, StorageError
from feedloom.kernels.memory import release_free_memory
from feedloom.storage.executor import RedisExecutor
from feedloom.storage.generations import GenerationWriter
from feedloom.storage.keys import Keyspace
from feedloom.storage.steps import Steps, Wait, start_thread

CONNECT_TIMEOUT_SECONDS = 10.0
WORKER_TIMEOUT_SECONDS = 60.0  # for the first worker to join
_QUEUED_STEPS_PER_THREAD = 2


class _Session(NamedTuple):
    """What every step of one build needs on a worker."""

    redis_url: str
    namespace: str
    generation: str
    owners: Mapping[str, str]  # of the spill files, by worker address


class _Opaque:
    """A value that Dask neither inspects nor splits into buffers, which it might not align for numba."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_opaque, (pickle.dumps(self.value, pickle.HIGHEST_PROTOCOL),)


def _load_opaque(data: bytes) -> _Opaque:
    return _Opaque(pickle.loads(data))


class DaskExecutor(BuildExecutor):
    """Uses the workers that the scheduler has when the build starts."""

    def __init__(self, scheduler: str, redis_url: str, writer: GenerationWriter) -> None:
        self._client = _connect_client(scheduler)
        self._actor_futures: list[Any] = []
        self._actors: dict[str, Any] = {}
        self._cached_values: dict[int, tuple[object, Any]] = {}  # by id: the value, and its future once it is sent
        try:
            thread_counts = self._wait_for_workers(scheduler)
            self._check_workers = partial(_check_workers, self._client, list(thread_counts))
            owners = self._create_actors(list(thread_counts))
        except BaseException:
            self._client.close()
            raise
        super().__init__(writer, ClusterStore(self._actors, self._check_workers))
        self.parallelism = sum(thread_counts.values())
        self._session = _Session(redis_url, writer.keys.namespace, writer.name, owners)

    def run_steps(
        self, step: Step, inputs: Iterable[Any], *shared: Any, consume: Callable[[Any], object]
    ) -> Steps[None]:
        shared_futures = yield from self._wait_for_call(lambda: [self._send_value(value) for value in shared])
        pending: deque[Any] = deque()
        for value in inputs:
            task = pickle.dumps((self._session, step, value))
            pending.append(
                self._client.submit(
                    _run_step,
                    task,
                    self._actor_futures,
                    shared_futures,
                    key=f"{step.__name__.strip('_')}-{os.urandom(8).hex()}",
                    workers=list(self._session.owners),
                )
            )
            if len(pending) >= _QUEUED_STEPS_PER_THREAD * self.parallelism:
                consume((yield from self._wait_for_call(pending.popleft().result)).value)
        while pending:
            consume((yield from self._wait_for_call(pending.popleft().result)).value)
        self.release_memory()

    def cache_value(self, value: object) -> None:
        self._cached_values[id(value)] = value, None

    def close(self) -> None:
        """A step that is still running stops at its next use of a spill file or of Redis."""
        super().close()
        futures = []
        for actor in self._actors.values():
            with suppress(RuntimeError):  # its worker was lost
                futures.append(actor.close_files())
        for future in futures:
            with suppress(OSError, RuntimeError):  # the files are also closed when the client releases the actor
                future.result(timeout=POLL_SECONDS)
        self._client.close()

    def _wait_for_workers(self, scheduler: str) -> dict[str, int]:
        """Return the number of threads by worker address."""
        try:
            self._client.wait_for_workers(1, timeout=WORKER_TIMEOUT_SECONDS)
        except TimeoutError:
            raise StorageError(
                f"the Dask scheduler {scheduler!r} has had no worker for {WORKER_TIMEOUT_SECONDS:g} s"
            ) from None
        return dict(self._client.nthreads())

    def _create_actors(self, addresses: Sequence[str]) -> dict[str, str]:
        """Return the owner of each worker's spill files."""
        self._actor_futures = [self._client.submit(SpillActor, actor=True, workers=[address]) for address in addresses]
        owners = {}
        for address, future in zip(addresses, self._actor_futures, strict=True):
            while not future.done():
                with suppress(TimeoutError):
                    future.exception(timeout=POLL_SECONDS)
                self._check_workers()
            try:
                with self._client.as_current():
                    actor = future.result()
                    identity = call_actor(actor, self._check_workers, "get_identity")
            except FeedloomError:
                raise
            except Exception as error:
                self._check_workers()
                raise ConfigError(
                    f"the Dask worker {address} cannot run a build ({error!r}); "
                    "install this version of feedloom[dask] on the scheduler and on every worker"
                ) from error
            owners[address], worker_version = identity.split()
            if worker_version != version("feedloom"):
                raise ConfigError(
                    f"the Dask worker {address} has feedloom {worker_version}; the builder has {version('feedloom')}"
                )
            self._actors[owners[address]] = actor
        return owners

    def _send_value(self, value: object) -> Any:
        """Return a future that holds `value` on the workers."""
        _, future = self._cached_values.get(id(value), (None, None))
        if future is None:
            workers = list(self._session.owners)
            (future,) = self._client.scatter([_Opaque(value)], workers=workers, broadcast=True, hash=False)
            if id(value) in self._cached_values:
                self._cached_values[id(value)] = value, future
        return future

    def _wait_for_call[T](self, function: Callable[[], T]) -> Steps[T]:
        """Return `function()`, renewing the lease meanwhile. Raises WorkerLostError as soon as a worker stops."""
        future = start_thread(function)
        while True:
            yield Wait(futures=[future], seconds=POLL_SECONDS)
            yield from self.context.writer.renew_lease()
            if future.done() and future.exception() is None:
                return future.result()
            self._check_workers()
            if future.done():
                try:
                    return future.result()
                except (KilledWorker, CancelledError, OSError) as error:
                    raise WorkerLostError(f"a Dask worker failed ({error!r})") from error


class _WorkerWriter(GenerationWriter):
    """Leaves the lease to the builder, so that it expires if that process stops."""

    def __init__(self, session: _Session, files: SpillFiles) -> None:
        super().__init__(Keyspace(session.namespace), session.generation)
        self._files = files

    def renew_lease(self) -> Steps[None]:
        self._files.check_open()
        yield from ()


def _connect_client(scheduler: str) -> Any:
    try:
        return Client(scheduler, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, RuntimeError) as error:  # the latter for tls:// without certificates
        raise StorageError(f"the Dask scheduler {scheduler!r} is unavailable: {error}") from error


def _check_workers(client: Any, addresses: Iterable[str]) -> None:
    try:
        if client.status != "running":
            raise ConnectionError(f"the client's status is {client.status!r}")
        missing = sorted(set(addresses) - set(client.nthreads()))
    except OSError as error:
        raise StorageError(f"the Dask scheduler is unavailable: {error}") from error
    if missing:
        raise WorkerLostError(f"the Dask worker {missing[0]} stopped")


def _run_step(task: bytes, actors: list[Any], shared: list[_Opaque]) -> _Opaque:
    """Run one step on a worker."""
    release_free_memory()
    session, step, value = pickle.loads(task)
    owner = session.owners[get_worker().address]
    check_workers = partial(_check_workers, get_client(), session.owners)
    store = ClusterStore(dict(zip(session.owners.values(), actors, strict=True)), check_workers, owner)
    writer = _WorkerWriter(session, get_local_files(owner))
    result = step(StepContext(store=store, writer=writer, thread_count=1), value, *[item.value for item in shared])
    if not isgeneratorfunction(step):
        return _Opaque(result)
    # The builder has checked the server's eviction policy.
    with closing(RedisExecutor(session.redis_url, allow_eviction=True)) as redis:
        try:
            return _Opaque(redis.run(result))
        finally:  # if the builder has given up and deleted the generation, the next build deletes these writes
            redis.send([("SADD", writer.registry_key, writer.name)])
