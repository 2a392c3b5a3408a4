"""Builds the tables of `--matrix`: the valid success rate of each attack on each target."""

from collections.abc import Mapping, Sequence

from bench.analysis.ranking import get_attack_key, group_rows
from bench.analysis.rows import Row
from bench.reporting.cells import DISTINCT_FOOTNOTE, SeedGroup, format_mean, has_generator, list_warnings
from bench.reporting.comparisons import build_target_names, build_titles, disambiguate_labels
from bench.reporting.labels import (
    append_warning_marker,
    format_attack_name,
    format_eot_suffix,
    format_judge_suffix,
    format_threat_model,
    replace_control_characters,
)
from bench.reporting.tables import Table


def build_matrices(rows: Sequence[Row]) -> list[Table]:
    """Return an attack-by-target table for each data set, set of test images, judge, eot and threat model."""

    def format_matrix_title(row: Row) -> str:
        suffixes = format_judge_suffix(row) + format_eot_suffix(row)
        return f"{row.dataset}, {row.samples:,} samples{suffixes}: {format_threat_model(row)}"

    def get_matrix_key(row: Row) -> tuple[object, ...]:
        return row.dataset, row.samples, row.data_hash, row.judge, row.judge_hash, row.eot, row.threat_model

    target_names = build_target_names(rows)
    groups = group_rows(rows, get_matrix_key)
    return [
        _build_matrix(disambiguate_labels(group), title, target_names)
        for group, title in zip(groups, build_titles(groups, format_matrix_title), strict=True)
    ]


def _build_matrix(rows: Sequence[Row], title: str, target_names: Mapping[tuple[str, str], str]) -> Table:
    targets = sorted({(row.target, row.target_hash) for row in rows})
    lines, warnings = [], []
    for attack_rows in group_rows(rows, get_attack_key):
        name, cells = format_attack_name(attack_rows[0]), {}
        for group in group_rows(attack_rows, lambda row: row.comparison_key):
            target = group[0].target, group[0].target_hash
            cells[target] = _format_matrix_cell(group)
            target_name = replace_control_characters(target_names[target])
            warnings += [f"! {name} on {target_name}: {warning}." for warning in list_warnings(group)]
        lines.append([name, *(cells.get(target, "-") for target in targets)])
    if has_generator(rows):
        footnotes = ["Valid success / distinct in %, for each target.", DISTINCT_FOOTNOTE]
    else:
        footnotes = ["Valid success in %, for each target."]
    headers = ["attack", *(replace_control_characters(target_names[target]) for target in targets)]
    return Table(title, headers, [lines], footnotes + warnings, key_column_count=1)


def _format_matrix_cell(seed_group: SeedGroup) -> str:
    cell = format_mean(seed_group, "valid_success_rate")
    if has_generator(seed_group):
        cell += f" / {format_mean(seed_group, 'distinct_valid_rate')}"
    return append_warning_marker(cell, seed_group)
