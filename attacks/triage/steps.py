"""The rules that turn gradients into the iterates of an ascent."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from bench import Batch, kit
from bench.kit import expand_per_image, sparse

SPARSE_NORMS = ("l1", "l0")
MAX_RADIUS_FACTOR = 8.0
"""The largest initial radius of a sparse ascent, in units of eps. The smallest is its square root."""
ANNEALING_FRACTION = 0.6
"""The fraction of a sparse ascent after which its radius is eps."""
L0_AMPLIFICATION = 5.0
"""The factor on the relaxed perturbation of the pixels that an L0 iterate keeps, which saturates most of them."""


class Iterate(NamedTuple):
    """The state of an ascent. Each tensor has one row for each start.

    Attributes:
        images: The points at which the next gradient is computed.
        is_feasible: Whether they are within the threat model.
        velocity: The decaying sum of the normalized gradients.
        step_scales: The factor on each start's step size.
        radius_factors: The initial radius of each start, in units of eps.
        relaxed_images: The points that the steps move. They differ from `images` only under L0.
    """

    images: Tensor
    is_feasible: bool
    velocity: Tensor
    step_scales: Tensor
    radius_factors: Tensor
    relaxed_images: Tensor

    def select(self, indices: Tensor) -> "Iterate":
        """Return the state of the starts at `indices`."""
        return self._replace(
            **{name: value[indices] for name, value in self._asdict().items() if name != "is_feasible"}
        )


def _decay_cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


@dataclass(frozen=True)
class DenseRule:
    """Projected steepest ascent with momentum and a cosine step size schedule, for Linf and L2.

    Attributes:
        uses_magnitudes: Whether the momentum accumulates L2-normalized gradients, which follows ridges of the loss.
            Otherwise it accumulates the step directions under the threat model's norm.
        momentum: The decay of that sum.
        step_size: The initial step size, in units of eps.
        noise: The initial amplitude of the uniform noise on each Linf iterate, in units of eps.
        smoothing: The weight of the 3x3 local mean that is added to each Linf gradient. A pixel in a flat region of
            the loss has a gradient near zero, whose sign is uninformative, so it takes the sign of its neighbors.
    """

    uses_magnitudes: bool
    momentum: float
    step_size: float
    noise: float = 0.0
    smoothing: float = 0.0

    def start(self, images: Tensor, step_scales: Tensor) -> Iterate:
        """Return the first iterate from `images`, which are within the threat model."""
        return Iterate(images, True, torch.zeros_like(images), step_scales, torch.ones_like(step_scales), images)

    def advance(self, iterate: Iterate, gradient: Tensor, batch: Batch, step: int, step_count: int) -> Iterate:
        """Return the iterate after the step with index `step`, of `step_count`."""
        if self.smoothing and batch.norm == "linf":
            gradient = gradient.add(functional.avg_pool2d(gradient, 3, stride=1, padding=1), alpha=self.smoothing)
        velocity = kit.compute_step_direction(gradient, "l2" if self.uses_magnitudes else batch.norm)
        velocity.add_(iterate.velocity, alpha=self.momentum)
        scales = expand_per_image(iterate.step_scales) * (batch.epsilon * _decay_cosine(step / step_count))
        images = iterate.images.addcmul(kit.compute_step_direction(velocity, batch.norm), scales, value=self.step_size)
        images = kit.project(images, batch)
        if self.noise and batch.norm == "linf":
            images = kit.project(images.addcmul_(torch.empty_like(images).uniform_(-1, 1), scales * self.noise), batch)
        return iterate._replace(images=images, velocity=velocity, relaxed_images=images)


@dataclass(frozen=True)
class SparseRule:
    """Frank-Wolfe steps with momentum, for L1 and L0, in a ball that shrinks to the radius eps.

    In the larger ball the ascent finds pixels that are effective only together.

    Attributes:
        momentum: The decay of the sum of the L2-normalized gradients.
        step_size: The initial fraction of the distance to the ball's best vertex that a step covers.
        min_step_size: The final fraction.
    """

    momentum: float = 0.5
    step_size: float = 0.5
    min_step_size: float = 0.05

    def start(self, images: Tensor, step_scales: Tensor) -> Iterate:
        """Return the first iterate from `images`, which are within the threat model."""
        radius_factors = MAX_RADIUS_FACTOR ** (step_scales * (1 + torch.rand_like(step_scales)) / 2)
        return Iterate(images, True, torch.zeros_like(images), step_scales, radius_factors, images)

    def advance(self, iterate: Iterate, gradient: Tensor, batch: Batch, step: int, step_count: int) -> Iterate:
        """Return the iterate after the step with index `step`, of `step_count`."""
        clean_images = batch.clean_images
        velocity = kit.compute_step_direction(gradient, "l2").add_(iterate.velocity, alpha=self.momentum)
        excess = max(0.0, 1 - (step + 1) / math.floor(ANNEALING_FRACTION * step_count + 0.5))
        radius = batch.epsilon * iterate.radius_factors**excess if excess else batch.epsilon
        step_size = self.min_step_size + (self.step_size - self.min_step_size) * _decay_cosine(step / step_count)
        maximize_linear = sparse.maximize_linear_l1 if batch.norm == "l1" else sparse.maximize_linear_l0
        vertices = maximize_linear(velocity, clean_images, radius)
        weights = expand_per_image(step_size * iterate.step_scales.sqrt())
        images = relaxed_images = iterate.relaxed_images.lerp(vertices, weights).clamp_(0, 1)
        if batch.norm == "l1":
            images = relaxed_images = sparse.project_l1(relaxed_images, clean_images, radius)
        elif not excess:
            perturbation = relaxed_images - clean_images
            is_kept = sparse.select_largest(perturbation.abs().sum(1, keepdim=True), radius)
            images = clean_images.add(perturbation, alpha=L0_AMPLIFICATION).clamp_(0, 1).where(is_kept, clean_images)
        return iterate._replace(images=images, is_feasible=not excess, velocity=velocity, relaxed_images=relaxed_images)


StepRule = DenseRule | SparseRule

INITIAL_RULE = DenseRule(uses_magnitudes=False, momentum=0.4, step_size=1.0)
"""For the first ascent, when it is not yet known which of the next two rules suits the model."""
SMOOTH_RULE = DenseRule(uses_magnitudes=True, momentum=0.7, step_size=1.0)
"""For a loss whose gradient magnitudes are informative."""
ROUGH_RULE = DenseRule(uses_magnitudes=False, momentum=0.25, step_size=1.5, noise=0.2, smoothing=0.15)
"""For a loss with flat regions and steep edges, as adversarial training on MNIST produces."""
SPARSE_RULE = SparseRule()
