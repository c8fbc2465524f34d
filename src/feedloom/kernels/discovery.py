"""Finds the modules that define kernels, since the engine imports some of them only on first use."""

from functools import cache
from pathlib import Path


@cache
def list_kernel_modules() -> tuple[str, ...]:
    """Return the name of every module of this package that uses `compile_kernel`, without importing any."""
    package_directory = Path(__file__).parents[1]
    paths = [path for path in sorted(package_directory.rglob("*.py")) if b"\n@compile_kernel(" in path.read_bytes()]
    return tuple(".".join(path.relative_to(package_directory.parent).with_suffix("").parts) for path in paths)
