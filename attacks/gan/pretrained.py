"""Locates the bundled weights of the GANs and their auxiliary classifiers."""

from pathlib import Path

from torch import nn

from bench.core.dataset import Dataset
from bench.training import load_trained


def get_bundled_path(dataset: Dataset, recipe_name: str) -> Path:
    """Return the path of the bundled weights of the recipe `DATASET/recipe_name`. The file may not exist."""
    return Path(__file__).with_name("weights") / f"{dataset.name}-{recipe_name}.safetensors"


def get_auxiliary_classifier_path(dataset: Dataset) -> Path:
    """Return the path of the classifier with which the generative attacks preserve the source class."""
    return get_bundled_path(dataset, "keeper")


def load_auxiliary_classifier(dataset: Dataset) -> nn.Sequential:
    """Load the auxiliary classifier of `dataset`: on the CPU, frozen and in eval mode."""
    classifier: nn.Sequential = load_trained(get_auxiliary_classifier_path(dataset))
    return classifier
