"""Executes I/O generators on a blocking redis-py client.

Commands go directly to the client's connections. That bypasses redis-py's reply callbacks, decoding and retries, so
the result does not depend on the `decode_responses`, protocol or retry settings of an application's client.
"""

import os
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple, cast

import redis
from redis.exceptions import ReadOnlyError, ResponseError, TimeoutError

from feedloom.errors import ConfigError, StorageError
from feedloom.storage.clients import REDIS_ERRORS, get_max_connections, open_client, pack_commands
from feedloom.storage.eviction import EvictionGuard
from feedloom.storage.redis_internals import get_cluster_node, get_slot_owner, refresh_topology
from feedloom.storage.retry import (
    TOPOLOGY_WAIT_SECONDS,
    Node,
    OutageTracker,
    RepliesByNode,
    SendAttempt,
    has_no_errors,
    is_connection_failure,
    send_to_cluster,
    send_to_standalone,
)
from feedloom.storage.steps import (
    Callback,
    CommandBatch,
    ErrorTolerantBatch,
    OverlappedBatch,
    Spawn,
    Steps,
    Wait,
    resume_generator,
    start_thread,
)

_MAX_CONCURRENT_CALLS = 4096  # for a pool without a limit


class _PooledConnection(NamedTuple):
    pool: Any
    connection: Any


class RedisExecutor:
    """A thread-safe and fork-safe executor. `target` is a URL or the application's client."""

    def __init__(self, target: Any, *, allow_eviction: bool = False) -> None:
        self._eviction_guard = EvictionGuard(target, allow_eviction)
        self.owns_client = isinstance(target, str)
        self.client = open_client(target, redis) if self.owns_client else target
        if not isinstance(self.client, (redis.Redis, redis.RedisCluster)):
            raise ConfigError(f"redis must be a URL or a blocking redis-py client, not {type(target).__name__}")
        self.is_cluster = isinstance(self.client, redis.RedisCluster)
        self._max_connections = get_max_connections(self.client)
        self._reset_process_state()

    def run[T](self, steps: Steps[T]) -> T:
        """Execute the requests that `steps` yields, and return its result."""
        reply: Any = None
        try:
            while True:
                request = steps.send(reply)
                if isinstance(request, list):
                    reply = self.send(request)
                    continue
                reply = None
                if isinstance(request, Wait):
                    if request.futures:
                        wait(request.futures, request.seconds)
                    else:
                        time.sleep(request.seconds)
                elif isinstance(request, Spawn):
                    reply = start_thread(self.run, request.steps)
        except StopIteration as stop:
            result: T = stop.value
            return result
        finally:
            steps.close()

    def send(self, batch: CommandBatch) -> list[Any]:
        """Send `batch` in one round trip, and return its raw replies: bytes, integers, None and lists of them.

        Waits if every connection is in use. Raises StorageError if Redis is unavailable or rejects a command.
        """
        client = self._get_client()
        if not batch:
            return []
        outages = self._outages
        previous_error = outages.error
        permits = self._permits
        permits.get()
        try:
            outages.raise_if_failed_since(previous_error)
            try:
                replies = self._send_with_retries(client, batch)
            except StorageError as error:
                outages.record_error(error)
                raise
            outages.error = None
            return replies
        finally:
            permits.put(None)

    def list_primaries(self) -> Sequence[Node]:
        """Refresh the topology, and return the sorted addresses of the primaries. A standalone server is `[None]`."""
        if self.is_cluster:
            self._close_idle_connections()  # the refresh takes its connection from the same pools
            try:
                refresh_topology(self._get_client())
            except REDIS_ERRORS as error:
                raise StorageError(f"Redis is unavailable: {error}") from error
        return self._get_known_primaries()

    def send_to(self, node: Node, batch: CommandBatch) -> list[Any]:
        """Send keyless commands, such as INFO, to the primary `node`. The reply to a rejected command is its error."""
        if not self.is_cluster:
            return self.send(ErrorTolerantBatch(batch))
        self._get_client()
        permits = self._permits
        permits.get()
        try:
            replies = self._execute_attempt(SendAttempt(batches={node: batch}), None)[node]
        finally:
            permits.put(None)
        if is_connection_failure(replies[-1]):
            raise StorageError(f"Redis is unavailable: {replies[-1]}") from replies[-1]
        return replies

    def close(self) -> None:
        """Close the client if it was created from a URL. Later calls raise StorageError."""
        client = self.client
        self.client = None
        self._close_idle_connections()
        if self.owns_client and client is not None:
            client.close()

    def _reset_process_state(self) -> None:
        # A checkout from redis-py's pool costs a third of a round trip, so an owned client's stay checked out.
        self._idle_connections: dict[Node, list[_PooledConnection]] = {}
        # A call uses at most one connection per node, so one permit per call cannot deadlock across nodes.
        # The queue is a semaphore: `threading.Semaphore` is written in Python, and would cost a feed 2%.
        self._permits: SimpleQueue[None] = SimpleQueue()
        for _ in range(min(self._max_connections, _MAX_CONCURRENT_CALLS)):
            self._permits.put(None)
        self._outages = OutageTracker()
        self._topology_refresh: Future[None] | None = None
        self._pid = os.getpid()

    def _get_client(self) -> Any:
        """Return the open client. After a fork, first discard the parent's connections and permits."""
        if (client := self.client) is None:
            raise StorageError("the connection to Redis was closed")
        if self._pid != os.getpid():
            self._reset_process_state()
        return client

    def _get_known_primaries(self) -> Sequence[Node]:
        if not self.is_cluster:
            return [None]
        return sorted((node.host, node.port) for node in self._get_client().get_primaries())

    def _send_with_retries(self, client: Any, batch: CommandBatch) -> list[Any]:
        on_sent = batch.on_sent if isinstance(batch, OverlappedBatch) else None
        start_time = time.monotonic()
        is_check_due = start_time >= self._eviction_guard.next_check_time
        if self.is_cluster:
            retries = send_to_cluster(batch, partial(get_slot_owner, client))
        elif is_check_due:
            retries = send_to_standalone(batch, None, start_time)
        else:
            replies = self._read_replies(None, self._write_commands(None, batch), len(batch), on_sent)
            if has_no_errors(replies):
                return replies
            on_sent = None
            retries = send_to_standalone(batch, replies, start_time)
        if is_check_due:
            retries = self._eviction_guard.add_checks(retries, self._get_known_primaries)
        is_done, result = resume_generator(retries, None)
        while not is_done:
            if not result.batches:
                self._prepare_retry(client, result.backoff_seconds)
            is_done, result = resume_generator(retries, self._execute_attempt(result, on_sent))
            on_sent = None
        return cast(list[Any], result)

    def _execute_attempt(self, attempt: SendAttempt, on_sent: Callback | None) -> RepliesByNode:
        """Write to every node, then read from every node, so that the nodes work concurrently.

        After a timeout the call has failed, so the remaining nodes get that error without a wait of their own.
        """
        unread: dict[Node, _PooledConnection | Exception] = {}
        replies_by_node: RepliesByNode = {}
        try:
            timeout_error = None
            for node, commands in attempt.batches.items():
                unread[node] = timeout_error or self._write_commands(node, commands)
                if isinstance(error := unread[node], TimeoutError) and node not in attempt.optional_nodes:
                    timeout_error = error
            for node, commands in attempt.batches.items():
                if timeout_error is not None:
                    replies_by_node[node] = [timeout_error] * len(commands)
                    continue
                replies = self._read_replies(node, unread.pop(node), len(commands), on_sent)
                replies_by_node[node] = replies
                on_sent = None
                if isinstance(replies[-1], TimeoutError) and node not in attempt.optional_nodes:
                    timeout_error = replies[-1]
        finally:
            for node, pooled in unread.items():
                if not isinstance(pooled, Exception):
                    self._release_connection(node, pooled, is_reusable=False)
        return replies_by_node

    def _write_commands(self, node: Node, commands: CommandBatch) -> _PooledConnection | Exception:
        """Write `commands` to `node`. Returns the connection, for `_read_replies`, or the connection error."""
        chunks = pack_commands(commands, self.client)
        pooled = None
        try:
            pooled = self._acquire_connection(node)
            pooled.connection.send_packed_command(chunks)
        except BaseException as error:
            if pooled is not None:
                self._release_connection(node, pooled, is_reusable=False)
            if isinstance(error, REDIS_ERRORS):
                return error
            raise
        return pooled

    def _read_replies(
        self, node: Node, pooled: _PooledConnection | Exception, reply_count: int, on_sent: Callback | None
    ) -> list[Any]:
        """Call `on_sent`, read `reply_count` replies and release the connection. Errors are returned as replies."""
        if isinstance(pooled, Exception):
            return [pooled] * reply_count
        replies: list[Any] = []
        read_response = pooled.connection.read_response
        is_reusable = True
        try:
            if on_sent:
                on_sent()
            for _ in range(reply_count):
                try:
                    replies.append(read_response(disable_decoding=True))
                except ResponseError as error:
                    replies.append(error)
                    if isinstance(error, ReadOnlyError):  # a demoted primary: reconnect to reach its successor
                        is_reusable = False
        except REDIS_ERRORS as error:
            is_reusable = False
            replies += [error] * (reply_count - len(replies))
        finally:
            self._release_connection(node, pooled, is_reusable and len(replies) == reply_count)
        return replies

    def _acquire_connection(self, node: Node) -> _PooledConnection:
        try:
            return self._idle_connections[node].pop()
        except LookupError:
            pass
        client = self._get_client()
        if self.is_cluster:
            client = client.get_redis_connection(get_cluster_node(client, node))
        return _PooledConnection(pool=client.connection_pool, connection=client.connection_pool.get_connection())

    def _release_connection(self, node: Node, pooled: _PooledConnection, is_reusable: bool) -> None:
        if is_reusable and self.owns_client and self.client is not None and not pooled.connection.should_reconnect():
            self._idle_connections.setdefault(node, []).append(pooled)
            return
        try:
            if not is_reusable:
                pooled.connection.disconnect()
        finally:
            pooled.pool.release(pooled.connection)

    def _close_idle_connections(self) -> None:
        for node, connections in list(self._idle_connections.items()):
            with suppress(IndexError):  # other threads pop from the same list
                while True:
                    self._release_connection(node, connections.pop(), is_reusable=False)

    def _prepare_retry(self, client: Any, backoff_seconds: float) -> None:
        """Sleep, close the idle connections, which may be stale too, and refresh a cluster's topology."""
        time.sleep(backoff_seconds)
        self._close_idle_connections()
        if self.is_cluster:
            refresh = self._topology_refresh
            if refresh is None or refresh.done():
                refresh = start_thread(refresh_topology, client)  # it can block on an unresponsive node
                self._topology_refresh = refresh
            wait([refresh], TOPOLOGY_WAIT_SECONDS)  # if it fails, the next attempt reports the cause
