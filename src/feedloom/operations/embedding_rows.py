"""Embeddings in an export: the manifest has their space, and an item's row has its vector as a list of numbers."""

from feedloom.engine.embedding_writer import EmbeddingWriter
from feedloom.errors import InputError
from feedloom.operations.archive import Row
from feedloom.storage.embedding_encoding import get_header, pack_embedding, unpack_embedding
from feedloom.storage.embedding_space import EmbeddingSpace, read_space
from feedloom.storage.keys import Keyspace
from feedloom.storage.steps import Steps

_SUPPLIED_KEY = "embedding"
_GENERATED_KEY = "generated_embedding"


def export_embedding(packed: bytes, space: EmbeddingSpace) -> Row:
    """Return the row's fields for the `packed` embedding. There are none if it is empty or is not in `space`."""
    if not packed or (header := get_header(packed)).space_version != space.version:
        return {}
    return {_GENERATED_KEY if header.is_generated else _SUPPLIED_KEY: unpack_embedding(packed)}


def get_embedding(row: Row) -> list[float] | None:
    """Return the supplied or generated embedding of an item's `row`."""
    return row.get(_SUPPLIED_KEY) or row.get(_GENERATED_KEY)


def restore_embedding(row: Row, space_version: int) -> bytes:
    """Return the packed embedding of an item's `row`, or b""."""
    values = get_embedding(row)
    return pack_embedding(values, space_version, is_generated=_GENERATED_KEY in row) if values else b""


def restore_space(keys: Keyspace, space: EmbeddingSpace | None) -> Steps[int]:
    """Make the export's `space` current, and return its version here. Raises InputError if there is another."""
    if space is None:
        return 0
    stored_space = yield from read_space(keys)
    writer = EmbeddingWriter(keys, stored_space)
    writer.use_space(space)
    if writer.replaces_space:
        raise InputError(
            f"the export has {space.describe()}, but the namespace has {stored_space.describe()}; "
            "restore into an empty namespace, or run `feedloom embed --clear` first"
        )
    yield from writer.commit_space()
    return writer.space.version
