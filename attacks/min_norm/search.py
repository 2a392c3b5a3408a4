"""One search of `min-norm`: gradient ascent within a ball that shrinks on success and grows on failure."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from bench import Batch, kit
from bench.kit import expand_per_image, sparse
from bench.kit.batching import Model

from .geometry import GEOMETRIES, TINY, Geometry, Step

SQUARE_DECAY = 0.9
"""The decay of the mean squared gradient."""
MIN_RELATIVE_SCALE = 1e-4
"""Added to each coordinate's root mean square, relative to their mean. It is small, so that plateaus are crossed."""
FINAL_STEP_FRACTION = 0.02
FINAL_RADIUS_RATE = 5e-4
INITIAL_GROWTH = 1.3
"""The factor on the radius in each step before the first success."""


class SearchSettings(NamedTuple):
    """The settings of one search, relative to the defaults of the norm's `Geometry`.

    Attributes:
        step_scale: The factor on the step size.
        rate_scale: The factor on `Geometry.radius_rate`.
        expands: Whether the first radius is multiplied by `Geometry.expansion`.
        reset_fraction: The fraction of the pixels of the starting image that are reset to the clean image.
        ranks_by_gradient: Whether L0 keeps the pixels with the largest change times gradient, which suits a nearly
            linear model, and not those with the largest change, which suits a saturating one.
    """

    step_scale: float = 1
    rate_scale: float = 1
    expands: bool = True
    reset_fraction: float = 0
    ranks_by_gradient: bool = False


class SearchResult(NamedTuple):
    """The nearest adversarial iterates.

    Attributes:
        images: Those iterates, or the clean images where there is none.
        distances: Their distances, or infinity.
        classes: Their predicted classes, or the labels.
    """

    images: Tensor
    distances: Tensor
    classes: Tensor


def run_search(
    model: Model,
    batch: Batch,
    start: SearchResult,
    steps: int,
    settings: SearchSettings,
    candidate_classes: Tensor | None = None,
) -> SearchResult:
    """Search for the nearest adversarial images, with two passes per image and step.

    Args:
        model: The target.
        batch: The clean images, the goal and the norm.
        start: The starting images and radii. An infinite radius is replaced by a linear estimate.
        steps: The number of steps, over which the step size and the rate of the radius anneal.
        settings: The step size and the first radius.
        candidate_classes: For each image, the class whose logit it raises above its label's. None raises the margin.
    """

    def compute_loss(logits: Tensor, chunk: Batch) -> Tensor:
        if candidate_classes is None:
            return kit.compute_margin(logits, chunk)
        classes = candidate_classes[chunk.positions]
        return (logits.gather(1, classes[:, None]) - logits.gather(1, chunk.labels[:, None]))[:, 0]

    clean_images, geometry = batch.clean_images, GEOMETRIES[batch.norm](batch.clean_images)
    batch = replace(batch, positions=torch.arange(len(batch), device=clean_images.device))
    images = start.images.where(torch.rand_like(clean_images[:, :1]) >= settings.reset_fraction, clean_images)
    best = SearchResult(clean_images, torch.full_like(start.distances, torch.inf), batch.labels)
    radii = actual_radii = start.distances
    preconditioner = _Preconditioner(images, geometry.momentum)
    for index in range(steps):
        logits, gradient = kit.compute_loss_gradient(model, images, batch, compute_loss)
        gradient, margins = gradient.nan_to_num(0, 0, 0), kit.compute_margin(logits, batch)
        is_adversarial = margins >= kit.SUCCESS_MARGIN
        distances = kit.compute_distance(images, clean_images, batch.norm).where(is_adversarial, torch.inf)
        best = select_nearest(best, SearchResult(images, distances, logits.argmax(1)))

        annealing = (1 + math.cos(math.pi * index / steps)) / 2
        if index == 0:
            radii = radii.where(radii.isfinite(), _estimate_distances(geometry, images, gradient, margins))
            radii = radii * (geometry.expansion if settings.expands else 1)
        else:
            rate = FINAL_RADIUS_RATE + settings.rate_scale * geometry.radius_rate * annealing
            growth = torch.where(best.distances.isinf(), INITIAL_GROWTH, 1 + rate)
            radii = torch.where(is_adversarial, actual_radii * (1 - rate), radii * growth)
        radii = radii.clamp(geometry.min_distance / 2, geometry.max_radius)
        step_size = settings.step_scale * (FINAL_STEP_FRACTION + annealing)
        direction, weights = preconditioner.update(gradient)
        step = Step(images, direction, weights, radii, step_size, annealing, settings.ranks_by_gradient)
        images, actual_radii = geometry.take_step(step)
    return best


def select_nearest(first: SearchResult, second: SearchResult) -> SearchResult:
    """Return the nearer result for each image, or `first` at a tie."""
    is_nearer = second.distances < first.distances
    return SearchResult(
        second.images.where(expand_per_image(is_nearer), first.images),
        second.distances.where(is_nearer, first.distances),
        second.classes.where(is_nearer, first.classes),
    )


def _estimate_distances(geometry: Geometry, images: Tensor, gradient: Tensor, margins: Tensor) -> Tensor:
    """Return the distances to the decision boundary of the linearized model, capped for a masked gradient."""
    slopes = geometry.compute_dual_norm(gradient.abs() * (sparse.compute_headroom(images, gradient) > 0))
    estimates = ((kit.SUCCESS_MARGIN - margins) / slopes).nan_to_num(torch.inf)
    return estimates.clamp(max=geometry.max_initial_fraction * geometry.max_radius).clamp(min=geometry.min_distance)


class _Preconditioner:
    """Adam's moments of the L2-normalized gradient. A gradient of zero is replaced by a random direction."""

    def __init__(self, images: Tensor, momentum: float) -> None:
        self._momentum, self._step_count = momentum, 0
        self._mean, self._mean_square = torch.zeros_like(images), torch.zeros_like(images)
        self._random_direction = torch.randn_like(images)

    def update(self, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """Add `gradient` to the moments, and return `Step.direction` and `Step.weights`."""
        self._step_count += 1
        is_nonzero = gradient.abs().amax((1, 2, 3), keepdim=True) > 0
        gradient = kit.compute_step_direction(gradient.where(is_nonzero, self._random_direction), "l2")
        self._mean.lerp_(gradient, (1 - self._momentum) / (1 - self._momentum**self._step_count))
        self._mean_square.lerp_(gradient.square_(), (1 - SQUARE_DECAY) / (1 - SQUARE_DECAY**self._step_count))
        scales = self._mean_square.sqrt()
        scales += MIN_RELATIVE_SCALE * scales.mean((1, 2, 3), keepdim=True) + TINY
        return self._mean / scales, scales.amax((1, 2, 3), keepdim=True) / scales
