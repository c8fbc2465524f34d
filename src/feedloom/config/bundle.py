"""A configuration together with the content of the files that it references, such as models."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from feedloom.errors import ConfigError

MAX_REFERENCED_FILE_BYTES = 64 << 20


class ConfigBundle(dict[str, Any]):
    """A configuration dict, accepted wherever one is. Its paths name entries of `files`, never local files."""

    def __init__(self, table: Mapping[str, Any], files: Mapping[str, bytes]) -> None:
        super().__init__(table)
        self.files = dict(files)

    def to_json_value(self) -> dict[str, Any]:
        """Latin-1 maps each byte to one character, so any file is valid JSON text."""
        return {"config": dict(self), "files": {name: data.decode("latin-1") for name, data in self.files.items()}}

    @classmethod
    def from_json_value(cls, value: Mapping[str, Any]) -> Self:
        return cls(value["config"], {name: text.encode("latin-1") for name, text in value["files"].items()})

    def pack(self) -> bytes:
        """Return the bundle as compressed JSON. Raises ConfigError if it holds anything but data."""
        return zlib.compress(json.dumps(self.to_json_value(), default=_reject_value).encode())

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        """Reverse `pack`. Raises ConfigError if `packed` is incomplete."""
        try:
            return cls.from_json_value(json.loads(zlib.decompress(packed)))
        except (zlib.error, ValueError, LookupError) as error:
            raise ConfigError("its stored data is missing or corrupt; deploy it again") from error


class ConfigFiles:
    """Reads the files that a configuration references, each once, from `base_directory` or from a `bundle`."""

    def __init__(self, base_directory: Path, bundle: ConfigBundle | None = None) -> None:
        self.base_directory = base_directory
        self.contents: dict[str, bytes] = {}  # of the files read so far, by their name in the configuration
        self._bundle = bundle

    def get_path(self, name: str) -> Path:
        """Return the path of the file `name`, which for a bundle is only a label."""
        return self.base_directory / name if self._bundle is None else Path(name)

    def list_local_paths(self) -> set[Path]:
        return set(map(self.get_path, self.contents)) if self._bundle is None else set()

    def read_model(self, name: str) -> bytes:
        """Return the content of the model file `name`. Raises ValueError."""
        if name not in self.contents:
            if self._bundle is None:
                self.contents[name] = read_model_bytes(self.get_path(name))
            elif name in self._bundle.files:
                self.contents[name] = self._bundle.files[name]
            else:
                raise ValueError(f"cannot read the model {name}: it is not among the bundle's files")
        return self.contents[name]


def read_model_bytes(path: Path) -> bytes:
    """Return the content of a model file. Raises ValueError if it is unreadable or too large."""
    try:
        if path.stat().st_size > MAX_REFERENCED_FILE_BYTES:
            raise ValueError(f"{path} is larger than {MAX_REFERENCED_FILE_BYTES >> 20} MB, the limit for a model")
        return path.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read the model {path}: {error.strerror}") from error


def _reject_value(value: object) -> None:
    raise ConfigError(
        f"a deployed configuration holds only strings, numbers, booleans, lists and tables, not {value!r:.80}"
    )
