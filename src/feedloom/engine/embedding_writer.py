"""The embeddings of one write: it checks them against the namespace's vector space, and generates missing ones."""

from collections.abc import Sequence
from dataclasses import replace

from feedloom.engine.runtime import Runtime
from feedloom.errors import ConfigError, InputError
from feedloom.models.text_encoder import ModelSource, TextEncoder
from feedloom.storage.embedding_encoding import get_dimension, pack_embedding, set_space_version
from feedloom.storage.embedding_space import EmbeddingSpace, create_space, read_space
from feedloom.storage.item_records import ItemRecord
from feedloom.storage.keys import Keyspace
from feedloom.storage.steps import OFFLOAD_TO_THREAD, Steps


class EmbeddingWriter:
    """Call `adopt_embedding` and `generate_embeddings` on parsed records, and `commit_space` before writing them."""

    def __init__(self, keys: Keyspace, stored_space: EmbeddingSpace) -> None:
        self.space = stored_space
        self._keys = keys
        self._stored_space = stored_space
        self._encoder: TextEncoder | None = None

    def use_model(self, model: ModelSource) -> None:
        """Generate embeddings with `model`, in a new space unless the stored one is that model's."""
        self._encoder = model.load_encoder()
        self.use_space(
            EmbeddingSpace(
                dimension=self._encoder.dimension, model_fingerprint=self._encoder.fingerprint, model_name=model.name
            )
        )

    def use_space(self, space: EmbeddingSpace) -> None:
        """Write in `space`, whose version is ignored. It gets the next version unless it equals the stored space."""
        version = self._stored_space.version
        if replace(space, version=version) != self._stored_space:
            self.space = replace(space, version=version + 1)

    @property
    def has_stored_space(self) -> bool:
        """Whether the namespace had a space with a dimension when it was read."""
        return self._stored_space.dimension > 0

    @property
    def replaces_space(self) -> bool:
        """Whether `commit_space` would invalidate the embeddings that are stored."""
        return self.has_stored_space and self.space != self._stored_space

    def adopt_embedding(self, record: ItemRecord) -> None:
        """Assign the record's supplied embedding to the space. Raises InputError if its dimension differs."""
        if not record.embedding:
            return
        dimension = get_dimension(record.embedding)
        if not self.space.dimension:
            self.use_space(EmbeddingSpace(dimension=dimension))
        if dimension != self.space.dimension:
            advice = "; to change the dimension, call clear_embeddings first" if self.has_stored_space else ""
            raise InputError(f"embedding has {dimension} values, but the namespace has {self.space.describe()}{advice}")
        record.embedding = set_space_version(record.embedding, self.space.version)

    def generate_embeddings(self, records: Sequence[ItemRecord]) -> None:
        """Set the embedding of each record that has none from its title and text, if there is a model."""
        if self._encoder is None:
            return
        records = [record for record in records if not record.embedding and (record.title or record.text)]
        if not records:
            return
        vectors = self._encoder.encode_texts(["\n".join(filter(None, (r.title, r.text))) for r in records])
        for record, vector in zip(records, vectors, strict=True):
            if vector.any():
                record.embedding = pack_embedding(vector, self.space.version, is_generated=True)

    def commit_space(self) -> Steps[None]:
        """Store the space if it is new. Raises InputError if a concurrent call created a different one."""
        if self.space != self._stored_space:
            self._stored_space = yield from create_space(self._keys, self.space)
            if self._stored_space != self.space:
                raise InputError(
                    f"this call has {self.space.describe()}, "
                    f"but a concurrent call gave the namespace {self._stored_space.describe()}"
                )


def open_embedding_writer(runtime: Runtime, may_replace_space: bool = False) -> Steps[EmbeddingWriter]:
    """Return a writer with the configured model. Raises ConfigError if the namespace has another model's space."""
    stored_space = yield from read_space(runtime.keys)
    writer = EmbeddingWriter(runtime.keys, stored_space)
    if model := runtime.compiled_config.embedding_model:
        yield OFFLOAD_TO_THREAD
        writer.use_model(model)
    if writer.replaces_space and not may_replace_space:
        raise ConfigError(
            f"embeddings.model gives {writer.space.describe()}, but the namespace has {stored_space.describe()}; "
            "to change the model, call embed_items or run `feedloom embed`"
        )
    return writer


def keep_generated_embedding(old: ItemRecord, new: ItemRecord) -> None:
    """Copy the generated embedding of `old` to `new`, if that has none and has the same title and text."""
    if not old.has_supplied_embedding and not new.embedding and (old.title, old.text) == (new.title, new.text):
        new.embedding = old.embedding
