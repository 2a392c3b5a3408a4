"""The box-constrained L-BFGS attack (Szegedy et al., 2014, arXiv 1312.6199)."""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple, override

import torch
from torch import Tensor, nn

from bench import Batch, kit
from bench.utils.errors import check_range

from .penalty_search import BestAdversarials, PenaltySearch, compute_sqrt_dimension, is_at_active_bound

HISTORY_SIZE = 6
ARMIJO_CONSTANT = 1e-4
"""The fraction of the decrease predicted by the gradient that a step must achieve."""
BACKTRACKING_FACTOR = 0.3
MAX_NOISE_STD = 0.5


class _CurvaturePair(NamedTuple):
    """L-BFGS's s, y and rho. `inverse_product` is 0 for an image that fails the curvature condition."""

    step: Tensor
    gradient_difference: Tensor
    inverse_product: Tensor


@dataclass(frozen=True)
class LBFGS(PenaltySearch):
    """Szegedy et al.'s L-BFGS attack, which minimizes the L2 distance to an image of the target class.

    It minimizes squared distance plus c times the cross-entropy. Each image has its own curvature history and line
    search, so the images of a batch are independent. A step skips the pixels whose bound at 0 or 1 is active.

    Attributes:
        temperature: The softmax temperature, as a fraction of the logits' standard deviation. A high one spends
            distance on lowering classes that are far from the top.
        noise: The length of the random offset from which each search starts, relative to the image's best distance.
            The line search only descends, so at 0 every search ends in the same local minimum.
    """

    goals = ("targeted",)

    steps: int = 20
    searches: int = 8
    confidence: float = 0.0
    tolerance: float = 0.0
    temperature: float = 0.05
    noise: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("temperature", self.temperature, above=0)
        check_range("noise", self.noise, at_least=0)

    @override
    def run_search(
        self, model: nn.Module, best: BestAdversarials, penalty_weights: Tensor, distance_scales: Tensor
    ) -> Tensor:
        batch = best.batch

        def evaluate_objective(images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            """Return each image's objective, its gradient, and whether the image is adversarial."""
            logits, loss_gradient = kit.compute_loss_gradient(model, images, batch, self._compute_loss)
            perturbation = images - batch.clean_images
            weighted_loss = kit.expand_per_image(penalty_weights * self._compute_loss(logits, batch))
            objective = _dot(perturbation, perturbation) - weighted_loss
            gradient = 2 * perturbation - kit.expand_per_image(penalty_weights) * loss_gradient
            return objective, gradient, kit.expand_per_image(best.update(images, logits))

        noise_stds = (self.noise * distance_scales / compute_sqrt_dimension(batch)).clamp(max=MAX_NOISE_STD)
        images = (best.images + kit.expand_per_image(noise_stds) * torch.randn_like(best.images)).clamp_(0, 1)
        objective, gradient, is_adversarial = evaluate_objective(images)
        history: deque[_CurvaturePair] = deque(maxlen=HISTORY_SIZE)
        step_size = torch.ones_like(objective)
        initial_scale = (kit.expand_per_image(distance_scales) / 2 / _dot(gradient, gradient).sqrt()).clamp(max=0.5)
        for _ in range(self.steps - 1):
            is_free = ~is_at_active_bound(images, gradient)
            direction = _apply_inverse_hessian(gradient * is_free, history, initial_scale)
            candidates = (images - step_size * is_free * direction).clamp_(0, 1)
            next_objective, next_gradient, next_is_adversarial = evaluate_objective(candidates)

            step, gradient_difference = candidates - images, (next_gradient - gradient) * is_free
            product = _dot(step, gradient_difference)
            has_curvature = product > 1e-12
            history.append(_CurvaturePair(step, gradient_difference, (1 / product).where(has_curvature, 0)))
            next_scale = product / _dot(gradient_difference, gradient_difference)
            initial_scale = next_scale.where(has_curvature, initial_scale)

            is_accepted = next_objective < objective + ARMIJO_CONSTANT * _dot(gradient, step).clamp(max=0)
            step_size = (step_size * BACKTRACKING_FACTOR).where(~is_accepted, 1)
            images = candidates.where(is_accepted, images)
            objective = next_objective.where(is_accepted, objective)
            gradient = next_gradient.where(is_accepted, gradient)
            is_adversarial = next_is_adversarial.where(is_accepted, is_adversarial)
        return is_adversarial.flatten()

    def _compute_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        temperatures = self.temperature * logits.detach().std(1).clamp(min=1e-12)
        return temperatures * kit.compute_attack_loss(logits / temperatures[:, None], batch, "ce")


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum((1, 2, 3), keepdim=True)


def _apply_inverse_hessian(gradient: Tensor, history: deque[_CurvaturePair], initial_scale: Tensor) -> Tensor:
    """Multiply `gradient` by the inverse Hessian estimate that starts at `initial_scale`: the two-loop recursion."""
    coefficients = []
    for step, gradient_difference, inverse_product in reversed(history):
        coefficients.append(inverse_product * _dot(step, gradient))
        gradient = gradient.addcmul(coefficients[-1], gradient_difference, value=-1)
    direction = initial_scale * gradient
    for (step, gradient_difference, inverse_product), coefficient in zip(history, reversed(coefficients), strict=True):
        direction = direction.addcmul(coefficient - inverse_product * _dot(gradient_difference, direction), step)
    return direction
