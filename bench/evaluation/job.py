"""The specification of a run: one attack on one target under one threat model."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from bench.core.attack import Attack, Batch, Goal, Threat
from bench.core.dataset import Dataset, Split
from bench.core.lazy_images import compute_chunk_size
from bench.core.target import Target
from bench.data.small_images import list_own_labels
from bench.data.sources import compute_ranks_in_class
from bench.plugins import specs
from bench.utils import hashing
from bench.utils.devices import is_gpu_tuned
from bench.utils.seeding import derive_seed

SHARD_SIZE = 250
GPU_SHARD_SIZE = 10_000
GPU_SHARD_VALUE_COUNT = GPU_SHARD_SIZE * 3 * 32 * 32


def get_default_shard_size(dataset: Dataset) -> int:
    """Return `SHARD_SIZE`, or fewer for large images. It is part of the run id, so it ignores the free memory."""
    return min(SHARD_SIZE, compute_chunk_size(dataset.shape))


def hash_target(target_digest: str | None, dataset: Dataset) -> str | None:
    """Return `target_digest`, extended by the mapping from the classes of `dataset` to the target's outputs."""
    return target_digest if dataset.label_map is None else hashing.hash_values(target_digest, dataset.label_map)


@dataclass(frozen=True)
class Job:
    """One attack on one target under one threat model, with all defaults resolved.

    Attributes:
        name: The attack's name.
        label: `name`, with the settings that the user changed.
        attack: The attack, with resolved settings.
        dataset: The dataset.
        test: The images to perturb. None under the unrestricted threat model.
        target: The model under attack.
        threat: The norm, or "unrestricted".
        eps: The perturbation bound. None under the unrestricted threat model.
        goal: Whether the attack is targeted.
        target_class: The target class of all images, if the run fixes one.
        samples: The number of images.
        seed: The seed of the attack, the target classes and any new fit.
        device: The device that the attack runs on.
        max_passes: The limit on the mean number of passes per image, if any.
        eot: The number of passes over which a randomized target is averaged, if any.
        title: The title of the row in a suite.
        published: The published success rate that a suite lists for the row.
        batch_size: The number of images in a shard, if the user has set it.
    """

    name: str
    label: str
    attack: Attack
    dataset: Dataset
    test: Split | None
    target: Target
    threat: Threat
    eps: float | None
    goal: Goal
    target_class: int | None
    samples: int
    seed: int
    device: torch.device
    max_passes: int | None = None
    eot: int | None = None
    title: str | None = None
    published: float | None = None
    batch_size: int | None = None

    @property
    def is_unrestricted(self) -> bool:
        """Whether the attack generates its images, under no bound."""
        return self.threat == "unrestricted"

    @property
    def epsilon(self) -> float:
        """`eps`, or infinity under the unrestricted threat model."""
        return math.inf if self.eps is None else self.eps

    @property
    def shard_size(self) -> int:
        """The number of images in a shard: the attack's batch, and the unit of seeding, saving and resuming."""
        if self.batch_size is not None:
            return self.batch_size
        if self.attack.in_pieces and is_gpu_tuned(self.device):
            return min(GPU_SHARD_SIZE, compute_chunk_size(self.dataset.shape, GPU_SHARD_VALUE_COUNT))
        return get_default_shard_size(self.dataset)

    def get_shard_slice(self, shard_index: int) -> slice:
        """Return the indices of the images in the shard `shard_index`."""
        return slice(shard_index * self.shard_size, (shard_index + 1) * self.shard_size)

    @property
    def warning(self) -> str | None:
        """The reason why this job's success rate is misleading, or None."""
        masking, attack = self.target.masking, self.attack
        if self.target.digest in attack.assets(self.dataset):
            return "it is run on a copy of the target, so this is a white-box rate"
        if masking is None or attack.access != "white-box":
            return None
        if masking.affects_only_cross_entropy and not attack.uses_cross_entropy:
            return None
        return str(masking)

    @cached_property
    def source_digest(self) -> str:
        """The hash of the attack's code."""
        return hashing.hash_code([type(self.attack)])

    @cached_property
    def cache_key_fields(self) -> dict[str, Any]:
        """The values that both the fit key and the run id hash. Changing a key here invalidates every stored fit."""
        settings = specs.get_settings(self.attack) or vars(self.attack)
        added_names = [name for name, value in self.attack.added_settings if settings[name] == value]
        return {
            "attack": [self.name, type(self.attack).__qualname__],
            "settings": {name: value for name, value in settings.items() if name not in added_names},
            "assets": hashing.hash_assets(self.attack.assets(self.dataset)),
            "dataset": self.dataset.name,
            "target": hash_target(self.target.digest, self.dataset),
            "rules": [self.threat, self.eps, self.goal if self.target_class is None else self.target_class],
        } | ({} if self.eot is None else {"eot": self.eot})

    @cached_property
    def labels(self) -> Tensor:
        """The true class of each image. For generated images, the labels cycle through the classes."""
        if self.test is None:
            sources = torch.tensor([label for label in list_own_labels(self.dataset) if label != self.target_class])
            return sources[torch.arange(self.samples) % len(sources)]
        return self.test.labels

    @cached_property
    def targets(self) -> Tensor | None:
        """The target class of each image, or None if the job is untargeted.

        Within each class, the targets cycle through the other classes, from an offset that depends only on the seed.
        """
        if self.goal == "untargeted":
            return None
        if self.target_class is not None:
            return torch.full_like(self.labels, self.target_class)
        class_labels, sources = list_own_labels(self.dataset), self.dataset.restore_labels(self.labels)
        if len(class_labels) == 1:  # The dataset has no other class, so the targets are the model's other outputs.
            class_labels += [label for label in range(len(self.dataset.classes)) if label != class_labels[0]]
        class_count = len(class_labels)
        offsets = torch.tensor([derive_seed(self.seed, "targets", source) for source in range(class_count)])
        shifts = 1 + (compute_ranks_in_class(sources) + 1 + offsets[sources]) % (class_count - 1)
        return torch.tensor(class_labels)[(sources + shifts) % class_count]

    def build_batch(self, rows: Tensor | slice, state: dict[str, Tensor] | None = None) -> Batch:
        """Build a batch from new copies of the data, so that an attack's in-place changes affect nothing else.

        Args:
            rows: The indices of the images.
            state: The attack's fitted tensors, if it learns.
        """
        return Batch(
            images=None if self.test is None else self.test.take(rows)[0].to(self.device),
            labels=self.labels[rows].to(self.device, copy=True),
            targets=None if self.targets is None else self.targets[rows].to(self.device, copy=True),
            eps=self.eps,
            norm=self.threat,
            state=state,
            dataset=self.dataset,
            positions=torch.arange(self.samples)[rows].to(self.device),
            max_passes=self.max_passes,
        )
