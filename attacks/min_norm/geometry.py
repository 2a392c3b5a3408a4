"""The step of `min-norm` under each norm: preconditioned ascent, then a projection in the same metric."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple, override

import torch
from torch import Tensor

from bench.kit import expand_per_image, sparse

BISECTION_STEPS = 8
MIN_LOG_MULTIPLIER, MAX_LOG_MULTIPLIER = -20.0, 4.0
TINY = 1e-20
"""The minimum of a divisor."""
L1_STEP_SIZE = 0.3
L0_STEP_SIZE = 0.5
L0_FINAL_SMOOTHING = 0.1
"""The change in a pixel, at the end of a search, that costs about half of a full change. At the start it is 1."""
L0_PIXELS_PER_RADIUS = (0.8, 1.3)
"""At the end and at the start of a search. Below 1, the remaining pixels can change fully."""


class Step(NamedTuple):
    """The input of one step.

    Attributes:
        images: The current iterates.
        direction: The mean gradient, divided by its root mean square in each coordinate.
        weights: The inverse of that root mean square, scaled to a minimum of 1.
        radii: The radius of each image's next iterate.
        size: The step size, relative to the norm's default.
        annealing: Decreases from 1 to 0 during a search.
        ranks_by_gradient: See `SearchSettings`.
    """

    images: Tensor
    direction: Tensor
    weights: Tensor
    radii: Tensor
    size: float
    annealing: float
    ranks_by_gradient: bool


def _sum_values(values: Tensor) -> Tensor:
    return values.sum((1, 2, 3))


def _compute_l2_norm(values: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(values, dim=(1, 2, 3))
    return norms


class Geometry(ABC):
    """The balls of one norm around a batch of clean images.

    Attributes:
        exponent: The radius of the whole box is the number of values in an image to this power.
        max_initial_fraction: The largest first radius, as a fraction of that. A masked gradient overestimates it.
        expansion: The factor by which a search starts beyond the estimated or best known distance. A sparse
            perturbation needs the room to exchange its coordinates.
        radius_rate: The relative change of the radius in one step, at the start of a search.
        momentum: The decay of the mean gradient.
        min_distance: The smallest distance of a changed image.
        clean_images: The centers of the balls.
        max_radius: The radius of the whole box.
    """

    exponent: ClassVar[float]
    max_initial_fraction: ClassVar[float]
    expansion: ClassVar[float] = 1
    radius_rate: ClassVar[float] = 0.15
    momentum: ClassVar[float] = 0.8
    min_distance: ClassVar[float] = 1e-7

    def __init__(self, clean_images: Tensor) -> None:
        self.clean_images = clean_images
        self.max_radius: float = clean_images.shape[1:].numel() ** self.exponent

    @abstractmethod
    def compute_dual_norm(self, magnitudes: Tensor) -> Tensor:
        """Return the gain in margin per unit of radius, for a gradient with the absolute values `magnitudes`."""

    @abstractmethod
    def take_step(self, step: Step) -> tuple[Tensor, Tensor]:
        """Return the next iterates and their radii, which are below `step.radii` inside the ball."""

    def _project(
        self,
        points: Tensor,
        radii: Tensor,
        shrink: Callable[[Tensor, Tensor], Tensor],
        measure: Callable[[Tensor], Tensor],
    ) -> tuple[Tensor, Tensor]:
        """Project `points` onto the balls within the box, by bisection on the Lagrange multiplier and interpolation.

        Args:
            points: The points to project.
            radii: The radius of each ball.
            shrink: Maps a perturbation's absolute values and a multiplier to those of the proximal point.
            measure: Maps a perturbation's absolute values to its radius.

        Returns:
            The projected points and their radii.
        """
        perturbation = points - self.clean_images
        magnitudes, headroom = perturbation.abs(), sparse.compute_headroom(self.clean_images, perturbation)

        def solve(log_multipliers: Tensor) -> Tensor:
            return shrink(magnitudes, expand_per_image(log_multipliers.exp())).clamp_(max=headroom)

        lower_bound, width = torch.full_like(radii, MIN_LOG_MULTIPLIER), MAX_LOG_MULTIPLIER - MIN_LOG_MULTIPLIER
        for _ in range(BISECTION_STEPS):
            width /= 2
            middle = lower_bound + width
            lower_bound = middle.where(measure(solve(middle)) > radii, lower_bound)
        outer, inner = solve(lower_bound), solve(lower_bound + width)
        outer_radii, inner_radii = measure(outer), measure(inner)
        fractions = ((radii - inner_radii) / (outer_radii - inner_radii).clamp(min=TINY)).clamp(0, 1)
        lengths = inner.lerp_(outer, expand_per_image(fractions))
        return lengths.copysign_(perturbation).add_(self.clean_images).clamp_(0, 1), radii.minimum(outer_radii)


class LinfGeometry(Geometry):
    """Sign steps and clipping, which is the projection in every diagonal metric."""

    exponent = 0
    max_initial_fraction = 0.3
    radius_rate = 0.08
    momentum = 0.5

    @override
    def compute_dual_norm(self, magnitudes: Tensor) -> Tensor:
        return _sum_values(magnitudes)

    @override
    def take_step(self, step: Step) -> tuple[Tensor, Tensor]:
        radii = expand_per_image(step.radii)
        perturbation = (step.images - self.clean_images).addcmul_(step.direction.sign(), radii, value=step.size)
        return perturbation.clamp_(-radii, radii).add_(self.clean_images).clamp_(0, 1), step.radii


class L2Geometry(Geometry):
    """Steps of a length proportional to the radius."""

    exponent = 0.5
    max_initial_fraction = 0.1

    @override
    def compute_dual_norm(self, magnitudes: Tensor) -> Tensor:
        return _compute_l2_norm(magnitudes)

    @override
    def take_step(self, step: Step) -> tuple[Tensor, Tensor]:
        scales = step.size * step.radii / _compute_l2_norm(step.direction).clamp(min=TINY)
        return self._project(
            step.images.addcmul(step.direction, expand_per_image(scales)),
            step.radii,
            lambda magnitudes, multipliers: magnitudes / (multipliers * step.weights).add_(1),
            _compute_l2_norm,
        )


def _build_soft_threshold(weights: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda magnitudes, multipliers: magnitudes.addcmul(weights, multipliers, value=-1).clamp_(min=0)


class L1Geometry(Geometry):
    """Steps of a fixed size in each coordinate, and soft thresholding."""

    exponent = 1
    max_initial_fraction = 0.01
    expansion = 10
    radius_rate = 0.25

    @override
    def compute_dual_norm(self, magnitudes: Tensor) -> Tensor:
        return magnitudes.amax((1, 2, 3))

    @override
    def take_step(self, step: Step) -> tuple[Tensor, Tensor]:
        scales = L1_STEP_SIZE * step.size * step.radii.clamp(max=1)
        points = step.images.addcmul(step.direction, expand_per_image(scales))
        return self._project(points, step.radii, _build_soft_threshold(step.weights), _sum_values)


class L0Geometry(L1Geometry):
    """Reweighted L1 (Candès et al., 2008, arXiv 0711.1612), truncated to about as many pixels as the radius."""

    expansion = 4
    radius_rate = 0.2
    min_distance = 1

    @override
    def take_step(self, step: Step) -> tuple[Tensor, Tensor]:
        smoothing = L0_FINAL_SMOOTHING ** (1 - step.annealing)
        pixel_changes = (step.images - self.clean_images).abs().mean(1, keepdim=True)
        costs = (1 + smoothing) / (pixel_changes + smoothing) / step.images.shape[1]
        images, radii = self._project(
            step.images.add(step.direction, alpha=L0_STEP_SIZE * step.size),
            step.radii,
            _build_soft_threshold(step.weights * costs),
            lambda magnitudes: _sum_values(magnitudes * costs),
        )
        final_ratio, initial_ratio = L0_PIXELS_PER_RADIUS
        pixel_counts = step.radii * (final_ratio + (initial_ratio - final_ratio) * step.annealing)
        changes = (images - self.clean_images).abs_()
        gains = (changes / step.weights if step.ranks_by_gradient else changes.square()).sum(1, keepdim=True)
        return images.where(sparse.select_largest(gains, pixel_counts.round().clamp(min=1)), self.clean_images), radii


GEOMETRIES: dict[str, type[Geometry]] = {"linf": LinfGeometry, "l2": L2Geometry, "l1": L1Geometry, "l0": L0Geometry}
