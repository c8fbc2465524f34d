"""Formats a surface's settings as TOML for the console, with one inline table per nominator."""

from collections.abc import Mapping

from feedloom.config.schema import SurfaceSettings
from feedloom.config.toml_writer import format_config


def format_surface_toml(name: str, settings: SurfaceSettings, variant: str | None, weights: Mapping[str, float]) -> str:
    """Return the TOML of the complete surface, with `weights` applied to its nominators or to those of `variant`."""
    surface_table = settings.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    edited_table = surface_table if variant is None else surface_table["variants"][variant]
    for nominator, weight in weights.items():
        edited_table["nominators"][nominator]["weight"] = weight
    return format_config({"surfaces": {name: surface_table}})
