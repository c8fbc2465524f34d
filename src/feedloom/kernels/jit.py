"""Decorators that compile kernels, and constructors of their argument types.

A kernel is compiled for one signature when its module is imported, so no request waits for the compiler. Only within
`compilation.defer_kernels` does it wait for its first call.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property, update_wrapper
from typing import Any, cast

import numba
import numpy as np
from numba import types

from feedloom.kernels.compilation import begin_compilation, is_deferring
from feedloom.kernels.fingerprint import compute_fingerprint
from feedloom.kernels.numba_internals import (
    COMPILER_LOCK,
    NO_REFERENCE_COUNTING,
    NO_WRAPPERS,
    DispatcherProxy,
    compile_entry_point,
    enable_disk_cache,
    share_machine_code,
)

ALWAYS_CHECK_TYPES = False  # overrides `checked=False`; tests set it before they import any kernel

_kernels: dict[str, Kernel] = {}  # by symbol name. A dispatcher owns its machine code, so it must outlive every caller.
_kernel_symbols: dict[int, str] = {}  # by the id of each object that `compile_kernel` has returned


class Kernel(DispatcherProxy):
    """A function that is compiled, or loaded from the disk cache, by `load` or by its first call."""

    def __init__(self, function: Any, argument_types: tuple[Any, ...], checked: bool, options: dict[str, Any]) -> None:
        # numba's own cache key omits NUMBA_BOUNDSCHECK.
        settings = (argument_types, sorted(options.items()), bool(numba.config.BOUNDSCHECK))
        fingerprint, callee_symbols = compute_fingerprint(function, settings, _kernel_symbols)
        self.name = f"{function.__module__}.{function.__qualname__}"
        self.symbol_name = f"{self.name}_{fingerprint}"
        function.__qualname__ += f"_{fingerprint}"
        self._callees = [_kernels[symbol] for symbol in callee_symbols]
        self._function = function
        self._argument_types = argument_types
        self._is_checked = checked or ALWAYS_CHECK_TYPES
        self._options = options
        self._dispatcher: Any = None
        self._callable: Callable[..., Any] | None = None

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return (self._callable or self.load())(*arguments, **keywords)

    def get_dispatcher(self) -> Any:
        self.load()
        return self._dispatcher

    def load(self, wait: bool = True) -> Callable[..., Any]:
        """Return the compiled function. Without `wait`, raise BlockingIOError if another process is compiling it."""
        with COMPILER_LOCK:
            if self._callable is None:
                for callee in self._callees:
                    callee.load(wait)
                self._callable = self._compile(wait)
            return self._callable

    def _compile(self, wait: bool) -> Callable[..., Any]:
        dispatcher = numba.njit(error_model="numpy", no_cfunc_wrapper=True, **self._options)(self._function)
        with ExitStack() as stack:
            enable_disk_cache(dispatcher, lambda path: stack.enter_context(begin_compilation(path, self.name, wait)))
            entry_point = compile_entry_point(dispatcher, self._argument_types)
        share_machine_code(dispatcher, self.symbol_name)
        self._dispatcher = dispatcher
        return cast(Callable[..., Any], dispatcher if self._is_checked else entry_point)


class _InlineKernel(DispatcherProxy):
    """A helper. Kernels link a version without machine code, and a call from Python compiles another."""

    def __init__(self, function: Callable[..., Any]) -> None:
        update_wrapper(self, function)
        self._function = function

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._python_dispatcher(*arguments, **keywords)

    def get_dispatcher(self) -> Any:
        return self._linked_dispatcher

    @cached_property
    def _linked_dispatcher(self) -> Any:
        return numba.njit(error_model="numpy", forceinline=True, **NO_REFERENCE_COUNTING, **NO_WRAPPERS)(self._function)

    @cached_property
    def _python_dispatcher(self) -> Any:
        return numba.njit(error_model="numpy")(self._function)


def make_array_type(dtype: Any) -> Any:
    """Return the numba type of a contiguous, read-only 1-D array. It also accepts a writable array."""
    return types.Array(dtype, 1, "C", readonly=True)


def make_record_array_type(dtype: Any, readonly: bool = False) -> Any:
    """Return the numba type of a contiguous 1-D array of the structured numpy `dtype`."""
    return numba.typeof(np.empty(0, dtype)).copy(readonly=readonly)


def compile_kernel[F: Callable[..., Any]](
    *argument_types: Any, checked: bool = True, **options: Any
) -> Callable[[F], F]:
    """Return a decorator that compiles a function for `argument_types`, or loads it from the disk cache.

    `options` go to `numba.njit`. A kernel holds the GIL unless `nogil=True`, so its writes to shared arrays are atomic.

    With `checked=False`, a call from Python skips numba's check of the argument types, and a wrong type can crash the
    process. Pass such a kernel only arrays that feedloom created, or results of `to_int32_array` or `to_float64_array`.
    """

    def compile_function(function: F) -> F:
        kernel = Kernel(function, argument_types, checked, options)
        kernel = _kernels.setdefault(kernel.symbol_name, kernel)  # a reloaded module defines its kernels again
        result = kernel if is_deferring() else kernel.load()
        _kernel_symbols[id(result)] = kernel.symbol_name
        return cast(F, result)

    return compile_function


def inline_kernel[F: Callable[..., Any]](function: F) -> F:
    """Mark a helper that LLVM inlines into the kernels that call it. It cannot allocate, and counts no references."""
    return cast(F, _InlineKernel(function))


def inline_source[F: Callable[..., Any]](function: F) -> F:
    """Mark a helper that numba inlines before type inference. Unlike an `inline_kernel`, it can allocate."""
    return cast(F, numba.njit(inline="always")(function))


def list_kernels() -> list[Kernel]:
    """Return the kernels of the imported modules. Each follows those that it calls."""
    return list(_kernels.values())


def load_kernels() -> None:
    """Load every deferred kernel, for a caller that is about to run kernels under a timeout."""
    for kernel in list_kernels():
        kernel.load()
