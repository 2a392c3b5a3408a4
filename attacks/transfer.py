"""The black-box setting of the Madry challenges: adversarial images for one model are scored on another."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self, override

import torch
from torch import Tensor, nn

from bench import Batch, Dataset, FitContext
from bench.core.attack import Threat
from bench.core.target import Target
from bench.kit.caching import NetworkCache
from bench.models import loading
from bench.plugins import registry
from bench.utils.errors import check_usage
from bench.utils.hashing import Asset, Digest

from .surrogate import SurrogateAttack

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Transfer(SurrogateAttack, NetworkCache[torch.device, Target]):
    """Runs any attack on another model, and never queries the target.

    Attributes:
        source: The surrogate model: any value of `--target`.
    """

    family = "transfer"
    access = "none"

    source: str = "standard"

    @property
    @override
    def learns(self) -> bool:
        return self._inner.attack.learns

    def _load_source(self, dataset: Dataset, device: torch.device) -> Target:
        if CPU not in self._network_cache:
            self._network_cache[CPU] = loading.load_target(self.source, dataset, CPU)
        if device not in self._network_cache:
            self._network_cache[device] = self._network_cache[CPU].to_device(device)
        return self._network_cache[device]

    @override
    def resolve(self, dataset: Dataset, threat: Threat, eps: float | None) -> Self:
        check_usage(
            self.source != "standard" or "standard" in registry.list_entry_points("targets", dataset.name),
            f"transfer needs source=MODEL, because {dataset.name} has no `standard` target",
        )
        resolved = super().resolve(dataset, threat, eps)
        resolved._load_source(dataset, CPU)  # Rejects an invalid `source` before any attack runs.
        return resolved

    @override
    def assets(self, dataset: Dataset) -> Sequence[Asset]:
        return [*super().assets(dataset), Digest(self._load_source(dataset, CPU).digest)]

    @override
    def fit(self, model: nn.Module, context: FitContext) -> Mapping[str, Tensor]:
        return self.fit_inner(self._load_source(context.dataset, context.device), context)

    @override
    def get_surrogate(self, batch: Batch) -> Target:
        return self._load_source(batch.dataset, batch.labels.device)
