"""The registry of component classes by role and kind, and the discovery of plug-ins."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.metadata import entry_points
from inspect import isasyncgenfunction, iscoroutinefunction

from feedloom.components.base import Component
from feedloom.components.invocation import reset_log_rate_limit
from feedloom.errors import ConfigError

ENTRY_POINT_GROUP = "feedloom.plugins"
MODULES_VARIABLE = "FEEDLOOM_PLUGINS"  # environment variable: the modules to import, separated by commas
_ROLE_METHODS = {"nominator": "nominate", "filter": "keep", "ranker": "score", "rule": "adjust", "feature": "values"}
_registry: dict[tuple[str, str], type[Component]] = {}


def register[C: type[Component]](kind: str) -> Callable[[C], C]:
    """Return a class decorator that makes a component available to configurations as `kind`."""

    def register_class(component: C) -> C:
        if not (isinstance(component, type) and issubclass(component, Component) and hasattr(component, "role")):
            raise ConfigError(f"plug-in {kind!r} must subclass Nominator, Filter, Ranker, Rule or Feature")
        method_name = _ROLE_METHODS[component.role]
        if sum(method_name in vars(base) for base in component.__mro__) < 2:  # the role's base class counts as one
            raise ConfigError(f"plug-in {kind!r} is a {component.role}, so it must define {method_name}")
        method = getattr(component, method_name)
        if iscoroutinefunction(method) or isasyncgenfunction(method):
            raise ConfigError(f"plug-in {kind!r}: {method_name} must be a plain `def`; it runs on a thread")
        registered = _registry.get((component.role, kind), component)
        if registered is not component and registered.built_in:
            raise ConfigError(f"{kind!r} is a built-in {component.role}; register yours under another name")
        _registry[component.role, kind] = component
        return component

    return register_class


def register_built_in[C: type[Component]](kind: str) -> Callable[[C], C]:
    """Return a class decorator like that of `register`, which also reserves `kind` so that nothing can replace it."""

    def register_class(component: C) -> C:
        register(kind)(component)
        component.built_in = True
        return component

    return register_class


@contextmanager
def register_temporarily(component: type[Component]) -> Iterator[str]:
    """Register `component` under a random kind, which is yielded, and make sure that its next failure is logged."""
    kind = f"temporary-{os.urandom(4).hex()}"
    register(kind)(component)
    reset_log_rate_limit()
    try:
        yield kind
    finally:
        del _registry[component.role, kind]


def find_component(role: str, kind: str) -> type[Component] | None:
    """Return the class registered as `kind`, loading $FEEDLOOM_PLUGINS and entry points if necessary, or None."""
    if (role, kind) not in _registry:
        for module in os.environ.get(MODULES_VARIABLE, "").replace(",", " ").split():
            try:
                import_module(module)
            except Exception as error:
                raise ConfigError(f"the module {module!r} of ${MODULES_VARIABLE} failed to load: {error}") from error
    if (role, kind) not in _registry:
        for entry_point in entry_points(group=ENTRY_POINT_GROUP, name=kind):
            try:
                register(kind)(entry_point.load())
            except Exception as error:
                raise ConfigError(f"plug-in {kind!r} ({entry_point.value}) failed to load: {error}") from error
    return _registry.get((role, kind))


def list_kinds(role: str) -> list[str]:
    """Return the registered kinds of `role`, and the names of all entry points, whose roles are not yet known."""
    kinds = [kind for registered_role, kind in _registry if registered_role == role]
    return kinds + list(entry_points(group=ENTRY_POINT_GROUP).names)
