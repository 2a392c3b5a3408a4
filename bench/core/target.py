"""The classifier under attack, as plain data."""

from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor, nn

Repair = Literal[
    "ignore-detach",
    "straight-through-clamp",
    "finite-gradient",
    "interior",
    "straight-through-cast",
    "straight-through-round",
    "logit-scale",
    "monotone-head",
]
"""The repairs of the search model. Of two that have the same effect, the earlier one is dropped."""


@dataclass(frozen=True)
class Repairs:
    """The changes to the search model that give white-box attacks a usable gradient.

    Attributes:
        names: The repairs to apply.
        logits_index: For `monotone-head`, the index of the logits among the class scores that a forward pass computes.
        logit_scale: For `logit-scale`, the factor on the logits.
        rejected_names: The repairs that apply to the model, but did not improve on its gradient.
    """

    names: frozenset[Repair] = frozenset()
    logits_index: int = 0
    logit_scale: float = 1.0
    rejected_names: frozenset[Repair] = frozenset()


@dataclass(frozen=True)
class Masking:
    """Evidence of gradient masking in a target.

    Attributes:
        cause: The symptom that was observed.
        alternative: The spec of an attack that is not affected.
        affects_only_cross_entropy: Whether attacks on the logit margin are unaffected.
    """

    cause: str
    alternative: str
    affects_only_cross_entropy: bool = False

    def __str__(self) -> str:
        return f"{self.cause}, so this rate may be far too low; use {self.alternative}"


@dataclass(eq=False)
class Target:
    """A loaded classifier and its identity.

    Attributes:
        name: The name in records and tables.
        digest: The hash of the model's weights and code.
        model: The unmodified model, in float32 and eval mode. Scoring calls it; attacks get an optimized copy.
        sample_inputs: A few random images, on the model's device.
        masking: The gradient masking that validation detected, if any.
        verbatim_digest: For a model from source code, the digest with comments included, which version 0.1.0 stored.
        repairs: The repairs that validation selected, or None for a target that is not validated.
    """

    name: str
    digest: str
    model: nn.Module
    sample_inputs: Tensor
    masking: Masking | None = None
    verbatim_digest: str | None = None
    repairs: Repairs | None = None

    def to_device(self, device: torch.device) -> "Target":
        """Return a copy on `device`, or this target if it is already there."""
        if device == self.sample_inputs.device:
            return self
        return replace(self, model=deepcopy(self.model).to(device), sample_inputs=self.sample_inputs.to(device))
