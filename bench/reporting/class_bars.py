"""Plots a run's success by source class, where there are too many classes for a heatmap of their pairs."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from bench.reporting.labels import shorten_text
from bench.storage import arrays
from bench.storage.run_directory import RunDirectory

MAX_BAR_COUNT = 20
MAX_NAME_LENGTH = 24


def build_class_bars(run: RunDirectory, classes: Sequence[str]) -> Figure:
    """Return a bar for each of the source classes with the most successes, with their most frequent prediction."""
    labels, predictions, success = arrays.read_arrays(run.arrays_path, "labels", "predictions", "success")
    sources, image_counts = np.unique(labels, return_counts=True)
    success_counts = np.bincount(labels[success], minlength=len(classes))[sources]
    indices = np.lexsort((-image_counts, -success_counts))[:MAX_BAR_COUNT]
    names, descriptions = [], []
    for index in indices:
        names.append(shorten_text(classes[sources[index]], MAX_NAME_LENGTH))
        description = f"{success_counts[index]:,} of {image_counts[index]:,}"
        if success_counts[index]:
            prediction = int(np.bincount(predictions[success & (labels == sources[index])]).argmax())
            description += f", mostly to {shorten_text(classes[prediction], MAX_NAME_LENGTH)}"
        descriptions.append(description)
    figure = Figure(figsize=(8, 1.4 + 0.22 * len(indices)), layout="constrained")
    axes, positions = figure.subplots(), range(len(indices))
    axes.barh(positions, 100 * success_counts[indices] / image_counts[indices], tick_label=names)
    axes.secondary_yaxis("right").set_yticks(positions, descriptions)
    title = f"The {len(indices)} of {len(sources):,} source classes with the most successes"
    axes.set(title=title, xlabel="success, %", xlim=(0, 100), ylim=(len(indices), -1))
    return figure
