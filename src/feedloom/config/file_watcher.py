"""Detects changes to a configuration file and to the files that it references."""

import os
from collections.abc import Iterable

FilePath = str | os.PathLike[str]
FileSignatures = dict[FilePath, tuple[int, ...]]


class FileWatcher:
    """Polls file signatures. Create it before reading the file, so that no change is missed.

    `loaded_signatures` identifies the version that the caller last tried to load.
    """

    def __init__(self, path: FilePath | None) -> None:
        self._path = path or ""
        self.loaded_signatures = {self._path: _read_signature(self._path)}
        self._polled_signatures = self.loaded_signatures

    def read_signatures(self) -> FileSignatures:
        """Return the current signature of each watched file."""
        return {path: _read_signature(path) for path in self.loaded_signatures}

    def watch_paths(self, referenced_paths: Iterable[FilePath]) -> None:
        """Watch `referenced_paths` in addition to the configuration file, replacing the previous ones."""
        self.loaded_signatures = {
            path: self.loaded_signatures.get(path) or _read_signature(path) for path in (self._path, *referenced_paths)
        }

    def has_changed(self) -> bool:
        """Return whether the files differ from the loaded version and are unchanged since the previous poll.

        Two equal polls are required because a partially written file may be valid TOML.
        """
        previous = self._polled_signatures
        self._polled_signatures = self.read_signatures()
        return previous == self._polled_signatures != self.loaded_signatures


def _read_signature(path: FilePath) -> tuple[int, ...]:
    """Return the file's inode, size and timestamps, or () if it is inaccessible.

    Symbolic links are followed, so the swap of a Kubernetes ConfigMap changes the signature.
    """
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
