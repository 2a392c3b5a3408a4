"""Projected gradient descent (Madry et al., 2018, arXiv 1706.06083)."""

from dataclasses import dataclass
from typing import override

from torch import Tensor, nn

from bench import Batch
from bench.utils.errors import check_range

from .bim import BIM


@dataclass(frozen=True)
class PGD(BIM):
    """Projected gradient descent from random starts, with the Madry challenges' settings.

    Attributes:
        restarts: The number of random starts. Each attacks only the images that are not yet adversarial.
    """

    restarts: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("restarts", self.restarts, at_least=1, hint="bim is the same attack with no random start")

    @override
    def run(self, model: nn.Module, batch: Batch) -> Tensor:
        return self._run_pgd(model, batch, self.restarts)
