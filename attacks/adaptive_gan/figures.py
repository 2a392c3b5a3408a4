"""The paper's Figures 3, 4 and 5: `python -m bench.attacks.adaptive_gan.figures NUMBER`."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer
from matplotlib import rc_context
from matplotlib.figure import Figure
from typer import Argument, Option

from bench import cli, kit
from bench.analysis.rows import Row, build_row
from bench.core.config import EvaluationConfig
from bench.evaluation import fit_cache, judging, planning, runner
from bench.evaluation.job import Job
from bench.plugins import specs
from bench.reporting import run_figures
from bench.reporting.run_figures import RunSamples
from bench.storage import arrays, run_directory
from bench.utils.errors import UsageError
from bench.utils.progress import build_progress
from bench.utils.seeding import use_seed

from ..settings import get_resolved

logger = logging.getLogger("bench.figures")

COLUMN_COUNT = 10
CURVE_POINT_COUNT = 15
_RETRAINING = {"gan": "projection", "start": "pretrained", "batch_size": "32"}
FIGURE_SETTINGS = {
    3: _RETRAINING | {"steps": "400", "rate": "0.003", "alpha": "5"},
    5: _RETRAINING | {"steps": "100", "rate": "0.0003", "pair_rate": "0.002"},
}
"""The settings over `recipe=paper`. Both effects show only on a generator whose images are varied and recognizable."""

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


@dataclass(frozen=True)
class FinishedRun:
    """A run, with everything that a figure shows of it."""

    job: Job
    directory: run_directory.RunDirectory
    row: Row
    samples: RunSamples

    def format_rates(self) -> str:
        """Return the success rate and the valid success rate, for a title."""
        return f"success {self.row.success_rate:.1f}%, valid {self.row.valid_success_rate:.1f}%"

    def load_first_images(self) -> torch.Tensor:
        """Return the images of the first shard."""
        return torch.from_numpy(next(arrays.iterate_images(self.directory.arrays_path, self.job.shard_size)))

    def generate_base_images(self) -> torch.Tensor | None:
        """Return those images as they were before the fit, or None for a fit from scratch."""
        job = self.job
        with use_seed(job.device, job.seed, "shard", 0):
            images = job.attack.baseline(job.build_batch(slice(job.shard_size)))
        return None if images is None else images.cpu()

    def format_change(self, base_images: torch.Tensor) -> str:
        """Return the mean l2 distance from `base_images`, relative to that between two base images of one class."""
        period = len(self.job.labels.unique())  # The labels cycle through the source classes.
        change = (self.load_first_images() - base_images).flatten(1).norm(dim=1).mean()
        spread = (base_images[period:] - base_images[:-period]).flatten(1).norm(dim=1).mean()
        return f"change {100 * change / spread:.1f}% of the l2 distance within a class"


RunAttack = Callable[..., FinishedRun]
"""Runs `adaptive-gan`, given a data set's name, an optional `target_class` and settings as keywords."""


def build_masking_figure(run_attack: RunAttack) -> Figure:
    """Build Figure 3: ones and sevens with the target class 2, under the unmasked and the masked loss."""
    figure, panels = run_figures.build_panel_grid(4, COLUMN_COUNT, 1.05)
    summaries = []
    for panel_rows, (name, beta) in zip(np.split(panels, 2), [("unmasked", "1"), ("masked", "0")], strict=True):
        run = run_attack("mnist", target_class=2, beta=beta)
        logits = kit.predict_in_chunks(run.job.target.model, run.load_first_images().to(run.job.device))
        confidence = 100 * logits.softmax(1)[:, 2].mean()
        summaries.append(f"{name}: {run.format_rates()}, mean probability of class 2 {confidence:.1f}%")
        if (base_images := run.generate_base_images()) is not None:
            summaries[-1] += f", {run.format_change(base_images)}"
        for panel_row, source in zip(panel_rows, (1, 7), strict=True):
            panel_row[0].set_ylabel(f"{name}\n{source}", rotation=0, ha="right", va="center")
            for axes, index in zip(panel_row, np.flatnonzero(run.samples.labels == source).tolist(), strict=False):
                run.samples.draw_result(axes, index)
    _set_title(figure, "Target class 2. Over all nine source classes:", *summaries)
    return figure


def build_class_pairs_figure(run_attack: RunAttack) -> Figure:
    """Build Figure 4: a row for each source class and a column for each target class."""
    run = run_attack("mnist")
    figure = run_figures.build_source_grid(run.samples, run.directory.read_record())
    _set_title(figure, f"{run.row.label}: {run.format_rates()}")
    return figure


def build_retraining_figure(run_attack: RunAttack) -> Figure:
    """Build Figure 5: images from the same noise before and after retraining, and the training curves.

    Raises:
        UsageError: If the settings do not retrain a pretrained generator.
    """
    run = run_attack("cifar10")
    job, samples = run.job, run.samples
    base_images = run.generate_base_images()
    if base_images is None:
        raise UsageError("start must be pretrained for Figure 5, which shows retraining, got scratch")
    with build_progress() as progress:
        fit = fit_cache.load_or_fit(job, False, progress)
    if fit is None:
        raise UsageError("steps must be >= 1 for Figure 5, which shows retraining, got 0")
    if "history" not in fit.tensors:
        raise UsageError("Figure 5 needs the fit's training history, which this fit lacks")

    figure, panels = run_figures.build_panel_grid(7, COLUMN_COUNT, 1.0)
    for index in range(min(2 * COLUMN_COUNT, job.samples)):
        top, bottom = panels[2 * (index // COLUMN_COUNT) :, index % COLUMN_COUNT][:2]
        run_figures.draw_cell(top, base_images[index].numpy(), samples.classes[samples.clean_predictions[index]])
        samples.draw_result(bottom, index)
    for axes, name in zip(panels[:, 0], ("before", "after") * 2, strict=False):
        axes.set_ylabel(name, rotation=0, ha="right", va="center")
    for axes, name in zip(panels[0], samples.classes, strict=True):
        axes.set_title(name, fontsize=8)
    for axes in panels[4:].flat:
        axes.remove()
    _plot_training_curves(figure, run, fit.tensors["history"].float().cpu())
    labels, *predictions = arrays.read_arrays(run.directory.arrays_path, "labels", "clean_predictions", "predictions")
    accuracies = [100 * (classes == labels).mean() for classes in predictions]
    _set_title(
        figure,
        run.row.label,
        f"accuracy from {accuracies[0]:.1f}% to {accuracies[1]:.1f}%, {run.format_rates()}",
        run.format_change(base_images),
    )
    return figure


def _set_title(figure: Figure, *lines: str) -> None:
    """Set the title to `lines` and the legend, and log `lines`."""
    logger.info("%s", "\n".join(lines))
    figure.suptitle("\n".join([*lines, run_figures.LEGEND]), fontsize=8 if len(lines) > 1 else None, y=0.995)


def _plot_training_curves(figure: Figure, run: FinishedRun, history: torch.Tensor) -> None:
    axes = figure.add_axes((0.1, 0.07, 0.88, 0.3), xlabel="epochs of retraining", ylabel="% of training batches")
    steps_per_epoch = len(run.job.dataset.load("train").labels) // specs.get_settings(run.job.attack)["batch_size"]
    windows = history.tensor_split(min(len(history), CURVE_POINT_COUNT))
    epochs = np.cumsum([len(window) for window in windows]) / steps_per_epoch
    accuracies, success_rates = 100 * torch.stack([window.mean(0) for window in windows]).T
    initial_accuracy = 100 - get_resolved("clean_error", run.row.clean_error)
    axes.plot([0, *epochs], [initial_accuracy, *accuracies], ".-", label="the target's accuracy")
    axes.plot(epochs, success_rates, ".-", label="success")
    axes.set(ylim=(0, 100), xlim=(0, None))
    axes.legend()


FIGURE_BUILDERS = {3: build_masking_figure, 4: build_class_pairs_figure, 5: build_retraining_figure}


@app.command()
def save_figure(
    number: Annotated[int, Argument(min=3, max=5, help="The figure's number in the paper.")],
    output: Annotated[Path | None, Option(metavar="FILE.png", help="By default, DIR/figure-NUMBER.png.")] = None,
    settings: Annotated[str, Option(metavar="A=1,B=2", help="Settings of adaptive-gan, over the figure's.")] = "",
    target: Annotated[str, Option(metavar="NAME", help="A name, or FILE.py:FUNCTION.")] = "robust",
    samples: Annotated[int | None, Option(metavar="N", help="For the rates.  [default: 10000]")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Fit again, with this seed.")] = None,
    device: cli.DeviceOption = "auto",
    out: cli.OutputDirectoryOption = Path("results"),
) -> None:
    """Run the attacks that a figure of the paper needs, and save the figure."""
    output_directory = out.expanduser()
    path = run_figures.ensure_figure_path(output.expanduser() if output else output_directory / f"figure-{number}.png")
    base_settings = {"recipe": "paper"} | FIGURE_SETTINGS.get(number, {})
    base_settings |= specs.parse_spec(f"adaptive-gan:{settings}").settings

    def run_attack(dataset: str, target_class: int | None = None, **overrides: str) -> FinishedRun:
        attack = f"adaptive-gan:{specs.format_settings(base_settings | overrides)}"
        config = EvaluationConfig(
            attack, dataset, target, samples=samples, target_class=target_class, seed=seed or 0, device=device
        )
        (job,) = planning.plan_jobs(config)
        fit_cache.ensure_cache_writable(job, seed is not None)
        with build_progress() as progress:
            judge = judging.select_judge(None, job.dataset, job.device, has_generator=True)
            record = runner.Runner(output_directory, judge, seed is not None, None, progress).run(job)
        directory = run_directory.get_run_directory(output_directory, record.run_id)
        judge_name = judge.name if judge else None
        run_samples = RunSamples.load(directory, record, job.dataset, judge_name)
        return FinishedRun(job, directory, build_row(record, judge_name), run_samples)

    with rc_context(run_figures.STYLE):
        FIGURE_BUILDERS[number](run_attack).savefig(path)
    print(path)


if __name__ == "__main__":
    cli.main(app, "python -m bench.attacks.adaptive_gan.figures")
