"""Adapts a dataset to a loaded model: its channels to the model's input, and its labels to the model's outputs."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from bench.core.dataset import Dataset, Split, SplitName
from bench.core.lazy_images import LazyImages
from bench.data import class_matching, pixels
from bench.data.class_map import ClassMap
from bench.data.class_matching import OutputNames
from bench.utils.seeding import use_seed

logger = logging.getLogger(__name__)

PROBE_IMAGE_COUNT = 2


@dataclass
class DatasetAdapter:
    """Adapts a dataset to the model that `load_target` has built, before that model is validated.

    Attributes:
        dataset: The dataset. `adapt_to_model` replaces it with the adapted one.
        class_map: The user's mapping from its classes to the model's outputs, if any.
        device: The model's device.
    """

    dataset: Dataset
    class_map: ClassMap | None
    device: torch.device

    def adapt_to_model(self, model: nn.Module, prepare_model: Callable[[Tensor], nn.Module]) -> Dataset:
        """Adapt `dataset` to `model`, and return it. A model that fails is left for validation to explain.

        Args:
            model: The model as it was built, with any `class_names` and `input_size`.
            prepare_model: Takes sample images, and returns a copy of `model` that maps such images to logits.

        Raises:
            UsageError: If the classes cannot be matched to the outputs of `model`.
        """
        dataset = self.dataset
        output_names: OutputNames = getattr(model, "class_names", None) or ()
        if not (dataset.is_custom or output_names or self.class_map):
            return dataset
        channel_counts = dict.fromkeys([dataset.shape[0], *(pixels.CHANNEL_COUNTS if dataset.is_custom else ())])
        for channel_count in channel_counts:
            if output_count := self._count_outputs(prepare_model, (channel_count, *dataset.shape[1:])):
                dataset = convert_channels(dataset, channel_count)
                self.dataset = self._map_classes(dataset, output_count, output_names)
                break
        input_size = getattr(model, "input_size", None)
        if isinstance(input_size, int) and dataset.shape[1:] != (input_size, input_size):
            logger.info("The model's input size is %s: --image-size %s attacks at that size.", input_size, input_size)
        return self.dataset

    def _count_outputs(self, prepare_model: Callable[[Tensor], nn.Module], shape: Sequence[int]) -> int | None:
        """Return the number of the model's logits, or None if it returns none for images of `shape`."""
        with suppress(Exception), torch.no_grad(), use_seed(self.device, "dataset adaptation"):
            images = torch.rand(PROBE_IMAGE_COUNT, *shape, device=self.device)
            _, output_count = prepare_model(images)(images).shape
            return int(output_count)
        return None

    def _map_classes(self, dataset: Dataset, output_count: int, output_names: OutputNames) -> Dataset:
        output_names = [[names] if isinstance(names, str) else list(map(str, names)) for names in output_names]
        if len(output_names) != output_count:
            output_names = []
        if not output_names and output_count == class_matching.IMAGENET_CLASS_COUNT != len(dataset.classes):
            logger.info("The model has 1,000 unnamed outputs, which are taken to be ImageNet's classes.")
            output_names = class_matching.list_imagenet_names()
        label_map = class_matching.match_classes(dataset, output_count, output_names, self.class_map)
        if label_map is None and output_count == len(dataset.classes):
            return dataset
        own_names = dict(zip(label_map or range(len(dataset.classes)), dataset.classes, strict=True))
        reserved_names, classes = set(dataset.classes), []
        for index in range(output_count):
            name = (class_matching.get_display_name(output_names[index]) if output_names else "") or str(index)
            classes.append(own_names.get(index, f"output {index}" if name in reserved_names else name))
        return map_labels(replace(dataset, classes=tuple(classes), is_custom=True), label_map)


def _transform_splits(dataset: Dataset, transform: Callable[[Split], Split]) -> Dataset:
    def find_split(name: SplitName) -> Split | None:
        split = (dataset.find or dataset.load)(name)
        return None if split is None else transform(split)

    return replace(dataset, load=lambda name: transform(dataset.load(name)), find=find_split)


def map_labels(dataset: Dataset, label_map: Sequence[int] | None) -> Dataset:
    """Return `dataset` with each label replaced by its element of `label_map`. None changes nothing."""
    if label_map is None:
        return dataset
    labels = torch.tensor(label_map)
    mapped = _transform_splits(dataset, lambda split: Split(split.pixels, labels[split.labels]))
    return replace(mapped, label_map=tuple(label_map))


def match_channels(dataset: Dataset, image_shape: Sequence[int]) -> Dataset:
    """Return a user's `dataset` with the channel count of an image of `image_shape`, in any layout, if it has one."""
    channel_count = math.prod(image_shape) / math.prod(dataset.shape[1:])
    if dataset.is_custom and channel_count in pixels.CHANNEL_COUNTS:
        return convert_channels(dataset, int(channel_count))
    return dataset


def convert_channels(dataset: Dataset, channel_count: int) -> Dataset:
    """Return a user's `dataset` with `channel_count` channels. Reading a color image as grayscale raises."""
    if channel_count == dataset.shape[0]:
        return dataset
    shape = (channel_count, *dataset.shape[1:])

    def convert_split(split: Split) -> Split:
        images = split.pixels
        assert isinstance(images, LazyImages)

        def read_image(index: int) -> Tensor:
            return pixels.convert_channels(images.read_image(index), channel_count)

        return Split(LazyImages(read_image, images.indices, shape), split.labels)

    return replace(_transform_splits(dataset, convert_split), shape=shape)
