"""Builds the components of each surface from its configuration table."""

from collections.abc import Mapping
from dataclasses import replace

from feedloom.builder.artifact import Artifact, add_artifacts
from feedloom.components.base import Component
from feedloom.components.nominator import Nominator
from feedloom.components.ranking import Filter, Ranker, Rule
from feedloom.components.registry import find_component, list_kinds
from feedloom.config.bundle import ConfigFiles
from feedloom.config.loading import ErrorCollector
from feedloom.config.schema import SurfaceSettings, Table
from feedloom.engine.compiled_surface import PINNED, SUPPLIED, CompiledSurface
from feedloom.errors import suggest_name
from feedloom.kernels.compilation import is_deferring
from feedloom.kernels.jit import load_kernels
from feedloom.ranking.blend import BlendRanker


class ComponentFactory:
    """Builds components from unvalidated tables, so that their errors are reported along with the schema's."""

    def __init__(self, errors: ErrorCollector, files: ConfigFiles, default_artifacts: Mapping[str, Artifact]) -> None:
        self.artifacts = dict(default_artifacts)  # each component adds those that it declares
        self._errors = errors
        self._validation_context = {"folder": files.base_directory, "files": files}

    def build_surfaces(
        self, tables: object, path: str, settings: Mapping[str, SurfaceSettings] | None
    ) -> dict[str, CompiledSurface]:
        """Return the valid surfaces or variants by name. `settings` is None if schema validation failed."""
        surfaces = {}
        for name, table in _get_subtables(tables).items():
            if surface := self._build_surface(table, f"{path}.{name}", settings[name] if settings else None):
                surfaces[name] = surface
        return surfaces

    def _build_surface(self, table: Table, path: str, settings: SurfaceSettings | None) -> CompiledSurface | None:
        subtables = _get_subtables(table)
        nominators = self._build_components(Nominator, table.get("nominators"), f"{path}.nominators")
        for name in {PINNED, SUPPLIED} & {nominator.name for nominator in nominators}:
            self._errors.add(f"{path}.nominators.{name}", "this name is reserved")
        fallbacks = self._build_fallbacks(table, f"{path}.fallback", nominators)
        ranker = self._build_component(
            Ranker, "ranker", {"kind": "blend"} | subtables.get("ranker", {}), f"{path}.ranker"
        )
        filters = self._build_components(Filter, table.get("filters"), f"{path}.filters")
        rules = self._build_components(Rule, subtables.get("rerank", {}).get("rules"), f"{path}.rerank.rules")
        variants = self.build_surfaces(
            table.get("variants"), f"{path}.variants", settings.variants if settings else None
        )
        if settings is None or ranker is None:
            return None
        if isinstance(ranker, BlendRanker) and ranker.learn:
            ranker.bind_surface(settings, nominators)
            self._declare_artifacts(ranker, f"{path}.ranker")
        components: list[Component] = [*nominators, *fallbacks, *filters, ranker, *rules]
        if is_deferring() and not all(component.inline for component in components):
            load_kernels()  # otherwise compilation would count toward a component's timeout
        artifacts = [artifact for component in components for artifact in component.list_artifacts()]
        return CompiledSurface(
            settings=settings,
            configured_nominators=nominators,
            configured_fallbacks=fallbacks,
            filters=filters,
            ranker=ranker,
            rules=rules,
            variants=[replace(variant, variant=name) for name, variant in variants.items()],
            live_artifacts=sorted({artifact.name for artifact in artifacts if artifact.is_live}),
        )

    def _build_fallbacks(self, table: Table, path: str, nominators: list[Nominator]) -> list[Nominator]:
        """Resolve each fallback name to one of `nominators`, or else to that kind with its default options."""
        names = table.get("fallback")
        fallbacks = []
        for name in names if isinstance(names, list) else ():
            if not isinstance(name, str) or name in _get_subtables(table.get("nominators")):
                fallbacks += [nominator for nominator in nominators if nominator.name == name]
            elif (fallback := self._build_component(Nominator, name, {}, path)) is not None:
                fallbacks.append(fallback)
        return fallbacks

    def _build_components[C: Component](self, base: type[C], tables: object, path: str) -> list[C]:
        components = [
            self._build_component(base, name, table, f"{path}.{name}") for name, table in _get_subtables(tables).items()
        ]
        return [component for component in components if component is not None]

    def _build_component[C: Component](self, base: type[C], name: str, table: Table, path: str) -> C | None:
        """Return the component that `table` configures, or add its errors under `path` and return None."""
        kind = table.get("kind", name)
        component_class = find_component(base.role, kind) if isinstance(kind, str) else None
        if component_class is None:
            self._errors.add(path, f"there is no {base.role} {kind!r}; {suggest_name(kind, list_kinds(base.role))}")
            return None
        options = table | {"name": name, "kind": kind}
        component = self._errors.check(component_class, options, path, self._validation_context)
        return component if isinstance(component, base) and self._declare_artifacts(component, path) else None

    def _declare_artifacts(self, component: Component, path: str) -> bool:
        """Add the artifacts of `component`. Returns False, and adds an error under `path`, if one is invalid."""
        try:
            add_artifacts(self.artifacts, component.list_artifacts())
        except (TypeError, ValueError) as error:
            self._errors.add(path, f"invalid artifact: {error}")
            return False
        return True


def _get_subtables(value: object) -> dict[str, Table]:
    """Return the entries of `value` that are tables. Schema validation reports values of other types."""
    return (
        {str(key): entry for key, entry in value.items() if isinstance(entry, dict)} if isinstance(value, dict) else {}
    )
