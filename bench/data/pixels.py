"""Converts one image, in any common layout and scale, to CHW pixels from 0 to 255."""

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from bench.storage.arrays import Array
from bench.utils.errors import UsageError, check_usage

CHANNEL_COUNTS = (1, 3)
RANGE_TOLERANCE = 1e-4
"""The rounding error allowed at the ends of the range [0, 1]."""
LEVEL_TOLERANCE = 1e-3
"""The distance from an 8-bit level up to which a float32 value is that level."""


def convert_to_array(values: object) -> Array:
    """Return a tensor on any device, an array or a sequence as an array, without a copy if possible."""
    if isinstance(values, Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    return np.asarray(values)


def convert_layout(image: Array) -> Array:
    """Return a view of an HW, CHW or HWC `image` as CHW.

    Raises:
        UsageError: If not exactly one of its first and last axes can be the channels.
    """
    if image.ndim == 2 and image.size > 0:
        return image[None]
    check_usage(
        image.ndim == 3 and image.size > 0 and (image.shape[0] in CHANNEL_COUNTS or image.shape[2] in CHANNEL_COUNTS),
        f"an image must have shape (H, W), (C, H, W) or (H, W, C) with 1 or 3 channels, got {image.shape}",
    )
    if image.shape[2] not in CHANNEL_COUNTS:
        return image
    check_usage(image.shape[0] not in CHANNEL_COUNTS, f"the image shape {image.shape} is ambiguous: it is CHW or HWC")
    return image.transpose(2, 0, 1)


def check_value_range(min_value: float, max_value: float, scale: int) -> None:
    """Raise a `UsageError` unless `min_value` and `max_value` are in [0, `scale`]."""
    if not (min_value >= -RANGE_TOLERANCE and max_value <= scale + RANGE_TOLERANCE):
        raise UsageError(
            f"pixels must be floats in [0, 1] or integers from 0 to 255, got {min_value:.4g} to {max_value:.4g}. "
            "If the images are normalized, move the normalization into the model"
        )


def convert_values(image: Array, scale: int) -> Tensor:
    """Rescale `image` from [0, `scale`] to [0, 255]: as uint8 if that loses nothing, and else as float32."""
    if image.dtype == np.uint8 and scale == 255:
        return torch.from_numpy(image.copy())
    check_value_range(float(image.min()), float(image.max()), scale)
    values = (image.astype(np.float32, order="C") * np.float32(255 / scale)).clip(0, 255)
    levels = values.round()
    tolerance = 255 * float(np.finfo(np.float16).epsneg) if image.dtype == np.float16 else LEVEL_TOLERANCE
    return torch.from_numpy(levels.astype(np.uint8) if np.abs(values - levels).max() <= tolerance else values)


def convert_pil_image(image: Image.Image) -> Tensor:
    """Return the pixels of `image`, rotated as its EXIF tag says and without its alpha channel."""
    if "exif" in image.info:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # `convert` would clip these at 255.
        return convert_values(np.asarray(image)[None], 1 if image.mode == "F" else 2**16 - 1)
    if image.mode == "P":
        image = image.convert("RGBA")  # A direct conversion warns about a palette's transparency.
    return convert_values(_extract_channels(image), 255)


def _extract_channels(image: Image.Image) -> Array:
    """Return an 8-bit `image` as a CHW array."""
    array = np.asarray(image.convert("L" if count_channels(image) == 1 else "RGB"))
    return array.reshape(image.height, image.width, -1).transpose(2, 0, 1)


def count_channels(image: Image.Image) -> int:
    """Return 1 if `image` has a grayscale mode, and else 3."""
    return 1 if image.mode != "P" and Image.getmodebase(image.mode) == "L" else 3


def convert_image(image: object) -> Tensor:
    """Return the pixels of a PIL image, a tensor or an array. Floats must be in [0, 1]."""
    if isinstance(image, Image.Image):
        return convert_pil_image(image)
    array = convert_to_array(image)
    check_usage(array.dtype.kind in "buif", f"an image must be a tensor, an array or a PIL image, got {type(image)}")
    return convert_values(convert_layout(array), 255 if array.dtype.kind in "ui" else 1)


def convert_channels(pixels: Tensor, channel_count: int) -> Tensor:
    """Convert CHW `pixels` between grayscale and RGB.

    Raises:
        UsageError: If the conversion would lose color.
    """
    if len(pixels) == channel_count:
        return pixels
    check_usage(bool((pixels == pixels[:1]).all()), "an image is in color, but the model takes one channel")
    return pixels[:1].expand(channel_count, -1, -1)


def resize_and_crop(pixels: Tensor, size: int) -> Tensor:
    """Resize the shorter side of CHW `pixels` to `size`, with antialiasing, and return the central square."""
    # Importing it takes a second.
    from torchvision.transforms.v2 import functional  # type: ignore[import-untyped, unused-ignore]

    cropped: Tensor = functional.center_crop(functional.resize(pixels, [size]), [size])
    return cropped.clamp(0, 255)
