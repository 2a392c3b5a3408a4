"""The fast gradient sign method (Goodfellow et al., 2015, arXiv 1412.6572)."""

from dataclasses import dataclass
from typing import override

from torch import Tensor, nn

from bench import Attack, Batch, kit
from bench.core.attack import NORMS


@dataclass(frozen=True)
class FGSM(Attack):
    """One gradient step of length eps.

    Attributes:
        loss: The loss to maximize: the cross-entropy (`ce`) or the logit margin (`cw`).
        early_stop: Whether to leave an image unchanged if it is already adversarial.
    """

    threats = NORMS
    in_pieces = True

    loss: kit.Loss = "ce"
    early_stop: bool = True

    @property
    @override
    def uses_cross_entropy(self) -> bool:
        return self.loss == "ce"

    @override
    def run(self, model: nn.Module, batch: Batch) -> Tensor:
        return kit.run_pgd(model, batch, steps=1, step_size=batch.epsilon, loss=self.loss, early_stop=self.early_stop)
