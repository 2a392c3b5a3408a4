"""Counts a run's images by source class and by target or predicted class."""

import numpy as np

from bench.storage import arrays
from bench.storage.arrays import Array
from bench.storage.records import PairCounts
from bench.storage.run_directory import RunDirectory


def count_attempts(run: RunDirectory, classes: int) -> PairCounts:
    """Count the attempts by source and target class. An untargeted image is an attempt at every other class.

    Args:
        run: A run whose arrays are stored.
        classes: The number of classes.
    """
    labels, targets = arrays.read_arrays(run.arrays_path, "labels", "targets")
    if (targets >= 0).all():
        return _count_pairs(labels, targets, classes)
    counts: PairCounts = (np.bincount(labels, minlength=classes)[:, None] * (1 - np.eye(classes, dtype=int))).tolist()
    return counts


def count_successes(run: RunDirectory, classes: int, mask: Array | bool = True) -> PairCounts:
    """Count the successes by source and predicted class.

    Args:
        run: A run whose arrays are stored.
        classes: The number of classes.
        mask: A mask of the images to count, or True for all.
    """
    labels, predictions, success = arrays.read_arrays(run.arrays_path, "labels", "predictions", "success")
    mask = success & mask
    return _count_pairs(labels[mask], predictions[mask], classes)


def _count_pairs(row_indices: Array, column_indices: Array, class_count: int) -> PairCounts:
    flat_counts = np.bincount(row_indices * class_count + column_indices, minlength=class_count**2)
    counts: PairCounts = flat_counts.reshape(class_count, class_count).tolist()
    return counts
