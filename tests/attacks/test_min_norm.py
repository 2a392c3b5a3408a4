"""`min-norm` on linear models, whose nearest adversarial images are known exactly."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from bench import Batch, kit
from bench.attacks.min_norm.attack import MinNorm
from bench.core.attack import NORMS
from bench.kit import batching, sparse
from bench.models.query_counter import QueryCounter


def build_problem(norm, class_count=5, image_count=8):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(108, class_count)).requires_grad_(False)
    model[1].weight.normal_()
    images = (torch.rand(image_count, 3, 6, 6) * 1.4 - 0.2).clamp(0, 1)
    return model, Batch(images, model(images).argmax(1), eps=1, norm=norm)


def compute_exact_distances(model, batch):
    """Bisect along the path of the points that raise one class's logit most, for every image and class."""
    weight = model[1].weight.view(-1, 3, 6, 6)
    gradients = (weight - weight[batch.labels, None]).flatten(0, 1)
    pairs = batch[torch.arange(len(batch)).repeat_interleave(len(weight))]

    def compute_points(lengths):
        if batch.norm in ("l1", "l0"):
            maximize = sparse.maximize_linear_l1 if batch.norm == "l1" else sparse.maximize_linear_l0
            return maximize(gradients, pairs.images, lengths)
        directions = gradients.sign() if batch.norm == "linf" else gradients
        return (pairs.images + kit.expand_per_image(lengths) * directions).clamp(0, 1)

    def is_adversarial(lengths):
        return model(compute_points(lengths)).argmax(1) != pairs.labels

    lengths = torch.full([len(pairs)], 64.0)
    for exponent in range(5, -16, -1):
        lengths -= 2**exponent * is_adversarial(lengths - 2**exponent)
    distances = kit.compute_distance(compute_points(lengths), pairs.images, batch.norm)
    return distances.where(is_adversarial(lengths), torch.inf).view(len(batch), -1).amin(1)


@pytest.mark.parametrize("norm", NORMS)
def test_distances_are_within_one_percent_of_exact(norm):
    model, batch = build_problem(norm)
    images = MinNorm(passes=700).run(model, batch)
    assert (kit.evaluate_margin(model, images, batch) > 0).all()
    ratios = kit.compute_distance(images, batch.images, norm) / compute_exact_distances(model, batch)
    assert ratios.min() > 0.995
    assert ratios.max() < 1.01


@pytest.mark.parametrize("norm", NORMS)
def test_targeted_attack_reaches_every_target_with_the_required_margin(norm):
    model, batch = build_problem(norm)
    targets = (batch.labels + 1) % 5
    images = MinNorm(passes=200).run(model, Batch(batch.images, batch.labels, targets, 1, norm, required_margin=2))
    assert (kit.evaluate_margin(model, images, Batch(None, batch.labels, targets)) >= 2).all()


@settings(max_examples=8)
@given(st.integers(2, 400), st.sampled_from([None, 2, 5000]), st.sampled_from([2, 3, 10]), st.integers(1, 3))
def test_passes_stay_within_both_limits(max_passes, passes, class_count, image_count):
    model, batch = build_problem("linf", class_count, image_count)
    counter = QueryCounter(torch.device("cpu"))
    MinNorm(passes).run(counter.wrap_model(model), Batch(batch.images, batch.labels, eps=1, max_passes=max_passes))
    assert counter.passes.sum() <= min(max_passes, passes or max_passes) * image_count


def test_converged_and_misclassified_images_stop_early():
    model, batch = build_problem("l2")
    batch.labels[:4] = (batch.labels[:4] + 1) % 5
    counter = QueryCounter(torch.device("cpu"))
    images = MinNorm().run(counter.wrap_model(model), batch)
    assert torch.equal(images[:4], batch.images[:4])
    assert counter.passes.sum() < 4 * 850


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("factor", [0, torch.nan])
def test_failure_without_a_gradient_returns_the_clean_images(norm, factor):
    _, batch = build_problem(norm, image_count=2)
    batch.labels.zero_()

    def model(images):
        if images.requires_grad:
            images.register_hook(lambda gradient: gradient * factor)
        assert images.isfinite().all()
        return batching.attach_zero_gradient(torch.eye(5)[[0] * len(images)], images)

    assert torch.equal(MinNorm(passes=130).run(model, batch), batch.images)


def test_invalid_passes_is_a_usage_error(command):
    outcome = command("run --attack min-norm:passes=1 --dataset mnist --samples 2")
    assert outcome.status == 2
    assert "passes must be" in outcome.err


def test_conformance_check_passes(command):
    outcome = command("check min-norm:passes=30")
    assert outcome.status == 0, outcome.out
