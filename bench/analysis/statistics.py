"""Confidence intervals and significance tests for success rates."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, variance

import numpy as np

from bench.storage.arrays import Array

Z_SCORE = NormalDist().inv_cdf(0.975)
"""The two-sided critical value at the 5% level."""


def compute_wilson_interval(successes: float, trials: int) -> tuple[float, float]:
    """Return the bounds of the 95% Wilson score interval, in percent."""
    center = successes + Z_SCORE**2 / 2
    half_width = Z_SCORE * math.sqrt(max(0, successes * (trials - successes)) / trials + Z_SCORE**2 / 4)
    denominator = trials + Z_SCORE**2
    low = round(100 * (center - half_width) / denominator, 4)
    high = round(100 * (center + half_width) / denominator, 4)
    return low + 0.0, high  # Adding 0.0 turns -0.0 into 0.0.


def compute_rate_interval(rate: float, trials: int) -> tuple[float, float]:
    """Return the bounds of the 95% Wilson score interval of a `rate` in percent."""
    return compute_wilson_interval(rate * trials / 100, trials)


def compute_expected_interval(draw_successes: Sequence[int], trials: int) -> tuple[float, float]:
    """Return the bounds of a 95% interval for the expected success rate on a randomized model, in percent.

    Each side of the Wilson interval is widened, in quadrature, by the error of the mean over draws. That error does not
    shrink with `trials` if the model draws once for a whole batch.

    Args:
        draw_successes: The number of successes at each of two or more independent draws.
        trials: The number of images.
    """
    mean = fmean(draw_successes)
    rate = 100 * mean / trials
    low, high = compute_wilson_interval(mean, trials)
    draw_error = Z_SCORE * 100 * math.sqrt(variance(draw_successes) / len(draw_successes)) / trials
    low, high = rate - math.hypot(rate - low, draw_error), rate + math.hypot(high - rate, draw_error)
    return round(max(0.0, low), 4), round(min(100.0, high), 4)


def are_tied(first_outcomes: Array, second_outcomes: Array) -> bool:
    """Return whether McNemar's test with the continuity correction finds no difference at the 5% level.

    Args:
        first_outcomes: One attack's outcome for each image: 0 or 1, or the mean over several seeds.
        second_outcomes: Another attack's outcomes for the same images.
    """
    differences = (first_outcomes - second_outcomes)[first_outcomes != second_outcomes]
    if len(differences) == 0:
        return True
    corrected_sum = abs(differences.sum()) - abs(differences).max()
    return bool(corrected_sum < Z_SCORE * np.sqrt(differences @ differences))
