"""Prepares a dataset for the generators and the judge that are trained on it, and states their limits."""

from dataclasses import replace
from functools import cache

import torch

from bench.core.dataset import Dataset, Split, SplitName
from bench.core.lazy_images import compute_chunk_size
from bench.utils.errors import describe_exception

MIN_SIDE, MAX_SIDE = 8, 64
MAX_CLASS_COUNT = 100
MIN_TRAINING_COUNT = 500
MAX_IMAGE_COUNT = 60_000
"""The number of images of each split that are held in memory, and so the most that training uses."""


def list_own_labels(dataset: Dataset) -> list[int]:
    """Return the label of each of the dataset's own classes, which may be only some of a model's outputs."""
    return list(dataset.label_map or range(len(dataset.classes)))


def describe_exceeded_limit(dataset: Dataset) -> str | None:
    """Return the reason why no generator or judge can be trained on `dataset`, or None. It downloads nothing."""
    _, height, width = dataset.shape
    if not MIN_SIDE <= min(height, width) <= max(height, width) <= MAX_SIDE:
        return f"each image side must be from {MIN_SIDE} to {MAX_SIDE} pixels, got {height}x{width} (see --image-size)"
    class_count = len(list_own_labels(dataset))
    if not 2 <= class_count <= MAX_CLASS_COUNT:
        return f"the dataset must have from 2 to {MAX_CLASS_COUNT} classes, got {class_count:,}"
    try:
        train = (dataset.find or dataset.load)("train")
    except Exception as error:  # The function of a dataset without a training split may raise anything.
        return f"its training split cannot be loaded: {describe_exception(error)}"
    if train is None and not dataset.is_custom:  # It is downloaded on first use.
        return None
    image_count = 0 if train is None else len(train.labels)
    if train is None or image_count < MIN_TRAINING_COUNT:
        return (
            f"the dataset must have at least {MIN_TRAINING_COUNT} training images, in a train/ directory or in "
            f"x_train and y_train, got {image_count}"
        )
    if missing_labels := set(list_own_labels(dataset)) - set(train.labels.tolist()):
        return f"each class must have a training image, but {dataset.classes[min(missing_labels)]!r} has none"
    return None


def cache_in_memory(dataset: Dataset) -> Dataset:
    """Return `dataset` with only its own classes, labeled from 0, and with each split decoded once to 8 bits.

    A split of more than `MAX_IMAGE_COUNT` images is reduced to a fixed random subset.
    """

    @cache
    def load_split(name: SplitName) -> Split:
        split = dataset.load(name)
        if len(split.labels) > MAX_IMAGE_COUNT:
            permutation = torch.randperm(len(split.labels), generator=torch.Generator().manual_seed(0))
            split = split.select(permutation[:MAX_IMAGE_COUNT].sort().values)
        chunks = split.pixels.split(compute_chunk_size(dataset.shape))
        pixels = torch.cat([chunk.float().round().byte() for chunk in chunks])
        return Split(pixels, dataset.restore_labels(split.labels))

    classes = tuple(dataset.classes[label] for label in list_own_labels(dataset))
    return replace(dataset, classes=classes, label_map=None, load=load_split, find=None)
