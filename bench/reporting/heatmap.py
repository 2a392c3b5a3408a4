"""Plots a run's success and judged success for each pair of source class and target or predicted class."""

import numpy as np
from matplotlib.figure import Figure

from bench.analysis import class_pairs
from bench.core.dataset import Dataset
from bench.storage import arrays
from bench.storage.records import Record
from bench.storage.run_directory import RunDirectory


def build_heatmap(run: RunDirectory, record: Record, dataset: Dataset, judge: str | None) -> Figure:
    """Return a heatmap of the success rates and, if `judge` is set, one of the successes that it accepts."""
    class_count = len(dataset.classes)
    counts = {"Success, %": class_pairs.count_successes(run, class_count)}
    if judge:
        (accepted,) = arrays.read_arrays(run.get_judge_result_path(record.verdicts[judge].digest), "accepted")
        counts[f"Success that the judge {judge} accepts, %"] = class_pairs.count_successes(run, class_count, accepted)
    attempts = np.ma.masked_equal(class_pairs.count_attempts(run, class_count), 0)
    figure = Figure(figsize=(5.2 * len(counts), 5.9), layout="constrained")
    for axes, (title, successes) in zip(figure.subplots(1, len(counts), squeeze=False)[0], counts.items(), strict=True):
        rates = 100 * np.array(successes) / attempts
        axes.imshow(rates, cmap="viridis", vmin=0, vmax=100)
        for (row, column), rate in np.ma.ndenumerate(rates):  # type: ignore[no-untyped-call, unused-ignore]
            axes.text(column, row, f"{rate:.0f}", ha="center", va="center", color="black" if rate > 55 else "white")
        axes.set(
            title=title, xlabel="target class" if record.goal == "targeted" else "predicted class", ylabel="source"
        )
        rotation = 60 if max(map(len, dataset.classes)) > 2 else 0
        axes.set_xticks(range(class_count), dataset.classes, rotation=rotation)
        axes.set_yticks(range(class_count), dataset.classes)
    return figure
