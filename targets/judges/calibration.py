"""The recipes that fit a judge's confidence threshold and reference features, and for DINOv2 the probe."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import override

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from bench import diversity
from bench.core.dataset import Dataset
from bench.core.recipe import Context, Recipe
from bench.kit.batching import predict_in_chunks
from bench.training.convnet import extract_penultimate_features
from bench.utils.errors import UsageError, check_range

from . import dinov2
from .networks import Calibration, EnsembleJudge, LinearProbeJudge, ThresholdJudge, build_panel, load_members


@dataclass(frozen=True, kw_only=True)
class CalibrationRecipe(Recipe):
    """Fits a judge's `Calibration` on the test split.

    Attributes:
        passes: The fraction of test images that the judge must accept with their true label.
        seed: The random seed.
    """

    passes: float
    seed: int = 0

    def __post_init__(self) -> None:
        check_range("passes", self.passes, above=0, below=1)

    @abstractmethod
    def build_judge(self, network: Calibration, context: Context) -> ThresholdJudge:
        """Return the judge that uses `network`, complete except for its threshold and reference statistics."""

    @override
    def train(self, network: Calibration, context: Context) -> None:
        judge = self.build_judge(network, context).to(context.device)
        images, labels = context.dataset.load("test").to(context.device).take(slice(None))
        confidence, predictions = judge.predict_in_chunks(images)
        correct_confidence = confidence[predictions == labels].sort(descending=True).values
        accepted_count = round(self.passes * len(labels))
        if accepted_count > len(correct_confidence):
            accuracy = len(correct_confidence) / len(labels)
            raise UsageError(f"passes must be <= the judge's test accuracy of {accuracy:g}, got {self.passes}")
        network.gate.copy_(round_down_to_half(correct_confidence[accepted_count - 1]))
        network.store_reference(judge.features, images[diversity.get_reference_indices(len(images))], context.train)


def round_down_to_half(value: Tensor) -> Tensor:
    """Round down to float16, so that saving the threshold in half precision rejects no further image."""
    rounded = value.half()
    return rounded if rounded <= value else torch.nextafter(rounded, rounded - 1)


@dataclass(frozen=True, kw_only=True)
class PanelRecipe(CalibrationRecipe):
    """Calibrates the ensemble of a data set's bundled judges."""

    @override
    def build(self, dataset: Dataset) -> Calibration:
        features = extract_penultimate_features(load_members(dataset.name)[0], torch.zeros(1, *dataset.shape))
        return Calibration(features.shape[1], diversity.SAMPLE_COUNT)

    @override
    def build_judge(self, network: Calibration, context: Context) -> EnsembleJudge:
        return build_panel(context.dataset.name, network)

    @override
    def measure(self, network: Calibration, context: Context) -> dict[str, float]:
        return {"gate": float(network.gate)}


@dataclass(frozen=True, kw_only=True)
class ProbeRecipe(CalibrationRecipe):
    """Fits a linear probe on DINOv2's features with L-BFGS, and calibrates it.

    Attributes:
        images: The number of training images, from the start of the split, on which the probe is fitted.
        weight_decay: The coefficient of the squared L2 norm of the probe's weights.
    """

    images: int
    weight_decay: float

    @override
    def build(self, dataset: Dataset) -> Calibration:
        return Calibration(dinov2.WIDTH, diversity.SAMPLE_COUNT, len(dataset.classes))

    @override
    def build_judge(self, network: Calibration, context: Context) -> LinearProbeJudge:
        judge = LinearProbeJudge(network).to(context.device)
        images, labels = context.train.take(slice(self.images))
        features, probe = predict_in_chunks(judge.features, images), network.probe
        optimizer = torch.optim.LBFGS(probe.parameters(), max_iter=300, line_search_fn="strong_wolfe")

        def compute_loss() -> Tensor:
            optimizer.zero_grad()
            squared_norm = probe.get_parameter("weight").square().sum()
            loss = cross_entropy(probe(features), labels) + self.weight_decay * squared_norm
            loss.backward()
            return loss.detach()

        optimizer.step(compute_loss)
        probe.half().float()  # The threshold must be set for the probe as it is saved.
        return judge

    @override
    def measure(self, network: Calibration, context: Context) -> dict[str, float]:
        labels = context.dataset.load("test").labels.to(context.device)
        reference_labels = labels[diversity.get_reference_indices(len(labels))]
        is_correct = network.probe(network.real_features).argmax(1) == reference_labels
        return {"gate": float(network.gate), "reference_accuracy": 100 * int(is_correct.sum()) / len(is_correct)}


MNIST_PANEL = PanelRecipe(passes=0.96)
"""The panel's confidence threshold and reference features."""

CIFAR10_PANEL = PanelRecipe(passes=0.705)
"""The panel's confidence threshold and reference features."""

CIFAR10_DINOV2 = ProbeRecipe(passes=0.8, images=8000, weight_decay=3e-3)
"""The linear probe on DINOv2, with its confidence threshold and reference features."""
