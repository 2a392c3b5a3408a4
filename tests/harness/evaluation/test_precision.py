"""Scoring is in IEEE float32, whichever of torch's two precision interfaces a model file uses."""

import pytest

SCRIPT = """
from operator import attrgetter
import torch
import bench
from bench.utils.devices import FP32_BACKENDS
from bench.targets.classifiers.bundled import mnist_standard

def get_precisions():
    return tuple(attrgetter(name)(torch.backends).fp32_precision for name in FP32_BACKENDS)

{statement}
before, observed, model = get_precisions(), set(), mnist_standard()
model.register_forward_hook(lambda *arguments: observed.update(get_precisions()))
bench.run("fgsm", "mnist", model, samples=5, device="cpu")
print(observed, get_precisions() == before)
"""


@pytest.mark.parametrize(
    "statement",
    [
        "torch.set_float32_matmul_precision('medium')",
        "torch.backends.cudnn.conv.fp32_precision = 'ieee'; torch.backends.mkldnn.conv.fp32_precision = 'bf16'",
    ],
)
def test_run_uses_ieee_float32_and_restores_caller_precision(start_script, statement):
    outcome = start_script(SCRIPT.format(statement=statement)).wait()
    assert (outcome.status, outcome.out) == (0, "{'ieee'} True\n"), outcome.err
