"""Adds a variant to a surface's table, and promotes a variant to be the surface."""

import math

from feedloom.config.bundle import ConfigBundle
from feedloom.config.loading import (
    ConfigSource,
    ErrorCollector,
    load,
    merge_tables,
    omit_variants,
    read_table,
    resolve_tables,
)
from feedloom.config.schema import Table
from feedloom.errors import InputError, suggest_name

CONTROL = "control"


def compute_overrides(base: Table, target: Table) -> Table:
    """Return the entries of `target` that differ from `base`. A subtable of another `kind` is returned whole."""
    overrides = {}
    for key, value in target.items():
        base_value = base.get(key)
        if value == base_value:
            continue
        if isinstance(value, dict) and isinstance(base_value, dict) and value.get("kind") == base_value.get("kind"):
            if differences := compute_overrides(base_value, value):
                overrides[key] = differences
        else:
            overrides[key] = value
    return overrides


def add_variant(variants: Table, name: str, overrides: Table, traffic_percent: float) -> Table:
    """Return `variants` with `name` added or replaced. Only the traffic of the first variant, the control, changes."""
    variants = variants or {CONTROL: {"traffic": 100.0}}
    control_name = next(iter(variants))
    if name == control_name:
        raise InputError(f"as_variant: {name!r} is the name of the control variant; choose another")
    traffic = {variant_name: table.get("traffic", 1.0) for variant_name, table in variants.items()}
    if not any(traffic.values()):
        traffic[control_name] = 100.0
    total = math.fsum(traffic.values())
    available = traffic[control_name] + traffic.get(name, 0.0)
    requested = total * traffic_percent / 100
    if requested > available:
        raise InputError(
            f"traffic is {traffic_percent:g}%, but the surface's other variants leave {100 * available / total:.3g}%"
        )
    return variants | {
        control_name: variants[control_name] | {"traffic": available - requested},
        name: {"traffic": requested} | overrides,
    }


def promote_variant(config: ConfigSource, surface: str, variant: str) -> Table:
    """Return a copy of `config` in which `surface` has the settings of `variant`, and no variants.

    The copy of a deployed configuration keeps its model files.
    """
    surfaces = load(config).surfaces
    if surface not in surfaces:
        raise InputError(f"there is no surface {surface!r:.80}; {suggest_name(surface, surfaces)}")
    if variant not in (names := surfaces[surface].variants):
        hint = suggest_name(variant, names) if names else "it has no variants"
        raise InputError(f"the surface {surface!r} has no variant {variant!r:.80}; {hint}")
    table = read_table(config)
    surface_table = table["surfaces"][surface]
    promoted = merge_tables(omit_variants(surface_table), surface_table["variants"][variant])
    expected = _omit_experiment(_resolve_surface(table, surface)["variants"][variant])
    table["surfaces"][surface] = _omit_experiment(promoted)
    # A table whose `kind` changes twice would merge with the inherited one, which the variant replaced.
    if _omit_experiment(_resolve_surface(table, surface)) != expected:
        table["surfaces"][surface] = expected
    return ConfigBundle(table, config.files) if isinstance(config, ConfigBundle) else table


def _resolve_surface(table: Table, surface: str) -> Table:
    resolved: Table = resolve_tables(table, ErrorCollector(table))["surfaces"][surface]
    return resolved


def _omit_experiment(settings: Table) -> Table:
    return {key: value for key, value in settings.items() if key not in ("traffic", "experiment")}
