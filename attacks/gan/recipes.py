"""The training recipes of the networks that Adaptive GAN starts from: the base GANs and the auxiliary classifiers."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import override

import torch
from torch import Tensor, nn

from bench.core.dataset import Dataset
from bench.core.recipe import Context, Recipe
from bench.plugins import registry
from bench.training.classifier import ClassifierRecipe
from bench.utils.errors import check_range

from .color_loss import ColorLoss
from .dcgan import Conditioning, DCDiscriminator, DCGenerator, LogisticGANLoss, SpectralDiscriminator, SpectralGANLoss
from .discriminator import Discriminator, FeatureHeads, HingeGANLoss, PatchDiscriminator, extract_auxiliary_features
from .generator import Generator, sample_noise
from .pretrained import load_auxiliary_classifier
from .training_loop import Features, GANLoss, build_optimizers, train_gan

EVALUATION_SAMPLE_COUNT = 2000
CALIBRATION_IMAGE_COUNT = 256


class GAN(nn.Module):
    """A generator, and its discriminator if it has one."""

    def __init__(self, generator: nn.Module, discriminator: nn.Module | None) -> None:
        super().__init__()
        self.generator = generator
        self.discriminator = discriminator


def get_hidden_layers(network: nn.Module) -> nn.Module | None:
    """Return the layers that Muon trains, or None for a DCGAN or a custom network."""
    return network.hidden if isinstance(network, Generator | Discriminator) else None


def build_gan_loss(
    discriminator: nn.Module,
    auxiliary_classifier: nn.Sequential,
    context: Context,
    *,
    is_untrained: bool,
    **loss_weights: float,
) -> GANLoss:
    """Return a hinge loss for a spectrally normalized discriminator, and the logistic loss for any other.

    Args:
        discriminator: The discriminator.
        auxiliary_classifier: The classifier whose features a `Discriminator` reads. No other loss uses it.
        context: The training data and device.
        is_untrained: Whether to calibrate the discriminator's normalization on training images.
        **loss_weights: The weights of `HingeGANLoss`.
    """
    if isinstance(discriminator, SpectralDiscriminator):
        return SpectralGANLoss(discriminator)
    if not isinstance(discriminator, Discriminator):
        return LogisticGANLoss(discriminator)
    gan_loss = HingeGANLoss(discriminator, auxiliary_classifier, **loss_weights)
    if is_untrained:
        real_images, _ = context.train.take(slice(CALIBRATION_IMAGE_COUNT))
        gan_loss.calibrate(real_images)
    return gan_loss


@dataclass(frozen=True, kw_only=True)
class GANRecipe(Recipe):
    """Trains a class-conditional GAN with no attack loss.

    Attributes:
        steps: The number of training steps.
        seed: The random seed.
        batch_size: The real images, and the generated ones, in a step.
        rate: The generator's learning rate.
        critic_rate: The discriminator's learning rate.
        mirror: Whether to apply random horizontal flips to the real images.
        palette: The weight of `ColorLoss`, which ties the colors of an image to its noise.
    """

    steps: int
    seed: int
    batch_size: int = 64
    rate: float
    critic_rate: float
    mirror: bool = False
    palette: float = 0.0

    def __post_init__(self) -> None:
        check_range("steps", self.steps, at_least=1)
        check_range("batch_size", self.batch_size, at_least=2, at_most=8192)
        check_range("rate", self.rate, above=0)
        check_range("critic_rate", self.critic_rate, above=0)

    @override
    @abstractmethod
    def build(self, dataset: Dataset) -> GAN: ...

    def get_loss_weights(self) -> dict[str, float]:
        """Return the weights to pass to `build_gan_loss`."""
        return {}

    @override
    def train(self, network: GAN, context: Context) -> None:
        self.train_networks(network, load_auxiliary_classifier(context.dataset).to(context.device), context)

    def train_networks(self, network: GAN, auxiliary_classifier: nn.Sequential, context: Context) -> None:
        """Train `network`, whose discriminator may read the features of `auxiliary_classifier`."""
        generator, discriminator = network.generator, network.discriminator
        assert discriminator is not None
        color_loss = ColorLoss(context.train, len(context.dataset.classes)) if self.palette else None
        gan_loss = build_gan_loss(
            discriminator, auxiliary_classifier, context, is_untrained=True, **self.get_loss_weights()
        )

        def generate_batch(step: Tensor, real_images: Tensor, labels: Tensor) -> tuple[Features, Tensor | float]:
            noise = sample_noise(generator, labels)
            images = generator(noise, labels)
            features = gan_loss.extract_features(images)
            if color_loss is None:
                return features, 0
            return features, self.palette * color_loss.compute_loss(images, noise, labels)

        train_gan(
            generator,
            generate_batch,
            gan_loss,
            context,
            generator_optimizers=build_optimizers(generator, get_hidden_layers(generator), self.rate),
            discriminator_optimizers=build_optimizers(
                discriminator, get_hidden_layers(discriminator), self.critic_rate
            ),
            steps=self.steps,
            batch_size=self.batch_size,
            flip_real_images=self.mirror,
        )

    @override
    def measure(self, network: GAN, context: Context) -> dict[str, float]:
        """Return the accuracy on generated images of the `standard` target, which training does not use."""
        classifier = registry.load_plugin("targets", "standard", context.dataset.name)().to(context.device)
        all_labels = torch.arange(EVALUATION_SAMPLE_COUNT, device=context.device) % len(context.dataset.classes)
        correct_count = 0
        with torch.no_grad():
            for labels in all_labels.split(100):
                images = network.generator(sample_noise(network.generator, labels), labels)
                correct_count += int((classifier(images).argmax(1) == labels).sum())
        return {"standard_accuracy": 100 * correct_count / EVALUATION_SAMPLE_COUNT}


@dataclass(frozen=True, kw_only=True)
class ProjectionRecipe(GANRecipe):
    """Trains a GAN with a projection discriminator.

    Attributes:
        generator: The generator's layer widths, with an x after each layer that upsamples.
        discriminator: The discriminator's layer widths, with an x after each layer that downsamples.
        class_weight: The weight of the auxiliary classifier's cross-entropy in the generator's loss.
        imagenet_side: The input size of the discriminator's ImageNet network, or 0 for no such network.
        name_weight: As `class_weight`, for a classifier on the ImageNet features.
    """

    generator: str
    discriminator: str
    rate: float = 0.01
    critic_rate: float = 0.01
    class_weight: float = 0.3
    imagenet_side: int = 0
    name_weight: float = 0.0

    @override
    def build(self, dataset: Dataset) -> GAN:
        return self.build_gan(dataset, load_auxiliary_classifier(dataset))

    def build_gan(self, dataset: Dataset, auxiliary_classifier: nn.Sequential) -> GAN:
        """Return the untrained GAN whose discriminator reads the features of `auxiliary_classifier`."""
        if self.imagenet_side != 0:
            check_range("imagenet_side", self.imagenet_side, at_least=32, hint="0 disables the ImageNet network")
        class_count = len(dataset.classes)
        sample_features = extract_auxiliary_features(auxiliary_classifier, torch.zeros(1, *dataset.shape))
        generator = Generator(dataset.shape, class_count, self.generator, has_noise_style=self.palette > 0)
        patches = PatchDiscriminator(sample_features, self.discriminator)
        heads = FeatureHeads(class_count) if self.imagenet_side > 0 else None
        return GAN(generator, Discriminator(patches, heads, self.imagenet_side))

    @override
    def get_loss_weights(self) -> dict[str, float]:
        return {"auxiliary_class_weight": self.class_weight, "head_class_weight": self.name_weight}


@dataclass(frozen=True, kw_only=True)
class DCGANRecipe(GANRecipe):
    """Trains the paper's DCGAN.

    Attributes:
        conditioning: Whether the discriminator receives the class (`cgan`, `sngan`) or predicts it (`acgan`).
        width: The channels of the narrowest layer. Each halving of the resolution doubles them.
    """

    conditioning: Conditioning
    width: int
    rate: float = 4e-4
    critic_rate: float = 4e-4

    @override
    def build(self, dataset: Dataset) -> GAN:
        check_range("width", self.width, at_least=1)
        generator = DCGenerator(dataset.shape, len(dataset.classes), self.width)
        if self.conditioning == "sngan":
            return GAN(generator, SpectralDiscriminator(dataset.shape, len(dataset.classes)))
        return GAN(generator, DCDiscriminator(dataset.shape, len(dataset.classes), self.width, self.conditioning))


MNIST_GAN = ProjectionRecipe(generator="48 32 24x", discriminator="16x 32x 64x", steps=4000, seed=11, class_weight=0.1)
"""Adaptive GAN's base generator and discriminator."""

CIFAR10_GAN = ProjectionRecipe(
    generator="192 192 128x 128 64x 48",
    discriminator="24x 48x 64x 64",
    steps=7500,
    rate=0.008,
    critic_rate=0.008,
    seed=12,
    batch_size=32,
    imagenet_side=48,
    name_weight=0.7,
    palette=1.5,
    mirror=True,
)
"""Adaptive GAN's base generator and discriminator."""

MNIST_DCGAN = DCGANRecipe(conditioning="cgan", width=24, steps=2500, seed=15)
"""The paper's GAN for MNIST, before any attack."""

CIFAR10_DCGAN = DCGANRecipe(conditioning="acgan", width=32, steps=2500, seed=16, mirror=True)
"""The paper's GAN for CIFAR-10, before any attack."""

MNIST_KEEPER = ClassifierRecipe(
    "16k6s2 40k4s2 d96", epochs=4, seed=13, activation="silu", batch_norm=False, noise=0.3, norm="l2", eps=1.5, steps=2
)
"""The auxiliary classifier with which Adaptive GAN preserves the source class."""

CIFAR10_KEEPER = ClassifierRecipe(
    "32k4s2 64k4s2 res 128k4s2 res mean", epochs=7, seed=14, activation="silu", mirror=True, norm="l2", eps=1.0
)
"""The auxiliary classifier with which Adaptive GAN preserves the source class."""
