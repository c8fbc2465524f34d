"""Listwise linear ranking: a softmax over each request's candidates, fitted by Newton's method with a prior."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedloom.kernels.types import Floats

FeatureTensor = NDArray[np.float32]  # shape (requests, candidates, features)
LogWeights = NDArray[np.float32]  # shape (requests, candidates)
SquareMatrix = NDArray[np.float64]  # shape (features, features)

_MAX_ITERATIONS = 12
_MIN_STEP_SIZE = 1 / 64
_TOLERANCE = 0.1  # nats of the summed loss
_FOLD_COUNT = 4


class Examples(NamedTuple):
    """Requests in time order. Candidate 0 of each is its relevant item, whose features are subtracted from all."""

    features: FeatureTensor
    log_weights: LogWeights  # the log of the number of candidates that a sampled one represents; -inf for padding

    def select_requests(self, start: int, stop: int) -> Examples:
        return Examples(features=self.features[start:stop], log_weights=self.log_weights[start:stop])


class Gaussian(NamedTuple):
    """A distribution over the coefficients."""

    mean: Floats
    precision: SquareMatrix


class FitResult(NamedTuple):
    posterior: Gaussian  # the Laplace approximation, which can be the prior of a later fit
    validation_loss: float  # cross-validated, in nats for each request
    prior_loss: float  # of the prior's mean, on the same requests


def fit_softmax(examples: Examples, prior: Gaussian, lower_bounds: Floats) -> FitResult:
    """Return the most probable coefficients that are at least `lower_bounds`, and their validation loss."""
    coefficients = np.maximum(prior.mean, lower_bounds)
    prior_loss, probabilities = compute_loss(examples, coefficients)
    objective = prior_loss + _compute_penalty(prior, coefficients)
    for _ in range(_MAX_ITERATIONS):
        gradient, hessian = _compute_derivatives(examples, probabilities)
        step = _solve_step(prior, coefficients, lower_bounds, gradient, hessian)
        previous_objective = objective
        step_size = 1.0
        while step_size >= _MIN_STEP_SIZE and objective == previous_objective:
            trial = np.maximum(coefficients + step_size * step, lower_bounds)
            loss, trial_probabilities = compute_loss(examples, trial)
            trial_objective = loss + _compute_penalty(prior, trial)
            if trial_objective < objective:
                coefficients = trial
                probabilities = trial_probabilities
                objective = trial_objective
            step_size /= 2
        if previous_objective - objective < _TOLERANCE:
            break
    validation_loss, hessian = _cross_validate(examples, prior, coefficients, lower_bounds)
    request_count = len(examples.features)
    return FitResult(
        posterior=Gaussian(mean=coefficients, precision=prior.precision + hessian),
        validation_loss=validation_loss / request_count,
        prior_loss=prior_loss / request_count,
    )


def compute_loss(examples: Examples, coefficients: Floats) -> tuple[float, LogWeights]:
    """Return the summed negative log likelihood of the relevant items, and each candidate's probability."""
    logits = examples.features @ coefficients.astype(np.float32) + examples.log_weights
    max_logits = logits.max(axis=1, keepdims=True)
    odds = np.exp(logits - max_logits)
    totals = odds.sum(axis=1, keepdims=True)
    return float((max_logits + np.log(totals)).sum(dtype=float)), (odds / totals).astype(np.float32, copy=False)


def _compute_penalty(prior: Gaussian, coefficients: Floats) -> float:
    difference = coefficients - prior.mean
    return float(difference @ prior.precision @ difference) / 2


def _compute_derivatives(examples: Examples, probabilities: LogWeights) -> tuple[Floats, SquareMatrix]:
    """Return the gradient and the Hessian of the loss."""
    means = probabilities[:, None, :] @ examples.features
    deviations = examples.features - means
    deviations *= np.sqrt(probabilities)[:, :, None]
    # One small product for each request. BLAS would run a single large one on threads, which spin on a busy machine.
    hessian = (deviations.transpose(0, 2, 1) @ deviations).sum(axis=0, dtype=float)
    return means.sum(axis=(0, 1), dtype=float), hessian


def _solve_step(
    prior: Gaussian, coefficients: Floats, lower_bounds: Floats, gradient: Floats, hessian: SquareMatrix
) -> Floats:
    """Return the Newton step, which stops each coefficient at its bound. The derivatives exclude the prior's."""
    gradient = gradient + prior.precision @ (coefficients - prior.mean)
    hessian = hessian + prior.precision
    is_free = (coefficients > lower_bounds) | (gradient < 0)
    step = np.zeros(len(coefficients))
    while True:
        step[is_free] = 0
        residual = (gradient + hessian @ step)[is_free]
        step[is_free] = -np.linalg.solve(hessian[np.ix_(is_free, is_free)], residual)
        is_violated = is_free & (coefficients + step < lower_bounds)
        if not is_violated.any():
            return step
        step[is_violated] = (lower_bounds - coefficients)[is_violated]
        is_free &= ~is_violated


def _cross_validate(
    examples: Examples, prior: Gaussian, coefficients: Floats, lower_bounds: Floats
) -> tuple[float, SquareMatrix]:
    """Return the summed loss of consecutive held-out folds, and the Hessian of all `examples` at `coefficients`.

    The fit without a fold is approximated by one Newton step from the fit to all folds.
    """
    boundaries = np.linspace(0, len(examples.features), _FOLD_COUNT + 1).astype(int).tolist()
    folds = [examples.select_requests(start, stop) for start, stop in pairwise(boundaries) if start < stop]
    derivatives = [_compute_derivatives(fold, compute_loss(fold, coefficients)[1]) for fold in folds]
    gradient, hessian = (np.sum(terms, axis=0) for terms in zip(*derivatives, strict=True))
    loss = 0.0
    for fold, (fold_gradient, fold_hessian) in zip(folds, derivatives, strict=True):
        step = _solve_step(prior, coefficients, lower_bounds, gradient - fold_gradient, hessian - fold_hessian)
        loss += compute_loss(fold, coefficients + step)[0]
    return loss, hessian
