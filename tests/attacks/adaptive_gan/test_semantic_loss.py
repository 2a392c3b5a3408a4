"""The semantic loss, with the pixels as features, and the adaptive weight of the attack loss."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import normalize

from bench.attacks.adaptive_gan import attack_weight, semantic_loss
from bench.attacks.adaptive_gan.attack_weight import AttackWeight
from bench.attacks.adaptive_gan.semantic_loss import FeatureQueue, SemanticLoss, compute_grain

BATCH_SIZE = 12
LABELS = torch.arange(BATCH_SIZE) % 3
NO_GROUPS = torch.full_like(LABELS, -1)
PROTOTYPES = torch.rand(3, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def sample_images(labels):
    return PROTOTYPES[labels].lerp(torch.rand(len(labels), 3, 8, 8), 0.6)


def build_loss(diversity):
    real_labels = LABELS.repeat(10)
    return SemanticLoss(nn.Flatten(), sample_images(real_labels), real_labels, BATCH_SIZE, diversity)


def test_images_of_the_source_class_have_a_lower_loss():
    loss, step = build_loss(0), torch.tensor([0])
    correct, wrong = (
        loss.compute_loss(step, sample_images(labels), LABELS, NO_GROUPS) for labels in (LABELS, (LABELS + 1) % 3)
    )
    assert correct < wrong - 0.2


@pytest.mark.parametrize(
    ("diversity", "expected_penalty"), [(0, pytest.approx(0, abs=0.05)), (1, pytest.approx(0.8, abs=0.3))]
)
def test_repeating_a_recent_image_is_penalized_by_diversity(diversity, expected_penalty):
    loss, images = build_loss(diversity), sample_images(LABELS)
    loss.compute_loss(torch.tensor([0]), images, LABELS, NO_GROUPS)
    new, repeated = (
        loss.compute_loss(torch.tensor([1]), batch, LABELS, NO_GROUPS) for batch in (sample_images(LABELS), images)
    )
    assert float(repeated - new) == expected_penalty


def test_an_image_is_attracted_to_the_real_images_of_its_group():
    images, step = sample_images(LABELS), torch.tensor([0])
    loss = SemanticLoss(nn.Flatten(), images, LABELS, BATCH_SIZE, diversity=0, group_count=3)
    is_typical = (torch.cdist(normalize(images.flatten(1) - loss.mean), loss.real_features) < 1e-2).any(1)
    groups = NO_GROUPS.masked_scatter(is_typical, loss.real_groups)
    own, other = (loss.compute_loss(step, images, LABELS, batch_groups) for batch_groups in (groups, (groups + 1) % 3))
    assert own < other - 0.1


def test_a_uniform_image_has_a_finite_gradient():
    images = torch.ones(BATCH_SIZE, 3, 8, 8, requires_grad=True)
    build_loss(1).compute_loss(torch.tensor([0]), images, LABELS, NO_GROUPS).backward()
    assert images.grad.isfinite().all()


@given(st.integers(100, 600), st.integers(1, 8))
def test_queue_returns_the_most_recent_earlier_batches(batch_size, step_count):
    queue = FeatureQueue(batch_size, 1)
    for step in range(step_count):
        stored = queue.exchange_batch(torch.tensor([step]), torch.full([batch_size, 1], step + 1.0))
    assert semantic_loss.QUEUE_SIZE <= len(stored) < semantic_loss.QUEUE_SIZE + batch_size
    assert set(stored.flatten().tolist()) == {max(0, step_count - age - 1) for age in range(len(stored) // batch_size)}


@pytest.mark.parametrize(("row_weight", "column_weight", "response_index"), [(1, 1, 0), (1, 0, 1), (0, 1, 2)])
def test_grain_responds_to_each_one_pixel_pattern_and_not_to_a_ramp(row_weight, column_weight, response_index):
    rows, columns = torch.meshgrid(torch.arange(8), torch.arange(8), indexing="ij")
    coordinate = (row_weight * rows + column_weight * columns).expand(1, 3, 8, 8)
    assert compute_grain(coordinate % 2 / 1)[0, response_index] > 3
    assert compute_grain(coordinate / 14).max() < 0.01


def simulate_fit(success_rate, compute_success_rate, steps=2000):
    weight, factor = AttackWeight(success_rate, steps), torch.tensor(1.0)
    for step in torch.arange(steps)[:, None]:
        factor = weight.update_factor(step, compute_success_rate(factor))
    return float(factor)


@pytest.mark.parametrize("success_rate", [0.3, 0.8])
def test_attack_weight_converges_to_the_success_rate(success_rate):
    factor = simulate_fit(success_rate, lambda factor: factor / (1 + factor))
    assert factor / (1 + factor) == pytest.approx(success_rate, abs=0.01)


@pytest.mark.parametrize(("success_rate", "expected"), [(0, 1), (0.9, attack_weight.MAX_FACTOR)])
def test_attack_weight_is_fixed_or_bounded_if_nothing_succeeds(success_rate, expected):
    assert simulate_fit(success_rate, lambda _: torch.tensor(0.0), steps=300) == pytest.approx(expected)
