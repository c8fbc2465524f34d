"""The result of `fit`, and its output files."""

import os
from dataclasses import dataclass, field
from hashlib import blake2b
from pathlib import Path

from feedloom.config.bundle import ConfigBundle
from feedloom.config.loading import read_table
from feedloom.config.schema import Table
from feedloom.config.toml_writer import format_config
from feedloom.errors import InputError
from feedloom.models.model_file import RankerModel
from feedloom.replay import files
from feedloom.replay.protocol import format_cutoff
from feedloom.replay.results import Report

CONFIG_FILE_NAME = "feed.toml"
_HEADER_PREFIX = "# Written by `feedloom fit`"


@dataclass(frozen=True)
class Fitted:
    """A fitted configuration and its models."""

    surface: str
    choice: str  # the selected variant: "given", "tuned" or "learned"
    until: float  # the training cutoff in Unix seconds; only earlier records were used
    report: Report  # of all variants, on the validation window
    config: Table  # its learned rankers name keys of `models`
    models: dict[str, RankerModel] = field(repr=False)
    variant: str | None = None  # the name of the variant that holds the result, if it did not replace the surface
    is_improvement: bool = False  # whether `choice` is significantly better than the surface, and a replaced variant

    def create_bundle(self) -> ConfigBundle:
        """Return the configuration with its models, for `Engine` or `deploy`."""
        contents = {name: model.model_dump_json().encode() for name, model in self.models.items()}
        return ConfigBundle(read_table(self.config), contents)

    def format_cutoff(self) -> str:
        return format_cutoff(self.until, is_shuffled=self.report.start is None)

    def save(self, directory: str | os.PathLike[str]) -> Path:
        """Write `feed.toml` and the model files to `directory`, and return the path of `feed.toml`.

        If an existing `feed.toml` no longer matches the checksum in its header, a backup of it is written too.
        """
        path = check_output_directory(directory)
        texts = {path.with_name(name): model.model_dump_json() for name, model in self.models.items()}
        previous_text = _read_if_exists(path)
        previous_header, _, previous_body = previous_text.partition("\n")
        if previous_text and not previous_header.endswith(_compute_checksum(previous_body)):
            texts[path.with_name(f"feed.edited-{_compute_checksum(previous_text)}.toml")] = previous_text
        body = "\n" + format_config(self.config)
        header = f"{_HEADER_PREFIX}: {self.surface} has seen the log before {self.format_cutoff()}."
        texts[path] = f"{header} Checksum {_compute_checksum(body)}\n{body}"
        files.write_atomically(texts)
        return path


def check_output_directory(directory: str | os.PathLike[str]) -> Path:
    """Return the path of `feed.toml` in `directory`. Raise `InputError` if it is unwritable or not from `fit`."""
    path = Path(directory, CONFIG_FILE_NAME)
    files.check_writable(path)
    if path.exists() and not _read_if_exists(path).startswith(_HEADER_PREFIX):
        raise InputError(f"{path} was not written by `fit`, so it is not replaced; choose another directory")
    return path


def _read_if_exists(path: Path) -> str:
    """Return the text of `path`, or "" if it does not exist."""
    try:
        return path.read_text(encoding="utf-8-sig") if path.exists() else ""
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', 'it is not UTF-8')}") from error


def _compute_checksum(text: str) -> str:
    return blake2b(text.encode(), digest_size=4).hexdigest()
