"""The calls that change the embeddings of a whole namespace. Both are idempotent, so rerun one that was interrupted."""

from itertools import batched

from feedloom.engine.embedding_writer import EmbeddingWriter, open_embedding_writer
from feedloom.engine.runtime import Runtime
from feedloom.errors import ConfigError, InputError
from feedloom.storage.embedding_encoding import get_header
from feedloom.storage.embedding_space import EmbeddingSpace, read_space
from feedloom.storage.item_records import ItemRecord, get_embedding, get_id, get_key, is_added
from feedloom.storage.migration import prepare_write
from feedloom.storage.steps import OFFLOAD_TO_THREAD, Steps

_BATCH_SIZE = 4096


def embed_items(runtime: Runtime) -> Steps[int]:
    """Make the configured model's space current, and embed the items that lack a vector in it. Returns their count."""
    if runtime.compiled_config.embedding_model is None:
        raise ConfigError("embed_items needs a model; set embeddings.model in the configuration")
    yield OFFLOAD_TO_THREAD
    yield from prepare_write(runtime.keys)
    writer = yield from open_embedding_writer(runtime, may_replace_space=True)
    if writer.replaces_space:
        yield from _reject_supplied_embeddings(runtime)
    yield from writer.commit_space()
    return (yield from _replace_outdated_embeddings(runtime, writer))


def clear_embeddings(runtime: Runtime) -> Steps[None]:
    """Make an empty space current, and delete the embeddings of earlier spaces."""
    yield OFFLOAD_TO_THREAD
    yield from prepare_write(runtime.keys)
    writer = EmbeddingWriter(runtime.keys, (yield from read_space(runtime.keys)))
    writer.use_space(EmbeddingSpace())
    yield from writer.commit_space()
    yield from _replace_outdated_embeddings(runtime, writer)


def _reject_supplied_embeddings(runtime: Runtime) -> Steps[None]:
    """Raise InputError if an item has a supplied embedding, which a new space would discard irreversibly."""
    records, _ = yield from runtime.items.load_records()
    for packed in records:
        if (embedding := get_embedding(packed)) and not get_header(embedding).is_generated:
            raise InputError(
                f"the item {get_id(packed)!r} has a supplied embedding, which is not in the new model's space; "
                "to discard all embeddings, call clear_embeddings or run `feedloom embed --clear`"
            )


def _replace_outdated_embeddings(runtime: Runtime, writer: EmbeddingWriter) -> Steps[int]:
    """Delete embeddings of earlier spaces, and generate missing ones if `writer` can. Returns the generated count."""
    records, _ = yield from runtime.items.load_records()
    generated_count = 0
    for batch in batched(filter(lambda packed: _is_outdated(packed, writer), records), _BATCH_SIZE):
        replacements = _regenerate_records(batch, writer)

        def replace_record(_: int, old: bytes, replacements: dict[bytes, bytes] = replacements) -> bytes:
            if old not in replacements and _is_outdated(old, writer):  # a concurrent call has changed the item
                return _regenerate_records((old,), writer)[old]
            return replacements.get(old, old)

        yield from runtime.items.update_records(list(map(get_key, batch)), replace_record, list(batch), is_patch=True)
        generated_count += sum(1 for packed in replacements.values() if get_embedding(packed))
    return generated_count


def _is_outdated(packed: bytes, writer: EmbeddingWriter) -> bool:
    """Return whether `packed` is an added item with no embedding, or with one from before the space of `writer`."""
    if not is_added(packed):
        return False
    embedding = get_embedding(packed)
    return not embedding or get_header(embedding).space_version < writer.space.version


def _regenerate_records(packed_records: tuple[bytes, ...], writer: EmbeddingWriter) -> dict[bytes, bytes]:
    """Map each of `packed_records` to a copy with a newly generated embedding, or with none."""
    records = list(map(ItemRecord.unpack, packed_records))
    for record in records:
        record.embedding = b""
    writer.generate_embeddings(records)
    return {packed: record.pack() for packed, record in zip(packed_records, records, strict=True)}
