"""A short gradient ascent that returns each start's best iterate."""

from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from bench import Batch, kit
from bench.kit import expand_per_image
from bench.kit.batching import Model
from bench.kit.pgd import list_sync_steps

from .steps import StepRule

NO_CANDIDATE = -1
"""In `candidate_classes`, marks a start that maximizes its margin and not one class's logit."""


class Starts(NamedTuple):
    """The inputs of an ascent, with one row for each start.

    Attributes:
        indices: The index of the clean image in the batch. Several starts may have the same one.
        images: The starting images, within the threat model.
        step_scales: The factor on the step size.
        candidate_classes: The class whose logit the start raises above its label's, or `NO_CANDIDATE`.
    """

    indices: Tensor
    images: Tensor
    step_scales: Tensor
    candidate_classes: Tensor


class AscentResult(NamedTuple):
    """The outputs of an ascent, with one row for each start.

    Attributes:
        images: The iterates with the highest margins.
        margins: Those margins.
        losses: The highest values of the starts' own losses.
        pass_counts: The forward plus backward passes that were spent.
    """

    images: Tensor
    margins: Tensor
    losses: Tensor
    pass_counts: Tensor


def _compute_loss(candidate_classes: Tensor, logits: Tensor, batch: Batch) -> Tensor:
    """Return each start's loss. `batch.positions` are the indices into `candidate_classes`."""
    classes = candidate_classes[batch.positions]
    differences = logits.gather(1, classes.clamp(min=0)[:, None]) - logits.gather(1, batch.labels[:, None])
    return kit.compute_margin(logits, batch).where(classes == NO_CANDIDATE, differences[:, 0] - batch.required_margin)


def run_gradient_ascent(model: Model, batch: Batch, starts: Starts, step_count: int, rule: StepRule) -> AscentResult:
    """Evaluate `step_count` iterates from each of `starts`. All starts of an image stop when one is adversarial.

    Args:
        model: The target.
        batch: The clean images that `starts.indices` refer to, and their threat model.
        starts: The starting points.
        step_count: The number of iterates, at least 1. The last one costs no backward pass.
        rule: The update rule.
    """
    compute_loss = partial(_compute_loss, starts.candidate_classes)
    active = torch.arange(len(starts.indices), device=starts.indices.device)
    batch = replace(batch[starts.indices], positions=active)
    iterate = rule.start(starts.images, starts.step_scales)
    margins = starts.images.new_full([len(batch)], -torch.inf)
    best = AscentResult(starts.images, margins, margins, torch.zeros_like(active))
    result = AscentResult(*(field.clone() for field in best))
    for first_step, end_step in pairwise(list_sync_steps(step_count, active.device)):
        for step in range(first_step, end_step):
            evaluated, is_last = iterate, step == step_count - 1
            if is_last:
                logits = kit.predict_in_chunks(model, iterate.images)
            else:
                logits, gradient = kit.compute_loss_gradient(model, iterate.images, batch, compute_loss)
                iterate = rule.advance(iterate, gradient.nan_to_num(), batch, step, step_count - 1)
            best = best._replace(pass_counts=best.pass_counts + (1 if is_last else 2))
            if evaluated.is_feasible:
                margins = kit.compute_margin(logits, batch)
                best = best._replace(
                    images=evaluated.images.where(expand_per_image(margins > best.margins), best.images),
                    margins=margins.fmax(best.margins),
                    losses=compute_loss(logits, batch).fmax(best.losses),
                )
        if end_step < step_count and not (best.margins >= kit.SUCCESS_MARGIN).any():
            continue
        for field, values in zip(result, best, strict=True):
            field[active] = values
        if end_step == step_count:
            break
        indices = starts.indices[active]
        kept = (~torch.isin(indices, indices[best.margins >= kit.SUCCESS_MARGIN])).nonzero()[:, 0]
        if not len(kept):
            break
        active, batch, iterate = active[kept], batch[kept], iterate.select(kept)
        best = AscentResult(*(field[kept] for field in best))
    return result
