"""A digest of everything that determines a kernel's machine code.

numba invalidates a cached kernel only when the kernel's own source file changes, although it compiles in helpers,
intrinsics, constants and types from other files. `compile_kernel` therefore appends this digest to the cached name.
"""

import ast
import hashlib
from collections.abc import Callable, Iterator
from importlib.resources import files
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

# numba checks its own version, and these libraries are not edited in place.
_LIBRARY_PACKAGES = {"numba", "llvmlite", "numpy", "builtins", "math", "typing"}
# These modules affect every kernel without being named in it.
_COMPILER_SOURCE = "".join(
    files("feedloom.kernels").joinpath(name).read_text(encoding="utf-8") for name in ("jit.py", "numba_internals.py")
)
# Without comments, docstrings or formatting, so that editing those recompiles nothing.
_COMPILER_DIGEST = hashlib.blake2b(ast.dump(ast.parse(_COMPILER_SOURCE, optimize=2)).encode()).digest()


def compute_fingerprint(
    function: Callable[..., Any], settings: object, kernel_symbols: dict[int, str]
) -> tuple[str, list[str]]:
    """Return 16 hex digits that change when `function`, `settings` or anything that they refer to changes.

    `kernel_symbols` maps the id of each compiled kernel to its symbol name, which contains its own fingerprint.
    The second result lists the symbols of the kernels that `function` and its helpers call.
    The digest does not depend on the process, the install path or line numbers in `function` and its helpers.
    """
    visitor = _DependencyVisitor(kernel_symbols)
    description = list(visitor.describe_value((function, settings)))
    digest = hashlib.blake2b(repr(description).encode(), digest_size=8, key=_COMPILER_DIGEST)
    return digest.hexdigest(), visitor.callee_symbols


def _is_library_module(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in _LIBRARY_PACKAGES


def _list_names(code: CodeType) -> Iterator[str]:
    """Yield the global and attribute names that `code` and its nested functions use."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _list_names(constant)


class _DependencyVisitor:
    """Describes a value and its transitive dependencies as a sequence of objects that have a stable `repr`."""

    def __init__(self, kernel_symbols: dict[int, str]) -> None:
        self._kernel_symbols = kernel_symbols
        self._visit_order: dict[FunctionType, int] = {}
        self.callee_symbols: list[str] = []

    def describe_value(self, value: Any) -> Iterator[object]:
        match value:
            case _ if id(value) in self._kernel_symbols:
                self.callee_symbols.append(self._kernel_symbols[id(value)])
                yield self.callee_symbols[-1]
            case None | int() | float() | complex() | str() | bytes() | np.generic() | np.dtype():
                yield value
            case np.ndarray():
                yield value.dtype, value.shape, value.tobytes()
            case tuple() | list():
                yield len(value), getattr(value, "_fields", None)
                for element in value:
                    yield from self.describe_value(element)
            case frozenset():
                yield sorted(map(repr, value))
            case CodeType():
                yield value.co_code, value.co_names, value.co_exceptiontable, value.co_varnames[: value.co_argcount]
                yield from self.describe_value(value.co_consts)
            case FunctionType() if not _is_library_module(value.__module__):
                yield from self._describe_function(value)
            case type():
                yield value.__module__, value.__qualname__, getattr(value, "_fields", None)
                yield from self.describe_value(tuple(getattr(value, "_field_defaults", {}).values()))
            case types.Type():
                yield from self._describe_numba_type(value)
            case ir.Type():
                yield str(value)
            case _ if not isinstance(value, ModuleType) and hasattr(value, "__wrapped__"):  # a helper or an intrinsic
                yield from self.describe_value((value.__wrapped__, sorted(getattr(value, "targetoptions", {}).items())))
            case _:  # a module or a library function, as in `from math import exp`
                yield type(value).__name__, getattr(value, "__name__", None)

    def _describe_function(self, function: FunctionType) -> Iterator[object]:
        if function in self._visit_order:
            yield self._visit_order[function]
            return
        self._visit_order[function] = len(self._visit_order)
        closure = [cell.cell_contents for cell in function.__closure__ or ()]
        yield from self.describe_value((function.__module__, function.__code__, function.__defaults__, closure))
        names = list(dict.fromkeys(_list_names(function.__code__)))
        namespaces = [function.__globals__]
        for namespace in namespaces:  # grows, to resolve `module.attribute` and `package.module.attribute`
            for name in names:
                if name not in namespace:
                    continue
                value = namespace[name]
                yield from self.describe_value((name, value))
                is_project_module = isinstance(value, ModuleType) and not _is_library_module(value.__name__)
                if is_project_module and all(vars(value) is not known for known in namespaces):
                    namespaces.append(vars(value))

    def _describe_numba_type(self, numba_type: Any) -> Iterator[object]:
        """A numba type's name omits the module and the field names of each named tuple in it."""
        yield numba_type.name
        if isinstance(numba_type, types.BaseNamedTuple):
            yield from self.describe_value(numba_type.instance_class)
        if isinstance(numba_type, types.BaseTuple):
            yield from self.describe_value(tuple(numba_type))
        if isinstance(numba_type, types.StructRef):
            yield from self.describe_value((type(numba_type), tuple(numba_type.field_dict.values())))
