"""`Item.text` through the library, files, exports and erasure."""

import pandas as pd
import pytest

from feedloom import InputError, Item, ingest
from feedloom.operations import export, restore
from feedloom.records import MAX_TEXT_LENGTH

TEXT = 'A "quoted" \\ line\nand 日本語 \x01'


def test_text_is_stored_updated_and_cleared(make_engine):
    engine = make_engine()
    engine.add_items([Item("p", author="ann", text=TEXT)])
    assert engine.feed(None).entries[0].item.text == TEXT
    assert engine.export_user("ann")["items"][0]["text"] == TEXT
    for text in ("\x01" * MAX_TEXT_LENGTH, None):
        engine.update_item("p", text=text)
        assert engine.get_items(["p"])[0].text == text


@pytest.mark.parametrize(
    ("text", "message"),
    [(7, "must be a string"), ("a" * (MAX_TEXT_LENGTH + 1), "is longer than 32768"), ("\ud800", "holds a lone")],
    ids=["number", "long", "surrogate"],
)
def test_invalid_text_writes_nothing(make_engine, text, message):
    engine = make_engine()
    with pytest.raises(InputError, match=rf"items\[1\].*text {message}"):
        engine.add_items([Item("valid"), Item("invalid", text=text)])
    assert engine.get_items(["valid"]) == [None]


def test_text_is_exported_and_restored(make_engine, tmp_path):
    source = make_engine()
    source.add_items([Item("p", text=TEXT)])
    export(source, tmp_path / "backup")
    copy = make_engine(namespace="copy")
    restore(copy, tmp_path / "backup")
    assert copy.get_items(["p"])[0].text == TEXT


def test_files_and_frames_carry_text(tmp_path):
    path = tmp_path / "items.csv"
    path.write_text(f'item,summary,Description\na,short,"two\nlines"\nb,,\nc,,{"é" * (MAX_TEXT_LENGTH + 1)}\n')
    with ingest.read(items=path) as log:
        assert [item.text for item in log.items()] == ["two\nlines", None, "é" * MAX_TEXT_LENGTH]
        assert "Items whose text was truncated to 32,768 characters: 1." in log.notes
    with ingest.read(items=pd.DataFrame({"item": ["a", "b"], "text": ["007", None]})) as log:
        assert [item.text for item in log.items()] == ["007", None]
