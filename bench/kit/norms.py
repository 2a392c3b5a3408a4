"""Per-image distances, projections and random points for the Linf, L2, L1 and L0 balls."""

import math

import torch
from torch import Tensor

from bench.core.attack import Batch, Threat
from bench.core.threat_model import ThreatModel
from bench.kit import sparse
from bench.utils.errors import BenchError

OVERSHOOT = 1.001
"""The factor that extends a perturbation past the decision boundary, where only the predicted class is known."""


def expand_per_image(values: Tensor) -> Tensor:
    """Reshape `values` from (N,) to (N, 1, 1, 1), so that they broadcast over NCHW images."""
    return values[:, None, None, None]


def _compute_l2_norm(vectors: Tensor) -> Tensor:
    """Return the L2 norms with shape (N, 1, 1, 1), clamped above zero so that they can be divisors."""
    norms: Tensor = torch.linalg.vector_norm(vectors, dim=(1, 2, 3), keepdim=True)
    return norms.clamp(min=torch.finfo(vectors.dtype).tiny)


def _check_norm(norm: Threat) -> None:
    if isinstance(norm, ThreatModel):
        raise BenchError(f"bench.kit has steps and projections only for linf, l2, l1 and l0, got {norm}")


def compute_distance(images: Tensor, others: Tensor, norm: Threat) -> Tensor:
    """Return the distance under `norm` between each of `images` and the same row of `others`.

    The L0 distance is the number of pixels that differ in any channel. A `ThreatModel` takes `others` as the clean
    images.
    """
    if isinstance(norm, ThreatModel):
        return norm.compute_distance(images, others)
    if norm == "l0":
        return (images != others).any(1).flatten(1).sum(1, dtype=images.dtype)
    difference = (images - others).flatten(1)
    if norm == "l1":
        return difference.abs().sum(1)
    return difference.abs().amax(1) if norm == "linf" else difference.square().sum(1).sqrt()


def compute_step_direction(gradient: Tensor, norm: Threat) -> Tensor:
    """Return each image's direction of steepest ascent, with unit `norm`. It is zero where `gradient` is zero.

    Under L1 it changes one value and under L0 one pixel, regardless of the [0, 1] box. `take_ascent_step`
    takes longer steps, within the box.
    """
    _check_norm(norm)
    if norm == "linf":
        return gradient.sign()
    if norm == "l1":
        return gradient.sign() * sparse.select_largest(gradient.abs(), 1)
    if norm == "l0":
        return gradient.sign() * sparse.select_largest(gradient.abs().sum(1, keepdim=True), 1)
    # A confident model's gradient is so small that its square underflows, so it is scaled up first.
    gradient = gradient / gradient.abs().amax((1, 2, 3), keepdim=True).clamp(min=torch.finfo(gradient.dtype).tiny)
    return gradient / _compute_l2_norm(gradient)


def project(images: Tensor, batch: Batch) -> Tensor:
    """Project `images` onto the epsilon ball around the clean images of `batch`, within [0, 1].

    Under L2 the result is clipped after the projection. Under the other norms it is the nearest point that is both in
    the ball and in the box.
    """
    _check_norm(batch.norm)
    if batch.norm == "l1":
        return sparse.project_l1(images, batch.clean_images, batch.epsilon)
    if batch.norm == "l0":
        return sparse.project_l0(images, batch.clean_images, batch.epsilon)
    perturbation: Tensor = images - batch.clean_images
    if batch.norm == "linf":
        perturbation.clamp_(-batch.epsilon, batch.epsilon)
    else:
        perturbation = perturbation * (batch.epsilon / _compute_l2_norm(perturbation)).clamp(max=1)
    return perturbation.add_(batch.clean_images).clamp_(0, 1)


def take_ascent_step(images: Tensor, gradient: Tensor, step_size: float, batch: Batch) -> Tensor:
    """Take the steepest step of length `step_size` under `batch.norm` from `images`, and `project` the result.

    Under L1 and L0 the step spends its length only where the box allows a change. Under L0 it is rounded up.
    """
    if batch.norm == "l1":
        return project(sparse.maximize_linear_l1(gradient, images, step_size), batch)
    if batch.norm == "l0":
        return project(sparse.maximize_linear_l0(gradient, images, math.ceil(step_size)), batch)
    return project(images.add(compute_step_direction(gradient, batch.norm), alpha=step_size), batch)


def maximize_linear(gradient: Tensor, batch: Batch) -> Tensor:
    """Return the images that one step of length epsilon along `gradient` reaches from the clean images of `batch`."""
    return take_ascent_step(batch.clean_images, gradient, batch.epsilon, batch)


def sample_random_corner(batch: Batch) -> Tensor:
    """Sample a corner of each image's ball within [0, 1], or under L2 a point on its sphere, clipped to [0, 1]."""
    return maximize_linear(torch.randn_like(batch.clean_images), batch)


def sample_random_start(batch: Batch) -> Tensor:
    """Sample uniformly from the epsilon ball around each image, and clip to [0, 1].

    Under L0, epsilon random pixels get uniformly random values.
    """
    _check_norm(batch.norm)
    images = batch.clean_images
    if batch.norm == "l0":
        is_changed = sparse.select_largest(torch.rand_like(images[:, :1]), batch.epsilon)
        return torch.rand_like(images).where(is_changed, images)
    if batch.norm == "l1":
        # Normalized exponential variables are uniform on the simplex. One more makes them uniform below it.
        weights = images.new_empty(len(images), images.shape[1:].numel() + 1).exponential_()
        lengths = (weights / weights.sum(1, keepdim=True))[:, 1:].reshape(images.shape) * batch.epsilon
        return project(images + lengths.copysign(torch.randn_like(images)), batch)
    if batch.norm == "linf":
        perturbation = torch.empty_like(images).uniform_(-batch.epsilon, batch.epsilon)
    else:
        radius = torch.rand_like(images[:, :1, :1, :1]) ** (1 / images[0].numel()) * batch.epsilon
        perturbation = compute_step_direction(torch.randn_like(images), "l2") * radius
    return (images + perturbation).clamp_(0, 1)
