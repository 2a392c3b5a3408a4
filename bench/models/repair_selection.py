"""Selects the repairs under which a gradient step gets nearer to misclassification than the plain gradient does."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import get_args

import torch
from torch import Tensor

from bench import kit
from bench.core.attack import Batch
from bench.core.target import Repair, Repairs
from bench.kit.batching import Model
from bench.models.repairs import OPERATIONS, ForwardTrace, apply_repairs
from bench.models.sample_sizes import get_sample_sizes
from bench.utils.seeding import use_seed

STEP_FRACTIONS = (0.25, 1.0)
"""The lengths of the trial steps, in units of eps. The longer one crosses the levels of a coarse quantizer."""
MIN_RELATIVE_GAIN = 0.01
"""The fraction by which a repair must increase the effect of a step."""
MIN_Z_SCORE = 2.0
MIN_MEDIAN_MARGIN, RESCALED_MEDIAN_MARGIN, MAX_MEDIAN_MARGIN = 0.1, 10.0, 100.0
"""Logits whose median clean margin is outside the first and the last are rescaled to the second."""


def select_repairs(model: Model, batch: Batch) -> Repairs:
    """Select repairs by backward elimination, since one defect can hide another.

    Args:
        model: The search model, without repairs.
        batch: Images that `model` classifies correctly, with an linf bound.
    """
    batch = batch[: get_sample_sizes(batch.clean_images.shape[1:]).repair]
    with use_seed(batch.labels.device, "repairs"):
        candidates = _find_candidates(model, batch)
    if not candidates.names:
        return candidates
    # Margins are measured before the head, which may saturate.
    reference_model = apply_repairs(model, replace(candidates, names=candidates.names & {"monotone-head"}))

    def evaluate_margin(images: Tensor) -> Tensor:
        with use_seed(images.device, "repairs"):
            return kit.evaluate_margin(reference_model, images, batch)

    clean_margins = evaluate_margin(batch.clean_images)

    @cache
    def measure_margin_increase(names: frozenset[Repair]) -> Tensor:
        """Return the increase for each step length (row) and image (column), averaged over the losses."""
        repaired_model, increases = apply_repairs(model, replace(candidates, names=names)), []
        for loss in get_args(kit.Loss):
            direction = _compute_direction(repaired_model, batch, loss)
            for fraction in STEP_FRACTIONS:
                images = kit.project(batch.clean_images + fraction * batch.epsilon * direction, batch)
                increases.append(evaluate_margin(images) - clean_margins)
        return torch.stack(increases).view(-1, len(STEP_FRACTIONS), len(batch)).mean(0)

    def is_improvement(names: frozenset[Repair], baseline_names: frozenset[Repair]) -> bool:
        increases, baseline = measure_margin_increase(names), measure_margin_increase(baseline_names)
        if names - baseline_names == {"straight-through-clamp"}:
            # Through a clamp that is an activation, it improves one long step but misleads an iterative attack.
            return _is_significantly_larger(increases[0], baseline[0])
        return any(map(_is_significantly_larger, increases, baseline))

    names = candidates.names
    for name in get_args(Repair):
        if name in names and not is_improvement(names, names - {name}):
            names -= {name}
    if names and not is_improvement(names, frozenset()):
        names = frozenset()
    return replace(candidates, names=names, rejected_names=candidates.names - names)


def _compute_direction(model: Model, batch: Batch, loss: kit.Loss) -> Tensor:
    """Return the sign of each image's gradient, or zero for an image whose gradient is not finite."""
    gradient = _compute_gradient(model, batch, loss)
    return gradient.sign().where(kit.expand_per_image(gradient.isfinite().flatten(1).all(1)), 0)


def _compute_gradient(model: Model, batch: Batch, loss: kit.Loss) -> Tensor:
    """Return the gradient of `loss` at the clean images, which is zero if a repair breaks the backward pass."""
    with suppress(RuntimeError), use_seed(batch.labels.device, "repairs"):
        compute_loss = partial(kit.compute_attack_loss, loss=loss)
        return kit.compute_loss_gradient(model, batch.clean_images, batch, compute_loss)[1]
    return torch.zeros_like(batch.clean_images)


def _is_significantly_larger(values: Tensor, baseline: Tensor) -> bool:
    gains = values - baseline
    if not gains.mean() > MIN_RELATIVE_GAIN * baseline.abs().mean():
        return False
    return bool(gains.min() >= 0 or gains.mean() > MIN_Z_SCORE * gains.std() / math.sqrt(len(gains)))


@torch.no_grad()
def _find_candidates(model: Model, batch: Batch) -> Repairs:
    """Return the repairs that would change the outputs or the gradient of `model`."""
    # Blends of two images lie near a decision boundary, where a head that is not monotone changes the order.
    images = torch.cat([batch.clean_images, (batch.clean_images + batch.clean_images.roll(1, 0)) / 2])
    with ForwardTrace() as trace:
        outputs = model(images)
    names: set[Repair] = {name for name, operations in OPERATIONS.items() if operations & trace.operations}

    logits, logits_index = outputs, 0
    for index, scores in enumerate(trace.list_class_scores(outputs)):
        if _is_monotone(scores, outputs):
            if not torch.equal(scores, outputs):
                logits, logits_index = scores, index
                names.add("monotone-head")
            break

    median_margin, logit_scale = float(kit.compute_margin(logits[: len(batch)], batch).abs().median()), 1.0
    if median_margin > 0 and not MIN_MEDIAN_MARGIN <= median_margin <= MAX_MEDIAN_MARGIN:
        logit_scale = RESCALED_MEDIAN_MARGIN / median_margin
        names.add("logit-scale")

    repairs = Repairs(
        frozenset(names - {"finite-gradient", "straight-through-clamp", "ignore-detach"}), logits_index, logit_scale
    )
    gradient = _compute_gradient(apply_repairs(model, repairs), batch, "cw")
    interior_model = apply_repairs(apply_repairs(model, repairs), Repairs(frozenset({"interior"})))
    interior_gradient = _compute_gradient(interior_model, batch, "cw")
    if not (gradient - interior_gradient).norm() <= MIN_RELATIVE_GAIN * interior_gradient.norm():
        names.add("interior")
    if not gradient.isfinite().all():
        names.add("finite-gradient")
    return replace(repairs, names=frozenset(names))


def _is_monotone(scores: Tensor, outputs: Tensor) -> bool:
    """Return whether, in every row, `outputs` never decrease as `scores` increase."""
    sorted_scores, order = scores.sort(1)
    is_increasing = sorted_scores.diff(dim=1) > 0
    return bool(is_increasing.any(1).all() and (outputs.gather(1, order).diff(dim=1) >= 0)[is_increasing].all())
