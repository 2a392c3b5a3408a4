"""The GPU code paths, run on the CPU."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch._subclasses import FakeTensorMode

from bench import Batch, kit
from bench.attacks.lbfgs import LBFGS
from bench.attacks.penalty_search import BestAdversarials
from bench.attacks.square import search_squares
from bench.attacks.triage.steps import ROUGH_RULE
from bench.models import acceleration
from bench.utils import devices

CPU = torch.device("cpu")


@pytest.fixture
def bfloat16(monkeypatch):
    monkeypatch.setattr(devices, "has_bfloat16", lambda device: True)


class BiasedLinear(nn.Module):
    """A linear model that adds `bfloat16_bias` to the logit of class 1 in bfloat16."""

    def __init__(self, bfloat16_bias=0.0):
        super().__init__()
        self.layer, self.bfloat16_bias = nn.Linear(784, 10).requires_grad_(False), bfloat16_bias

    def forward(self, images):
        logits = self.layer(images.flatten(1))
        return logits + self.bfloat16_bias * (logits.dtype == torch.bfloat16) * (torch.arange(10) == 1)


def run_targeted_pgd(model, eps, **options):
    """Return a mask of the images that reach class 1."""
    images = torch.rand(64, 1, 28, 28, generator=torch.Generator().manual_seed(1))
    batch = Batch(images, model(images).argmax(1), torch.ones(64, dtype=torch.long), eps=eps)
    adversarial_images = kit.run_pgd(model, batch, steps=10, step_size=eps / 8, loss="cw", **options)
    assert kit.compute_distance(adversarial_images, images, "linf").max() <= eps + 1e-6
    return model(adversarial_images).argmax(1) == 1


def test_bfloat16_pgd_matches_the_float32_success_count(bfloat16):
    model = BiasedLinear()
    mixed_precision, full_precision = run_targeted_pgd(model, 0.03, early_stop=True), run_targeted_pgd(model, 0.03)
    assert 0 < full_precision.sum() < 64
    assert mixed_precision.sum() >= full_precision.sum() - 1


def test_early_stop_rejects_a_success_that_float32_does_not_confirm(bfloat16):
    assert run_targeted_pgd(BiasedLinear(bfloat16_bias=5), 0.2, early_stop=True).all()


@pytest.mark.parametrize(("bfloat16_bias", "dtype"), [(0, torch.bfloat16), (5, torch.float32)])
def test_search_uses_float32_if_bfloat16_changes_the_logits(bfloat16, bfloat16_bias, dtype):
    model, sample_inputs = nn.Sequential(BiasedLinear(bfloat16_bias), nn.Linear(10, 10)), torch.rand(4, 1, 28, 28)
    with torch.no_grad():
        search_model = acceleration.accelerate_model("model", model, sample_inputs, model(sample_inputs))
    with devices.use_mixed_precision(CPU):
        assert search_model(torch.rand(2, 1, 28, 28)).dtype == dtype


@given(st.integers(1, 3000))
def test_padding_changes_no_output_and_adds_at_most_a_quarter(image_count):
    sizes, images = [], torch.rand(image_count, 1, 1, 1)

    def model(inputs):
        sizes.append(len(inputs))
        return inputs * 2

    assert torch.equal(acceleration._wrap_with_padding(model)(images), images * 2)
    assert sizes[0] % 32 == 0
    assert sizes[0] <= max(image_count + 31, 1.25 * image_count)


@given(st.integers(1, 300), st.integers(0, 200))
def test_out_of_memory_splits_the_batch_and_skips_no_image(image_count, max_batch_size):
    def model(images):
        if len(images) > max_batch_size:
            raise torch.OutOfMemoryError
        return images.flatten(1) * 3

    images = torch.rand(image_count, 1, 1, 2)
    batch = Batch(images, torch.zeros(image_count, dtype=torch.long))
    if max_batch_size == 0:
        with pytest.raises(torch.OutOfMemoryError):
            kit.predict_in_chunks(model, images)
        return
    logits, gradient = kit.compute_loss_gradient(model, images, batch, kit.compute_margin)
    assert torch.equal(logits, kit.predict_in_chunks(model, images))
    assert torch.equal(gradient, torch.tensor([-3.0, 3.0]).expand_as(images))


def test_parallel_restarts_match_sequential_restarts(monkeypatch):
    model, images = BiasedLinear(), torch.rand(64, 1, 28, 28)
    batch = Batch(images, model(images).argmax(1), eps=0.02)

    def compute_success_mask():
        torch.manual_seed(0)
        adversarial_images = kit.run_pgd(model, batch, steps=1, step_size=0.001, restarts=6)
        return model(adversarial_images).argmax(1) != batch.labels

    sequential = compute_success_mask()
    monkeypatch.setattr(devices, "get_min_batch_size", lambda device: 2000)
    assert torch.equal(compute_success_mask(), sequential)
    assert 0 < sequential.sum() < 64


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("search", ["pgd", "ascent", "squares", "lbfgs"])
def test_steps_neither_synchronize_nor_use_cpu_tensors(search, norm):
    """A fake tensor has a device but no values, so a read or a CPU operand raises."""
    with FakeTensorMode(), torch.device("meta"):
        model, images = nn.Sequential(nn.Flatten(), nn.Linear(784, 10)), torch.rand(8, 1, 28, 28)
        batch, ones = Batch(images, torch.zeros(8, dtype=torch.long), eps=0.1, norm=norm), torch.ones(8)
    with images.fake_mode:
        best_adversarials = BestAdversarials(batch, 0.0, images, ones)
        adversarial_images = {
            "pgd": lambda: kit.run_pgd(model, batch, steps=2, step_size=0.1, restarts=1),
            "ascent": lambda: ROUGH_RULE.advance(ROUGH_RULE.start(images, ones), images, batch, 0, 2).images,
            "squares": lambda: search_squares(model, batch, images, ones, ones.expand(2, -1))[0],
            "lbfgs": lambda: LBFGS(steps=3).run_search(model, best_adversarials, ones, ones),
        }[search]()
    assert (adversarial_images.device, len(adversarial_images)) == (images.device, 8)


def test_compiled_target_gives_the_same_success_rate_and_pass_count(run, monkeypatch):
    eager, torch_compile, graphs = run("pgd:steps=4", eps=0.15), torch.compile, []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setenv("BENCH_COMPILE", "1")
    monkeypatch.setattr(torch, "compile", lambda model, **options: torch_compile(model, backend=backend, **options))
    compiled = run("pgd:steps=4", eps=0.15, out="compiled")
    assert graphs
    assert (compiled.success_rate, compiled.backward_passes) == (eager.success_rate, eager.backward_passes)
