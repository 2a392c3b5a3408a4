"""Computes robust accuracy as a function of eps."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bench.analysis import models, ranking
from bench.analysis.models import Estimate
from bench.analysis.rows import Row
from bench.storage.arrays import Array


class Curve(NamedTuple):
    """Robust accuracy against eps.

    Attributes:
        epsilons: The values of eps, in ascending order from 0.
        estimates: The robust accuracy at each.
        is_step_function: Whether each estimate holds until the next eps, as it does for a minimum-distance attack.
    """

    epsilons: list[float]
    estimates: list[Estimate]
    is_step_function: bool

    @property
    def is_sweep(self) -> bool:
        """Whether it has more than the clean accuracy and one eps."""
        return self.is_step_function or len(self.epsilons) > 2


def compute_curve(rows: Sequence[Row]) -> Curve:
    """Return the worst case of `rows`, which are runs with a robust accuracy on one model, norm and set of images."""
    if any(row.outcomes and row.outcomes.min_distances is not None for row in rows):
        return _compute_step_function(rows)
    results = list(models.iterate_results(rows))
    points = {result.row.epsilon: result.worst_case for result in results}
    if (clean_accuracy := ranking.compute_mean(rows, "clean_accuracy")) is not None:
        points = {0.0: models.estimate_rate(clean_accuracy, rows[0].samples)} | points
    return Curve(list(points), list(points.values()), is_step_function=False)


def _compute_step_function(rows: Sequence[Row]) -> Curve:
    """Return the percentage of images that no run misclassifies within each distance."""
    sample_count = rows[0].samples
    distances: Array = np.full(sample_count, np.inf)
    for row in rows:
        if row.outcomes is None:
            continue
        distances = np.minimum(distances, np.where(row.outcomes.is_robust, np.inf, row.epsilon))
        if row.outcomes.min_distances is not None:
            distances = np.minimum(distances, row.outcomes.min_distances)
        if row.outcomes.is_correct is not None:
            distances[~row.outcomes.is_correct] = 0
    epsilons = np.unique([0, *distances[np.isfinite(distances)], *(row.epsilon for row in rows)])
    robust_counts = sample_count - np.searchsorted(np.sort(distances), epsilons, side="right")
    estimates = [models.estimate_rate(100 * count / sample_count, sample_count) for count in robust_counts.tolist()]
    return Curve(epsilons.tolist(), estimates, is_step_function=True)
