"""The base GAN and the auxiliary classifier of a dataset that has no bundled ones, trained on first use."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast, override

import torch
from torch import Tensor, nn

from bench import Dataset, FitContext
from bench.core.recipe import Context, Recipe
from bench.data import small_images
from bench.training.cache import load_or_train
from bench.training.classifier import ClassifierRecipe
from bench.utils.errors import UsageError

from .canvas import MAX_SMALL_SIDE
from .defaults import DEFAULT_BASE_GANS
from .recipes import ProjectionRecipe

DEFAULT_STEPS = 3000
BATCH_SIZE = 32
STATE_PREFIX = "base_networks."
"""The prefix of these networks' tensors in a fit. Workers get them with the fit, and need no cache."""


class BaseNetworks(nn.Module):
    """A GAN, and the auxiliary classifier whose features its discriminator reads."""

    def __init__(self, gan_recipe: ProjectionRecipe, classifier: nn.Sequential, dataset: Dataset) -> None:
        super().__init__()
        self.classifier = classifier
        self.gan = gan_recipe.build_gan(dataset, classifier.eval())

    def get_fit_tensors(self) -> dict[str, Tensor]:
        """Return copies of the tensors that `restore_base_networks` reads."""
        return {name: tensor.clone() for name, tensor in self.state_dict(prefix=STATE_PREFIX).items()}


@dataclass(frozen=True)
class BaseNetworksRecipe(Recipe):
    """Trains an l2-robust auxiliary classifier, and then a projection GAN, on the dataset of a `Canvas`.

    Attributes:
        steps: The GAN's training steps. The classifier has a third as many, of twice as many images.
        seed: The random seed.
    """

    steps: int
    seed: int = 21

    def _build_gan_recipe(self, dataset: Dataset) -> ProjectionRecipe:
        is_small = dataset.shape[1] <= MAX_SMALL_SIDE
        return ProjectionRecipe(
            generator="64 48 32x" if is_small else "96 64x 32x",
            discriminator="16x 32x 64x" if is_small else "16x 32x 64x 64x",
            steps=self.steps,
            batch_size=BATCH_SIZE,
            seed=self.seed,
            class_weight=0.1,
            palette=1.5 if dataset.shape[0] == 3 else 0,
        )

    def _build_classifier_recipe(self, dataset: Dataset, epochs: float = 1) -> ClassifierRecipe:
        return ClassifierRecipe(
            "24k4s2 48k4s2 64k4s2 d96",
            epochs=epochs,
            seed=self.seed,
            activation="silu",
            batch_size=2 * BATCH_SIZE,
            noise=0.15,
            norm="l2",
            eps=dataset.shape[1] / 32,
        )

    @override
    def build(self, dataset: Dataset) -> BaseNetworks:
        classifier = self._build_classifier_recipe(dataset).build(dataset)
        return BaseNetworks(self._build_gan_recipe(dataset), classifier, dataset)

    @override
    def train(self, network: BaseNetworks, context: Context) -> None:
        epochs = self.steps / 3 * 2 * BATCH_SIZE / len(context.train.labels)
        classifier_context = context.stage("classifier", context.train)
        self._build_classifier_recipe(context.dataset, epochs).train(network.classifier, classifier_context)
        classifier = network.classifier.eval().requires_grad_(False)
        self._build_gan_recipe(context.dataset).train_networks(network.gan, classifier, context)


def has_bundled_gan(dataset: Dataset) -> bool:
    """Return whether a bundled GAN generates the images and the labels of `dataset`."""
    return dataset.name in DEFAULT_BASE_GANS and not dataset.is_custom


def resolve_base_steps(base_steps: int | None, dataset: Dataset) -> int:
    """Return the value of the setting `base_steps`, where 0 selects the bundled GAN.

    Raises:
        UsageError: If `dataset` needs a GAN and is beyond the limits of training, or has no bundled one to select.
    """
    if not base_steps and has_bundled_gan(dataset):
        return 0
    if base_steps == 0:
        raise UsageError(f"base_steps must be >= 1, as no generator is bundled for {dataset.name}, got 0")
    if reason := small_images.describe_exceeded_limit(dataset):
        raise UsageError(f"cannot train a generator for {dataset.name}: {reason}")
    return base_steps or DEFAULT_STEPS


def load_or_train_base_networks(steps: int, context: FitContext) -> BaseNetworks:
    """Return the networks for a context from `Canvas`. The fit's cost includes their training, even if it is cached."""
    costs = {name: dict(counter.state_dict()) for name, counter in context.counters.items()}
    networks, seconds = load_or_train(
        "generator", BaseNetworksRecipe(steps), context.dataset, context.device, context.progress
    )
    for name, cost in costs.items():
        context.counters[name].load_state_dict(cost | {"seconds": cost["seconds"] + seconds})
    return cast(BaseNetworks, networks)


def restore_base_networks(state: Mapping[str, Tensor], dataset: Dataset) -> BaseNetworks:
    """Return the networks in the fit `state`: on the CPU, frozen and in eval mode."""
    with torch.random.fork_rng([]):
        networks = BaseNetworksRecipe(1).build(dataset)
    networks.load_state_dict(
        {name.removeprefix(STATE_PREFIX): tensor for name, tensor in state.items() if name.startswith(STATE_PREFIX)}
    )
    return networks.eval().requires_grad_(False)
