"""The export format: a directory with a gzipped JSON Lines file for each kind of row, and a checksum manifest."""

import gzip
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from feedloom.errors import InputError
from feedloom.storage.embedding_space import EmbeddingSpace
from feedloom.storage.item_records import to_json

FORMAT_VERSION = 2  # increase it when an earlier release would ignore part of an export
MANIFEST_NAME = "manifest.json"
_VERSION_1_KINDS = (
    "items",
    "events",
    "follows",
    "baskets",
    "blocks",
    "interests",
    "audiences",
    "ids",
    "people",
    "exposures",
)
KINDS = (
    *_VERSION_1_KINDS,
    "feedback",
    "item_totals",
    "deployments",
    "mutes",
    "user_attributes",
    "suspensions",
)
Row = dict[str, Any]
DirectoryPath = str | os.PathLike[str]


class ArchiveManifest(BaseModel):
    version: int
    namespace: str
    time: float
    rows: dict[str, int]
    sha256: dict[str, str]
    embedding_space: EmbeddingSpace | None = None


class ArchiveWriter:
    """Appends rows to the files of an export, and counts them by kind."""

    def __init__(self, directory: Path, exit_stack: ExitStack) -> None:
        self.row_counts = dict.fromkeys(KINDS, 0)
        self._files = {
            kind: exit_stack.enter_context(gzip.GzipFile(_get_table_path(directory, kind), "wb", 1)) for kind in KINDS
        }

    def add_rows(self, kind: str, rows: Iterable[Row]) -> None:
        self.add_lines(kind, [to_json(row) + "\n" for row in rows])

    def add_lines(self, kind: str, lines: list[str]) -> None:
        """Append rows that are already encoded as JSON lines."""
        self.row_counts[kind] += len(lines)
        self._files[kind].write("".join(lines).encode())


@contextmanager
def write_archive(
    target: DirectoryPath, namespace: str, time: float, embedding_space: EmbeddingSpace | None = None
) -> Iterator[ArchiveWriter]:
    """Yield a writer, and publish the export at `target` only if the block succeeds. Its files have mode 0600.

    An existing `target` may be a mount point, a symbolic link or the working directory, so it is filled, not replaced.
    """
    target = Path(target).absolute()
    staging_directory = None
    try:
        target_exists = target.exists()
        if target_exists and (not target.is_dir() or any(target.iterdir())):
            raise InputError(f"{target} already exists; export to a new or empty directory")
        staging_directory = Path(
            tempfile.mkdtemp(".partial", f"{target.name}.", target if target_exists else target.parent)
        )
        with ExitStack() as exit_stack:
            writer = ArchiveWriter(staging_directory, exit_stack)
            yield writer
        checksums = {kind: _compute_sha256(_get_table_path(staging_directory, kind)) for kind in KINDS}
        manifest = ArchiveManifest(
            version=FORMAT_VERSION,
            namespace=namespace,
            time=time,
            rows=writer.row_counts,
            sha256=checksums,
            embedding_space=embedding_space,
        )
        (staging_directory / MANIFEST_NAME).write_text(
            manifest.model_dump_json(indent=2, exclude_none=True), encoding="utf-8"
        )
        for path in staging_directory.iterdir():
            with path.open("ab") as file:
                os.fsync(file.fileno())
            with suppress(PermissionError):  # some network shares do not support file modes
                path.chmod(0o600)
        if target_exists:
            # The manifest moves last, because it marks the export as complete.
            for path in (
                *(_get_table_path(staging_directory, kind) for kind in KINDS),
                staging_directory / MANIFEST_NAME,
            ):
                path.replace(target / path.name)
        else:
            staging_directory.replace(target)
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror}") from error
    finally:
        if staging_directory is not None:
            shutil.rmtree(staging_directory, ignore_errors=True)


class Archive:
    """An export whose files have been verified against its manifest's checksums."""

    def __init__(self, directory: DirectoryPath) -> None:
        self.directory = Path(directory)
        try:
            self.manifest = ArchiveManifest.model_validate_json((self.directory / MANIFEST_NAME).read_bytes())
            if self.manifest.version > FORMAT_VERSION:
                raise InputError(f"{directory} is an export of version {self.manifest.version}; upgrade feedloom")
            self._kinds = _VERSION_1_KINDS if self.manifest.version == 1 else KINDS
            for kind in self._kinds:
                if _compute_sha256(path := _get_table_path(self.directory, kind)) != self.manifest.sha256.get(kind):
                    raise InputError(f"{path} was damaged or changed after the export: its checksum differs")
        except OSError as error:
            raise InputError(f"{directory} is not a complete export: {error.filename}: {error.strerror}") from error
        except ValidationError as error:
            raise InputError(f"{self.directory / MANIFEST_NAME} is not the manifest of an export") from error

    def read_rows(self, kind: str) -> Iterator[Row]:
        if kind not in self._kinds:
            return
        with gzip.open(_get_table_path(self.directory, kind)) as file:
            while lines := file.readlines(1 << 20):
                yield from json.loads(b"[%s]" % b",".join(lines))


def _get_table_path(directory: Path, kind: str) -> Path:
    return directory / f"{kind}.jsonl.gz"


def _compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
