"""Tests that need a CUDA GPU. `test_mixed_precision.py` has those of the GPU code paths that run on a CPU."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from bench import Batch, kit
from bench.kit import cuda_graphs
from bench.kit.cuda_graphs import build_training_step
from bench.models.query_counter import QueryCounter
from bench.plugins import registry
from bench.training.optimizers import Muon, ScheduledOptimizer
from bench.utils import devices, weights
from bench.utils.seeding import use_seed

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
GPU = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def enable_gpu_tuning(monkeypatch):
    monkeypatch.setenv("BENCH_TUNE_GPU", "1")


@pytest.mark.parametrize("attack", ["fgsm", "bim", "bim:early_stop=false", "cw:steps=20,searches=3"])
@pytest.mark.parametrize("tuning", ["0", "1"])
def test_auto_selects_the_gpu_and_matches_the_cpu(run, monkeypatch, attack, tuning):
    monkeypatch.setenv("BENCH_TUNE_GPU", tuning)
    gpu, cpu = (run(attack, target="robust", samples=300, device=device) for device in ("auto", "cpu"))
    assert (gpu.device, gpu.violations, gpu.clean_error) == ("cuda:0", 0, cpu.clean_error)
    assert gpu.success_rate == pytest.approx(cpu.success_rate, abs=1)


def test_generator_matches_the_cpu(run):
    gpu, cpu = (run("adaptive-gan", target="robust", samples=1000, device=device) for device in ("cuda", "cpu"))
    assert gpu.valid_success_rate == pytest.approx(cpu.valid_success_rate, abs=5)


def test_bfloat16_pgd_matches_the_float32_success_rate(run, full_data):
    mixed_precision, full_precision = (
        run(f"pgd:early_stop={stop}", "cifar10", "robust", samples=5000) for stop in (True, False)
    )
    assert mixed_precision.success_rate >= full_precision.success_rate - 0.1
    assert mixed_precision.backward_passes < full_precision.backward_passes


def test_the_same_seed_gives_the_same_images(run, stored):
    first, second = (stored(run("pgd", target="robust", samples=700, out=out), out)["images"] for out in "ab")
    assert np.array_equal(first, second)


@pytest.mark.parametrize("early_stop", [True, False])
@pytest.mark.parametrize("synchronizes", [True, False])
def test_graphed_pgd_returns_the_eager_images_and_pass_counts(monkeypatch, early_stop, synchronizes):
    network = registry.load_plugin("targets", "robust", "mnist")().to(GPU)
    images, labels = registry.load_plugin("datasets", "mnist").load("test").to(GPU).take(slice(256))

    def model(images):
        return network(images * (images.max().item() >= 0) if synchronizes else images)

    def run_pgd():
        counter, batch = QueryCounter(GPU), Batch(images, labels, eps=0.3)
        with devices.use_full_precision(GPU):
            result = kit.run_pgd(counter.wrap_model(model), batch, steps=40, step_size=0.02, early_stop=early_stop)
        return result, counter.passes

    graphed = run_pgd()
    monkeypatch.setattr(cuda_graphs, "MIN_REPLAY_COUNT", 1000)
    torch.testing.assert_close(graphed, run_pgd(), atol=0, rtol=0)


def test_full_precision_overrides_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    matrix, images = torch.randn(256, 256, device=GPU), torch.randn(64, 64, 16, 16, device=GPU)
    with devices.use_full_precision(GPU):
        actual = matrix @ matrix, torch.conv2d(images, images[:, :, :3, :3])
    matrix, images = matrix.double(), images.double()
    expected = matrix @ matrix, torch.conv2d(images, images[:, :, :3, :3])
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0, check_dtype=False)


def train_network(wrap_step, synchronizes=False):
    with use_seed(GPU, 0):
        network = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8, bias=False)).to(GPU)
    adam = torch.optim.Adam(network[0].parameters(), 0.01, fused=True)
    optimizer, calls = ScheduledOptimizer(adam, Muon(network[2].parameters(), 0.01, 0.9)), []

    def step(inputs):
        calls.append(inputs.sum().item() if synchronizes else None)
        with torch.autocast("cuda", enabled=False):
            optimizer.step((network(inputs + torch.randn_like(inputs)) - inputs).square().mean())

    take_step = wrap_step(step, GPU)
    for step_index in range(30):
        with use_seed(GPU, step_index):
            optimizer.update_learning_rate((step_index + 0.5) / 30)
            take_step(torch.randn(32, 8, device=GPU))
    return network.state_dict(), len(calls)


def test_graphed_training_returns_the_eager_weights():
    (graphed, call_count), (eager, _) = train_network(build_training_step), train_network(lambda step, device: step)
    assert call_count == 4
    torch.testing.assert_close(graphed, eager, atol=1e-4, rtol=0)


def test_synchronizing_step_is_not_captured(caplog):
    assert train_network(build_training_step, synchronizes=True)[1] == 30
    assert "test_cuda.py" in caplog.text


def test_graphed_fit_counts_every_pass(run, full_data, caplog):
    row = run("adaptive-gan:steps=200,keeper=0,likeness=0,anchor=10", samples=300)
    assert row.fit_passes == 2 * 200 * 32
    assert row.success_rate > row.clean_error + 10
    assert "slower" not in caplog.text


def test_recipe_trains_on_the_gpu(command, full_data):
    outcome = command("train mnist/robust:epochs=0.5,steps=2")
    assert "slower" not in outcome.err
    assert weights.read_card(Path(outcome.out.strip()))["figures"]["test_accuracy"] > 90


def test_cpu_run_does_not_initialize_cuda():
    code = "bench.run('foolbox/pgd:steps=1', 'mnist', samples=9, device='cpu'); print(torch.cuda.is_initialized())"
    assert subprocess.check_output([sys.executable, "-c", f"import bench, torch; {code}"], text=True) == "False\n"


@pytest.mark.parametrize(
    "attack",
    [
        "fgsm",
        "triage",
        "square:queries=200",
        "lbfgs",
        "latent-search:steps=20",
        "pgd:steps=9",
        "cw:steps=9",
        "foolbox/cw:steps=9",
        "foolbox/ddn:steps=9",
    ],
)
def test_attack_passes_the_conformance_checks(command, attack):
    outcome = command("check --device cuda", attack)
    assert outcome.status == 0, outcome.out
