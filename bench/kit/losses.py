"""Per-image losses that an attack maximizes, whether its goal is targeted or untargeted."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from bench.core.attack import Batch
from bench.utils.errors import check_usage

Loss = Literal["ce", "cw"]

SUCCESS_MARGIN = 1e-3
"""The logit margin at which a success survives the rounding of another batch size, memory layout or device."""

MAX_CW_MARGIN = 50.0
"""The confidence of the CW loss in the Madry challenges."""


def compute_margin(logits: Tensor, batch: Batch) -> Tensor:
    """Return each image's logit margin, which is positive where the goal of `batch` is met.

    Untargeted, it is the largest other logit minus the label's. Targeted, it is the target's minus the largest other.
    `batch.required_margin` is subtracted from both.
    """
    classes = (batch.labels if batch.targets is None else batch.targets)[:, None]
    class_margin = logits.gather(1, classes).squeeze(1) - logits.scatter(1, classes, -torch.inf).amax(1)
    margin = -class_margin if batch.targets is None else class_margin
    return margin - batch.required_margin if batch.required_margin else margin


def compute_attack_loss(logits: Tensor, batch: Batch, loss: Loss) -> Tensor:
    """Return the value to maximize for each image.

    Args:
        logits: The model's outputs, one row for each image.
        batch: The labels, and the targets if the goal is targeted.
        loss: "ce" for the cross-entropy, or "cw" for the capped margin that the Madry challenges call CW.

    Raises:
        UsageError: If `loss` is neither "ce" nor "cw".
    """
    if loss == "cw":
        return compute_margin(logits, batch).clamp(max=MAX_CW_MARGIN)
    check_usage(loss == "ce", f"loss must be ce or cw, got {loss!r}")
    if batch.targets is None:
        return cross_entropy(logits, batch.labels, reduction="none")
    return -cross_entropy(logits, batch.targets, reduction="none")
