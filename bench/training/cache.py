"""Trains the networks that a dataset has no bundled weights for, once, and caches them in the data directory."""

import logging
import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, override

import torch
from filelock import FileLock
from rich.progress import Progress
from safetensors import SafetensorError
from torch import Tensor

from bench.core.dataset import Dataset
from bench.core.recipe import Context, Recipe, Stateful, remove_checkpoints
from bench.plugins import specs
from bench.training.trainer import train_network
from bench.utils import hashing, weights
from bench.utils.devices import get_synchronized_time
from bench.utils.errors import BenchError
from bench.utils.files import ensure_writable_directory, get_data_directory

logger = logging.getLogger(__name__)

TIMED_STEP_COUNT = 7


@dataclass(kw_only=True)
class _TimingContext(Context):
    """Runs a few steps of each loop, and appends the extrapolated seconds of the whole loop to `estimates`."""

    estimates: list[float] = field(default_factory=list)

    @override
    def batches(self, steps: int, size: int, **parts: Stateful) -> Iterator[tuple[int, Tensor, Tensor]]:
        times = [get_synchronized_time(self.device)]
        for step in range(min(steps, TIMED_STEP_COUNT)):
            yield step, *self.train.take(slice(size))
            times.append(get_synchronized_time(self.device))
        self.estimates.append(steps * statistics.median(end - start for start, end in pairwise(times)))


def load_or_train(
    name: str, recipe: Recipe, dataset: Dataset, device: torch.device, progress: Progress
) -> tuple[Any, float]:
    """Load the cached network of `recipe`. If there is none, log the expected duration, and train or resume.

    Args:
        name: The network's name, in the file name and in messages.
        recipe: The recipe. Its settings are part of the cache key, and its code is not.
        dataset: The dataset. Its training images and its class count are part of the key, and its name is not.
        device: The device to train on.
        progress: The progress display.

    Returns:
        The network, on the CPU, frozen and in eval mode, and the seconds that its training took.

    Raises:
        BenchError: If the cached file is corrupt.
    """
    settings = specs.get_settings(recipe)
    key = hashing.hash_values(settings, dataset.hash_split(dataset.load("train")), len(dataset.classes))
    path = get_data_directory() / "networks" / f"{name}-{key[:20]}.safetensors"
    card_path = path.with_suffix(".json")  # It is written after the weights.
    if not (card_path.exists() and path.exists()):
        ensure_writable_directory(path.parent)
        with FileLock(path.with_suffix(".lock")):
            if not (card_path.exists() and path.exists()):  # Another process may have trained it in the meantime.
                checkpoint = path.with_name(f"{path.stem}-{hashing.hash_code([type(recipe)])[:8]}.checkpoint")
                context = Context(
                    dataset=dataset, device=device, seed=recipe.seed, progress=progress, checkpoint=checkpoint
                )
                logger.info(
                    "Training a %s for %s takes about %s min, once. If interrupted, run the same command to resume.",
                    *(name, dataset.name, math.ceil(_estimate_seconds(recipe, context) / 60)),
                )
                network, seconds = train_network(recipe, context)
                card = {"dataset": dataset.name, "settings": settings, "seconds": seconds, "device": str(device)}
                weights.save_with_card(path, weights.convert_to_half(network.state_dict()), card)
                remove_checkpoints(checkpoint)
    with torch.random.fork_rng([]):
        network = recipe.build(dataset)
    try:
        network.load_state_dict(weights.read_tensors(path))
        return network.eval().requires_grad_(False), weights.read_card(path)["seconds"]
    except (SafetensorError, KeyError, RuntimeError, ValueError) as error:
        raise BenchError(f"{path} or its .json card is corrupt; delete it to train the {name} again") from error


def _estimate_seconds(recipe: Recipe, context: Context) -> float:
    timing_context = _TimingContext(**vars(context))
    train_network(recipe, timing_context)
    return sum(timing_context.estimates)
