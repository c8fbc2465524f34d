"""Updates one blend's coefficients from replayed requests."""

import math
from collections.abc import Sequence

import numpy as np

from feedloom.builder.training_requests import TrainingInputs
from feedloom.engine.blend_replay import NEGATIVE_COUNT, ReplayedRequest
from feedloom.engine.compiled_surface import CompiledSurface
from feedloom.filtering.nominations import NOMINATION_DTYPE
from feedloom.kernels.types import Floats
from feedloom.models.blend_model import BlendModel, BlendSurface
from feedloom.models.softmax_regression import Examples, Gaussian, fit_softmax
from feedloom.ranking.blend_factors import FACTORS
from feedloom.ranking.blend_sources import (
    SOURCE_FEATURES,
    compute_nomination_features,
    get_fixed_coefficients,
    get_min_coefficients,
    list_feature_names,
)

_PRIOR_PRECISION = 2.0  # of each fixed coefficient
_MEMORY_REQUESTS = 5000  # the evidence of earlier builds falls by a factor of e over this many requests


def fit_blend(
    inputs: TrainingInputs,
    settings: BlendSurface,
    surface: CompiledSurface,
    requests: Sequence[ReplayedRequest],
    previous: BlendModel | None,
) -> BlendModel:
    """Return `previous`, or else the fixed coefficients, updated with `requests` if that lowers the validation loss."""
    score_scales = _measure_score_scales(surface.names, requests) | (previous.score_scales if previous else {})
    names = [factor.name for factor in FACTORS]
    fixed = [factor.get_fixed_coefficient(inputs.profile) for factor in FACTORS]
    lower_bounds = [factor.min_coefficient for factor in FACTORS]
    for nominator in surface.nominators:
        names += list_feature_names(nominator.name)
        fixed += get_fixed_coefficients(nominator.kind)
        lower_bounds += get_min_coefficients(nominator.kind)
    examples = _sample_examples(requests, np.array([score_scales.get(name, 1.0) for name in surface.names]))

    is_active = examples.features.any(axis=(0, 1))
    is_active[len(FACTORS) :] = np.repeat([name in score_scales for name in surface.names], len(SOURCE_FEATURES))
    is_active |= [previous is not None and name in previous.coefficients for name in names]
    active = np.flatnonzero(is_active)
    active_names = [names[index] for index in active]
    retention = math.exp(-len(requests) / _MEMORY_REQUESTS)
    prior = _create_prior(active_names, np.array(fixed)[active], previous, retention)
    examples = examples._replace(features=examples.features.take(active, axis=2))
    result = fit_softmax(examples, prior, np.array(lower_bounds)[active])

    status = {
        "trained_until": inputs.dataset.now,
        "event_count": inputs.recent.total_count,
        "validation_loss": round(result.validation_loss, 4),
        "previous_loss": round(result.prior_loss, 4),
    }
    is_better = result.validation_loss < result.prior_loss
    if previous is not None and not is_better:
        return previous.model_copy(update=status)
    posterior = result.posterior if is_better else prior
    return BlendModel.model_validate(
        {
            "surface": settings,
            "coefficients": dict(zip(active_names, posterior.mean.round(4).tolist(), strict=True)),
            "precision": posterior.precision.round(4).tolist(),
            "score_scales": {name: score_scales[name] for name in surface.names if name in score_scales},
            "request_count": len(requests) * is_better + (previous.request_count if previous else 0),
            **status,
        }
    )


def _measure_score_scales(sources: Sequence[str], requests: Sequence[ReplayedRequest]) -> dict[str, float]:
    """Return the mean score of each source that nominated an item, or 1 if that is not positive."""
    totals = np.zeros(len(sources))
    counts = np.zeros(len(sources))
    for request in requests:
        offsets = request.candidates.list_offsets
        scores = np.frombuffer(request.candidates.packed_nominations, NOMINATION_DTYPE)["score"]
        totals += np.add.reduceat(scores, offsets[:-1])  # a terminator's score is 0
        counts += offsets[1:] - offsets[:-1] - 1
    return {
        source: float(f"{total / count:.4g}") if 0 < total / count < math.inf else 1.0
        for source, total, count in zip(sources, totals, counts, strict=True)
        if count
    }


def _sample_examples(requests: Sequence[ReplayedRequest], score_scales: Floats) -> Examples:
    """Return the features of each request's relevant item and of a sample of its other candidates."""
    feature_count = len(FACTORS) + len(score_scales) * len(SOURCE_FEATURES)
    features = np.zeros((len(requests), 1 + NEGATIVE_COUNT, feature_count), np.float32)
    log_weights = np.full(features.shape[:2], -np.inf, np.float32)
    for i, (candidates, factors, other_count) in enumerate(requests):
        sample_size = len(candidates.rows)
        nomination_features = compute_nomination_features(
            candidates.packed_nominations, candidates.list_offsets, score_scales
        )
        entries = candidates.list_offsets[:-1] + candidates.ranks
        sample = features[i, :sample_size]
        sample[:, : len(FACTORS)] = factors.T
        sample[:, len(FACTORS) :] = nomination_features.T.take(entries, axis=0).reshape(sample_size, -1)
        sample -= sample[0].copy()
        log_weights[i, :sample_size] = math.log(other_count / (sample_size - 1))
    log_weights[:, 0] = 0
    return Examples(features=features, log_weights=log_weights)


def _create_prior(names: Sequence[str], fixed: Floats, previous: BlendModel | None, retention: float) -> Gaussian:
    """Return the posterior of `previous` with `retention` of its evidence, and the `fixed` prior for new features."""
    mean = fixed.copy()
    precision = _PRIOR_PRECISION * np.eye(len(names))
    if previous is not None:
        previous_names = list(previous.coefficients)
        indices = [index for index, name in enumerate(names) if name in previous.coefficients]
        previous_indices = [previous_names.index(names[index]) for index in indices]
        mean[indices] = [previous.coefficients[names[index]] for index in indices]
        block = np.ix_(indices, indices)
        previous_precision = np.array(previous.precision)[np.ix_(previous_indices, previous_indices)]
        precision[block] += retention * (previous_precision - precision[block])
    return Gaussian(mean=mean, precision=precision)
