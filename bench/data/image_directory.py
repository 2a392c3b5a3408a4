"""Reads a directory that has a subdirectory of images for each class."""

import logging
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from PIL import ExifTags, Image
from torch import Tensor

from bench.data import pixels
from bench.data.sources import ImageSource, SourceLoader, check_image_size
from bench.utils.errors import UsageError, check_usage, wrap_user_errors

logger = logging.getLogger(__name__)

IMAGE_SUFFIXES = (".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
TEST_DIRECTORY_NAMES = ("test", "testing", "val", "valid", "validation")
"""In order of preference."""
TRAIN_DIRECTORY_NAMES = ("train", "training")
SYSTEM_NAMES = ("__macosx", "__pycache__", "@eadir", "desktop.ini", "thumbs.db")
TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)
"""The EXIF orientations that exchange the width and the height."""


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in SYSTEM_NAMES


def _is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def _list_subdirectories(directory: Path) -> list[str]:
    return sorted(path.name for path in directory.iterdir() if path.is_dir() and _is_visible(path.name))


def _find_split_directory(root: Path, names: Sequence[str]) -> Path | None:
    """Return the first subdirectory of `root` with one of `names` that has classes. A class may be named `train`."""
    paths = {name.lower(): root / name for name in _list_subdirectories(root)}
    return next((paths[name] for name in names if name in paths and _list_subdirectories(paths[name])), None)


def open_image_directory(root: Path, *, check_sizes: bool) -> tuple[ImageSource, SourceLoader | None]:
    """List the images in `root`, and read their headers.

    Args:
        root: The directory of the classes, or of `test` or `val` and an optional `train`.
        check_sizes: Whether all test images must have the same size.

    Returns:
        The test images, and a function that lists the training images if there are any.

    Raises:
        UsageError: If `root` has another layout, or a test image is unreadable or has another size.
    """
    test_directory = _find_split_directory(root, TEST_DIRECTORY_NAMES)
    train_directory = _find_split_directory(root, TRAIN_DIRECTORY_NAMES)
    if train_directory and not test_directory:
        raise UsageError(
            f"{root} has no test/ or val/ with a subdirectory for each class. "
            f"To attack the training images, pass --dataset {train_directory}"
        )
    test_directory = test_directory or root
    test_classes = _list_subdirectories(test_directory)
    check_usage(bool(test_classes), f"{root} must have a subdirectory of images for each class, but has none")
    classes = tuple(sorted({*test_classes, *(_list_subdirectories(train_directory) if train_directory else ())}))
    if test_directory != root:
        logger.info("Reading the test images from %s.", test_directory)
    test = _open_split(test_directory, classes, None, check_sizes=check_sizes)
    if train_directory is None:
        return test, None
    return test, partial(_open_split, train_directory, classes, test.shape, check_sizes=False)


def _raise_error(error: OSError) -> None:
    raise UsageError(f"cannot list {error.filename}: {error.strerror}") from error


def _list_files(directory: Path) -> list[str]:
    """Return the visible files under `directory`, sorted by directory and then by name, as torchvision does."""
    files = []
    for parent, subdirectories, names in os.walk(directory, onerror=_raise_error, followlinks=True):
        subdirectories[:] = filter(_is_visible, subdirectories)
        files += [(parent, name) for name in names if _is_visible(name)]
    return [f"{parent}{os.sep}{name}" for parent, name in sorted(files)]


def _open_split(
    directory: Path, classes: tuple[str, ...], shape: tuple[int, int, int] | None, *, check_sizes: bool
) -> ImageSource:
    """List the images of `classes` in `directory`. Their headers are read only if `shape` is None."""
    paths, labels = [], []
    skipped_paths = [str(path) for path in directory.glob("[!.]*") if path.is_file() and _is_image_name(path.name)]
    for label, name in enumerate(classes):
        for path in _list_files(directory / name) if (directory / name).is_dir() else ():
            if _is_image_name(path):
                paths.append(path)
                labels.append(label)
            else:
                skipped_paths.append(path)
    check_usage(bool(paths), f"the subdirectories of {directory} have no image ({', '.join(IMAGE_SUFFIXES)})")
    if skipped_paths:
        logger.warning("Skipped %s, such as %s.", _describe_skipped_files(len(skipped_paths)), skipped_paths[0])
    shape = shape or _read_common_shape(paths, check_sizes=check_sizes)
    return ImageSource(partial(_decode_image, paths), torch.tensor(labels), shape, classes, paths.__getitem__)


def _describe_skipped_files(count: int) -> str:
    return "1 file that is not an image of a class" if count == 1 else f"{count:,} files that are not images of a class"


def _read_common_shape(paths: Sequence[str], *, check_sizes: bool) -> tuple[int, int, int]:
    """Return the greatest channel count among `paths`, and the size of the first."""
    shapes = [wrap_user_errors(partial(_read_shape, path), f"cannot read {path}") for path in paths]
    if check_sizes:
        for path, shape in zip(paths, shapes, strict=True):
            check_image_size(path, shape[1:], shapes[0][1:])
    return max(shape[0] for shape in shapes), *shapes[0][1:]


def _read_shape(path: str) -> tuple[int, int, int]:
    with Image.open(path) as image:
        width, height = image.size
        if "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation) in TRANSPOSING_ORIENTATIONS:
            width, height = height, width
        return pixels.count_channels(image), height, width


def _decode_image(paths: Sequence[str], index: int) -> Tensor:
    with Image.open(paths[index]) as image:
        return pixels.convert_pil_image(image)
