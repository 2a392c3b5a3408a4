"""Converts between any dataset and the form that the GANs need: square images, and classes labeled from 0."""

from dataclasses import replace
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from bench import Batch, Dataset, FitContext
from bench.core.dataset import Split, SplitName
from bench.data import small_images

MIN_SIDE = 16
MAX_SMALL_SIDE = 32
"""Up to this side, a generator upsamples twice. Above it, three times."""


class Canvas:
    """The smallest square that a generator can produce and that contains an image in its top left corner.

    For MNIST and CIFAR-10, each conversion is the identity.

    Attributes:
        dataset: The dataset with padded images and only its own classes. Its splits are loaded on first use.
    """

    def __init__(self, dataset: Dataset) -> None:
        self._original = dataset
        channel_count, self._height, self._width = dataset.shape
        side = max(self._height, self._width, MIN_SIDE)
        side += -side % (4 if side <= MAX_SMALL_SIDE else 8)
        in_memory = small_images.cache_in_memory(dataset)

        @cache
        def load_split(name: SplitName) -> Split:
            pixels, labels = in_memory.load(name)
            return Split(pad(pixels[:], (0, side - self._width, 0, side - self._height), "replicate"), labels)

        self.dataset = replace(in_memory, shape=(channel_count, side, side), load=load_split)

    def crop_images(self, images: Tensor) -> Tensor:
        """Return the part of `images` that has the original shape."""
        return images[:, :, : self._height, : self._width]

    def _convert_labels(self, labels: Tensor) -> Tensor:
        return self._original.restore_labels(labels.cpu()).to(labels.device)

    def convert_batch(self, batch: Batch) -> Batch:
        """Return an unrestricted `batch` with the labels and the target classes of `dataset`."""
        targets = None if batch.targets is None else self._convert_labels(batch.targets)
        return replace(batch, labels=self._convert_labels(batch.labels), targets=targets, dataset=self.dataset)

    def convert_context(self, context: FitContext) -> FitContext:
        """Return `context` with `dataset`, and with its label for any target class."""
        target_class = context.target_class
        if target_class is not None:
            target_class = small_images.list_own_labels(self._original).index(target_class)
        return replace(context, dataset=self.dataset, target_class=target_class)

    def convert_model(self, model: nn.Module, device: torch.device) -> nn.Module:
        """Return `model` for padded images. The logits of the dataset's classes come first, and then any others."""
        labels = small_images.list_own_labels(self._original)
        order = [*labels, *(label for label in range(len(self._original.classes)) if label not in labels)]
        return _ConvertedModel(model, self, torch.tensor(order, device=device))


class _ConvertedModel(nn.Module):
    def __init__(self, model: nn.Module, canvas: Canvas, output_order: Tensor) -> None:
        super().__init__()
        self.model, self.canvas, self.output_order = model, canvas, output_order

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.model(self.canvas.crop_images(images))
        return logits.index_select(1, self.output_order)
