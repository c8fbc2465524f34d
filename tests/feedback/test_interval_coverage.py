"""A/A tests by simulation: 95% intervals must cover the truth about 95% of the time, though users differ widely."""

import numpy as np
import pytest

from feedloom.engine.reports.statistics import Rate, compare_rates, compute_mismatch_p_value

TRIAL_COUNT = 2000


def simulate_users(rng, user_count, ctr):
    """Return the impressions and clicks of users with skewed activity, whose own CTRs vary around `ctr`."""
    impressions = np.ceil(rng.lognormal(2.5, 0.8, user_count)).astype(int)
    return impressions, rng.binomial(impressions, rng.beta(2, 2 / ctr - 2, user_count))


def estimate_rate(impressions, clicks):
    trial_sums = np.array([len(impressions), impressions.sum(), impressions @ impressions], float)
    return Rate.from_sums(trial_sums, np.array([clicks.sum(), clicks @ clicks, clicks @ impressions], float))


@pytest.mark.parametrize(("user_counts", "ctr"), [((500, 500), 0.1), ((60, 60), 0.2), ((1800, 200), 0.02)])
def test_intervals_cover_95_percent_of_aa_tests(user_counts, ctr):
    rng = np.random.default_rng(0)
    outcomes = []
    for _ in range(TRIAL_COUNT):
        control, treatment = (estimate_rate(*simulate_users(rng, count, ctr)) for count in user_counts)
        (comparison,) = compare_rates(control, [treatment])
        low, high = treatment.compute_interval()
        difference_low, difference_high = comparison.difference_interval
        assert comparison.is_significant != (difference_low <= 0 <= difference_high)
        outcomes.append((low <= ctr <= high, not comparison.is_significant))
    assert np.mean(outcomes, axis=0) == pytest.approx([0.95, 0.95], abs=0.02)


def test_treating_impressions_as_independent_would_undercover():
    rng = np.random.default_rng(0)
    samples = [simulate_users(rng, 500, 0.1) for _ in range(500)]
    errors = [abs(clicks.sum() / shown.sum() - 0.1) / np.sqrt(0.09 / shown.sum()) for shown, clicks in samples]
    assert np.mean(np.array(errors) < 1.96) < 0.85


def test_several_variants_share_one_false_positive_rate():
    rng = np.random.default_rng(0)
    false_positives = []
    for _ in range(1000):
        control, *treatments = (estimate_rate(*simulate_users(rng, 200, 0.1)) for _ in range(5))
        false_positives.append(any(comparison.is_significant for comparison in compare_rates(control, treatments)))
    assert 0.02 < np.mean(false_positives) < 0.07


@pytest.mark.parametrize("clicks", [[0], [3], [0, 0, 0], [10, 10, 10], [5, 5, 5]])
def test_small_and_constant_samples_have_wide_intervals(clicks):
    rate = estimate_rate(np.full(len(clicks), 10), np.array(clicks))
    low, high = rate.compute_interval()
    assert 0 <= low <= rate.value <= high <= 1 and high - low > 0.5


def test_mismatch_p_value_is_that_of_the_chi_square_test():
    assert compute_mismatch_p_value([60, 40], [1, 1]) == pytest.approx(0.0455, abs=1e-4)  # two standard deviations
