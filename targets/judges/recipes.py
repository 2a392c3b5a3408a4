"""The training recipes of the bundled judges."""

import random
from dataclasses import dataclass
from functools import cache
from typing import override

import torch
from torch import Tensor, nn

from bench.core.dataset import Dataset
from bench.training import augmentation
from bench.training.classifier import ClassifierRecipe

from ..classifiers.bundled import load_bundled
from . import hard_negatives
from .outliers import generate_outliers


@dataclass(frozen=True)
class JudgeRecipe(ClassifierRecipe):
    """A classifier with an extra reject class, which it learns from outliers.

    Attributes:
        overlay: Whether the outliers include overlays of two classes.
    """

    overlay: bool = False

    @override
    def get_output_count(self, dataset: Dataset) -> int:
        return len(dataset.classes) + 1

    @override
    def prepare_batch(self, images: Tensor, labels: Tensor, dataset: Dataset) -> tuple[Tensor, Tensor]:
        outliers = generate_outliers(images, labels, max(1, len(labels) // 40), self.overlay)
        outliers = augmentation.add_noise(outliers, self.noise)
        images, labels = super().prepare_batch(images, labels, dataset)
        outlier_labels = labels.new_full([len(outliers)], len(dataset.classes))
        return torch.cat([images, outliers]), torch.cat([labels, outlier_labels])


@dataclass(frozen=True)
class HardNegativeRecipe(JudgeRecipe):
    """A judge that also learns to reject hard negatives, and to ignore their perturbations on real images.

    Attributes:
        recolour: The maximum strength of the color jitter.
        melts: The number of blends of warped images in each batch.
        dreams: The number of shapeless images in each batch, each perturbed toward its source class.
        disguises: The number of real images in each batch that are perturbed toward a random class. They keep their
            labels.
    """

    recolour: float = 0.6
    melts: int = 14
    dreams: int = 6
    disguises: int = 4

    @override
    def prepare_batch(self, images: Tensor, labels: Tensor, dataset: Dataset) -> tuple[Tensor, Tensor]:
        class_count = len(dataset.classes)
        shapeless_count, real_count = self.dreams, self.disguises
        perturbed = hard_negatives.add_targeted_perturbation(
            _load_standard_classifier(dataset.name, images.device),
            torch.cat([hard_negatives.remove_shape(images, labels, shapeless_count), images[:real_count]]),
            torch.cat([labels[:shapeless_count], torch.randint_like(labels[:real_count], class_count)]),
            strength=random.uniform(0.02, 0.08),
        )
        blends = hard_negatives.blend_warped_images(images, labels, self.melts)
        negatives = torch.cat([blends, perturbed[:shapeless_count]])
        all_images = torch.cat([images, negatives, perturbed[shapeless_count:]])
        all_labels = torch.cat([labels, labels.new_full([len(negatives)], class_count), labels[:real_count]])
        return super().prepare_batch(augmentation.jitter_colors(all_images, self.recolour), all_labels, dataset)


@cache
def _load_standard_classifier(dataset: str, device: torch.device) -> nn.Module:
    return load_bundled(f"{dataset}-standard").to(device)


MNIST_JUDGE_NOISE = JudgeRecipe("16k5s2 32 pool 64 res mean d64", epochs=3, seed=5, noise=0.3, overlay=True)
"""A judge trained on noisy images and outliers."""

MNIST_JUDGE_ROBUST = JudgeRecipe(
    "24k5s2 48s2 res 64s2 d128", epochs=3, seed=6, shift=1, batch_norm=False, norm="l2", eps=1.2, steps=2, overlay=True
)
"""A judge trained on L2 adversarial examples and outliers."""

CIFAR10_JUDGE_NOISE = HardNegativeRecipe(
    "32k5s2 64 pool 112 112 pool 160 mean", epochs=7, seed=7, mirror=True, noise=0.05
)
"""A judge trained on noisy and color-jittered images, outliers and hard negatives."""

CIFAR10_JUDGE_ROBUST = JudgeRecipe("32s2 48 96s2 96 160s2 mean d128", epochs=9, seed=8, mirror=True, norm="l2", eps=0.4)
"""A judge trained on L2 adversarial examples and outliers."""
