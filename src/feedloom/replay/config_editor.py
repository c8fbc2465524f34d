"""Derives configurations in which one surface changes and all the others keep their values."""

from collections.abc import Iterator, Mapping
from itertools import count
from pathlib import Path

from feedloom.config import ConfigSource
from feedloom.config.bundle import ConfigBundle
from feedloom.config.loading import ErrorCollector, omit_variants, open_config_files, read_table, resolve_tables
from feedloom.config.schema import Table
from feedloom.config.variant_editing import add_variant, compute_overrides
from feedloom.models.model_file import RankerModel


class ConfigEditor:
    """Holds the configuration that `fit` was given. `surface_table` is the resolved surface, without variants."""

    def __init__(self, source: ConfigSource, surface_name: str) -> None:
        self._config = read_table(source)
        self._surface_name = surface_name
        self._is_bundle = isinstance(source, ConfigBundle)
        self._file_contents = dict(source.files) if isinstance(source, ConfigBundle) else {}
        files = open_config_files(source)
        for ranker in _iterate_learned_rankers(self._config):
            content = files.read_model(ranker["model"])
            # An absolute path, even in a bundle, so that it differs from the name of a new model.
            ranker["model"] = str(files.get_path(ranker["model"]).absolute())
            self._file_contents[ranker["model"]] = content
        self._resolved_surfaces: Table = resolve_tables(self._config, ErrorCollector(source))["surfaces"]
        self.surface_table: Table = omit_variants(self._resolved_surfaces[surface_name])

    def find_variant_table(self, name: str | None) -> Table | None:
        """Return the surface's variant `name` as the resolved table of a surface, or None if there is none."""
        table = self._resolved_surfaces[self._surface_name].get("variants", {}).get(name)
        return None if table is None else {key: value for key, value in table.items() if key != "traffic"}

    def find_unused_surface_name(self, prefix: str) -> str:
        names = (f"{prefix}-{number}" for number in count())
        return next(name for name in names if name not in self._resolved_surfaces)

    def replace_surfaces(self, replacements: Mapping[str, Table]) -> Table:
        """Return a copy of the configuration with these surfaces added or replaced.

        A surface that would inherit a change through `extends` is replaced by its previously resolved table.
        """
        surfaces = self._config.get("surfaces", {}) | replacements
        resolved = resolve_tables(self._config | {"surfaces": surfaces}, ErrorCollector(None))["surfaces"]
        for name in surfaces.keys() - replacements:
            if resolved[name] != self._resolved_surfaces[name]:
                surfaces[name] = self._resolved_surfaces[name]
        config = read_table(self._config | {"surfaces": surfaces})
        return ConfigBundle(config, self._file_contents) if self._is_bundle else config

    def create_experiment_table(self, name: str, variant_table: Table, traffic_percent: float, salt: str) -> Table:
        """Return the surface's table as it was given, plus the variant `name` that resolves to `variant_table`.

        `salt` becomes its `experiment`, unless other treatments exist, whose users must not be reassigned.
        """
        table = dict(self._config.get("surfaces", {}).get(self._surface_name, {"extends": self._surface_name}))
        base = self.surface_table
        if base.get("ranker") and "kind" not in base["ranker"]:  # or another kind of ranker would inherit its options
            table["ranker"] = table.get("ranker", {}) | {"kind": "blend"}
        overrides = compute_overrides(base, variant_table)
        if "model" in overrides.get("ranker", {}) and (inherited := base.get("ranker", {}).get("objectives")):
            weights = dict.fromkeys(inherited, 0.0) | variant_table["ranker"].get("objectives", {})
            overrides["ranker"] = overrides["ranker"] | {"objectives": weights}
        table["variants"] = add_variant(table.get("variants", {}), name, overrides, traffic_percent)
        if len(table["variants"]) == 2:
            table["experiment"] = salt
        return table

    def bundle_models(
        self, surface_table: Table, new_models: Mapping[str, RankerModel]
    ) -> tuple[Table, dict[str, RankerModel]]:
        """Return the configuration with `surface_table`, and its models by file name, including `new_models`.

        The models of other surfaces are included, so that the output directory is self-contained.
        """
        models = dict(new_models)
        config = dict(self.replace_surfaces({self._surface_name: surface_table}))
        file_names = {name: name for name in new_models}  # by path in `config`
        for ranker in _iterate_learned_rankers(config):
            path = ranker["model"]
            if path not in file_names:
                file_name = Path(path).name
                while file_name in models:
                    file_name = f"earlier-{file_name}"
                file_names[path] = file_name
                models[file_name] = RankerModel.parse_content(self._file_contents[path], Path(path))
            ranker["model"] = file_names[path]
        return config, models


def _iterate_learned_rankers(config: Table) -> Iterator[Table]:
    """Yield the table of each ranker that names a model file, in surfaces and their variants."""
    for surface in config.get("surfaces", {}).values():
        for variant in (surface, *surface.get("variants", {}).values()):
            ranker = variant.get("ranker", {})
            if "model" in ranker and ranker.get("kind", "learned") == "learned":
                yield ranker
