"""`bench check`: tests an attack on a linear model, under each threat model and goal that it declares."""

import tempfile
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from bench.core.attack import NORMS
from bench.core.config import EvaluationConfig
from bench.core.dataset import Dataset
from bench.evaluation import fit_cache, planning, scoring
from bench.evaluation.device_check import DeviceMismatchDetector
from bench.evaluation.job import Job
from bench.models.acceleration import get_search_model
from bench.models.query_counter import QueryCounter
from bench.plugins import attack_loader, registry, specs
from bench.utils.devices import use_full_precision
from bench.utils.errors import BenchError, describe_exception
from bench.utils.progress import build_progress
from bench.utils.seeding import use_seed

SAMPLE_COUNT = 30
TRAINING_SLICE = slice(1000, 6000)
"""The test images that the linear model is fitted to. They exclude the images that are attacked."""
RIDGE_PENALTY = 10.0
LOGIT_SCALE = 10


class CheckResult(NamedTuple):
    """The result of one check.

    Attributes:
        threat_model: The threat and the goal, such as "linf, targeted".
        check_name: The key of the check in `CHECKS`.
        error_message: The defect and how to fix it, or None if the check passed.
    """

    threat_model: str
    check_name: str
    error_message: str | None


class _ReferenceRun(NamedTuple):
    images: Tensor
    scores: dict[str, Tensor]
    has_queried_model: bool


def build_linear_model(dataset: Dataset) -> nn.Module:
    """Fit a ridge-regression classifier to `dataset`. Small perturbations change its predictions."""
    images, labels = dataset.load("test").take(TRAINING_SLICE)
    pixels, one_hot_labels = images.flatten(1), one_hot(labels, len(dataset.classes)).float()
    centered = pixels - pixels.mean(0)
    gram_matrix = centered.T @ centered + RIDGE_PENALTY * torch.eye(pixels.shape[1])
    weight = LOGIT_SCALE * torch.linalg.solve(gram_matrix, centered.T @ one_hot_labels).T
    layer = nn.Linear(pixels.shape[1], len(weight), device="meta")
    layer.load_state_dict({"weight": weight, "bias": -weight @ pixels.mean(0)}, assign=True)
    return nn.Sequential(nn.Flatten(), layer).eval()


@dataclass
class ConformanceCase:
    """The checks of an attack under one threat model and goal. Each returns an error message, or None if it passes.

    Attributes:
        job: The attack, the linear target and the threat model.
    """

    job: Job

    @cached_property
    def _fit(self) -> fit_cache.Fit | None:
        with tempfile.TemporaryDirectory() as directory, build_progress() as progress:
            return fit_cache.load_or_fit(self.job, False, progress, Path(directory))

    def _wrap_target(self, counter: QueryCounter) -> nn.Module:
        return counter.wrap_model(get_search_model(self.job.target, self.job.attack.access), self.job.attack.access)

    def _run_attack(self, indices: slice = slice(None), model: nn.Module | None = None) -> Tensor:
        batch = self.job.build_batch(indices, deepcopy(self._fit.tensors) if self._fit else None)
        with use_seed(self.job.device, 0), use_full_precision(self.job.device):
            if model is None:
                model = self._wrap_target(QueryCounter(self.job.device))
            return self.job.attack.run(model, batch)

    def _score_images(self, images: Tensor, indices: slice = slice(None)) -> dict[str, Tensor]:
        return scoring.score_images(
            self.job.target.model, self.job.build_batch(indices), images, minimizes=self.job.attack.minimises
        )

    @cached_property
    def _reference(self) -> _ReferenceRun:
        """The first run on the whole batch, which several checks inspect."""
        counter = QueryCounter(self.job.device)
        images = self._run_attack(model=self._wrap_target(counter))
        scores = self._score_images(images)
        has_queried_in_fit = self._fit is not None and self._fit.metadata["forward"] > 0
        return _ReferenceRun(torch.as_tensor(images), scores, bool(counter.passes.any()) or has_queried_in_fit)

    def check_shape(self) -> str | None:
        """Check the dtype of the images. Scoring them raises `BenchError` if their shape is wrong."""
        images = self._reference.images
        return None if images.is_floating_point() else f"run must return floats in [0, 1], got {images.dtype}"

    def check_bounds(self) -> str | None:
        """Check that the images are finite, in [0, 1] and within eps."""
        images, scores, _ = self._reference
        violation_count = int(scores["violation"].sum())
        if violation_count == 0:
            return None
        if not images.isfinite().all():
            return "some pixels are not finite; is a zero gradient divided by its norm?"
        if images.min() < -scoring.ROUNDING_TOLERANCE or images.max() > 1 + scoring.ROUNDING_TOLERANCE:
            return f"pixels range from {images.min():.3g} to {images.max():.3g}; end with .clamp(0, 1)"
        message = f"{violation_count} of {SAMPLE_COUNT} images are beyond eps under {self.job.threat}; "
        if self.job.threat not in NORMS:
            return message + "check them with bench.kit.compute_distance(images, batch.images, batch.norm)"
        return message + f"end with bench.kit.project(images, batch), or remove {self.job.threat!r} from `threats`"

    def check_goal(self) -> str | None:
        """Check that the attack causes misclassifications and, if targeted, reaches the target classes."""
        _, scores, has_queried_model = self._reference
        batch = self.job.build_batch(slice(None))
        is_misclassified = scores["predictions"] != scores["labels"]
        if not batch.is_unrestricted:
            if not has_queried_model:  # An attack without queries may fail on every image.
                return "it returns the clean images" if torch.equal(scores["images"], batch.clean_images) else None
            is_misclassified &= scoring.predict_classes(self.job.target.model, batch.clean_images) == batch.labels
        if not is_misclassified.any():
            return "it fools a linear model on no image; does it maximize the loss, and return the perturbed images?"
        if has_queried_model and batch.targets is not None:
            on_target_fraction = (scores["predictions"] == batch.targets)[is_misclassified].float().mean()
            if on_target_fraction < 1 / 3:
                return "it fools the model but misses batch.targets; optimize for them, or set goals = ('untargeted',)"
        return None

    def check_seeding(self) -> str | None:
        """Check that two runs with the same seed return the same images."""
        images = self._score_images(self._run_attack())["images"]
        if torch.allclose(images, self._reference.scores["images"], atol=1e-6):
            return None
        return "the same seed gave different results; use the global generators, and keep no state between runs"

    def check_single_image(self) -> str | None:
        """Check that a batch of one image causes no violation, unless the whole batch does too."""
        scores = self._score_images(self._run_attack(slice(1)), slice(1))
        if scores["violation"].any() and not self._reference.scores["violation"].any():
            return "the result for a single image is invalid; is a statistic computed over the batch?"
        return None

    def check_device(self) -> str | None:
        """Check that the attack creates its tensors on the device of the batch."""
        module_names = {base.__module__ for base in type(self.job.attack).__mro__}
        with DeviceMismatchDetector(module_names) as detector:
            self._run_attack(slice(2))
        if detector.first_mismatch is None:
            return None
        return f"{detector.first_mismatch} stays on the CPU; pass device=batch.labels.device"

    def check_model_unchanged(self) -> str | None:
        """Check that the attack changes neither the mode nor the parameters of the model."""
        model = deepcopy(self.job.target.model)
        self._run_attack(slice(2), model)
        if any(layer.training for layer in model.modules()):
            return "it leaves the model in train mode; do not call train()"
        pairs = zip(model.parameters(), self.job.target.model.parameters(), strict=True)
        if any(actual.requires_grad or not torch.equal(actual, expected) for actual, expected in pairs):
            return "it changes the model's parameters; compute gradients for the images only"
        return None


CHECKS: dict[str, Callable[[ConformanceCase], str | None]] = {
    "shape": ConformanceCase.check_shape,
    "bounds": ConformanceCase.check_bounds,
    "goal": ConformanceCase.check_goal,
    "seeding": ConformanceCase.check_seeding,
    "batch of one": ConformanceCase.check_single_image,
    "device": ConformanceCase.check_device,
    "leaves the model": ConformanceCase.check_model_unchanged,
}
"""The checks in order of execution, by the names that `bench check` prints."""


def check_attack(attack_input: attack_loader.AttackLike, dataset_name: str, device_name: str) -> Iterator[CheckResult]:
    """Run `CHECKS` under each threat model and goal that an attack declares.

    Args:
        attack_input: The attack, as a spec, a class or an instance.
        dataset_name: The dataset to test on.
        device_name: The value of `--device`.

    Yields:
        The result of each check, grouped by threat model and goal.
    """
    _, attack = attack_loader.load_attack(attack_input)
    changed_settings = specs.get_changed_settings(attack)
    short_fit_settings = {name: value for name, value in attack.check_settings if name not in changed_settings}
    model = build_linear_model(registry.load_plugin("datasets", dataset_name))
    for threat in attack.threats:
        for goal in attack.goals:
            config = EvaluationConfig(
                attack_input,
                dataset_name,
                model,
                samples=SAMPLE_COUNT,
                norm=None if threat == "unrestricted" else threat,
                targeted=goal == "targeted",
                device=device_name,
            )
            (job,) = planning.plan_jobs(config)
            if overrides := {name: value for name, value in short_fit_settings.items() if getattr(job.attack, name)}:
                job = replace(job, attack=replace(job.attack, **overrides))  # type: ignore[type-var]
            yield from _run_checks(ConformanceCase(job), f"{threat}, {goal}")


def _run_checks(case: ConformanceCase, threat_model: str) -> Iterator[CheckResult]:
    for check_name, check in CHECKS.items():
        try:
            error_message = check(case)
        except (Exception, SystemExit) as error:
            error_message = str(error) if isinstance(error, BenchError) else f"it raises {describe_exception(error)}"
        yield CheckResult(threat_model, check_name, error_message)
        if error_message and check is ConformanceCase.check_shape:  # The other checks would report the same error.
            return
