"""Renders a self-contained HTML page with sortable tables, charts and run figures."""

import io
import logging
from base64 import b64encode
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from matplotlib import rc_context
from matplotlib.figure import Figure

from bench.analysis.ranking import group_rows
from bench.analysis.rows import Row
from bench.data.snapshots import load_run_dataset
from bench.reporting import charts, run_figures
from bench.reporting.labels import format_attack_name, format_threat_model, format_title
from bench.reporting.tables import Table
from bench.storage.run_directory import RunDirectory, get_run_directory
from bench.utils.errors import BenchError

logger = logging.getLogger(__name__)

MAX_RUN_FIGURE_COUNT = 16

LazyFigure = tuple[str, Callable[[], Figure]]
"""A caption, and the function that builds the figure."""

_ENVIRONMENT = Environment(
    loader=FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)


class _Gallery(NamedTuple):
    """The figures of one section of the page.

    Attributes:
        images: Pairs of a caption and a base64-encoded PNG.
        max_count: The limit on the number of figures.
        is_truncated: Whether figures beyond `max_count` were omitted.
    """

    images: list[tuple[str, str]]
    max_count: int
    is_truncated: bool


def format_html(rows: Sequence[Row], tables: Sequence[Table], output_directory: Path) -> str:
    """Return the page. The template escapes every value, so a user's text is never markup.

    Args:
        rows: The ranked rows to plot.
        tables: The tables of `rows`.
        output_directory: The directory that holds the runs.
    """
    with rc_context(run_figures.STYLE):
        chart_gallery = _render_gallery(_iterate_charts(rows), charts.MAX_CHART_COUNT)
        run_gallery = _render_gallery(_iterate_run_figures(rows, output_directory), MAX_RUN_FIGURE_COUNT)
    return _ENVIRONMENT.get_template("html_report.html").render(
        tables=tables, chart_gallery=chart_gallery, run_gallery=run_gallery, chart_requirement=charts.CHART_REQUIREMENT
    )


def _iterate_charts(rows: Sequence[Row]) -> Iterator[LazyFigure]:
    for caption, plot_chart in charts.iterate_charts(rows):
        yield caption, partial(charts.build_chart_grid, [("", plot_chart)])


def _iterate_run_figures(rows: Sequence[Row], output_directory: Path) -> Iterator[LazyFigure]:
    """Yield figures of the best run of each generator, and then of the best bounded run under each norm and goal."""

    def get_sort_key(row: Row) -> tuple[bool, float]:
        return not row.is_unrestricted, 0 if row.valid_success_rate is None else -row.valid_success_rate

    def get_group_key(row: Row) -> Hashable:
        return row.comparison_key, row.threat, row.goal, row.attack if row.is_unrestricted else None

    for row, *_ in group_rows(sorted(rows, key=get_sort_key), get_group_key):
        run = get_run_directory(output_directory, row.run_id)
        caption = f"{format_attack_name(row)}: {format_title(row)}, {format_threat_model(row)}"
        yield f"The first images of {caption}", partial(_build_image_grid, run, row)
        if row.goal == "targeted" or row.is_unrestricted:
            build_heatmap = partial(run_figures.build_run_figure, run, row.judge, pairs=True)
            yield f"Success by pair of classes for {caption}", build_heatmap


def _build_image_grid(run: RunDirectory, row: Row) -> Figure:
    """Return the run's image grid. A bounded run needs cached test images, because a report downloads nothing."""
    if not row.is_unrestricted:
        dataset = load_run_dataset(run, run.read_record())
        if dataset.find and not dataset.find("test"):
            raise BenchError(f"the {row.dataset} test images are not in BENCH_DATA")
    return run_figures.build_run_figure(run, row.judge, pairs=False)


def _render_gallery(figures: Iterator[LazyFigure], max_count: int) -> _Gallery:
    """Render the first `max_count` of `figures`. A figure that fails is logged and omitted."""
    images = []
    for caption, build_figure in islice(figures, max_count):
        buffer = io.BytesIO()
        try:
            build_figure().savefig(buffer, format="png")
        except (BadZipFile, BenchError, EOFError, KeyError, OSError, ValueError) as error:
            logger.warning("Omitted from the report: %s (%s)", caption, error)
        else:
            images.append((caption, b64encode(buffer.getvalue()).decode()))
    return _Gallery(images, max_count, is_truncated=next(figures, None) is not None)
