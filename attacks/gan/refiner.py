"""A U-Net that modifies given images toward a target class."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, leaky_relu, pixel_shuffle

from bench.training import augmentation
from bench.training.optimizers import Muon

from .conditioning import ClassPairModulation, compute_pair_indices
from .generator import NEGATIVE_SLOPE, UpsampleConv2d, build_zero_embedding

MOMENTUM = 0.8
SHIFT_RATE_FACTOR = 2
"""The learning rate of the translations, relative to that of the other embeddings."""


class RefinerUNet(nn.Module):
    """A small U-Net whose output, initially zero, is added to the image. The class pair modulates every layer.

    Args:
        shape: The CHW shape of an image.
        class_count: The number of classes.
        width: The channels at half resolution. There are twice as many at quarter resolution.
        max_shift: The largest translation of the input, in pixels, that a class pair can learn.
        per_pair: As in `ClassPairModulation`.

    Attributes:
        read: The input convolution.
        write: The output convolution.
        steers: Five per-channel modulations, then per-position ones for the bottleneck and for the output.
        tone: The modulation of each color channel's contrast and brightness. None for grayscale images.
        shifts: The translation of each class pair, before it is bounded. None if `max_shift` is 0.
    """

    def __init__(
        self, shape: tuple[int, int, int], class_count: int, width: int, max_shift: float = 0, per_pair: bool = True
    ) -> None:
        super().__init__()
        channel_count, image_height, image_width = shape
        self.class_count, self.max_shift = class_count, max_shift
        build_modulation = partial(ClassPairModulation, class_count=class_count, per_pair=per_pair)
        self.read = nn.Conv2d(channel_count, width, 4, 2, 1)
        self.hidden = nn.ModuleList(
            [
                nn.Conv2d(width, 2 * width, 3, 2, 1, bias=False),
                nn.Conv2d(2 * width, 2 * width, 3, 1, 1, bias=False),
                nn.Conv2d(2 * width, 2 * width, 3, 1, 2, dilation=2, bias=False),
                UpsampleConv2d(2 * width, width, 3, 1, 1, bias=False),
            ]
        )
        self.write = nn.Conv2d(width, 4 * channel_count, 3, 1, 1, bias=False)
        nn.init.zeros_(self.write.weight)
        self.steers = nn.ModuleList(
            build_modulation((factor * width, 1, 1), per_position=False) for factor in (1, 2, 2, 2, 1)
        )
        bottleneck_shape = (2 * width, image_height // 4, image_width // 4)
        self.steers.append(build_modulation(bottleneck_shape, per_position=True, offset_scale=0.5))
        self.steers.append(build_modulation(shape, per_position=True, offset_scale=0.2))
        self.tone: ClassPairModulation | None = None
        if channel_count > 1:
            self.tone = build_modulation((channel_count, 1, 1), per_position=False, offset_scale=0.2)
        self.shifts = build_zero_embedding(class_count**2, 2) if max_shift > 0 else None

    def translate_images(self, images: Tensor, sources: Tensor, targets: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return `images`, translated for their class pairs, and the mean squared translation in pixels.

        The result is the input of `forward`. A shifted digit is as natural as before, and needs a smaller change.
        """
        if self.shifts is None:
            return images, images.new_zeros(())
        offsets = self.max_shift * self.shifts(compute_pair_indices(sources, targets, self.class_count)).tanh()
        side = images.shape[-1]
        translated = augmentation.resample_images(images, side, 1, offsets.T[:, :, None, None, None] / side)
        return translated.float().clamp(0, 1), offsets.square().mean()

    def forward(self, images: Tensor, sources: Tensor, targets: Tensor | None) -> Tensor:
        """Modify `images` of the classes `sources`, so that they are classified as `targets`."""
        pair_indices = compute_pair_indices(sources, targets, self.class_count)
        if self.tone is not None:
            images = self.tone(images - 0.5, pair_indices) + 0.5
        residual = self.compute_residual(images, pair_indices)
        # Checkerboard artifacts are obvious in color photographs, while thin grayscale strokes need full resolution.
        if images.shape[1] > 1:
            residual = _blur_residual(residual)
        return clamp_straight_through(self.steers[-1](images + 0.3 * residual, pair_indices))

    def compute_residual(self, images: Tensor, pair_indices: Tensor) -> Tensor:
        """Return the U-Net's unscaled output, which has the shape of `images`."""
        *channel_modulations, bottleneck_modulation, _ = self.steers

        def apply_activation(depth: int, features: Tensor) -> Tensor:
            return leaky_relu(channel_modulations[depth](features, pair_indices), NEGATIVE_SLOPE, inplace=True)

        skip = apply_activation(0, self.read((images * 4 - 2).clone(memory_format=torch.channels_last)))
        bottleneck = apply_activation(1, bottleneck_modulation(self.hidden[0](skip), pair_indices))
        for depth in (2, 3):
            bottleneck = bottleneck + apply_activation(depth, self.hidden[depth - 1](bottleneck))
        return pixel_shuffle(self.write(apply_activation(4, self.hidden[3](bottleneck) + skip)), 2)

    def build_optimizers(self, learning_rate: float) -> list[torch.optim.Optimizer]:
        """Return Muon for the hidden layers, and Adam for the rest."""
        modulations = [layer for layer in self.modules() if isinstance(layer, ClassPairModulation)]
        parameter_groups: list[dict[str, Any]] = [
            {"params": [*self.read.parameters(), *self.write.parameters()], "lr": learning_rate / 4},
            {"params": [parameter for modulation in modulations for parameter in modulation.parameters()]},
        ]
        if self.shifts is not None:
            parameter_groups.append({"params": [self.shifts.weight], "lr": SHIFT_RATE_FACTOR * learning_rate})
        adam = torch.optim.Adam(parameter_groups, learning_rate, (MOMENTUM, 0.99), fused=True)
        return [Muon(self.hidden.parameters(), learning_rate, MOMENTUM, weight_decay=0.02), adam]


def _blur_residual(residual: Tensor) -> Tensor:
    """Apply a 3x3 binomial filter to each channel."""
    channel_count = residual.shape[1]
    taps = 0.5 - torch.linspace(-0.25, 0.25, 3, device=residual.device).abs()
    return conv2d(residual, taps.outer(taps).expand(channel_count, 1, 3, 3), padding=1, groups=channel_count)


def clamp_straight_through(images: Tensor) -> Tensor:
    """Clamp to [0, 1]. A pixel out of range keeps its gradient only if a descent step moves it toward the range."""
    clamped = images.detach().clamp(0, 1)
    if not images.requires_grad:
        return clamped
    excess = images.detach() - clamped
    images.register_hook(lambda gradient: gradient * (gradient * excess >= 0))
    return clamped + (images - images.detach())
