"""The paper's GANs: DCGAN (Radford et al., 2015), conditioned as a cGAN or as an ACGAN (Odena et al., 2016).

They have batch norm and leaky ReLU, with label smoothing and minibatch discrimination (Salimans et al., 2016).
In `sngan`, the cGAN's discriminator instead has spectral norm and a hinge loss (Miyato and Koyama, 2018).
"""

from typing import Literal, override

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, one_hot, relu
from torch.nn.utils.parametrizations import spectral_norm

from .generator import LATENT_SIZE, NEGATIVE_SLOPE
from .training_loop import Features, GANLoss

Conditioning = Literal["cgan", "acgan", "sngan"]

SMOOTHED_REAL_LABEL = 0.9
KERNEL_COUNT, KERNEL_SIZE = 32, 8
"""The number and length of the projections in minibatch discrimination."""
DENSE_WIDTH = 96
SPECTRAL_LAYERS = ((16, 4), (32, 4), (64, 3))
"""The width and the kernel size of each strided convolution of `SpectralDiscriminator`."""


def _compute_widths(shape: tuple[int, int, int], min_width: int) -> tuple[list[int], int]:
    """Return the decreasing widths of the feature maps (three at 32 pixels, two at 28), and the side of the first."""
    map_count = 3 if shape[1] % 8 == 0 else 2
    return [min_width << depth for depth in reversed(range(map_count))], shape[1] >> map_count


def _initialize_weights(network: nn.Module) -> None:
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
            nn.init.normal_(layer.weight, std=0.02)


class DCGenerator(nn.Module):
    """The DCGAN generator, with a one-hot class appended to its noise.

    Args:
        shape: The CHW shape of an image.
        class_count: The number of classes.
        width: The channels of the narrowest hidden layer.
    """

    latent = LATENT_SIZE

    def __init__(self, shape: tuple[int, int, int], class_count: int, width: int) -> None:
        super().__init__()
        widths, side = _compute_widths(shape, width)
        self.class_count = class_count
        self.seed = nn.Linear(LATENT_SIZE + class_count, widths[0] * side**2, bias=False)
        self.body = nn.Sequential(nn.Unflatten(1, (widths[0], side, side)))
        for in_channels, out_channels in zip(widths, [*widths[1:], shape[0]], strict=True):
            self.body.extend([nn.BatchNorm2d(in_channels), nn.LeakyReLU(NEGATIVE_SLOPE)])
            self.body.append(nn.ConvTranspose2d(in_channels, out_channels, 4, 2, 1))
        _initialize_weights(self)

    def forward(self, noise: Tensor, sources: Tensor) -> Tensor:
        """Generate images in [0, 1] of the classes `sources`."""
        # The one-hot vector is scaled to the norm of the noise, which would otherwise dominate it.
        classes = one_hot(sources, self.class_count) * LATENT_SIZE**0.5
        return (torch.tanh(self.body(self.seed(torch.cat([noise, classes], 1)))) + 1) / 2


class MinibatchDiscrimination(nn.Module):
    """Lets a discriminator detect mode collapse within a batch."""

    def __init__(self, feature_count: int) -> None:
        super().__init__()
        self.kernels = nn.Linear(feature_count, KERNEL_COUNT * KERNEL_SIZE, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        """Append to each image's features its similarity to the other images, under each kernel."""
        projections = self.kernels(features).view(-1, KERNEL_COUNT, KERNEL_SIZE)
        similarities = (projections[:, None] - projections).abs().sum(3).neg().exp().sum(1) - 1
        return torch.cat([features, similarities], 1)


class DCDiscriminator(nn.Module):
    """The DCGAN discriminator.

    Args:
        shape: The CHW shape of an image.
        class_count: The number of classes.
        width: The channels of the first layer.
        conditioning: `cgan` appends the one-hot class to the first feature map. `acgan` predicts the class.
    """

    def __init__(self, shape: tuple[int, int, int], class_count: int, width: int, conditioning: Conditioning) -> None:
        super().__init__()
        widths, side = _compute_widths(shape, width)
        self.class_count, self.is_conditional = class_count, conditioning == "cgan"
        in_channels = width + class_count if self.is_conditional else width
        output_count = 1 if self.is_conditional else 1 + class_count
        self.first = nn.Sequential(nn.Conv2d(shape[0], width, 4, 2, 1), nn.LeakyReLU(NEGATIVE_SLOPE))
        self.body = nn.Sequential()
        for out_channels in reversed(widths[:-1]):
            self.body.append(nn.Conv2d(in_channels, out_channels, 4, 2, 1))
            self.body.extend([nn.BatchNorm2d(out_channels), nn.LeakyReLU(NEGATIVE_SLOPE)])
            in_channels = out_channels
        self.body.extend([nn.Flatten(), nn.Linear(in_channels * side**2, DENSE_WIDTH), nn.LeakyReLU(NEGATIVE_SLOPE)])
        self.body.extend([MinibatchDiscrimination(DENSE_WIDTH), nn.Linear(DENSE_WIDTH + KERNEL_COUNT, output_count)])
        _initialize_weights(self)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        """Return each image's real-or-fake logit, followed for an ACGAN by its class logits."""
        features = self.first((2 * images - 1).clone(memory_format=torch.channels_last))
        if self.is_conditional:
            class_channels = one_hot(labels, self.class_count)[:, :, None, None].expand(-1, -1, *features.shape[2:])
            features = torch.cat([features, class_channels], 1)
        logits: Tensor = self.body(features)
        return logits


class LogisticGANLoss(GANLoss):
    """The original GAN loss.

    Args:
        network: Maps images and labels to a real-or-fake logit, optionally followed by class logits.
    """

    def __init__(self, network: nn.Module) -> None:
        self.network = network

    def _compute_loss(self, features: Features, labels: Tensor, real_probability: float) -> Tensor:
        logits = self.network(features["images"], labels).reshape(len(labels), -1)
        loss = binary_cross_entropy_with_logits(logits[:, 0], torch.full_like(logits[:, 0], real_probability))
        if logits.shape[1] > 1:
            loss = loss + cross_entropy(logits[:, 1:], labels)
        return loss

    @override
    def compute_discriminator_loss(self, real: Features, fake: Features, labels: Tensor) -> Tensor:
        return self._compute_loss(real, labels, SMOOTHED_REAL_LABEL) + self._compute_loss(fake, labels, 0)

    @override
    def compute_generator_loss(self, fake: Features, labels: Tensor) -> Tensor:
        return self._compute_loss(fake, labels, 1)


class SpectralDiscriminator(nn.Module):
    """A spectrally normalized discriminator, with a projection on the class.

    Its gradient is bounded, so the attack loss keeps its share of the generator's gradient. That of `DCDiscriminator`
    grows as it learns to detect adversarial patterns, until the generator stops attacking.

    Args:
        shape: The CHW shape of an image.
        class_count: The number of classes.
    """

    def __init__(self, shape: tuple[int, int, int], class_count: int) -> None:
        super().__init__()
        in_channels, side, _ = shape
        self.body = nn.Sequential()
        for width, kernel_size in SPECTRAL_LAYERS:
            self.body.append(spectral_norm(nn.Conv2d(in_channels, width, kernel_size, 2, 1)))
            self.body.append(nn.LeakyReLU(NEGATIVE_SLOPE, inplace=True))
            in_channels, side = width, (side + 2 - kernel_size) // 2 + 1
        self.body.extend([nn.Flatten(), spectral_norm(nn.Linear(in_channels * side**2, 1 + class_count))])

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        """Return each image's real-or-fake score."""
        scores: Tensor = self.body((2 * images - 1).clone(memory_format=torch.channels_last))
        return scores[:, 0].float() + scores.gather(1, 1 + labels[:, None])[:, 0]


class SpectralGANLoss(GANLoss):
    """The hinge losses of a `SpectralDiscriminator`."""

    def __init__(self, network: SpectralDiscriminator) -> None:
        self.network = network

    @override
    def compute_discriminator_loss(self, real: Features, fake: Features, labels: Tensor) -> Tensor:
        real_scores, fake_scores = self.network(torch.cat([real["images"], fake["images"]]), labels.repeat(2)).chunk(2)
        return relu(1 - real_scores).mean() + relu(1 + fake_scores).mean()

    @override
    def compute_generator_loss(self, fake: Features, labels: Tensor) -> Tensor:
        scores: Tensor = self.network(fake["images"], labels)
        return -scores.mean()
