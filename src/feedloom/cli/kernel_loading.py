"""Compiles kernels on several cores. Child processes run this module, and share their work through the disk cache."""

import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module

from feedloom.kernels import compilation
from feedloom.kernels.discovery import list_kernel_modules
lazy from feedloom.kernels import jit

MAX_DEFAULT_JOBS = 4  # each process takes several hundred MB
# The built-in configuration calls few kernels of these modules, so children compile them last.
_LOW_PRIORITY_MODULES = (
    "feedloom.index.cooccurrence",
    "feedloom.index.embedding_queries",
    "feedloom.index.recent_trials",
    "feedloom.index.words",
    "feedloom.models.tree_ensemble",
    "feedloom.nomination.exploration",
    "feedloom.predictor",
    "feedloom.ranking.engagement_rates",
    "feedloom.ranking.model_features",
    "feedloom.storage.attribution",
)


@contextmanager
def compile_in_parallel(job_count: int | None = None) -> Iterator[None]:
    """At the block's first cache miss, start `job_count - 1` processes that compile kernels until the block ends."""
    child_count = (job_count or min(os.process_cpu_count() or 1, MAX_DEFAULT_JOBS)) - 1
    pending_indices = list(range(child_count))
    with ExitStack() as stack:

        def start_children() -> None:
            while pending_indices:
                arguments = map(str, (pending_indices.pop() / child_count, os.getpid()))
                command = [sys.executable, "-P", "-m", __name__, *arguments]
                with suppress(OSError):  # this process compiles whatever a child does not, and reports any error
                    streams = subprocess.DEVNULL
                    child = stack.enter_context(
                        subprocess.Popen(command, stdin=streams, stdout=streams, stderr=streams)
                    )
                    stack.callback(child.kill)

        compilation.listeners.append(start_children)
        stack.callback(compilation.listeners.remove, start_children)
        yield


def import_kernels() -> list[jit.Kernel]:
    """Import every module that defines a kernel, and return all kernels without loading any."""
    with compilation.defer_kernels():
        import_module("feedloom.engine")  # first, so that kernels are listed in the order of an engine's import
        for module_name in list_kernel_modules():
            import_module(module_name)
    return jit.list_kernels()


def load_each(kernels: Sequence[jit.Kernel]) -> Iterator[jit.Kernel]:
    """Load and yield each of `kernels`. Those that another process is compiling come last."""
    locked_kernels = []
    for kernel in kernels:
        try:
            kernel.load(wait=False)
        except BlockingIOError:
            locked_kernels.append(kernel)
        else:
            yield kernel
    for kernel in locked_kernels:
        kernel.load()
        yield kernel


def _run_child(start_fraction: float, parent_pid: int) -> None:
    """Compile in the reverse of the parent's order, from `start_fraction` of the way, until the parent exits."""
    kernels = import_kernels()[::-1]
    start = int(start_fraction * len(kernels))
    kernels = kernels[start:] + kernels[:start]
    kernels.sort(key=lambda kernel: kernel.name.startswith(_LOW_PRIORITY_MODULES))
    with compilation.require_cache():
        for _ in load_each(kernels):
            if os.getppid() != parent_pid:
                return


if __name__ == "__main__":
    _run_child(float(sys.argv[1]), int(sys.argv[2]))
