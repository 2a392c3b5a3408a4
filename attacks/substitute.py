"""The substitute attack (Papernot et al., 2017, arXiv 1602.02697), which section 3.2 of Tsai's paper suggests."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self, override

import torch
from torch import Tensor, nn

from bench import Batch, Dataset, FitContext, Split, kit
from bench.core.attack import Threat
from bench.core.target import Target
from bench.models import loading
from bench.training.classifier import ClassifierRecipe
from bench.utils.errors import check_range

from .settings import get_resolved
from .surrogate import SurrogateAttack, select_by_prefix

SUBSTITUTE_PREFIX = "substitute."
"""The prefix of the substitute model's tensors in a fit."""
BATCH_SIZE = 64


@dataclass(frozen=True)
class Substitute(SurrogateAttack):
    """Trains a substitute model on the target's decisions, and runs any attack on that.

    It starts from a few training images, without their labels. Each round doubles them, by a step from each along the
    substitute's gradient, and queries the target for the labels of the new ones.

    Attributes:
        queries: The total query budget, independent of the number of images attacked.
        seeds: The number of initial training images.
        stride: The linf size of the augmentation step, by default the data set's eps. Its sign alternates by round.
        epochs: The training epochs in each round.
        layers: The substitute's architecture, as in `ClassifierRecipe`.
    """

    family = "transfer"
    access = "decisions"
    check_settings = (("layers", "d64 d64"),)

    queries: int = 10_000
    seeds: int = 2500
    stride: float | None = None
    epochs: float = 3.0
    layers: str = "16k5 pool 32 pool d256"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("seeds", self.seeds, at_least=BATCH_SIZE, at_most=self.queries, hint="the upper bound is queries")
        check_range("stride", self.stride, above=0, below=1)
        check_range("epochs", self.epochs, above=0)

    @override
    def resolve(self, dataset: Dataset, threat: Threat, eps: float | None) -> Self:
        stride = dataset.eps["linf"] if self.stride is None else self.stride
        return replace(super().resolve(dataset, threat, eps), stride=stride)

    @property
    def _recipe(self) -> ClassifierRecipe:
        return ClassifierRecipe(self.layers, self.epochs, seed=0, batch_size=BATCH_SIZE, batch_norm=False, shift=1)

    @override
    def fit(self, model: nn.Module, context: FitContext) -> Mapping[str, Tensor]:
        network = self._recipe.build(context.dataset).to(context.device)
        step_size = get_resolved("stride", self.stride)
        new_pixels = context.train.pixels[: self.seeds]
        labeled = Split(new_pixels[:0], context.train.labels[:0])
        while len(new_pixels):
            new_labels = kit.predict_in_chunks(model, new_pixels / 255).argmax(1)
            labeled = Split(torch.cat([labeled.pixels[:], new_pixels]), torch.cat([labeled.labels, new_labels]))
            query_count = len(labeled.labels)
            self._recipe.train(network, context.stage(str(query_count), labeled))
            images, labels = labeled.take(slice(self.queries - query_count))
            _, gradient = kit.compute_loss_gradient(network.eval(), images, Batch(images, labels), kit.compute_margin)
            new_pixels = ((images + step_size * gradient.sign()).clamp(0, 1) * 255).round().byte()
            step_size = -step_size
        state = {SUBSTITUTE_PREFIX + name: tensor for name, tensor in network.state_dict().items()}
        return state | self.fit_inner(self._build_surrogate(state, context.dataset, context.device), context)

    @override
    def get_surrogate(self, batch: Batch) -> Target:
        return self._build_surrogate(batch.fitted_state, batch.dataset, batch.labels.device)

    def _build_surrogate(self, state: Mapping[str, Tensor], dataset: Dataset, device: torch.device) -> Target:
        with torch.random.fork_rng([]):  # The inner attack and its baseline must sample the same noise.
            network = self._recipe.build(dataset)
        network.load_state_dict(select_by_prefix(state, SUBSTITUTE_PREFIX))
        return loading.build_unchecked_target("the substitute", network, dataset, device)
