"""A dataset that has no bundled generator or judge, and a robust model for it: colored numbers from 00 to 19."""

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from bench.targets.classifiers.bundled import mnist_robust
from bench.targets.datasets.mnist import MNIST


def build_split(digits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Put a random 0 or 1 before each digit, and return 3x16x32 images with their numbers."""
    generator = torch.Generator().manual_seed(0)
    digits = interpolate(digits, 16, mode="bilinear", antialias=True).clamp(0, 1)
    candidates = (labels < 2).nonzero()[:, 0]
    tens = candidates[torch.randint(len(candidates), [len(labels)], generator=generator)]
    colors = torch.rand(len(labels), 3, 1, 1, generator=generator)
    return torch.cat([digits[tens], digits], 3) * (colors / colors.amax(1, keepdim=True)), 10 * labels[tens] + labels


def load_dataset() -> dict[str, tuple[Tensor, Tensor]]:
    """Return 20,000 training images and 2,000 test images."""
    return {
        "train": build_split(*MNIST.load("train").take(slice(20_000))),
        "test": build_split(*MNIST.load("test").take(slice(2000))),
    }


class NumberReader(nn.Module):
    """Applies the robust MNIST model to the brightest channel of each half."""

    def __init__(self) -> None:
        super().__init__()
        self.digit_reader = mnist_robust()

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits of the 20 numbers."""
        halves = interpolate(images.amax(1, keepdim=True), (28, 56), mode="bilinear").chunk(2, 3)
        tens, units = self.digit_reader(torch.cat(halves)).chunk(2)
        return (tens[:, :2, None] + units[:, None]).flatten(1)


def load_model() -> nn.Module:
    """Return the model."""
    return NumberReader().eval()
