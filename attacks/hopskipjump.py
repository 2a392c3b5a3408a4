"""HopSkipJump (Chen, Jordan and Wainwright, 2020, arXiv 1904.02144): a decision-based minimum-distance attack."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import override

import torch
from torch import Tensor, nn

from bench import Attack, Batch, FitContext, kit
from bench.utils.errors import check_range

from .settings import limit_passes

START_IMAGE_COUNT = 300
BISECTION_STEPS = 12
BACKTRACKING_STEPS = 4
PROBE_RADIUS = 0.05
"""The L2 length of a random probe, as a fraction of the image's distance."""
NORMAL_MOMENTUM = 0.5
"""The weight of the previous estimate of the boundary's normal in the next one."""
MIN_QUERY_BATCH_SIZE = 128
"""A smaller batch evaluates several probes per image in one call."""


@dataclass(frozen=True)
class HopSkipJump(Attack):
    """Follows the decision boundary toward the clean image, using only the target's decisions.

    Attributes:
        queries: The query budget per image.
        probes: The queries for the first estimate of the boundary's normal. Iteration t uses sqrt(t) times as many.
    """

    family = "query"
    access = "decisions"
    threats = ("l2", "linf")
    minimises = True
    in_pieces = True

    queries: int = 10_000
    probes: int = 30

    def __post_init__(self) -> None:
        check_range("queries", self.queries, at_least=50)
        check_range("probes", self.probes, at_least=2)

    @override
    def fit(self, model: nn.Module, context: FitContext) -> Mapping[str, Tensor]:
        """Classify some training images, so that each search can start from one that already meets its goal."""
        dataset = context.dataset
        has_train = not (dataset.is_custom and dataset.find) or dataset.find("train") is not None
        start = dataset.load("train" if has_train else "test").first(START_IMAGE_COUNT).to(context.device)
        images, _ = start.take(slice(None))
        decisions = kit.predict_in_chunks(model, images).argmax(1)
        return {"pixels": start.pixels[:], "decisions": decisions}

    @override
    def run(self, model: nn.Module, batch: Batch) -> Tensor:
        result = batch.clean_images.clone()
        start_images, decisions = batch.fitted_state["pixels"] / 255, batch.fitted_state["decisions"]
        if batch.targets is None:
            is_valid_start = decisions != batch.labels[:, None]
        else:
            is_valid_start = decisions == batch.targets[:, None]
        start_distances = torch.cdist(result.flatten(1), start_images.flatten(1))
        start_indices = start_distances.where(is_valid_start, torch.inf).argmin(1)
        is_active = is_valid_start.any(1) & ~_is_adversarial(model, result, batch)
        if is_active.any():
            remaining_queries = limit_passes(self.queries, batch) - 1
            result[is_active] = self._search_boundary(
                model, batch[is_active], start_images[start_indices[is_active]], remaining_queries
            )
        return result

    def _search_boundary(self, model: nn.Module, batch: Batch, start_images: Tensor, remaining_queries: int) -> Tensor:
        best_images = images = _bisect_to_boundary(model, batch, start_images)
        remaining_queries -= BISECTION_STEPS + 1  # One query is reserved for the overshoot at the end.
        normal, iteration = torch.zeros_like(images), 1
        while True:
            remaining_queries -= BACKTRACKING_STEPS + BISECTION_STEPS
            probe_count = min(round(self.probes * math.sqrt(iteration)), remaining_queries)
            if probe_count < 2:
                break
            normal = NORMAL_MOMENTUM * normal + _estimate_normal(model, batch, images, probe_count)
            step_size = _compute_distances(images, batch) / math.sqrt(iteration)
            images = _backtrack_step(model, batch, images, step_size * kit.compute_step_direction(normal, batch.norm))
            images = _bisect_to_boundary(model, batch, images)
            is_nearer = _compute_distances(images, batch) < _compute_distances(best_images, batch)
            best_images = images.where(is_nearer, best_images)
            remaining_queries -= probe_count
            iteration += 1
        overshot_images = batch.clean_images.lerp(best_images, kit.OVERSHOOT).clamp(0, 1)
        return overshot_images.where(kit.expand_per_image(_is_adversarial(model, overshot_images, batch)), best_images)


def _is_adversarial(model: nn.Module, images: Tensor, batch: Batch) -> Tensor:
    return kit.evaluate_margin(model, images, batch) > 0


def _compute_distances(images: Tensor, batch: Batch) -> Tensor:
    """Return the distances from the clean images under `batch.norm`, with shape N x 1 x 1 x 1."""
    return kit.expand_per_image(kit.compute_distance(images, batch.clean_images, batch.norm))


def _bisect_to_boundary(model: nn.Module, batch: Batch, images: Tensor) -> Tensor:
    """Move adversarial `images` toward the clean images, as far as they remain adversarial."""
    perturbation, distances = images - batch.clean_images, _compute_distances(images, batch)
    fraction = torch.ones_like(distances)
    for step in range(1, BISECTION_STEPS + 1):
        next_fraction = fraction - 0.5**step
        if batch.norm == "l2":
            candidates = batch.clean_images + perturbation * next_fraction
        else:
            candidates = batch.clean_images + perturbation.clamp(-next_fraction * distances, next_fraction * distances)
        is_adversarial = kit.expand_per_image(_is_adversarial(model, candidates, batch))
        fraction, images = next_fraction.where(is_adversarial, fraction), candidates.where(is_adversarial, images)
    return images


def _estimate_normal(model: nn.Module, batch: Batch, images: Tensor, probe_count: int) -> Tensor:
    """Return the boundary's unit normal at `images`: the covariance of random offsets with their success."""
    distances = kit.expand_per_image(kit.compute_distance(images, batch.clean_images, "l2"))
    offset_std = PROBE_RADIUS * distances / math.sqrt(images[0].numel())
    offset_sum, adversarial_offset_sum = torch.zeros_like(images), torch.zeros_like(images)
    adversarial_count = torch.zeros_like(offset_std)
    for chunk in torch.arange(probe_count).split(max(1, MIN_QUERY_BATCH_SIZE // len(batch))):
        probes = torch.rand(len(chunk), *images.shape, device=images.device).sub_(0.5).mul_(offset_std * 12**0.5)
        probes = probes.add_(images).clamp_(0, 1)
        targets = None if batch.targets is None else batch.targets.repeat(len(chunk))
        probe_batch = Batch(None, batch.labels.repeat(len(chunk)), targets)
        is_adversarial = _is_adversarial(model, probes.flatten(0, 1), probe_batch).view(len(chunk), -1, 1, 1, 1)
        offsets = probes.sub_(images)
        offset_sum += offsets.sum(0)
        adversarial_offset_sum += (offsets * is_adversarial).sum(0)
        adversarial_count += is_adversarial.sum(0)
    return kit.compute_step_direction(adversarial_offset_sum - offset_sum * adversarial_count / probe_count, "l2")


def _backtrack_step(model: nn.Module, batch: Batch, images: Tensor, step: Tensor) -> Tensor:
    """Return the first adversarial one of `images + step`, `images + step / 2` and so on, or else `images`."""
    result, indices = images.clone(), torch.arange(len(batch), device=images.device)
    for halving_count in range(BACKTRACKING_STEPS):
        candidates = (images[indices] + step[indices] / 2**halving_count).clamp(0, 1)
        is_adversarial = _is_adversarial(model, candidates, batch[indices])
        result[indices[is_adversarial]] = candidates[is_adversarial]
        indices = indices[~is_adversarial]
        if not len(indices):
            break
    return result
