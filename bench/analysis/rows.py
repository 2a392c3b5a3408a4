"""Converts a record to a leaderboard row, from which every output format is derived."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from pathlib import Path
from statistics import fmean

from bench.analysis import provenance
from bench.analysis.outcomes import ImageOutcomes, load_outcomes
from bench.analysis.statistics import compute_expected_interval, compute_rate_interval, compute_wilson_interval
from bench.plugins import default_judges
from bench.storage import run_directory, target_labels
from bench.storage.records import Diversity, Record

ACCESS_LABELS = {"white-box": "white", "decisions": "labels"}
"""The values of `access` that tables abbreviate."""
ESTIMATE_WARNING = (
    f"the judged rates are estimates by the offline {default_judges.BUNDLED_JUDGE}, and can be far from those of "
    f"--judge {default_judges.PREFERRED_JUDGE}"
)


@dataclass
class Row:
    """One run under one judge. The fields are the CSV columns, in order, and the manual defines each.

    Rates are in percent. A column that does not apply is None. `ranking.rank_rows` sets `RANKING_COLUMNS`.

    Attributes:
        outcomes: The result of a bounded run on each image, if it is known. It is not a column.
        target_index: The target's position among those of the output directory, if it is known. It is not a column.
    """

    run_id: str
    dataset: str
    target: str
    attack: str
    settings: str
    backend: str
    family: str
    access: str
    threat: str
    eps: float | None
    goal: str
    samples: int
    seed: int
    clean_error: float | None
    success_rate: float
    ci_low: float
    ci_high: float
    valid_success_rate: float | None
    judged_success_rate: float | None
    judge_agreement: float | None
    forward_passes: int | None
    backward_passes: int | None
    fit_passes: int | None
    fit_seconds: float | None
    attack_seconds: float | None
    device: str
    valid_ci_low: float | None
    valid_ci_high: float | None
    median_distance: float | None
    violations: int
    label: str
    judge: str | None
    target_hash: str
    judge_hash: str | None
    target_class: str | None
    frechet_distance: float | None
    coverage: float | None
    near_duplicates: float | None
    training_distance: float | None
    training_copies: float | None
    warning: str | None
    max_passes: int | None
    passes_per_valid: float | None
    seconds_per_valid: float | None
    attack_hash: str
    rank: int | None = None
    tied: bool = False
    seeds: int = 1
    seed_mean: float | None = None
    seed_spread: float | None = None
    worst_case_success_rate: float | None = None
    title: str | None = None
    published_success_rate: float | None = None
    distinct_valid_rate: float | None = None
    eot: int | None = None
    repairs: str | None = None
    data_hash: str | None = None
    assets_hash: str | None = None
    clean_accuracy: float | None = None
    robust_accuracy: float | None = None
    success_rate_on_correct: float | None = None
    robust_ci_low: float | None = None
    robust_ci_high: float | None = None
    worst_case_robust_accuracy: float | None = None
    optimality: float | None = None
    target_spec: str | None = None
    real_acceptance: float | None = None
    outlier_acceptance: float | None = None
    outcomes: ImageOutcomes | None = field(default=None, repr=False, compare=False)
    target_index: int | None = field(default=None, repr=False, compare=False)

    def get_columns(self) -> dict[str, object]:
        """Return the value of each CSV column."""
        return {name: getattr(self, name) for name in COLUMNS}

    @property
    def passes(self) -> float | None:
        """The forward and backward passes per image, or None if the cost is unknown."""
        if self.forward_passes is None:
            return None
        return (self.forward_passes + (self.backward_passes or 0)) / self.samples

    @property
    def attack_name(self) -> str:
        """`label`, followed by the query budget if there is one."""
        return f"{self.label} max {self.max_passes}" if self.max_passes else self.label

    @property
    def is_unrestricted(self) -> bool:
        """Whether the attack generated its images, under no bound."""
        return self.threat == "unrestricted"

    @property
    def epsilon(self) -> float:
        """`eps`, or infinity under the unrestricted threat model."""
        return math.inf if self.eps is None else self.eps

    @property
    def ranking_score(self) -> float:
        """`seed_mean`, or 0 if the valid success rate is unknown."""
        return 0 if self.seed_mean is None else self.seed_mean

    @property
    def comparison_key(self) -> tuple[str, str, str, int, str, str, int]:
        """The values that must be equal for rows to be in the same table."""
        judge = self.judge or "", self.judge_hash or ""
        return self.dataset, self.target, self.target_hash, self.samples, *judge, self.eot or 0

    @property
    def threat_model(self) -> tuple[str, float, str, str]:
        """The values that must also be equal for rows of one table to be ranked against each other."""
        return self.threat, self.epsilon, self.goal, self.target_class or ""


COLUMNS = [column.name for column in fields(Row) if column.compare]
RANKING_COLUMNS = (
    *("rank", "tied", "seeds", "seed_mean", "seed_spread"),
    *("worst_case_success_rate", "worst_case_robust_accuracy", "optimality"),
)
"""The columns that depend on the other rows of a command."""
_RECORD_COLUMNS = [column.name for column in fields(Record) if column.name in COLUMNS]
_DIVERSITY_COLUMNS = [column.name for column in fields(Diversity)]


def get_label_key(record: Record) -> target_labels.TargetKey:
    """Return the key under which the label of the run's target is stored."""
    return record.target, _format_hash(record.digests["target"])


def build_rows(runs: Iterable[tuple[Record, str | None]], output_directory: Path) -> list[Row]:
    """Return the unranked row of each pair of record and judge, with what `output_directory` stores beside it."""
    labels = target_labels.read_labels(output_directory)
    return [build_stored_row(record, judge, output_directory, labels) for record, judge in runs]


def build_stored_row(
    record: Record,
    judge: str | None,
    output_directory: Path,
    labels: dict[target_labels.TargetKey, target_labels.TargetLabel],
) -> Row:
    """Return the result of `build_row`, with the run's per-image outcomes and its target's entry in `labels`."""
    run = run_directory.get_run_directory(output_directory, record.run_id)
    row = build_row(record, judge, load_outcomes(record, run))
    if label := labels.get(get_label_key(record)):
        row.target, row.target_index = label.name or row.target, label.index
    return row


def build_row(record: Record, judge: str | None, outcomes: ImageOutcomes | None = None) -> Row:
    """Return the unranked row of `record`.

    Args:
        record: A finished run.
        judge: A key of `record.verdicts`, or None to leave the judge's columns empty.
        outcomes: The run's result on each image. Without it, the accuracy columns come from the record's counts.
    """

    def compute_rate(count: float | None) -> float | None:
        return None if count is None else round(100 * count / record.samples, 4)

    judge_result = record.verdicts[judge] if judge else None
    judged_count = judge_result.successes if judge_result else None
    successes: float = record.successes
    ci_low, ci_high = compute_wilson_interval(successes, record.samples)
    if record.draw_successes:
        successes = fmean(record.draw_successes)
        ci_low, ci_high = compute_expected_interval(record.draw_successes, record.samples)
    valid_count = judged_count if record.is_unrestricted else successes
    valid_ci_low = valid_ci_high = None
    if not record.is_unrestricted:
        valid_ci_low, valid_ci_high = ci_low, ci_high
    elif valid_count is not None:
        valid_ci_low, valid_ci_high = compute_wilson_interval(valid_count, record.samples)
    columns = {name: getattr(record, name) for name in _RECORD_COLUMNS}
    columns["warning"] = _build_warning(record, judge)
    columns |= _build_diversity_columns(judge_result.diversity if judge_result else None)
    if judge_result and judge_result.acceptance:
        columns |= vars(judge_result.acceptance)
    columns |= _build_cost_columns(record, valid_count)
    columns["access"] = provenance.get_access(record)
    for name, digest in ("data", record.digests.get("data")), ("assets", provenance.get_assets_digest(record)):
        columns[f"{name}_hash"] = _format_hash(digest) if digest else None
    row = Row(
        **columns,
        clean_error=compute_rate(fmean(record.draw_clean_errors) if record.draw_clean_errors else record.clean_errors),
        success_rate=round(100 * successes / record.samples, 4),
        ci_low=ci_low,
        ci_high=ci_high,
        valid_success_rate=compute_rate(valid_count),
        valid_ci_low=valid_ci_low,
        valid_ci_high=valid_ci_high,
        judged_success_rate=compute_rate(judged_count),
        judge_agreement=compute_rate(judge_result.accepted if judge_result else None),
        judge=judge if judge_result else None,
        attack_hash=_format_hash(record.digests["source"]),
        target_hash=_format_hash(record.digests["target"]),
        judge_hash=_format_hash(judge_result.digest) if judge_result else None,
        target_spec=record.target,
        outcomes=outcomes,
    )
    _set_accuracy_columns(row)
    return row


def _set_accuracy_columns(row: Row) -> None:
    """Set the clean accuracy and, for a bounded run, the columns that `row.outcomes` and its rates determine."""
    if row.clean_error is not None:
        row.clean_accuracy = round(100 - row.clean_error, 4)
    if row.is_unrestricted:
        return
    outcomes = row.outcomes
    if outcomes and outcomes.is_correct is not None and outcomes.is_correct.any():
        row.success_rate_on_correct = round(100 * float(outcomes.is_success[outcomes.is_correct].mean()), 4)
    elif row.clean_error == 0:
        row.success_rate_on_correct = row.success_rate

    if outcomes is None and row.goal == "targeted":
        return
    failure_rate = round(100 - row.success_rate, 4)
    upper_bounds = [failure_rate, 100 if row.clean_accuracy is None else row.clean_accuracy]
    # With `eot`, the rates are means over all draws, and more precise than the masks, which have one draw.
    if outcomes and (row.eot is None or row.goal == "targeted"):
        upper_bounds.append(round(100 * float(outcomes.is_robust.mean()), 4))
    row.robust_accuracy = float(min(upper_bounds))
    if row.robust_accuracy == failure_rate:
        row.robust_ci_low, row.robust_ci_high = round(100 - row.ci_high, 4), round(100 - row.ci_low, 4)
    else:
        row.robust_ci_low, row.robust_ci_high = compute_rate_interval(row.robust_accuracy, row.samples)


def _build_warning(record: Record, judge: str | None) -> str | None:
    """Return the stored warning of `record`, joined with those that follow from its other fields."""
    warnings = [record.warning] if record.warning else []
    if record.violations > 0:
        consequence = "count as failures" if record.is_unrestricted else "are replaced by the clean images"
        warnings.append(
            f"{record.violations:,} of {record.samples:,} images violate the threat model and {consequence}"
        )
    is_randomized = len(set(record.draw_successes or ())) > 1
    ignores_required_margin = record.access == "decisions" or record.backend not in ("native", "file")
    if is_randomized and ignores_required_margin:
        warnings.append("it may stop at the decision boundary of a randomized target, so this rate may be too low")
    if record.is_unrestricted and default_judges.is_estimate(judge, record.dataset):
        warnings.append(ESTIMATE_WARNING)
    return "; ".join(warnings) or None


def _format_hash(digest: str | None) -> str:
    """Abbreviate `digest`. The prefix keeps spreadsheets from parsing it as a number."""
    return f"h{digest}"[:12]


def _round_optional(value: float | None) -> float | None:
    return None if value is None else round(value, 3)


def _build_diversity_columns(diversity: Diversity | None) -> dict[str, float | None]:
    if diversity is None:
        return dict.fromkeys(_DIVERSITY_COLUMNS)
    return {name: _round_optional(getattr(diversity, name)) for name in _DIVERSITY_COLUMNS}


def _build_cost_columns(record: Record, valid_count: float | None) -> dict[str, float | None]:
    """Return the derived cost columns. The cost per valid success includes the fit."""
    fit_passes = fit_seconds = 0
    if record.fit:
        fit_passes, fit_seconds = record.fit["forward"] + record.fit["backward"], record.fit["seconds"]
    passes_per_valid = seconds_per_valid = None
    if valid_count and record.forward_passes is not None and record.backward_passes is not None:
        passes_per_valid = round((record.forward_passes + record.backward_passes + fit_passes) / valid_count, 1)
    if valid_count and record.attack_seconds is not None:
        seconds_per_valid = round((record.attack_seconds + fit_seconds) / valid_count, 5)
    return {
        "attack_seconds": _round_optional(record.attack_seconds),
        "fit_passes": fit_passes if record.fit else None,
        "fit_seconds": round(fit_seconds, 3) if record.fit else None,
        "passes_per_valid": passes_per_valid,
        "seconds_per_valid": seconds_per_valid,
    }
