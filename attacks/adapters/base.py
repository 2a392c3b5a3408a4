"""The base of the adapters, which turn a library's attack into a plugin whose fields are that attack's settings."""

import inspect
import warnings
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, make_dataclass, replace
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, Literal, Self, override

import torch
from torch import Tensor, nn

from bench import Attack, Batch, Dataset, kit
from bench.core.attack import Threat
from bench.utils.errors import UsageError, check_range, wrap_user_errors

from ..bim import StepSettings


def import_library(name: str, extra: str | None = None) -> ModuleType:
    """Import the library `name`, which the project's extra `extra` installs.

    Raises:
        UsageError: If the library or one of its dependencies is not installed.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            return import_module(name)
    except ModuleNotFoundError as error:
        command = "uv sync --inexact" + (f" --extra {extra}" if extra else "")
        raise UsageError(f"{error.name} is not installed. In bench's repository, run: {command}") from error


class Adapter(Attack):
    """Runs a library's attack on copies of the images, and ignores the library's own success flags.

    Attributes:
        library_classes: The library's attack class, or function, for each norm.
    """

    library_classes: ClassVar[Mapping[str, Callable[..., Any]]]

    def get_defaults(self, threat: Threat, eps: float) -> Mapping[str, Any]:
        """Return the values for the settings that are None."""
        return {}

    def get_restart_count(self) -> int:
        """Return how many times to call the library. A call attacks only the images that are not yet adversarial."""
        return 1

    @abstractmethod
    def build_attack(self, model: nn.Module, batch: Batch) -> Any:
        """Return an instance of the library's attack, with every setting applied."""

    @abstractmethod
    def call_library(self, model: nn.Module, batch: Batch) -> Tensor:
        """Run the library's attack once, and return its images."""

    @override
    def resolve(self, dataset: Dataset, threat: Threat, eps: float | None) -> Self:
        empty_batch = Batch(None, torch.zeros(0), eps=eps, norm=threat, dataset=dataset)
        defaults = self.get_defaults(threat, empty_batch.epsilon)
        omitted = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        resolved: Self = replace(self, **omitted)  # type: ignore[type-var]
        with torch.random.fork_rng([]):  # Building the attack now rejects invalid settings before any attack runs.
            wrap_user_errors(
                lambda: resolved.build_attack(nn.Linear(1, 1), empty_batch),
                f"{self.backend}/{type(self).__name__} cannot run",
            )
        return resolved

    @override
    def assets(self, dataset: Dataset) -> list[Path]:
        return sorted({Path(inspect.getfile(library_class)) for library_class in self.library_classes.values()})

    @override
    def run(self, model: nn.Module, batch: Batch) -> Tensor:
        result = self.call_library(model, batch).detach()
        for _ in range(self.get_restart_count() - 1):
            is_active = kit.evaluate_margin(model, result, batch) < kit.SUCCESS_MARGIN
            if is_active.any():
                result[is_active] = self.call_library(model, batch[is_active]).detach()
        if self.minimises:  # On the decision boundary, rounding would decide the outcome.
            is_on_boundary = kit.evaluate_margin(model, result, batch).abs() < kit.SUCCESS_MARGIN
            if self.access == "decisions":  # Decisions do not reveal the margin.
                is_on_boundary.fill_(True)
            result[is_on_boundary] = batch.clean_images.lerp(result, kit.OVERSHOOT).clamp(0, 1)[is_on_boundary]
        return result


@dataclass(frozen=True)
class FGSMSettings:
    """The settings of a library's `fgsm`, under the native attack's names."""

    loss: Literal["ce"] = "ce"


@dataclass(frozen=True)
class BIMSettings(FGSMSettings, StepSettings):
    """The settings of a library's `bim`, under the native attack's names."""


@dataclass(frozen=True)
class PGDSettings(BIMSettings):
    """The settings of a library's `pgd`, under the native attack's names."""

    restarts: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("restarts", self.restarts, at_least=1)

    def get_restart_count(self) -> int:
        """Return `restarts`, in place of `Adapter`'s single call."""
        return self.restarts


@dataclass(frozen=True)
class CWSettings:
    """The settings of a library's `cw`, under the native attack's names.

    Attributes:
        steps: The optimizer steps in one search.
        searches: The number of values of c to try.
        rate: Adam's learning rate, in tanh space. The libraries' default of 0.01 needs thousands of steps.
        confidence: The logit margin that an adversarial image must reach.
        c: The initial penalty weight.
    """

    steps: int = 100
    searches: int = 6
    rate: float = 0.1
    confidence: float = 0.0
    c: float = 0.1

    def __post_init__(self) -> None:
        check_range("steps", self.steps, at_least=1)
        check_range("searches", self.searches, at_least=1)
        check_range("rate", self.rate, above=0)
        check_range("c", self.c, above=0)
        check_range("confidence", self.confidence, at_least=0)


def build_plugin(
    name: str,
    adapter: type[Adapter],
    library_classes: Mapping[str, Callable[..., Any]],
    setting_types: Mapping[str, type],
    **attributes: Any,
) -> type[Attack]:
    """Create the plugin class of one library attack.

    Args:
        name: The name of the new class.
        adapter: Its base class.
        library_classes: The library's attack class for each norm, the default first.
        setting_types: The settings to add to those of `adapter`. Each is None until `resolve` fills it in.
        **attributes: Class attributes of `Attack`, such as `goals`.
    """
    attributes |= {"library_classes": library_classes, "threats": tuple(library_classes)}
    fields = [(key, setting_type | None, field(default=None)) for key, setting_type in setting_types.items()]
    return make_dataclass(name, fields, bases=(adapter,), namespace=attributes, frozen=True)


def get_library_defaults(library_class: Callable[..., Any], excluded_names: set[str]) -> dict[str, Any]:
    """Return the default of each constructor parameter that a spec can express, except for `excluded_names`."""
    return {
        name: parameter.default
        for name, parameter in inspect.signature(library_class).parameters.items()
        if name not in excluded_names and isinstance(parameter.default, bool | int | float | str | None)
    }
