"""Embeddings in exports, restores and erasures."""

import numpy as np
import pytest

from feedloom import ConfigError, InputError, Item, ingest
from feedloom.operations import export, restore
from feedloom.storage.embedding_encoding import HEADER_BYTES, pack_embedding
from tests.embeddings import get_unit_vectors, save_model

VECTORS = np.random.default_rng(0).normal(size=(60, 16))


def test_supplied_and_generated_embeddings_are_restored(make_engine, tmp_path):
    config = save_model(tmp_path / "model")
    source = make_engine(config)
    source.add_items([Item("supplied", embedding=VECTORS[0]), Item("generated", title="bread"), Item("none")])
    export(source, tmp_path / "backup")
    copy = make_engine(namespace="copy")
    for _ in range(2):
        restore(copy, tmp_path / "backup")
    item_ids = ["supplied", "generated", "none"]
    assert get_unit_vectors(copy, item_ids) == pytest.approx(get_unit_vectors(source, item_ids), abs=4e-5)
    assert [item.embedding for item in copy.get_items(item_ids)] == [pytest.approx(VECTORS[0], abs=2e-4), None, None]
    assert make_engine(config, namespace="copy").embed_items() == 0
    with pytest.raises(ConfigError, match="to change the model"):
        make_engine(save_model(tmp_path / "other", seed=1), namespace="copy").add_items([Item("p", title="bike")])
    with ingest.read(items=tmp_path / "backup" / "items.jsonl.gz") as log:
        assert [item.id for item in log.items() if item.embedding] == ["supplied"]


def test_restore_into_another_space_writes_nothing(make_engine, tmp_path):
    source = make_engine()
    source.add_items([Item("old", embedding=[1, 0])])
    export(source, tmp_path / "backup")
    target = make_engine(namespace="target")
    target.add_items([Item("new", embedding=[1, 0, 0])])
    with pytest.raises(InputError, match=r"the export has 2-dimensional .* but the namespace has 3-dimensional"):
        restore(target, tmp_path / "backup")
    assert target.get_items(["old"]) == [None]
    target.clear_embeddings()
    restore(target, tmp_path / "backup")
    assert get_unit_vectors(target, ["old", "new"]).tolist() == [[1, 0], [0, 0]]


def list_stored_values(client):
    values = [value for key in client.scan_iter(_type="hash") if client.ttl(key) < 0 for value in client.hvals(key)]
    values += [client.get(key) for key in client.scan_iter(_type="string")]
    for key in client.scan_iter(_type="stream"):
        values += [value for _, fields in client.xrange(key) for value in fields.values()]
    return values


def test_erasure_deletes_the_vector_and_its_index_entry(make_engine, client, clock):
    engine = make_engine(nominators={"embedding_similarity": {"max_exact_items": 0}}, fallback=[])
    engine.add_items(Item(i, author="ann" if i == 1 else "bob", embedding=vector) for i, vector in enumerate(VECTORS))
    engine.build()
    codes = pack_embedding(VECTORS[1])[HEADER_BYTES:]
    assert any(codes in value for value in list_stored_values(client))
    clock.now += 1
    engine.forget_user("ann")
    assert not get_unit_vectors(engine, ["1"]).any()
    assert len(engine.feed(None, items=[0], limit=100).ids) == len(VECTORS) - 2
    engine.build()
    engine.warm()
    assert not any(codes in value for value in list_stored_values(client))
    assert engine.service.runtime.replica.view.artifacts["embeddings"].vector_count == len(VECTORS) - 1
