"""Every use of numba's private interfaces. `pyproject.toml` limits numba to the versions that these are tested with.

An optimisation belongs here only if it saves 5% of a feed or 20% of the compile time. Feed figures are the increase in
the median CPU time of a warm feed without it, from processes with and without it that alternate on one Redis (eight
nominators, 25,000 items, 1,000 feeds each). Compile figures are the CPU time of `Engine` start-up with an empty cache.

| Use                       | Without it                                 |
|---------------------------|--------------------------------------------|
| `NO_REFERENCE_COUNTING`   | A feed takes 20% more                      |
| `compile_entry_point`     | A feed takes 6% more                       |
| `share_machine_code`      | Compilation takes 89 s instead of 49 s     |
| `_KernelLibrary`          | Compilation takes about half as long again |
| `enable_disk_cache`       | A read-only install ignores its full cache |
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from pathlib import Path
from typing import Any

from llvmlite.binding import add_symbol, parse_assembly
from numba import types
from numba.core import caching, codegen
from numba.core.compiler_lock import global_compiler_lock

from feedloom.kernels.compilation import report_cache_unavailable

COMPILER_LOCK = global_compiler_lock  # reentrant; numba holds it while it compiles or loads any function
# Options for `numba.njit`. The function cannot allocate, and does not count references to its array arguments.
NO_REFERENCE_COUNTING = {"_nrt": False}
# Options for `numba.njit`. Only compiled code can call the function, so `_KernelLibrary` generates none for it.
NO_WRAPPERS = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_WRAPPER_PREFIXES = ("_ZN7cpython", "cfunc.")  # of the functions through which Python and C call a compiled one
_ENVIRONMENT_PREFIX = "_ZN08NumbaEnv"


class DispatcherProxy:
    """An object that compiled code calls as if it were the result of `get_dispatcher`."""

    def get_dispatcher(self) -> Any:
        raise NotImplementedError

    @property
    def _numba_type_(self) -> Any:
        return types.Dispatcher(self.get_dispatcher())


def compile_entry_point(dispatcher: Any, argument_types: tuple[Any, ...]) -> Callable[..., Any]:
    """Compile `dispatcher` for `argument_types` only, and return a callable that does not check its arguments' types.

    Other kernels can call either that entry point or `dispatcher`.
    """
    with _skip_helper_code_generation(dispatcher.targetctx.codegen()):
        entry_point: Callable[..., Any] = dispatcher.compile(argument_types)
    dispatcher.disable_compile()
    dispatcher.typingctx.insert_global(entry_point, types.Dispatcher(dispatcher))
    return entry_point


@contextmanager
def _skip_helper_code_generation(code_generator: Any) -> Iterator[None]:
    """Make numba use `_KernelLibrary` within the block. The lock excludes other threads' compilations."""
    with COMPILER_LOCK:
        previous_class = code_generator._library_class
        code_generator._library_class = _KernelLibrary
        try:
            yield
        finally:
            code_generator._library_class = previous_class


class _KernelLibrary(codegen.JITCodeLibrary):  # type: ignore[misc]
    """Optimises a function and generates its machine code only if Python can call it.

    numba does both for each helper and numpy function too, although a caller links their LLVM IR and repeats the work.
    """

    _is_helper = False

    def _optimize_functions(self, ll_module: Any) -> None:
        """Do what numba does, but create no pass manager for a declaration."""
        ll_module.data_layout = self._codegen._data_layout
        for function in ll_module.functions:
            if not function.is_declaration and not function.name.startswith(_WRAPPER_PREFIXES):
                pass_manager, pass_builder = self._codegen._function_pass_manager()
                pass_manager.run(function, pass_builder)

    def _optimize_final_module(self) -> None:
        module = self._final_module
        variable_names = [variable.name for variable in module.global_variables]
        self._is_helper = (
            any(name.startswith(_ENVIRONMENT_PREFIX) for name in variable_names)  # it is not numba's runtime
            and not any(name.startswith(codegen.RuntimeLinker.PREFIX) for name in variable_names)
            and not any(function.name.startswith(_WRAPPER_PREFIXES) for function in module.functions)
        )
        if not self._is_helper:
            super()._optimize_final_module()

    def _finalize_final_module(self) -> None:
        if not self._is_helper:
            super()._finalize_final_module()
            return
        # numba stores an address in each environment variable, so those alone are emitted.
        module = self._final_module
        self._finalize_dynamic_globals()
        names = [variable.name for variable in module.global_variables if variable.name.startswith(_ENVIRONMENT_PREFIX)]
        if names := [name for name in names if not self._codegen._engine.is_symbol_defined(name)]:
            variables = parse_assembly("\n".join(f'@"{name}" = common global ptr null' for name in names))
            variables.triple = module.triple
            variables.data_layout = module.data_layout
            self._codegen._add_module(variables)
            self._codegen._engine.finalize_object()
        self._finalized = True


def share_machine_code(dispatcher: Any, symbol_name: str) -> None:
    """Make other kernels call the compiled `dispatcher` through `symbol_name`, instead of each compiling a copy."""
    (result,) = dispatcher.overloads.values()
    add_symbol(symbol_name, result.library.get_pointer_to_function(result.fndesc.mangled_name))
    descriptor = copy(result.fndesc)
    descriptor.mangled_name = symbol_name
    dispatcher.targetctx.remove_user_function(result.entry_point)
    dispatcher.targetctx.insert_user_function(result.entry_point, descriptor)


def enable_disk_cache(dispatcher: Any, on_miss: Callable[[Path | None], object]) -> None:
    """Do what `cache=True` does, but also load from read-only directories, and never fail because of the cache.

    After a miss, `on_miss` is called with the writable cache directory, if any, and the cache is read once more.
    """
    dispatcher._cache = _KernelCache(dispatcher.py_func, on_miss)


def _define_read_only_cache(locator_class: Any) -> Any:
    """Return a cache class for the directory of `locator_class`. It raises RuntimeError unless that is read-only."""

    class ReadOnlyLocator(locator_class):  # type: ignore[misc]
        def ensure_cache_path(self) -> None:
            path = self.get_cache_path()
            if not os.path.isdir(path) or os.access(path, os.W_OK):
                raise OSError(f"{path} is not a read-only directory")

    class ReadOnlyCacheImpl(caching.CompileResultCacheImpl):  # type: ignore[misc]
        _locator_classes = (ReadOnlyLocator,)

    class ReadOnlyCache(caching.FunctionCache):  # type: ignore[misc]
        _impl_class = ReadOnlyCacheImpl

    return ReadOnlyCache


_READ_ONLY_CACHE_CLASSES = [
    _define_read_only_cache(locator_class)
    for locator_class in (caching.UserProvidedCacheLocator, caching.InTreeCacheLocator, caching.UserWideCacheLocator)
]


class _KernelCache(caching.NullCache):  # type: ignore[misc]
    """Saves to the directory that numba selects. Loads from that one, or else from a read-only one that it skips."""

    def __init__(self, function: Callable[..., Any], on_miss: Callable[[Path | None], object]) -> None:
        self._function = function
        self._on_miss = on_miss
        self._writable_cache: Any = None
        with suppress(RuntimeError):  # no cache directory is writable
            self._writable_cache = caching.FunctionCache(function)

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        """Return the cached compilation result, or None."""
        if (result := self._read_result(signature, target_context)) is not None:
            return result
        self._on_miss(None if self._writable_cache is None else Path(self._writable_cache.cache_path))
        return self._read_result(signature, target_context)

    def _read_result(self, signature: Any, target_context: Any) -> Any:
        for function_cache in self._open_caches():
            with suppress(OSError):  # for example, another user's unreadable file
                if (result := function_cache.load_overload(signature, target_context)) is not None:
                    return result
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if self._writable_cache is None:
            return
        try:
            self._writable_cache.save_overload(signature, result)
        except OSError as error:
            report_cache_unavailable(f"writing to the kernel cache failed ({error.strerror})")

    def _open_caches(self) -> Iterator[Any]:
        if self._writable_cache is not None:
            yield self._writable_cache
        for cache_class in _READ_ONLY_CACHE_CLASSES:
            with suppress(RuntimeError):
                yield cache_class(self._function)
