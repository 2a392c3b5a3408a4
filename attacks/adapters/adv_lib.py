"""The attacks of Adversarial Library (Rony and Ben Ayed, doi 10.5281/zenodo.5815063)."""

import inspect
import math
import typing
import unicodedata
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, override

from torch import Tensor, nn

from bench import Attack, Batch, kit
from bench.core.attack import Goal, Threat
from bench.plugins.specs import get_settings
from bench.utils.errors import build_unknown_name_error, check_range

from .base import Adapter, build_plugin, get_library_defaults, import_library

NORM_ORDERS = {"linf": math.inf, "l2": 2, "l1": 1, "l0": 0}
EXCLUDED_PARAMETERS = {"targeted", "norm", "p", "distance", "ε", "callback", "starting_points", "best_loss"}
EXCLUDED_PARAMETERS |= {"return_unsuccessful", "return_targets", "grad_norm"}
"""The parameters that are not settings."""
STEP_COUNT_SETTINGS = ("steps", "num_steps", "n_iter", "n_restarts", "max_iterations", "binary_search_steps")


class Entry(NamedTuple):
    """One attack function of `adv_lib.attacks`.

    Attributes:
        function: Its path below `adv_lib.attacks`.
        norms: The norms that it supports, the default first.
        goals: The goals that it supports, the default first.
        defaults: The defaults that replace the library's.
    """

    function: str
    norms: tuple[Threat, ...]
    goals: tuple[Goal, ...] = ("untargeted", "targeted")
    defaults: Mapping[str, Any] = {}


ENTRIES = {
    "alma": Entry("alma", ("l2", "l1")),
    "apgd": Entry("apgd", ("linf", "l2", "l1")),
    "apgd-t": Entry("apgd_targeted", ("linf", "l2", "l1"), ("untargeted",)),
    "apgd-minimal": Entry("auto_pgd.minimal_apgd", ("linf", "l2", "l1"), ("untargeted",)),
    "ddn": Entry("ddn", ("l2",)),
    "fab": Entry("fab", ("linf", "l2", "l1"), ("untargeted",)),
    "fmn": Entry("fmn", ("linf", "l2", "l1", "l0"), defaults={"steps": 100}),  # The library's 10 rarely succeed.
    "pdgd": Entry("pdgd", ("l2",)),
    "pdpgd": Entry("pdpgd", ("linf", "l2", "l1", "l0")),
    "sigma-zero": Entry("sigma_zero", ("l0",), ("untargeted",)),
}


def _spell_in_ascii(name: str) -> str:
    """Return the parameter `name` with its Greek letters spelled out, such as "alpha_init"."""
    return "".join(letter if letter.isascii() else unicodedata.name(letter).split()[-1].lower() for letter in name)


class AdvLibAdapter(Adapter):
    """Calls an adv-lib function. Its settings are that function's parameters."""

    backend = "adv-lib"

    @override
    def get_defaults(self, threat: Threat, eps: float) -> Mapping[str, Any]:
        defaults = get_library_defaults(self.library_classes[threat], EXCLUDED_PARAMETERS)
        return {_spell_in_ascii(name): value for name, value in defaults.items()} | {
            **ENTRIES[type(self).__name__].defaults
        }

    @override
    def build_attack(self, model: nn.Module, batch: Batch) -> Callable[..., Tensor]:
        function, settings = self.library_classes[batch.norm], get_settings(self)
        for name in STEP_COUNT_SETTINGS:
            check_range(name, settings.get(name), at_least=1)
        arguments = settings | {
            "targeted": batch.targets is not None,
            "norm": NORM_ORDERS[batch.norm],
            "distance": batch.norm,
            "eps": batch.eps,
            "max_eps": 2 * batch.epsilon,  # The first bound that the bisection tries. It searches up to twice that.
        }
        names = {name: _spell_in_ascii(name) for name in inspect.signature(function).parameters}
        return partial(function, **{name: arguments[key] for name, key in names.items() if key in arguments})

    @override
    def call_library(self, model: nn.Module, batch: Batch) -> Tensor:
        labels = batch.labels if batch.targets is None else batch.targets
        result = self.build_attack(model, batch)(model, batch.clean_images.clone(), labels)
        return result if self.minimises else kit.project(result.detach(), batch)  # Its L1 projection is inexact.


def attack(name: str) -> type[Attack]:
    """alma, apgd, ddn, fab, fmn, pdgd, pdpgd, sigma-zero and more of Adversarial Library's attacks.

    Returns:
        The plugin class of `adv-lib/NAME`.

    Raises:
        UsageError: If `name` is not in `ENTRIES`, or adv-lib is not installed.
    """
    if name not in ENTRIES:
        raise build_unknown_name_error("adv-lib attack", name, ENTRIES)
    import_library("setuptools", "adv-lib")  # It provides distutils, which adv-lib imports.
    entry = ENTRIES[name]
    module_name, _, function_name = f"adv_lib.attacks.{entry.function}".rpartition(".")
    function = getattr(import_library(module_name, "adv-lib"), function_name)
    hints = typing.get_type_hints(function)
    setting_types = {
        _spell_in_ascii(parameter): (typing.get_args(hints[parameter]) or [hints[parameter]])[0]
        for parameter in get_library_defaults(function, EXCLUDED_PARAMETERS)
    }
    return build_plugin(
        name,
        AdvLibAdapter,
        dict.fromkeys(entry.norms, function),
        setting_types,
        goals=entry.goals,
        minimises="eps" not in hints,
    )
