"""Triage respects its budget, outperforms PGD at equal cost, and handles masked gradients."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from bench import Batch, kit
from bench.attacks.triage.attack import Triage
from bench.attacks.triage.state import SearchState
from bench.attacks.triage.steps import ROUGH_RULE
from bench.models.query_counter import QueryCounter
from bench.targets.classifiers.bundled import mnist_standard


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.02), ("l2", 0.02), ("l1", 0.1), ("l0", 1)])
@settings(max_examples=6)
@given(st.integers(10, 300), st.integers(1, 40), st.sampled_from([2, 10, 1000]), st.sampled_from([1, 3]), st.booleans())
def test_triage_respects_its_budget_and_threat_model(norm, eps, budget, image_count, class_count, channels, targeted):
    model = nn.Sequential(nn.Flatten(), nn.Linear(channels * 48, class_count)).requires_grad_(False)
    images = torch.rand(image_count, channels, 6, 8)
    labels, counter = model(images).argmax(1), QueryCounter(torch.device("cpu"))
    batch = Batch(images, labels, (labels + 1) % class_count if targeted else None, eps, norm)
    result = Triage(budget).run(counter.wrap_model(model), batch)
    assert counter.passes.sum() <= budget * image_count
    assert kit.compute_distance(result, images, norm).max() <= eps + 1e-5
    assert 0 <= result.min() <= result.max() <= 1
    assert (kit.compute_margin(model(result), batch) >= kit.compute_margin(model(images), batch) - 1e-5).all()


def test_triage_outperforms_pgd_with_fewer_passes(run):
    triage, pgd = (run(attack, target="robust", samples=250) for attack in ("triage:budget=150", "pgd"))
    assert triage.forward_passes + triage.backward_passes < pgd.forward_passes + pgd.backward_passes
    assert triage.success_rate > pgd.success_rate


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.03), ("l2", 0.2), ("l1", 0.8), ("l0", 1)])
def test_triage_finds_every_adversarial_example_of_a_linear_model(norm, eps):
    model, images = nn.Sequential(nn.Flatten(), nn.Linear(64, 10)).requires_grad_(False), torch.rand(60, 1, 8, 8)
    batch, weight = Batch(images, model(images).argmax(1), eps=eps, norm=norm), model[1].weight
    optima = [kit.maximize_linear((row - weight[batch.labels]).view_as(images), batch) for row in weight]
    exact_margins = torch.stack([kit.evaluate_margin(model, optimum, batch) for optimum in optima]).amax(0)
    margins = kit.evaluate_margin(model, Triage().run(model, batch), batch)
    assert 0 < (exact_margins > 0.005).sum() < len(images)
    assert (margins[exact_margins > 0.005] > 0).all()


def test_triage_finds_an_unlikely_class_behind_an_inactive_relu():
    """Class 9 has the lowest clean logit, and a gradient only near the image of class 9 in the batch."""
    pattern = torch.randn(1, 1, 8, 8).sign()
    images = torch.cat([torch.full((20, 1, 8, 8), 0.5), 0.5 + 0.4 * pattern])

    def model(inputs):
        activation = (((inputs - 0.5) * pattern).mean((1, 2, 3)) - 0.07).relu()
        return -torch.arange(10.0) + 400 * activation[:, None] * (torch.arange(10) == 9)

    batch = Batch(images, model(images).argmax(1), eps=0.1)
    assert (model(Triage().run(model, batch))[:20].argmax(1) == 9).all()


def test_default_budget_is_not_spent_on_a_few_robust_images():
    images, counter = torch.full((50, 1, 4, 4), 0.51), QueryCounter(torch.device("cpu"))
    images[0] = 0.9

    def model(inputs):
        return (inputs.mean((1, 2, 3))[:, None] - 0.5) * torch.tensor([1.0, -1.0])

    result = Triage().run(counter.wrap_model(model), Batch(images, torch.zeros(50, dtype=torch.long), eps=0.1))
    assert model(result).argmax(1).tolist() == [0] + [1] * 49
    assert counter.passes.sum() <= 3 * 440 + 49 * 5


def test_smoothing_gives_a_pixel_without_gradient_the_sign_of_its_neighbors():
    images, gradient = torch.full((1, 1, 5, 5), 0.5), torch.zeros(1, 1, 5, 5)
    gradient[0, 0, 1, 1], gradient[0, 0, 2, 2] = 1, -0.1
    expected = torch.zeros(5, 5)
    expected[1:4, 1:4] = -1
    expected[:3, :3] = 1
    expected[2, 2] = -1
    rule, batch = replace(ROUGH_RULE, noise=0), Batch(images, torch.zeros(1, dtype=torch.long), eps=0.1)
    iterate = rule.advance(rule.start(images, torch.ones(1)), gradient, batch, 0, 10)
    torch.testing.assert_close((iterate.images - images)[0, 0], 0.1 * expected)


@pytest.fixture
def rough_rule(monkeypatch):
    monkeypatch.setattr("bench.attacks.triage.attack._select_rule", lambda state: ROUGH_RULE)


def compute_bowl_logits(images):
    """Return logits whose margin for class 0 has its maximum, -0.01, at a checkerboard within 0.05 of gray."""
    optimum = 0.5 + 0.05 * (-1) ** (torch.arange(8)[:, None] + torch.arange(8))
    distances = (images - optimum).abs().mean((1, 2, 3))
    return torch.stack([distances + 0.01, torch.zeros_like(distances)], 1)


@pytest.fixture
def gray_batch():
    return Batch(torch.full((20, 1, 8, 8), 0.5), torch.zeros(20, dtype=torch.long), eps=0.1)


@pytest.mark.parametrize("budget", [10, 60, 100, 440])
def test_rough_rule_respects_the_budget(rough_rule, gray_batch, budget):
    counter = QueryCounter(torch.device("cpu"))
    Triage(budget).run(counter.wrap_model(compute_bowl_logits), gray_batch)
    assert counter.passes.sum() <= budget * len(gray_batch)


def test_final_ascent_converges_where_the_rough_rule_does_not(rough_rule, gray_batch):
    margins = kit.evaluate_margin(compute_bowl_logits, Triage().run(compute_bowl_logits, gray_batch), gray_batch)
    final_error, rough_error = -0.01 - margins.topk(2).values
    assert final_error < rough_error / 4


@pytest.mark.parametrize("succeeds", [False, True])
def test_queries_back_off_unless_they_succeed(rough_rule, gray_batch, monkeypatch, succeeds):
    round_numbers = []

    def run_queries(state, indices, query_count, starts=None):
        if starts is not None:  # The masking probe.
            return 0.0
        round_numbers.append(int(state.arm_efforts.sum()) // 32)
        state.query_success_count += succeeds
        return 1.0

    monkeypatch.setattr(SearchState, "run_queries", run_queries)
    Triage(1000).run(compute_bowl_logits, gray_batch)
    assert round_numbers[:4] == ([1, 2, 3, 4] if succeeds else [1, 3, 7, 15])


class Rounding(nn.Module):
    def forward(self, images):
        return torch.from_numpy((images.detach().numpy() * 8).round() / 8)


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.3), ("l2", 6), ("l1", 30), ("l0", 30)])
def test_triage_uses_queries_when_gradients_are_masked(run, norm, eps):
    row = run("triage:budget=1500", target=nn.Sequential(Rounding(), mnist_standard()), samples=10, norm=norm, eps=eps)
    assert row.success_rate >= 50
    assert row.backward_passes <= 10 * 10


@pytest.mark.parametrize(
    ("budget", "max_passes", "is_masked", "pass_range"),
    [
        (None, None, True, (441, 740)),
        (440, None, True, (0, 440)),
        (None, 600, True, (441, 600)),
        (None, None, False, (0, 440)),
    ],
)
def test_only_masking_extends_the_default_budget(caplog, monkeypatch, budget, max_passes, is_masked, pass_range):
    monkeypatch.setattr("bench.attacks.triage.attack.EXTENSION_QUERIES", 300)
    linear = nn.Sequential(nn.Flatten(), nn.Linear(64, 10)).requires_grad_(False)
    images, counter = torch.rand(20, 1, 8, 8), QueryCounter(torch.device("cpu"))

    def model(inputs):
        return linear(2 * inputs.detach() - inputs if is_masked else inputs)  # The masked gradient has the wrong sign.

    batch = Batch(images, linear(images).argmax(1), eps=0.02, max_passes=max_passes)
    Triage(budget).run(counter.wrap_model(model), batch)
    assert pass_range[0] <= counter.passes.sum() / len(images) <= pass_range[1]
    assert ("exceeds its default budget" in caplog.text) == (pass_range[0] > 440)
