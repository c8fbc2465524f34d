"""Executes I/O generators on an asyncio redis-py client, as `RedisExecutor` does on a blocking one."""

import asyncio
import os
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, cast

import redis.asyncio
from redis import exceptions

from feedloom.errors import ConfigError, StorageError
from feedloom.storage.clients import REDIS_ERRORS, get_max_connections, open_client, pack_commands
from feedloom.storage.eviction import EvictionGuard
from feedloom.storage.pipelining import PipelineMerger, is_shareable
from feedloom.storage.redis_internals import detach_stream, get_cluster_node, get_slot_owner, refresh_topology
from feedloom.storage.retry import (
    TOPOLOGY_WAIT_SECONDS,
    Node,
    OutageTracker,
    RepliesByNode,
    has_no_errors,
    send_to_cluster,
    send_to_standalone,
)
from feedloom.storage.steps import (
    Callback,
    CommandBatch,
    OverlappedBatch,
    Spawn,
    Steps,
    Wait,
    resume_generator,
    start_thread,
)

_CHUNK_SIZE = 128  # commands written, or replies read, between yields to the event loop
# Keeps a parent process's connections referenced, because their finalizers would act on the parent's event loop.
_inherited_connections: list[Any] = []


class AsyncRedisExecutor:
    """An executor for one event loop at a time. If `target` is a URL, it can move to a new loop or a forked process."""

    def __init__(self, target: Any, *, allow_eviction: bool = False) -> None:
        self._eviction_guard = EvictionGuard(target, allow_eviction)
        self.owns_client = isinstance(target, str)
        self.client = open_client(target, redis.asyncio) if self.owns_client else target
        if not isinstance(self.client, (redis.asyncio.Redis, redis.asyncio.RedisCluster)):
            raise ConfigError(f"redis must be a URL or a redis.asyncio client, not {type(target).__name__}")
        self.is_cluster = isinstance(self.client, redis.asyncio.RedisCluster)
        self._target = target
        # A checkout from redis-py's standalone pool costs a third of a round trip, so an owned client's stay out.
        self._idle_connections: list[Any] = []
        self._semaphore = asyncio.Semaphore(get_max_connections(self.client))  # one permit per call
        self._outages = OutageTracker()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._topology_refresh: asyncio.Task[None] | None = None
        self._topology_error = ""
        self._spawned_tasks: set[asyncio.Task[None]] = set()
        self._merger = PipelineMerger(self._execute_batch)
        self._call_count = 0  # the calls of `run` in progress
        self._pid = os.getpid()

    async def run[T](self, steps: Steps[T]) -> T:
        """Execute the requests that `steps` yields, and return its result. See also `OffloadToThread`."""
        reply: Any = None
        is_offloaded = False
        thread_call = None
        self._call_count += 1
        try:
            while True:
                if is_offloaded:
                    thread_call = start_thread(resume_generator, steps, reply)
                    await _wait_for_future(thread_call)
                    is_done, request = thread_call.result()
                else:
                    is_done, request = resume_generator(steps, reply)
                if is_done:
                    result: T = request
                    return result
                reply = None
                if isinstance(request, list):
                    # The replies to bulk work can be large, however small its commands are.
                    reply = await (self._send_batch(request, False) if is_offloaded else self.send(request))
                elif isinstance(request, Wait):
                    await _execute_wait(request)
                elif isinstance(request, Spawn):
                    reply = self._spawn_task(request.steps)
                else:
                    is_offloaded = True
        finally:
            self._call_count -= 1
            if thread_call is None:
                steps.close()
            else:  # if this task was cancelled, the generator may still be running on the thread
                thread_call.add_done_callback(lambda _: steps.close())

    async def send(self, batch: CommandBatch) -> list[Any]:
        """Send `batch` in one round trip, which concurrent calls may share. See `RedisExecutor.send`."""
        return await self._send_batch(batch, is_shared=self._call_count > 1 and is_shareable(batch))

    async def _send_batch(self, batch: CommandBatch, is_shared: bool) -> list[Any]:
        self._get_client()
        if not batch:
            return []
        if self._loop is not asyncio.get_running_loop():
            self._bind_running_loop()
        outages = self._outages
        previous_error = outages.error
        async with self._semaphore:
            outages.raise_if_failed_since(previous_error)
            try:
                replies = await self._send_with_retries(self._get_client(), batch, is_shared)
            except StorageError as error:
                outages.record_error(error)
                raise
            outages.error = None
            return replies

    async def close(self) -> None:
        """Close the client if it was created from a URL. Later calls raise StorageError."""
        if self.client is None:
            return
        if self._loop is not asyncio.get_running_loop():
            self._bind_running_loop()
        if self._topology_refresh is not None:
            self._topology_refresh.cancel()
        for task in self._spawned_tasks:
            task.cancel()
        client = self.client
        self.client = None
        if self.owns_client:
            if not self.is_cluster:
                await self._close_idle_connections(client.connection_pool)
            await client.aclose()

    def _spawn_task(self, steps: Steps[None]) -> Future[None]:
        """Run `steps` as a task, which `close` cancels. Returns a future that is done when it ends in any way."""
        future: Future[None] = Future()
        task = asyncio.create_task(self.run(steps))
        self._spawned_tasks.add(task)
        task.add_done_callback(self._spawned_tasks.discard)
        task.add_done_callback(lambda _: future.set_result(None))
        return future

    def _get_client(self) -> Any:
        if self.client is None:
            raise StorageError("the connection to Redis was closed")
        return self.client

    def _get_known_primaries(self) -> Sequence[Node]:
        if not self.is_cluster:
            return [None]
        return [(node.host, node.port) for node in self._get_client().get_primaries()]

    async def _send_with_retries(self, client: Any, batch: CommandBatch, is_shared: bool) -> list[Any]:
        on_sent = batch.on_sent if isinstance(batch, OverlappedBatch) else None
        start_time = time.monotonic()
        is_check_due = start_time >= self._eviction_guard.next_check_time
        if self.is_cluster:
            retries = send_to_cluster(batch, partial(get_slot_owner, client))
        elif is_check_due:
            retries = send_to_standalone(batch, None, start_time)
        else:
            replies = await (
                self._merger.submit_batch(None, batch) if is_shared else self._execute_batch(None, batch, on_sent)
            )
            if has_no_errors(replies):
                return replies
            on_sent = None
            retries = send_to_standalone(batch, replies, start_time)
        if is_check_due:
            retries = self._eviction_guard.add_checks(retries, self._get_known_primaries)
        is_done, result = resume_generator(retries, None)
        while not is_done:
            replies_by_node: RepliesByNode = {}
            if result.batches and is_shared and not is_check_due:
                futures = list(map(self._merger.submit_batch, result.batches, result.batches.values(), strict=True))
                replies_by_node = dict(zip(result.batches, await asyncio.gather(*futures), strict=True))
            elif result.batches:
                replies_by_node = await self._execute_batches(result.batches, on_sent)
                on_sent = None
            else:
                await self._prepare_retry(client, result.backoff_seconds)
            is_done, result = resume_generator(retries, replies_by_node)
        return cast(list[Any], result)

    async def _execute_batches(self, batches: dict[Node, CommandBatch], on_sent: Callback | None) -> RepliesByNode:
        """Execute the batches concurrently. Every connection has been released when this returns or raises."""
        if len(batches) == 1:
            return {node: await self._execute_batch(node, commands, on_sent) for node, commands in batches.items()}
        callbacks = [*[None] * (len(batches) - 1), on_sent]  # the last batch is written last
        coroutines = map(self._execute_batch, batches, batches.values(), callbacks, strict=True)
        results = await asyncio.gather(*coroutines, return_exceptions=True)
        replies_by_node = {}
        for node, result in zip(batches, results, strict=True):
            if isinstance(result, BaseException):
                raise result
            replies_by_node[node] = result
        return replies_by_node

    async def _execute_batch(self, node: Node, commands: CommandBatch, on_sent: Callback | None = None) -> list[Any]:
        """Send `commands` to `node` on one connection, and return their replies. Errors are returned as replies."""
        client = self._get_client()
        replies: list[Any] = []
        pool = None
        connection = None
        is_reusable = False
        try:
            if not self.is_cluster:
                pool = client.connection_pool
                connection = self._idle_connections.pop() if self._idle_connections else await pool.get_connection()
            elif node is None and self._topology_error:
                raise exceptions.ConnectionError(self._topology_error)
            else:
                pool = get_cluster_node(client, node)
                connection = pool.acquire_connection()
            is_reusable = await _send_and_receive(connection, commands, replies, on_sent)
        except REDIS_ERRORS as error:
            replies += [error] * (len(commands) - len(replies))
        finally:
            if connection is not None:
                await self._release_connection(pool, connection, is_reusable)
        if connection is not None and not is_reusable:
            await self._close_idle_connections(pool)  # a restart or the server's idle timeout closes them all
        return replies

    async def _release_connection(self, pool: Any, connection: Any, is_reusable: bool) -> None:
        """Return `connection` to the idle list or to `pool`, which on a cluster is a `ClusterNode`."""
        is_cached = is_reusable and self.owns_client and not self.is_cluster and self.client is not None
        if is_cached and not connection.should_reconnect():
            self._idle_connections.append(connection)
            return
        try:
            if not is_reusable:
                await connection.disconnect(nowait=True)
        finally:
            if self.is_cluster:
                pool.release(connection)
            else:
                await pool.release(connection)

    async def _close_idle_connections(self, pool: Any) -> None:
        if self.is_cluster:
            await pool.disconnect_free_connections()
        while self._idle_connections:
            await self._release_connection(pool, self._idle_connections.pop(), is_reusable=False)

    async def _prepare_retry(self, client: Any, backoff_seconds: float) -> None:
        """Sleep, then refresh a cluster's topology in a separate task, because a node may be unresponsive."""
        await asyncio.sleep(backoff_seconds)
        if self.is_cluster and self.client is not None:
            if self._topology_refresh is None or self._topology_refresh.done():
                self._topology_refresh = asyncio.create_task(self._refresh_topology(client))
            await asyncio.wait([self._topology_refresh], timeout=TOPOLOGY_WAIT_SECONDS)

    async def _refresh_topology(self, client: Any) -> None:
        try:
            await refresh_topology(client)
        except REDIS_ERRORS as error:
            self._topology_error = str(error)
        else:
            self._topology_error = ""

    def _bind_running_loop(self) -> None:
        """Discard the connections of the previous event loop, which only that loop could use or close."""
        if self.owns_client and self._loop is not None:
            if self._pid != os.getpid():
                _inherited_connections.append((self.client, self._idle_connections))
            else:
                for connection in self._idle_connections:
                    detach_stream(connection)
            self._idle_connections = []
            if self.is_cluster:
                self.client = open_client(self._target, redis.asyncio)
            else:
                self.client.connection_pool.reset()
        self._semaphore = asyncio.Semaphore(get_max_connections(self.client))
        self._loop = asyncio.get_running_loop()
        self._topology_refresh = None
        self._spawned_tasks = set()
        self._merger = PipelineMerger(self._execute_batch)
        self._pid = os.getpid()


async def _send_and_receive(
    connection: Any, commands: CommandBatch, replies: list[Any], on_sent: Callback | None
) -> bool:
    """Write `commands`, call `on_sent`, and append the replies to `replies`. Returns whether `connection` is reusable.

    redis-py times each write and read, and relaxes those timeouts when the server announces maintenance.
    """
    for start in range(0, len(commands), _CHUNK_SIZE):
        if start:
            await asyncio.sleep(0)
        await connection.send_packed_command(pack_commands(commands[start : start + _CHUNK_SIZE], connection))
    if on_sent:
        on_sent()
    is_reusable = True
    for index in range(len(commands)):
        if index and not index % _CHUNK_SIZE:
            await asyncio.sleep(0)
        try:
            replies.append(await connection.read_response(disable_decoding=True))
        except exceptions.ResponseError as error:
            replies.append(error)
            if isinstance(error, exceptions.ReadOnlyError):  # a demoted primary: reconnect to reach its successor
                is_reusable = False
    return is_reusable


async def _execute_wait(request: Wait) -> None:
    if not request.futures:
        await asyncio.sleep(request.seconds)
        return
    with suppress(TimeoutError):
        async with asyncio.timeout(request.seconds):
            for future in request.futures:
                await _wait_for_future(future)


async def _wait_for_future(future: Future[Any]) -> None:
    """Wait until `future` is done. Unlike `asyncio.wrap_future`, this neither transfers nor logs its exception."""
    loop = asyncio.get_running_loop()
    done_event = asyncio.Event()

    def set_done_event(_: object) -> None:
        with suppress(RuntimeError):  # the loop is closed
            loop.call_soon_threadsafe(done_event.set)

    future.add_done_callback(set_done_event)
    await done_event.wait()
