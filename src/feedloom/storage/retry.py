"""The retry policy: resending commands, reloading scripts and following a cluster's redirects.

This module does no I/O. An executor runs each `SendAttempt` that it yields, and sends back the replies.
"""

import time
from collections.abc import Callable, Collection, Generator
from itertools import islice
from typing import Any, NamedTuple

from redis import exceptions
from redis.crc import key_slot

from feedloom.errors import StorageError
from feedloom.storage.backoff import Backoff
from feedloom.storage.steps import MIGRATION_FALLBACKS, SCRIPT_SOURCES, Command, CommandBatch, ErrorTolerantBatch

TIMEOUT_SECONDS = 2.0  # the socket timeout of a client created from a URL, and the retry period on a cluster
TOPOLOGY_WAIT_SECONDS = 0.25  # how long a request waits for a topology refresh, which then continues without it
Node = tuple[str, int] | None  # the host and port of a cluster node; None is a standalone server
RepliesByNode = dict[Node, list[Any]]  # a connection error is the reply to each command that it left unanswered

_REDIRECT_ERRORS = (exceptions.AskError, exceptions.TryAgainError, exceptions.ClusterDownError)
_RETRYABLE_RESPONSE_ERRORS = (*_REDIRECT_ERRORS, exceptions.NoScriptError)
_TRANSIENT_ERRORS = (*_REDIRECT_ERRORS, exceptions.ConnectionError, exceptions.TimeoutError, exceptions.ReadOnlyError)
_AUTH_ERRORS = (exceptions.AuthenticationError, exceptions.AuthorizationError)
_SUCCESS_TYPES = frozenset({bytes, int, list, type(None), dict, set, float, bool})
_RETRY_BACKOFF = Backoff(initial_seconds=0.002, max_seconds=0.1)  # after the first retry, which is immediate
_NOT_SENT = Exception("not sent")  # the placeholder reply of a command before its first attempt


class SendAttempt(NamedTuple):
    """The commands to send to each node. With no `batches`: sleep for `backoff_seconds`, then refresh the topology."""

    batches: dict[Node, CommandBatch]
    backoff_seconds: float = 0
    optional_nodes: Collection[Node] = ()  # the last keys of `batches`; their timeouts do not fail the other nodes


RetryGenerator = Generator[SendAttempt, RepliesByNode, list[Any]]


class OutageTracker:
    """Fails the calls that are queued for a connection when the calls ahead of them find Redis unavailable.

    Without it, each group of queued calls would wait for a socket timeout of its own.
    """

    def __init__(self) -> None:
        self.error: StorageError | None = None  # that of the latest call; the executor resets it after a success

    def record_error(self, error: StorageError) -> None:
        is_outage = isinstance(error.__cause__, (exceptions.ConnectionError, exceptions.TimeoutError))
        self.error = error if is_outage else None

    def raise_if_failed_since(self, previous_error: StorageError | None) -> None:
        """Raise StorageError if `error` is set and is not `previous_error`, its value when the caller was queued."""
        error = self.error
        if error is not None and error is not previous_error:
            raise StorageError(f"{error} (while this call waited for a connection)") from error


def has_no_errors(replies: list[Any]) -> bool:
    """Return True if every reply has a common success type. False means that the replies need a full check."""
    return _SUCCESS_TYPES.issuperset(map(type, replies))


def is_connection_failure(reply: Any) -> bool:
    """Return whether `reply` is an error of the connection, as opposed to a value or a command's error response."""
    return isinstance(reply, Exception) and not isinstance(reply, exceptions.ResponseError)


def send_to_standalone(batch: CommandBatch, replies: list[Any] | None, start_time: float) -> RetryGenerator:
    """Return a standalone server's replies to `batch`, or raise StorageError. `replies` are a first attempt's."""
    return _retry_commands(type(batch)(batch), replies or [_NOT_SENT] * len(batch), None, start_time)


def send_to_cluster(batch: CommandBatch, get_slot_owner: Callable[[int], Node]) -> RetryGenerator:
    """Return a cluster's replies to `batch`, or raise StorageError.

    A cluster rejects an MGET across slots, or within a migrating slot, so it is sent as one GET for each key.
    """
    commands = type(batch)()
    for command in batch:
        commands += [("GET", key) for key in command[1:]] if command[0] == "MGET" else [command]
    replies = yield from _retry_commands(commands, [_NOT_SENT] * len(commands), get_slot_owner, time.monotonic())
    remaining = iter(replies)
    return [list(islice(remaining, len(command) - 1)) if command[0] == "MGET" else next(remaining) for command in batch]


def _retry_commands(
    commands: CommandBatch, replies: list[Any], get_slot_owner: Callable[[int], Node] | None, start_time: float
) -> RetryGenerator:
    """Resend each command whose reply is a retryable error, and return `replies`, which is updated in place.

    `get_slot_owner` is None for a standalone server. `start_time` is the `time.monotonic` of the first attempt.
    """
    is_cluster = get_slot_owner is not None
    deadline = start_time + TIMEOUT_SECONDS
    retry_count = 0
    has_followed_ask = False
    destinations: dict[int, Node] = {}  # the node of each command's latest attempt
    tolerated_errors = exceptions.ResponseError if isinstance(commands, ErrorTolerantBatch) else ()
    while failed_indices := [
        index
        for index, reply in enumerate(replies)
        if isinstance(reply, Exception)
        and (not isinstance(reply, tolerated_errors) or isinstance(reply, _RETRYABLE_RESPONSE_ERRORS))
    ]:
        transient_error = None
        for index in failed_indices:
            error = replies[index]
            if isinstance(error, exceptions.NoScriptError):
                commands[index] = ("EVAL", SCRIPT_SOURCES[commands[index][1]], *commands[index][2:])
            elif not is_cluster and isinstance(error, (exceptions.AskError, exceptions.ClusterCrossSlotError)):
                raise StorageError("this Redis is one node of a cluster; use a redis+cluster:// URL") from error
            elif error is _NOT_SENT or (type(error) is exceptions.AskError and not has_followed_ask):
                continue  # ASK does not change the topology, so the first one needs no backoff
            elif isinstance(error, exceptions.TryAgainError) and (fallback := _find_fallback(commands[index])):
                commands[index] = fallback
            elif not _is_transient(error):
                raise StorageError(f"Redis failed {commands[index][0]}: {error}") from error
            elif not isinstance(transient_error, exceptions.TimeoutError):
                transient_error = error
        if transient_error is not None:
            # Refresh the topology even if no retry follows, for the benefit of the next call.
            yield SendAttempt(
                batches={}, backoff_seconds=_RETRY_BACKOFF.get_delay(retry_count - 1) if retry_count else 0
            )
            if _are_retries_exhausted(transient_error, retry_count, is_cluster, deadline):
                raise StorageError(f"Redis is unavailable: {_describe_error(transient_error)}") from transient_error
            retry_count += 1

        batches: dict[Node, CommandBatch] = {}
        positions = []
        for index in failed_indices:
            error = replies[index]
            # MovedError is an AskError. It is followed too, because the topology may come from an outdated node.
            if isinstance(error, exceptions.AskError) and (previous_node := destinations[index]):
                destinations[index] = (error.host or previous_node[0], error.port)  # an empty host is the same host
            else:
                destinations[index] = get_slot_owner and get_slot_owner(_compute_slot(commands[index]))
            batch = batches.setdefault(destinations[index], [])
            if type(error) is exceptions.AskError:
                batch.append(("ASKING",))
                has_followed_ask = True
            positions.append((index, len(batch)))
            batch.append(commands[index])
        replies_by_node = yield SendAttempt(batches=batches)
        for index, position in positions:
            replies[index] = replies_by_node[destinations[index]][position]
    return replies


def _find_fallback(command: Command) -> Command | None:
    """Return the command with fewer keys that replaces `command` during a slot migration, if there is one."""
    make_fallback = MIGRATION_FALLBACKS.get(command[1]) if command[0] in ("EVALSHA", "EVAL") else None
    fallback = command if make_fallback is None else make_fallback(command)
    return None if fallback == command else fallback


def _is_transient(error: Exception) -> bool:
    return isinstance(error, _TRANSIENT_ERRORS) and not isinstance(error, _AUTH_ERRORS)


def _are_retries_exhausted(error: Exception, retry_count: int, is_cluster: bool, deadline: float) -> bool:
    """Return whether to give up after `error`.

    A standalone server gets one retry, which replaces a stale connection. A cluster, and a pool that the application
    has exhausted, get retries until `deadline`. A timeout is never retried.
    """
    if isinstance(error, exceptions.TimeoutError):
        return True
    if time.monotonic() > deadline:
        return retry_count > 0 or isinstance(error, exceptions.ConnectionError)
    return retry_count > 0 and not (is_cluster or isinstance(error, exceptions.MaxConnectionsError))


def _describe_error(error: Exception) -> str:
    if isinstance(error, exceptions.TryAgainError):
        return "the slot of this write is moving to another node; try again when it has moved"
    if isinstance(error, exceptions.MovedError):
        return f"the cluster's nodes disagree on the owner of slot {error.slot_id}; run `redis-cli --cluster check`"
    return str(error)


def _compute_slot(command: Command) -> int:
    """Return the hash slot of the first key of `command`."""
    if command[0] in ("EVALSHA", "EVAL"):
        key = command[3]
    elif command[0] == "MEMORY":
        key = command[2]
    else:
        key = command[1]
    return key_slot(key.encode() if isinstance(key, str) else key)
