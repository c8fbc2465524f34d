"""Formats a configuration as TOML. Needs the extra `cli`."""

from collections.abc import Mapping
from typing import Any

import tomlkit
from tomlkit.items import Table


def format_config(config: Mapping[str, Any]) -> str:
    """Return `config` as TOML, with a section for each surface and variant, and one line for each nominator.

    Keys whose value is None are omitted.
    """
    document = tomlkit.document()
    document.update(_convert_entries(config, ()))
    return tomlkit.dumps(document)


def _convert_entries(table: Mapping[str, Any], path: tuple[str, ...]) -> dict[str, Any]:
    """Convert the values of the table at `path` to tomlkit items. Inline values precede sections, as TOML requires."""
    values = {}
    sections: dict[str, Table] = {}
    for key, value in table.items():
        if isinstance(value, Mapping) and _is_section((*path, key)):
            entries = _convert_entries(value, (*path, key))
            has_only_sections = bool(entries) and all(isinstance(entry, Table) for entry in entries.values())
            sections[key] = tomlkit.table(is_super_table=has_only_sections)
            sections[key].update(entries)
        elif value is not None:
            values[key] = _convert_inline(value)
    return values | sections


def _is_section(path: tuple[str, ...]) -> bool:
    """Return whether the table at `path` gets a header instead of being written inline."""
    match path:
        case ("events", _):
            return False
        case (_,) | (_, _):
            return True
        case ("surfaces", _, "nominators" | "variants") | ("surfaces", _, "variants", _):
            return True
        case ("surfaces", _, "variants", _, "nominators"):
            return True
    return False


def _convert_inline(value: Any) -> Any:
    if isinstance(value, Mapping):
        table = tomlkit.inline_table()
        table.update({key: _convert_inline(entry) for key, entry in value.items() if entry is not None})
        return table
    if isinstance(value, (list, tuple)):
        array = tomlkit.array()
        array.extend(_convert_inline(element) for element in value)
        return array
    return value
