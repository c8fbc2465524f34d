"""Computes embeddings of text with a model2vec model, which needs the `embeddings` extra."""

import re
from collections.abc import Sequence
from hashlib import blake2b
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
lazy from model2vec import StaticModel

from feedloom.errors import ConfigError

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class ModelSource:
    """The configured model. Only `load_encoder` reads or downloads it, so a process that only serves never does."""

    def __init__(self, name: str, base_directory: Path) -> None:
        """`name` is a directory, relative to `base_directory`, or else a hub name. Raises ValueError."""
        directory = base_directory / Path(name).expanduser()
        if not directory.is_dir() and not _HUB_NAME.fullmatch(name):
            raise ValueError(f"{directory} is not a directory, and {name!r} is not a hub name of the form OWNER/MODEL")
        if find_spec("model2vec") is None:
            raise ValueError("an embedding model needs model2vec; pip install 'feedloom[embeddings]'")
        self.name = name
        self.encoder: TextEncoder | None = None
        self.directory = directory.absolute() if directory.is_dir() else None
        self._location = str(self.directory or name)

    def load_encoder(self) -> TextEncoder:
        """Return the encoder. The first call may download the model. Raises ConfigError."""
        if self.encoder is None:
            try:
                self.encoder = TextEncoder(StaticModel.from_pretrained(self._location, force_download=False))
            except Exception as error:  # the hub client, the tokenizer and safetensors each have their own types
                raise ConfigError(f"embeddings.model: cannot load {self._location!r}: {error}") from error
        return self.encoder


class TextEncoder:
    """A loaded model. `fingerprint` identifies its weights and vocabulary, whatever its name or location."""

    def __init__(self, model: StaticModel) -> None:
        self._model = model
        self.dimension: int = model.dim
        digest = blake2b("\0".join(model.tokens).encode(), digest_size=8)
        for parameters in (model.embedding, model.weights, model.token_mapping):
            if parameters is not None:
                digest.update(np.ascontiguousarray(parameters).data)
        self.fingerprint = digest.hexdigest()

    def encode_texts(self, texts: Sequence[str]) -> NDArray[np.floating]:
        """Return shape (len(texts), dimension). A text with no token of the vocabulary gets zeros."""
        return self._model.encode(list(texts), normalize=True)
