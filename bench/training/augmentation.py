"""Random transforms that preserve an image's class. Each image gets its own random parameters."""

import torch
from torch import Tensor


def shift_images(images: Tensor, pixels: int) -> Tensor:
    """Translate each image by up to `pixels` along each axis, with replicate padding."""
    if pixels == 0:
        return images
    offsets = torch.randint(-pixels, pixels + 1, (2, len(images), 1, 1, 1), device=images.device)
    for axis, axis_offsets in zip((2, 3), offsets, strict=True):
        side = images.shape[axis]
        indices = (torch.arange(side, device=images.device) + axis_offsets).clamp(0, side - 1)
        images = images.gather(axis, indices.transpose(axis, 3).expand_as(images))
    return images


def zoom_images(images: Tensor, side: int, max_change: float) -> Tensor:
    """Resample square `images` to `side` pixels, with a random scale and offset on each axis.

    The scale changes by up to the fraction `max_change`, and the offset is up to half this fraction of the side.
    """
    scale, offset = torch.empty(2, 2, len(images), 1, 1, 1, device=images.device).uniform_(-max_change, max_change)
    return resample_images(images, side, 1 + scale, offset / 2)


def resample_images(images: Tensor, side: int, scales: Tensor | float, offsets: Tensor) -> Tensor:
    """Resample with a Lanczos kernel and replicate padding.

    It is two matrix products, whose backward pass is faster than that of `grid_sample` and is deterministic.

    Args:
        images: Square NCHW images.
        side: The height and width of the result.
        scales: The extent of the sampled region, as a fraction of the side. It broadcasts to `offsets`.
        offsets: The offset of that region as such a fraction, for each axis and image: of shape (2, N, 1, 1, 1).

    Returns:
        The resampled images. They are not clipped, and the kernel can overshoot the range of `images`.
    """
    input_side = images.shape[2]
    centers = (torch.arange(side, device=images.device)[:, None] + 0.5) / side - 0.5
    positions = ((centers * scales + offsets + 0.5) * input_side - 0.5).clamp(0, input_side - 1)
    distances = (positions - torch.arange(input_side, device=images.device)).clamp(-2, 2)
    kernels = distances.sinc() * (distances / 2).sinc()
    row_weights, column_weights = kernels / kernels.sum(-1, keepdim=True)
    resampled: Tensor = row_weights @ images @ column_weights.mT
    return resampled


def flip_images(images: Tensor) -> Tensor:
    """Flip each image horizontally with probability 0.5."""
    return torch.where(torch.rand_like(images[:, :1, :1, :1]) < 0.5, images.flip(3), images)


def add_noise(images: Tensor, max_strength: float) -> Tensor:
    """Add Gaussian noise with a standard deviation that is uniform in [0, `max_strength`], and clip to [0, 1]."""
    if max_strength == 0:
        return images
    return (images + torch.randn_like(images) * torch.rand_like(images[:, :1, :1, :1]) * max_strength).clamp(0, 1)


def jitter_colors(images: Tensor, max_strength: float) -> Tensor:
    """Change contrast, saturation and tint, with a strength that is uniform in [0, `max_strength`]."""
    if max_strength == 0:
        return images
    mean, gray = images.mean((1, 2, 3), keepdim=True), images.mean(1, keepdim=True)
    strength = torch.rand_like(mean) * max_strength
    contrast, saturation = (1 + strength * torch.empty_like(mean).uniform_(-1, 1) for _ in range(2))
    tint = strength * torch.randn_like(images[:, :, :1, :1]) / 6
    return (mean + (gray + (images - gray) * saturation - mean) * contrast + tint).clamp(0, 1)
