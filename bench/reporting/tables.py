"""Builds format-independent tables of attacks: leaderboards, epsilon curves and comparisons with published results."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from bench.analysis.models import estimate_rate
from bench.analysis.ranking import get_attack_key, group_rows, group_seeds
from bench.analysis.rows import ESTIMATE_WARNING, Row
from bench.plugins import default_judges
from bench.reporting.cells import (
    DISTINCT_FOOTNOTE,
    INTERVAL_HEADER,
    PASSES_FOOTNOTE,
    SeedGroup,
    build_attack_footnotes,
    build_generator_footnotes,
    format_cell,
    format_cells,
    format_epsilon,
    format_interval,
    format_mean,
    has_generator,
    has_robust_interval,
)
from bench.reporting.comparisons import build_target_names, group_comparable_rows
from bench.reporting.labels import (
    append_warning_marker,
    format_attack_name,
    format_goal,
    format_threat_model,
    format_threat_models,
    format_title,
    replace_control_characters,
)

DIVERSITY_COLUMNS = {
    "Frechet": "frechet_distance",
    "coverage": "coverage",
    "duplicates": "near_duplicates",
    "nearest": "training_distance",
    "copies": "training_copies",
}
"""The column under each header of the diversity table."""
WARNING_FOOTNOTE = "!: see the warning under the leaderboard."
TIE_FOOTNOTE = "=: no worse than the first of that rank, by a paired test at 5%."
OPTIMALITY_FOOTNOTE = "optimality: AttackBench's score, against the per-image best of the minimum-distance runs."


@dataclass
class Table:
    """A table of unescaped text. Each output format escapes it.

    Attributes:
        title: The caption.
        headers: The name of each column.
        sections: Groups of table rows, each of which is a list of cells.
        footnotes: The lines below the table.
        key_column_count: If the table may be split where it is too wide, the number of columns that each part repeats.
    """

    title: str
    headers: list[str]
    sections: list[list[list[str]]]
    footnotes: list[str] = field(default_factory=list)
    key_column_count: int | None = None

    @property
    def name_index(self) -> int:
        """The index of the column of names, which wraps."""
        return next((index for index, header in enumerate(self.headers) if header in ("attack", "model")), 0)

    def is_text(self, column_index: int) -> bool:
        """Return whether a column holds left-aligned text rather than numbers."""
        return column_index == self.name_index or (self.headers[column_index] == "access" and self.has_column("access"))

    def has_column(self, header: str) -> bool:
        """Return whether it has the standard column `header`. A table that may be split has a user's names instead."""
        return self.key_column_count is None and header in self.headers

    def select_columns(self, indices: Sequence[int]) -> "Table":
        """Return a copy with only the columns at `indices`."""
        sections = [[[cells[index] for index in indices] for cells in section] for section in self.sections]
        return replace(self, headers=[self.headers[index] for index in indices], sections=sections)


def _select_cells(lines: Iterable[Mapping[str, str]], headers: Sequence[str]) -> list[list[str]]:
    return [[cells.get(header, "") for header in headers] for cells in lines]


def _list_rate_headers(rows: Sequence[Row]) -> list[str]:
    """Return the headers of the rates. The interval follows the rate that it belongs to."""
    if has_robust_interval(rows):
        return ["clean", "robust", INTERVAL_HEADER, "success"]
    if all(row.is_unrestricted for row in rows):
        return ["clean", "success", INTERVAL_HEADER]
    return ["clean", "robust", "success", INTERVAL_HEADER]


def _has_sweep(rows: Iterable[Row]) -> bool:
    """Return whether `rows` have several values of eps under one norm."""
    bounds = {(row.threat, row.eps) for row in rows}
    return len(bounds) > len({threat for threat, _ in bounds})


def build_leaderboards(
    rows: Sequence[Row], group_column: str | None = None, *, keep_order: bool = False
) -> list[Table]:
    """Return a leaderboard for each group of comparable rows, each followed by its epsilon and diversity tables.

    Args:
        rows: Ranked rows.
        group_column: A column for each of whose values a separate leaderboard is built, or None.
        keep_order: Whether to keep the order of `rows` instead of putting the best first.
    """
    tables = []
    for group_title, group in group_comparable_rows(rows):
        for table_rows in group_rows(group, lambda row: getattr(row, group_column) if group_column else None):
            title = group_title
            if group_column:
                title += replace_control_characters(f", {group_column} {getattr(table_rows[0], group_column)}")
            if not keep_order:
                table_rows.sort(key=lambda row: -row.ranking_score)
            tables.append(_build_leaderboard(table_rows, title, include_worst_case=not group_column))
            tables += _build_epsilon_tables(table_rows, title)
            tables += _build_diversity_tables(table_rows)
    return tables


def _group_by_norm_and_goal(rows: Sequence[Row]) -> list[list[Row]]:
    """Group `rows` by their threat model without eps. The largest bounded group is first."""

    def get_sort_key(group: list[Row]) -> tuple[object, ...]:
        row = group[0]
        return row.is_unrestricted, row.threat != "linf", row.goal == "targeted", row.threat, format_goal(row)

    groups = sorted(group_rows(rows, lambda row: (row.threat, format_goal(row))), key=get_sort_key)
    main_group = min(groups, key=lambda group: (group[0].is_unrestricted, -len(group)))
    return [main_group, *(group for group in groups if group is not main_group)]


def _build_leaderboard(rows: Sequence[Row], title: str, *, include_worst_case: bool) -> Table:
    """Return a table with a section for each threat model. Rows with another norm or goal have an asterisk."""
    groups = _group_by_norm_and_goal(rows)
    headers = ["#", "attack", "access", *_list_rate_headers(rows), "passes", "secs", "run"]
    footnotes = [f"Rates in %. {_describe_accuracies(headers)} {PASSES_FOOTNOTE}"]
    if _has_sweep(rows):
        headers.insert(2, "eps")
    if has_generator(rows):
        headers[-3:-3] = "valid", "distinct"
        footnotes += build_generator_footnotes(rows[0])
    if any(row.optimality is not None for row in rows):
        if not has_generator(rows):  # Otherwise the table is too wide, and the footnote of each attack has it.
            headers.insert(-3, "optimality")
        footnotes.append(OPTIMALITY_FOOTNOTE)
    if any(row.tied for row in rows):
        footnotes.append(TIE_FOOTNOTE)
    is_robust_interval = has_robust_interval(rows)
    sections, named_groups, has_worst_case = [], [], False
    for index, group in enumerate(groups):
        suffix = ""
        if index > 0:
            marker = "*" if len(groups) == 2 else f"*{index}"
            footnotes.append(f"{marker} {format_threat_models(group)}: other threat model, ranked separately.")
            suffix = f" {marker}"
        for section in group_rows(sorted(group, key=lambda row: row.epsilon), lambda row: row.eps):
            lines = []
            for seed_group in group_seeds(section):
                name = format_attack_name(seed_group[0]) + suffix
                named_groups.append((name, seed_group))
                cells = format_cells(seed_group, is_robust_interval=is_robust_interval)
                lines.append(cells | _format_rank_and_name(name, seed_group))
            if include_worst_case and (cells := _format_worst_case(section, is_robust_interval=is_robust_interval)):
                lines.append(cells | {"attack": f"worst case{suffix}"})
                has_worst_case = True
            epsilon_cell = {"eps": format_epsilon(section[0], section)}
            sections.append(_select_cells((cells | epsilon_cell for cells in lines), headers))
    if has_worst_case:
        footnotes.append("worst case: the worst result on each image, over the runs above it.")
    footnotes += build_attack_footnotes(named_groups, include_optimality="optimality" not in headers)
    return Table(f"{title}: {format_threat_models(groups[0])}", headers, sections, footnotes)


def _describe_accuracies(headers: Sequence[str]) -> str:
    if "robust" in headers:
        return "clean, robust: accuracy without and with the attack."
    return "clean: accuracy with no attack."


def _format_rank_and_name(name: str, seed_group: SeedGroup) -> dict[str, str]:
    row = seed_group[0]
    rank = 1 if row.rank is None else row.rank
    if len(seed_group) > 1:
        name += f" ({len(seed_group)} seeds)"
    return {"#": f"{rank}=" if row.tied else str(rank), "attack": append_warning_marker(name, seed_group)}


def _format_worst_case(section: Sequence[Row], *, is_robust_interval: bool) -> dict[str, str]:
    """Return the cells of the worst case, or none for a single run. The success rate is the mean over seeds."""
    rates = {row.seed: row.worst_case_success_rate for row in section if row.worst_case_success_rate is not None}
    if not rates:
        return {}
    success_rate, robust_accuracy = fmean(rates.values()), section[0].worst_case_robust_accuracy
    rate = robust_accuracy if is_robust_interval else success_rate
    return {
        "clean": format_mean(section, "clean_accuracy"),
        "robust": format_cell(robust_accuracy),
        "success": format_cell(success_rate),
        "valid": format_cell(success_rate),
        INTERVAL_HEADER: format_interval(None if rate is None else estimate_rate(rate, section[0].samples)),
    }


def group_curves(rows: Sequence[Row]) -> list[list[list[Row]]]:
    """Return a curve for each attack that has run at several epsilons: its rows by epsilon, in ascending order."""
    curves = []
    for group in group_rows(rows, lambda row: (row.threat, format_goal(row), get_attack_key(row))):
        curve = group_rows(sorted(group, key=lambda row: row.epsilon), lambda row: row.eps)
        if len(curve) > 1:
            curves.append(curve)
    return curves


def _build_epsilon_tables(rows: Sequence[Row], title: str) -> Iterator[Table]:
    """Yield the curves of each goal, with the generators: judged success is the one metric that both families have.

    Without a judge, they would only repeat the leaderboard.
    """
    curves = group_curves([row for row in rows if row.judge])
    for goal in dict.fromkeys(format_goal(curve[0][0]) for curve in curves):
        sections = [curve for curve in curves if format_goal(curve[0][0]) == goal]
        footnotes = ["accepted: the judge predicts the source class. judged: accepted, and a success."]
        generators = group_seeds(row for row in rows if row.is_unrestricted and format_goal(row) == goal)
        if generators:
            sections.append(generators)
            footnotes.append(DISTINCT_FOOTNOTE)
        table_rows = [row for section in sections for seed_group in section for row in seed_group]
        if default_judges.is_estimate(table_rows[0].judge, table_rows[0].dataset):
            footnotes.append(f"Here {ESTIMATE_WARNING}.")
        if any(row.warning for row in table_rows):
            footnotes.append(WARNING_FOOTNOTE)
        headers = ["attack", "eps", *_list_rate_headers(table_rows), "accepted", "judged"]
        if generators:
            headers.append("distinct")
        lines = [[_format_epsilon_cells(seed_group, table_rows) for seed_group in section] for section in sections]
        norms = ", ".join(dict.fromkeys(row.threat for row in table_rows if not row.is_unrestricted))
        yield Table(
            f"{title}: by eps, {norms}, {goal}", headers, [_select_cells(part, headers) for part in lines], footnotes
        )


def _format_epsilon_cells(seed_group: SeedGroup, table_rows: Sequence[Row]) -> dict[str, str]:
    row = seed_group[0]
    return format_cells(seed_group, is_robust_interval=has_robust_interval(table_rows)) | {
        "attack": append_warning_marker(format_attack_name(row), seed_group),
        "eps": format_epsilon(row, table_rows),
        "accepted": format_mean(seed_group, "judge_agreement"),
        "judged": format_mean(seed_group, "judged_success_rate"),
        "distinct": format_mean(seed_group, "distinct_valid_rate") if row.is_unrestricted else "",
    }


def _build_diversity_tables(rows: Sequence[Row]) -> list[Table]:
    """Return the generators' diversity table, if any. Perturbed test images are as diverse as the test set."""
    generators = group_seeds(row for row in rows if row.is_unrestricted and row.coverage is not None)
    if not generators:
        return []
    lines = [
        [
            f"{format_attack_name(seed_group[0])}, {format_goal(seed_group[0])}",
            format_mean(seed_group, "distinct_valid_rate"),
            *(format_mean(seed_group, column, ".1f") for column in DIVERSITY_COLUMNS.values()),
        ]
        for seed_group in generators
    ]
    footnotes = [
        DISTINCT_FOOTNOTE,
        "Real images have a coverage near 97%, and 1% of duplicates and of copies.",
        "nearest: median l2 distance to a training image.",
    ]
    return [
        Table("Diversity of the first 1,000 images:", ["attack", "distinct", *DIVERSITY_COLUMNS], [lines], footnotes)
    ]


def build_published_tables(rows: Sequence[Row], suite_note: str) -> list[Table]:
    """Return a table for each target that compares a suite's rows with their published success rates.

    Args:
        rows: The rows, in the suite's order. A row with a title is displayed under it.
        suite_note: The suite's footnote, or "".
    """
    target_names = build_target_names(rows)
    return [
        _build_published_table(group, target_names[group[0].target, group[0].target_hash], suite_note)
        for group in group_rows(rows, lambda row: (row.target, row.target_hash))
    ]


def _build_published_table(rows: Sequence[Row], target_name: str, suite_note: str) -> Table:
    first_row, has_sweep = rows[0], _has_sweep(rows)

    def format_conditions(row: Row) -> str:
        threat_model = f"{row.threat}, {format_goal(row)}" if has_sweep else format_threat_model(row)
        return threat_model + ("" if row.eot == first_row.eot else f", eot {row.eot or 'none'}")

    main_threat_model, *other_threat_models = dict.fromkeys(map(format_conditions, rows))
    lines, named_groups = [], []
    for row in rows:
        name = replace_control_characters(row.title) if row.title else format_attack_name(row)
        if format_conditions(row) != main_threat_model:
            name = f"*{name}"
        cells = {
            "attack": append_warning_marker(name, [row]),
            "eps": format_epsilon(row, rows),
            "published": format_cell(row.published_success_rate),
        }
        lines.append(format_cells([row], is_robust_interval=False) | cells)
        named_groups.append((name, [row]))
    headers = ["attack", "success", INTERVAL_HEADER, "published", "passes", "secs"]
    footnotes = [f"Rates in %. {PASSES_FOOTNOTE}"]
    if has_generator(rows):
        headers[3:3] = "valid", "distinct"
        footnotes += build_generator_footnotes(rows[0])
    if has_sweep:
        headers.insert(1, "eps")
    if other_threat_models:
        footnotes.append(f"* Other threat model, so not directly comparable: {'; '.join(other_threat_models)}.")
    if first_row.clean_error is not None and not first_row.is_unrestricted:
        footnotes.append(f"The target misclassifies {first_row.clean_error:.2f}% of the test images with no attack.")
    if suite_note:
        footnotes.append(replace_control_characters(suite_note))
    footnotes += build_attack_footnotes(named_groups)
    title = f"{format_title(first_row, target_name)}: {main_threat_model}"
    return Table(title, headers, [_select_cells(lines, headers)], footnotes)
