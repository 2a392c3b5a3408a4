"""foolbox's attacks (Rauber et al., 2020, doi 10.21105/joss.02607)."""

import inspect
import math
import os
import typing
from collections.abc import Mapping
from types import ModuleType
from typing import Any, NamedTuple, override

from torch import Tensor, nn

from bench import Attack, Batch, kit
from bench.core.attack import Access, Goal, Threat
from bench.plugins.specs import get_settings
from bench.utils.errors import UsageError, build_unknown_name_error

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

BOTH_GOALS: tuple[Goal, ...] = ("untargeted", "targeted")
EXCLUDED_PARAMETERS = {"init_attack", "tensorboard", "channel_axis", "reduced_dims", "distance", "constraint"}
"""The constructor parameters that are not settings."""


class Entry(NamedTuple):
    """One attack in `foolbox.attacks`.

    Attributes:
        linf: The name of its linf class, if it has one.
        l2: The name of its L2 class, if it has one.
        goals: The goals that it supports, the default first.
        access: The model access that it needs.
        l1: The name of its L1 class, if it has one.
        l0: The name of its L0 class, if it has one.
    """

    linf: str | None
    l2: str | None
    goals: tuple[Goal, ...] = ("untargeted",)
    access: Access = "white-box"
    l1: str | None = None
    l0: str | None = None


def _build_entry(template: str, goals: tuple[Goal, ...] = ("untargeted",), access: Access = "white-box") -> Entry:
    """Return an entry for linf and L2. Any `{}` in the class name `template` stands for the norm."""
    return Entry(template.format("Linf"), template.format("L2"), goals, access)


ENTRIES = {
    **dict.fromkeys(["fgsm", "bim", "pgd"], _build_entry("{}PGD", BOTH_GOALS)),  # foolbox's FGSM is untargeted.
    "cw": Entry(None, "L2CarliniWagnerAttack", BOTH_GOALS),
    "adam-bim": _build_entry("{}AdamBasicIterativeAttack", BOTH_GOALS),
    "adam-pgd": _build_entry("{}AdamPGD", BOTH_GOALS),
    "mifgsm": _build_entry("{}MomentumIterativeFastGradientMethod", BOTH_GOALS),
    "deepfool": _build_entry("{}DeepFoolAttack"),
    "ddn": Entry(None, "DDNAttack", BOTH_GOALS),
    "fmn": Entry("LInfFMNAttack", "L2FMNAttack", BOTH_GOALS, l1="L1FMNAttack", l0="L0FMNAttack"),
    "ead": Entry(None, None, BOTH_GOALS, l1="EADAttack"),
    "slide": Entry(None, None, l1="SparseL1DescentAttack"),
    "brendel-bethge": Entry("LinfinityBrendelBethgeAttack", "L2BrendelBethgeAttack"),
    "genattack": Entry("GenAttack", None, ("targeted",), "scores"),
    "boundary": Entry(None, "BoundaryAttack", access="decisions"),
    "hopskipjump": _build_entry("HopSkipJumpAttack", access="decisions"),
}
UNSUPPORTED_ATTACKS = {
    "newtonfool": "foolbox/deepfool",
    **dict.fromkeys(["uniform-noise", "gaussian-noise"], "noise"),
    **dict.fromkeys(["salt-and-pepper", "blended-noise", "contrast", "blur", "inversion"], "hopskipjump"),
}
"""A replacement for each attack whose defaults do not beat `noise` on an undefended model."""


def _import_foolbox() -> ModuleType:
    os.environ.setdefault("GIT_PYTHON_REFRESH", "quiet")  # Otherwise importing its model zoo fails without git.
    return import_library("foolbox")


class FoolboxAdapter(Adapter):
    """Calls a foolbox attack."""

    backend = "foolbox"

    @override
    def call_library(self, model: nn.Module, batch: Batch) -> Tensor:
        foolbox, attack, images = _import_foolbox(), self.build_attack(model, batch), batch.clean_images
        wrapped_model = foolbox.PyTorchModel(model, bounds=(0, 1), device=images.device)
        if batch.targets is None:
            criterion = foolbox.Misclassification(batch.labels)
        else:
            criterion = foolbox.TargetedMisclassification(batch.targets)
        if self.minimises:
            result: Tensor = attack.run(wrapped_model, images.clone(), criterion)
            has_failed = ~(result.flatten(1).sum(1) > 0)  # A failure is all zeros, or NaN.
            return images.where(has_failed[:, None, None, None], result)
        result = attack.run(wrapped_model, images.clone(), criterion, epsilon=batch.epsilon)
        if batch.norm == "l1":  # foolbox cannot clip under L1.
            return kit.project(result, batch)
        clipped: Tensor = attack.distance.clip_perturbation(images, result, batch.epsilon)
        return clipped


class FoolboxFGSM(FGSMSettings, FoolboxAdapter):
    """foolbox's PGD with one step of length eps."""

    @override
    def build_attack(self, model: nn.Module, batch: Batch) -> Any:
        return self.library_classes[batch.norm](abs_stepsize=batch.epsilon, steps=1, random_start=False)


class FoolboxBIM(BIMSettings, FoolboxAdapter):
    """foolbox's PGD without a random start."""

    @override
    def build_attack(self, model: nn.Module, batch: Batch) -> Any:
        steps, step_size = self.get_steps()
        return self.library_classes[batch.norm](abs_stepsize=step_size, steps=steps, random_start=False)


class FoolboxPGD(PGDSettings, FoolboxAdapter):
    """foolbox's PGD."""

    @override
    def build_attack(self, model: nn.Module, batch: Batch) -> Any:
        steps, step_size = self.get_steps()
        return self.library_classes[batch.norm](abs_stepsize=step_size, steps=steps, random_start=True)


class FoolboxCW(CWSettings, FoolboxAdapter):
    """foolbox's Carlini-Wagner attack."""

    @override
    def build_attack(self, model: nn.Module, batch: Batch) -> Any:
        library_class = self.library_classes[batch.norm]
        return library_class(self.searches, self.steps, self.rate, self.confidence, self.c, abort_early=False)


class FoolboxGeneric(FoolboxAdapter):
    """Any other foolbox attack. Its settings are its constructor's parameters."""

    @override
    def get_defaults(self, threat: Threat, eps: float) -> Mapping[str, Any]:
        return get_library_defaults(self.library_classes[threat], EXCLUDED_PARAMETERS)

    @override
    def build_attack(self, model: nn.Module, batch: Batch) -> Any:
        library_class = self.library_classes[batch.norm]
        parameters = inspect.signature(library_class).parameters
        arguments = get_settings(self)
        if "constraint" in parameters:
            arguments["constraint"] = batch.norm
        if "distance" in parameters:
            arguments["distance"] = getattr(_import_foolbox().distances, batch.norm)
        attack = library_class(**arguments)
        if batch.norm == "l0":  # FMN raises an IndexError once its bound reaches the number of values in an image.
            project, max_count = attack.project, math.prod(batch.dataset.shape) - 1
            attack.project = lambda x, x0, epsilon: project(x, x0, epsilon.minimum(max_count))
        return attack


COMMON_ADAPTERS: dict[str, type[Adapter]] = {"fgsm": FoolboxFGSM, "bim": FoolboxBIM, "pgd": FoolboxPGD, "cw": FoolboxCW}
"""The attacks that every backend has, with the native attacks' setting names."""


def attack(name: str) -> type[Attack]:
    """fgsm, bim, pgd, cw, deepfool, ddn, fmn, hopskipjump and more of foolbox's attacks.

    Returns:
        The plugin class of `foolbox/NAME`.

    Raises:
        UsageError: If `name` is not in `ENTRIES`, or foolbox is not installed.
    """
    if name in UNSUPPORTED_ATTACKS:
        raise UsageError(
            f"foolbox/{name} is not supported, because it does not beat `noise` on an undefended model; "
            f"use {UNSUPPORTED_ATTACKS[name]}"
        )
    if name not in ENTRIES:
        raise build_unknown_name_error("foolbox attack", name, ENTRIES)
    attacks, entry = _import_foolbox().attacks, ENTRIES[name]
    class_names = {"linf": entry.linf, "l2": entry.l2, "l1": entry.l1, "l0": entry.l0}
    library_classes = {norm: getattr(attacks, class_name) for norm, class_name in class_names.items() if class_name}
    default_class = next(iter(library_classes.values()))
    return build_plugin(
        name,
        COMMON_ADAPTERS.get(name, FoolboxGeneric),
        library_classes,
        {} if name in COMMON_ADAPTERS else _infer_setting_types(default_class),
        goals=entry.goals,
        access=entry.access,
        minimises=issubclass(default_class, attacks.base.MinimizationAttack),
    )


def _infer_setting_types(library_class: type[Any]) -> dict[str, type]:
    """Return each setting's type: that of its default, or float if it is annotated so or its default is None."""
    hints = typing.get_type_hints(library_class.__init__)
    return {
        name: float if hints.get(name) is float or default is None else type(default)
        for name, default in get_library_defaults(library_class, EXCLUDED_PARAMETERS).items()
    }
