"""A small judge network that is distilled from the DINOv2 probe, on real, hard negative and generated images."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import override

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

from bench.core.config import EvaluationConfig
from bench.core.dataset import Dataset
from bench.core.recipe import Context
from bench.evaluation import fit_cache, planning
from bench.kit.batching import predict_in_chunks
from bench.plugins import registry
from bench.training import augmentation
from bench.training.classifier import ClassifierRecipe
from bench.training.convnet import extract_penultimate_features
from bench.utils import devices, hashing, weights
from bench.utils.seeding import use_seed

from . import dinov2, hard_negatives
from .networks import cifar10_dinov2
from .outliers import generate_outliers

CHUNK_SIZE = 250
MAX_COLOR_CHANGE = 0.5


@dataclass(frozen=True, kw_only=True)
class DistillationRecipe(ClassifierRecipe):
    """Each batch has labeled training images, and images from a pool that the teacher has embedded once."""

    lessons: int
    """The number of pool images in each batch."""
    drawn: str
    """The pool's images from attacks on the robust target, as alternating image counts and attack specs."""
    real: int
    """The number of color-jittered training images in the pool. Hard negatives and outliers add half as many."""
    imitation: float
    """The weight of the features' mean squared error, relative to the cross-entropy of the teacher's probabilities."""

    @override
    def build(self, dataset: Dataset) -> nn.Sequential:
        """Return a classifier whose penultimate layer estimates the teacher's features."""
        network = super().build(dataset)
        class_count, width = network.pop(-1).get_parameter("weight").shape
        return network.extend([nn.Linear(width, dinov2.WIDTH), nn.Linear(dinov2.WIDTH, class_count)])

    @override
    def build_loss(self, network: nn.Sequential, context: Context) -> Callable[[Tensor, Tensor], Tensor]:
        pool, teacher_features, teacher_probabilities = self._load_pool(context)

        def compute_loss(images: Tensor, labels: Tensor) -> Tensor:
            indices = torch.randint(len(pool), [self.lessons], device=pool.device)
            pool_images = augmentation.shift_images(augmentation.flip_images(pool[indices] / 255), 1)
            inputs = torch.cat([images, pool_images]).contiguous(memory_format=torch.channels_last)
            features = extract_penultimate_features(network, inputs)
            logits, pool_logits = network[-1](features).split([len(images), self.lessons])
            feature_loss = mse_loss(features[len(images) :], teacher_features[indices].float())
            pool_loss = cross_entropy(pool_logits, teacher_probabilities[indices].float())
            return cross_entropy(logits, labels) + pool_loss + self.imitation * feature_loss

        return compute_loss

    def _load_pool(self, context: Context) -> tuple[Tensor, Tensor, Tensor]:
        """Return the uint8 pool, and the teacher's features and probabilities. They are cached by the checkpoint."""
        key = hashing.hash_values(self.drawn, self.real, self.seed)[:12]
        path = context.checkpoint.with_name(f"lessons-{key}.checkpoint")
        teacher = cifar10_dinov2().to(context.device)
        if not path.exists():
            with use_seed(context.device, self.seed, "lessons"):
                chunks = chain(self._derive_images(context), self._generate_images(context))
                pixels = torch.cat([(images * 255).round().byte() for images in chunks])
            with devices.use_mixed_precision(context.device):
                features = predict_in_chunks(lambda chunk: teacher.features(chunk / 255), pixels)
            weights.write_tensors(path, {"pixels": pixels, "features": features.half()})
        tensors = weights.read_tensors(path)
        pixels, features = tensors["pixels"].to(context.device), tensors["features"].to(context.device)
        return pixels, features, predict_in_chunks(teacher.calibration.probe, features.float()).softmax(1)

    def _derive_images(self, context: Context) -> Iterator[Tensor]:
        """Yield color-jittered training images, and hard negatives and outliers that are made from them."""
        standard = registry.load_plugin("targets", "standard", context.dataset.name)().to(context.device)
        for _ in range(self.real // CHUNK_SIZE):
            images, labels = context.train.take(torch.randint(len(context.train.labels), [CHUNK_SIZE]))
            shapeless = hard_negatives.remove_shape(images, labels, CHUNK_SIZE // 5)
            yield augmentation.jitter_colors(images, MAX_COLOR_CHANGE)
            yield hard_negatives.add_targeted_perturbation(standard, shapeless, labels[: len(shapeless)], 0.05)
            yield hard_negatives.blend_warped_images(images, labels, CHUNK_SIZE // 5)
            yield generate_outliers(images, labels, CHUNK_SIZE // 50, overlay=False)

    def _generate_images(self, context: Context) -> Iterator[Tensor]:
        """Yield the images of each attack in `drawn`."""
        tokens = self.drawn.split()
        for count, attack in zip(tokens[::2], tokens[1::2], strict=True):
            config = EvaluationConfig(
                attack, context.dataset.name, "robust", samples=int(count), seed=self.seed, device=str(context.device)
            )
            (job,) = planning.plan_jobs(config)
            fit_cache.ensure_cache_writable(job, False)
            fit = fit_cache.load_or_fit(job, False, context.progress)
            for start in range(0, job.samples, 8 * CHUNK_SIZE):
                batch = job.build_batch(slice(start, start + 8 * CHUNK_SIZE), fit.tensors if fit else None)
                yield job.attack.run(job.target.model, batch)


CIFAR10_JUDGE_PUPIL = DistillationRecipe(
    "32k5s2 64 pool 112 res pool 176 mean",
    epochs=9,
    seed=10,
    activation="silu",
    batch_size=72,
    mirror=True,
    lessons=56,
    drawn="4000 adaptive-gan:steps=0,focus=0 4000 adaptive-gan:steps=0 3000 adaptive-gan:recipe=paper,steps=0 "
    "18000 adaptive-gan:retouch=24,steps=300",
    real=8000,
    imitation=0.5,
)
"""The member of the CIFAR-10 panel that is distilled from DINOv2."""
