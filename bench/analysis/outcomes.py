"""Derives from a run's arrays which images stay correctly classified, and at which distance the others fail."""

from dataclasses import dataclass
from zipfile import BadZipFile

import numpy as np

from bench.storage import arrays
from bench.storage.arrays import Array
from bench.storage.records import Record, unpack_mask
from bench.storage.run_directory import RunDirectory


@dataclass(frozen=True)
class ImageOutcomes:
    """The result of a bounded run on each image.

    Attributes:
        is_success: Whether the attack meets its goal within eps.
        is_robust: Whether both the clean image and the attack's image are classified correctly.
        is_correct: Whether the clean image is classified correctly. None if it is unknown.
        min_distances: For a minimum-distance attack, the distance at which it meets its goal. It is 0 if the clean
            image meets the goal, and infinite for a failure.
    """

    is_success: Array
    is_robust: Array
    is_correct: Array | None = None
    min_distances: Array | None = None


def load_outcomes(record: Record, run: RunDirectory) -> ImageOutcomes | None:
    """Return the outcomes of a bounded run, or None if it is unrestricted or they are unknown.

    The arrays are slow to read. The outcomes of an untargeted run come from the masks in its record if those suffice,
    or if the arrays are deleted or corrupt.
    """
    if record.is_unrestricted:
        return None
    outcomes = _unpack_outcomes(record)
    if outcomes and outcomes.is_correct is not None and record.minimizes is False:
        return outcomes
    try:
        return _read_outcomes(record, run)
    except (BadZipFile, EOFError, KeyError, OSError, TypeError, ValueError):
        return outcomes


def _unpack_outcomes(record: Record) -> ImageOutcomes | None:
    if record.goal == "targeted" or not record.outcomes:
        return None
    try:
        is_success = unpack_mask(record.outcomes, record.samples)
        is_correct = unpack_mask(record.clean_outcomes, record.samples) if record.clean_outcomes else None
    except ValueError:
        return None
    return ImageOutcomes(is_success, ~is_success if is_correct is None else is_correct & ~is_success, is_correct)


def _read_outcomes(record: Record, run: RunDirectory) -> ImageOutcomes:
    labels, targets, predictions, clean_predictions, is_success, is_violation, distances = arrays.read_arrays(
        run.arrays_path, *arrays.OUTCOME_NAMES
    )
    if len(labels) != record.samples:
        raise ValueError(f"expected {record.samples} labels, got {len(labels)}")
    is_correct = clean_predictions == labels
    minimizes = record.minimizes
    if minimizes is None:  # Before format 5. Only the failures of a minimum-distance attack have an infinite distance.
        minimizes = record.median_distance is not None or bool(np.isinf(distances[~is_violation]).any())
    if not minimizes:
        return ImageOutcomes(is_success, is_correct & ~is_success & (predictions == labels), is_correct)
    is_clean_success = clean_predictions == targets if record.goal == "targeted" else ~is_correct
    return ImageOutcomes(is_success, is_correct & ~is_success, is_correct, np.where(is_clean_success, 0, distances))
