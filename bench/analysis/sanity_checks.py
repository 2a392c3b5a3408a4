"""Marks success rates that another run shows to be too low (Carlini et al., 2019, arXiv 1902.06705, section 5.2)."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from bench.analysis.provenance import UNKNOWN_ACCESS
from bench.analysis.ranking import (
    compute_mean_outcomes,
    get_attack_key,
    get_valid_successes,
    group_rows,
    group_seeds,
)
from bench.analysis.rows import Row
from bench.analysis.statistics import are_tied
from bench.plugins.specs import format_number
from bench.storage.arrays import Array
from bench.storage.records import Record

MIN_ITERATIVE_STEPS = 3
"""The gradient steps from which an attack is expected to match a one-step attack."""
MIN_CONVERGED_STEPS = 10
"""The gradient steps from which an attack is expected to match a black-box attack."""
WARNING_SEPARATOR = "; "
TARGET_COPY_PHRASE = "copy of the target"
"""The phrase in the warning of a transfer attack whose source is the target, and which is therefore not black-box."""
_TOO_LOW_PATTERN = re.compile(r"(^|; )[^;]*too low[^;]*(; use [^;]*)?")
"""Matches one warning that a success rate is underestimated, with its advice."""
_STEPS_PATTERN = re.compile(r"(?:^|,)steps=(\d+)(?:,|$)")


class _Result:
    """The bounded runs of one attack that differ only in their seed."""

    def __init__(self, rows: Sequence[Row], records: Mapping[str, Record]) -> None:
        self.rows, self.records, self.row = rows, records, rows[0]
        self.rate = sum(row.success_rate for row in rows) / len(rows)

    @cached_property
    def outcomes(self) -> Array | None:
        masks = {row.run_id: get_valid_successes(self.records[row.run_id], None) for row in self.rows}
        return compute_mean_outcomes(self.rows, {run_id: mask for run_id, mask in masks.items() if mask is not None})

    @cached_property
    def step_count(self) -> float:
        """The gradient steps on the target: the `steps` setting, or else the mean number of gradients per image."""
        row = self.row
        if row.access != "white-box" or not row.backward_passes:
            return 0
        if match := _STEPS_PATTERN.search(row.settings):
            return int(match[1])
        return row.backward_passes / row.samples / (row.eot or 1)

    @property
    def is_one_step(self) -> bool:
        return 0 < self.step_count <= 1

    @property
    def is_black_box(self) -> bool:
        is_target_copy = TARGET_COPY_PHRASE in (self.row.warning or "")
        return self.row.access not in ("white-box", UNKNOWN_ACCESS) and not is_target_copy

    @property
    def is_baseline(self) -> bool:
        return self.row.family == "baseline"

    @property
    def has_small_budget(self) -> bool:
        """Whether `max_passes` stops it before `MIN_CONVERGED_STEPS` steps, of one forward and one backward pass."""
        row = self.row
        return row.max_passes is not None and row.max_passes < 2 * MIN_CONVERGED_STEPS * (row.eot or 1)

    def is_worse_than(self, other: "_Result") -> bool:
        """Return whether its rate is lower than that of `other`, and the paired test finds a difference."""
        if self.rate >= other.rate or self.outcomes is None or other.outcomes is None:
            return False
        return not are_tied(self.outcomes, other.outcomes)


def apply_sanity_checks(rows: Sequence[Row], records: Mapping[str, Record]) -> None:
    """Extend the `warning` of each bounded row that fails a check against the other `rows` on the same images.

    A row at 100% success gets no such warning, and loses any stored warning that its rate is too low.

    Args:
        rows: The rows to modify in place.
        records: The record of each row, by run id.
    """

    def get_group_key(row: Row) -> tuple[object, ...]:
        return row.comparison_key, row.data_hash, row.threat, row.goal, row.target_class

    for group in group_rows((row for row in rows if not row.is_unrestricted), get_group_key):
        sections = group_rows(sorted(group, key=lambda row: row.epsilon), lambda row: row.eps)
        results = [[_Result(seed_group, records) for seed_group in group_seeds(section)] for section in sections]
        failures = [failure for section_results in results for failure in _compare_attacks(section_results)]
        for result, other, description in [*failures, *_compare_epsilons(results)]:
            rates = f"{other.rate:.2f}% against {result.rate:.2f}%"
            warning = f"{description} succeeds more often ({rates}), so this rate is too low"
            for row in result.rows:
                row.warning = WARNING_SEPARATOR.join(filter(None, [row.warning, warning]))
    for row in rows:
        if row.warning and row.success_rate == 100:
            row.warning = _TOO_LOW_PATTERN.sub("", row.warning).removeprefix(WARNING_SEPARATOR) or None


def _compare_attacks(results: Sequence[_Result]) -> Iterator[tuple[_Result, _Result, str]]:
    """Yield each gradient attack that loses to a weaker type of attack, with that attack and its description.

    Only the best attack of each type is tested, so that the time is linear in the number of `results`.
    """
    ordered = sorted(results, key=lambda result: -result.rate)
    black_box = next((result for result in ordered if result.is_black_box), None)
    baseline = next((result for result in ordered if result.is_baseline), None)
    one_step = next((result for result in ordered if result.is_one_step), None)
    for result in results:
        if result.step_count == 0 or result.has_small_budget:
            continue
        other = black_box if result.step_count >= MIN_CONVERGED_STEPS else baseline
        if other and result.is_worse_than(other):
            yield result, other, f"the black-box attack {other.row.label}"
        if one_step and result.step_count >= MIN_ITERATIVE_STEPS and result.is_worse_than(one_step):
            yield result, one_step, f"the one-step attack {one_step.row.label}"


def _compare_epsilons(sections: Sequence[Sequence[_Result]]) -> Iterator[tuple[_Result, _Result, str]]:
    """Yield each result that loses to the same attack at a smaller eps, with that result and its description.

    Args:
        sections: The results at each eps, in ascending order of eps.
    """
    best_results: dict[tuple[object, ...], _Result] = {}
    for section in sections:
        keyed_results = [(get_attack_key(result.row), result) for result in section]
        for key, result in keyed_results:
            # A single step of length eps is expected to overshoot a target class.
            may_overshoot = result.row.goal == "targeted" and (result.is_one_step or result.is_baseline)
            best = best_results.get(key)
            if best and not may_overshoot and result.is_worse_than(best):
                yield result, best, f"the same attack at the smaller eps {format_number(best.row.epsilon)}"
        for key, result in keyed_results:
            if key not in best_results or result.rate >= best_results[key].rate:
                best_results[key] = result
