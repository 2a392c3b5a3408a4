"""Applies a judge to a run: checks that each image is recognizable as its source class, and measures diversity."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any
from zipfile import BadZipFile, is_zipfile

import numpy as np
import torch
from rich.progress import Progress
from torch import Tensor

from bench import diversity
from bench.analysis import class_pairs
from bench.core.dataset import Dataset, Split
from bench.data import small_images
from bench.evaluation.job import get_default_shard_size
from bench.kit.batching import predict_in_chunks
from bench.plugins import default_judges, registry
from bench.storage import arrays
from bench.storage.records import MAX_PAIR_CLASS_COUNT, Diversity, JudgeResult, Record, pack_mask
from bench.storage.run_directory import RunDirectory
from bench.utils import hashing
from bench.utils.devices import use_full_precision
from bench.utils.errors import BenchError, UsageError, check_usage
from bench.utils.seeding import use_seed

logger = logging.getLogger(__name__)

FINGERPRINT_IMAGE_COUNT = 128


@dataclass(frozen=True)
class Judge:
    """A loaded judge plugin.

    Attributes:
        name: The plugin's name.
        digest: The hash of the module's weights and code, and of its behavior if it is not built in.
        module: Maps images to their recognized classes, with -1 for a rejected image. Diversity metrics also need its
            optional `features` and `reference`. With `classify_features`, one pass serves both purposes. The optional
            `acceptance` of a built-in judge is stored with each result.
        dataset: The dataset that the judge classifies.
        device: The device of `module`.
        is_built_in: Whether `digest` proves its identity, so that its stored results are reused.
    """

    name: str
    digest: str
    module: Any
    dataset: Dataset
    device: torch.device
    is_built_in: bool = False

    def _apply_in_chunks(self, function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        with use_seed(self.device, "judge"), use_full_precision(self.device):
            return predict_in_chunks(function, inputs.to(self.device)).cpu()

    def predict_classes(self, images: Tensor) -> Tensor:
        """Return the recognized class of each image, or -1, on the CPU."""
        return self._apply_in_chunks(self.module, images)

    @cached_property
    def _training_split(self) -> Split | None:
        """The training split, or None if it would need a download."""
        if self.dataset.find is None:
            return self.dataset.load("train")
        return self.dataset.find("train")

    def _measure_diversity(
        self, run: RunDirectory, record: Record, accepted: arrays.Array, feature_chunks: Sequence[Tensor] = ()
    ) -> Diversity | None:
        """Measure the run's first images. Return None if it has too few, or if the judge has no `reference`.

        `feature_chunks` are the features of at least those images, if they have been computed.
        """
        if record.samples < diversity.SAMPLE_COUNT or not hasattr(self.module, "reference"):
            return None
        (success,) = arrays.read_arrays(run.arrays_path, "success")
        is_valid = torch.from_numpy(success & accepted if record.is_unrestricted else success)
        images = torch.from_numpy(next(arrays.iterate_images(run.arrays_path, diversity.SAMPLE_COUNT))).to(self.device)
        features = torch.cat(list(feature_chunks) or [self._apply_in_chunks(self.module.features, images)])
        with use_full_precision(self.device):
            return diversity.compute_diversity(
                images, features[: len(images)], is_valid[: len(images)], self.module.reference, self._training_split
            )

    def ensure_result(self, run: RunDirectory, record: Record, progress: Progress) -> Record:
        """Return `record` with this judge's result, computing and storing only what is missing.

        A result from before format 5 gains `distinct_valid_rate`, counts mirrored copies and keeps its other values.
        A judge that is not built in always classifies the images again.
        """
        result = record.verdicts.get(self.name)
        is_stored = result is not None and result.digest == self.digest
        if not (result and is_stored and arrays.check_intact(run.get_judge_result_path(self.digest))):
            return self.score_run(run, record, progress)
        if not self.is_built_in:
            return self.score_run(run, record, progress)
        if result.diversity and result.diversity.distinct_valid_rate is not None:
            return record
        (accepted,) = arrays.read_arrays(run.get_judge_result_path(self.digest), "accepted")
        metrics = self._measure_diversity(run, record, accepted)
        if metrics is None:
            return record
        if result.diversity:
            copies = result.diversity.training_copies if metrics.training_copies is None else metrics.training_copies
            metrics = replace(result.diversity, distinct_valid_rate=metrics.distinct_valid_rate, training_copies=copies)
        return self._write_result(run, record, replace(result, diversity=metrics))

    def score_run(self, run: RunDirectory, record: Record, progress: Progress) -> Record:
        """Classify the images of `run`, store the result, and return `record` with that result."""
        task = progress.add_task(f"judging {record.label}", total=record.samples)
        chunks: list[arrays.Array] = []
        feature_chunks: list[Tensor] = []
        for images in arrays.iterate_images(run.arrays_path, get_default_shard_size(self.dataset)):
            if hasattr(self.module, "classify_features") and sum(map(len, chunks)) < diversity.SAMPLE_COUNT:
                feature_chunks.append(self._apply_in_chunks(self.module.features, torch.from_numpy(images)))
                chunks.append(self._apply_in_chunks(self.module.classify_features, feature_chunks[-1]).numpy())
            else:
                chunks.append(self.predict_classes(torch.from_numpy(images)).numpy())
            progress.advance(task, len(images))
        predictions = np.concatenate(chunks)
        labels, success, violation = arrays.read_arrays(run.arrays_path, "labels", "success", "violation")
        accepted = (predictions == labels) & ~violation
        digest = self._select_digest(run, predictions)
        class_count, pair_successes = len(self.dataset.classes), None
        if class_count <= MAX_PAIR_CLASS_COUNT:
            pair_successes = class_pairs.count_successes(run, class_count, accepted)
        result = JudgeResult(
            digest,
            accepted=int(accepted.sum()),
            successes=int((accepted & success).sum()),
            pair_successes=pair_successes,
            diversity=self._measure_diversity(run, record, accepted, feature_chunks),
            outcomes=pack_mask(accepted & success),
            acceptance=getattr(self.module, "acceptance", None) if self.is_built_in else None,
        )
        progress.remove_task(task)
        arrays.write_arrays(run.get_judge_result_path(digest), {"recognised": predictions, "accepted": accepted})
        previous = record.verdicts.get(self.name)
        if previous and previous.digest != digest:
            logger.warning(
                "%s: the judge %s has changed, and accepts %s images instead of %s. Its earlier results stay in %s.",
                *(record.label, self.name, result.accepted, previous.accepted),
                run.get_judge_result_path(previous.digest),
            )
        return self._write_result(run, record, result)

    def _select_digest(self, run: RunDirectory, predictions: arrays.Array) -> str:
        """Return `digest`, or a new one if a user's judge has stored other predictions for `run` under `digest`."""
        path = run.get_judge_result_path(self.digest)
        if self.is_built_in or not is_zipfile(path):
            return self.digest
        with suppress(BadZipFile):
            if not arrays.contains_arrays(path, {"recognised": predictions}):
                return hashing.hash_values(self.digest, predictions)
        return self.digest

    def _write_result(self, run: RunDirectory, record: Record, result: JudgeResult) -> Record:
        record = replace(record, verdicts=record.verdicts | {self.name: result})
        run.write_record(record)
        return record


def select_judge(name: str | None, dataset: Dataset, device: torch.device, has_generator: bool) -> Judge | None:
    """Load the judge `name`, or if it is None the first default judge that is available.

    Args:
        name: The value of `--judge`.
        dataset: The dataset of the runs.
        device: The device of the judge.
        has_generator: Whether any of the runs is unrestricted.

    Returns:
        The judge, or None if `name` is None and `dataset` has no default judge.
    """
    if name is not None:
        return load_judge(name, dataset, device)
    names = [] if dataset.is_custom else default_judges.list_default_judges(dataset.name, has_generator=has_generator)
    if not names and has_generator and small_images.describe_exceeded_limit(dataset) is None:
        names = [default_judges.TRAINED_JUDGE]
    for candidate, substitute in pairwise(names):
        try:
            return load_judge(candidate, dataset, device)
        except BenchError as error:
            logger.warning("The judge %s is not available, so %s estimates its rates: %s", candidate, substitute, error)
    return load_judge(names[-1], dataset, device) if names else None


def load_judge(name: str, dataset: Dataset, device: torch.device) -> Judge:
    """Load the judge `name` for `dataset` onto `device`."""
    is_registered = name in registry.list_entry_points("judges", dataset.name) and not dataset.is_custom
    if name == default_judges.TRAINED_JUDGE and not is_registered:
        if reason := small_images.describe_exceeded_limit(dataset):
            raise UsageError(f"cannot train a judge for {dataset.name}: {reason}")
        factory = partial(registry.load_plugin("judges", name), dataset, device)
        is_built_in = registry.is_built_in_plugin("judges", name)
    else:
        check_usage(
            not dataset.is_custom,
            f"the judge {name} needs a registered dataset with its own classes, got {dataset.name}; "
            f"use --judge {default_judges.TRAINED_JUDGE}",
        )
        factory = registry.load_plugin("judges", name, dataset.name)
        is_built_in = registry.is_built_in_plugin("judges", name, dataset.name) and registry.is_built_in(factory)
    with use_seed(torch.device("cpu"), "judge"):
        module = factory().eval().requires_grad_(False)
    judge = Judge(name, hashing.hash_module(module), module.to(device), dataset, device, is_built_in)
    return judge if is_built_in else replace(judge, digest=_hash_behavior(judge))


def _hash_behavior(judge: Judge) -> str:
    """Extend the digest of `judge` with its layers' scalar attributes and its predictions under increasing noise."""
    images, _ = judge.dataset.load("test").take(slice(FINGERPRINT_IMAGE_COUNT))
    noise = torch.rand(images.shape, generator=torch.Generator().manual_seed(0))
    noisy_images = images.lerp(noise, torch.linspace(0, 1, len(images)).view(-1, 1, 1, 1))
    attributes = [
        {name: value for name, value in vars(layer).items() if isinstance(value, int | float) and name[0] != "_"}
        for layer in judge.module.modules()
    ]
    return hashing.hash_values(judge.digest, attributes, judge.predict_classes(noisy_images))
