"""Matches rows against `COLUMN=VALUE` conditions. Names and values may be written as in the CSV or as in a table."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from bench.analysis.rows import ACCESS_LABELS, COLUMNS, Row
from bench.plugins import specs
from bench.utils.errors import UsageError, build_unknown_name_error

COLUMNS_BY_HEADER = {
    "#": "rank",
    "model": "target",
    "clean": "clean_accuracy",
    "robust": "robust_accuracy",
    "success": "success_rate",
    "valid": "valid_success_rate",
    "distinct": "distinct_valid_rate",
    "accepted": "judge_agreement",
    "judged": "judged_success_rate",
    "frechet": "frechet_distance",
    "duplicates": "near_duplicates",
    "nearest": "training_distance",
    "copies": "training_copies",
    "passes": "passes",
    "secs": "attack_seconds",
    "run": "run_id",
}
"""The attribute of `Row` under each table header that is not the name of a CSV column."""
_ONE_DECIMAL_SUFFIXES = (
    *("ci_low", "ci_high", "attack_seconds"),
    *("frechet_distance", "coverage", "near_duplicates", "training_distance", "training_copies"),
)


def parse_column(name: str) -> str:
    """Return the attribute of `Row` for a CSV column or table header, ignoring case. A hyphen is an underscore.

    Raises:
        UsageError: If there is no such column.
    """
    name = name.strip().lower().replace("-", "_")
    if name not in COLUMNS and name not in COLUMNS_BY_HEADER:
        raise build_unknown_name_error("column", name, [*COLUMNS, *COLUMNS_BY_HEADER])
    return COLUMNS_BY_HEADER.get(name, name)


def parse_conditions(conditions: Sequence[str]) -> dict[str, list[str]]:
    """Return the values of each column in `conditions`.

    Raises:
        UsageError: If a condition is not `COLUMN=VALUE`.
    """
    texts_by_column: dict[str, list[str]] = defaultdict(list)
    for condition in conditions:
        column, separator, value = condition.partition("=")
        if not separator:
            raise UsageError(f"--where must be COLUMN=VALUE, got {condition!r}")
        texts_by_column[parse_column(column)].append(value.strip())
    return texts_by_column


def filter_rows(rows: Sequence[Row], column: str, texts: Sequence[str]) -> list[Row]:
    """Return the `rows` whose `column` matches one of `texts`.

    Raises:
        UsageError: If one of `texts` matches no row.
    """
    selected_indices = set()
    for text in texts:
        indices = {index for index, row in enumerate(rows) if _is_match(row, column, text)}
        if not indices:
            stored_values = {getattr(row, column) for row in rows} - {None}
            raise build_unknown_name_error(f"{column} among the stored runs:", text, map(str, stored_values))
        selected_indices |= indices
    return [rows[index] for index in sorted(selected_indices)]


def _is_match(row: Row, column: str, text: str) -> bool:
    """Return whether `text` is the value of `column` as a string, as a number or as a table displays it."""
    value = getattr(row, column)
    if value is None:
        return text in ("", "-")
    if isinstance(value, bool):
        return text.lower() in (str(value).lower(), str(int(value)))
    if isinstance(value, int | float):
        with suppress(ValueError):
            if specs.parse_number(text.removesuffix("%")) == value:
                return True
    if column == "run_id":
        return bool(text) and row.run_id.startswith(text)
    return text == str(value) or text.removesuffix("%") in _list_displayed_values(row, column)


def _list_displayed_values(row: Row, column: str) -> list[str | None]:
    value = getattr(row, column)
    match column:
        case "access":
            return [ACCESS_LABELS.get(value)]
        case "attack" | "label":
            return [row.label, row.attack_name]
        case "target":
            return [row.target_spec, f"{row.target} ({row.target_hash})"]
        case "threat" | "eps":
            return [f"{row.threat} {specs.format_number(row.epsilon)}"]
        case "goal":
            return [f"{row.goal} at {row.target_class}"]
        case "rank":
            return [f"{value}=" if row.tied else None]
        case "attack_hash" | "assets_hash":
            return [value[:7]]
        case "passes" | "passes_per_valid":
            return [f"{value:,.0f}", f"{value:.0f}"]
        case "median_distance":
            return [f"{value:.3f}"]
    if isinstance(value, float):
        return [format(value, ".1f" if column.endswith(_ONE_DECIMAL_SUFFIXES) else ".2f")]
    return [f"{value:,}"] if isinstance(value, int) else []
