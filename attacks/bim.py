"""The basic iterative method (Kurakin et al., 2016, arXiv 1607.02533)."""

from dataclasses import dataclass, replace
from typing import Self, override

from torch import Tensor, nn

from bench import Attack, Batch, Dataset, kit
from bench.core.attack import NORMS, Threat
from bench.utils.errors import UsageError, check_range

from .settings import get_resolved

MIN_PATH_LENGTH = 2.5
"""The minimum total length of the default steps, in units of eps: enough to cross the ball at any step count."""
SPARSE_STEP = 1 / 3
"""The default step under l1 and l0, in units of eps. A step must be long enough to replace a changed pixel."""


@dataclass(frozen=True)
class StepSettings:
    """The step settings of BIM and PGD in every backend. The defaults are those of the Madry challenges.

    Attributes:
        steps: The number of gradient steps.
        step_size: The length of one step under the run's norm, for pixels in [0, 1].
    """

    steps: int | None = None
    step_size: float | None = None

    def __post_init__(self) -> None:
        check_range("steps", self.steps, at_least=1)
        check_range("step_size", self.step_size, at_least=0)

    def resolve(self, dataset: Dataset, threat: Threat, eps: float | None) -> Self:
        """Return a copy with the defaults for `dataset` and `eps` filled in.

        Raises:
            UsageError: If `step_size` spans the whole pixel range under linf.
        """
        steps = dataset.pgd_steps if self.steps is None else self.steps
        step_size = self.step_size
        if step_size is None:
            relative_step = SPARSE_STEP if threat in ("l1", "l0") else dataset.pgd_step
            step_size = get_resolved("eps", eps) * max(relative_step, MIN_PATH_LENGTH / steps)
        elif threat == "linf" and step_size >= 1:
            raise UsageError(
                f"step_size must be < 1 under linf, as pixels are in [0, 1], got {step_size:g}. "
                f"Did you mean {step_size:g}/255?"
            )
        return replace(self, steps=steps, step_size=step_size)

    def get_steps(self) -> tuple[int, float]:
        """Return the resolved `steps` and `step_size`."""
        return get_resolved("steps", self.steps), get_resolved("step_size", self.step_size)


@dataclass(frozen=True)
class BIM(StepSettings, Attack):
    """Small gradient steps from the clean image, each projected back into the eps-ball.

    Attributes:
        loss: The loss to maximize: the cross-entropy (`ce`) or the logit margin (`cw`).
        early_stop: Whether to remove an image from the batch once it is adversarial.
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
        return self._run_pgd(model, batch, restarts=0)

    def _run_pgd(self, model: nn.Module, batch: Batch, restarts: int) -> Tensor:
        steps, step_size = self.get_steps()
        return kit.run_pgd(
            model,
            batch,
            steps=steps,
            step_size=step_size,
            loss=self.loss,
            restarts=restarts,
            early_stop=self.early_stop,
        )
