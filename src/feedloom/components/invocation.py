"""Calls components, inline or on a thread with a timeout, and records their failures."""

import logging
import math
import os
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from time import monotonic
from types import GeneratorType
from typing import Any

from feedloom.components.base import Component
from feedloom.components.context import Context
from feedloom.storage.steps import Steps, Wait, continue_generator, resume_generator, start_thread

_MAX_OVERDUE_CALLS = 32
_LOG_INTERVAL_SECONDS = 10.0  # the minimum time between log records about one component
_logger = logging.getLogger("feedloom")
# Both are keyed by a component's class and name.
_overdue_calls: defaultdict[tuple[type, str], set[Future[Any]]] = defaultdict(set)
_last_log_times: dict[tuple[type, str], float] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_overdue_calls.clear)  # a forked child does not inherit their threads


def invoke_component(component: Component, method: Callable[..., Any], *arguments: Any) -> Any:
    """Call a component's `method`. Returns its result, its exception, or a generator for `resume_component`."""
    try:
        if not component.inline:
            return _invoke_on_thread(component, method, arguments)
        result = method(*arguments)
        if type(result) is not GeneratorType:
            return result
        is_done, value = resume_generator(result, None)
        return value if is_done else continue_generator(result, value)
    except Exception as error:
        return error


def resume_component(component: Component, steps: Steps[Any]) -> Steps[Any]:
    """Run `steps` from `invoke_component`. Returns their result, their exception, or an error reply from Redis."""
    replies = None
    try:
        while True:
            request = steps.send(replies)
            if not (isinstance(request, Wait) or _is_command_batch(request)):
                return TypeError(
                    f"{component.role} {component.name!r} must yield a list of Redis commands, "
                    f"each a tuple with a key, not {request!r:.80}"
                )
            replies = yield request
            for reply in replies or ():
                if isinstance(reply, Exception):
                    return reply
    except StopIteration as stop:
        return stop.value
    except Exception as error:
        return error


def has_failed(context: Context, component: Component) -> bool:
    """Return whether `component` has already failed in this request."""
    return bool(context.failed) and (component.role, component.name) in context.failed


def record_failure(context: Context, component: Component, error: Exception, consequence: str | None = None) -> None:
    """Record and log a failure. `consequence` is its effect on the page, if not the component's usual one."""
    consequence = consequence or component.describe_failure()
    context.failed.append((component.role, component.name))
    if component.name not in context.degraded:
        context.degraded.append(component.name)
    key = (type(component), component.name)
    now = monotonic()
    if now - _last_log_times.get(key, -math.inf) >= _LOG_INTERVAL_SECONDS:
        _last_log_times[key] = now
        _logger.warning("%s %r failed; %s", component.role, component.name, consequence, exc_info=error)


def reset_log_rate_limit() -> None:
    """Make the next failure of every component produce a log record."""
    _last_log_times.clear()


def _is_command_batch(request: object) -> bool:
    return isinstance(request, list) and all(
        type(command) is tuple
        and len(command) > 1
        and all(isinstance(argument, (bytes, str, int, float)) for argument in command)
        for command in request
    )


class _ThreadCall:
    """A call that runs a component's code, up to its next yield, on a new thread."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.start_time = monotonic()
        self.elapsed_seconds = 0.0
        self.future = start_thread(self._call_function, function, arguments)

    def _call_function(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        try:
            return function(*arguments)
        except SystemExit as error:  # re-raised in the request's thread, it would stop the application
            raise RuntimeError("the component raised SystemExit") from error
        finally:
            self.elapsed_seconds = monotonic() - self.start_time


def _invoke_on_thread(component: Component, method: Callable[..., Any], arguments: tuple[Any, ...]) -> Steps[Any]:
    """Start `method` on a thread at once, and return the steps that wait for its result."""
    if len(_overdue_calls[type(component), component.name]) >= _MAX_OVERDUE_CALLS:
        raise TimeoutError(f"{_MAX_OVERDUE_CALLS} earlier calls of {component.name!r} timed out and are still running")
    return _run_on_threads(component, _ThreadCall(_run_until_first_yield, method, arguments))


def _run_until_first_yield(
    method: Callable[..., Any], arguments: tuple[Any, ...]
) -> tuple[Steps[Any] | None, tuple[bool, Any]]:
    """Call `method`. Returns its generator, if any, and either (True, its result) or (False, its first request)."""
    result = method(*arguments)
    if type(result) is GeneratorType:
        return result, resume_generator(result, None)
    return None, (True, result)


def _run_on_threads(component: Component, call: _ThreadCall) -> Steps[Any]:
    """Wait for `call`, and resume the component on a new thread after each request that it yields.

    Only the component's own run time counts toward its `deadline`, not that of Redis or of other components.
    """
    remaining_seconds = component.deadline
    steps, (is_done, value) = yield from _wait_for_call(component, call, remaining_seconds)
    while not is_done:
        remaining_seconds -= call.elapsed_seconds
        call = _ThreadCall(resume_generator, steps, (yield value))
        is_done, value = yield from _wait_for_call(component, call, remaining_seconds)
    return value


def _wait_for_call(component: Component, call: _ThreadCall, timeout_seconds: float) -> Steps[Any]:
    """Return the result of `call`, or raise TimeoutError if it is still running `timeout_seconds` after its start."""
    if not call.future.done():
        yield Wait([call.future], max(call.start_time + timeout_seconds - monotonic(), 0))
    if call.future.done():
        return call.future.result()
    overdue_calls = _overdue_calls[type(component), component.name]
    overdue_calls.add(call.future)
    call.future.add_done_callback(overdue_calls.discard)
    raise TimeoutError(f"{component.role} {component.name!r} missed its deadline of {component.deadline:g} s")
