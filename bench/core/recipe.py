"""The training context, and the interface of a recipe plugin."""

import glob
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import torch
from rich.progress import Progress
from torch import Tensor, nn

from bench.core.dataset import Dataset, Split
from bench.core.replay import TrainingReplay
from bench.utils import hashing
from bench.utils.errors import check_usage
from bench.utils.files import write_atomically
from bench.utils.seeding import derive_seed, use_seed

logger = logging.getLogger(__name__)


CHECKPOINT_INTERVAL_SECONDS = 30.0


class Stateful(Protocol):
    """A module, an optimizer or any other object that a checkpoint can store."""

    def state_dict(self) -> Mapping[str, Any]:
        """Return the state to save."""

    def load_state_dict(self, state: Any, /) -> Any:
        """Restore a `state` that `state_dict` returned."""


@dataclass(kw_only=True)
class Context:
    """The environment of one training job, and its resumable batch loop.

    Attributes:
        dataset: The dataset to train on.
        device: The device to train on.
        seed: The seed from which each epoch's order and each step's seed are derived.
        progress: The progress display.
        checkpoint: The path of the checkpoint file.
        counters: The harness's cost counters, which are saved in the same checkpoint as the work that they count.
        replay: Set if the harness runs a few steps of each loop to identify the training code.
    """

    dataset: Dataset
    device: torch.device
    seed: int
    progress: Progress
    checkpoint: Path
    counters: Mapping[str, Stateful] = field(default_factory=dict)
    replay: TrainingReplay | None = None

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of one image: channels, height, width."""
        return self.dataset.shape

    @cached_property
    def train(self) -> Split:
        """The training split on the device, loaded on first use."""
        return self.dataset.load("train").to(self.device)

    def stage(self, name: str, train: Split) -> "Context":
        """Return a context for another `batches` loop, with a separate checkpoint.

        Args:
            name: The suffix of the checkpoint's file name, unique for each stage.
            train: The data that the loop iterates over.
        """
        stage = replace(self, checkpoint=self.checkpoint.with_name(f"{self.checkpoint.name}-{name}"))
        stage.train = train
        return stage

    def batches(self, steps: int, size: int, **parts: Stateful) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Iterate over the shuffled training split, and save checkpoints periodically.

        After an interruption, the same call restores `parts` and resumes. Each step has its own seed, so the result
        equals that of an uninterrupted run. A context has one checkpoint, and therefore supports one such loop.

        Args:
            steps: The total number of batches.
            size: The number of images in a batch.
            **parts: The modules and optimizers to save, by their keys in the checkpoint.

        Yields:
            The step index, the images and their labels.
        """
        image_count = len(self.train.labels)
        check_usage(size <= image_count, f"batch_size must be <= the {image_count:,} training images, got {size}")
        components = {**parts, **self.counters}
        first_step = 0 if self.replay else self._restore_checkpoint(components)
        steps_per_epoch = image_count // size
        task = self.progress.add_task("training", total=steps, completed=first_step)
        last_save_time = time.monotonic()
        shuffled_epoch = None
        for step in self.replay.select_steps(steps) if self.replay else range(first_step, steps):
            epoch, batch_index = divmod(step, steps_per_epoch)
            if epoch != shuffled_epoch:
                shuffled_epoch = epoch
                generator = torch.Generator().manual_seed(derive_seed(self.seed, "epoch", epoch))
                permutation = torch.randperm(image_count, generator=generator).to(self.device)
            with use_seed(self.device, self.seed, "step", step):
                yield step, *self.train.take(permutation[batch_index * size : (batch_index + 1) * size])
            self.progress.advance(task)
            is_checkpoint_due = time.monotonic() - last_save_time >= CHECKPOINT_INTERVAL_SECONDS or step + 1 == steps
            if is_checkpoint_due and not self.replay:
                self._save_checkpoint(step + 1, components)
                last_save_time = time.monotonic()
        self.progress.remove_task(task)
        if self.replay:
            states = {name: part.state_dict() for name, part in parts.items()}
            self.replay.loop_digests.append(hashing.hash_values(steps, size, self.train, states))

    def _save_checkpoint(self, next_step: int, components: Mapping[str, Stateful]) -> None:
        with write_atomically(self.checkpoint) as file:
            torch.save((next_step, {name: component.state_dict() for name, component in components.items()}), file)

    def _restore_checkpoint(self, components: Mapping[str, Stateful]) -> int:
        """Load the checkpoint into `components`, if it exists, and return the index of the next step."""
        if not self.checkpoint.exists():
            return 0
        next_step, states = torch.load(self.checkpoint, map_location="cpu", weights_only=True)
        for name, component in components.items():
            component.load_state_dict(states[name])
        logger.info("Resuming from step %s.", next_step)
        return int(next_step)


def remove_checkpoints(checkpoint: Path) -> None:
    """Remove the file `checkpoint` of a `Context`, and those of its stages."""
    for path in checkpoint.parent.glob(f"{glob.escape(checkpoint.name)}*"):
        path.unlink()


class Recipe(ABC):
    """The base class of what `bench train` runs. A recipe is a frozen dataclass whose fields are its settings.

    Attributes:
        seed: The seed of the initial weights and of training.
    """

    seed: int

    @abstractmethod
    def build(self, dataset: Dataset) -> nn.Module:
        """Return the untrained network for `dataset`."""

    @abstractmethod
    def train(self, network: Any, context: Context) -> None:
        """Train `network`, which `build` returned, in place."""

    def measure(self, network: Any, context: Context) -> dict[str, float]:
        """Return the metrics of the trained `network`, to store in its model card."""
        return {}
