"""I/O generators: storage logic is written once, and `RedisExecutor` or `AsyncRedisExecutor` runs it.

A generator of type `Steps` yields a batch of commands and is sent the list of raw replies. The commands of one batch
must be independent and idempotent: a batch is resent after a connection error, and a cluster does not keep its order.
"""

import hashlib
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from contextvars import copy_context
from importlib.resources import files
from typing import Any, NamedTuple

Command = tuple[Any, ...]
CommandBatch = list[Command]
Callback = Callable[[], object]


class OverlappedBatch(list[Command]):
    """A batch with a callback that an executor may call while it waits for the replies. The call is not guaranteed."""

    on_sent: Callback | None = None


class ErrorTolerantBatch(OverlappedBatch):
    """A batch in which a rejected command has its error as its reply, instead of raising StorageError."""


class Wait(NamedTuple):
    """A request to wait until all `futures` are done, for at most `seconds`. With no `futures`, it sleeps."""

    futures: Sequence[Future[Any]]
    seconds: float


class Spawn(NamedTuple):
    """A request to run `steps` in the background. The reply is a future that is done when they end."""

    steps: Steps[None]


class OffloadToThread:
    """Yield OFFLOAD_TO_THREAD before a long computation. `AsyncRedisExecutor` then runs the rest on threads."""


OFFLOAD_TO_THREAD = OffloadToThread()
type Steps[T] = Generator[CommandBatch | Wait | Spawn | OffloadToThread, Any, T]
SCRIPT_SOURCES: dict[str, str] = {}  # by SHA-1; an executor sends the source to a server that lacks it
# By SHA-1 and by source: maps a script's command to the one to send if its keys are split by a slot migration.
MIGRATION_FALLBACKS: dict[str, Callable[[Command], Command]] = {}


class Script:
    """The concatenation of the files `names` in the `lua/` directory of `package`. A call returns its command."""

    def __init__(
        self,
        *names: str,
        package: str = "feedloom.storage",
        migration_fallback: Callable[[Command], Command] | None = None,
    ) -> None:
        directory = files(package) / "lua"
        source = "".join((directory / f"{name}.lua").read_text(encoding="utf-8") for name in names)
        self.sha = hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()
        SCRIPT_SOURCES[self.sha] = source
        if migration_fallback is not None:
            MIGRATION_FALLBACKS.update(dict.fromkeys((self.sha, source), migration_fallback))

    def __call__(self, keys: Sequence[Any], arguments: Sequence[Any] = ()) -> Command:
        return ("EVALSHA", self.sha, len(keys), *keys, *arguments)


def parse_map_reply(reply: Any) -> dict[bytes, bytes]:
    """Return a field-value reply as a dict. It is a map in RESP3 and a flat list in RESP2."""
    if type(reply) is dict:
        return reply
    pairs = iter(reply)
    return dict(zip(pairs, pairs))  # noqa: B905 (the keyword doubles the cost)


def gather_steps(*generators: Steps[Any], batch_type: type[CommandBatch] = list) -> Steps[list[Any]]:
    """Run `generators` concurrently, merging their batches into a `batch_type`, and return their results."""
    results: list[Any] = [None] * len(generators)
    pending_replies: dict[int, Any] = dict.fromkeys(range(len(generators)))
    while pending_replies:
        batch = batch_type()
        slices = {}
        for index, reply in pending_replies.items():
            try:
                request = generators[index].send(reply)
                while not isinstance(request, list):
                    request = generators[index].send((yield request))
            except StopIteration as stop:
                results[index] = stop.value
            else:
                slices[index] = slice(len(batch), len(batch) + len(request))
                batch += request
        replies = (yield batch) if batch else []
        pending_replies = {index: replies[reply_slice] for index, reply_slice in slices.items()}
    return results


def run_during_io[T](steps: Steps[T], callback: Callback) -> Steps[T]:
    """Run `steps`, and call `callback` during its first request. `callback` is called again, so must be idempotent."""
    is_done, request = resume_generator(steps, None)
    if isinstance(request, OverlappedBatch):
        request.on_sent = callback
    else:
        callback()
    while not is_done:
        reply = yield request
        callback()
        is_done, request = resume_generator(steps, reply)
    result: T = request
    return result


def resume_generator(steps: Generator[Any, Any, Any], reply: Any) -> tuple[bool, Any]:
    """Send `reply`, and return (False, the next request) or (True, the result). A future cannot hold StopIteration."""
    try:
        return False, steps.send(reply)
    except StopIteration as stop:
        return True, stop.value


def continue_generator[T](steps: Steps[T], request: Any) -> Steps[T]:
    """Run `steps`, which have already yielded `request`, to their result."""
    is_done = False
    while not is_done:
        is_done, request = resume_generator(steps, (yield request))
    result: T = request
    return result


def start_thread[T](function: Callable[..., T], *arguments: Any) -> Future[T]:
    """Call `function` on a new daemon thread, so that a call that never returns blocks neither a pool nor the exit."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run_function() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=copy_context().run, args=(run_function,), name="feedloom", daemon=True).start()
    return future
