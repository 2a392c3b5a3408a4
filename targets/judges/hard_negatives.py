"""Images with a class's colors and textures but not its shape, which standard classifiers assign to that class."""

import random

import torch
from torch import Tensor, nn
from torch.nn.functional import affine_grid, grid_sample, interpolate

from bench import Batch, kit
from bench.training import augmentation

from .outliers import blur_images, randomize_phase

PERTURBATION_STEPS = 4


def _sample_smooth_noise(images: Tensor, channels: int, grid_size: int) -> Tensor:
    noise = torch.randn(len(images), channels, grid_size, grid_size, device=images.device)
    return interpolate(noise, size=images.shape[2:], mode="bicubic")


def blend_warped_images(images: Tensor, labels: Tensor, count: int) -> Tensor:
    """For each of the first `count` labels, blend three warped `images` of that class under smooth random masks."""
    same_class_indices = torch.multinomial((labels[:count, None] == labels).float(), 3, replacement=True)
    subset, warp_scale = images[:count], random.uniform(0.08, 0.22)
    identity_grid = affine_grid(torch.eye(2, 3).to(subset).expand(len(subset), 2, 3), list(subset.shape), False)
    warped = []
    for indices in same_class_indices.T:
        local_flow = _sample_smooth_noise(subset, 2, random.randint(3, 5)) * warp_scale
        translation = _sample_smooth_noise(subset, 2, 1) * 0.25
        grid = identity_grid + (local_flow + translation).permute(0, 2, 3, 1)
        warped.append(grid_sample(images[indices], grid, "bicubic", "reflection", False))
    masks = (_sample_smooth_noise(subset, 3, random.randint(4, 7)) * 3).softmax(1)
    return (torch.stack(warped, 1) * masks[:, :, None]).sum(1).clamp(0, 1)


def remove_shape(images: Tensor, labels: Tensor, count: int) -> Tensor:
    """Return the first `count` images without their shapes.

    With equal probability, each is a mix of its blurred and phase-randomized versions, or from `blend_warped_images`.
    """
    subset = images[:count]
    uniform = torch.rand_like(subset[:, :1, :1, :1])
    mixed = blur_images(subset).lerp(randomize_phase(subset), uniform)
    return torch.where(uniform < 0.5, mixed, blend_warped_images(images, labels, count))


def add_targeted_perturbation(classifier: nn.Module, images: Tensor, labels: Tensor, strength: float) -> Tensor:
    """Return `images` after targeted L2 PGD under random shifts.

    Args:
        classifier: The model to attack.
        images: The images to perturb.
        labels: The target classes.
        strength: The maximum root mean square of the perturbation, per pixel.
    """
    eps = strength * images[0].numel() ** 0.5
    return kit.run_pgd(
        lambda perturbed: classifier(augmentation.shift_images(perturbed, 2)),
        Batch(images, labels, labels, eps=eps, norm="l2"),
        steps=PERTURBATION_STEPS,
        step_size=2 * eps / PERTURBATION_STEPS,
    )
