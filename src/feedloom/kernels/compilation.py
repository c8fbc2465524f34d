"""When a process compiles its kernels, and what it does around each compilation. It does not import numba."""

import gc
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
lazy import fcntl

LOCK_TIMEOUT_SECONDS = 120.0  # a process that is suspended while it compiles delays the others by this much
_LOCK_POLL_SECONDS = 0.02
_logger = logging.getLogger("feedloom")

listeners: list[Callable[[], None]] = []  # called before each compilation whose result can be cached
_logged_messages: set[str] = set()
_is_deferring = False
_is_cache_required = False


class CacheUnavailableError(Exception):
    """A kernel cannot be cached, within `require_cache`."""


@contextmanager
def defer_kernels() -> Iterator[None]:
    """Make the kernels that are imported within the block load at their first call."""
    global _is_deferring
    was_deferring = _is_deferring
    _is_deferring = True
    try:
        yield
    finally:
        _is_deferring = was_deferring


def is_deferring() -> bool:
    return _is_deferring


@contextmanager
def require_cache() -> Iterator[None]:
    """Raise CacheUnavailableError within the block, instead of compiling a kernel that no later process can load."""
    global _is_cache_required
    _is_cache_required = True
    try:
        yield
    finally:
        _is_cache_required = False


@contextmanager
def begin_compilation(cache_directory: Path | None, kernel_name: str, wait: bool) -> Iterator[None]:
    """Announce a compilation, lock the kernel against other processes, and pause the garbage collector.

    `cache_directory` is None if none is writable. Without `wait`, raises BlockingIOError if the kernel is locked.
    """
    with ExitStack() as stack:
        if cache_directory is None:
            report_cache_unavailable(
                "the kernel cache has no entry for this code, numba version and CPU, and no cache directory is writable"
            )
        else:
            _warn_once("feedloom is compiling its kernels. That takes up to two minutes, and later starts reuse them.")
            for listener in listeners:
                listener()
            stack.enter_context(_lock_file(cache_directory / f"{kernel_name}.lock", wait))
        if gc.isenabled():  # numba allocates millions of objects, and collections took 8% of its time
            gc.disable()
            stack.callback(gc.enable)
        yield


def report_cache_unavailable(cause: str) -> None:
    if _is_cache_required:
        raise CacheUnavailableError(cause)
    _warn_once(
        f"feedloom is compiling its kernels, which takes up to two minutes at every start, because {cause}. "
        "Run `feedloom compile` while the install is writable, on this CPU model, "
        "or set NUMBA_CACHE_DIR to a writable directory that persists between starts."
    )


def _warn_once(message: str) -> None:
    if message not in _logged_messages:
        _logged_messages.add(message)
        _logger.warning(message)


@contextmanager
def _lock_file(path: Path, wait: bool) -> Iterator[None]:
    """Hold a lock on `path` if the file system allows it. The lock only prevents duplicate work."""
    with ExitStack() as stack:
        try:
            if sys.platform != "win32":
                descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
                stack.callback(os.close, descriptor)
                _acquire_lock(descriptor, wait)
                stack.callback(_remove_file, path)
        except BlockingIOError:
            if not wait:
                raise
        except OSError:
            pass
        yield


def _acquire_lock(descriptor: int, wait: bool) -> None:
    deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
    while True:
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except BlockingIOError:
            if not wait or time.monotonic() > deadline:
                raise
        time.sleep(_LOCK_POLL_SECONDS)


def _remove_file(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
