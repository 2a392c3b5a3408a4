"""The public names of the package, and the options that the command line and `bench.run` share."""

import inspect
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import bench

RELEASED_POSITIONAL_DEFAULTS = {"attack": (), "dataset": "", "target": "robust"}
RELEASED_KEYWORD_DEFAULTS = {"seed": 0, "device": "auto", "out": "results", "refit": False} | dict.fromkeys(
    [
        "suite",
        "samples",
        "eps",
        "norm",
        "targeted",
        "target_class",
        "max_passes",
        "workers",
        "scheduler",
        "csv",
        "judge",
    ]
)


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)


@pytest.mark.parametrize("name", ["training.load_trained", "kit.project", "diversity.Reference"])
def test_documented_names_load_after_bare_import(name):
    run_python(f"import bench, sys; assert 'torch' not in sys.modules; bench.{name}")


def test_run_signature_has_released_parameters():
    parameters = inspect.signature(bench.run).parameters.values()
    positional = [(item.name, item.default) for item in parameters if item.kind is item.POSITIONAL_OR_KEYWORD]
    assert positional == list(RELEASED_POSITIONAL_DEFAULTS.items())
    assert {
        item.name: item.default for item in parameters if item.kind is item.KEYWORD_ONLY
    } == RELEASED_KEYWORD_DEFAULTS | {"rerun": False} | dict.fromkeys(
        ["batch_size", "class_map", "eot", "image_size", "name"]
    )


def test_command_has_option_for_each_parameter(command):
    words = command("run --help").out.split()
    assert {f"--{name.replace('_', '-')}" for name in inspect.signature(bench.run).parameters} <= set(words)


def test_run_converts_numpy_and_torch_values():
    options = {"samples": np.int64(3), "seed": np.int32(1), "targeted": np.True_, "target_class": np.int64(4)}
    rows = bench.run("fgsm", "mnist", eps=np.array([0.1, 0.2]), device=torch.device("cpu"), out=Path("a"), **options)
    assert (list(rows.eps), list(rows.samples), list(rows.target_class)) == ([0.1, 0.2], [3, 3], ["4", "4"])


def test_run_rejects_wrong_type_and_unknown_keyword():
    with pytest.raises(bench.UsageError, match=r"^samples must be a valid integer, got 2\.5$"):
        bench.run("fgsm", "mnist", samples=2.5)
    with pytest.raises(TypeError, match="sample"):
        bench.run("fgsm", "mnist", sample=2)


def test_api_logs_warnings_but_no_info_by_default(start_script):
    outcome = start_script(
        "import bench, torch\n"
        "from bench.targets.classifiers.bundled import mnist_standard\n"
        "model = torch.nn.Sequential(mnist_standard(), torch.nn.Softmax(1))\n"
        "for _ in range(2): bench.run('fgsm', 'mnist', model, samples=2)"
    ).wait()
    assert outcome.status == 0, outcome.err
    assert "returns probabilities" in outcome.err
    assert "reusing" not in outcome.err


@pytest.mark.parametrize("name", ["clean_images", "epsilon", "fitted_state"])
def test_non_optional_members_of_unrestricted_batch_raise(name):
    batch = bench.Batch(None, torch.arange(2), norm="unrestricted")
    assert (batch.images, batch.eps, batch.state, batch.is_unrestricted) == (None, None, None, True)
    with pytest.raises(bench.BenchError, match="is None"):
        getattr(batch, name)
