"""Embeddings that the configured model generates, and changes of model."""

import shutil

import numpy as np
import pytest
from model2vec import StaticModel

from feedloom import ConfigError, Engine, Event, InputError, Item
from feedloom.engine import embeddings
from tests.embeddings import get_unit_vectors, save_model


@pytest.fixture
def config(tmp_path):
    return save_model(tmp_path / "model")


def compute_similarity(engine, first_id, second_id):
    first, second = get_unit_vectors(engine, [first_id, second_id])
    return first @ second


def test_items_are_embedded_from_title_and_text(make_engine, config):
    engine = make_engine(config)
    supplied = [1] + [0] * 15
    engine.add_items(
        [
            Item("title", title="bread"),
            Item("text", text="dough oven"),
            Item("other", title="bike"),
            Item("supplied", title="bread", embedding=supplied),
            Item("unknown-words", title="xyz"),
            Item("empty"),
        ]
    )
    assert compute_similarity(engine, "title", "text") > 0.9 > compute_similarity(engine, "title", "other")
    assert get_unit_vectors(engine, ["supplied"]).tolist() == [supplied]
    assert not get_unit_vectors(engine, ["unknown-words", "empty"]).any()
    assert engine.get_items(["title"])[0].embedding is None  # so adding it again with a new title embeds that title


def test_edit_of_the_text_replaces_a_generated_embedding(make_engine, config):
    engine = make_engine(config)
    engine.add_items([Item("edited", title="bread"), Item("bread", title="bread"), Item("bike", title="bike")])
    engine.update_item("edited", quality=0.5)
    assert compute_similarity(engine, "edited", "bread") == pytest.approx(1, abs=1e-3)
    engine.update_item("edited", title="bike")
    assert compute_similarity(engine, "edited", "bike") == pytest.approx(1, abs=1e-3)


def test_writer_without_the_model_keeps_an_embedding_until_the_text_changes(make_engine, config):
    make_engine(config).add_items([Item("same", title="bread"), Item("edited", title="bread")])
    engine = make_engine()
    engine.add_items([Item("same", title="bread", tags=["new"]), Item("edited", title="bike")])
    assert get_unit_vectors(engine, ["same", "edited"]).any(axis=1).tolist() == [True, False]
    assert [make_engine(config).embed_items() for _ in range(2)] == [1, 0]


def test_serving_never_loads_the_model(make_engine, config):
    make_engine(config).add_items([Item("a", title="bread"), Item("b", title="dough")])
    engine = make_engine(config)
    engine.build()
    assert engine.feed(None, "related", items=["a"]).ids == ["b"]
    assert engine.service.runtime.compiled_config.embedding_model.encoder is None


@pytest.mark.parametrize("dimension", [16, 8])
def test_change_of_model_never_mixes_spaces(make_engine, config, tmp_path, dimension, monkeypatch):
    old_engine = make_engine(config)
    old_engine.add_items([Item("a", title="bread"), Item("b", title="dough")])
    new_engine = make_engine(save_model(tmp_path / "other", seed=1, dimension=dimension))
    with pytest.raises(ConfigError, match="to change the model, call embed_items"):
        new_engine.add_items([Item("c", title="oven")])
    with monkeypatch.context() as patch:  # the call is interrupted before it replaces any embedding
        patch.setattr(embeddings, "_replace_outdated_embeddings", None)
        with pytest.raises(TypeError):
            new_engine.embed_items()
    new_engine.add_items([Item("c", title="oven")])
    for engine in (old_engine, new_engine):
        assert get_unit_vectors(engine, ["a", "b", "c"]).any(axis=1).tolist() == [False, False, True]
    assert new_engine.embed_items() == 2
    assert compute_similarity(old_engine, "a", "c") > 0.8
    with pytest.raises(ConfigError, match="to change the model"):
        old_engine.update_item("a", title="bike")


def test_model_is_identified_by_its_content(make_engine, config, tmp_path):
    make_engine(config).add_items([Item("a", title="bread")])
    shutil.copytree(tmp_path / "model", tmp_path / "copy")
    (tmp_path / "feed.toml").write_text('[embeddings]\nmodel = "copy"\n')
    make_engine(tmp_path / "feed.toml").add_items([Item("b", title="dough")])
    with pytest.raises(ConfigError, match="to change the model"):
        make_engine(save_model(tmp_path / "model", seed=1)).add_items([Item("c", title="oven")])


def test_model_does_not_discard_or_join_supplied_embeddings(make_engine, config):
    make_engine().add_items([Item("a", title="bread", embedding=np.ones(16))])
    engine = make_engine(config)
    with pytest.raises(ConfigError, match="embeddings that the application supplied"):
        engine.add_items([Item("b", title="dough")])
    with pytest.raises(InputError, match="'a' has a supplied embedding"):
        engine.embed_items()
    engine.clear_embeddings()
    assert engine.embed_items() == 1


def test_invalid_model_is_a_config_error(tmp_path):
    with pytest.raises(ConfigError, match=r"embeddings\.model: .*missing is not a directory"):
        Engine("memory://", config={"embeddings": {"model": str(tmp_path / "missing")}})
    with pytest.raises(ConfigError, match=r"embeddings\.model: cannot load"):
        Engine("memory://", config={"embeddings": {"model": str(tmp_path)}}).add_items([Item("p", title="bread")])
    with pytest.raises(ConfigError, match="embed_items needs a model"):
        Engine("memory://").embed_items()


def test_hub_model_is_loaded_only_if_it_is_named(make_engine, config, monkeypatch):
    model = StaticModel.from_pretrained(config["embeddings"]["model"])
    loaded_names = []
    monkeypatch.setattr(StaticModel, "from_pretrained", lambda name, **_: loaded_names.append(name) or model)
    engine = make_engine()
    engine.add_items([Item("a", title="bread")])
    engine.build()
    assert (engine.feed("ann").ids, loaded_names) == (["a"], [])
    assert make_engine({"embeddings": {"model": "owner/model"}}).embed_items() == 1
    assert loaded_names == ["owner/model"]


def test_built_in_home_nominates_by_text_and_embedding(make_engine, config):
    engine = make_engine(config)
    titles = {"liked": "bread dough", "similar": "bread oven", "other": "bike wheel"}
    engine.add_items(Item(item_id, title=title) for item_id, title in titles.items())
    engine.record([Event("ann", "liked", "like")])
    sources = {entry.id: entry.sources for entry in engine.feed("ann").entries}
    assert {"text_similarity", "embedding_similarity"} <= set(sources["similar"])
