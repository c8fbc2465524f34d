"""The namespace's vector space. Each stored embedding has the version of its space, so two spaces are never compared.

One hash holds every space by version. The highest is current, and HSETNX decides between concurrent writers.
"""

import json
from dataclasses import asdict, dataclass, field

from feedloom.storage.generations import parse_known_fields
from feedloom.storage.keys import Keyspace
from feedloom.storage.steps import Steps, parse_map_reply


@dataclass(frozen=True, kw_only=True)
class EmbeddingSpace:
    version: int = 0
    dimension: int = 0  # 0 while the namespace accepts any dimension
    model_fingerprint: str | None = None  # None if the application supplies every vector
    model_name: str | None = field(default=None, compare=False)  # for messages; a model may have several names

    def describe(self) -> str:
        origin = "that the application supplied"
        if self.model_fingerprint is not None:
            origin = f"from the model {self.model_name!r} (fingerprint {self.model_fingerprint})"
        return f"{self.dimension}-dimensional embeddings {origin}"


def read_space(keys: Keyspace) -> Steps[EmbeddingSpace]:
    """Return the current space."""
    (reply,) = yield [("HGETALL", _get_spaces_key(keys))]
    spaces = parse_map_reply(reply)
    return _parse_space(spaces[max(spaces, key=int)]) if spaces else EmbeddingSpace()


def create_space(keys: Keyspace, space: EmbeddingSpace) -> Steps[EmbeddingSpace]:
    """Store `space` unless its version exists, and return the stored space of that version."""
    key = _get_spaces_key(keys)
    _, stored = yield [("HSETNX", key, space.version, json.dumps(asdict(space))), ("HGET", key, space.version)]
    return _parse_space(stored)


def _parse_space(stored: bytes) -> EmbeddingSpace:
    return parse_known_fields(EmbeddingSpace, json.loads(stored))


def _get_spaces_key(keys: Keyspace) -> str:
    return keys.shared_prefix + "embedding-spaces"
