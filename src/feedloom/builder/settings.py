"""The inputs of a build. Each generation stores its settings, for a builder that has no configuration."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from pydantic import Field

from feedloom.builder.artifact import Artifact, ArtifactDeclaration
from feedloom.builder.blend_artifact import BlendArtifact
from feedloom.builder.dataset import DEFAULT_EVENT_WEIGHT
from feedloom.builder.neighbour_indexes import NextItems
from feedloom.builder.training_requests import TrainingInputs
from feedloom.config import IMPRESSION, Config
from feedloom.config.events import EventWeight
from feedloom.config.types import Settings
from feedloom.index.neighbours import NEXT_INDEX
from feedloom.index.replica import Replica
from feedloom.models.blend_model import BlendModel
from feedloom.storage.catalogue import CatalogueStore
from feedloom.storage.event_weights import read_type_weights
from feedloom.storage.events import read_type_names
from feedloom.storage.generations import GenerationManifest, GenerationWriter
from feedloom.storage.keys import Keyspace
from feedloom.storage.steps import Steps, gather_steps

BlendTrainer = Callable[[GenerationWriter, BlendArtifact, TrainingInputs], Steps[list[BlendModel]]]
_log = logging.getLogger("feedloom")


@dataclass(frozen=True)
class BuildContext:
    """The storage, configuration and clock of the process that builds."""

    keys: Keyspace
    items: CatalogueStore
    replica: Replica
    config: Config
    is_configured: bool  # False if `config` and `artifacts` are only the defaults
    is_deployed: bool  # whether the process follows a deployment
    artifacts: Mapping[str, Artifact]
    clock: Callable[[], float]
    train_blends: BlendTrainer  # from a higher layer, because it runs nominators


class BuildSettings(Settings):
    """JSON data that needs no plug-in or model file to load.

    Retention is not part of it. Deletion is irreversible, so it follows only the builder's own configuration, never a
    stored copy that the application may have changed since.
    """

    event_weights: dict[str, EventWeight]
    configured_types: list[str]  # event types whose weight a builder's configuration set; sorted
    artifacts: dict[str, ArtifactDeclaration] = Field(default_factory=dict)
    is_deployed: bool = False  # such settings are not inherited after a rollback to the built-in configuration


class ResolvedSettings(NamedTuple):
    settings: BuildSettings
    artifacts: dict[str, Artifact]  # those in `settings.artifacts` that this process has the code for
    unweighted_types: list[str]  # those that have DEFAULT_EVENT_WEIGHT

    def log_unweighted_types(self) -> None:
        if self.unweighted_types:
            _log.warning(
                "No weight is configured or stored for the event types %s, so this build uses %g. "
                "Set them in [events], in the application's or the builder's configuration.",
                ", ".join(map(repr, self.unweighted_types)),
                DEFAULT_EVENT_WEIGHT,
            )


def resolve_build_settings(context: BuildContext, previous: GenerationManifest) -> Steps[ResolvedSettings]:
    """Return the settings for the generation after `previous`: those of a configured `context`, or else its own.

    An event type takes the first weight found in: the builder's configuration, an earlier builder's configuration,
    the weight stored when the type was recorded, the built-in weights, and DEFAULT_EVENT_WEIGHT.
    """
    type_names, recorded_weights = yield from gather_steps(
        read_type_names(context.keys), read_type_weights(context.keys)
    )
    stored = BuildSettings.model_validate(previous.settings, extra="ignore") if previous.settings else None
    if stored and stored.is_deployed and not context.is_deployed:
        stored = None
    configured_weights = {name: stored.event_weights[name] for name in stored.configured_types} if stored else {}
    artifacts = {name: artifact for name, artifact in context.artifacts.items() if not artifact.is_live}
    declarations: dict[str, ArtifactDeclaration] = {}
    if context.is_configured:
        configured_weights |= context.config.events
    elif stored and stored.artifacts:
        declarations = stored.artifacts
        artifacts = _restore_artifacts(declarations)
    elif previous.neighbours.get(NEXT_INDEX):  # a generation without settings still shows that this index is in use
        artifacts[NEXT_INDEX] = NextItems()

    weights: Mapping[str, EventWeight] = context.config.events | recorded_weights | configured_weights
    unweighted_types = sorted(set(type_names.values()) - {*weights, IMPRESSION})
    settings = BuildSettings(
        event_weights={**weights, **dict.fromkeys(unweighted_types, DEFAULT_EVENT_WEIGHT)},
        configured_types=sorted(configured_weights),
        is_deployed=context.is_deployed,
        artifacts=declarations | {name: artifact.to_declaration() for name, artifact in artifacts.items()},
    )
    return ResolvedSettings(settings=settings, artifacts=artifacts, unweighted_types=unweighted_types)


def _restore_artifacts(declarations: Mapping[str, ArtifactDeclaration]) -> dict[str, Artifact]:
    """Return the artifacts whose class is imported and accepts the stored settings. The build reports the others."""
    artifacts = {}
    for name, declaration in declarations.items():
        try:
            artifact = declaration.create_artifact()
        except Exception:  # a plug-in's validator may raise anything
            continue
        if artifact is not None:
            artifacts[name] = artifact
    return artifacts
