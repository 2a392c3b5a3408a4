"""The common form of a user's images, and its conversion to a `Dataset`."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bench.core.dataset import Dataset, Split, SplitName
from bench.core.lazy_images import LazyImages
from bench.data import pixels
from bench.plugins import registry
from bench.utils.errors import UsageError, check_usage, wrap_user_errors

MAX_CLASS_COUNT = 100_000
MAX_SMALL_IMAGE_SIZE = 64
LARGE_IMAGE_EPS = {"linf": 4 / 255, "l2": 3.0}
"""The usual bounds on ImageNet."""
COLOR_SAMPLE_COUNT = 32
GOLDEN_RATIO = (1 + 5**0.5) / 2
IMAGE_SIZE_HINT = "Pass --image-size N, such as 224, to resize and crop them (image_size=N in Python)"


class ImageSource(NamedTuple):
    """One split of a user's data, in its own order.

    Attributes:
        read_image: Returns the pixels of the image at an index, as `bench.data.pixels` converts them.
        labels: The class index of each image, int64.
        shape: The greatest number of channels, and the height and width of the first image.
        classes: The class names, or None if the labels are only numbers.
        describe_image: Returns the name of the image at an index, for error messages.
    """

    read_image: Callable[[int], Tensor]
    labels: Tensor
    shape: tuple[int, int, int]
    classes: tuple[str, ...] | None
    describe_image: Callable[[int], str] = "image {}".format


type SourceLoader = Callable[[], ImageSource]


def parse_labels(values: object, classes: tuple[str, ...] | None) -> tuple[Tensor, tuple[str, ...] | None]:
    """Convert labels that are indices, one-hot rows or names to indices.

    Returns:
        The indices, and `classes`. For labels that are names, `classes` defaults to the sorted names.

    Raises:
        UsageError: If a label is not a class.
    """
    labels = pixels.convert_to_array(values)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and labels.dtype.kind in "buif" and np.isin(labels, (0, 1)).all():
        check_usage(bool((labels.sum(1) == 1).all()), "each one-hot label must have exactly one class")
        labels = labels.argmax(1)
    check_usage(labels.ndim == 1, f"labels must have shape (N,) or be one-hot, got shape {labels.shape}")
    check_usage(len(labels) > 0, "there are no images")
    if labels.dtype.kind not in "buif":
        names = labels.astype(str).tolist()
        classes = classes or tuple(sorted(set(names)))
        indices = {name: index for index, name in enumerate(classes)}
        if unknown_names := set(names) - indices.keys():
            raise UsageError(f"the label {min(unknown_names)!r} is not one of the class names")
        return torch.tensor([indices[name] for name in names]), classes
    class_count = len(classes) if classes else MAX_CLASS_COUNT
    labels = labels.astype(np.float64)
    invalid_labels = labels[~((labels >= 0) & (labels < class_count) & (labels == labels.round()))]
    if len(invalid_labels) > 0:
        raise UsageError(f"labels must be integers from 0 to {class_count - 1:,}, got {invalid_labels[0]:g}")
    return torch.from_numpy(labels.astype(np.int64)), classes


def compute_ranks_in_class(labels: Tensor) -> Tensor:
    """Return, for each of `labels`, the number of earlier labels that are equal to it."""
    sorted_labels, order = labels.sort(stable=True)
    ranks = torch.arange(len(labels)) - torch.searchsorted(sorted_labels, sorted_labels)
    return torch.empty_like(ranks).scatter_(0, order, ranks)


def interleave_classes(labels: Tensor) -> Tensor:
    """Return the order in which to take the images that have `labels`.

    If each class is contiguous, the order starts with one image of each class, and then keeps the proportions of the
    classes. Any other order is kept.
    """
    if len(labels.unique_consecutive()) > len(labels.unique()):
        return torch.arange(len(labels))
    quantiles = compute_ranks_in_class(labels).double() / labels.bincount()[labels]
    # Adjacent classes are often related, so a subset with fewer images than classes is spread evenly over them.
    class_order = (labels.double() * GOLDEN_RATIO).frac().argsort(stable=True)
    return class_order[quantiles[class_order].argsort(stable=True)]


def _read_image(source: ImageSource, shape: tuple[int, int, int], image_size: int | None, index: int) -> Tensor:
    """Read the image `index` of `source`, and convert it to `shape`."""
    description = source.describe_image(index)
    image = wrap_user_errors(lambda: source.read_image(index), f"cannot read {description}")
    if image_size is not None:
        image = pixels.resize_and_crop(image, image_size)
    check_image_size(description, (image.shape[1], image.shape[2]), shape[1:])
    return pixels.convert_channels(image, shape[0])


def check_image_size(description: str, size: tuple[int, int], expected_size: tuple[int, int]) -> None:
    """Raise a `UsageError` if `size`, the height and width of the image `description`, is not `expected_size`."""
    if size != expected_size:
        raise UsageError(
            f"the images have different sizes: {description} is {size[1]}x{size[0]}, but the first test image is "
            f"{expected_size[1]}x{expected_size[0]}. {IMAGE_SIZE_HINT}"
        )


def _has_equal_channels(split: Split) -> bool:
    """Return whether the first images of `split` are gray, although they are stored as RGB."""
    images = split.pixels[:COLOR_SAMPLE_COUNT]
    return bool((images == images[:, :1]).all())


def build_dataset(name: str, test: ImageSource, load_train: SourceLoader | None, image_size: int | None) -> Dataset:
    """Build a dataset that reads its images on demand.

    Args:
        name: The name in records and tables.
        test: The images to attack.
        load_train: Returns the training images, if there are any.
        image_size: The side of the square to which each image is resized and cropped, if any.

    Returns:
        The dataset. Its default bounds and PGD steps are those of the standard benchmark with the most similar images.
    """
    shape = test.shape if image_size is None else (test.shape[0], image_size, image_size)

    @cache
    def find_split(split: SplitName) -> Split | None:
        source = test
        if split == "train":
            if load_train is None:
                return None
            source = load_train()
        order = interleave_classes(source.labels)
        return Split(LazyImages(partial(_read_image, source, shape, image_size), order, shape), source.labels[order])

    def load_split(split: SplitName) -> Split:
        if (result := find_split(split)) is None:
            raise UsageError(
                f"this attack learns from training images, but the dataset {name} has none: add a train/ directory, "
                "or x_train and y_train"
            )
        return result

    is_like_mnist = shape[1:] == (28, 28) and (shape[0] == 1 or _has_equal_channels(load_split("test")))
    benchmark: Dataset = registry.load_plugin("datasets", "mnist" if is_like_mnist else "cifar10")
    return Dataset(
        name=name,
        shape=shape,
        classes=test.classes or tuple(map(str, range(int(test.labels.max()) + 1))),
        test_size=len(test.labels),
        eps=LARGE_IMAGE_EPS if min(shape[1:]) > MAX_SMALL_IMAGE_SIZE else benchmark.eps,
        pgd_steps=benchmark.pgd_steps,
        pgd_step=benchmark.pgd_step,
        load=load_split,
        find=find_split,
        is_custom=True,
    )
