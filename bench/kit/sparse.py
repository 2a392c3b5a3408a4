"""Projections and ascent steps for the L1 and L0 balls, within the [0, 1] box.

L0 counts pixels: the channels of one pixel change at the cost of one. No function here synchronizes with a GPU.
"""

import torch
from torch import Tensor

BISECTION_STEPS = 24
"""Enough to narrow the soft threshold of the L1 projection down to the resolution of float32."""


def compute_headroom(images: Tensor, direction: Tensor) -> Tensor:
    """Return how far each value of `images` can move along the sign of `direction` before it leaves [0, 1]."""
    return torch.where(direction > 0, 1 - images, images)


def project_l1(images: Tensor, clean_images: Tensor, eps: float | Tensor) -> Tensor:
    """Return the nearest point to each image, in L2, that is in [0, 1] and within L1 distance `eps` of the clean one.

    The solution soft-thresholds the perturbation and clips it to the box (Croce and Hein, 2021, arXiv 2103.01208).

    Args:
        images: The points to project, NCHW.
        clean_images: The centers of the balls.
        eps: The radius: a number, or one for each image.
    """
    perturbation = images - clean_images
    magnitudes, headroom = perturbation.abs().flatten(1), compute_headroom(clean_images, perturbation).flatten(1)
    radius = eps[:, None] if isinstance(eps, Tensor) else eps

    def shrink(threshold: Tensor) -> Tensor:
        return (magnitudes - threshold).clamp_(min=0).clamp_(max=headroom)

    upper_bound = magnitudes.amax(1, keepdim=True)
    lower_bound = torch.zeros_like(upper_bound)
    for _ in range(BISECTION_STEPS):
        threshold = (lower_bound + upper_bound) / 2
        is_outside = shrink(threshold).sum(1, keepdim=True) > radius
        lower_bound, upper_bound = threshold.where(is_outside, lower_bound), upper_bound.where(is_outside, threshold)
    # The norm is linear between the two solutions, so the interpolation has the radius exactly.
    inner, outer = shrink(upper_bound), shrink(lower_bound)
    inner_norm, outer_norm = inner.sum(1, keepdim=True), outer.sum(1, keepdim=True)
    weight = ((radius - inner_norm) / (outer_norm - inner_norm)).where(outer_norm > radius, 1)
    lengths = inner.lerp(outer, weight).view(images.shape)
    projected = (clean_images + lengths.copysign(perturbation)).clamp(0, 1)
    # Rounding errors add up over the pixels in L1, so the sum is rounded towards the clean image.
    return projected.nextafter(clean_images).where((projected - clean_images).abs() > lengths, projected)


def project_l0(images: Tensor, clean_images: Tensor, eps: float | Tensor) -> Tensor:
    """Return the nearest point to each image, in L2, that is in [0, 1] and changes at most `eps` pixels.

    The arguments are those of `project_l1`.
    """
    clipped = images.clamp(0, 1)
    gains = ((clipped - clean_images) * (2 * images - clipped - clean_images)).sum(1, keepdim=True)
    return clipped.where(select_largest(gains, eps), clean_images)


def select_largest(scores: Tensor, count: float | Tensor) -> Tensor:
    """Return the mask of each image's `count` largest `scores`. `count` is a number, or one for each image."""
    flat_scores = scores.flatten(1)
    mask = torch.zeros_like(flat_scores, dtype=torch.bool)
    if isinstance(count, Tensor):
        ranks = torch.arange(1, mask.shape[1] + 1, device=scores.device)
        mask.scatter_(1, flat_scores.argsort(dim=1, descending=True), ranks <= count[:, None])
    else:
        mask.scatter_(1, flat_scores.topk(min(int(count), mask.shape[1]), sorted=False).indices, True)
    return mask.view(scores.shape)


def compute_sparse_direction(gradient: Tensor, images: Tensor, count: float | Tensor) -> Tensor:
    """Return the sign of the `count` largest components of `gradient` that the box allows, scaled to unit L1 norm.

    This is the step of SLIDE (Tramèr and Boneh, 2019, arXiv 1904.13000). `count` is a number, or one for each image.
    """
    gradient = gradient * (compute_headroom(images, gradient) > 0)
    signs = gradient.sign() * select_largest(gradient.abs(), count)
    return signs / signs.abs().sum((1, 2, 3), keepdim=True).clamp(min=1)


def maximize_linear_l1(gradient: Tensor, images: Tensor, eps: float | Tensor) -> Tensor:
    """Return the point in [0, 1], within L1 distance `eps` of `images`, that is furthest along `gradient`."""
    order = gradient.abs().flatten(1).argsort(dim=1, descending=True)
    headroom = compute_headroom(images, gradient).flatten(1).gather(1, order)
    remaining = (eps[:, None] if isinstance(eps, Tensor) else eps) - (headroom.cumsum(1) - headroom)
    lengths = torch.empty_like(headroom).scatter_(1, order, remaining.clamp(min=0).minimum(headroom))
    return (images + gradient.sign() * lengths.view(images.shape)).clamp(0, 1)


def maximize_linear_l0(gradient: Tensor, images: Tensor, eps: float | Tensor) -> Tensor:
    """Return the point in [0, 1], with at most `eps` pixels of `images` changed, that is furthest along `gradient`."""
    step = gradient.sign() * compute_headroom(images, gradient)
    return (images + step).where(select_largest((gradient * step).sum(1, keepdim=True), eps), images)
