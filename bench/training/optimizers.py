"""Muon (Jordan et al., 2024) for hidden weight matrices, and the learning rate schedule of all optimizers.

Muon makes each matrix's momentum update nearly orthogonal. `torch.optim.Muon` takes no convolution kernels and works
in bfloat16, which most CPUs emulate slowly.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, override

import torch
from torch import Tensor, nn

from bench.utils.devices import has_bfloat16, is_gpu_tuned

NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
WARM_UP_FRACTION = 0.03


def orthogonalize(matrix: Tensor, iterations: int = 4) -> Tensor:
    """Move every singular value of `matrix` toward one, by Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T, iterations).T
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / (matrix.norm() + 1e-12)
    if has_bfloat16(matrix.device):
        matrix = matrix.bfloat16()
    for _ in range(iterations):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix


class Muon(torch.optim.Optimizer):
    """SGD with Nesterov momentum, orthogonalized updates and decoupled weight decay. Kernels are flattened to 2-D."""

    def __init__(self, weights: Iterable[Tensor], lr: float, momentum: float, weight_decay: float = 0.0) -> None:
        super().__init__(weights, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @override
    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            decay_factor = 1 - group["lr"] * group["weight_decay"]
            for weight in group["params"]:
                state = self.state[weight]
                if not state:
                    state["velocity"] = torch.zeros_like(weight)
                velocity = state["velocity"].lerp_(weight.grad, 1 - group["momentum"])
                update = orthogonalize(weight.grad.lerp(velocity, group["momentum"]).flatten(1))
                weight.mul_(decay_factor).sub_(update.reshape(weight.shape) * group["lr"])


def split_parameters(network: nn.Module, layers: nn.Module) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    """Return the weight matrices of `layers`, for Muon, and all other parameters of `network`."""
    matrices = [weight for weight in layers.parameters() if weight.ndim > 1]
    return matrices, [weight for weight in network.parameters() if not any(weight is matrix for matrix in matrices)]


class ScheduledOptimizer:
    """Optimizers that step together, with a linear warm-up and then a linear decay of the learning rates to zero.

    Attributes:
        optimizers: The optimizers. Their initial learning rates are the peaks of the schedule.
        hold_fraction: The fraction of training after which the decay starts.
    """

    def __init__(self, *optimizers: torch.optim.Optimizer, hold_fraction: float = 0.0) -> None:
        self.optimizers = optimizers
        self.hold_fraction = hold_fraction
        self._peak_rates = [group["lr"] for group in self._groups]
        # On the device, where a CUDA graph can read them.
        self._rates = [group["params"][0].new_zeros(()) for group in self._groups]

    @property
    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def update_learning_rate(self, progress: float) -> None:
        """Set the learning rates for `progress`, the completed fraction of training."""
        scale = min(progress / WARM_UP_FRACTION, 1, (1 - progress) / (1 - self.hold_fraction))
        for group, rate, peak in zip(self._groups, self._rates, self._peak_rates, strict=True):
            group["lr"] = rate.fill_(peak * scale) if is_gpu_tuned(rate.device) else peak * scale

    def step(self, loss: Tensor) -> None:
        """Backpropagate `loss`, step every optimizer and clear the gradients."""
        for group in self._groups:
            group["capturable"] = loss.is_cuda and torch.cuda.is_current_stream_capturing()
        with torch.autocast(loss.device.type, enabled=False):
            loss.backward(inputs=[weight for group in self._groups for weight in group["params"]])
            for optimizer in self.optimizers:
                optimizer.step()
                optimizer.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        """Return the state of every optimizer, for a checkpoint."""
        return {"optimisers": [optimizer.state_dict() for optimizer in self.optimizers]}

    def load_state_dict(self, state: Mapping[str, Sequence[dict[str, Any]]]) -> None:
        """Restore a result of `state_dict`."""
        for optimizer, optimizer_state in zip(self.optimizers, state["optimisers"], strict=True):
            optimizer.load_state_dict(optimizer_state)
