"""`feedloom embed`, and embeddings in the files that other commands read."""

import json

import numpy as np

from feedloom import Engine, Item
from tests.embeddings import get_unit_vectors, save_model


def test_embed_fills_and_clears_the_namespace(run_cli, server, tmp_path):
    save_model(tmp_path / "model")
    (tmp_path / "feed.toml").write_text('[embeddings]\nmodel = "model"\n')
    with Engine(server.url) as engine:
        engine.add_items([Item("a", title="bread"), Item("b")])
        assert "embed_items needs a model" in run_cli("embed", "--redis", server.url).err
        assert run_cli("embed", "--redis", server.url, "--config", "feed.toml").out.endswith(": 1.\n")
        assert get_unit_vectors(engine, ["a"]).any()
        assert run_cli("embed", "--redis", server.url, "--clear").status == 0
        assert not get_unit_vectors(engine, ["a"]).any()


def test_feed_reads_a_named_npy_file(run_cli, tmp_path):
    (tmp_path / "items.csv").write_text("item,created\nseed,1\nfar,1\nnear,1\n")
    np.save(tmp_path / "vectors.npy", [[1, 0], [0, 1], [1, 0.5]])
    options = "--anonymous --surface related --context seed --items items.csv --embeddings vectors.npy --json"
    result = run_cli("feed", *options.split())
    assert [entry["id"] for entry in json.loads(result.out)["entries"]] == ["near", "far"]
