"""Compares models by their worst case over the bounded attacks under one threat model."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bench.analysis import ranking
from bench.analysis.rows import Row
from bench.analysis.sanity_checks import TARGET_COPY_PHRASE
from bench.analysis.statistics import compute_rate_interval
from bench.storage.arrays import Array


class Estimate(NamedTuple):
    """A rate and the bounds of its 95% interval, in percent."""

    rate: float
    low: float
    high: float


def estimate_rate(rate: float, sample_count: int) -> Estimate:
    """Return `rate` with the Wilson interval of `sample_count` images."""
    return Estimate(rate, *compute_rate_interval(rate, sample_count))


def estimate_robust_accuracy(seed_group: Sequence[Row]) -> Estimate | None:
    """Return the means over `seed_group` of the robust accuracy and its bounds, or None if they are unknown."""
    columns = "robust_accuracy", "robust_ci_low", "robust_ci_high"
    means = [mean for column in columns if (mean := ranking.compute_mean(seed_group, column)) is not None]
    return Estimate(*(round(mean, 4) for mean in means)) if means else None


@dataclass
class ModelResult:
    """The bounded runs on one model, set of test images and threat model.

    Attributes:
        rows: The runs, each with a robust accuracy.
        best_rows: Those with the lowest robust accuracy.
        worst_case: The percentage of images that are classified correctly under every run.
        rank: The rank among the models under the same threat model. The most robust is first.
        tied: Whether another model has the same rank.
    """

    rows: list[Row]
    best_rows: list[Row]
    worst_case: Estimate
    rank: int = 1
    tied: bool = False

    @property
    def row(self) -> Row:
        """A run of the best attack."""
        return self.best_rows[0]

    @property
    def clean_accuracy(self) -> Estimate | None:
        """The accuracy with no attack, if it is known."""
        rate = ranking.compute_mean(self.rows, "clean_accuracy")
        return None if rate is None else estimate_rate(round(rate, 4), self.row.samples)

    @property
    def warning(self) -> str | None:
        """Why the best attack is unreliable, or None if a run without such a warning is as strong."""
        warnings = [row.warning for row in self.best_rows]
        # A transfer from the target itself is mislabeled as black-box, but its images are valid.
        is_reliable = any(not text or (TARGET_COPY_PHRASE in text and "too low" not in text) for text in warnings)
        return None if is_reliable else warnings[0]


def get_images_key(row: Row) -> tuple[object, ...]:
    """Return the values that are equal for runs on the same images, under the same norm and goal."""
    return row.dataset, row.samples, row.data_hash, row.threat, row.goal, row.target_class


def get_model_key(row: Row) -> tuple[str, str, int]:
    """Return the values that identify a model, and how it is evaluated if it is randomized."""
    return row.target, row.target_hash, row.eot or 0


def select_measured_rows(rows: Iterable[Row]) -> list[Row]:
    """Return one row for each run that has a robust accuracy, which does not depend on the judge."""
    return list({row.run_id: row for row in rows if row.robust_accuracy is not None}.values())


def compare_models(rows: Iterable[Row]) -> list[list[list[ModelResult]]]:
    """Return the models' results, grouped by `get_images_key` and then by increasing eps, the most robust first."""
    return [
        [
            _rank_models([_build_result(model_rows) for model_rows in ranking.group_rows(section, get_model_key)])
            for section in ranking.group_rows(sorted(group, key=lambda row: row.epsilon), lambda row: row.eps)
        ]
        for group in ranking.group_rows(select_measured_rows(rows), get_images_key)
    ]


def iterate_results(rows: Iterable[Row]) -> Iterator[ModelResult]:
    """Yield the results of `compare_models`, in order."""
    return (result for sections in compare_models(rows) for section in sections for result in section)


def _build_result(rows: list[Row]) -> ModelResult:
    min_accuracy = min(row.robust_accuracy for row in rows if row.robust_accuracy is not None)
    best_rows = [row for row in rows if row.robust_accuracy == min_accuracy]
    rate = ranking.compute_worst_case_accuracy(rows)
    best = estimate_robust_accuracy(best_rows[:1])
    assert rate is not None
    # A run's own interval also covers the draws of a randomized target.
    return ModelResult(rows, best_rows, best if best and best.rate == rate else estimate_rate(rate, rows[0].samples))


def _rank_models(results: list[ModelResult]) -> list[ModelResult]:
    results.sort(key=lambda result: (-result.worst_case.rate, get_model_key(result.row)))
    masks = [ranking.compute_worst_case_mask(result.rows) for result in results]
    outcomes: list[Array | None] = [None if mask is None else mask.astype(np.float32) for mask in masks]
    ranks = ranking.compute_ranks([result.worst_case.rate for result in results], outcomes)
    for result, (rank, is_tied) in zip(results, ranks, strict=True):
        result.rank, result.tied = rank, is_tied
    return results
