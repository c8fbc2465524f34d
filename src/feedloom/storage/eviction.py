"""Refuses a Redis whose `maxmemory-policy` can evict source data.

Source data has no TTL, so only an `allkeys-*` policy with a memory limit can evict it. The policy is read before an
executor's first command. After that, the query is appended to one batch per interval and adds no round trip.
"""

import logging
import math
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from redis import exceptions

from feedloom.errors import ConfigError, StorageError
from feedloom.storage.backoff import Backoff
from feedloom.storage.clients import is_fakeredis
from feedloom.storage.retry import Node, RepliesByNode, RetryGenerator, SendAttempt, is_connection_failure
from feedloom.storage.steps import CommandBatch, parse_map_reply, resume_generator
from feedloom.storage.urls import parse_url

CHECK_INTERVAL_SECONDS = 1.0
# For a server that denies both queries or that timed out. It does not grow, so that a recovered server is checked soon.
CHECK_BACKOFF = Backoff(initial_seconds=30.0, max_seconds=30.0)
_INFO_QUERY = ("INFO", "memory")
_CONFIG_QUERY = ("CONFIG", "GET", "maxmemory*")
_is_suspended = ContextVar("is_eviction_check_suspended", default=False)
_logger = logging.getLogger("feedloom")


@contextmanager
def suspend_eviction_check() -> Iterator[None]:
    """Skip the check in the current thread or task, for operations that diagnose or back up such a server."""
    token = _is_suspended.set(True)
    try:
        yield
    finally:
        _is_suspended.reset(token)


class EvictionGuard:
    """The state of one executor's check. It calls `add_checks` once `time.monotonic` reaches `next_check_time`."""

    def __init__(self, target: Any, allow_eviction: bool) -> None:
        """`target` is a URL or a client. The check is disabled by `allow_eviction`, here or in the URL."""
        if not isinstance(allow_eviction, bool):
            raise ConfigError(f"allow_eviction must be True or False, not {allow_eviction!r:.80}")
        if isinstance(target, str):
            url = parse_url(target)
            is_disabled = allow_eviction or url.allow_eviction or url.scheme == "memory"
        else:
            is_disabled = allow_eviction or is_fakeredis(target)
        self.next_check_time = math.inf if is_disabled else -math.inf
        self._is_accepted = False
        self._has_warned = False
        self._queries: CommandBatch = [_INFO_QUERY]
        self._backoff_deadlines: dict[Node, float] = {}

    def add_checks(self, retries: RetryGenerator, get_primaries: Callable[[], Sequence[Node]]) -> RetryGenerator:
        """Run `retries` with the policy query added when it is due. Raises StorageError if any primary can evict."""
        is_done, result = resume_generator(retries, None)
        while not is_done:
            if result.batches and time.monotonic() >= self.next_check_time and not _is_suspended.get():
                replies_by_node = yield from self._send_with_check(result.batches, get_primaries())
            else:
                replies_by_node = yield result
            is_done, result = resume_generator(retries, replies_by_node)
        replies: list[Any] = result
        return replies

    def _send_with_check(
        self, batches: dict[Node, CommandBatch], primaries: Sequence[Node]
    ) -> Generator[SendAttempt, RepliesByNode, RepliesByNode]:
        """Query the nodes of `batches` and the other `primaries`, and return the replies to `batches`."""
        now = time.monotonic()
        other_nodes = [
            node for node in primaries if node not in batches and now >= self._backoff_deadlines.get(node, 0)
        ]
        nodes = [*batches, *other_nodes]
        if self._is_accepted:
            self.next_check_time = now + CHECK_INTERVAL_SECONDS  # so that concurrent calls do not query too
            queries = self._queries
            combined = {node: [*batches.get(node, ()), *queries] for node in nodes}
            replies = yield SendAttempt(batches=combined, optional_nodes=other_nodes)
            self._check_replies({node: replies[node][-len(queries) :] for node in nodes}, batches)
            return {node: replies[node][: len(batch)] for node, batch in batches.items()}

        while not self._is_accepted:
            replies = yield SendAttempt(batches=dict.fromkeys(nodes, self._queries), optional_nodes=other_nodes)
            if (failure := self._check_replies(replies, batches)) is not None:
                return {node: [failure] * len(batch) for node, batch in batches.items()}
        return (yield SendAttempt(batches=batches))

    def _check_replies(self, replies_by_node: RepliesByNode, batches: dict[Node, CommandBatch]) -> Exception | None:
        """Update the state from the replies to the queries. Returns the failure of a node in `batches`, if any."""
        now = time.monotonic()
        failure: Exception | None = None
        is_policy_unknown = False
        for node, replies in replies_by_node.items():
            if is_connection_failure(replies[-1]) or _is_busy(replies[-1]):
                if node in batches:
                    failure = failure or replies[-1]
                elif isinstance(replies[-1], exceptions.TimeoutError):
                    self._backoff_deadlines[node] = now + CHECK_BACKOFF.get_delay()
                continue
            settings = _parse_settings(replies)
            policy = settings.get("maxmemory_policy")
            # Some hosted servers enforce a memory limit that they do not report.
            if policy is not None and policy.startswith("allkeys") and settings.get("maxmemory") != "0":
                self._require_check()
                raise StorageError(_format_policy_error(node, policy))
            if policy is None and len(replies) == 1:
                self._queries = [_INFO_QUERY, _CONFIG_QUERY]
                self._require_check()
                return None
            is_policy_unknown |= policy is None

        if failure is not None:
            self.next_check_time = -math.inf
            return failure
        if is_policy_unknown and not self._has_warned:
            self._has_warned = True
            _logger.warning("Redis reports its maxmemory-policy by neither INFO nor CONFIG; ensure it is noeviction.")
        is_backing_off = is_policy_unknown and len(replies_by_node) == 1
        self.next_check_time = now + (CHECK_BACKOFF.get_delay() if is_backing_off else CHECK_INTERVAL_SECONDS)
        self._is_accepted = True
        return None

    def _require_check(self) -> None:
        """Make every call query the policy before it sends its commands."""
        self._is_accepted = False
        self.next_check_time = -math.inf


def _is_busy(reply: Any) -> bool:
    return isinstance(reply, exceptions.ResponseError) and str(reply).startswith("BUSY")


def _parse_settings(replies: list[Any]) -> dict[str, str]:
    """Return the fields in the replies to INFO and CONFIG GET, named as INFO names them. Errors are skipped."""
    settings: dict[str, str] = {}
    for reply in replies:
        if isinstance(reply, bytes):
            fields = (line.partition(":") for line in reply.decode(errors="replace").splitlines())
            settings |= {name: value for name, _, value in fields}
        elif isinstance(reply, (list, dict)):
            settings |= {
                name.decode().replace("-", "_"): value.decode() for name, value in parse_map_reply(reply).items()
            }
    return settings


def _format_policy_error(node: Node, policy: str) -> str:
    server = f"the Redis node {node[0]}:{node[1]}" if node else "Redis"
    return (
        f"{server} has maxmemory-policy {policy}, which can evict source data such as blocks and removals; "
        "set maxmemory-policy to noeviction, or accept that loss with allow_eviction=true in the Redis URL's query "
        "or the argument allow_eviction=True"
    )
