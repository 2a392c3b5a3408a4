"""Plots one chart: accuracy against eps, the accuracies of models, or success against cost."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from bench.analysis.curves import Curve
from bench.analysis.ranking import compute_mean, group_seeds
from bench.analysis.rows import Row
from bench.plugins.specs import format_number
from bench.reporting.labels import (
    append_warning_marker,
    format_attack_name,
    format_bound,
    format_distinct_suffix,
    format_goal,
    format_threat_model,
    shorten_text,
)
from bench.reporting.styles import Style
from bench.reporting.tables import group_curves

MAX_SERIES_COUNT = 20
MAX_NAME_LENGTH = 40
LEGEND_OPTIONS: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False}
CLEAN_ALPHA = 0.3


class Series(NamedTuple):
    """The curve of a model or an attack, with its name in the legend and its style."""

    name: str
    curve: Curve
    style: Style


def _add_legend(axes: Axes, labels: Mapping[Any, str], series_count: int) -> None:
    """Add a legend, which says so if there are more than `MAX_SERIES_COUNT` series."""
    title = f"{MAX_SERIES_COUNT} of {series_count}" if series_count > MAX_SERIES_COUNT else None
    axes.legend(labels.keys(), labels.values(), title=title, **LEGEND_OPTIONS)


def _set_epsilon_axis(axes: Axes, rows: Sequence[Row]) -> None:
    """Label the x axis, in units of 1/255 if each eps of `rows` is displayed so."""
    axes.set_xlabel(f"{rows[0].threat} eps")
    axes.set_xlim(left=0)
    if {"/" in format_number(row.epsilon) for row in rows if row.eps} == {True}:
        max_level = 255 * axes.get_xlim()[1]
        levels = [level for level in MaxNLocator(8, integer=True).tick_values(0, max_level) if level <= max_level]
        axes.set_xticks([level / 255 for level in levels], [f"{level:g}/255" if level else "0" for level in levels])


def plot_curves(series: Sequence[Series], rows: Sequence[Row], figure: SubFigure) -> None:
    """Plot robust accuracy against eps, with a band for the 95% interval. `rows` are the runs of `series`."""
    axes = figure.subplots()
    labels = {}
    ordered_series = sorted(series, key=lambda item: item.name)[:MAX_SERIES_COUNT]
    max_epsilon = max(item.curve.epsilons[-1] for item in ordered_series)
    for name, (epsilons, estimates, is_step_function), style in ordered_series:
        if is_step_function:  # It holds beyond the largest distance that the attack has found.
            epsilons, estimates = [*epsilons, max_epsilon], [*estimates, estimates[-1]]
        rates, lows, highs = np.array(estimates).T
        options: dict[str, Any] = style._asdict() | (
            {"marker": "", "drawstyle": "steps-post"} if is_step_function else {}
        )
        (line,) = axes.plot(epsilons, rates, markersize=4, clip_on=False, **options)
        step = "post" if is_step_function else None
        axes.fill_between(epsilons, lows, highs, step=step, color=style.color, alpha=0.15, linewidth=0)  # type: ignore[arg-type]
        labels[line] = shorten_text(name, MAX_NAME_LENGTH)
    min_rate = min(estimate.low for item in ordered_series for estimate in item.curve.estimates)
    # From 0, unless that would leave the lower half of the chart empty.
    axes.set(ylabel="robust accuracy, %, with its 95% interval", ylim=(0 if min_rate < 50 else min_rate // 5 * 5, 100))
    _set_epsilon_axis(axes, rows)
    axes.grid(alpha=0.3)
    _add_legend(axes, labels, len(series))


def plot_accuracies(series: Sequence[Series], row: Row, figure: SubFigure) -> None:
    """Plot each model's clean accuracy and its robust accuracy at the eps of `row`, the most robust first."""
    axes = figure.subplots()
    ordered_series = sorted(series, key=lambda item: (-item.curve.estimates[-1].rate, item.name))[:MAX_SERIES_COUNT]
    for position, (_, curve, style) in enumerate(ordered_series):
        rate, low, high = curve.estimates[-1]
        axes.barh(position, curve.estimates[0].rate, 0.6, color=style.color, alpha=CLEAN_ALPHA)
        errors = [[max(0, rate - low)], [max(0, high - rate)]]
        axes.barh(position, rate, 0.6, color=style.color, xerr=errors, capsize=3)
    axes.set_yticks(range(len(ordered_series)), [shorten_text(item.name, MAX_NAME_LENGTH) for item in ordered_series])
    axes.set(xlabel="accuracy, %, with its 95% interval", xlim=(0, 100), ylim=(len(ordered_series), -1))
    axes.grid(axis="x", alpha=0.3)
    labels = {Patch(color="gray", alpha=CLEAN_ALPHA): "clean", Patch(color="gray"): format_bound(row)}
    _add_legend(axes, labels, len(series))


def _format_legend_name(rows: Sequence[Row]) -> str:
    return append_warning_marker(shorten_text(format_attack_name(rows[0]), MAX_NAME_LENGTH), rows)


def plot_costs(section: Sequence[Row], styles: Mapping[str, Style], figure: SubFigure) -> None:
    """Plot the best attacks under one threat model. A fit's passes are amortized over the run's images."""
    axes = figure.subplots()
    labels = {}
    seed_groups = sorted(group_seeds(section), key=lambda seed_group: -seed_group[0].ranking_score)
    for seed_group in seed_groups[:MAX_SERIES_COUNT]:
        row = seed_group[0]
        passes = (compute_mean(seed_group, "passes") or 0) + (row.fit_passes or 0) / row.samples
        style = styles[format_attack_name(row)]
        point = axes.scatter(passes, row.ranking_score, color=style.color, marker=style.marker, clip_on=False)
        labels[point] = _format_legend_name(seed_group) + format_distinct_suffix(seed_group)
    axes.set_xscale("symlog", linthresh=1, linscale=0.4)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.set(
        title=format_threat_model(section[0]),
        xlabel="passes through the target per image, with any fit",
        ylabel="valid success, %" if section[0].is_unrestricted else "success, %",
    )
    axes.set(xlim=(0, 2 * axes.get_xlim()[1] + 1), ylim=(0, 1.05 * axes.get_ylim()[1]))
    axes.grid(alpha=0.3)
    _add_legend(axes, labels, len(seed_groups))


def _compute_plotted_rate(seed_group: Sequence[Row], column: str) -> float:
    """Return the mean of `column`, with 0 for an unknown rate."""
    rates = [getattr(row, column) for row in seed_group]
    return fmean(0 if rate is None else rate for rate in rates)


def plot_judged_curves(rows: Sequence[Row], styles: Mapping[str, Style], figure: SubFigure) -> None:
    """Plot success and judged success against eps, and each generator's judged success as a horizontal line."""
    axes = figure.subplots()
    labels: dict[Artist, str] = {}
    bounded_rows = [row for row in rows if not row.is_unrestricted]
    for curve in group_curves(bounded_rows)[: MAX_SERIES_COUNT // 2]:
        epsilons = [seed_group[0].epsilon for seed_group in curve]
        name = _format_legend_name([row for seed_group in curve for row in seed_group])
        color = styles[format_attack_name(curve[0][0])].color
        for column, style, label in (("success_rate", "o-", name), ("judged_success_rate", ".--", f"{name}, judged")):
            rates = [_compute_plotted_rate(seed_group, column) for seed_group in curve]
            (line,) = axes.plot(epsilons, rates, style, color=color, clip_on=False)
            labels[line] = label
    for seed_group in group_seeds(row for row in rows if row.is_unrestricted)[: MAX_SERIES_COUNT // 4]:
        color = styles[format_attack_name(seed_group[0])].color
        line = axes.axhline(seed_group[0].ranking_score, color=color, linestyle=":")
        labels[line] = f"{_format_legend_name(seed_group)}, judged{format_distinct_suffix(seed_group)}"
    axes.set(title=format_goal(rows[0]), ylabel="success, %", ylim=(0, 100))
    _set_epsilon_axis(axes, bounded_rows)
    axes.grid(alpha=0.3)
    axes.legend(labels.keys(), labels.values(), **LEGEND_OPTIONS)
