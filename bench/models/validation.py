"""Detects defects in a user's classifier that would make its robust accuracy too high or too low."""

import math
from contextlib import suppress

import torch
from torch import Tensor, nn

from bench import kit
from bench.core.attack import Batch
from bench.core.dataset import Dataset
from bench.core.target import Masking
from bench.kit.batching import Model
from bench.models.normalization import NORMALIZATION_HINT, iterate_rescalings
from bench.models.sample_sizes import get_sample_sizes
from bench.utils.errors import UsageError, check_usage, describe_exception

SIGNIFICANCE_LEVEL = 0.01
MIN_KAPPA = 1 / 9
"""The fraction of the way from chance to 100% accuracy that a model must exceed: twice chance for 10 classes."""
RANDOM_STEP_COUNT = 4
GRADIENT_FREE_ATTACK = "square"
TRAIN_MODE_HINT = "Is a dropout or batch-norm layer fixed in train mode?"


def check_outputs(name: str, model: nn.Module, sample_inputs: Tensor, dataset: Dataset) -> Tensor:
    """Check that `model` maps each image to one deterministic row of logits.

    Args:
        name: The target's name, for error messages.
        model: The model, in eval mode.
        sample_inputs: The images to test with.
        dataset: The dataset that the model classifies.

    Returns:
        The logits on `sample_inputs`.

    Raises:
        UsageError: If `model` raises, or its output is malformed, random or dependent on the rest of the batch.
    """
    try:
        logits: Tensor = model(sample_inputs.clone())
    except Exception as error:
        cause = _suggest_input_layout(model, sample_inputs) or describe_exception(error)
        raise UsageError(f"the target {name} fails on images of shape {dataset.shape}: {cause}") from error
    actual = describe_shape(logits)
    expected = (len(sample_inputs), len(dataset.classes))
    check_usage(actual == expected, f"the target {name} must return logits of shape {expected}, but returned {actual}")
    check_usage(logits.is_floating_point(), f"the target {name} must return float logits, but returned {logits.dtype}")
    check_usage(bool(logits.isfinite().all()), f"the target {name} returns logits that are not finite")
    check_determinism(name, model, sample_inputs, logits)
    check_batch_independence(name, model, sample_inputs, logits)
    return logits


def check_determinism(name: str, model: nn.Module, sample_inputs: Tensor, logits: Tensor) -> None:
    """Raise a `UsageError` unless the target `name` returns `logits` again on `sample_inputs`."""
    check_usage(
        are_logits_close(model(sample_inputs.clone()), logits),
        f"the target {name} returns random outputs in eval mode, so it cannot be scored. {TRAIN_MODE_HINT}",
    )


def check_batch_independence(name: str, model: nn.Module, sample_inputs: Tensor, logits: Tensor) -> None:
    """Raise a `UsageError` if the first row of `logits` changes with the other images of `sample_inputs`."""
    modified_batch = torch.cat([sample_inputs[:1], sample_inputs[1:] / 4])
    check_usage(
        are_logits_close(model(modified_batch)[:1], logits[:1]),
        f"the output of the target {name} for an image depends on the others in its batch. {TRAIN_MODE_HINT}",
    )


def describe_shape(output: object) -> tuple[int, ...] | str:
    """Return the shape of `output` if it is a tensor, and else the name of its type."""
    return tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__


def are_logits_close(logits: Tensor, expected: Tensor) -> bool:
    """Return whether `logits` equal `expected` up to float32 rounding."""
    return bool((logits - expected).abs().max() <= 1e-4 * (1 + expected.abs().max()))


def _suggest_input_layout(model: nn.Module, sample_inputs: Tensor) -> str | None:
    """Return advice if `model` accepts flattened or NHWC images, and else None."""
    layouts = {"flatten(1)": sample_inputs.flatten(1), "permute(0, 2, 3, 1)": sample_inputs.permute(0, 2, 3, 1)}
    for expression, images in layouts.items():
        with suppress(Exception):
            model(images.clone())
            return f"it takes images.{expression}, so make that its first step"
    return None


def check_accuracy(
    name: str, model: nn.Module, images: Tensor, labels: Tensor, class_count: int, is_normalized: bool = False
) -> Tensor:
    """Check that the clean accuracy of `model` is plausible.

    Args:
        name: The target's name, for error messages.
        model: The model, in eval mode.
        images: Test images in [0, 1].
        labels: Their true classes.
        class_count: The number of classes, which determines the chance level.
        is_normalized: Whether the model is known to normalize its input, so that no rescaling is tried.

    Returns:
        The mask of the images that `model` classifies correctly.

    Raises:
        UsageError: If the accuracy is near chance, or significantly higher on rescaled pixels.
    """

    def count_correct(inputs: Tensor, mask: Tensor) -> int:
        if not mask.any():
            return 0
        return int((kit.predict_in_chunks(model, inputs[mask]).argmax(1) == labels[mask]).sum())

    is_correct = kit.predict_in_chunks(model, images.clone()).argmax(1) == labels
    correct_count = int(is_correct.sum())
    summary = f"the target {name} has {correct_count / len(labels):.0%} accuracy on {len(labels)} test images"
    improvements = []
    # A paired test at three standard deviations, which fewer than ten gains cannot pass.
    can_improve = not is_normalized and len(labels) - correct_count >= 10
    for formula, rescaled in iterate_rescalings(images) if can_improve else ():
        gain_count = count_correct(rescaled, ~is_correct)
        if gain_count < 10:
            continue
        loss_count = correct_count - count_correct(rescaled, is_correct)
        if gain_count - loss_count > 3 * math.sqrt(gain_count + loss_count):
            improvements.append((correct_count + gain_count - loss_count, formula))
    if improvements:
        best_count, formula = max(improvements)
        raise UsageError(f"{summary}, but {best_count / len(labels):.0%} given {formula}. {NORMALIZATION_HINT}")
    hint = "Are its weights loaded, does it normalize its input, and are its classes in the dataset's order?"
    check_usage(not is_near_chance(correct_count, len(labels), class_count), f"{summary}, which is near chance. {hint}")
    return is_correct


def is_near_chance(correct_count: int, image_count: int, class_count: int) -> bool:
    """Return whether `correct_count` of `image_count` images is evidence that a model does not work.

    The accuracy must be close to chance, or not significantly above it. It must also be significantly below the
    midpoint between chance and 100%, so that a few images cannot reject a working model.
    """
    chance = 1 / class_count
    is_low = correct_count <= image_count * min(2 * chance, chance + MIN_KAPPA * (1 - chance)) + 1e-9
    is_insignificant = 1 - _compute_binomial_cdf(correct_count - 1, image_count, chance) > SIGNIFICANCE_LEVEL
    excludes_working_model = _compute_binomial_cdf(correct_count, image_count, (1 + chance) / 2) < SIGNIFICANCE_LEVEL
    return (is_low or is_insignificant) and excludes_working_model


def _compute_binomial_cdf(success_count: int, trial_count: int, probability: float) -> float:
    from scipy.special import bdtr

    return float(bdtr(success_count, trial_count, probability)) if success_count >= 0 else 0.0


def detect_masking(model: Model, batch: Batch) -> Masking | None:
    """Test `model` for gradient masking.

    A step along an informative gradient raises the margin much more than the best of a few random steps.

    Args:
        model: The search model.
        batch: Images that `model` classifies correctly, with an linf bound.

    Returns:
        The first symptom that is detected, or None.
    """
    batch = batch[: get_sample_sizes(batch.clean_images.shape[1:]).gradient]
    images = batch.clean_images

    def evaluate_step(direction: Tensor) -> Tensor:
        return kit.evaluate_margin(model, (images + direction.sign() * batch.epsilon / 4).clamp(0, 1), batch)

    def compute_cross_entropy(logits: Tensor, chunk: Batch) -> Tensor:
        return kit.compute_attack_loss(logits, chunk, "ce")

    gradient = kit.compute_loss_gradient(model, images, batch, kit.compute_margin)[1].nan_to_num()
    fraction = _compute_zero_fraction(gradient)
    if fraction >= 0.1:
        return Masking(f"the target's gradient is zero on {fraction:.0%} of images", GRADIENT_FREE_ATTACK)

    directions = torch.randn(RANDOM_STEP_COUNT, *images.shape, generator=torch.Generator().manual_seed(0)).to(images)
    best_random_margin = torch.stack([evaluate_step(direction) for direction in directions]).amax(0)
    fraction = float((best_random_margin > evaluate_step(gradient)).float().mean())
    if fraction > 1 / 3:
        return Masking(f"random steps beat the target's gradient on {fraction:.0%} of images", GRADIENT_FREE_ATTACK)

    gradient = kit.compute_loss_gradient(model, images, batch, compute_cross_entropy)[1].nan_to_num()
    fraction = _compute_zero_fraction(gradient)
    if fraction >= 0.1:
        cause = f"the target's cross-entropy is saturated on {fraction:.0%} of images"
        return Masking(cause, "pgd:loss=cw", affects_only_cross_entropy=True)
    return None


def _compute_zero_fraction(gradient: Tensor) -> float:
    """Return the fraction of images whose `gradient` is zero at every pixel."""
    return float((~gradient.flatten(1).any(1)).float().mean())
