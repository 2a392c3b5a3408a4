"""The default class-conditional generator."""

import re
from itertools import pairwise
from typing import cast, override

import torch
from torch import Tensor, nn
from torch.nn.functional import conv_transpose2d, leaky_relu, pad

from bench.utils.errors import check_usage

from .color_loss import COLOR_COMPONENT_COUNT

LATENT_SIZE = 64
NEGATIVE_SLOPE = 0.2
"""The slope of every leaky ReLU."""


def build_zero_embedding(row_count: int, size: int) -> nn.Embedding:
    """Return an embedding table of zeros, without consuming random numbers."""
    return nn.Embedding(row_count, size, _weight=torch.zeros(row_count, size))


def parse_layers(setting_name: str, layers: str) -> list[tuple[int, bool]]:
    """Return each layer's width and whether it resamples by a factor of 2: "64 32x" is (64, False), (32, True).

    Raises:
        UsageError: If `layers`, the value of the setting `setting_name`, is malformed.
    """
    is_valid = re.fullmatch(r"\s*[1-9]\d*x?(\s+[1-9]\d*x?)+\s*", layers) is not None
    check_usage(is_valid, f"{setting_name} must be two or more widths, such as '64 32x', got {layers!r}")
    return [(int(token.removesuffix("x")), token.endswith("x")) for token in layers.split()]


class UpsampleConv2d(nn.Conv2d):
    """Nearest-neighbor 2x upsampling and a 3x3 convolution, as one transposed convolution with 4/9 of the work."""

    @override
    def forward(self, input: Tensor) -> Tensor:
        kernel = pad(self.weight.flip(2, 3).transpose(0, 1), [1] * 4)
        kernel = kernel[..., 1:] + kernel[..., :-1]
        return conv_transpose2d(input, kernel[:, :, 1:] + kernel[:, :, :-1], stride=2, padding=1)


class Generator(nn.Module):
    """A convolutional generator with class-conditional batch norm.

    Args:
        shape: The CHW shape of an image.
        class_count: The number of classes.
        layers: The layer widths, as `parse_layers` reads them.
        has_noise_style: Whether the noise also changes the style, and so the colors of the whole image.

    Attributes:
        seed: The projection from the noise to the first feature map.
        layout: Each class's offset to that map.
        style: Each class's gain and bias for every channel of every layer.
        tint: The projection from the noise to the style, if there is one.
        paint: The output layer.
    """

    latent = LATENT_SIZE

    def __init__(
        self, shape: tuple[int, int, int], class_count: int, layers: str, has_noise_style: bool = False
    ) -> None:
        super().__init__()
        layer_specs = parse_layers("generator", layers)
        self.widths = [width for width, _ in layer_specs]
        scale_factor = 2 ** (1 + sum(upsamples for _, upsamples in layer_specs[1:]))
        self.initial_side, remainder = divmod(shape[1], scale_factor)
        check_usage(
            remainder == 0, f"generator={layers!r} upsamples by {scale_factor}, so cannot reach {shape[1]} pixels"
        )
        self.seed = nn.Linear(LATENT_SIZE, self.widths[0] * self.initial_side**2, bias=False)
        self.layout = build_zero_embedding(class_count, self.seed.out_features)
        self.style = build_zero_embedding(class_count, 2 * sum(self.widths))
        self.tint = nn.Parameter(torch.zeros(LATENT_SIZE, 2 * sum(self.widths))) if has_noise_style else None
        self.hidden = nn.ModuleList(
            (UpsampleConv2d if upsamples else nn.Conv2d)(in_channels, out_channels, 3, 1, 1, bias=False)
            for (in_channels, _), (out_channels, upsamples) in pairwise(layer_specs)
        )
        self.norms = nn.ModuleList(nn.BatchNorm2d(width, affine=False) for width in self.widths)
        # The last upsampling is a sub-pixel convolution, because a CPU is slow at one to three output channels.
        # The four sub-pixels start with equal weights, which avoids checkerboard artifacts.
        output_conv = nn.Conv2d(self.widths[-1], 4 * shape[0], 3, 1, 1, bias=False)
        output_conv.weight.data = output_conv.weight.data[::4].repeat_interleave(4, 0)
        self.paint = nn.Sequential(output_conv, nn.PixelShuffle(2))

    @torch.no_grad()
    def apply_focus(self, amount: float) -> None:
        """Trade diversity for typical images, in place. An `amount` of 0 changes nothing.

        This extrapolates the class embeddings away from their mean, and scales the noise down.
        """
        for table in (self.layout.weight, self.style.weight):
            table.add_(table - table.mean(0), alpha=0.4 * amount)
        noise_scale = torch.full([LATENT_SIZE], 0.9**amount)
        if self.tint is not None:
            noise_scale[:COLOR_COMPONENT_COUNT] = 0.4**amount
            self.tint.mul_(noise_scale[:, None])
        self.seed.weight.mul_(noise_scale)

    def forward(self, noise: Tensor, sources: Tensor) -> Tensor:
        """Generate images in [0, 1] of the classes `sources`."""
        features = self.seed(noise).add_(self.layout(sources))
        features = features.view(len(noise), self.initial_side, self.initial_side, -1).permute(0, 3, 1, 2)
        style = self.style(sources)
        if self.tint is not None:
            style = style + noise @ self.tint
        layer_styles = style[:, :, None, None].to(features).split([2 * width for width in self.widths], 1)
        for layer, norm, layer_style in zip([nn.Identity(), *self.hidden], self.norms, layer_styles, strict=True):
            gain, bias = layer_style.chunk(2, 1)
            features = leaky_relu(torch.addcmul(bias, norm(layer(features)), 1 + gain), NEGATIVE_SLOPE, inplace=True)
        return torch.sigmoid(self.paint(features).float())


def get_latent_size(generator: nn.Module) -> int:
    """Return the length of the noise vector of a bundled or custom generator: its attribute `latent`."""
    return cast(int, generator.latent)


def sample_noise(generator: nn.Module, labels: Tensor) -> Tensor:
    """Return one standard normal input of `generator` for each of `labels`, on their device."""
    return torch.randn(len(labels), get_latent_size(generator), device=labels.device)
