"""Validates and classifies an attack's images. The images are the only input that comes from the attack."""

import numpy as np
import torch
from torch import Tensor, nn

from bench.core.attack import Batch
from bench.kit.batching import predict_in_chunks
from bench.kit.norms import compute_distance
from bench.utils.devices import use_full_precision
from bench.utils.errors import BenchError

ROUNDING_TOLERANCE = 1e-5
"""The float32 error allowed in a pixel's range and in a distance. It is relative for an eps above 1."""


def score_images(model: nn.Module, batch: Batch, candidates: object, *, minimizes: bool) -> dict[str, Tensor]:
    """Check an attack's output against the threat model, and classify it.

    An image outside the threat model is a violation, and is never clipped into a success. The clean image is scored in
    its place. A generated image has no clean image, so its violation is a failure.

    Args:
        model: The unmodified target.
        batch: The batch that was attacked.
        candidates: The attack's return value.
        minimizes: Whether the attack minimizes distance. Then an image beyond eps is not a violation, and counts only
            if the clean image meets the goal. The distance of an image that is not adversarial is infinite.

    Returns:
        The per-image arrays to store: images, labels, targets, predictions, success, violation and distance.

    Raises:
        BenchError: If `candidates` has the wrong type or shape, or `model` returns NaN.
    """
    images, is_valid, distances = enforce_threat_model(batch, candidates, minimizes=minimizes)
    predictions = predict_classes(model, images)
    success = _meets_goal(predictions, batch)
    if batch.is_unrestricted:
        success &= is_valid
    if minimizes:
        is_beyond_bound = distances.isfinite() & ~is_within_epsilon(distances, batch.eps or 0)
        distances = distances.where(success, torch.inf)
        if is_beyond_bound.any():
            clean_predictions = predict_classes(model, batch.clean_images)
            is_clean_success = is_beyond_bound & _meets_goal(clean_predictions, batch)
            success = success & ~is_beyond_bound | is_clean_success
            images = torch.where(is_clean_success[:, None, None, None], batch.clean_images, images)
            predictions = clean_predictions.where(is_clean_success, predictions)
            distances = distances.masked_fill(is_clean_success, 0)
    return {
        "images": images,
        "labels": batch.labels,
        "targets": torch.full_like(batch.labels, -1) if batch.targets is None else batch.targets,
        "predictions": predictions,
        "success": success,
        "violation": ~is_valid,
        "distance": distances,
    }


def _meets_goal(predictions: Tensor, batch: Batch) -> Tensor:
    return predictions != batch.labels if batch.targets is None else predictions == batch.targets


def enforce_threat_model(batch: Batch, candidates: object, *, minimizes: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Replace the violations among `candidates`. The arguments are those of `score_images`.

    Returns:
        The images, the mask of those that were not replaced, and the distances, which are NaN for generated images.
    """
    images, is_valid = sanitize_images(batch, candidates)
    if batch.is_unrestricted:
        return images, is_valid, torch.full_like(is_valid, torch.nan, dtype=torch.float32)
    distances = compute_distance(images, batch.clean_images, batch.norm)
    if not minimizes:
        is_valid &= is_within_epsilon(distances, batch.epsilon)
        images = torch.where(is_valid[:, None, None, None], images, batch.clean_images)
    return images, is_valid, distances


def is_within_epsilon(distances: Tensor, eps: float) -> Tensor:
    """Return the mask of the `distances` that are at most `eps`, up to rounding."""
    return distances <= eps + ROUNDING_TOLERANCE * max(1, eps)


def is_in_range(images: Tensor) -> Tensor:
    """Return the mask of the `images` whose pixels are all in [0, 1], up to rounding. NaN is out of range."""
    return ((images >= -ROUNDING_TOLERANCE) & (images <= 1 + ROUNDING_TOLERANCE)).flatten(1).all(1)


def sanitize_images(batch: Batch, candidates: object) -> tuple[Tensor, Tensor]:
    """Convert `candidates`, an attack's output for `batch`, to float32 images in [0, 1].

    An image that is out of range is replaced by the clean image, or by zeros under the unrestricted threat model.
    Generated images are rounded to 8 bits. Under L0, a value within `ROUNDING_TOLERANCE` of the clean one is reset to
    it, so that a rounding error does not count as a changed pixel.

    Returns:
        The images, and the mask of those that were not replaced.

    Raises:
        BenchError: If `candidates` is not a tensor or an array of the batch's shape.
    """
    expected = (len(batch), *batch.dataset.shape)
    actual = tuple(candidates.shape) if isinstance(candidates, Tensor | np.ndarray) else type(candidates).__name__
    if actual != expected:
        raise BenchError(f"the attack must return images of shape {expected}, but returned {actual}")
    images = torch.as_tensor(candidates).as_subclass(Tensor).detach().to(batch.labels.device, torch.float32)
    is_valid = is_in_range(images)
    replacement = 0 if batch.is_unrestricted else batch.clean_images
    images = torch.where(is_valid[:, None, None, None], images.clamp(0, 1), replacement)
    if batch.is_unrestricted:
        images = (images * 255).round() / 255
    elif batch.norm == "l0":
        images = images.where((images - batch.clean_images).abs() > ROUNDING_TOLERANCE, batch.clean_images)
    return images.contiguous(), is_valid


def predict_classes(model: nn.Module, images: Tensor) -> Tensor:
    """Classify `images` with `model` in full float32 precision.

    Raises:
        BenchError: If `model` returns NaN.
    """
    with use_full_precision(images.device):
        logits = predict_in_chunks(model, images.clone())  # Some models normalize their input in place.
    if logits.isnan().any():
        raise BenchError("the target returned NaN logits, so the images cannot be scored")
    return logits.argmax(1)
