"""Validates a configuration and compiles it for serving."""

import json
import math
from collections.abc import Iterator
from hashlib import blake2b
from pathlib import Path
from typing import Any

from feedloom.builder.artifact import Artifact
from feedloom.builder.neighbour_indexes import create_default_artifacts
from feedloom.components.nominator import Nominator
from feedloom.config import IMPRESSION, Config, ConfigSource
from feedloom.config.bundle import ConfigFiles
from feedloom.config.loading import ErrorCollector, open_config_files, resolve_tables
from feedloom.config.schema import SERVED, Table
from feedloom.engine.compiled_surface import CompiledSurface
from feedloom.engine.component_factory import ComponentFactory
from feedloom.errors import InputError, format_value, suggest_name
from feedloom.filtering.exposure import ExposureFilter, ExposureScope
from feedloom.models.text_encoder import ModelSource
from feedloom.nomination.geohash import GeohashNominator
from feedloom.nomination.history import HistoryNominator
from feedloom.storage.pages import TTL_FACTOR
from feedloom.storage.stamps import compute_type_code
from feedloom.storage.weight_table import (
    encode_event_weights,
)

IGNORED_TYPE_CODE = -1  # in `type_codes`: events of this type are validated and then discarded


class CompiledConfig:
    """An immutable, validated configuration, with its surfaces compiled."""

    def __init__(
        self,
        config: Config,
        surfaces: dict[str, CompiledSurface],
        artifacts: dict[str, Artifact],
        files: ConfigFiles,
        is_configured: bool,
        embedding_model: ModelSource | None,
    ) -> None:
        self.config = config
        self.surfaces = surfaces
        self.artifacts = artifacts  # the defaults, and those that components declare
        self.is_configured = is_configured  # False if the caller passed no configuration
        self.embedding_model = embedding_model
        self.is_deployed = False  # whether it was loaded from the namespace
        self.model_paths = files.list_local_paths()
        self.version = self._compute_version(files)
        for variant in self._list_surfaces_and_variants():
            variant.config_version = self.version
        self.is_attribution_enabled = config.attribution.enabled
        self.attribution_window_ms = round(config.attribution.window * 1000)
        self.feedback_ttl_seconds = TTL_FACTOR * math.ceil(max(config.retention.get_feedback_seconds(), 3600))
        cap_windows = [cap.window for surface in self._list_surfaces_and_variants() for cap in surface.frequency_caps]
        self.exposure = ExposureFilter(config.exposure, cap_window=max(cap_windows, default=0.0))
        self.type_codes = {SERVED: IGNORED_TYPE_CODE} | {
            name: compute_type_code(name) for name in (*config.events, IMPRESSION)
        }
        self.event_weights = encode_event_weights(config.events)
        precisions = [
            precision
            for nominator in self.list_nominators()
            if isinstance(nominator, GeohashNominator)
            for precision in nominator.precisions
        ]
        self.precisions = range(min(precisions), max(precisions) + 1) if precisions else range(0)

    def list_nominators(self) -> Iterator[Nominator]:
        for variant in self._list_surfaces_and_variants():
            yield from (*variant.configured_nominators, *variant.configured_fallbacks)

    def get_surface(self, name: str, user: str | None) -> CompiledSurface:
        """Return the user's variant of the surface `name`, or the surface itself if the user has none."""
        surface = self.surfaces.get(name)
        if surface is None:
            raise InputError(f"there is no surface {name!r:.80}; {suggest_name(name, self.surfaces)}")
        if surface.variants and user is not None:
            salt = name if surface.experiment is None else f"{name}\n{surface.experiment}"
            index = surface.traffic_split.assign_variant(salt, user)
            if index is not None:
                return surface.variants[index]
        return surface

    def get_exposure_scope(self, name: str | None) -> ExposureScope:
        """Return the scope `name`, which a surface must use, or the default scope for None."""
        if name is not None:
            names = sorted(
                {surface.settings.exposure_scope or "" for surface in self._list_surfaces_and_variants()} - {""}
            )
            if name not in names:
                hint = suggest_name(name, names) if names else "set surfaces.NAME.exposure_scope"
                raise InputError(f"exposure_scope: no surface has the scope {format_value(name)}; {hint}")
        return ExposureScope.from_name(name)

    def dump_config(self) -> Table:
        """Return the complete configuration, including defaults, as TOML-compatible values."""
        table = self.config.model_dump(mode="json", exclude_none=True, exclude={"surfaces"})
        pruned: Table = _omit_empty_values(
            table | {"surfaces": {name: surface.dump_config() for name, surface in self.surfaces.items()}}
        )
        return pruned

    def _compute_version(self, files: ConfigFiles) -> str:
        """Return a hash of the complete configuration and of its model files."""
        digest = blake2b(json.dumps(self.dump_config()).encode(), digest_size=6)
        for name in sorted(files.contents):
            digest.update(files.contents[name])
        return digest.hexdigest()

    def _list_surfaces_and_variants(self) -> list[CompiledSurface]:
        return [variant for surface in self.surfaces.values() for variant in (surface, *surface.variants)]


def compile_config(source: ConfigSource = None, files: ConfigFiles | None = None) -> CompiledConfig:
    """Validate a configuration and build its components. Raises a ConfigError that lists every error.

    Pass `files` to get the content of the model files from it afterwards.
    """
    errors = ErrorCollector(source)
    table = resolve_tables(source, errors)
    config = errors.check(Config, table, "")
    files = files or open_config_files(source)
    factory = ComponentFactory(errors, files, create_default_artifacts(config.similarity) if config else {})
    surfaces = factory.build_surfaces(table["surfaces"], "surfaces", config.surfaces if config else None)
    embedding_model = None
    if config is not None:
        _check_type_codes(config, errors)
        _check_history_types(config, surfaces, "surfaces", errors)
        embedding_model = _locate_embedding_model(config, files.base_directory, errors)
    errors.raise_any()
    assert config is not None
    return CompiledConfig(
        config,
        surfaces,
        factory.artifacts,
        files,
        is_configured=source is not None,
        embedding_model=embedding_model,
    )


def _locate_embedding_model(config: Config, base_directory: Path, errors: ErrorCollector) -> ModelSource | None:
    if config.embeddings.model is None:
        return None
    try:
        return ModelSource(config.embeddings.model, base_directory)
    except ValueError as error:
        errors.add("embeddings.model", str(error))
        return None


def _check_type_codes(config: Config, errors: ErrorCollector) -> None:
    """Report event types whose names hash to the same stored code."""
    names_by_code: dict[int, str] = {}
    for name in (IMPRESSION, *config.events):
        first_name = names_by_code.setdefault(compute_type_code(name), name)
        if first_name != name:
            errors.add(f"events.{name}", f"its stored code equals that of {first_name!r}; rename it")


def _check_history_types(
    config: Config, surfaces: dict[str, CompiledSurface], path: str, errors: ErrorCollector
) -> None:
    """Report the `types` of `history` nominators that are not event types."""
    for name, surface in surfaces.items():
        for nominator in surface.configured_nominators:
            for type_name in nominator.types if isinstance(nominator, HistoryNominator) else ():
                if type_name not in config.events:
                    message = f"{type_name!r} is not in [events]; {suggest_name(type_name, config.events)}"
                    errors.add(f"{path}.{name}.nominators.{nominator.name}.types", message)
        variants = {str(variant.variant): variant for variant in surface.variants}
        _check_history_types(config, variants, f"{path}.{name}.variants", errors)


def _omit_empty_values(value: Any) -> Any:
    """Drop empty tables and lists recursively, except `fallback`, where an empty list is significant."""
    if not isinstance(value, dict):
        return value
    return {
        key: _omit_empty_values(entry) for key, entry in value.items() if entry not in ({}, []) or key == "fallback"
    }
