"""Selects the charts that compare runs, and arranges them in a figure."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from textwrap import fill

from matplotlib.figure import Figure, SubFigure

from bench.analysis import models
from bench.analysis.curves import compute_curve
from bench.analysis.ranking import get_attack_key, group_rows
from bench.analysis.rows import Row
from bench.reporting import plots
from bench.reporting.cells import has_generator
from bench.reporting.comparisons import build_model_namer, build_titles, group_comparable_rows
from bench.reporting.labels import append_warning_marker, format_attack_name, format_goal, replace_control_characters
from bench.reporting.plots import Series
from bench.reporting.styles import Style, assign_attack_styles, assign_model_styles
from bench.reporting.tables import group_curves
from bench.utils.errors import UsageError

CHART_WIDTH_INCHES = 6.4
CHART_HEIGHT_INCHES = 3.6
MAX_CHART_COUNT = 24
MAX_CAPTION_WIDTH = 88
MIN_COST_POINT_COUNT = 3
"""The attacks from which a cost chart is shown beside other charts."""
MIN_SWEEP_COST_POINT_COUNT = 5
"""The same for a sweep of eps, whose curves already compare the attacks."""
CHART_REQUIREMENT = "a chart needs several attacks, models or epsilons, or a minimum-distance attack"

Chart = tuple[str, Callable[[SubFigure], None]]
"""A caption, and the function that plots the chart."""


def iterate_charts(rows: Sequence[Row]) -> Iterator[Chart]:
    """Yield the charts of the models, and then those of the attacks on each model.

    A sweep of eps over several models gets only the chart of the models, and not a panel for each.
    """
    swept_run_ids = {
        row.run_id
        for group in group_rows(models.select_measured_rows(rows), models.get_images_key)
        if len({row.eps for row in group}) > 1 and len(set(map(models.get_model_key, group))) > 1
        for row in group
    }
    groups = group_comparable_rows(rows)
    styles = assign_attack_styles(format_attack_name(row) for _, group in groups for row in group)

    def iterate_attack_charts(min_point_count: int) -> Iterator[Chart]:
        for title, group in groups:
            unswept_rows = [row for row in group if row.run_id not in swept_run_ids]
            yield from _iterate_attack_charts(title, unswept_rows, styles, min_point_count)

    is_empty = True
    for chart in chain(_iterate_model_charts(rows), iterate_attack_charts(MIN_COST_POINT_COUNT)):
        is_empty = False
        yield chart
    if is_empty:
        yield from iterate_attack_charts(2)


def _iterate_model_charts(rows: Sequence[Row]) -> Iterator[Chart]:
    """Yield a chart of the models' worst cases for each set of images, norm and goal."""
    format_name, styles = build_model_namer(rows), assign_model_styles(rows)
    groups = group_rows(models.select_measured_rows(rows), models.get_images_key)

    def format_title(row: Row) -> str:
        return replace_control_characters(f"{row.dataset}, {row.samples:,} samples, {row.threat}, {format_goal(row)}")

    for title, group in zip(build_titles(groups, format_title), groups, strict=True):
        series = []
        for model_rows in group_rows(group, models.get_model_key):
            row = model_rows[0]
            is_unreliable = any(result.warning for result in models.iterate_results(model_rows))
            name = format_name(row) + (" !" if is_unreliable else "")
            series.append(Series(name, compute_curve(model_rows), styles[models.get_model_key(row)]))
        if any(item.curve.is_sweep for item in series) or len({row.eps for row in group}) > 1:
            yield f"Worst-case robust accuracy against eps: {title}", partial(plots.plot_curves, series, group)
        elif len(series) > 1:
            yield f"Clean and worst-case robust accuracy: {title}", partial(plots.plot_accuracies, series, group[0])


def _iterate_attack_charts(
    title: str, rows: Sequence[Row], styles: dict[str, Style], min_point_count: int
) -> Iterator[Chart]:
    """Yield the charts of comparable `rows`, for each norm and goal."""
    for group in group_rows(rows, lambda row: (row.threat, format_goal(row))):
        threat, goal = group[0].threat, format_goal(group[0])
        series = []
        for attack_rows in group_rows(models.select_measured_rows(group), get_attack_key):
            name = format_attack_name(attack_rows[0])
            series.append(Series(append_warning_marker(name, attack_rows), compute_curve(attack_rows), styles[name]))
        if len(series) > 1 and any(item.curve.is_sweep for item in series):
            yield f"Robust accuracy by attack: {title}, {goal}", partial(plots.plot_curves, series, group)
        same_goal_rows = [row for row in rows if format_goal(row) == goal and row.threat in (threat, "unrestricted")]
        if has_generator(same_goal_rows) and group_curves(group):
            yield f"Success against eps: {title}", partial(plots.plot_judged_curves, same_goal_rows, styles)
        # A sweep gets one cost chart: at the eps with the most attacks, and then with the most varied results.
        sections = group_rows((row for row in group if row.passes is not None), lambda row: row.eps)
        section = max(sections, key=lambda section: (_count_attacks(section), _compute_range(section)), default=[])
        if _count_attacks(section) >= (MIN_SWEEP_COST_POINT_COUNT if len(sections) > 1 else min_point_count):
            yield f"Success against cost: {title}", partial(plots.plot_costs, section, styles)


def _count_attacks(rows: Sequence[Row]) -> int:
    return len(set(map(format_attack_name, rows)))


def _compute_range(rows: Sequence[Row]) -> float:
    scores = [row.ranking_score for row in rows]
    return max(scores) - min(scores)


def build_combined_figure(rows: Sequence[Row]) -> Figure:
    """Return one figure with all the charts of `rows`.

    Raises:
        UsageError: If there is no chart, or more than `MAX_CHART_COUNT`.
    """
    charts = list(islice(iterate_charts(rows), MAX_CHART_COUNT + 1))
    if not charts:
        raise UsageError(f"there is no chart to plot: {CHART_REQUIREMENT}")
    if len(charts) > MAX_CHART_COUNT:
        raise UsageError(f"these runs produce more than {MAX_CHART_COUNT} charts; select fewer runs")
    return build_chart_grid(charts)


def build_chart_grid(charts: Sequence[Chart]) -> Figure:
    """Return a figure with `charts` in at most two columns. If their number is odd, the first has a row of its own."""
    column_count, row_count = min(2, len(charts)), math.ceil(len(charts) / 2)
    figure = Figure(figsize=(CHART_WIDTH_INCHES * column_count, CHART_HEIGHT_INCHES * row_count), layout="constrained")
    grid = figure.add_gridspec(row_count, column_count)
    cells = [grid[row, column] for row in range(row_count) for column in range(column_count)]
    if len(cells) > len(charts):
        cells[:2] = [grid[0, :]]
    for (caption, plot_chart), cell in zip(charts, cells, strict=True):
        subfigure = figure.add_subfigure(cell)
        subfigure.suptitle(fill(caption, MAX_CAPTION_WIDTH))
        plot_chart(subfigure)
    return figure
