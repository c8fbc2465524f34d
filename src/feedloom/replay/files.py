"""Atomic writes of output files."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from feedloom.errors import InputError


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raise `InputError` unless a file can be written at `path`. Call it before a long computation."""
    path = Path(path)
    directory = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a directory")
    if not directory.is_dir():
        raise InputError(f"cannot write {path}: {directory} is not a directory")
    if not os.access(directory, os.W_OK | os.X_OK):
        raise InputError(f"cannot write {path}: {directory} is read-only")


def write_atomically(texts: Mapping[Path, str]) -> None:
    """Write each text to a temporary file, then rename them all, so that a failed write replaces no file."""
    temporary_paths = {path: path.with_name(f".{path.name}.{os.getpid()}") for path in texts}
    try:
        for path, temporary_path in temporary_paths.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary_path.write_text(texts[path], encoding="utf-8")
        for path, temporary_path in temporary_paths.items():
            temporary_path.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
    finally:
        for temporary_path in temporary_paths.values():
            with suppress(OSError):
                temporary_path.unlink()
