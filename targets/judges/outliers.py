"""Images that belong to no class, made from real ones. The judges are trained to reject them."""

import random
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad


def shuffle_tiles(images: Tensor) -> Tensor:
    """Split `images` into tiles and permute them, which keeps the textures and destroys the layout."""
    count, channels, height, width = images.shape
    grid_size = random.choice([4, min(height, width) // 4])
    tile_height, tile_width = -(-height // grid_size), -(-width // grid_size)
    padded = pad(images, (0, grid_size * tile_width - width, 0, grid_size * tile_height - height), "reflect")
    tiles = padded.reshape(count, channels, grid_size, tile_height, grid_size, tile_width).transpose(3, 4).flatten(2, 3)
    tiles = tiles[:, :, torch.randperm(grid_size**2, device=images.device)]
    grid = tiles.view(count, channels, grid_size, grid_size, tile_height, tile_width)
    return grid.transpose(3, 4).reshape(padded.shape)[:, :, :height, :width]


def randomize_phase(images: Tensor) -> Tensor:
    """Randomize the Fourier phase of `images`, which keeps the colors and the spectrum and destroys the shapes."""
    mean = images.mean((2, 3), keepdim=True)
    phase_shift = torch.fft.rfft2(torch.randn_like(images[:, :1])).sgn()
    return torch.clamp(torch.fft.irfft2(torch.fft.rfft2(images - mean) * phase_shift, s=images.shape[2:]) + mean, 0, 1)


def blur_images(images: Tensor) -> Tensor:
    """Downsample `images` to between 3 and 5 pixels a side and upsample them, which keeps only the coarse colors."""
    downsampled = interpolate(images, size=random.randint(3, 5), mode="area")
    return interpolate(downsampled, size=images.shape[2:], mode="bicubic").clamp(0, 1)


def shuffle_detail(images: Tensor) -> Tensor:
    """Add the high-frequency detail of `images`, in shuffled tiles, to their blurred versions."""
    detail = shuffle_tiles(images - blur_images(images) + 0.5) - 0.5
    return (blur_images(images) + detail * random.uniform(0.3, 1.2)).clamp(0, 1)


def sample_color_noise(images: Tensor) -> Tensor:
    """Return images of the same shape that range from one uniform random color to pure noise."""
    color = (torch.rand_like(images[:, :, :1, :1]) * 1.4 - 0.2).clamp(0, 1)
    return (color + torch.randn_like(images) * torch.rand_like(images[:, :1, :1, :1]) ** 3).clamp(0, 1)


OUTLIER_TRANSFORMS: tuple[Callable[[Tensor], Tensor], ...] = (
    shuffle_tiles,
    randomize_phase,
    blur_images,
    shuffle_detail,
    sample_color_noise,
)


def generate_outliers(images: Tensor, labels: Tensor, count_per_type: int, overlay: bool) -> Tensor:
    """Return outliers of every type in `OUTLIER_TRANSFORMS`.

    Args:
        images: The real images. Each transform gets its own slice.
        labels: Their classes.
        count_per_type: The number of outliers from each transform.
        overlay: Whether to add up to `3 * count_per_type` pixelwise maxima of two images of different classes.
    """
    chunks = images.contiguous().split(count_per_type)
    outliers = [transform(chunk) for transform, chunk in zip(OUTLIER_TRANSFORMS, chunks, strict=False)]
    if overlay:
        has_different_class = labels != labels.roll(1)
        outliers.append(torch.maximum(images, images.roll(1, 0))[has_different_class][: 3 * count_per_type])
    return torch.cat(outliers)
