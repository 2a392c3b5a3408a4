"""Random noise: the baseline that every attack must outperform."""

from dataclasses import dataclass
from typing import override

from torch import Tensor, nn

from bench import Attack, Batch, kit
from bench.core.attack import NORMS


@dataclass(frozen=True)
class Noise(Attack):
    """One random corner of the eps-box, or point on the eps-sphere: the baseline."""

    family = "baseline"
    access = "none"
    threats = NORMS
    in_pieces = True

    @override
    def run(self, model: nn.Module, batch: Batch) -> Tensor:
        return kit.sample_random_corner(batch)
