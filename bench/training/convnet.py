"""A small convolutional classifier, built from a one-line specification."""

import math
import re
from collections.abc import Iterable
from typing import override

import torch
from torch import Tensor, nn

from bench.utils.errors import UsageError, check_usage

ACTIVATIONS = {"relu": nn.ReLU, "silu": nn.SiLU}


def _apply_layers(layers: Iterable[nn.Module], features: Tensor) -> Tensor:
    for layer in layers:
        features = layer(features)
    return features


class Residual(nn.Sequential):
    """A sequence of layers whose output is added to its input."""

    @override
    def forward(self, input: Tensor) -> Tensor:
        return input + _apply_layers(self, input)


class InputNormalization(nn.Module):
    """Maps pixels from [0, 1] to about zero mean and unit standard deviation."""

    @override
    def forward(self, images: Tensor) -> Tensor:
        return (images - 0.5) * 4


class ImageNetNormalization(nn.Module):
    """Standardizes pixels in [0, 1] with ImageNet's channel means and standard deviations."""

    moments: Tensor

    def __init__(self) -> None:
        super().__init__()
        moments = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
        self.register_buffer("moments", moments[:, :, None, None], persistent=False)

    @override
    def forward(self, images: Tensor) -> Tensor:
        return (images - self.moments[0]) / self.moments[1]


def build_convnet(
    shape: tuple[int, int, int], outputs: int, layers: str, activation: str, batch_norm: bool
) -> nn.Sequential:
    """Build a network from images in [0, 1] to logits.

    Args:
        shape: The channels, height and width of an image.
        outputs: The number of logits.
        layers: The layers before the final linear one, as tokens separated by spaces.
            `64` or `64k4s2` is a convolution to 64 channels, with kernel 3 and stride 1 unless given.
            `res` is a residual convolution. `pool` is 2x2 max pooling. `mean` is global average pooling.
            `d256` is a dense layer of width 256.
        activation: A key of `ACTIVATIONS`.
        batch_norm: Whether batch normalization follows each convolution.

    Raises:
        UsageError: If `layers` has an unknown token, or downsamples the image below one pixel.
    """
    channels, *sides = shape

    def build_conv_block(width: int, kernel: int = 3, stride: int = 1) -> list[nn.Module]:
        block: list[nn.Module] = [nn.Conv2d(channels, width, kernel, stride, (kernel - 1) // 2, bias=not batch_norm)]
        if batch_norm:
            block.append(nn.BatchNorm2d(width))
        return [*block, ACTIVATIONS[activation]()]

    network = nn.Sequential(InputNormalization())
    for token in layers.split():
        if match := re.fullmatch(r"([1-9]\d*)(?:k([1-9]))?(?:s([1-9]))?", token):
            width, kernel, stride = int(match[1]), int(match[2] or 3), int(match[3] or 1)
            network.extend(build_conv_block(width, kernel, stride))
            channels, sides = width, [(side + (kernel - 1) // 2 * 2 - kernel) // stride + 1 for side in sides]
        elif token == "res":
            network.append(Residual(*build_conv_block(channels)))
        elif token == "pool":
            network.append(nn.MaxPool2d(2))
            sides = [side // 2 for side in sides]
        elif token == "mean":
            network.append(nn.AvgPool2d((sides[0], sides[1])))
            sides = [1, 1]
        elif match := re.fullmatch(r"d([1-9]\d*)", token):
            network.extend(
                [nn.Flatten(), nn.Linear(channels * math.prod(sides), int(match[1])), ACTIVATIONS[activation]()]
            )
            channels, sides = int(match[1]), [1, 1]
        else:
            raise UsageError(f"unknown layer {token!r}; expected layers such as '32 pool 64k4s2 res mean d128'")
        check_usage(
            min(sides) >= 1, f"layers must keep at least 1 pixel of a {min(shape[1:])}-pixel side, got {layers!r}"
        )
    return network.extend([nn.Flatten(), nn.Linear(channels * math.prod(sides), outputs)])


def extract_penultimate_features(network: nn.Module, images: Tensor) -> Tensor:
    """Return the input of the last layer of `network`, which is a result of `build_convnet`."""
    return _apply_layers(list(network.children())[:-1], images)
