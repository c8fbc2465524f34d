"""Scores candidates with the blend that the last build learned, or with fixed coefficients before that.

The score is `exp(coefficients · features)`, which estimates the odds that the user engages with the item, times the
mean of its sources' stated weights.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numba import types

from feedloom.builder.blend_artifact import BLENDS
from feedloom.components.candidates import RANK_MATRIX, Candidates, RankMatrix
from feedloom.components.context import Context
from feedloom.index.profile import DatasetProfile
from feedloom.kernels.jit import compile_kernel
from feedloom.kernels.types import BYTES, FLOAT, FLOAT64_ARRAY, INT64_ARRAY, Floats, Offsets, Scores
from feedloom.models.blend_model import BlendModel, BlendSurface
from feedloom.ranking.blend_factors import FACTORS, FEATURE_MATRIX, FeatureMatrix, compute_factors
from feedloom.ranking.blend_sources import (
    PERSONAL_COEFFICIENT,
    RANK,
    SOURCE_FEATURES,
    compute_nomination_features,
    compute_source_effects,
    get_exposure_bias,
    get_fixed_coefficients,
    list_feature_names,
)
from feedloom.ranking.features import exponentiate_score

_MAX_CACHED_SOURCE_LISTS = 64


class Coefficients(NamedTuple):
    factors: Floats  # one for each of FACTORS
    sources: Floats  # shape (sources, SOURCE_FEATURES)
    score_scales: Floats  # by source


class _Cache(NamedTuple):
    models: Sequence[BlendModel] | None
    profile: DatasetProfile | None
    by_sources: dict[tuple[tuple[str, ...], float], Coefficients]  # also by rate confidence


class BlendScorer:
    """`kinds` has the kind of each nominator, and `multipliers` the value of each of the ranker's options, by name."""

    def __init__(self, surface: BlendSurface, kinds: Mapping[str, str], multipliers: Mapping[str, float]) -> None:
        self.surface = surface
        self._kinds = kinds
        self._multipliers = multipliers
        self._half_life = surface.half_life
        self._cache = _Cache(models=None, profile=None, by_sources={})

    def compute_scores(self, context: Context, candidates: Candidates, rate_confidence: float = 0.0) -> Scores:
        """`rate_confidence`, from 0 to 1, is the extent to which engagement rates replace evidence from counts."""
        coefficients = self._get_coefficients(context, tuple(candidates.sources), round(rate_confidence, 2))
        return _score_candidates(
            compute_factors(context, candidates.rows, self._half_life),
            coefficients.factors,
            candidates.packed_nominations,
            coefficients.score_scales,
            coefficients.sources,
            candidates.list_offsets,
            candidates.ranks,
            candidates.merged,
            self._multipliers["merged"],
        )

    def select_model(self, models: Sequence[BlendModel] | None) -> BlendModel | None:
        """Return this surface's model or, until a build has seen its settings, the one with most sources in common."""
        names = self.surface.nominators.keys()

        def compute_similarity(model: BlendModel) -> float:
            other_names = model.surface.nominators.keys()
            return (model.surface == self.surface) + len(names & other_names) / max(len(names | other_names), 1)

        return max(
            [model for model in models or () if compute_similarity(model) >= 0.5], key=compute_similarity, default=None
        )

    def resolve_coefficients(
        self, model: BlendModel | None, profile: DatasetProfile, sources: Sequence[str], rate_confidence: float = 0.0
    ) -> Coefficients:
        """Return the coefficients of `model`, or the fixed ones where it has none, times the ranker's options.

        The fixed coefficients of a source that training cannot replay, such as a plug-in, grow with the learned ones.
        """
        learned = model.coefficients if model else {}
        score_scales = model.score_scales if model else {}
        effects = compute_source_effects(model).values() if model else ()
        fixed_scale = max([PERSONAL_COEFFICIENT, *effects]) / PERSONAL_COEFFICIENT
        source_coefficients = np.empty((len(sources), len(SOURCE_FEATURES)))
        for index, source in enumerate(sources):
            if source in score_scales:
                source_coefficients[index] = [learned[name] for name in list_feature_names(source)]
            else:
                source_coefficients[index] = np.multiply(
                    get_fixed_coefficients(self._kinds.get(source, source)), fixed_scale
                )
        factor_coefficients = [learned.get(factor.name, factor.get_fixed_coefficient(profile)) for factor in FACTORS]
        factor_multipliers = [
            _discount(self._multipliers[factor.option], rate_confidence * factor.exposure_bias) for factor in FACTORS
        ]
        source_multipliers = [
            _discount(self._multipliers["merged"], rate_confidence * get_exposure_bias(self._kinds.get(source, source)))
            for source in sources
        ]
        return Coefficients(
            factors=_apply_multipliers(np.array(factor_coefficients), np.array(factor_multipliers)),
            sources=_apply_multipliers(source_coefficients, np.array(source_multipliers)[:, None]),
            score_scales=np.array([score_scales.get(source, 1.0) for source in sources], float),
        )

    def _get_coefficients(self, context: Context, sources: tuple[str, ...], rate_confidence: float) -> Coefficients:
        models = context.get_artifact(BLENDS)
        cache = self._cache
        is_stale = cache.models is not models or cache.profile is not context.profile
        if is_stale or len(cache.by_sources) > _MAX_CACHED_SOURCE_LISTS:
            cache = self._cache = _Cache(models=models, profile=context.profile, by_sources={})
        key = sources, rate_confidence
        if key not in cache.by_sources:
            cache.by_sources[key] = self.resolve_coefficients(self.select_model(models), context.profile, *key)
        return cache.by_sources[key]


def _discount(multiplier: float, fraction: float) -> float:
    """Remove `fraction` of the default multiplier, 1. What a stated `multiplier` adds above that stays."""
    return multiplier - fraction * min(multiplier, 1.0)


def _apply_multipliers(coefficients: Floats, multipliers: Floats) -> Floats:
    """A multiplier above 1 leaves negative coefficients unchanged, so that it always strengthens its factor."""
    return coefficients * np.where(coefficients < 0, np.minimum(multipliers, 1), multipliers)


@compile_kernel(
    FEATURE_MATRIX,
    FLOAT64_ARRAY,
    BYTES,
    FLOAT64_ARRAY,
    types.float64[:, ::1],
    INT64_ARRAY,
    RANK_MATRIX,
    FLOAT64_ARRAY,
    FLOAT,
    checked=False,
)
def _score_candidates(
    factors: FeatureMatrix,
    factor_coefficients: Floats,
    packed_nominations: bytes,
    score_scales: Floats,
    source_coefficients: Floats,
    offsets: Offsets,
    ranks: RankMatrix,
    merged_scores: Scores,
    weight_exponent: float,
) -> Scores:
    """Return each candidate's score. The merged score over its value at unit weights is the mean stated weight."""
    scores = np.zeros(len(merged_scores))
    for factor, coefficient in enumerate(factor_coefficients):
        for i in range(len(scores)):
            scores[i] += coefficient * factors[factor, i]
    nomination_features = compute_nomination_features(packed_nominations, offsets, score_scales)
    terms = np.zeros(nomination_features.shape[1])
    unweighted_scores = np.zeros(len(scores))
    for source in range(len(source_coefficients)):
        start = offsets[source]
        stop = offsets[source + 1] - 1
        if start == stop:
            continue
        for feature in range(len(nomination_features)):
            coefficient = source_coefficients[source, feature]
            for entry in range(start, stop):
                terms[entry] += coefficient * nomination_features[feature, entry]
        for i in range(len(scores)):
            scores[i] += terms[start + ranks[i, source]]
            unweighted_scores[i] += nomination_features[RANK, start + ranks[i, source]]
    for i in range(len(scores)):
        mean_weight = merged_scores[i] / unweighted_scores[i]
        if abs(mean_weight - 1) > 1e-5 and 0 < mean_weight < math.inf:
            scores[i] += weight_exponent * math.log(mean_weight)
        scores[i] = exponentiate_score(scores[i])
    return scores
