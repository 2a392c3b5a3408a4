"""AttackBench's local optimality of minimum-distance attacks (Cinà et al., 2025, arXiv 2404.19460)."""

from collections.abc import Sequence

import numpy as np

from bench.storage.arrays import Array


def compute_optimality(distances: Sequence[Array]) -> list[float] | None:
    """Score each run's robust accuracy curve against that of the per-image best of all runs.

    The curves end at the largest finite distance of the best. A score is the area between the clean accuracy and the
    run's curve, in percent of that area for the best. The curves are step functions, so the areas are exact.

    Args:
        distances: For each run, the distance on each image: 0 for a clean error, and infinite for a failure.

    Returns:
        The score of each run, or None if the best curve encloses no area.
    """
    run_distances = np.array(distances, np.float64)
    best_distances = run_distances.min(0)
    max_distance = best_distances[np.isfinite(best_distances)].max(initial=0)
    is_correct = best_distances > 0
    best_area = (max_distance - best_distances[is_correct]).clip(0).sum()
    if best_area == 0:
        return None
    areas = (max_distance - run_distances[:, is_correct]).clip(0).sum(1)
    return [round(100 * float(area / best_area), 4) for area in areas]
