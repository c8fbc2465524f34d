"""Invalidation of cached kernels, read-only installs and bounds checks. Each start is a new process."""

import fcntl
import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest

import feedloom

DEPENDENCIES_SOURCE = """
from typing import NamedTuple
import numpy as np
from numba import types
from numba.extending import intrinsic
from feedloom.kernels.jit import compile_kernel, inline_kernel

SCALAR = 100
TUPLE = (200, 0)
ARRAY = np.array([300])
RECORD = np.dtype([("first", "i8"), ("second", "i8")])

class Pair(NamedTuple):
    left: int; right: int

def emit_constant(context):
    return context.get_constant(types.int64, 400)

@intrinsic
def get_constant(typing_context):
    return types.int64(), lambda context, builder, signature, arguments: emit_constant(context)

@inline_kernel
def add_default(value, increment=500):
    return value + increment

@inline_kernel
def call_intrinsic():
    return get_constant()

@compile_kernel()
def get_result():
    return 600
"""
KERNELS_SOURCE = """
import numpy as np
from numba import types
from feedloom.kernels.jit import compile_kernel
import dependencies
from dependencies import ARRAY, RECORD, TUPLE, Pair, add_default, call_intrinsic, get_result

@compile_kernel()
def use_module_attribute(): return dependencies.SCALAR
@compile_kernel()
def use_tuple(): return TUPLE[0]
@compile_kernel()
def use_array(): return ARRAY[0]
@compile_kernel()
def use_intrinsic(): return call_intrinsic()
@compile_kernel()
def use_default(): return add_default(0)
@compile_kernel()
def use_kernel(): return get_result()
@compile_kernel(types.int64[::1])
def use_dtype(words): return words.view(RECORD)[0].first
@compile_kernel(types.NamedUniTuple(types.int64, 2, Pair))
def use_named_tuple(pair): return pair.left
@compile_kernel(types.int64[::1])
def use_nothing(words): return words[0]

words = np.array([1, 2])
calls = {use_dtype: [words], use_named_tuple: [Pair(1, 2)], use_nothing: [words]}
kernels = {name: kernel for name, kernel in globals().items() if name.startswith("use_")}
results = {name: int(kernel(*calls.get(kernel, []))) for name, kernel in kernels.items()}
"""
BOUNDS_SOURCE = """
import numpy as np
from numba import types
from feedloom.kernels.jit import compile_kernel, inline_kernel, inline_source

@inline_kernel
def read_in_helper(values): return values[np.uint64(1)]
@inline_source
def read_in_source(values): return values[1]
@compile_kernel(types.int64[::1])
def call_helper(values): return read_in_helper(values)
@compile_kernel(types.int64[::1])
def call_source(values): return read_in_source(values)
@compile_kernel(types.int64[::1], checked=False)
def call_kernel(values): return call_helper(values)

results = {}
for kernel in call_helper, call_source, call_kernel:
    try:
        results[len(results)] = int(kernel(np.array([1, 2])[:1]))
    except IndexError:
        results[len(results)] = "IndexError"
"""
RUNNER_SOURCE = """
import json
from numba.core import event

with event.install_recorder("numba:compile") as recorder:
    import kernels
names = {entry.data["dispatcher"].py_func.__name__ for _, entry in recorder.buffer}
print(json.dumps([kernels.results, sorted(names)]))
"""
DEFERRED_SOURCE = """
from feedloom.kernels.compilation import defer_kernels

with defer_kernels():
    from definitions import use_kernel
try:
    use_kernel.load(wait=False)
    results = {"use_kernel": use_kernel()}
except BlockingIOError:
    results = {}
"""
ORIGINAL_RESULTS = {
    "use_module_attribute": 100,
    "use_tuple": 200,
    "use_array": 300,
    "use_intrinsic": 400,
    "use_default": 500,
    "use_kernel": 600,
    "use_dtype": 1,
    "use_named_tuple": 1,
    "use_nothing": 1,
}


class ProcessResult(NamedTuple):
    results: dict
    compiled_names: list
    stderr: str


@pytest.fixture
def install_directory(tmp_path):
    directory = tmp_path / "install"
    directory.mkdir()
    (directory / "dependencies.py").write_text(DEPENDENCIES_SOURCE)
    (directory / "kernels.py").write_text(KERNELS_SOURCE)
    return directory


def run_kernels(directory, **variables):
    """Import `kernels.py` in a new process whose home directory is also `directory`."""
    # Root ignores file permissions, unless the child process drops that capability.
    prefix = ["setpriv", "--bounding-set", "-dac_override", "--inh-caps", "-dac_override"] if os.geteuid() == 0 else []
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(directory),
        "PYTHONPATH": os.pathsep.join([str(directory), str(Path(feedloom.__file__).parents[1])]),
        "PYTHONDONTWRITEBYTECODE": "1",
    }
    command = [*prefix, sys.executable, "-c", RUNNER_SOURCE]
    process = subprocess.run(command, env=environment | variables, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return ProcessResult(*json.loads(process.stdout), process.stderr)


@contextmanager
def make_read_only(directory):
    directories = [directory, *(path for path in directory.rglob("*") if path.is_dir())]
    for path in directories:
        path.chmod(0o555)
    try:
        yield
    finally:
        for path in directories:
            path.chmod(0o755)


def replace_text(path, replacements):
    text = path.read_text()
    for old, new in replacements.items():
        text = text.replace(old, new)
    path.write_text(text)


def test_editing_a_dependency_in_another_file_recompiles_only_its_dependents(install_directory):
    assert run_kernels(install_directory).results == ORIGINAL_RESULTS
    replacements = {f"{n}00": f"{n}01" for n in range(1, 7)}
    replacements['("first", "i8"), ("second", "i8")'] = '("second", "i8"), ("first", "i8")'
    replacements["left: int; right: int"] = "right: int; left: int"
    replace_text(install_directory / "dependencies.py", replacements)

    after_edit = run_kernels(install_directory)
    assert after_edit.results == {name: value + 1 for name, value in ORIGINAL_RESULTS.items()} | {"use_nothing": 1}
    assert "use_nothing" not in after_edit.compiled_names


def test_a_read_only_install_loads_its_cache_and_saves_missing_kernels_elsewhere(install_directory, tmp_path):
    run_kernels(install_directory)
    install_directory = install_directory.rename(tmp_path / "moved")
    with make_read_only(install_directory):
        assert run_kernels(install_directory) == (ORIGINAL_RESULTS, [], "")

    for path in install_directory.glob("__pycache__/kernels.use_tuple*"):
        path.unlink()
    variables = {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    with make_read_only(install_directory):
        process = run_kernels(install_directory, **variables)
        assert (process.results, process.compiled_names) == (ORIGINAL_RESULTS, ["use_tuple"])
        assert process.stderr.count("feedloom is compiling its kernels") == 1
        assert run_kernels(install_directory, **variables) == (ORIGINAL_RESULTS, [], "")


def test_an_install_without_a_usable_cache_logs_one_warning(install_directory):
    with make_read_only(install_directory):
        process = run_kernels(install_directory)
    assert process.results == ORIGINAL_RESULTS
    (warning,) = process.stderr.splitlines()
    assert "no cache directory is writable" in warning
    assert "set NUMBA_CACHE_DIR" in warning


def test_a_deferred_kernel_compiles_only_itself_and_its_callees_unless_another_process_does(install_directory):
    (install_directory / "definitions.py").write_text(KERNELS_SOURCE.partition("words = ")[0])
    (install_directory / "kernels.py").write_text(DEFERRED_SOURCE)
    (install_directory / "__pycache__").mkdir()
    with (install_directory / "__pycache__/definitions.use_kernel.lock").open("w") as lock_file:
        fcntl.lockf(lock_file, fcntl.LOCK_EX)
        assert run_kernels(install_directory)[:2] == ({}, ["get_result"])
    assert run_kernels(install_directory)[:2] == ({"use_kernel": 600}, ["use_kernel"])
    assert not list(install_directory.rglob("*.lock"))


def test_bounds_checks_reach_inlined_helpers_and_have_separate_cache_entries(install_directory):
    (install_directory / "kernels.py").write_text(BOUNDS_SOURCE)
    assert list(run_kernels(install_directory).results.values()) == [2, 2, 2]
    assert list(run_kernels(install_directory, NUMBA_BOUNDSCHECK="1").results.values()) == ["IndexError"] * 3
    unchecked_again = run_kernels(install_directory)
    assert list(unchecked_again.results.values()) == [2, 2, 2]
    assert unchecked_again.compiled_names == []
