"""Adjusts the weight of the attack loss during a fit, as a Lagrange multiplier of a constraint on the success rate."""

import math

import torch
from torch import Tensor, nn

STEP_SIZE = 0.05
"""The change of the weight's logarithm in one step, for each unit of difference from the scheduled success rate."""
RAMP_FRACTION = 0.2
"""The fraction of the steps over which the scheduled success rate rises from 0 to its final value."""
MAX_FACTOR = 100
"""The weight stays within this factor of its initial value, even if no weight gives the scheduled success rate."""


class AttackWeight(nn.Module):
    """A factor on `alpha` that rises while too few training images succeed, and falls while more than enough do.

    Args:
        success_rate: The fraction of images that should succeed. At 0 the factor is always 1.
        steps: The number of training steps.
    """

    log_factor: Tensor

    def __init__(self, success_rate: float, steps: int) -> None:
        super().__init__()
        self.success_rate, self.steps = success_rate, steps
        self.register_buffer("log_factor", torch.zeros(1))

    def update_factor(self, step: Tensor, batch_success_rate: Tensor) -> Tensor:
        """Return the factor, after an update with the success rate of `step`, a one-element tensor."""
        if self.success_rate > 0:
            scheduled_rate = self.success_rate * ((step + 1) / (RAMP_FRACTION * self.steps)).clamp(max=1)
            self.log_factor.add_(scheduled_rate - batch_success_rate, alpha=STEP_SIZE)
            self.log_factor.clamp_(-math.log(MAX_FACTOR), math.log(MAX_FACTOR))
        return self.log_factor[0].exp()
