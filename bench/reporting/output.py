"""Selects an output format, and writes a leaderboard to a file or to standard output."""

import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from bench.analysis.rows import Row
from bench.reporting import formats, model_tables
from bench.reporting.tables import Table
from bench.utils.errors import UsageError
from bench.utils.files import ensure_writable_file, write_text

FORMATS_BY_SUFFIX = {
    ".txt": "table",
    ".log": "table",
    ".csv": "csv",
    ".json": "json",
    ".md": "markdown",
    ".markdown": "markdown",
    ".tex": "latex",
    ".html": "html",
    ".htm": "html",
}
UNSUPPORTED_SUFFIX_PATTERN = re.compile(
    r"\.(xls[xmb]?|od[st]|docx?|pptx?|pdf|png|jpe?g|svg|parquet|feather|h5|pkl|np[yz]|db|sqlite3?|zip|gz|bz2|xz|zst)"
)
"""Matches the suffixes of file types that no output format is valid for."""
UNWRAPPED_WIDTH = 1000
"""The text width for a file or a pipe, at which lines do not wrap."""

OutputWriter = Callable[[Sequence[Row], Callable[[], list[Table]]], None]
"""Takes rows and a function that builds their tables, which is called only for a format that displays tables."""


def ensure_text_path(option: str, path: Path) -> Path:
    """Return `path`, the value of `option`, with `~` expanded, after checking that text can be written to it.

    Raises:
        UsageError: If `path` has the suffix of another file type, such as `.xlsx`, or cannot be written.
    """
    if UNSUPPORTED_SUFFIX_PATTERN.fullmatch(path.suffix.lower()):
        raise UsageError(f"{option} must name a text file, such as a .csv file, got {path.name!r}")
    return ensure_writable_file(path.expanduser())


def _infer_format(path: Path) -> str:
    """Return the format for the suffix of `path`. A path with no suffix, such as a device, gets a text table."""
    suffix = path.suffix.lower()
    if suffix and suffix not in FORMATS_BY_SUFFIX:
        raise UsageError(f"--output must end in one of {', '.join(FORMATS_BY_SUFFIX)}, got {path.name!r}")
    return FORMATS_BY_SUFFIX.get(suffix, "table")


def build_records(rows: Sequence[Row], *, by_model: bool = False) -> list[dict[str, object]]:
    """Return the lines of the CSV, the JSON and the DataFrame of `rows`: one for each row, or for each model."""
    return model_tables.build_model_records(rows) if by_model else [row.get_columns() for row in rows]


def build_output_writer(
    output_format: str | None,
    output_path: Path | None,
    chart_path: Path | None,
    output_directory: Path,
    width: int,
    *,
    by_model: bool = False,
) -> OutputWriter:
    """Check the destinations before any work starts, and return a function that writes to them.

    Args:
        output_format: The format's name. None infers it from the suffix of `output_path`.
        output_path: The file to write, or None for standard output.
        chart_path: The image file for the charts, or None for no charts.
        output_directory: The directory that holds the runs, from which an HTML report reads images.
        width: The text width of standard output.
        by_model: Whether CSV and JSON have a line for each model, and not for each run.

    Raises:
        UsageError: If a file cannot be written, or has an unsupported suffix.
    """
    if output_path:
        if output_format is None:
            output_format = _infer_format(output_path)
        output_path = ensure_text_path("--output", output_path)
        width = UNWRAPPED_WIDTH
    if chart_path:
        from bench.reporting import charts, run_figures  # matplotlib is slow to import.

        chart_path = run_figures.ensure_figure_path(chart_path.expanduser())

    def write_output(rows: Sequence[Row], build_tables: Callable[[], list[Table]]) -> None:
        match output_format:
            case "csv":
                text = formats.format_csv(build_records(rows, by_model=by_model))
            case "json":
                text = formats.format_json(build_records(rows, by_model=by_model))
            case "markdown":
                text = formats.format_markdown(build_tables())
            case "latex":
                text = formats.format_latex(build_tables())
            case "html":
                from bench.reporting import html_report

                text = html_report.format_html(rows, build_tables(), output_directory.expanduser())
            case _:
                text = formats.format_text(build_tables(), width)
        if output_path:
            write_text(output_path, text)
        else:
            sys.stdout.write(text)
        if chart_path:
            run_figures.save_figure(lambda: charts.build_combined_figure(rows), chart_path)

    return write_output
