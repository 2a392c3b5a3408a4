"""torchattacks' Linf and L2 attacks (Kim, 2020, arXiv 2010.01950)."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, override

import torch
from torch import Tensor, nn

from bench import Attack, Batch, kit
from bench.core.attack import Threat
from bench.plugins.specs import get_settings
from bench.utils.errors import build_unknown_name_error, check_usage

from .base import (
    Adapter,
    BIMSettings,
    CWSettings,
    FGSMSettings,
    PGDSettings,
    build_plugin,
    get_library_defaults,
    import_library,
)

EXCLUDED_PARAMETERS = {"model", "eps", "max_epsilon", "norm", "seed", "verbose", "n_classes"}
"""The constructor parameters that are not settings."""
FLOAT_PARAMETERS = {"nsig", "scale"}
"""Float parameters whose defaults are integer literals."""
AUTOATTACK_CLASSES = {"APGD", "APGDT", "FAB", "AutoAttack"}
AUTOATTACK_STEPS = 100
"""The steps of each component in the reference AutoAttack. The library's default of 10 is far weaker."""
SPSA_STEPS = 20
"""The library's default of one step of 0.01 leaves the image almost unchanged."""
SPSA_RELATIVE_STEP_SIZE = 0.5
"""SPSA's learning rate, in units of eps."""
TANH_INSET = 1e-3
"""CW's tanh substitution cannot move a pixel at exactly 0 or 1, so it starts this far inside."""
CLAMP_INSET = 1e-6
"""PGDRS differentiates through `clamp(0, 1)`, whose gradient is 0 at exactly 0 and 1, so it starts this far inside."""
MIN_CLASS_COUNTS = {"APGDT": 4, "AutoAttack": 4}
"""The targeted DLR loss reads the four largest logits. The untargeted one reads three."""
COLOR_ONLY_CLASSES = {"TIFGSM", "PIFGSM", "PIFGSMPP"}
UNTARGETED_ONLY_ATTACKS = {"fab", "jitter"}
"""The library has a targeted mode for these, in which they fail `bench check`."""

_LINF_CLASSES = (
    "RFGSM FFGSM TPGD MIFGSM UPGD EOTPGD DIFGSM TIFGSM NIFGSM SINIFGSM VMIFGSM VNIFGSM Jitter PIFGSM PIFGSMPP SPSA"
)
ENTRIES = {
    **{name: {"linf": "PGD", "l2": "PGDL2"} for name in ("fgsm", "bim", "pgd")},
    "cw": {"l2": "CW"},
    "deepfool": {"l2": "DeepFool"},
    "pgdrs": {"linf": "PGDRS", "l2": "PGDRSL2"},
    **{name.lower(): {"linf": name} for name in _LINF_CLASSES.split()},
    **{name.lower(): {"linf": name, "l2": name} for name in ("APGD", "APGDT", "FAB", "Square", "AutoAttack")},
}
"""For each plugin name, the name of the library's class for each norm."""


class _NonnegativeLogits(nn.Module):
    """The same classifier with no logit below zero, as the library's CW loss assumes."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.model(images)
        return logits - logits.detach().amin(1, keepdim=True)


class TorchattacksAdapter(Adapter):
    """Calls a torchattacks attack."""

    backend = "torchattacks"

    @override
    def call_library(self, model: nn.Module, batch: Batch) -> Tensor:
        attack = self.build_attack(model, batch)
        if batch.targets is not None:
            attack.set_mode_targeted_by_label(quiet=True)
        return self._run_attack(attack, model, batch)

    def _run_attack(self, attack: Any, model: nn.Module, batch: Batch) -> Tensor:
        result: Tensor = attack(batch.clean_images.clone(), _get_goal_labels(batch))
        return result


class TorchattacksFGSM(FGSMSettings, TorchattacksAdapter):
    """torchattacks' PGD with one step of length eps."""

    @override
    def build_attack(self, model: nn.Module, batch: Batch) -> Any:
        return self.library_classes[batch.norm](model, batch.epsilon, alpha=batch.epsilon, steps=1, random_start=False)


class TorchattacksBIM(BIMSettings, TorchattacksAdapter):
    """torchattacks' PGD without a random start."""

    @override
    def build_attack(self, model: nn.Module, batch: Batch) -> Any:
        steps, step_size = self.get_steps()
        return self.library_classes[batch.norm](model, batch.epsilon, step_size, steps, random_start=False)


class TorchattacksPGD(PGDSettings, TorchattacksAdapter):
    """torchattacks' PGD."""

    @override
    def build_attack(self, model: nn.Module, batch: Batch) -> Any:
        steps, step_size = self.get_steps()
        return self.library_classes[batch.norm](model, batch.epsilon, step_size, steps, random_start=True)


class TorchattacksCW(CWSettings, TorchattacksAdapter):
    """torchattacks' Carlini-Wagner attack. The library tries only one c, so each search here multiplies c by 10."""

    @override
    def build_attack(self, model: nn.Module, batch: Batch) -> Any:
        library_class = self.library_classes[batch.norm]
        return library_class(_NonnegativeLogits(model).eval(), self.c, self.confidence, self.steps, self.rate)

    @override
    def _run_attack(self, attack: Any, model: nn.Module, batch: Batch) -> Tensor:
        result = batch.clean_images.clone()
        for _ in range(self.searches):
            is_active = kit.evaluate_margin(model, result, batch) <= 0
            if is_active.any():
                active_batch = batch[is_active]
                starts = active_batch.clean_images.clamp(TANH_INSET, 1 - TANH_INSET)
                result[is_active] = attack(starts, _get_goal_labels(active_batch))
                attack.c *= 10
        return result


class TorchattacksGeneric(TorchattacksAdapter):
    """Any other torchattacks attack. Its settings are its constructor's parameters."""

    @override
    def get_defaults(self, threat: Threat, eps: float) -> Mapping[str, Any]:
        library_class, settings = self.library_classes[threat], get_settings(self)
        defaults = {name: value for name, value in _get_default_settings(library_class).items() if name in settings}
        if "alpha" in defaults:  # The step size, which the library does not scale with eps.
            defaults["alpha"] *= eps / inspect.signature(library_class).parameters["eps"].default
        if library_class.__name__ == "SPSA":
            defaults |= {"nb_iter": SPSA_STEPS, "lr": SPSA_RELATIVE_STEP_SIZE * eps}
        return defaults

    @override
    def build_attack(self, model: nn.Module, batch: Batch) -> Any:
        library_class, settings = self.library_classes[batch.norm], get_settings(self)
        if library_class.__name__ in COLOR_ONLY_CLASSES:
            channel_count = batch.dataset.shape[0]
            check_usage(channel_count == 3, f"dataset must have 3 color channels, got {channel_count}")
        class_count = len(batch.dataset.classes)
        min_class_count = MIN_CLASS_COUNTS.get(library_class.__name__, 3 if settings.get("loss") == "dlr" else 2)
        check_usage(
            class_count >= min_class_count, f"its DLR loss needs at least {min_class_count} classes, got {class_count}"
        )
        arguments = settings | {
            "eps": batch.epsilon,
            "max_epsilon": batch.epsilon,
            "norm": batch.norm.title(),
            "verbose": False,
            "seed": int(torch.randint(2**31, ())),
            "n_classes": class_count,
        }
        parameters = inspect.signature(library_class).parameters
        attack = library_class(model, **{name: value for name, value in arguments.items() if name in parameters})
        if library_class.__name__ == "AutoAttack":
            for component in attack._autoattack.attacks:
                component.steps = settings["steps"]
        return attack

    @override
    def _run_attack(self, attack: Any, model: nn.Module, batch: Batch) -> Tensor:
        if type(attack).__name__ in ENTRIES["pgdrs"].values():
            starts = batch.clean_images.clamp(CLAMP_INSET, 1 - CLAMP_INSET)
            return kit.project(attack(starts, _get_goal_labels(batch)), batch)
        return super()._run_attack(attack, model, batch)


COMMON_ADAPTERS: dict[str, type[Adapter]] = {
    "fgsm": TorchattacksFGSM,
    "bim": TorchattacksBIM,
    "pgd": TorchattacksPGD,
    "cw": TorchattacksCW,
}
"""The attacks that every backend has, with the native attacks' setting names."""


def attack(name: str) -> type[Attack]:
    """fgsm, bim, pgd, cw, apgd, fab, square, autoattack and more of torchattacks' attacks.

    Returns:
        The plugin class of `torchattacks/NAME`.

    Raises:
        UsageError: If `name` is not in `ENTRIES`, or torchattacks is not installed.
    """
    if name not in ENTRIES:
        raise build_unknown_name_error("torchattacks attack", name, ENTRIES)
    torchattacks = import_library("torchattacks", extra="torchattacks")
    library_classes = {norm: getattr(torchattacks, class_name) for norm, class_name in ENTRIES[name].items()}
    default_class = next(iter(library_classes.values()))
    with torch.random.fork_rng([]):
        has_targeted_mode = "targeted" in default_class(nn.Linear(1, 1)).supported_mode
    supports_targets = has_targeted_mode and name not in UNTARGETED_ONLY_ATTACKS
    return build_plugin(
        name,
        COMMON_ADAPTERS.get(name, TorchattacksGeneric),
        library_classes,
        {} if name in COMMON_ADAPTERS else _infer_setting_types(default_class),
        goals=("untargeted", "targeted") if supports_targets else ("untargeted",),
        access="scores" if name in ("square", "spsa") else "white-box",
        minimises=name in ("cw", "deepfool"),
    )


def _get_goal_labels(batch: Batch) -> Tensor:
    """Return the labels to pass to the library: the target classes of a targeted attack, else the true classes."""
    return batch.labels if batch.targets is None else batch.targets


def _get_default_settings(library_class: Callable[..., Any]) -> dict[str, Any]:
    defaults = get_library_defaults(library_class, EXCLUDED_PARAMETERS)
    if library_class.__name__ in AUTOATTACK_CLASSES:
        defaults["steps"] = AUTOATTACK_STEPS
    return defaults


def _infer_setting_types(library_class: type) -> dict[str, type]:
    defaults = _get_default_settings(library_class)
    return {name: float if name in FLOAT_PARAMETERS else type(default) for name, default in defaults.items()}
