"""Reads a torch `Dataset`, or any other sequence of image and label pairs."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Subset

from bench.data import pixels
from bench.data.sources import ImageSource, parse_labels
from bench.utils.errors import UsageError, check_usage

PROBE_IMAGE_COUNT = 16
"""The number of images that are read twice, to detect a random transform."""
IMAGE_KEYS = ("image", "img", "pixel_values")
LABEL_KEYS = ("label", "labels", "fine_label")


def open_item_sequence(items: Any) -> ImageSource:
    """Wrap `items`, which has a length and returns an image and its label for each index.

    Raises:
        UsageError: If an item has another form, or differs between two reads.
    """
    check_usage(len(items) > 0, "there are no images")
    read_image = partial(_read_image, items)
    shapes = []
    for index in range(min(PROBE_IMAGE_COUNT, len(items))):
        image = read_image(index)
        check_usage(
            torch.equal(image, read_image(index)),
            f"image {index} differs between two reads: remove the random transforms from a test set",
        )
        shapes.append(image.shape)
    raw_labels = _get_declared_labels(items)
    if raw_labels is None:
        raw_labels = [pixels.convert_to_array(_split_item(items[index])[1]) for index in range(len(items))]
    labels, classes = parse_labels(raw_labels, _get_class_names(items))
    return ImageSource(read_image, labels, (max(shape[0] for shape in shapes), shapes[0][1], shapes[0][2]), classes)


def _split_item(item: object) -> tuple[object, object]:
    """Return the image and the label of a tuple or a dict."""
    if isinstance(item, Mapping):
        values = [next((item[key] for key in keys if key in item), None) for keys in (IMAGE_KEYS, LABEL_KEYS)]
        check_usage(all(value is not None for value in values), f"an item needs image and label, got {list(item)}")
        return values[0], values[1]
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise UsageError(f"each item must be a pair of an image and a label, got {type(item).__name__}")
    return item[0], item[1]


def _read_image(items: Any, index: int) -> Tensor:
    return pixels.convert_image(_split_item(items[index])[0])


def _get_declared_labels(items: Any) -> Any:
    """Return the labels of an unmodified torchvision dataset, which need no decoding of images, and else None."""
    if type(items) is Subset:
        labels = _get_declared_labels(items.dataset)
        return None if labels is None else pixels.convert_to_array(labels)[pixels.convert_to_array(items.indices)]
    is_unmodified = type(items).__module__.startswith("torchvision.") and not getattr(items, "target_transform", None)
    labels = getattr(items, "targets", None) if is_unmodified else None
    if labels is None or not hasattr(items, "samples"):
        return labels
    return [label for _, label in items.samples]  # Users filter the `samples` of an `ImageFolder`, not its `targets`.


def _get_class_names(items: Any) -> tuple[str, ...] | None:
    if isinstance(items, Subset):
        return _get_class_names(items.dataset)
    names = getattr(items, "wnids", None) or getattr(items, "classes", None)
    if not isinstance(names, list | tuple) or getattr(items, "target_transform", None):
        return None
    return tuple(map(str, names))
