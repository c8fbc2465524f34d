import tomllib

import pytest

from feedloom.config.toml_writer import format_config


@pytest.mark.parametrize("text", ["plain", "", "a.b c", 'a "b"\n[c]', "\\ \t\r\x00\x1b\x7f", "é😀"])
def test_keys_and_values_round_trip(text):
    surface = {
        "variants": {"a": {"nominators": {"fresh": {}}, "weight": 1e-7}, "b": {}},
        "nominators": {"fresh": {"reason": text}},
        "rerank": {"boosts": [{"tag": text, "factor": 2.0}], "pins": []},
        "repeats": True,
    }
    config = {"surfaces": {"home": surface, "empty": {}}, "events": {text: 2}, "exposure": {}, "name": text}
    assert tomllib.loads(format_config(config)) == config


def test_each_nominator_takes_one_line_and_none_is_omitted():
    home = {"nominators": {"fresh": {"limit": 5, "share": None}, "trending": {}}, "candidates": 9, "max_age": None}
    lines = format_config({"surfaces": {"home": home}}).splitlines()
    assert lines == [
        "[surfaces.home]",
        "candidates = 9",
        "",
        "[surfaces.home.nominators]",
        "fresh = {limit = 5}",
        "trending = {}",
    ]
