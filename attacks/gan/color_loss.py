"""A loss that prevents a generator from collapsing to one color scheme per class."""

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from bench.core.dataset import Split

THUMBNAIL_SIDE = 2
COLOR_COMPONENT_COUNT = 8
"""The number of leading noise values that determine an image's colors."""
PCA_SAMPLE_COUNT = 20_000
MIN_VARIANCE = 1e-4
"""Gray images that are stored as RGB have fewer axes with any variance than `COLOR_COMPONENT_COUNT`."""


def _compute_thumbnails(images: Tensor) -> Tensor:
    return adaptive_avg_pool2d(images, THUMBNAIL_SIDE).flatten(1)


class ColorLoss:
    """Ties an image's thumbnail to its leading noise values, along the within-class principal axes of real ones.

    Args:
        train: The real images.
        class_count: The number of classes.
    """

    def __init__(self, train: Split, class_count: int) -> None:
        images, labels = train.take(slice(PCA_SAMPLE_COUNT))
        thumbnails = _compute_thumbnails(images)
        class_means = torch.stack([thumbnails[labels == label].mean(0) for label in range(class_count)])
        self.class_means = class_means.where(class_means.isfinite(), thumbnails.mean(0))  # The sample may lack a class.
        variances, axes = torch.linalg.eigh((thumbnails - self.class_means[labels]).T.cov().cpu())
        axes = axes * axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()  # The same signs on every machine.
        self.whitening_matrix = (axes / variances.clamp(min=MIN_VARIANCE).sqrt())[:, -COLOR_COMPONENT_COUNT:].to(
            images.device
        )

    def compute_loss(self, images: Tensor, noise: Tensor, labels: Tensor) -> Tensor:
        """Return the mean squared error between the whitened thumbnails of `images` and their `noise`."""
        with torch.autocast(images.device.type, enabled=False):
            components = (_compute_thumbnails(images) - self.class_means[labels]) @ self.whitening_matrix
            errors: Tensor = components - noise[:, :COLOR_COMPONENT_COUNT]
        return errors.square().mean()
