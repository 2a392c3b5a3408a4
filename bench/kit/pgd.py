"""Projected gradient descent: the one loop of FGSM, BIM, PGD and adversarial training."""

from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from bench.core.attack import Batch
from bench.kit.batching import Model, compute_loss_gradient, evaluate_margin
from bench.kit.cuda_graphs import repeat_step
from bench.kit.losses import SUCCESS_MARGIN, Loss, compute_attack_loss, compute_margin
from bench.kit.norms import expand_per_image, sample_random_start, take_ascent_step
from bench.utils import devices


def run_pgd(
    model: Model,
    batch: Batch,
    *,
    steps: int,
    step_size: float,
    loss: Loss = "ce",
    restarts: int = 0,
    early_stop: bool = False,
) -> Tensor:
    """Maximize `loss` by projected steepest ascent.

    Args:
        model: Maps images to logits.
        batch: The clean images, the goal and a bounded threat model.
        steps: The number of steps from each start.
        step_size: The length of a step under `batch.norm`.
        loss: The loss of `compute_attack_loss`.
        restarts: The number of random starts, or 0 to start from the clean images. Each start after the first
            attacks only the images that are not yet adversarial.
        early_stop: Whether to stop an image once its margin reaches `SUCCESS_MARGIN`. Otherwise each start
            returns its last iterate.

    Returns:
        One image for each label, within the threat model.
    """
    ascend = partial(_run_ascent, model, steps=steps, step_size=step_size, loss=loss, early_stop=early_stop)
    if restarts == 0:
        return ascend(batch, batch.clean_images)
    result = batch.clean_images.clone()
    active = torch.arange(len(batch), device=result.device)
    completed_count = 0
    while completed_count < restarts:
        if completed_count > 0 or early_stop:
            active = active[~_is_adversarial(model, batch[active], result[active])]
            if len(active) == 0:
                break
        max_parallel_count = max(1, devices.get_min_batch_size(result.device) // len(active))
        parallel_count = min(restarts - completed_count, max_parallel_count)
        # Sampled for the whole batch, so that an image's start does not depend on which others are active.
        starts = torch.cat([sample_random_start(batch)[active] for _ in range(parallel_count)])
        repeated_batch = batch[active.repeat(parallel_count)]
        candidates = ascend(repeated_batch, starts)
        if parallel_count > 1:
            is_adversarial = _is_adversarial(model, repeated_batch, candidates).view(parallel_count, -1)
            candidates = _select_restart(candidates, is_adversarial)
        result[active] = candidates
        completed_count += parallel_count
    return result


def _is_adversarial(model: Model, batch: Batch, images: Tensor) -> Tensor:
    return evaluate_margin(model, images, batch) >= SUCCESS_MARGIN


def _select_restart(candidates: Tensor, is_adversarial: Tensor) -> Tensor:
    """Return each image's first adversarial candidate, or else its last, as sequential restarts would."""
    restart_count, image_count = is_adversarial.shape
    restart_indices = is_adversarial.byte().argmax(0).where(is_adversarial.any(0), restart_count - 1)
    return candidates[restart_indices * image_count + torch.arange(image_count, device=candidates.device)]


def _run_ascent(
    model: Model, batch: Batch, images: Tensor, steps: int, step_size: float, loss: Loss, early_stop: bool
) -> Tensor:
    """Run PGD from the starting points `images`."""

    def take_step(images: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        logits, gradient = compute_loss_gradient(model, images, batch, partial(compute_attack_loss, loss=loss))
        return logits, take_ascent_step(images, gradient, step_size, batch)

    def track_best(batch: Batch, images: Tensor, best_images: Tensor, best_margins: Tensor) -> None:
        with devices.use_mixed_precision(device):
            logits, next_images = take_step(images, batch)
        margins = compute_margin(logits, batch)
        torch.where(expand_per_image(margins > best_margins), images, best_images, out=best_images)
        torch.fmax(margins, best_margins, out=best_margins)
        images.copy_(next_images)

    device, images = images.device, images.detach().clone()
    if not early_stop:
        repeat_step(lambda: images.copy_(take_step(images, batch)[1]), steps, device)
        return images

    result, indices = torch.empty_like(images), torch.arange(len(batch), device=device)
    best_images, best_margins = images.clone(), images.new_full([len(batch)], -torch.inf)
    for start, end in pairwise(list_sync_steps(steps, device)):
        repeat_step(partial(track_best, batch, images, best_images, best_margins), end - start, device)
        succeeded = (best_margins >= SUCCESS_MARGIN).nonzero()[:, 0]
        if len(succeeded) == 0:
            continue
        if devices.has_bfloat16(device):  # A success counts only when float32 confirms it.
            best_margins[succeeded] = evaluate_margin(model, best_images[succeeded], batch[succeeded])
        result[indices[succeeded]] = best_images[succeeded]
        active = (~(best_margins >= SUCCESS_MARGIN)).nonzero()[:, 0]
        indices, images, batch = indices[active], images[active], batch[active]
        best_images, best_margins = best_images[active], best_margins[active]
        if len(indices) == 0:
            break
    result[indices] = images
    return result


def list_sync_steps(steps: int, device: torch.device) -> list[int]:
    """Return 0 and the steps after which successful images are removed from the batch.

    That is every step. On a tuned GPU, to avoid synchronization, it is steps 4, 8, 16 and so on, and the last.
    """
    if not devices.is_gpu_tuned(device):
        return [0, *range(1, steps), steps]
    return [0, *(step for step in range(4, steps) if step.bit_count() == 1), steps]
