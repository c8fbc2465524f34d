"""A machine's directory of snapshots. It needs no lock: a file is complete before it is linked, and never changes.

A file's name is `NAMESPACE-SERVER-GENERATION-SETTINGS`, four digests, and a suffix. The name only selects a candidate.
The reader also checks that Redis's logs continue from the snapshot's positions, which contain random tokens.
"""

import logging
import os
import platform
import shutil
import stat
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path
from typing import Any

import numpy as np

from feedloom.index.snapshot_file import DamagedSnapshotError, map_snapshot, read_sequence_number, write_snapshot

DIRECTORY_VARIABLE = "FEEDLOOM_SNAPSHOT_DIR"
MAX_FILE_COUNT = 16  # over all namespaces
MAX_AGE_SECONDS = 86400.0  # since a process last mapped the file
_MAX_WRITE_SECONDS = 3600.0  # an older temporary file belongs to a process that was killed
_SUFFIX = ".snapshot"
_TEMPORARY_SUFFIX = ".tmp"
_log = logging.getLogger("feedloom")


def find_snapshot_directory() -> Path | None:
    """Return this user's directory, which may not exist, or None if snapshots are off."""
    parent = os.environ.get(DIRECTORY_VARIABLE) or os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if parent == "off" or os.name != "posix" or parent.startswith("~"):  # Windows cannot delete a mapped file
        return None
    return Path(parent).absolute() / f"feedloom-snapshots-{os.geteuid()}"


class SnapshotCache:
    """The snapshots of one namespace on one Redis. No method raises for a file system error: each logs a warning."""

    def __init__(self, directory: Path, namespace: str, server_address: str) -> None:
        self.directory = directory
        self._namespace_prefix = f"{_compute_digest(namespace)}-"
        self._server_prefix = f"{self._namespace_prefix}{_compute_digest(server_address)}-"
        self._last_warning = ""

    def get_path(self, generation: str, settings: str) -> Path:
        """Return the path of the snapshot of `generation` for processes with this code and these `settings`."""
        digest = _compute_digest(settings + _CODE_DESCRIPTION)
        return self.directory / f"{self._get_generation_prefix(generation)}{digest}{_SUFFIX}"

    def map_file(self, path: Path) -> Any:
        """Return the state in `path`, or None if it is absent, damaged, or in a directory that is not writable."""
        try:
            if not os.path.lexists(path):
                return None
            self._check_directory()
            with open(os.open(path, os.O_RDWR | os.O_NOFOLLOW), "rb") as file:
                status = os.fstat(file.fileno())
                if not stat.S_ISREG(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o077:
                    raise DamagedSnapshotError("it is not a regular file that only this user can access")
                os.utime(file.fileno())
                return map_snapshot(file, path.name)
        except FileNotFoundError:  # another process has just deleted it
            return None
        except (OSError, DamagedSnapshotError) as error:
            self._log_warning(f"Ignoring the snapshot {path}, and loading from Redis: {error}")
            self.delete_file(path)
            return None

    def write_file(self, path: Path, sequence_number: int, state: Any, records: Sequence[bytes]) -> bool:
        """Publish `state` as `path`, unless another process does so first. Returns whether `path` was published."""
        try:
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._check_directory()
            self._delete_unused_files()
            with tempfile.NamedTemporaryFile(dir=self.directory, prefix=path.name, suffix=_TEMPORARY_SUFFIX) as file:
                write_snapshot(file.file, path.name, sequence_number, state, records)  # type: ignore[arg-type]
                file.flush()
                # On tmpfs, mapping a hole allocates it, and a process gets SIGBUS if that fails.
                if (free_bytes := shutil.disk_usage(self.directory).free) < os.fstat(file.fileno()).st_size:
                    raise OSError(f"only {free_bytes:,} bytes would remain free")
                with suppress(FileExistsError):
                    os.link(file.name, path)
        except FileNotFoundError:  # an erasure or a newer generation has deleted the temporary file
            return False
        except OSError as error:
            self._log_warning(
                f"Cannot write a snapshot to {self.directory}, so this process keeps a private catalogue: {error}. "
                f"Set {DIRECTORY_VARIABLE} to a writable directory, or to off."
            )
            return False
        return True

    def delete_file(self, path: Path) -> None:
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            self._log_warning(f"Cannot delete the snapshot {path}, which may hold erased data: {error}")

    def delete_namespace(self) -> None:
        """Delete the namespace's files for every server address, since one server can have several."""
        self._delete_files(self._namespace_prefix, lambda _: True)

    def delete_other_generations(self, generation: str) -> None:
        prefix = self._get_generation_prefix(generation)
        self._delete_files(self._server_prefix, lambda path: not path.name.startswith(prefix))

    def delete_older_files(self, sequence_number: int) -> None:
        """Delete the files that lack the catalogue's change `sequence_number`."""

        def is_older(path: Path) -> bool:
            with suppress(OSError), path.open("rb") as file:
                return read_sequence_number(file) < sequence_number
            return True

        self._delete_files(self._server_prefix, is_older)

    def _get_generation_prefix(self, generation: str) -> str:
        return f"{self._server_prefix}{_compute_digest(generation)}-"

    def _check_directory(self) -> None:
        """Raise OSError unless the directory is private, and an erasure could delete its files."""
        status = self.directory.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
            raise PermissionError(f"{self.directory} is not a directory that this user owns")
        if not status.st_mode & stat.S_IWUSR or not os.access(self.directory, os.W_OK):
            raise PermissionError(f"{self.directory} is not writable")
        if status.st_mode & 0o077:
            self.directory.chmod(0o700)

    def _list_files(self, prefix: str) -> list[Path]:
        try:
            if not stat.S_ISDIR(self.directory.lstat().st_mode):
                return []
            names = os.listdir(self.directory)
        except OSError:  # usually, no snapshot was ever written
            return []
        suffixes = _SUFFIX, _TEMPORARY_SUFFIX
        return [self.directory / name for name in names if name.startswith(prefix) and name.endswith(suffixes)]

    def _delete_files(self, prefix: str, should_delete: Callable[[Path], bool]) -> None:
        for path in filter(should_delete, self._list_files(prefix)):
            self.delete_file(path)

    def _delete_unused_files(self) -> None:
        """Delete any namespace's expired files, and the least recently mapped ones until one more fits."""
        ages = {}
        for path in self._list_files(""):
            with suppress(FileNotFoundError):
                ages[path] = time.time() - path.lstat().st_mtime
        for rank, path in enumerate(sorted(ages, key=ages.__getitem__), 1):
            max_age = MAX_AGE_SECONDS if path.suffix == _SUFFIX else _MAX_WRITE_SECONDS
            if rank >= MAX_FILE_COUNT or ages[path] > max_age:
                self.delete_file(path)

    def _log_warning(self, message: str) -> None:
        if message != self._last_warning:
            _log.warning("%s", message)
        self._last_warning = message


def _compute_digest(text: str) -> str:
    return blake2b(text.encode(), digest_size=8).hexdigest()


def _describe_code() -> str:
    """Return a text that differs between any two installs that could lay out or compute a view differently."""
    hasher = blake2b()
    for package in ("builder", "index", "kernels", "storage"):
        for path in sorted((Path(__file__).parents[1] / package).glob("*.py*")):
            hasher.update(path.read_bytes())
    return f"{hasher.hexdigest()} {sys.version} {np.__version__} {platform.machine()}"


_CODE_DESCRIPTION = _describe_code()  # at import, because an upgrade may replace the files under a running process
