"""Embeddings in files, data frames and .npy files."""

import gzip
import json

import duckdb
import numpy as np
import pandas as pd
import pytest

from feedloom import InputError, ingest

VECTORS = [[0.5, -1.0, 2e-3], None, [1.0, 0.0, 3.0]]


def read_embeddings(items, **options):
    with ingest.read(items=items, reading=ingest.Reading(**options)) as log:
        return [item.embedding for item in log.items()]


def test_lists_in_json_parquet_records_and_frames(tmp_path):
    records = [{"item": name, "embedding": vector} for name, vector in zip("abc", VECTORS, strict=True)]
    json_path = tmp_path / "items.jsonl"
    json_path.write_text("".join(json.dumps(record) + "\n" for record in records))
    parquet_path = tmp_path / "items.parquet"
    duckdb.read_json(str(json_path)).project("item, embedding::FLOAT[3] AS embedding").to_parquet(str(parquet_path))
    arrays = [vector and np.array(vector, np.float32) for vector in VECTORS]
    frames = [pd.DataFrame(records), pd.DataFrame({"item": list("abc"), "embedding": arrays})]
    for source in (json_path, parquet_path, records, *frames):
        assert read_embeddings(source) == [vector and pytest.approx(vector) for vector in VECTORS]


@pytest.mark.parametrize("cell", ["[1, -2.5]", "[ 1.  -2.5e+00\n]", "{1,-2.5}", "1|-2.5", "1 -2.5", "(1, -2.5)"])
def test_list_syntaxes_in_csv(tmp_path, cell):
    path = tmp_path / "items.csv"
    path.write_text(f'item,embedding\na,"{cell}"\nb,NULL\nc,[]\n')
    assert read_embeddings(path) == [[1, -2.5], None, None]


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("[1, x]", "is not a list of numbers"),
        ("[1 ... 2]", "is not a list of numbers"),
        ("[1, null]", "is not a list of numbers"),
        ("[1, NaN]", "contains NaN or infinity"),
        ("[0, 0]", "is all zeros"),
        ("[1e200, 1]", "has a norm outside"),
        ("[1, 2, 3]", "does not have 2 values"),
    ],
)
def test_invalid_embedding_is_located(tmp_path, cell, message):
    path = tmp_path / "items.csv"
    path.write_text(f'item,embedding\na,"{cell}"\nb,"[1, 2]"\nc,"[3, 4]"\n')
    with pytest.raises(InputError, match=f"line 2, column 'embedding': .* {message}"):
        read_embeddings(path)
    assert read_embeddings(path, skip_bad_rows=True) == [[1, 2], [3, 4]]


def test_sources_must_have_one_dimension():
    frames = [pd.DataFrame({"item": [name], "embedding": [vector]}) for name, vector in (("a", [1, 2]), ("b", [1]))]
    with pytest.raises(InputError, match="does not have 2 values"):
        read_embeddings(frames)


@pytest.mark.parametrize("dtype", ["f2", ">f4", "f8", "i1"])
def test_npy_rows_follow_the_order_of_the_items_file(tmp_path, dtype):
    (tmp_path / "items.csv.gz").write_bytes(gzip.compress(b"item,title\nc,C\n,\n\na,A\nb,B\n"))
    np.save(tmp_path / "items.npy", np.array([[3, 0], [1, 0], [2, 0]], dtype))
    for source in (tmp_path / "items.csv.gz", tmp_path):
        assert read_embeddings(source) == [[1, 0], [2, 0], [3, 0]]
    assert read_embeddings(tmp_path, embeddings="") == [None] * 3


def test_npy_is_aligned_across_batches(tmp_path, monkeypatch):
    monkeypatch.setattr("feedloom.ingest.embeddings._BATCH_COMPONENTS", 4000)
    vectors = np.random.default_rng(0).integers(1, 100, (5000, 4))
    np.save(tmp_path / "vectors.npy", vectors)
    frame = pd.DataFrame({"item": [f"p{i:04}" for i in range(len(vectors))]})
    assert read_embeddings(frame, embeddings=tmp_path / "vectors.npy") == vectors.tolist()


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (np.ones((3, 2)), "items.npy has 3 rows, but .*items.csv has 2"),
        (np.ones(2), r"has shape \(2,\)"),
        (np.array([["a"], ["b"]]), "must be a matrix of numbers"),
        (np.array([[1], [{}]], object), "is not a .npy file of numbers"),
        (np.array([[1, 2], [1, np.nan]]), "line 3, column 'items.npy': .* contains NaN"),
    ],
)
def test_invalid_npy_is_rejected(tmp_path, matrix, message):
    (tmp_path / "items.csv").write_text("item\na\nb\n")
    np.save(tmp_path / "items.npy", matrix)
    with pytest.raises(InputError, match=message):
        read_embeddings(tmp_path / "items.csv")


def test_embeddings_option_needs_one_items_input_and_an_existing_file(tmp_path):
    with pytest.raises(InputError, match="needs exactly one items input"):
        read_embeddings(None, embeddings="vectors.npy")
    with pytest.raises(InputError, match=r"cannot read .*missing\.npy"):
        read_embeddings([{"item": "a"}], embeddings=tmp_path / "missing.npy")
