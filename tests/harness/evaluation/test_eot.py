"""A randomized target is rejected without `--eot`, and has its expected success rate with it."""

import itertools
import json
import random
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import bench
from bench.analysis.statistics import compute_expected_interval, compute_wilson_interval
from bench.evaluation.conformance import build_linear_model
from bench.models import loading, randomness
from bench.targets.datasets.mnist import MNIST
from bench.utils.errors import BenchError, UsageError

CPU = torch.device("cpu")
get_linear_model = cache(lambda: build_linear_model(MNIST))


class Preprocessed(nn.Module):
    def __init__(self, transform, logit_scale=1):
        super().__init__()
        self.transform, self.logit_scale, self.network = transform, logit_scale, get_linear_model()

    def forward(self, images):
        return self.network(self.transform(images)) * self.logit_scale


def add_noise(images):
    return images + 0.3 * torch.randn_like(images)


def build_random_shift(sample_uniform, probability=0.25):
    return Preprocessed(lambda images: images.roll(3, 3) if sample_uniform() < probability else images)


@dataclass(frozen=True)
class FittedAttack(bench.Attack):
    def fit(self, model, context):
        model(torch.zeros(5, *MNIST.shape))
        return {"offset": torch.zeros(1)}

    def run(self, model, batch):
        return batch.images


@pytest.mark.parametrize(
    "build_model",
    [
        lambda: Preprocessed(add_noise),
        lambda: Preprocessed(add_noise, logit_scale=1e-6),
        lambda: build_random_shift(lambda: torch.rand(())),
        lambda: build_random_shift(lambda: np.random.rand(), probability=0.01),
        lambda: build_random_shift(lambda: random.random(), probability=0.01),
        lambda: build_random_shift(random.Random(0).random),
        lambda: build_random_shift(np.random.default_rng(0).random),
        lambda: build_random_shift(itertools.cycle([1, 1, 1, 0]).__next__),
    ],
)
def test_randomized_model_needs_eot(build_model):
    with pytest.raises(UsageError, match="pass --eot N"):
        loading.load_target(build_model(), MNIST, CPU)
    first, second = (loading.load_target(build_model(), MNIST, CPU, eot=2) for _ in range(2))
    assert first.digest == second.digest


@pytest.mark.parametrize(
    "transform",
    [nn.Dropout(0.5), lambda images: images + 0 * torch.rand_like(images), lambda images: (random.random(), images)[1]],
)
def test_deterministic_model_is_accepted(transform):
    target = loading.load_target(Preprocessed(transform), MNIST, CPU)
    assert torch.equal(target.model(target.sample_inputs), get_linear_model()(target.sample_inputs))


def test_average_has_mean_logits_and_gradient():
    scales = itertools.count(1)
    images = torch.ones(2, 3, requires_grad=True)
    logits = randomness.average_passes(lambda inputs: inputs * next(scales), 3)(images)
    logits.sum().backward()
    assert logits.unique().tolist() == images.grad.unique().tolist() == [2]


def test_eot_counts_every_pass_and_changes_run_id(run):
    single, averaged = (run("fgsm", target=Preprocessed(add_noise), eot=eot) for eot in (1, 3))
    assert (averaged.eot, averaged.forward_passes, averaged.backward_passes) == (3, 120, 120)
    assert (single.eot, single.forward_passes, single.backward_passes) == (1, 40, 40)
    assert single.run_id != averaged.run_id


def test_eot_applies_to_fit_and_its_key(run):
    assert [run(FittedAttack(), target=Preprocessed(add_noise), eot=eot).fit_passes for eot in (2, 3)] == [10, 15]


def test_max_passes_counts_averaged_passes(run):
    row = run("pgd:steps=50,step_size=0.02", target=Preprocessed(add_noise), eot=4, max_passes=40, eps=0.05)
    assert 0 < row.forward_passes + row.backward_passes <= 40 * row.samples
    assert row.success_rate > row.clean_error + 10
    with pytest.raises(UsageError, match=r"max-passes must be >= 8"):
        run("pgd", eot=4, max_passes=7)


def test_rates_are_expected_values(run, stored):
    row = run("fgsm", target=build_random_shift(lambda: torch.rand(())), samples=200, eot=4, eps=0.02)
    arrays = stored(row)

    def compute_expected_error(images):
        plain, shifted = (get_linear_model()(images.roll(shift, 3)).argmax(1).numpy() for shift in (0, 3))
        return 75 * (plain != arrays["labels"]).mean() + 25 * (shifted != arrays["labels"]).mean()

    expected = compute_expected_error(torch.from_numpy(arrays["images"]))
    assert row.ci_low < expected < row.ci_high
    assert row.success_rate == pytest.approx(expected, abs=3)
    assert row.clean_error == pytest.approx(compute_expected_error(MNIST.load("test").take(slice(200))[0]), abs=3)
    assert 100 * arrays["success"].mean() == pytest.approx(row.success_rate, abs=3)


@pytest.mark.parametrize("attack", ["pgd:steps=30,step_size=0.01", "triage:budget=60"])
def test_attack_does_not_stop_at_decision_boundary(run, attack):
    assert run(attack, target=Preprocessed(add_noise), eot=2, eps=0.3).success_rate > 99


def test_interval_includes_noise_of_draws():
    assert compute_expected_interval([5000] * 64, 10_000) == pytest.approx(compute_wilson_interval(5000, 10_000))
    # The standard error of 64 draws that are 0 or 100% is 6.3 points, whatever the number of images.
    assert compute_expected_interval([0, 10_000] * 32, 10_000) == pytest.approx((37.6, 62.4), abs=0.1)


def test_minimum_distance_attack_is_rescored_at_smaller_eps():
    model = Preprocessed(add_noise)
    rows = bench.run("cw:steps=20,searches=2", "mnist", model, samples=20, eps=[0.01, 20], eot=2)
    assert rows.success_rate[0] == pytest.approx(rows.clean_error[0], abs=3)
    assert rows.success_rate[1] > rows.success_rate[0] + 20
    assert bench.verify(rows.run_id[0], target=model).success_rate[0] == rows.success_rate[0]


def test_suite_sets_eot(run):
    Path("suite.toml").write_text('attack = "fgsm"\neot = 2\n')
    assert run(None, target=Preprocessed(add_noise), suite="suite.toml").eot == 2
    with pytest.raises(UsageError, match="pass --eot N"):
        run("noise", target=Preprocessed(add_noise), suite="suite.toml")


def test_verify_uses_fresh_draws(run, stored):
    generator = np.random.default_rng(0)
    model = Preprocessed(lambda images: images + torch.from_numpy(generator.normal(0, 0.3, images.shape)).float())
    row = run("fgsm", target=model, eot=2, eps=0.05)
    assert bench.verify(row.run_id, target=model).success_rate[0] == row.success_rate

    directory = Path("results/runs") / row.run_id
    np.savez(directory / "examples.npz", **stored(row) | {"images": MNIST.load("test").take(slice(40))[0]})
    with pytest.raises(BenchError, match="do not match its images"):
        bench.verify(row.run_id, target=model)

    record = json.loads((directory / "record.json").read_text())
    (directory / "record.json").write_text(json.dumps(record | {"draw_successes": [40] * 64}))
    with pytest.raises(BenchError, match="the counts in"):
        bench.verify(row.run_id, target=model)
