"""The base of `transfer` and `substitute`: an inner attack runs on a surrogate model in place of the target."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, cast, override

from torch import Tensor, nn

from bench import Attack, Batch, Dataset, FitContext
from bench.core.attack import Threat
from bench.core.target import Target
from bench.models.acceleration import get_search_model
from bench.models.query_counter import QueryCounter
from bench.plugins import attack_loader, specs
from bench.utils.hashing import Asset

INNER_PREFIX = "inner."
"""The prefix of the inner attack's tensors in a fit."""


@dataclass(frozen=True, repr=False)
class InnerAttack:
    """A loaded attack whose `repr` is its spec in brackets.

    Attributes:
        name: The attack's plugin name.
        attack: The attack.
        displayed_settings: The settings that the spec includes.
    """

    name: str
    attack: Attack
    displayed_settings: Mapping[str, Any]

    @classmethod
    def load(cls, spec: str | Attack) -> Self:
        """Load a spec or wrap an instance. In a spec, `early_stop` defaults to false."""
        name, attack = attack_loader.load_attack(spec)
        displayed_settings = specs.get_changed_settings(attack)
        settings = specs.get_settings(attack)
        if isinstance(spec, str) and "early_stop" in settings:
            if "early_stop" in specs.parse_spec(spec).settings:
                displayed_settings["early_stop"] = settings["early_stop"]
            else:  # An image that stops at the surrogate's decision boundary rarely crosses the target's.
                attack = replace(attack, early_stop=False)  # type: ignore[type-var]
        return cls(name, attack, displayed_settings)

    def __repr__(self) -> str:
        return f"[{specs.format_spec(self.name, self.displayed_settings)}]"


@dataclass(frozen=True)
class SurrogateAttack(Attack):
    """Runs another attack on a surrogate model, and takes over that attack's threat models and goals.

    Attributes:
        inner: An attack's spec, in brackets if it has a comma, or an instance. It is stored as an `InnerAttack`.
    """

    inner: str | Attack | InnerAttack = field(default_factory=lambda: InnerAttack.load("pgd"))

    def __post_init__(self) -> None:
        inner = self.inner if isinstance(self.inner, InnerAttack) else InnerAttack.load(self.inner)
        object.__setattr__(self, "inner", inner)
        for name in ("threats", "goals", "minimises", "in_pieces"):
            object.__setattr__(self, name, getattr(inner.attack, name))

    @property
    def _inner(self) -> InnerAttack:
        return cast(InnerAttack, self.inner)

    @abstractmethod
    def get_surrogate(self, batch: Batch) -> Target:
        """Return the model that the inner attack runs on, on the device of `batch`."""

    @override
    def resolve(self, dataset: Dataset, threat: Threat, eps: float | None) -> Self:
        attack = self._inner.attack.resolve(dataset, threat, eps)
        return replace(self, inner=InnerAttack(self._inner.name, attack, specs.get_settings(attack)))

    @override
    def assets(self, dataset: Dataset) -> Sequence[Asset]:
        return [type(self._inner.attack), *self._inner.attack.assets(dataset)]

    def fit_inner(self, surrogate: Target, context: FitContext) -> dict[str, Tensor]:
        """Fit the inner attack to `surrogate`, and return its tensors under `INNER_PREFIX`."""
        tensors = context.fit_against(self._inner.name, self._inner.attack, surrogate)
        return {INNER_PREFIX + name: tensor for name, tensor in tensors.items()}

    @override
    def run(self, model: nn.Module, batch: Batch) -> Tensor:
        attack = self._inner.attack
        search_model = get_search_model(self.get_surrogate(batch))
        surrogate = QueryCounter(batch.labels.device).wrap_model(search_model, attack.access)
        return attack.run(surrogate, self._build_inner_batch(batch))

    @override
    def baseline(self, batch: Batch) -> Tensor | None:
        return self._inner.attack.baseline(self._build_inner_batch(batch))

    def _build_inner_batch(self, batch: Batch) -> Batch:
        state = select_by_prefix(batch.fitted_state, INNER_PREFIX) if self._inner.attack.learns else None
        return replace(batch, state=state, max_passes=None)


def select_by_prefix(state: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Return the tensors whose names start with `prefix`, with the prefix removed."""
    return {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}
