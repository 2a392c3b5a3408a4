"""The bundled judges: classifiers with a reject option, which are a proxy for a person labeling an image."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import cast, override

import torch
from torch import Tensor, nn

from bench.core.dataset import Split
from bench.diversity import Reference, compute_training_distances
from bench.kit.batching import predict_in_chunks
from bench.plugins import registry
from bench.training.convnet import extract_penultimate_features

from ..classifiers.bundled import load_bundled
from . import dinov2

MEMBERS = {"mnist": {"noise": 1.0, "robust": 1.0}, "cifar10": {"noise": 1.0, "robust": 1.0, "pupil": 4.0}}
"""The members of each data set's ensemble, with their weights. The first provides the features."""


class Calibration(nn.Module):
    """The parts of a judge that are fitted on real images.

    Args:
        width: The number of features.
        reference_count: The number of reference images.
        probed_classes: The number of outputs of the linear probe, or 0 for no probe.

    Attributes:
        gate: The confidence threshold.
        real_features: The features of the real images that are the reference for diversity.
        real_training_distances: The distance from each of those images to the training set.
    """

    gate: Tensor
    real_features: Tensor
    real_training_distances: Tensor

    def __init__(self, width: int, reference_count: int, probed_classes: int = 0) -> None:
        super().__init__()
        self.probe = nn.Linear(width, probed_classes) if probed_classes else nn.Identity()
        self.register_buffer("gate", torch.zeros(()))
        self.register_buffer("real_features", torch.zeros(reference_count, width))
        self.register_buffer("real_training_distances", torch.zeros(reference_count))

    def store_reference(self, extract_features: Callable[[Tensor], Tensor], images: Tensor, train: Split) -> None:
        """Store the statistics of the reference `images`, which are not in `train`."""
        self.real_features.copy_(predict_in_chunks(extract_features, images))
        self.real_training_distances.copy_(compute_training_distances(images, train))


class ThresholdJudge(nn.Module, ABC):
    """A classifier that rejects an image if its confidence is below `calibration.gate`."""

    def __init__(self, calibration: Calibration) -> None:
        super().__init__()
        self.calibration = calibration

    @abstractmethod
    def predict_with_confidence(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the confidence and the predicted class of each image."""

    @abstractmethod
    def features(self, images: Tensor) -> Tensor:
        """Return the feature vector of each image, for the diversity metrics."""

    def predict_in_chunks(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the result of `predict_with_confidence` for any number of images."""
        results = predict_in_chunks(lambda chunk: torch.stack(self.predict_with_confidence(chunk), 1), images)
        return results[:, 0], results[:, 1]

    @property
    def reference(self) -> Reference:
        """The statistics of real images that diversity is measured against."""
        return Reference(self.calibration.real_features, self.calibration.real_training_distances)

    def forward(self, images: Tensor) -> Tensor:
        """Return the predicted class of each image, or -1 if it is rejected."""
        return self._apply_threshold(*self.predict_with_confidence(images))

    def _apply_threshold(self, confidence: Tensor, predictions: Tensor) -> Tensor:
        return torch.where(confidence >= self.calibration.gate, predictions, -1)


def load_members(dataset: str) -> nn.ModuleList:
    """Load the networks of `MEMBERS[dataset]`."""
    return nn.ModuleList(load_bundled(f"{dataset}-judge-{name}") for name in MEMBERS[dataset])


class EnsembleJudge(ThresholdJudge):
    """An ensemble whose confidence in a class is the weighted sum of its members' log-probabilities.

    Attributes:
        judges: The members.
        votes: The weight of each member.
    """

    votes: Tensor

    def __init__(
        self, members: nn.ModuleList, votes: Sequence[float], class_count: int, calibration: Calibration
    ) -> None:
        super().__init__(calibration)
        self.judges, self.class_count = members, class_count
        self.register_buffer("votes", torch.tensor(votes))

    @override
    def predict_with_confidence(self, images: Tensor) -> tuple[Tensor, Tensor]:
        images = images.clone(memory_format=torch.channels_last)
        # Any output beyond the classes is the reject class.
        log_probabilities = torch.stack(
            [judge(images).log_softmax(1)[:, : self.class_count] for judge in self.judges], 2
        )
        confidence, predictions = (log_probabilities @ self.votes).max(1)
        return confidence, predictions

    @override
    def features(self, images: Tensor) -> Tensor:
        return extract_penultimate_features(self.judges[0], images)


class LinearProbeJudge(ThresholdJudge):
    """A linear classifier on DINOv2's features."""

    def __init__(self, calibration: Calibration) -> None:
        super().__init__(calibration)
        self.backbone = dinov2.Backbone()

    @override
    def predict_with_confidence(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self._apply_probe(self.features(images))

    def _apply_probe(self, features: Tensor) -> tuple[Tensor, Tensor]:
        confidence, predictions = self.calibration.probe(features).softmax(1).max(1)
        return confidence, predictions

    def classify_features(self, features: Tensor) -> Tensor:
        """Return what `forward` returns for the images that have `features`."""
        return self._apply_threshold(*self._apply_probe(features))

    @override
    def features(self, images: Tensor) -> Tensor:
        features: Tensor = self.backbone(images)
        return features


def build_panel(dataset: str, calibration: Calibration) -> EnsembleJudge:
    """Return the ensemble of the bundled judges of `dataset`."""
    class_count = len(registry.load_plugin("datasets", dataset).classes)
    return EnsembleJudge(load_members(dataset), list(MEMBERS[dataset].values()), class_count, calibration)


def _load_calibration(name: str) -> Calibration:
    return cast(Calibration, load_bundled(name))


def mnist_panel() -> EnsembleJudge:
    """Two small networks that are trained to reject outliers, one of them L2-robust."""
    return build_panel("mnist", _load_calibration("mnist-panel"))


def cifar10_panel() -> EnsembleJudge:
    """Two small networks that are trained to reject outliers, one of them L2-robust, and one distilled from DINOv2."""
    return build_panel("cifar10", _load_calibration("cifar10-panel"))


def cifar10_dinov2() -> LinearProbeJudge:
    """A linear probe on DINOv2, whose features were not learned on CIFAR-10. Downloads 88 MB once."""
    return LinearProbeJudge(_load_calibration("cifar10-dinov2"))


def cifar10_dinov2_ungated() -> LinearProbeJudge:
    """The same probe with no confidence threshold: for rating generators, too lenient for validity."""
    probe = cifar10_dinov2()
    probe.calibration.gate.zero_()
    return probe
