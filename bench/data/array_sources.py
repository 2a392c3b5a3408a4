"""Reads images and labels from tensors, from arrays, or from the named arrays of a dict or an `.npz` file."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from bench.core.lazy_images import compute_chunk_size
from bench.data import pixels
from bench.data.npz import StoredArray
from bench.data.sources import ImageSource, SourceLoader, parse_labels
from bench.storage.arrays import Array
from bench.utils.errors import UsageError, check_usage

TEST_KEYS = (("images", "labels"), ("x_test", "y_test"), ("test_images", "test_labels"), ("x", "y"))
TRAIN_KEYS = (("x_train", "y_train"), ("train_images", "train_labels"))
CLASS_NAMES_KEY = "classes"


def open_arrays(images: Any, labels: Any, classes: tuple[str, ...] | None = None) -> ImageSource:
    """Wrap `images`, which are NCHW, NHWC or NHW, and their `labels`, without copying the images.

    Raises:
        UsageError: If a shape, a data type or a value is invalid.
    """
    array = images if isinstance(images, StoredArray) else pixels.convert_to_array(images)
    check_usage(
        len(array.shape) in (3, 4) and 0 not in array.shape,
        f"images must have shape (N, C, H, W), (N, H, W, C) or (N, H, W), got {array.shape}",
    )
    check_usage(array.dtype.kind in "buif", f"images must be integers or floats, got dtype {array.dtype}")
    indices, classes = parse_labels(labels[:] if isinstance(labels, StoredArray) else labels, classes)
    check_usage(len(indices) == len(array), f"there are {len(array):,} images, but {len(indices):,} labels")
    channel_count, height, width = pixels.convert_layout(array[0]).shape
    reader = partial(_read_image, array, _detect_scale(array))
    return ImageSource(reader, indices, (channel_count, height, width), classes)


def _read_image(images: Array | StoredArray, scale: int, index: int) -> Tensor:
    return pixels.convert_values(pixels.convert_layout(images[index]), scale)


def _detect_scale(images: Array | StoredArray) -> int:
    """Return the value of a white pixel: 1 if no value exceeds 1, and 255 if all are integers up to 255."""
    if images.dtype == np.uint8:
        return 255
    chunk_size = compute_chunk_size(images.shape[1:])
    extremes, is_integral = [], True
    for start in range(0, len(images), chunk_size):
        chunk = images[start : start + chunk_size]
        extremes += [float(chunk.min()), float(chunk.max())]
        is_integral = is_integral and (chunk.dtype.kind != "f" or np.array_equal(chunk, chunk.round()))
    min_value, max_value = float(np.min(extremes)), float(np.max(extremes))
    scale = 255 if is_integral and max_value > 1 else 1
    pixels.check_value_range(min_value, max_value, scale)
    return scale


def open_named_arrays(names: Iterable[str], get_array: Callable[[str], Any]) -> tuple[ImageSource, SourceLoader | None]:
    """Find the images and the labels among `names`, ignoring case, and get each from `get_array`.

    Returns:
        The test images, and a function that opens the training images if there are any.

    Raises:
        UsageError: If `names` has no pair of `TEST_KEYS`.
    """
    names_by_key = {name.lower(): name for name in names}

    def find_pair(pairs: Sequence[tuple[str, str]]) -> list[str] | None:
        return next(([names_by_key[key] for key in pair] for pair in pairs if set(pair) <= names_by_key.keys()), None)

    test_names, train_names = find_pair(TEST_KEYS), find_pair(TRAIN_KEYS)
    if test_names is None:
        actual = ", ".join(names_by_key.values()) or "none"
        raise UsageError(f"the arrays must be named images and labels, or x_test and y_test, got {actual}")
    classes = None
    if CLASS_NAMES_KEY in names_by_key:
        classes = tuple(np.asarray(get_array(names_by_key[CLASS_NAMES_KEY])[:]).astype(str).ravel().tolist())
    test = open_arrays(get_array(test_names[0]), get_array(test_names[1]), classes)
    if train_names is None:
        return test, None
    return test, lambda: open_arrays(get_array(train_names[0]), get_array(train_names[1]), test.classes)
