"""Samples the starting points of ascents."""

import torch
from torch import Tensor

from bench import Batch, kit
from bench.kit import expand_per_image

GUIDED_FRACTION = 0.75
"""The fraction of restarts that move towards another image. The others start at a random corner."""
RESAMPLED_PIXEL_FRACTION = 0.3
"""The fraction of an earlier iterate's pixels that a continuation resamples."""
REFINEMENT_FRACTION, REFINEMENT_SCALE = 0.33, 0.15
"""The fraction of continuations that refine their iterate, and the factor on their resampling and step size."""


def sample_restarts(batch: Batch, indices: Tensor, classes: Tensor) -> Tensor:
    """Return a starting image for each of `indices` into `batch`, for an ascent towards the matching `classes`.

    A random corner barely changes which ReLUs are active. A step towards an image of the class activates those
    that respond to it, and that have no gradient at the clean image. If `batch` has no image of the class, the step
    is towards one with the next label.
    """
    sorted_labels, order = batch.labels.sort(stable=True)
    first, end = torch.searchsorted(sorted_labels, classes), torch.searchsorted(sorted_labels, classes, right=True)
    offsets, type_samples = torch.rand(2, len(indices), device=indices.device)
    guides = batch.clean_images[order[(first + (offsets * (end - first)).long()) % len(batch)]]
    batch = batch[indices]
    is_guided = expand_per_image(type_samples < GUIDED_FRACTION)
    return kit.project(guides, batch).where(is_guided, kit.sample_random_corner(batch))


def sample_continuations(batch: Batch, parents: Tensor) -> tuple[Tensor, Tensor]:
    """Return copies of the earlier iterates `parents` with some pixels resampled, and the step scale of each."""
    is_refinement = torch.rand(len(batch), device=parents.device) < REFINEMENT_FRACTION
    step_scales = torch.where(is_refinement, REFINEMENT_SCALE, 1.0)
    is_resampled = torch.rand_like(parents) < RESAMPLED_PIXEL_FRACTION * expand_per_image(step_scales)
    return kit.project(kit.sample_random_corner(batch).where(is_resampled, parents), batch), step_scales
