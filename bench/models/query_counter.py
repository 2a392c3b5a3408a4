"""Wraps the target for an attack, to count passes and seconds and to enforce the access level."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from bench.core.attack import Access
from bench.kit.batching import Model, attach_zero_gradient
from bench.utils.devices import get_synchronized_time
from bench.utils.errors import BenchError


class QueryCounter:
    """Counts passes and seconds since its construction, plus those restored from a checkpoint.

    Attributes:
        device: The device of the model.
        passes: The forward and the backward count, in images. It is on `device`, so that CUDA graph replays count too.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.passes = torch.zeros(2, dtype=torch.int64, device=device)
        self._start_time = get_synchronized_time(device)

    def wrap_model(self, model: Model, access: Access = "white-box", passes_per_call: int | None = None) -> nn.Module:
        """Return a module that calls `model`, counts its passes and exposes only what `access` permits.

        Args:
            model: The model to wrap.
            access: The attack's access level.
            passes_per_call: The number of passes that `model` averages in each call. None counts one.
        """
        pass_count = 1 if passes_per_call is None else passes_per_call

        def count_backward(gradient: Tensor) -> None:
            self.passes[1].add_(pass_count * len(gradient))

        def call_and_count(images: Tensor) -> Tensor:
            logits = model(images)
            self.passes[0].add_(pass_count * len(logits))
            if logits.requires_grad:
                logits.register_hook(count_backward)
            return logits

        if access == "white-box":
            return _OpaqueModel(call_and_count, self.device).eval()
        return _OpaqueModel(_restrict_access(call_and_count, access), self.device).eval()

    def state_dict(self) -> dict[str, Any]:
        """Return the totals under the keys "forward", "backward" and "seconds"."""
        forward, backward = self.passes.tolist()
        return {
            "forward": forward,
            "backward": backward,
            "seconds": get_synchronized_time(self.device) - self._start_time,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue counting from the totals in `state`."""
        self.passes.copy_(torch.tensor([state["forward"], state["backward"]]))
        self._start_time = get_synchronized_time(self.device) - state["seconds"]


def _restrict_access(model: Model, access: Access) -> Model:
    def reject_gradient(gradient: Tensor) -> None:
        raise BenchError(f"the attack declares access = {access!r}, so it cannot compute the target's gradient")

    def call_restricted(images: Tensor) -> Tensor:
        if access == "none":
            raise BenchError("the attack declares access = 'none', so it cannot query the target")
        logits = model(images.detach())
        if access == "decisions":
            logits = torch.zeros_like(logits).scatter_(1, logits.argmax(1, keepdim=True), 1)
        if images.requires_grad and torch.is_grad_enabled():
            logits = attach_zero_gradient(logits, images)
            logits.register_hook(reject_gradient)
        return logits

    return call_restricted


class _OpaqueModel(nn.Module):
    """Hides the model's layers, so that an attack cannot modify them or bypass the counter, even with `deepcopy`."""

    def __init__(self, call: Model, device: torch.device) -> None:
        super().__init__()
        self._call = call
        # Libraries read the device from a module's first parameter.
        self.placeholder = nn.Parameter(torch.zeros(1, device=device), requires_grad=False)

    def forward(self, images: Tensor) -> Tensor:
        return self._call(images)
