"""Confidence intervals and tests for a ratio of sums over users.

One user's impressions are correlated, so the variance comes from the differences between users (the delta method). It
is expressed as an effective sample size, to which the usual binomial intervals apply even when events are rare.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

lazy from scipy import special

from feedloom.engine.reports.results import Comparison, Interval
from feedloom.kernels.types import Floats

SIGNIFICANCE_LEVEL = 0.05


class Rate(NamedTuple):
    value: float
    effective_size: float  # the number of independent trials that would give the same variance
    effective_users: float  # Kish's count, which is lower if a few users have most trials; 0 without trials

    @classmethod
    def from_sums(cls, trial_sums: Floats, success_sums: Floats) -> Rate:
        """For each user's trial count n and success count x, the sums are of (n > 0, n, n²) and of (x, x², x n)."""
        user_count, trials, squared_trials = trial_sums.tolist()
        successes, squared_successes, products = success_sums.tolist()
        value = successes / max(trials, 1)
        effective_users = trials**2 / max(squared_trials, 1)
        if user_count < 2 or value in (0, 1):  # nothing estimates the correlation, so assume that it is 1
            return cls(value=value, effective_size=effective_users, effective_users=effective_users)
        squared_residuals = squared_successes - 2 * value * products + value**2 * squared_trials
        variance = squared_residuals / trials**2 * effective_users / (effective_users - 1)
        binomial_variance = value * (1 - value) / trials
        effective_size = value * (1 - value) / max(variance, binomial_variance)
        return cls(value=value, effective_size=effective_size, effective_users=effective_users)

    def compute_interval(self) -> Interval:
        """Return Wilson's score interval for the effective size, with Student's quantile for the number of users."""
        if not self.effective_users:
            return 0.0, 1.0
        weight = _get_quantile(max(self.effective_users - 1, 1)) ** 2 / self.effective_size
        centre = (self.value + weight / 2) / (1 + weight)
        radius = math.sqrt(weight * self.value * (1 - self.value) + weight**2 / 4) / (1 + weight)
        return max(min(centre - radius, self.value), 0.0), min(max(centre + radius, self.value), 1.0)


def compare_rates(control: Rate, treatments: Sequence[Rate]) -> list[Comparison]:
    """Return a comparison of each of `treatments` with `control`. All must have users."""
    tests = [_test_difference(control, treatment) for treatment in treatments]
    p_values = _adjust_p_values([p_value for _, p_value in tests])
    return [
        Comparison(
            difference=treatment.value - control.value,
            difference_interval=interval,
            lift=treatment.value / control.value - 1 if control.value else None,
            p_value=p_value,
            is_significant=p_value < SIGNIFICANCE_LEVEL,
        )
        for treatment, (interval, _), p_value in zip(treatments, tests, p_values, strict=True)
    ]


def compute_mismatch_p_value(user_counts: Sequence[int], traffic: Sequence[float]) -> float:
    """Return the chi-square test's p-value for `user_counts`, given each variant's positive relative `traffic`."""
    expected_counts = [sum(user_counts) * weight / math.fsum(traffic) for weight in traffic]
    statistic = sum((count - mean) ** 2 / mean for count, mean in zip(user_counts, expected_counts, strict=True))
    return float(special.chdtrc(len(traffic) - 1, statistic))


def _test_difference(control: Rate, treatment: Rate) -> tuple[Interval, float]:
    """Return the interval and p-value of Welch's test. Each rate gains a success and a failure (Agresti and Caffo)."""
    means = []
    variances = []
    inverse_freedom = 0.0
    for rate in (control, treatment):
        mean = (rate.value * rate.effective_size + 1) / (rate.effective_size + 2)
        means.append(mean)
        variances.append(mean * (1 - mean) / (rate.effective_size + 2))
        inverse_freedom += variances[-1] ** 2 / max(rate.effective_users - 1, 1)
    degrees_of_freedom = sum(variances) ** 2 / inverse_freedom
    standard_error = math.sqrt(sum(variances))
    centre = means[1] - means[0]
    radius = _get_quantile(degrees_of_freedom) * standard_error
    p_value = 2 * float(special.stdtr(degrees_of_freedom, -abs(centre) / standard_error))
    return (max(centre - radius, -1.0), min(centre + radius, 1.0)), p_value


def _adjust_p_values(p_values: Sequence[float]) -> list[float]:
    """Return `p_values` with Holm's correction, which bounds the chance of any false positive among them."""
    adjusted = [0.0] * len(p_values)
    running_max = 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        running_max = max(running_max, (len(p_values) - rank) * p_values[index])
        adjusted[index] = min(running_max, 1.0)
    return adjusted


def _get_quantile(degrees_of_freedom: float) -> float:
    return float(special.stdtrit(degrees_of_freedom, 1 - SIGNIFICANCE_LEVEL / 2))
