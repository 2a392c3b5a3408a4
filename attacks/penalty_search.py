"""The base of CW and L-BFGS.

The nearest adversarial image minimizes the squared L2 distance plus c times a loss, for some penalty weight c.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import override

import torch
from torch import Tensor, nn

from bench import Attack, Batch, kit
from bench.utils.errors import check_range

TYPICAL_PIXEL_CHANGE = 0.1
"""Caps the initial distance estimate, as an RMS change per pixel. Masked gradients make that estimate far too large."""


@dataclass
class BestAdversarials:
    """The nearest adversarial image so far for each input.

    Attributes:
        batch: The inputs.
        margin: The logit margin from which an image counts as adversarial.
        images: The nearest adversarial images, or the clean image where there is none yet.
        distances: Their L2 distances, or infinity where there is none yet.
    """

    batch: Batch
    margin: float
    images: Tensor
    distances: Tensor

    def update(self, images: Tensor, logits: Tensor) -> Tensor:
        """Store those of `images` that are adversarial and nearer, and return the mask of the adversarial ones."""
        is_adversarial = kit.compute_margin(logits, self.batch) >= self.margin
        distances = kit.compute_distance(images, self.batch.clean_images, "l2").where(is_adversarial, torch.inf)
        self.images = images.where(kit.expand_per_image(distances < self.distances), self.images)
        self.distances = self.distances.minimum(distances)
        return is_adversarial

    def __getitem__(self, indices: Tensor) -> "BestAdversarials":
        return BestAdversarials(self.batch[indices], self.margin, self.images[indices], self.distances[indices])


class PenaltySearch(Attack):
    """A bisection over the penalty weight c for each image, which ends when the distance stops improving.

    Attributes:
        steps: The optimizer steps in one search.
        searches: The maximum number of values of c to try.
        confidence: The logit margin that an adversarial image must reach.
        tolerance: An image is finished once a successful search reduces its distance by less than this fraction.
    """

    threats = ("l2",)
    minimises = True
    in_pieces = True

    steps: int
    searches: int
    confidence: float
    tolerance: float

    def __post_init__(self) -> None:
        check_range("steps", self.steps, at_least=2)
        check_range("searches", self.searches, at_least=1)
        check_range("confidence", self.confidence, at_least=0)
        check_range("tolerance", self.tolerance, at_least=0, below=1)

    @abstractmethod
    def run_search(
        self, model: nn.Module, best: BestAdversarials, penalty_weights: Tensor, distance_scales: Tensor
    ) -> Tensor:
        """Run one search with fixed penalty weights.

        Args:
            model: The target.
            best: The starting images. The search updates it in place.
            penalty_weights: Each image's c.
            distance_scales: Each image's approximate distance to the decision boundary.

        Returns:
            The mask of the images whose c was large enough.
        """

    @override
    def run(self, model: nn.Module, batch: Batch) -> Tensor:
        result = batch.clean_images.clone()
        logits, gradient = kit.compute_loss_gradient(model, result, batch, kit.compute_margin)
        required_margin = self.confidence + kit.SUCCESS_MARGIN
        margin_gaps = required_margin - kit.compute_margin(logits, batch)
        # For a linear model this is the exact distance, and 2 * distance**2 / gap is the minimum c that reaches it.
        distance_estimates = margin_gaps / gradient.flatten(1).norm(dim=1)
        distance_estimates = distance_estimates.clamp(max=TYPICAL_PIXEL_CHANGE * compute_sqrt_dimension(batch))
        penalty_weights = 4 * distance_estimates**2 / margin_gaps
        lower_bounds, upper_bounds = torch.zeros_like(penalty_weights), torch.full_like(penalty_weights, torch.inf)
        best = BestAdversarials(batch, required_margin, result, torch.full_like(penalty_weights, torch.inf))
        indices, keep_mask = torch.arange(len(batch), device=result.device), margin_gaps > 0
        for _ in range(self.searches):
            indices, best = indices[keep_mask], best[keep_mask]
            if not len(indices):
                break
            penalty_weights, distance_estimates = penalty_weights[keep_mask], distance_estimates[keep_mask]
            lower_bounds, upper_bounds = lower_bounds[keep_mask], upper_bounds[keep_mask]

            previous_distances = best.distances
            distance_scales = previous_distances.where(previous_distances.isfinite(), distance_estimates)
            succeeded = self.run_search(model, best, penalty_weights, distance_scales)
            result[indices] = best.images

            upper_bounds = penalty_weights.where(succeeded, upper_bounds)
            lower_bounds = lower_bounds.where(succeeded, penalty_weights)
            midpoints = torch.where(lower_bounds > 0, (lower_bounds * upper_bounds).sqrt(), upper_bounds / 2)
            penalty_weights = midpoints.where(upper_bounds.isfinite(), penalty_weights * 10)
            distance_estimates = distance_estimates * 2
            keep_mask = ~succeeded | (best.distances <= previous_distances * (1 - self.tolerance))
        return result


def compute_sqrt_dimension(batch: Batch) -> float:
    """Return the square root of the number of values in one image: the ratio of its L2 norm to its RMS."""
    return math.sqrt(batch.clean_images[0].numel())


def is_at_active_bound(images: Tensor, gradient: Tensor) -> Tensor:
    """Return the mask of the pixels that a descent step along `gradient` would move out of [0, 1]."""
    return images == (gradient < 0).to(images)
