"""Detects a missing input normalization from the loss, which is more sensitive to it than the accuracy."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from bench import kit
from bench.core.dataset import Split
from bench.kit.batching import Model
from bench.models.sample_sizes import get_sample_sizes, is_large_image
from bench.utils.errors import UsageError

NORMALIZATION_STATS = {1: ([0.1307], [0.3081]), 3: ([0.4914, 0.4822, 0.4465], [0.247, 0.243, 0.261])}
"""The means and standard deviations that MNIST and CIFAR-10 training code usually uses, by channel count."""
IMAGENET_STATS = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
"""The usual ones for large RGB images."""
NORMALIZATION_HINT = "Pixels are in [0, 1], so move the normalization into the model"
MIN_Z_SCORES = (-2.0, 0.0, 1.5, 3.0)
"""The z-score below which each stage of the sequential test accepts the model."""
MIN_IMAGE_COUNT = 20
"""The size of the smallest test set on which the z-test is valid."""
DECISIVE_Z_SCORE = 4.0
"""The z-score at which a stage before the last rejects the model."""
MIN_STD = 0.01
"""A floor on the deviation of the loss differences, which all vanish on a sample that has no error."""
MAX_LOSS_RATIO = 0.85
"""A rescaling is reported only if it multiplies the loss by less than this."""


def iterate_rescalings(images: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Yield each common input normalization as its formula and its result on `images`."""
    if images.shape[1] in NORMALIZATION_STATS:
        is_large_rgb = images.shape[1] == 3 and is_large_image(images.shape[1:])
        stats = IMAGENET_STATS if is_large_rgb else NORMALIZATION_STATS[images.shape[1]]
        mean, std = images.new_tensor(stats)[:, :, None, None]
        yield f"(images - {stats[0]}) / {stats[1]}", (images - mean) / std
    yield "2 * images - 1", 2 * images - 1
    yield "255 * images", 255 * images


def check_normalization(name: str, model: Model, test: Split, device: torch.device) -> None:
    """Check that no common normalization of the input lowers the calibrated loss of `model` significantly.

    Args:
        name: The target's name, for error messages.
        model: The search model, which returns logits.
        test: The test split. Most models are accepted in the first two stages.
        device: The device of `model`.

    Raises:
        UsageError: If a paired test finds the loss lower on normalized images.
    """
    rejected_formulas: set[str] = set()
    if len(test.labels) < MIN_IMAGE_COUNT:
        return
    image_counts = get_sample_sizes(test.take(slice(1))[0].shape[1:]).normalization
    for image_count, min_z_score in zip(image_counts, MIN_Z_SCORES, strict=True):
        if image_count >= len(test.labels) and image_count != image_counts[-1]:
            continue  # The last stage has the same images.
        images, labels = test.first(image_count).to(device).take(slice(None))
        losses = _compute_calibrated_losses(model, images.clone(), labels)
        findings, is_undecided = [], False
        for formula, rescaled in iterate_rescalings(images):
            if formula in rejected_formulas:
                continue
            rescaled_losses = _compute_calibrated_losses(model, rescaled, labels)
            gains = losses - rescaled_losses
            z_score = float(gains.mean() / gains.std().clamp(min=MIN_STD) * math.sqrt(len(gains)))
            if z_score < min_z_score:
                rejected_formulas.add(formula)
                continue
            is_undecided = True
            is_decisive = z_score > DECISIVE_Z_SCORE or image_count == image_counts[-1]
            if is_decisive and rescaled_losses.mean() < MAX_LOSS_RATIO * losses.mean():
                findings.append((float(rescaled_losses.mean()), formula))
        if findings:
            best_loss, formula = min(findings)
            raise UsageError(
                f"the target {name} has a calibrated loss of {losses.mean():.3f} on {len(labels):,} test images, "
                f"but {best_loss:.3f} given {formula}. {NORMALIZATION_HINT}"
            )
        if not is_undecided:
            return


def _compute_calibrated_losses(model: Model, images: Tensor, labels: Tensor) -> Tensor:
    """Return each image's cross-entropy at the temperature that minimizes the mean.

    Without the temperature, any input of higher contrast would lower the loss of an underconfident model.
    """
    logits = kit.predict_in_chunks(model, images).float()
    logits = (logits - logits.mean(1, keepdim=True)) / logits.std(1).mean()
    scales = torch.logspace(-1, 2, 60).tolist()
    losses = torch.stack([cross_entropy(scale * logits, labels, reduction="none") for scale in scales])
    return losses[losses.mean(1).argmin()]
