import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import logsumexp

from feedloom.models.softmax_regression import Examples, Gaussian, fit_softmax


def make_examples(coefficients, request_count):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(request_count, 20, len(coefficients)))
    order = np.argsort(-(features @ coefficients + rng.gumbel(size=features.shape[:2])), axis=1)
    features = np.take_along_axis(features, order[:, :, None], axis=1)
    return Examples((features - features[:, :1]).astype(np.float32), np.zeros(features.shape[:2], np.float32))


@pytest.mark.parametrize("lower_bound", [-np.inf, 0.0])
def test_fit_equals_a_general_optimiser(lower_bound):
    examples = make_examples(np.array([2.0, -1.0, 0.5, 0.0]), 300)
    prior = Gaussian(np.ones(4), 2 * np.eye(4))

    def compute_objective(coefficients):
        return logsumexp(examples.features @ coefficients, axis=1).sum() + ((coefficients - 1) ** 2).sum()

    expected = minimize(compute_objective, np.ones(4), bounds=[(lower_bound, None)] * 4).x
    result = fit_softmax(examples, prior, np.full(4, lower_bound))
    assert result.posterior.mean == pytest.approx(expected, abs=0.01)
    assert result.validation_loss < result.prior_loss


def test_validation_rejects_an_overfitted_update_of_the_true_coefficients():
    examples = make_examples(np.zeros(30), 40)
    result = fit_softmax(examples, Gaussian(np.zeros(30), np.eye(30)), np.full(30, -np.inf))
    assert result.validation_loss > result.prior_loss
