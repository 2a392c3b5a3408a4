"""The size of a run's figures does not grow with the number of classes."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from bench.reporting.class_bars import build_class_bars
from bench.reporting.run_figures import RunSamples, build_source_grid
from bench.storage import arrays
from bench.storage.run_directory import RunDirectory


@pytest.mark.parametrize(("class_count", "expected_count"), [(2, 20), (1000, 40)])
def test_source_grid_is_filled(class_count, expected_count):
    labels = np.arange(100) % class_count
    outcomes = dict.fromkeys(arrays.OUTCOME_NAMES, np.zeros(100, int)) | {"labels": labels}
    samples = RunSamples(tuple(map(str, range(class_count))), np.zeros((100, 1, 2, 2)), **outcomes, accepted=None)
    figure = build_source_grid(samples, SimpleNamespace(goal="targeted", target_class=None))
    assert [len(axes.images) for axes in figure.axes] == [1] * expected_count


def test_class_bars_start_with_the_class_with_the_most_successes():
    labels, predictions = np.array([*range(1000), 700, 700, 700]), np.array([*range(1000), 5, 9, 9])
    run = RunDirectory(Path())
    arrays.write_arrays(
        run.arrays_path, {"labels": labels, "predictions": predictions, "success": labels != predictions}
    )
    (axes,) = build_class_bars(run, [f"c{label}" for label in range(1000)]).axes
    assert [bar.get_width() for bar in axes.patches] == [75] + [0] * 19
    assert axes.get_yticklabels()[0].get_text() == "c700"
    assert axes.child_axes[0].get_yticklabels()[0].get_text() == "3 of 4, mostly to c9"
