"""AdvGAN (Xiao et al., 2018, arXiv 1801.02610): a generator of bounded perturbations, trained against the target."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self, override

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from bench import Attack, Batch, Dataset, FitContext, kit
from bench.core.attack import Threat
from bench.training import augmentation
from bench.training.convnet import build_convnet
from bench.utils import weights
from bench.utils.errors import check_range, check_usage

from ..gan.defaults import DCGAN_RATE
from ..gan.training_loop import Features, GANLoss, build_optimizers, train_gan
from ..settings import get_resolved
from .networks import GradientGenerator, UNetGenerator

DISCRIMINATOR_LAYERS = "8k4s2 16k4s2 32s2"
HINGE_WEIGHT = 0.005
"""The weight of the paper's attack loss. Alone, it spends capacity on images that never become adversarial."""
MAX_EMBEDDING_SIZE = 50_000_000
UNET_GRAYSCALE_STEPS, UNET_COLOR_STEPS, GRADIENT_STEPS = 6000, 2500, 5000
"""The defaults of `steps`."""
DISTILLATION_FRACTION = 0.92
"""The fraction of the steps in which a `GradientGenerator` imitates the target, before it is trained to attack."""
FINE_TUNING_RATE_FACTOR = 0.05


class LeastSquaresGANLoss(GANLoss):
    """The paper's discriminator and its loss (Mao et al., 2017)."""

    def __init__(self, dataset: Dataset, device: torch.device) -> None:
        self.network = build_convnet(dataset.shape, 1, DISCRIMINATOR_LAYERS, "silu", batch_norm=False).to(device)

    def _compute_squared_error(self, features: Features, expected_score: float) -> Tensor:
        scores: Tensor = self.network(features["images"])
        return (scores.float() - expected_score).square().mean()

    @override
    def compute_discriminator_loss(self, real: Features, fake: Features, labels: Tensor) -> Tensor:
        return self._compute_squared_error(real, 1) + self._compute_squared_error(fake, 0)

    @override
    def compute_generator_loss(self, fake: Features, labels: Tensor) -> Tensor:
        return self._compute_squared_error(fake, 1)


@dataclass(frozen=True)
class AdvGAN(Attack):
    """A generator that learns bounded perturbations, and then attacks each image in one pass, with no query.

    Attributes:
        steps: The number of training steps.
        batch_size: The images in a step.
        width: The width of the generator.
        rate: The generator's learning rate.
        realism: The weight of the GAN loss.
        temperature: The attack loss is a smoothed failure rate: a sigmoid of the margin, with this scale in logits.
        network: The generator. The default is `unet` for grayscale images, and `gradient` for color images.
    """

    family = "generative"
    version = "1"
    added_settings = (("network", "unet"),)
    check_settings = (("steps", 40),)
    shipped_fits = Path(__file__).with_name("fits")

    steps: int | None = None
    batch_size: int | None = None
    width: int = 32
    rate: float = 0.02
    realism: float = 0.001
    temperature: float = 2.0
    network: Literal["unet", "gradient"] | None = None

    def __post_init__(self) -> None:
        check_range("steps", self.steps, at_least=1)
        check_range("batch_size", self.batch_size, at_least=8, at_most=8192)
        check_range("width", self.width, at_least=1, at_most=512)
        check_range("rate", self.rate, above=0)
        check_range("temperature", self.temperature, above=0)
        check_range("realism", self.realism, at_least=0)

    @override
    def resolve(self, dataset: Dataset, threat: Threat, eps: float | None) -> Self:
        is_grayscale = dataset.shape[0] == 1
        network = self.network or ("unet" if is_grayscale else "gradient")
        if network == "unet":
            _check_unet_limits(dataset)
            steps, batch_size = UNET_GRAYSCALE_STEPS if is_grayscale else UNET_COLOR_STEPS, 64
        else:
            steps, batch_size = GRADIENT_STEPS, 32
        return replace(self, network=network, steps=self.steps or steps, batch_size=self.batch_size or batch_size)

    def _build_generator(self, dataset: Dataset, device: torch.device) -> UNetGenerator | GradientGenerator:
        generator_type = GradientGenerator if self.network == "gradient" else UNetGenerator
        return generator_type(dataset, self.width).to(device)

    @override
    def fit(self, model: nn.Module, context: FitContext) -> Mapping[str, Tensor]:
        generator = self._build_generator(context.dataset, context.device)
        gan_loss = LeastSquaresGANLoss(context.dataset, context.device) if self.realism > 0 else None
        steps, rate = get_resolved("steps", self.steps), self.rate
        if isinstance(generator, GradientGenerator):
            distillation_steps = int(DISTILLATION_FRACTION * steps)
            self._distill_target(generator, model, context, distillation_steps)
            steps, rate = steps - distillation_steps, FINE_TUNING_RATE_FACTOR * rate

        def generate_batch(step: Tensor, real_images: Tensor, labels: Tensor) -> tuple[Features, Tensor]:
            batch = _build_training_batch(real_images, labels, context)
            images = generator.perturb_images(batch)
            margins = kit.compute_margin(model(images).float(), batch) / self.temperature
            return {"images": images}, ((-margins).sigmoid() + HINGE_WEIGHT * softplus(-margins)).mean()

        train_gan(
            generator,
            generate_batch,
            gan_loss,
            context,
            generator_optimizers=generator.build_optimizers(rate),
            discriminator_optimizers=[] if gan_loss is None else build_optimizers(gan_loss.network, None, DCGAN_RATE),
            steps=steps,
            batch_size=get_resolved("batch_size", self.batch_size),
            gan_loss_weight=self.realism,
        )
        return weights.convert_to_half(generator.state_dict())

    def _distill_target(self, generator: GradientGenerator, model: nn.Module, context: FitContext, steps: int) -> None:
        def generate_batch(step: Tensor, real_images: Tensor, labels: Tensor) -> tuple[Features, Tensor]:
            batch = _build_training_batch(augmentation.flip_images(real_images), labels, context)
            return {}, generator.compute_distillation_loss(model, batch)

        train_gan(
            generator,
            generate_batch,
            None,
            context.stage("distillation", context.train),
            generator_optimizers=generator.build_optimizers(self.rate),
            discriminator_optimizers=[],
            steps=steps,
            batch_size=get_resolved("batch_size", self.batch_size),
        )

    @override
    @torch.no_grad()
    def run(self, model: nn.Module, batch: Batch) -> Tensor:
        generator = self._build_generator(batch.dataset, batch.labels.device)
        generator.load_state_dict(batch.fitted_state)
        return generator.eval().perturb_images(batch)


def _build_training_batch(images: Tensor, labels: Tensor, context: FitContext) -> Batch:
    return Batch(augmentation.shift_images(images, 1), labels, context.targets_for(labels), context.eps, context.threat)


def _check_unet_limits(dataset: Dataset) -> None:
    _, height, width = dataset.shape
    check_usage(
        height % 4 == width % 4 == 0,
        f"each image side must be a multiple of 4 for advgan:network=unet, got {height}x{width}",
    )
    class_count = len(dataset.classes)
    check_usage(
        class_count**2 * math.prod(dataset.shape) <= MAX_EMBEDDING_SIZE,
        f"advgan:network=unet learns an image for each pair of classes, at most {MAX_EMBEDDING_SIZE:,} values in all, "
        f"got {class_count:,} classes of shape {dataset.shape}",
    )
