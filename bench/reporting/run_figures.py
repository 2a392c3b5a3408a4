"""Plots a stored run: the source-by-target grid of a generator, or originals, perturbations and results."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from pathlib import Path
from textwrap import fill
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.analysis.rows import build_rows
from bench.core.dataset import Dataset
from bench.data.snapshots import load_run_dataset
from bench.plugins import default_judges
from bench.reporting.class_bars import build_class_bars
from bench.reporting.heatmap import build_heatmap
from bench.reporting.labels import format_distinct_suffix, shorten_text
from bench.storage import arrays
from bench.storage.arrays import Array
from bench.storage.records import Record
from bench.storage.run_directory import RunDirectory
from bench.utils.errors import UsageError
from bench.utils.files import ensure_writable_file, write_atomically

PERTURBATION_COLUMN_COUNT = 10
MAX_GRID_CLASS_COUNT = 10
MAX_CLASS_NAME_LENGTH = 11
MAX_HEATMAP_CLASS_COUNT = 12
SAMPLE_GRID_SHAPE = 4, 10
TITLE_CHARACTERS_PER_INCH = 13
MAX_LOADED_IMAGES = 1000
FIGURE_SUFFIXES = (".png", ".pdf", ".svg")
STYLE: Any = {"text.parse_math": False, "font.size": 8, "savefig.dpi": 110}
"""The matplotlib settings under which every figure is built and saved."""
LEGEND = (
    "Below each result: the target's prediction; ✓ if the judge predicts the source class, ✗ if not.\n"
    "Green: a success that the judge accepts. Orange: a success that it rejects. Gray: no success."
)
LEGEND_WITHOUT_JUDGE = "Below each result: the target's prediction. Green: a success. Gray: no success."
ACCEPTED_COLOR = "#1a7f37"
REJECTED_COLOR = "#c2570c"
FAILURE_COLOR = "#6e7781"


@dataclass(frozen=True)
class RunSamples:
    """The first images of a run, never a selection of its best, and the per-image outcomes.

    Attributes:
        classes: The class names.
        images: At most `MAX_LOADED_IMAGES` images.
        labels: The source classes.
        targets: The target classes, which are negative in an untargeted run.
        predictions: The target's predictions for `images`.
        clean_predictions: The target's predictions without the attack.
        success: A mask of the successes.
        violation: A mask of the images that violate the threat model.
        distance: The distances from the clean images.
        accepted: A mask of the images that the judge accepts, or None without a judge.
    """

    classes: tuple[str, ...]
    images: Array
    labels: Array
    targets: Array
    predictions: Array
    clean_predictions: Array
    success: Array
    violation: Array
    distance: Array
    accepted: Array | None

    @classmethod
    def load(cls, run: RunDirectory, record: Record, dataset: Dataset, judge: str | None) -> "RunSamples":
        """Read the arrays of `run`, and the result of `judge` if it is set."""
        image_count = MAX_LOADED_IMAGES if len(dataset.classes) <= MAX_GRID_CLASS_COUNT else prod(SAMPLE_GRID_SHAPE)
        if not record.is_unrestricted:
            image_count = PERTURBATION_COLUMN_COUNT
        images = next(arrays.iterate_images(run.arrays_path, image_count))
        outcomes = arrays.read_arrays(run.arrays_path, *arrays.OUTCOME_NAMES)
        accepted = None
        if judge:
            (accepted,) = arrays.read_arrays(run.get_judge_result_path(record.verdicts[judge].digest), "accepted")
        return cls(dataset.classes, images, **dict(zip(arrays.OUTCOME_NAMES, outcomes, strict=True)), accepted=accepted)

    def format_class(self, label: int) -> str:
        """Return the name of the class `label`, shortened to the width of a panel."""
        return shorten_text(self.classes[label], MAX_CLASS_NAME_LENGTH)

    def draw_result(self, axes: Axes, index: int) -> None:
        """Draw the image at `index` on `axes`, captioned as `LEGEND` describes."""
        is_rejected = self.accepted is not None and not self.accepted[index]
        if self.violation[index]:
            caption = "violation"
        else:
            caption = self.format_class(self.predictions[index])
            if self.accepted is not None:
                caption += " ✗" if is_rejected else " ✓"
        color = FAILURE_COLOR
        if self.success[index]:
            color = REJECTED_COLOR if is_rejected else ACCEPTED_COLOR
        draw_cell(axes, self.images[index], caption, color)


def save_run_figure(run: RunDirectory, path: Path, judge: str | None = None, *, pairs: bool = False) -> Path:
    """Save the figure that `build_run_figure` returns to `path`, and return `path`."""
    return save_figure(lambda: build_run_figure(run, judge, pairs=pairs), ensure_figure_path(path))


def save_figure(build_figure: Callable[[], Figure], path: Path) -> Path:
    """Call `build_figure` under `STYLE`, save the result atomically to `path`, and return `path`."""
    with rc_context(STYLE), write_atomically(path.resolve()) as file:
        build_figure().savefig(file, format=path.suffix[1:].lower())
    return path


def build_run_figure(run: RunDirectory, judge: str | None, *, pairs: bool) -> Figure:
    """Return a figure of a stored run. Build and save it under `STYLE`.

    Args:
        run: A finished run.
        judge: The judge whose results are displayed. None selects it with `select_stored_judge`.
        pairs: Whether to plot success by class pair instead of images.

    Raises:
        UsageError: If the run has no result from `judge`.
    """
    record = run.read_record()
    dataset = load_run_dataset(run, record)
    if not judge:
        judge = default_judges.select_stored_judge(record.verdicts)
    elif judge not in record.verdicts:
        hint = f"`bench verify {record.run_id} --judge {judge}` computes one"
        raise UsageError(f"this run has no result from the judge {judge}; {hint}")
    (row,) = build_rows([(record, judge)], run.path.parents[1])
    title = f"{record.label} on {record.dataset} {row.target}, {record.goal}: success {row.success_rate:.2f}%"
    if row.robust_accuracy is not None:
        title += f", robust accuracy {row.robust_accuracy:.2f}%"
    if row.is_unrestricted and row.valid_success_rate is not None:
        title += f", valid {row.valid_success_rate:.2f}%"
    title += format_distinct_suffix([row])
    if pairs and len(dataset.classes) > MAX_HEATMAP_CLASS_COUNT:
        figure = build_class_bars(run, dataset.classes)
    elif pairs:
        figure = build_heatmap(run, record, dataset, judge)
    elif record.is_unrestricted:
        figure = build_source_grid(RunSamples.load(run, record, dataset, judge), record)
    else:
        figure = _build_perturbation_grid(RunSamples.load(run, record, dataset, judge), record, dataset)
    title = fill(title, int(TITLE_CHARACTERS_PER_INCH * figure.get_figwidth()))
    figure.suptitle(title if pairs else f"{title}\n{LEGEND if judge else LEGEND_WITHOUT_JUDGE}")
    return figure


def ensure_figure_path(path: Path) -> Path:
    """Check that a figure can be saved to `path`, and return `path`.

    Raises:
        UsageError: If `path` has an unsupported suffix or cannot be written.
    """
    if path.suffix.lower() not in FIGURE_SUFFIXES:
        raise UsageError(f"the figure's file name must end in {', '.join(FIGURE_SUFFIXES)}, got {path.name!r}")
    return ensure_writable_file(path)


def build_panel_grid(rows: int, columns: int, row_height: float) -> tuple[Figure, Array]:
    """Return a figure and its `rows` by `columns` array of frameless axes. `row_height` is in inches."""
    figure = Figure(figsize=(9, rows * row_height + 1))
    height = figure.get_figheight()
    margins = {"left": 0.1, "right": 0.99, "top": 1 - 0.9 / height, "bottom": 0.25 / height}
    panels = figure.subplots(rows, columns, squeeze=False, gridspec_kw={"wspace": 0.06, "hspace": 0.3, **margins})
    for axes in panels.flat:
        axes.set(xticks=[], yticks=[], frame_on=False)
    return figure, panels


def draw_cell(axes: Axes, image: Array, caption: str, color: str = "black") -> None:
    """Draw a CHW `image` with values in [0, 1] on `axes`, above a colored `caption`."""
    axes.imshow(image.transpose(1, 2, 0), cmap="gray", vmin=0, vmax=1, interpolation="nearest")
    axes.set_xlabel(caption, color=color, labelpad=2)


def build_source_grid(samples: RunSamples, record: Record) -> Figure:
    """Return a grid of generated images with a row for each source class.

    If each class has several target classes, there is a column for each. Otherwise the columns are consecutive samples.
    With more than `MAX_GRID_CLASS_COUNT` classes, the grid has the first images in order.
    """
    class_count, labels, targets = len(samples.classes), samples.labels[: len(samples.images)], samples.targets
    if class_count > MAX_GRID_CLASS_COUNT:
        return _build_sample_grid(samples)
    has_target_columns = record.goal == "targeted" and record.target_class is None and class_count > 2
    figure, panels = build_panel_grid(class_count, class_count if has_target_columns else MAX_GRID_CLASS_COUNT, 0.95)
    for (row, column), axes in np.ndenumerate(panels):
        if has_target_columns:
            indices = np.flatnonzero((labels == row) & (targets[: len(labels)] == column))
            if row == 0:
                axes.set_title(f"to {samples.format_class(column)}", fontsize=8)
        else:
            indices = np.flatnonzero(labels == row)[column:]
        if column == 0:
            axes.set_ylabel(samples.format_class(row), rotation=0, ha="right", va="center")
        if len(indices) > 0:
            samples.draw_result(axes, int(indices[0]))
    return figure


def _build_sample_grid(samples: RunSamples) -> Figure:
    """Return a grid of the first generated images, each under its source class."""
    figure, panels = build_panel_grid(*SAMPLE_GRID_SHAPE, 1.25)
    for index, axes in enumerate(panels.flatten()[: len(samples.images)]):
        axes.set_title(samples.format_class(samples.labels[index]), fontsize=8, pad=2)
        samples.draw_result(axes, index)
    return figure


def _build_perturbation_grid(samples: RunSamples, record: Record, dataset: Dataset) -> Figure:
    """Return a grid of the first clean images, their rescaled perturbations and the results."""
    image_count = min(PERTURBATION_COLUMN_COUNT, record.samples)
    originals = dataset.load_test_subset(image_count, record.target_class).take(slice(None))[0].numpy()
    figure, panels = build_panel_grid(3, PERTURBATION_COLUMN_COUNT, 1.05)
    for axes, name in zip(panels[:, 0], ("original", "perturbation", "result"), strict=True):
        axes.set_ylabel(name, rotation=0, ha="right", va="center")
    for index, (original_axes, perturbation_axes, result_axes) in enumerate(panels.T[:image_count]):
        title = samples.format_class(samples.labels[index])
        if record.goal == "targeted":
            title += f"\n→{samples.format_class(samples.targets[index])}"
        original_axes.set_title(title, fontsize=8)
        draw_cell(original_axes, originals[index], samples.format_class(samples.clean_predictions[index]))
        perturbation = samples.images[index] - originals[index]
        max_magnitude = float(np.abs(perturbation).max())
        if max_magnitude > 0:
            draw_cell(perturbation_axes, 0.5 + perturbation / (2 * max_magnitude), f"max {max_magnitude:.3f}")
        else:
            draw_cell(perturbation_axes, 0.5 + perturbation, "none")
        samples.draw_result(result_axes, index)
    return figure
