"""Supplied embeddings: their storage, validation and vector space."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feedloom import InputError, Item
from feedloom.engine import embedding_writer
from feedloom.records import MAX_DIMENSION
from feedloom.storage.embedding_encoding import pack_embedding, unpack_embedding
from feedloom.storage.embedding_space import EmbeddingSpace
from tests.embeddings import get_unit_vectors


def get_embedding(engine, item_id):
    return engine.get_items([item_id])[0].embedding


@settings(derandomize=True, max_examples=60)
@given(st.lists(st.floats(-1e30, 1e30), min_size=1, max_size=300).filter(lambda values: max(map(abs, values)) > 1e-30))
def test_encoding_error_is_bounded_relative_to_the_norm(values):
    packed = pack_embedding(values)
    assert len(packed) == 9 + 2 * len(values)
    assert unpack_embedding(packed) == pytest.approx(values, abs=5e-5 * math.hypot(*values))


@pytest.mark.parametrize("convert", [list, tuple, np.array, lambda values: np.array(values, np.float16)])
def test_embedding_is_stored_with_labels_and_text(make_engine, convert):
    engine = make_engine()
    engine.add_items([Item("p", author="ann", tags=["a"], text="é", embedding=convert([3, 0, -4]))])
    (entry,) = engine.feed(None, tags=["a"]).entries
    assert (entry.item.text, entry.item.embedding) == ("é", pytest.approx([3, 0, -4], abs=1e-4))
    assert engine.export_user("ann")["items"][0]["embedding"] == entry.item.embedding
    assert get_unit_vectors(engine, ["p", "unknown"]) == pytest.approx(np.array([[0.6, 0, -0.8], [0, 0, 0]]), abs=1e-4)


def test_update_keeps_replaces_and_clears_the_embedding(make_engine):
    engine = make_engine()
    engine.add_items([Item("p"), Item("repost", original="p")])
    engine.update_item("p", embedding=[1, 0])
    engine.update_item("p", title="new")
    assert get_unit_vectors(engine, ["p", "repost"]).tolist() == [[1, 0], [1, 0]]
    engine.update_item("p", embedding=[0, 2])
    assert get_embedding(engine, "p") == [0, 2]
    assert get_unit_vectors(engine, ["p"]).tolist() == [[0, 1]]
    engine.update_item("p", embedding=None)
    assert get_embedding(engine, "p") is None
    assert not get_unit_vectors(engine, ["p"]).any()


@pytest.mark.parametrize(
    ("embedding", "message"),
    [
        ([1.0, math.nan], r"\[1\] must be a finite number"),
        ([math.inf, 1.0], r"\[0\] must be a finite number"),
        ([0, 0], " is all zeros"),
        ([1e300, 1e300], " must have a norm between"),
        ([], " has 0 values"),
        ([1.0] * (MAX_DIMENSION + 1), " has 8193 values"),
        ([1, 2, 3], " has 3 values, but the namespace has 2-dimensional"),
        *[
            (value, " must be a flat sequence of numbers")
            for value in ("12", b"12", 1.0, ["1", "2"], [[1, 2]], [1, [2]], [1, None], {1, 2}, {0: 1}, np.array(1.0))
        ],
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_embedding_writes_nothing(make_engine, embedding, message):
    engine = make_engine()
    with pytest.raises(InputError, match=rf"items\[1\] \(id 'invalid'\): embedding{message}") as error:
        engine.add_items([Item("valid", embedding=[1, 0]), Item("invalid", embedding=embedding)])
    assert (error.value.field, error.value.record) == ("embedding", 1)
    assert engine.get_items(["valid"]) == [None]
    engine.add_items([Item("valid", embedding=[1, 2, 3, 4])])  # the failed call has not fixed the dimension


def test_failed_update_does_not_fix_the_dimension(make_engine):
    engine = make_engine()
    with pytest.raises(InputError, match="no item 'missing'"):
        engine.update_item("missing", embedding=[1, 0])
    engine.add_items([Item("p", embedding=[1, 0, 0])])
    with pytest.raises(InputError, match=r"update_item \(id 'p'\): embedding has 2 values"):
        make_engine().update_item("p", embedding=[1, 0])


def test_concurrent_first_writes_cannot_have_two_dimensions(make_engine, monkeypatch):
    def read_outdated_space(keys):
        yield []
        return EmbeddingSpace()

    engine = make_engine()
    engine.add_items([Item("first", embedding=[1, 0])])
    monkeypatch.setattr(embedding_writer, "read_space", read_outdated_space)
    engine.add_items([Item("same", embedding=[0, 1])])
    with pytest.raises(InputError, match="a concurrent call gave the namespace 2-dimensional"):
        engine.add_items([Item("other", embedding=[1, 0, 0])])
    assert engine.get_items(["other"]) == [None]


def test_clear_embeddings_allows_another_dimension(make_engine):
    writer = make_engine()
    reader = make_engine()
    writer.add_items([Item("old", title="kept", embedding=[1, 0])])
    assert get_unit_vectors(reader, ["old"]).tolist() == [[1, 0]]
    writer.clear_embeddings()
    writer.add_items([Item("new", embedding=[0, 0, 1])])
    assert (writer.get_items(["old"])[0].title, get_embedding(writer, "old")) == ("kept", None)
    assert get_unit_vectors(reader, ["old", "new"]).tolist() == [[0, 0, 0], [0, 0, 1]]


def test_vectors_survive_catalogue_growth(make_engine):
    engine = make_engine()
    engine.add_items([Item("first", embedding=[0, 1])])
    engine.warm()
    engine.add_items(Item(number, embedding=[1, 0]) for number in range(1500))
    assert get_unit_vectors(engine, ["first", "1499"]).tolist() == [[0, 1], [1, 0]]
