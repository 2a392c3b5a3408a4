"""Filters and sorts the rows of stored runs."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from bench.analysis import filters
from bench.analysis.ranking import rank_rows
from bench.analysis.rows import RANKING_COLUMNS, Row, build_stored_row
from bench.analysis.sanity_checks import apply_sanity_checks
from bench.storage import run_directory, target_labels
from bench.utils.errors import UsageError

logger = logging.getLogger(__name__)

_DESCENDING_SUFFIXES = ("_rate", "_agreement", "_mean", "coverage", "_accuracy", "_on_correct", "optimality")


def format_conditions(values_by_column: Mapping[str, object]) -> list[str]:
    """Return a `COLUMN=VALUE` condition for each value, or each item of a list of values. None is no condition."""
    return [
        f"{column}={value}"
        for column, values in values_by_column.items()
        if values is not None
        for value in (values if isinstance(values, Iterable) and not isinstance(values, str) else [values])
    ]


def load_rows(output_directory: Path, conditions: Sequence[str]) -> list[Row]:
    """Return a ranked row for each judge of each stored run that meets `conditions`.

    Args:
        output_directory: The directory that holds the runs.
        conditions: `COLUMN=VALUE` filters. A row must match one of the values of each column.

    Raises:
        UsageError: If there is no finished run, or if a condition is malformed or matches no row.
    """
    texts_by_column = filters.parse_conditions(conditions)
    labels = target_labels.read_labels(output_directory)
    records, rows = {}, []
    for record in run_directory.read_records(output_directory):
        judges = list(record.verdicts) if record.verdicts else [None]
        try:
            rows += [build_stored_row(record, judge, output_directory, labels) for judge in judges]
        except (KeyError, TypeError, ValueError) as error:
            run = run_directory.get_run_directory(output_directory, record.run_id)
            logger.warning("Skipped: %s", run.build_corrupt_record_error(error))
        else:
            records[record.run_id] = record
    for failure in run_directory.read_failures(output_directory):
        logger.warning("Not finished: %s", failure)
    if not rows:
        raise UsageError(f"there are no finished runs in {output_directory}; create one with `bench run`, or set --out")
    apply_sanity_checks(rows, records)  # Before the filters, so that omitting a run removes no warning.
    for column, texts in texts_by_column.items():
        if column not in RANKING_COLUMNS:
            rows = filters.filter_rows(rows, column, texts)
    rank_rows(rows, records)
    for column, texts in texts_by_column.items():
        if column in RANKING_COLUMNS:
            rows = filters.filter_rows(rows, column, texts)
    return rows


def sort_rows(rows: Sequence[Row], sort_column: str | None, group_column: str | None) -> list[Row]:
    """Sort `rows` so that those ranked against each other are adjacent.

    Args:
        rows: Ranked rows.
        sort_column: The column that orders such rows, with empty values last. None puts the best row first.
        group_column: A column whose equal values are also kept adjacent, or None.
    """
    rows = sorted(rows, key=lambda row: (-row.ranking_score, row.label, row.seed))
    if sort_column:
        column = filters.parse_column(sort_column)
        rows_with_value = [row for row in rows if getattr(row, column) is not None]
        rows_with_value.sort(key=lambda row: getattr(row, column), reverse=column.endswith(_DESCENDING_SUFFIXES))
        rows = rows_with_value + [row for row in rows if getattr(row, column) is None]
    group_column = filters.parse_column(group_column) if group_column else None

    def get_section_key(row: Row) -> tuple[object, ...]:
        group_value = str(getattr(row, group_column)) if group_column else ""
        return row.comparison_key, group_value, row.threat_model, row.data_hash or ""

    return sorted(rows, key=get_section_key)
