"""The Carlini-Wagner L2 attack (2017, arXiv 1608.04644). The challenges' "CW" rows are `pgd:loss=cw`, not this."""

import math
from dataclasses import dataclass
from typing import override

import torch
from torch import Tensor, nn

from bench import kit
from bench.utils.errors import check_range

from .penalty_search import BestAdversarials, PenaltySearch, compute_sqrt_dimension, is_at_active_bound

MOMENTUM = 0.3
"""Adam's beta1. A larger value overshoots the hinge, which increases the distances."""


@dataclass(frozen=True)
class CarliniWagner(PenaltySearch):
    """The Carlini-Wagner attack, which minimizes the L2 distance to an adversarial image.

    Adam minimizes squared distance plus c times a hinge on the logit margin. Pixels are kept in range by projection,
    since the usual tanh substitution has almost no gradient at 0 or 1, where most of MNIST's pixels are.

    Attributes:
        rate: Adam's initial learning rate in each search, as a fraction of the image's best distance so far.
    """

    steps: int = 50
    searches: int = 6
    rate: float = 1.5
    confidence: float = 0.0
    tolerance: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("rate", self.rate, above=0)

    @override
    def run_search(
        self, model: nn.Module, best: BestAdversarials, penalty_weights: Tensor, distance_scales: Tensor
    ) -> Tensor:
        batch, images = best.batch, best.images
        succeeded = torch.zeros_like(penalty_weights, dtype=torch.bool)
        # Each image is optimized in units of its own distance, so that one learning rate suits all of them.
        pixel_scales = kit.expand_per_image(distance_scales / compute_sqrt_dimension(batch))
        scaled_images = images / pixel_scales
        optimizer = torch.optim.Adam([scaled_images], betas=(MOMENTUM, 0.999), eps=1e-20, fused=True)
        for step in range(self.steps):
            logits, margin_gradient = kit.compute_loss_gradient(model, images, batch, kit.compute_margin)
            is_adversarial = best.update(images, logits)
            if step >= self.steps // 2:  # An earlier success may be due to the starting image and not to c.
                succeeded |= is_adversarial
            hinge_weights = kit.expand_per_image(penalty_weights * ~is_adversarial)
            gradient = 2 * (images - batch.clean_images) - hinge_weights * margin_gradient
            scaled_images.grad = gradient.masked_fill_(is_at_active_bound(images, gradient), 0)
            optimizer.param_groups[0]["lr"] = self.rate * (1 + math.cos(math.pi * step / self.steps)) / 2
            optimizer.step()
            images = (scaled_images * pixel_scales).clamp_(0, 1)
            torch.div(images, pixel_scales, out=scaled_images)
        return succeeded
