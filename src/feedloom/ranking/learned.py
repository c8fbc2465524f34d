"""The ranker that `feedloom fit` trains."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, ClassVar, NamedTuple, Self

import numpy as np
from pydantic import Field, PrivateAttr, ValidationInfo, model_validator

from feedloom.builder.artifact import Artifact
from feedloom.components.base import FeedbackReads
from feedloom.components.candidates import Candidates
from feedloom.components.context import Context
from feedloom.components.ranking import Ranker
from feedloom.components.registry import find_component, register_built_in
from feedloom.config.bundle import ConfigFiles
from feedloom.config.events import MAX_WEIGHT
from feedloom.errors import suggest_name
from feedloom.kernels.types import Scores
from feedloom.models.model_file import RankerModel

# Only a process that trains or serves a model loads these kernels.
lazy from feedloom.models.tree_ensemble import TreeEnsemble
lazy from feedloom.ranking.model_features.engagement import EngagementFeatures
lazy from feedloom.ranking.model_features.extractor import FeatureExtractor

_MAX_LOG_ODDS = 709.0  # the exponential of a larger number overflows
_ZERO_UTILITY_SCORE = 1e-6  # scores must be positive, because boosts multiply them


class LoadedModel(NamedTuple):
    model: RankerModel
    extractor: "FeatureExtractor"  # noqa: UP037  # quoted, so that the import stays lazy
    ensembles: list["TreeEnsemble"]  # noqa: UP037
    weights: list[float]  # by ensemble; empty if the model has no objectives


@register_built_in("learned")
class LearnedRanker(Ranker):
    """Scores by gradient-boosted trees. The score is the exponential of their sum, so a boost multiplies the odds.

    With a model of several objectives, it is the sum of their probabilities times their weights in `objectives`.
    """

    inline: ClassVar[bool] = True
    can_drop_candidates: ClassVar[bool] = False

    model: str
    objectives: dict[str, Annotated[float, Field(ge=-MAX_WEIGHT, le=MAX_WEIGHT)]] = Field(default_factory=dict)
    _loaded: LoadedModel = PrivateAttr()

    @model_validator(mode="after")
    def _read_model_file(self, info: ValidationInfo) -> Self:
        files = info.context["files"] if isinstance(info.context, Mapping) else ConfigFiles(Path())
        self._load_model(RankerModel.parse_content(files.read_model(self.model), files.get_path(self.model)))
        return self

    @classmethod
    def from_model(cls, model: RankerModel, objectives: Mapping[str, float] | None = None) -> LearnedRanker:
        """Return a ranker for a `model` that has no file yet."""
        ranker = cls.model_construct(name="ranker", kind="learned", model="", objectives=dict(objectives or {}))
        ranker._load_model(model)
        return ranker

    @property
    def trained_model(self) -> RankerModel:
        return self._loaded.model

    @property
    def reads_feedback(self) -> FeedbackReads:  # type: ignore[override]
        uses_rates = any(name in self._loaded.extractor.names for name in EngagementFeatures.names)
        return FeedbackReads.PERIODIC if uses_rates else FeedbackReads.NEVER

    def list_artifacts(self) -> list[Artifact]:
        """Return the artifacts that the model's plug-in features declare."""
        artifacts: list[Artifact] = []
        for kind in self._loaded.model.custom:
            if feature_class := find_component("feature", kind):
                artifacts += feature_class(name=kind, kind=kind).list_artifacts()
        return artifacts

    def score(self, context: Context, candidates: Candidates) -> Scores:
        _, extractor, ensembles, weights = self._loaded
        table = extractor.compute_table(context, candidates)
        if not weights:
            odds: Scores = np.exp(np.minimum(ensembles[0].compute_scores(table), _MAX_LOG_ODDS))
            return odds
        log_odds = np.array([ensemble.compute_scores(table) for ensemble in ensembles])
        utilities = np.dot(weights, 1 / (1 + np.exp(np.minimum(-log_odds, _MAX_LOG_ODDS))))
        # Negative utilities map, in order, to scores between 0 and `_ZERO_UTILITY_SCORE`.
        scores: Scores = np.maximum(utilities, 0) + _ZERO_UTILITY_SCORE / (1 - np.minimum(utilities, 0))
        return scores

    def _load_model(self, model: RankerModel) -> None:
        """Prepare `model` for scoring. Only the features on which a tree splits will be computed."""
        extractor = FeatureExtractor(
            model.sources, model.custom, required_names=model.list_split_features(), attributes=model.attributes
        )
        for name in model.features:
            if name not in extractor.available_names:
                raise ValueError(f"{self.model} uses the feature {name!r}, which this version of feedloom lacks")
        table_rows = [extractor.names.index(name) if name in extractor.names else -1 for name in model.features]
        weights = {name: weight for name, weight in self.objectives.items() if weight}
        for name in weights:
            if name not in model.objectives:
                hint = suggest_name(name, model.objectives) if model.objectives else "fit it with --objective"
                raise ValueError(f"objectives: {self.model} has no objective {name!r}; {hint}")
        if model.objectives and not weights:
            raise ValueError(f"objectives needs a non-zero weight for one of {', '.join(model.objectives)}")
        tree_lists = [model.objectives[name] for name in weights] or [model.trees]
        self._loaded = LoadedModel(
            model=model,
            extractor=extractor,
            ensembles=[TreeEnsemble(trees, table_rows) for trees in tree_lists],
            weights=list(weights.values()),
        )
