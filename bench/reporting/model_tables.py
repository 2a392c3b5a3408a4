"""Builds the output of `--by model`: each model's clean accuracy, and its robust accuracy under each attack."""

from collections.abc import Callable, Sequence

from bench.analysis import models
from bench.analysis.models import Estimate, ModelResult
from bench.analysis.ranking import group_rows
from bench.analysis.rows import Row
from bench.plugins.specs import format_number
from bench.reporting.cells import format_interval, list_warnings
from bench.reporting.comparisons import build_model_namer, build_titles, disambiguate_labels
from bench.reporting.labels import (
    append_warning_marker,
    format_attack_name,
    format_threat_models,
    replace_control_characters,
)
from bench.reporting.tables import TIE_FOOTNOTE, Table
from bench.utils.errors import check_usage

RATES_FOOTNOTE = "Accuracy in %, with 95% intervals. worst case: the images that are robust to every attack."
MISSING_ATTACK_FOOTNOTE = "-: the attack has not run on this model, so its worst case may be too high."


def compare_models(rows: Sequence[Row]) -> list[list[list[ModelResult]]]:
    """Return the result of `models.compare_models`, with unambiguous attack labels.

    Raises:
        UsageError: If no row has a robust accuracy.
    """
    measured_rows = models.select_measured_rows(rows)
    check_usage(
        bool(measured_rows), "--by model compares robust accuracy, but no selected run of a bounded attack has one"
    )
    groups = group_rows(measured_rows, models.get_images_key)
    return models.compare_models(row for group in groups for row in disambiguate_labels(group))


def _group_by_attack(result: ModelResult) -> dict[str, list[Row]]:
    """Return the runs of each attack, which differ in their seed."""
    return {format_attack_name(group[0]): group for group in group_rows(result.rows, format_attack_name)}


def _list_attack_names(results: Sequence[ModelResult]) -> list[str]:
    return sorted({format_attack_name(row) for result in results for row in result.rows})


def build_model_tables(rows: Sequence[Row]) -> list[Table]:
    """Return a table for each set of test images, norm and goal, with a section for each eps.

    Raises:
        UsageError: If no row has a robust accuracy.
    """
    comparisons = compare_models(rows)
    groups = [[section[0].row for section in sections] for sections in comparisons]
    threat_models = {id(group[0]): format_threat_models(group) for group in groups}

    def format_title(row: Row) -> str:
        return replace_control_characters(f"{row.dataset}, {row.samples:,} samples: {threat_models[id(row)]}")

    format_model_name = build_model_namer(rows)
    return [
        _build_table(title, sections, format_model_name)
        for title, sections in zip(build_titles(groups, format_title), comparisons, strict=True)
    ]


def _format_estimate(estimate: Estimate | None, rows: Sequence[Row] = ()) -> str:
    if estimate is None:
        return "-"
    return f"{append_warning_marker(f'{estimate.rate:.2f}', rows)} ({format_interval(estimate)})"


def _build_table(title: str, sections: Sequence[Sequence[ModelResult]], format_name: Callable[[Row], str]) -> Table:
    results = [result for section in sections for result in section]
    attack_names, has_sweep = _list_attack_names(results), len(sections) > 1

    def format_line(result: ModelResult) -> list[str]:
        runs = _group_by_attack(result)
        return [
            f"{result.rank}=" if result.tied else str(result.rank),
            format_name(result.row),
            *([format_number(result.row.epsilon)] if has_sweep else []),
            _format_estimate(result.clean_accuracy),
            *(
                _format_estimate(models.estimate_robust_accuracy(runs[name]), runs[name]) if name in runs else "-"
                for name in attack_names
            ),
            _format_estimate(result.worst_case, result.best_rows if result.warning else ()),
        ]

    footnotes = [RATES_FOOTNOTE]
    if any(result.tied for result in results):
        footnotes.append(TIE_FOOTNOTE)
    if any(len(_group_by_attack(result)) < len(attack_names) for result in results):
        footnotes.append(MISSING_ATTACK_FOOTNOTE)
    if any(len(_group_by_attack(result)) < len(result.rows) for result in results):
        footnotes.append("An attack that has run at several seeds shows its mean. The worst case covers every seed.")
    warnings = [
        f"! {name} on {format_name(result.row)}: {warning}."
        for result in results
        for name, runs in _group_by_attack(result).items()
        for warning in list_warnings(runs)
    ]
    key_headers = ["#", "model", "eps"] if has_sweep else ["#", "model"]
    return Table(
        title,
        [*key_headers, "clean", *attack_names, "worst case"],
        [list(map(format_line, section)) for section in sections],
        [*footnotes, *dict.fromkeys(warnings)],
        key_column_count=len(key_headers),
    )


def build_model_records(rows: Sequence[Row]) -> list[dict[str, object]]:
    """Return the CSV columns of each model under each threat model.

    Raises:
        UsageError: If no row has a robust accuracy.
    """
    results = [result for sections in compare_models(rows) for section in sections for result in section]
    attack_names, records = _list_attack_names(results), []
    for result in results:
        record = {name: getattr(result.row, name) for name in ("dataset", "target", "threat", "eps", "goal", "samples")}
        record |= {"rank": result.rank, "tied": result.tied}
        record |= _build_estimate_columns("clean", result.clean_accuracy)
        record |= _build_estimate_columns("robust", result.worst_case)
        record |= {"best_attack": result.row.attack_name, "warning": result.warning}
        for name in ("target_class", "eot", "target_spec", "target_hash", "data_hash"):
            record[name] = getattr(result.row, name)
        runs = _group_by_attack(result)
        for name in attack_names:
            estimate = models.estimate_robust_accuracy(runs[name]) if name in runs else None
            record |= _build_estimate_columns("robust", estimate, f"[{name}]")
        records.append(record)
    return records


def _build_estimate_columns(prefix: str, estimate: Estimate | None, suffix: str = "") -> dict[str, float | None]:
    names = [f"{prefix}_{name}{suffix}" for name in ("accuracy", "ci_low", "ci_high")]
    return dict(zip(names, estimate, strict=True)) if estimate else dict.fromkeys(names)


def list_threshold_failures(rows: Sequence[Row], min_accuracy: float) -> list[str]:
    """Return a message for each model and threat model that fails `--fail-under min_accuracy`.

    Raises:
        UsageError: If no row has a robust accuracy.
    """
    results = list(models.iterate_results(rows))
    check_usage(bool(results), "--fail-under checks robust accuracy, but no selected run of a bounded attack has one")
    format_name, messages = build_model_namer(rows), []
    for result in results:
        subject = f"{format_name(result.row)} on {result.row.dataset}, {format_threat_models(result.rows)}"
        if result.worst_case.rate < min_accuracy:
            messages.append(
                f"{subject}: the worst-case robust accuracy is {result.worst_case.rate:g}%, "
                f"under --fail-under {min_accuracy:g}"
            )
        elif result.warning:
            messages.append(f"{subject}: its best attack, {result.row.attack_name}, is unreliable: {result.warning}")
    return list(map(replace_control_characters, messages))
