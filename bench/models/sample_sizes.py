"""The number of images that each check of a user's model takes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

MAX_SMALL_IMAGE_VALUES = 3 * 64 * 64


class SampleSizes(NamedTuple):
    """Image counts. A test set that is smaller than a count is used whole.

    Attributes:
        repeated: The random images of each repeated call that tests for randomness.
        probe: The test images on which outputs are inspected, and whose blends test for randomness.
        accuracy: The test images of the accuracy check.
        repair: The correctly classified images on which repairs are compared.
        gradient: The correctly classified images of the masking check.
        normalization: The test images of each stage of the normalization check.
    """

    repeated: int
    probe: int
    accuracy: int
    repair: int
    gradient: int
    normalization: tuple[int, int, int, int]


SMALL_IMAGE_SIZES = SampleSizes(4, 32, 200, 32, 40, (200, 1000, 3000, 10_000))
LARGE_IMAGE_SIZES = SampleSizes(1, 8, 48, 8, 12, (24, 64, 128, 256))


def is_large_image(shape: Sequence[int]) -> bool:
    """Return whether an image of `shape` has more values than one of 64 x 64 RGB pixels."""
    return math.prod(shape) > MAX_SMALL_IMAGE_VALUES


def get_sample_sizes(shape: Sequence[int]) -> SampleSizes:
    """Return the image counts for images of `shape`: channels, height, width."""
    return LARGE_IMAGE_SIZES if is_large_image(shape) else SMALL_IMAGE_SIZES
