"""The judges accept real images, and reject most images that only a classifier assigns to a class."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import bench
from bench import diversity, kit
from bench.plugins import registry
from bench.targets.judges import hard_negatives, networks
from bench.training.convnet import build_convnet
from bench.training.optimizers import ScheduledOptimizer
from bench.utils import weights

DATASETS = ["mnist", "cifar10"]
WEIGHTS_DIRECTORY = Path(__file__).parents[3] / "targets/weights"


def load_test_images(dataset, count=None):
    return registry.load_plugin("datasets", dataset).load("test").take(slice(count))


def compute_acceptance_rate(judge, images, labels):
    return int((kit.predict_in_chunks(judge, images) == labels).sum()) / len(labels)


def sample_other_labels(labels):
    return (labels + torch.randint_like(labels, 1, 10)) % 10


@pytest.mark.parametrize(("dataset", "min_acceptance_rate"), [("mnist", 0.95), ("cifar10", 0.70)])
def test_panel_matches_its_cards_accepts_real_images_and_rejects_outliers(full_data, dataset, min_acceptance_rate):
    panel = registry.load_plugin("judges", "panel", dataset)()
    images, labels = load_test_images(dataset)
    member_logits = {member: [] for member in panel.judges}
    for member in panel.judges:
        member.register_forward_hook(lambda module, inputs, logits: member_logits[module].append(logits))
    predictions = kit.predict_in_chunks(panel, images)
    for name, chunks in zip(networks.MEMBERS[dataset], member_logits.values(), strict=True):
        card = weights.read_card(WEIGHTS_DIRECTORY / f"{dataset}-judge-{name}.json")
        accuracy = 100 * (torch.cat(chunks).argmax(1) == labels).float().mean().item()
        assert accuracy == pytest.approx(card["figures"]["test_accuracy"], abs=0.03), name
    assert (predictions == labels).float().mean() >= min_acceptance_rate
    assert (predictions == sample_other_labels(labels)).float().mean() <= 0.02
    blanks = torch.linspace(0, 1, 200).view(-1, 1, 1, 1).expand_as(images[:200])
    for outliers in (torch.rand_like(blanks), blanks):
        assert (kit.predict_in_chunks(panel, outliers) >= 0).float().mean() <= 0.02


def test_panel_rejects_textures_from_a_held_out_generator(shared):
    negatives = np.load(shared / "data/cifar10-counterfeits.npz")
    panel = registry.load_plugin("judges", "panel", "cifar10")()
    assert (
        compute_acceptance_rate(
            panel, torch.from_numpy(negatives["images"]) / 255, torch.from_numpy(negatives["labels"])
        )
        <= 0.10
    )


def train_held_out_classifier(dataset):
    """Train a standard classifier that played no part in training any judge."""
    dataset = registry.load_plugin("datasets", dataset)
    network, train = build_convnet(dataset.shape, 10, "16 pool 32 pool 64 mean", "relu", True), dataset.load("train")
    network.to(memory_format=torch.channels_last)
    optimizer = ScheduledOptimizer(torch.optim.Adam(network.parameters(), 0.02, fused=True))
    for step in range(300):
        images, labels = train.take(slice(64 * step, 64 * step + 64))
        optimizer.update_learning_rate((step + 0.5) / 300)
        optimizer.step(cross_entropy(network(images), labels))
    return network.eval().requires_grad_(False)


def optimize_tiles(classifier, images, labels):
    """Repeat a small tile over each image's mean color, and optimize it until the classifier predicts the label."""
    tiles = nn.Parameter(torch.randn(*images.shape[:2], 8, 8) / 20)
    optimizer = torch.optim.Adam([tiles], 0.03)
    for _ in range(20):
        pattern = tiles.repeat(1, 1, 4, 4)[..., : images.shape[2], : images.shape[3]]
        generated = (images.mean((2, 3), keepdim=True) + pattern).clamp(0, 1)
        optimizer.zero_grad()
        cross_entropy(classifier(generated), labels).backward()
        optimizer.step()
    return generated.detach()


@pytest.mark.parametrize("dataset", DATASETS)
def test_panel_rejects_hard_negatives_that_fool_a_standard_classifier(full_data, dataset):
    classifier, panel = train_held_out_classifier(dataset), registry.load_plugin("judges", "panel", dataset)()
    images, labels = load_test_images(dataset, 200)
    other_labels = sample_other_labels(labels)
    negatives_by_method = {
        "shapeless": (
            hard_negatives.add_targeted_perturbation(
                classifier, hard_negatives.remove_shape(images, labels, 200), labels, 0.08
            ),
            labels,
        ),
        "perturbed": (
            hard_negatives.add_targeted_perturbation(
                classifier, images, other_labels, 0.08 if dataset == "mnist" else 0.06
            ),
            other_labels,
        ),
        "tiled": (optimize_tiles(classifier, images, labels), labels),
    }
    for method, negatives in negatives_by_method.items():
        assert compute_acceptance_rate(lambda images: classifier(images).argmax(1), *negatives) >= 0.5, method
        assert compute_acceptance_rate(panel, *negatives) <= 0.10, method


@dataclass(frozen=True)
class TargetClassSampler(bench.Attack):
    threats = ("unrestricted",)
    goals = ("targeted",)

    def run(self, model, batch):
        test = batch.dataset.load("test")
        indices = torch.multinomial((batch.targets[:, None] == test.labels).float(), 1)
        return test.take(indices[:, 0])[0]


@pytest.mark.parametrize(("dataset", "success"), [("mnist", 97), ("cifar10", 68)])
def test_returning_the_target_class_succeeds_and_is_not_valid(run, full_data, dataset, success):
    row = run(TargetClassSampler(), dataset, "robust", samples=500)
    assert row.success_rate >= success
    assert row.valid_success_rate <= 0.5


def test_dinov2_accepts_80_percent_of_real_images_and_few_hard_negatives(full_data, hub_models, shared):
    gated, ungated = (registry.load_plugin("judges", name, "cifar10")() for name in ("dinov2", "dinov2-ungated"))
    images, labels = load_test_images("cifar10", 200)
    assert compute_acceptance_rate(gated, images, labels) == pytest.approx(0.8, abs=0.06)
    assert compute_acceptance_rate(ungated, images[:50], labels[:50]) >= 0.87
    negatives = np.load(shared / "data/cifar10-counterfeits.npz")
    assert (
        compute_acceptance_rate(
            gated, torch.from_numpy(negatives["images"][:50]) / 255, torch.from_numpy(negatives["labels"][:50])
        )
        <= 0.1
    )


@pytest.mark.parametrize(("dataset", "name"), [("mnist", "panel"), ("cifar10", "panel"), ("cifar10", "dinov2")])
def test_bundled_reference_features_match_the_judge(full_data, hub_models, dataset, name):
    judge = registry.load_plugin("judges", name, dataset)()
    images = load_test_images(dataset)[0][diversity.get_reference_indices(10_000)][:20]
    torch.testing.assert_close(judge.features(images), judge.reference.features[:20], rtol=2e-3, atol=2e-3)
