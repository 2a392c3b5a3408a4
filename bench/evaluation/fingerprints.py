"""The measured behavior of the user's code that a fit depends on, stored beside the fit."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch

from bench.core.dataset import Dataset
from bench.core.target import Target
from bench.models.acceleration import get_search_model
from bench.utils.devices import use_full_precision
from bench.utils.files import write_json
from bench.utils.seeding import use_seed

IMAGE_COUNT = 16
PROJECTION_COUNT = 4
TOLERANCES = {"logits": 1e-3, "gradient": 1e-2, "non_finite": 1e-2}
"""The relative l2 error allowed in each measurement, for the rounding of another device or thread count."""

type Measurements = dict[str, list[float]]


@dataclass(frozen=True)
class Fingerprint:
    """What must be unchanged, besides the cache key, for a cached fit or its checkpoint to apply.

    Attributes:
        models: The measurements of each model that is not built in.
        digests: The hashes that must match exactly, by name.
    """

    models: list[Measurements]
    digests: dict[str, str]

    @property
    def is_empty(self) -> bool:
        """Whether the cache key alone identifies the fit."""
        return not self.models and not self.digests

    def matches(self, other: Self) -> bool:
        """Return whether `other` has the same digests, and the same measurements within `TOLERANCES`."""
        if self.digests != other.digests or len(self.models) != len(other.models):
            return False
        return all(
            np.linalg.norm(np.subtract(actual[name], expected[name])) <= tolerance * np.linalg.norm(expected[name])
            for actual, expected in zip(self.models, other.models, strict=True)
            for name, tolerance in TOLERANCES.items()
        )


def get_fingerprint_path(fit_path: Path) -> Path:
    """Return the file of the fingerprint of the fit at `fit_path`."""
    return fit_path.with_suffix(".fingerprint")


def write_fingerprint(fit_path: Path, fingerprint: Fingerprint) -> None:
    """Store `fingerprint` for the fit at `fit_path`."""
    write_json(get_fingerprint_path(fit_path), asdict(fingerprint))


def has_fingerprint(fit_path: Path, fingerprint: Fingerprint) -> bool:
    """Return whether the stored fingerprint of the fit at `fit_path` is readable and matches `fingerprint`."""
    with suppress(KeyError, OSError, TypeError, ValueError):
        return fingerprint.matches(Fingerprint(**json.loads(get_fingerprint_path(fit_path).read_bytes())))
    return False


def hash_training_data(dataset: Dataset) -> str:
    """Hash the images that a fit can read: the training split, or the test split of a user's dataset without one."""
    split = (dataset.find("train") or dataset.load("test")) if dataset.is_custom and dataset.find else None
    return dataset.hash_split(split or dataset.load("train"))


def measure_model(target: Target, dataset: Dataset) -> Measurements:
    """Return fixed random projections of the logits and the input gradients of `target`, on clean and noisy images."""
    device, generator = target.sample_inputs.device, torch.Generator().manual_seed(0)
    clean_images, _ = dataset.load("test").take(slice(IMAGE_COUNT))
    noisy_images = (clean_images + 0.1 * torch.randn(clean_images.shape, generator=generator)).clamp(0, 1)
    images = torch.cat([clean_images, noisy_images]).to(device).requires_grad_()
    model = get_search_model(target)
    with use_seed(device, "fingerprint"), use_full_precision(device), torch.enable_grad():
        logits = model(images.clone())
        (gradient,) = torch.autograd.grad(logits, images, torch.randn(logits.shape, generator=generator).to(logits))
    measurements = {}
    for name, tensor in {"logits": logits, "gradient": gradient, "non_finite": ~gradient.isfinite()}.items():
        values = tensor.detach().cpu().flatten(1).double().nan_to_num(0, 0, 0)
        directions = torch.randn(values.shape[1], PROJECTION_COUNT, generator=generator, dtype=torch.float64)
        measurements[name] = (values @ directions).flatten().tolist()
    return measurements
