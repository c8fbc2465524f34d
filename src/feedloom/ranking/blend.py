"""The default ranker. Its weights are either absolute, or multipliers of those that builds learn."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar

import numpy as np
from numba import types
from pydantic import Field, PrivateAttr

from feedloom.builder.artifact import Artifact
from feedloom.builder.blend_artifact import BlendArtifact
from feedloom.components.base import FeedbackReads
from feedloom.components.candidates import Candidates
from feedloom.components.context import Context
from feedloom.components.nominator import Nominator
from feedloom.components.ranking import Ranker
from feedloom.components.registry import register_built_in
from feedloom.config import Duration, Weight
from feedloom.config.schema import SurfaceSettings
from feedloom.index.profile import DatasetProfile
from feedloom.kernels.jit import compile_kernel
from feedloom.kernels.types import FLOAT, FLOAT64_ARRAY, Floats, Scores
from feedloom.models.blend_model import BlendModel, BlendSurface
from feedloom.ranking.blend_scorer import BlendScorer
from feedloom.ranking.engagement_rates import apply_engagement_rates, compute_confidence
from feedloom.ranking.features import AFFINITY, AGE, DISTANCE, POPULARITY, QUALITY, compute_features, exponentiate_score

# The default weight of a factor. With a single source, the factors only break that source's ties.
_MULTI_SOURCE_WEIGHT = 0.2
_SINGLE_SOURCE_WEIGHT = 1e-5
_MIN_POSITIVE = 1e-300
_WEIGHT_OPTIONS = "merged", "freshness", "quality", "popularity", "distance", "affinity"
_PAGE_OPTIONS = {"weight", "share", "min_share", "slots", "reason", "deadline"}  # they do not affect a nominator's list
_MIN_PROFILE_FACTOR = 0.05  # so that a weight has some effect on every dataset


@register_built_in("blend")
class BlendRanker(Ranker):
    """A product of six factors, each raised to its weight and scaled by the dataset profile. 0 disables a factor.

    With `learn`, each weight defaults to 1, and multiplies the coefficients that `ranking.blend_scorer` applies.
    Without it, the factors that have no weight only break ties in a request whose candidates all come from
    `content_sources`, because those nominators' scores already include popularity.

    `rates` and `exploration` weigh engagement rates and Thompson sampling. They default to 1 with `learn`, else to 0.
    """

    inline: ClassVar[bool] = True
    can_drop_candidates: ClassVar[bool] = False

    learn: bool = False
    merged: Weight = 1.0
    freshness: Weight | None = None
    quality: Weight | None = None
    popularity: Weight | None = None
    distance: Weight | None = None
    affinity: Weight | None = None
    rates: Weight | None = None
    exploration: Weight | None = None
    half_life: Duration | None = None
    content_sources: list[str] = Field(default_factory=list)
    _scorer: BlendScorer | None = PrivateAttr(default=None)

    def bind_surface(self, settings: SurfaceSettings, nominators: Sequence[Nominator]) -> None:
        """Set the surface whose blend is learned. Training replays only built-in nominators, which need no user id."""
        tables = {
            nominator.name: nominator.model_dump(mode="json", exclude=_PAGE_OPTIONS, exclude_defaults=True)
            for nominator in nominators
            if nominator.built_in and nominator.weight
        }
        surface = BlendSurface(
            nominators=tables, repeats=settings.repeats, max_age=settings.max_age, half_life=self.half_life
        )
        self._scorer = BlendScorer(
            surface,
            kinds={nominator.name: nominator.kind for nominator in nominators},
            multipliers=dict(zip(_WEIGHT_OPTIONS, self._resolve_weights(1.0).tolist(), strict=True)),
        )

    def find_model(self, models: Sequence[BlendModel] | None) -> BlendModel | None:
        """Return the one of a generation's `models` that this ranker uses, if any."""
        return self._scorer.select_model(models) if self._scorer else None

    def list_artifacts(self) -> list[Artifact]:
        return [BlendArtifact(surfaces=[self._scorer.surface])] if self._scorer else []

    def score(self, context: Context, candidates: Candidates) -> Scores:
        rate_weight, sampling_weight = self._feedback_weights
        confidence = compute_confidence(context.feedback) if rate_weight or sampling_weight else 0.0
        if self.learn and (scorer := self._scorer):
            scores = scorer.compute_scores(context, candidates, confidence * min(rate_weight, 1.0))
        else:
            features = compute_features(context, candidates.rows, self.half_life)
            scores = self.score_features(features, candidates, context.profile)
        if confidence:
            return apply_engagement_rates(context, candidates.rows, scores, confidence, rate_weight, sampling_weight)
        return scores

    @property
    def reads_feedback(self) -> FeedbackReads:  # type: ignore[override]
        return FeedbackReads.PERIODIC if any(self._feedback_weights) else FeedbackReads.NEVER

    @cached_property
    def _feedback_weights(self) -> tuple[float, float]:
        default = float(self.learn)
        return default if self.rates is None else self.rates, default if self.exploration is None else self.exploration

    def score_features(self, features: Floats, candidates: Candidates, profile: DatasetProfile) -> Scores:
        """Return the scores for the result of `compute_features`, which `fit` computes once for many weights."""
        is_single_source = len(candidates.sources) <= 1 or (self.content_sources and self._is_content_only(candidates))
        weights = self._single_source_weights if is_single_source else self._multi_source_weights
        return _blend_features(
            features,
            candidates.merged,
            weights,
            profile.typical_age,
            profile.typical_km,
            profile.novelty,
            profile.loyalty,
            profile.locality,
            profile.evidence,
        )

    def _is_content_only(self, candidates: Candidates) -> bool:
        """Return whether every source that is not in `content_sources` has an empty list."""
        offsets = candidates.list_offsets.tolist()
        for index, name in enumerate(candidates.sources):
            if offsets[index + 1] - offsets[index] > 1 and name not in self.content_sources:  # a list has a terminator
                return False
        return True

    @cached_property
    def _multi_source_weights(self) -> Floats:
        return self._resolve_weights(_MULTI_SOURCE_WEIGHT)

    @cached_property
    def _single_source_weights(self) -> Floats:
        return self._resolve_weights(_SINGLE_SOURCE_WEIGHT)

    def _resolve_weights(self, default: float) -> Floats:
        weights = [getattr(self, option) for option in _WEIGHT_OPTIONS]
        return np.array([default if weight is None else weight for weight in weights])


@compile_kernel(types.float64[:, ::1], FLOAT64_ARRAY, FLOAT64_ARRAY, *[FLOAT] * 6, checked=False)
def _blend_features(
    features: Floats,
    merged_scores: Scores,
    weights: Floats,
    typical_age: float,
    typical_km: float,
    novelty: float,
    loyalty: float,
    locality: float,
    evidence: float,
) -> Scores:
    """Return each candidate's score. An unknown quality counts as 0.5, and an unknown distance as `typical_km`."""
    merged_weight, freshness_weight, quality_weight, popularity_weight, distance_weight, affinity_weight = weights
    novelty = min(max(novelty, _MIN_PROFILE_FACTOR), 1 - _MIN_PROFILE_FACTOR)
    loyalty = max(loyalty, _MIN_PROFILE_FACTOR)
    age_exponent = -freshness_weight * novelty
    popularity_exponent = popularity_weight * evidence * (1 - novelty)
    distance_exponent = -distance_weight * 3 * max(locality, _MIN_PROFILE_FACTOR)
    max_popularity = _MIN_POSITIVE
    for popularity in features[POPULARITY]:
        max_popularity = max(max_popularity, popularity)

    scores = np.empty(len(merged_scores))
    for index in range(len(scores)):
        popularity = features[POPULARITY, index]
        quality = features[QUALITY, index]
        distance = features[DISTANCE, index]
        affinity = features[AFFINITY, index]
        log_score = merged_weight * math.log(max(merged_scores[index], _MIN_POSITIVE))
        log_score += age_exponent * math.log(1 + max(features[AGE, index], 0.0) * (16 / typical_age))
        if popularity > 0:
            log_score += popularity_exponent * math.log(1 + 20 * popularity / max_popularity)
        if not math.isnan(quality):
            log_score += quality_weight * math.log(0.5 + quality)
        if not math.isnan(distance):
            log_score += distance_exponent * math.log(0.2 + distance * (0.8 / typical_km))
        log_score += affinity_weight * (loyalty if affinity > 0 else 1.0) * affinity / (0.5 + abs(affinity))
        scores[index] = exponentiate_score(log_score)
    return scores
