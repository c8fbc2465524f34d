"""Loads a `Config` from a TOML file or a dict, and reports all validation errors together."""

import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

from pydantic import BaseModel, ValidationError

from feedloom.config.bundle import ConfigBundle, ConfigFiles
from feedloom.config.schema import IMPRESSION, Config, Table
from feedloom.errors import ConfigError, suggest_name

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | None
MAX_FILE_BYTES = 1 << 20


class ErrorCollector:
    """Accumulates the distinct validation errors of a configuration, each with its TOML path."""

    def __init__(self, source: ConfigSource) -> None:
        self.origin = "the configuration" if source is None or isinstance(source, Mapping) else str(source)
        self._messages: dict[str, None] = {}

    def add(self, path: str, message: str) -> None:
        self._messages[f"{path}: {message}"] = None

    def check[M: BaseModel](self, model: type[M], table: object, path: str, context: object = None) -> M | None:
        """Return `table` validated as `model`, or add its errors under `path` and return None."""
        try:
            return model.model_validate(table, context=context)
        except ValidationError as error:
            for field_path, message in describe_errors(model, error):
                self.add(".".join(filter(None, (path, field_path))), message)
            return None

    def raise_any(self) -> None:
        """Raise a ConfigError that lists the errors, if there are any."""
        if self._messages:
            summary = "1 error" if len(self._messages) == 1 else f"{len(self._messages)} errors"
            raise ConfigError("\n  ".join([f"{self.origin} has {summary}:", *self._messages]))


def describe_errors(model: type[BaseModel], error: ValidationError) -> Iterator[tuple[str, str]]:
    """Yield the dotted field path and a message for each validation error."""
    for detail in error.errors():
        field_path = [part for part in detail["loc"] if part != "[key]"]
        if detail["type"] == "extra_forbidden":
            message = f"unknown key; {suggest_name(field_path[-1], _list_field_names(model, detail['loc'][:-1]))}"
        elif detail["type"] == "literal_error":
            choices = detail["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
            message = f"{detail['input']!r} is not valid; {suggest_name(detail['input'], choices)}"
        elif detail["type"] in ("value_error", "missing"):
            message = detail["msg"].removeprefix("Value error, ")
        else:
            message = f"{detail['msg'].removeprefix('Input ')}, not {detail['input']!r:.60}"
        yield ".".join(map(str, field_path)), message


def load(source: ConfigSource = None) -> Config:
    """Return the validated configuration. Component options are validated later, by `compile_config`."""
    errors = ErrorCollector(source)
    config = errors.check(Config, resolve_tables(source, errors), "")
    errors.raise_any()
    assert config is not None
    return config


def resolve_tables(source: ConfigSource, errors: ErrorCollector) -> Table:
    """Return the user's tables merged over the built-in ones, with `extends` and variants expanded."""
    builtin = tomllib.loads(files("feedloom.config").joinpath("builtin.toml").read_text(encoding="utf-8"))
    user_table = read_table(source)
    user_surfaces = user_table.pop("surfaces", {})
    table: Table = merge_tables(builtin, user_table)
    if isinstance(table["events"], dict) and IMPRESSION in table["events"]:
        errors.add(f"events.{IMPRESSION}", "an impression marks exposure and shows no interest, so it takes no weight")
    if isinstance(table["events"], dict):
        for name, weight in builtin["events"].items():  # a table form inherits the built-in bare weight
            if isinstance(table["events"][name], dict) and not isinstance(weight, dict):
                table["events"][name] = {"weight": weight} | table["events"][name]
    if not isinstance(user_surfaces, dict):
        return table | {"surfaces": user_surfaces}
    table["surfaces"] = _resolve_inheritance(user_surfaces, builtin["surfaces"], errors)
    for name, surface in table["surfaces"].items():
        if isinstance(surface, dict) and isinstance(surface.get("variants"), dict):
            surface["variants"] = _expand_variants(surface, f"surfaces.{name}", errors)
    return table


def _resolve_inheritance(user_surfaces: Table, builtin_surfaces: Table, errors: ErrorCollector) -> Table:
    """Return every surface, merged over the surface that it `extends`."""
    surfaces = builtin_surfaces | user_surfaces

    def resolve_surface(name: str, descendants: tuple[str, ...]) -> Any:
        surface = surfaces[name]
        if not isinstance(surface, dict) or "extends" not in surface:
            return surface
        surface = dict(surface)
        parent = surface.pop("extends")
        path = f"surfaces.{name}.extends"
        base = {}
        if parent == name and name in builtin_surfaces:
            base = builtin_surfaces[name]
        elif not isinstance(parent, str) or parent not in surfaces:
            errors.add(path, f"there is no surface {parent!r}; {suggest_name(parent, surfaces)}")
        elif parent in (*descendants, name):
            errors.add(path, f"surfaces extend each other: {' → '.join((*descendants, name, parent))}")
        else:
            base = resolve_surface(parent, (*descendants, name))
        return merge_tables(omit_variants(base), surface)

    return {name: resolve_surface(name, ()) for name in surfaces}


def _expand_variants(surface: Table, path: str, errors: ErrorCollector) -> Table:
    """Return the complete table of each variant: its overrides merged over `surface`."""
    variants = {}
    for name, overrides in surface["variants"].items():
        variants[name] = merge_tables(omit_variants(surface), overrides)
        if isinstance(overrides, dict) and overrides.get("variants"):
            errors.add(f"{path}.variants.{name}.variants", "a variant cannot have variants")
        if isinstance(overrides, dict) and variants[name].get("experiment") != surface.get("experiment"):
            errors.add(f"{path}.variants.{name}.experiment", f"all variants share one; set {path}.experiment")
    return variants


def get_base_directory(source: ConfigSource) -> Path:
    """Return the directory against which relative paths in the configuration are resolved."""
    return Path.cwd() if source is None or isinstance(source, Mapping) else Path(source).absolute().parent


def open_config_files(source: ConfigSource) -> ConfigFiles:
    """Return a reader of the files that the configuration references."""
    return ConfigFiles(get_base_directory(source), source if isinstance(source, ConfigBundle) else None)


def read_table(source: ConfigSource) -> Table:
    """Return the user's configuration as a new dict, unvalidated and without defaults."""
    if source is None or isinstance(source, Mapping):
        table: Table = _copy_tables(source or {})
        return table
    if not isinstance(source, (str, os.PathLike)):
        raise ConfigError(f"config must be a TOML path, a dict or None, not {type(source).__name__}")
    try:
        if Path(source).stat().st_size > MAX_FILE_BYTES:
            raise ConfigError(f"{source} is larger than 1 MB, the limit for a configuration")
        text = Path(source).read_text(encoding="utf-8-sig")
        return tomllib.loads(text)
    except OSError as error:
        raise ConfigError(f"cannot read {source}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{source} is not UTF-8, which TOML requires; save it as UTF-8 ({error})") from error
    except tomllib.TOMLDecodeError as error:
        match = re.search(r"at line (\d+)", str(error))
        # Escape the line, because a no-break space is indistinguishable from a space.
        line = ": " + ascii(text.split("\n")[int(match[1]) - 1][:120]) if match else ""
        raise ConfigError(f"{source} is not valid TOML: {error}{line}") from error


def _copy_tables(value: Any) -> Any:
    """Return a deep copy in which mappings are dicts and tuples are lists, as in parsed TOML."""
    if isinstance(value, Mapping):
        return {key: _copy_tables(element) for key, element in value.items()}
    return [_copy_tables(element) for element in value] if isinstance(value, (list, tuple)) else value


def merge_tables(base: Any, override: Any) -> Any:
    """Merge `override` into `base` recursively. A non-table, or a table of another `kind`, replaces `base`."""
    if not (isinstance(base, dict) and isinstance(override, dict)):
        return override
    if "kind" in override and override["kind"] != base.get("kind", override["kind"]):
        return override
    return base | {key: merge_tables(base.get(key), value) for key, value in override.items()}


def omit_variants(surface: Any) -> Table:
    return {key: value for key, value in surface.items() if key != "variants"} if isinstance(surface, dict) else {}


def _list_field_names(annotation: Any, path: tuple[str | int, ...]) -> list[str]:
    """Return the field names of the model at `path` within the type `annotation`."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        if not path:
            return list(annotation.model_fields)
        field = annotation.model_fields.get(str(path[0]))
        return _list_field_names(field.annotation, path[1:]) if field else []
    if get_origin(annotation) is Annotated:
        return _list_field_names(get_args(annotation)[0], path)
    arguments = [argument for argument in get_args(annotation) if argument is not type(None)]
    is_container = getattr(annotation, "__origin__", None) in (dict, list)
    return _list_field_names(arguments[-1], path[is_container:]) if arguments else []
