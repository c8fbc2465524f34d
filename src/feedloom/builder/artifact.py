"""`Artifact`: data that a component needs, which the builder derives and every serving process loads.

`build` and `load` do no I/O, so `artifact.load(artifact.build(dataset), catalogue)` works in memory. `write` and `read`
move the arrays through Redis.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import Field

from feedloom.builder.dataset import BuildDataset
from feedloom.config.types import Settings
from feedloom.index.artifacts import ArtifactLoadError, ArtifactSource, LiveReplica
from feedloom.index.catalogue import Catalogue
from feedloom.storage.array_encoding import Arrays, decode_arrays
from feedloom.storage.generations import GenerationWriter
from feedloom.storage.keys import Keyspace
from feedloom.storage.steps import Steps

ArtifactName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,100}$")]
_classes: dict[str, type[Artifact]] = {}  # every subclass that this process has imported, by kind


class ArtifactDeclaration(Settings):
    """An artifact as JSON data, which a generation stores and a process can read without the artifact's code."""

    kind: str
    settings: dict[str, Any]

    def create_artifact(self) -> Artifact | None:
        """Return the artifact, or None if its class is not imported. A stored name never causes an import."""
        artifact_class = _classes.get(self.kind)
        return artifact_class.from_declaration(self) if artifact_class else None


class Artifact(Settings):
    """A subclass implements `build` and optionally `load`. Its fields are JSON-serialisable settings."""

    kind: ClassVar[str]
    built_in: ClassVar[bool] = False  # not inherited; an exception in a built-in artifact fails the build
    is_live: ClassVar[bool] = False  # if true, the builder skips it and `create_live_replica` provides its value
    # True if a request whose clock is earlier than the build gets nothing from the events after that clock. To train
    # the blend, the builder then needs no second value from older events.
    is_replay_safe: ClassVar[bool] = False
    reads_events: ClassVar[bool] = True  # if false, `build` gets a dataset with no events
    has_mappable_value: ClassVar[bool] = False  # whether the loaded value has only arrays and `feedloom.index` objects

    name: ArtifactName

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.built_in = vars(cls).get("built_in", False)
        cls.kind = cls.__name__ if cls.built_in else f"{cls.__module__}.{cls.__name__}"
        _classes[cls.kind] = cls

    @property
    def is_shared(self) -> bool:
        """Whether the loaded value is part of a machine's snapshot. A plug-in's subclass may load any object."""
        return self.built_in and self.has_mappable_value

    def build(self, dataset: BuildDataset) -> Arrays:
        """Return numpy arrays by name. They identify items by key, because rows differ between processes."""
        raise NotImplementedError

    def merge_arrays(self, first: Arrays, second: Arrays) -> Arrays:
        """Return the result of `build` for the users of two results together.

        If a subclass defines this, `build` gets the users in chunks, and no process holds all events.
        """
        raise NotImplementedError

    def load(self, arrays: Arrays, catalogue: Catalogue) -> Any:
        """Return the value of `context.get_artifact`, which all requests share. It may hold rows of `catalogue`."""
        return arrays

    def merge(self, other: Self) -> Self:
        """Return one artifact that satisfies two declarations of the same name and class, or raise ValueError."""
        if other != self:
            raise ValueError(
                f"the artifact {self.name!r} is declared as both {self!r} and {other!r}; give each its own name"
            )
        return self

    def write(self, writer: GenerationWriter, arrays: Arrays) -> Steps[None]:
        """Store the result of `build` in the generation of `writer`."""
        yield from writer.write_arrays(self.name, arrays)

    def read(self, source: ArtifactSource) -> Steps[Any]:
        """Return the loaded value, or None if the generation lacks this artifact. Raises ArtifactLoadError."""
        manifest = source.manifest
        if self.name not in manifest.array_chunks:
            return None
        chunks = yield from source.reader.read_array_chunks(manifest, self.name)
        try:
            declaration = ArtifactDeclaration.model_validate(manifest.settings["artifacts"][self.name], extra="ignore")
            # The module is not compared, because a script is `__main__` in only one process.
            if declaration.kind.rpartition(".")[2] != type(self).__name__:
                raise TypeError(f"it was built by {declaration.kind}, not by {self.kind}")
            # The configuration may have changed since the build. The loader gets the settings that match the arrays.
            return self.from_declaration(declaration).load(decode_arrays(chunks), source.catalogue)
        except (Exception, SystemExit) as error:
            raise ArtifactLoadError(f"loading the artifact {self.name!r} raised {error!r}") from error

    def attach_value(self, value: Any, source: ArtifactSource) -> None:
        """Connect a loaded `value`, which may come from a snapshot, to this process's callbacks and Redis reader."""

    def create_live_replica(self, keys: Keyspace) -> LiveReplica | None:
        """Return the replica that keeps a live artifact current, or None for an artifact that is built."""
        return None

    def check_arrays(self, arrays: Any) -> None:
        """Raise TypeError or ValueError unless `write` can store `arrays`, the result of `build`."""
        if not isinstance(arrays, Mapping):
            raise TypeError(f"build must return a mapping of name to numpy array, not {type(arrays).__name__}")
        for name, array in arrays.items():
            if not isinstance(name, str) or not isinstance(array, np.ndarray):
                raise TypeError(
                    f"build must return numpy arrays with str names, but {name!r} is {type(array).__name__}"
                )
            if array.dtype.hasobject:
                raise TypeError(f"the array {name!r} has dtype {array.dtype}, which cannot be stored without pickle")

    def to_declaration(self) -> ArtifactDeclaration:
        return ArtifactDeclaration(kind=self.kind, settings=self.model_dump(mode="json"))

    @classmethod
    def from_declaration(cls, declaration: ArtifactDeclaration) -> Self:
        return cls.model_validate_json(json.dumps(declaration.settings), extra="ignore")


def add_artifacts(artifacts: dict[str, Artifact], additions: Iterable[Artifact]) -> None:
    """Merge `additions` into `artifacts`, by name. Raises TypeError or ValueError on a bad declaration."""
    for addition in additions:
        if not isinstance(addition, Artifact):
            raise TypeError(f"list_artifacts must return Artifact instances, not {addition!r:.80}")
        # Rejects a bad default for `name`, and settings that a loading process could not restore.
        addition.from_declaration(addition.to_declaration())
        existing = artifacts.get(addition.name)
        if existing is not None and type(existing) is not type(addition):
            raise ValueError(f"the artifact name {addition.name!r} is used by both {existing.kind} and {addition.kind}")
        artifacts[addition.name] = addition if existing is None else existing.merge(addition)
