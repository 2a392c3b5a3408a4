"""The interface of an attack plugin."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor, nn

from bench.core.dataset import UNSPECIFIED_DATASET, Dataset
from bench.core.recipe import Context
from bench.core.target import Target
from bench.core.threat_model import ThreatModel
from bench.utils.errors import BenchError
from bench.utils.hashing import Asset

Threat = Literal["linf", "l2", "l1", "l0", "unrestricted"] | ThreatModel
NORMS: tuple[Threat, ...] = ("linf", "l2", "l1", "l0")
Goal = Literal["untargeted", "targeted"]
Access = Literal["white-box", "scores", "decisions", "none"]


@dataclass(frozen=True)
class Batch:
    """The input of `Attack.run`. Its tensors are copies that the attack may modify, on the model's device.

    Attributes:
        images: NCHW float32 in [0, 1]. None under the unrestricted threat model, where the attack generates an image
            for each label.
        labels: The true class of each image.
        targets: The target class of each image, or None for an untargeted attack.
        eps: The perturbation bound under `norm`. None under the unrestricted threat model.
        norm: The threat model: the name of a norm, "unrestricted" or a `ThreatModel`.
        state: The tensors that `Attack.fit` returned. None for an attack that does not learn.
        dataset: The dataset, with metadata such as `shape` and `classes`.
        positions: The index of each image in the run.
        max_passes: The mean number of passes per image after which the harness stops the attack, if there is a limit.
            An attack may use it to schedule its work. Under `--eot` it counts calls, which average several passes.
        required_margin: The mean margin at which a randomized target misclassifies an image on nearly every pass.
            `kit.compute_margin` subtracts it, so that an attack does not stop at the boundary. 0 without `--eot`.
    """

    images: Tensor | None
    labels: Tensor
    targets: Tensor | None = None
    eps: float | None = None
    norm: Threat = "linf"
    state: Mapping[str, Tensor] | None = None
    dataset: Dataset = UNSPECIFIED_DATASET
    positions: Tensor | None = None
    max_passes: int | None = None
    required_margin: float = 0

    @property
    def is_unrestricted(self) -> bool:
        """Whether the attack generates its images, so that there are none to perturb."""
        return self.images is None

    @property
    def clean_images(self) -> Tensor:
        """`images`, for an attack that has only bounded threat models."""
        if self.images is None:
            raise BenchError("batch.images is None under the unrestricted threat model")
        return self.images

    @property
    def epsilon(self) -> float:
        """`eps`, for an attack that has only bounded threat models."""
        if self.eps is None:
            raise BenchError("batch.eps is None under the unrestricted threat model")
        return self.eps

    @property
    def fitted_state(self) -> Mapping[str, Tensor]:
        """`state`, for an attack that learns."""
        if self.state is None:
            raise BenchError("batch.state is None for an attack that does not learn")
        return self.state

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, indices: Tensor | slice) -> "Batch":
        return replace(
            self,
            images=None if self.images is None else self.images[indices],
            labels=self.labels[indices],
            targets=None if self.targets is None else self.targets[indices],
            positions=None if self.positions is None else self.positions[indices],
        )


@dataclass(kw_only=True)
class FitContext(Context):
    """The input of `Attack.fit`: a training context, and the threat model that the attack will run under.

    Attributes:
        threat: The norm, or "unrestricted".
        eps: The perturbation bound. None under the unrestricted threat model.
        goal: Whether the attack is targeted.
        target_class: The target class of all images, if the run fixes one.
        fit_against: Takes an attack's name, that attack and a model. Returns the attack's fit to that model under the
            same threat model, from the cache if possible.
    """

    threat: Threat
    eps: float | None
    goal: Goal
    target_class: int | None = None
    fit_against: Callable[[str, "Attack", Target], Mapping[str, Tensor]]

    def targets_for(self, labels: Tensor) -> Tensor | None:
        """Return a training target for each label: `target_class` or a random other class. None if untargeted."""
        if self.goal == "untargeted":
            return None
        if self.target_class is not None:
            return torch.full_like(labels, self.target_class)
        return sample_other_classes(labels, len(self.dataset.classes))


def sample_other_classes(labels: Tensor, class_count: int) -> Tensor:
    """Return a uniformly random class other than each of `labels`."""
    return (labels + torch.randint_like(labels, 1, class_count)) % class_count


class Attack(ABC):
    """The base class of attacks.

    Subclass it as a frozen dataclass. The fields are the attack's settings, on the command line and in the run record.

    Attributes:
        family: The category shown in tables.
        backend: The library that implements the attack, or "native".
        access: What the model returns to the attack: logits with gradients ("white-box"), logits ("scores"), the
            predicted class as a one-hot row ("decisions"), or nothing ("none").
        threats: The supported threat models, the default first: names, or instances of `ThreatModel`.
        goals: The supported goals, the default first.
        minimises: Whether the attack minimizes the distance, and so may return an image beyond eps.
        in_pieces: Whether it calls the model only through `bench.kit`, which splits a large batch into chunks that fit
            in memory.
        has_cost: Whether the passes and seconds of `run` are its cost. False if its images were computed elsewhere.
        version: Cached fits stay valid until this changes. If None, any change to the code invalidates them.
        added_settings: The settings that are newer than `version`, each with the value under which earlier fits apply.
        check_settings: The settings of a short fit, for `bench check`. Each replaces a default that is not 0.
        shipped_fits: A directory of fits that are bundled with the attack, copied from the fit cache.
    """

    family: ClassVar[str] = "perturbation"
    backend: ClassVar[str] = "native"
    access: ClassVar[Access] = "white-box"
    threats: ClassVar[tuple[Threat, ...]] = ("linf", "l2")
    goals: ClassVar[tuple[Goal, ...]] = ("untargeted", "targeted")
    minimises: ClassVar[bool] = False
    in_pieces: ClassVar[bool] = False
    has_cost: ClassVar[bool] = True
    version: ClassVar[str | None] = None
    added_settings: ClassVar[tuple[tuple[str, Any], ...]] = ()
    check_settings: ClassVar[tuple[tuple[str, Any], ...]] = ()
    shipped_fits: ClassVar[Path | None] = None

    @property
    def learns(self) -> bool:
        """Whether it needs a fit under these settings."""
        return type(self).fit is not Attack.fit

    @property
    def uses_cross_entropy(self) -> bool:
        """Whether its gradient may be that of the cross-entropy, which vanishes on a saturated target."""
        return not self.minimises

    @property
    def default_budget(self) -> int | None:
        """The passes per image that it exceeds only on a masked gradient, or None if it has no such budget."""
        return None

    def get_default_name(self) -> str:
        """Return the name under which an instance is recorded if its class has no entry point."""
        return type(self).__name__

    @abstractmethod
    def run(self, model: nn.Module, batch: Batch) -> Tensor:
        """Compute one candidate adversarial image for each label in `batch`.

        Args:
            model: The target, wrapped to count passes and to enforce `access`.
            batch: The images, labels and threat model.

        Returns:
            NCHW floats in [0, 1]. The harness validates and classifies them itself.
        """

    def resolve(self, dataset: Dataset, threat: Threat, eps: float | None) -> Self:
        """Return this attack with its run-dependent defaults resolved, so that the record stores actual values."""
        return self

    def assets(self, dataset: Dataset) -> Sequence[Asset]:
        """Return the files, networks, classes or hashes that it depends on. Changing one invalidates fits and runs."""
        return ()

    def get_fit_goal(self, goal: Goal) -> Goal:
        """Return the goal of the fit that serves a run with `goal`. Override this if one fit serves both goals."""
        return goal

    def fit(self, model: nn.Module, context: FitContext) -> Mapping[str, Tensor]:
        """Train before attacking. Override this in an attack that learns.

        Args:
            model: The target, wrapped to count passes and to enforce `access`.
            context: The training data, the device and the threat model.

        Returns:
            The tensors to cache, which `run` receives as `batch.state`.
        """
        raise NotImplementedError

    def baseline(self, batch: Batch) -> Tensor | None:
        """Return a generator's images before adaptation to the target, which determine `clean_error`, or None."""
        return None
