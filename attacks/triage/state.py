"""The progress of the search on one batch, and the operations that spend its budget."""

import torch
from torch import Tensor, nn

from bench import Batch, kit
from bench.kit import expand_per_image

from .ascent import NO_CANDIDATE, Starts, run_gradient_ascent
from .queries import run_random_search
from .starts import sample_continuations, sample_restarts
from .steps import StepRule

MAX_CANDIDATE_COUNT = 9
"""The number of wrong classes, by decreasing clean logit, that are attacked one by one."""
CONTINUATION_ARM = 0
"""The arm that maximizes the margin from an earlier iterate. Every other arm restarts towards one class."""
EFFORT_EXPONENT = 0.5
"""Arms are ranked by their distance from success, times their number of ascents to this power."""
GAP_OFFSET = 0.1
"""Added to each distance from success, in units of their median, so that one near miss does not take every pass."""
RANK_PENALTY = 0.3
"""An arm with no ascent is assumed to be further from success than its image by this fraction, for each class rank."""
ARM_WEIGHT = 0.5
"""The weight of an arm's own best loss in its distance from success. The image's best margin has the rest."""


class SearchState:
    """The best results so far. An image is active until it is adversarial.

    Each image has several arms, as in a bandit problem: `CONTINUATION_ARM`, and one for each candidate class.

    Attributes:
        remaining_passes: The unspent budget of the whole batch.
        pass_counts: The passes spent on each image.
        best_images: Each image's iterate with the highest margin.
        best_margins: Those margins.
        latest_images: The result of each image's latest gradient ascent.
        arm_classes: N x A. The class that each arm aims at.
        arm_losses: N x A. The highest loss that each arm has reached, which is positive on success.
        arm_efforts: N x A. The number of ascents of each arm.
        query_success_count: The number of images that random search has made adversarial.
    """

    def __init__(self, model: nn.Module, batch: Batch, total_passes: int) -> None:
        self.model, self.batch = model, batch
        self.remaining_passes = total_passes - len(batch)
        self.pass_counts = torch.ones_like(batch.labels)
        self.best_images = batch.clean_images.clone()
        self.latest_images = batch.clean_images.clone()
        self.query_success_count = 0
        logits = kit.predict_in_chunks(model, self.best_images)
        self.best_margins = kit.compute_margin(logits, batch)
        if batch.targets is None:
            wrong_logits = logits.nan_to_num().scatter(1, batch.labels[:, None], -torch.inf)
            classes = wrong_logits.topk(min(MAX_CANDIDATE_COUNT, logits.shape[1] - 1)).indices
        else:
            classes = batch.targets[:, None]
        self.arm_classes = torch.cat([classes[:, :1], classes], 1)
        self.arm_losses = logits.new_full(self.arm_classes.shape, -torch.inf)
        self.arm_efforts = torch.zeros_like(self.arm_losses)

    def rank_active_images(self) -> Tensor:
        """Return the indices of the active images, by decreasing margin."""
        order = self.best_margins.argsort(descending=True, stable=True)
        return order[self.best_margins[order] < kit.SUCCESS_MARGIN]

    def select_arms(self, count: int) -> tuple[Tensor, Tensor]:
        """Return the image indices and the arms of the `count` most promising ascents. An arm may be repeated."""
        indices = self.rank_active_images()
        image_gaps = kit.SUCCESS_MARGIN - self.best_margins[indices, None]
        losses = self.arm_losses[indices]
        prior_gaps = image_gaps * (1 + RANK_PENALTY * torch.arange(losses.shape[1], device=losses.device))
        arm_gaps = (-losses).where(losses.isfinite(), prior_gaps).maximum(image_gaps)
        arm_gaps[:, CONTINUATION_ARM] = image_gaps[:, 0]
        gaps = image_gaps.lerp(arm_gaps, ARM_WEIGHT) + GAP_OFFSET * image_gaps.median()
        repeats = torch.arange(1, 2 + count // len(indices), device=indices.device)
        priorities = gaps[..., None] * (self.arm_efforts[indices][..., None] + repeats) ** EFFORT_EXPONENT
        selected = priorities.flatten().argsort(stable=True)[:count] // len(repeats)
        return indices[selected // gaps.shape[1]], selected % gaps.shape[1]

    def sample_starts(self, indices: Tensor, arms: Tensor) -> Starts:
        """Return a start for each pair of an image in `indices` and one of its `arms`."""
        classes, is_restart = self.arm_classes[indices, arms], arms != CONTINUATION_ARM
        is_from_latest = expand_per_image(torch.rand(len(indices), device=indices.device) < 0.5)
        parents = self.latest_images[indices].where(is_from_latest, self.best_images[indices])
        continuations, step_scales = sample_continuations(self.batch[indices], parents)
        images = sample_restarts(self.batch, indices, classes).where(expand_per_image(is_restart), continuations)
        has_candidate = is_restart & (self.batch.targets is None)
        return Starts(indices, images, step_scales.where(~is_restart, 1), classes.where(has_candidate, NO_CANDIDATE))

    def run_ascent(self, starts: Starts, step_count: int, rule: StepRule, arms: Tensor | None = None) -> Tensor:
        """Run an ascent from each of `starts`, record it under `arms` if they are given, and return its best loss."""
        result = run_gradient_ascent(self.model, self.batch, starts, step_count, rule)
        self._spend_passes(starts.indices, result.pass_counts)
        best_positions = self.update_best(starts.indices, result.images, result.margins)
        self.latest_images[starts.indices[best_positions]] = result.images[best_positions]
        if arms is not None:
            flat_indices = starts.indices * self.arm_losses.shape[1] + arms
            self.arm_losses.view(-1).scatter_reduce_(0, flat_indices, result.losses, "amax")
            self.arm_efforts.view(-1).index_add_(0, flat_indices, torch.ones_like(result.losses))
        return result.losses

    def run_queries(self, indices: Tensor, query_count: int, starts: Tensor | None = None) -> float:
        """Run a gradient-free search for each of `indices`.

        Args:
            indices: The images to attack.
            query_count: The queries per index.
            starts: The starting images, by default the best so far. Evaluating them takes one of the queries.

        Returns:
            The fraction of `indices` whose best margin increased.
        """
        self._spend_passes(indices, torch.full_like(indices, query_count))
        batch = self.batch[indices]
        if starts is None:
            starts, margins = self.best_images[indices], self.best_margins[indices]
        else:
            margins, query_count = kit.evaluate_margin(self.model, starts, batch), query_count - 1
        images, margins = run_random_search(self.model, batch, starts, margins, query_count)
        improved_fraction = (margins > self.best_margins[indices] + kit.SUCCESS_MARGIN).float().mean()
        active_count = len(self.rank_active_images())
        self.update_best(indices, images, margins)
        self.query_success_count += active_count - len(self.rank_active_images())
        return float(improved_fraction)

    def update_best(self, indices: Tensor, images: Tensor, margins: Tensor) -> Tensor:
        """Store improved results. `indices` may repeat an image: return the position of each image's best result."""
        order = margins.argsort(descending=True, stable=True)
        order = order[indices[order].argsort(stable=True)]
        best_positions = order[indices[order].diff(prepend=indices.new_full([1], -1)) > 0]
        improved_positions = best_positions[margins[best_positions] > self.best_margins[indices[best_positions]]]
        self.best_images[indices[improved_positions]] = images[improved_positions]
        self.best_margins[indices[improved_positions]] = margins[improved_positions]
        return best_positions

    def _spend_passes(self, indices: Tensor, pass_counts: Tensor) -> None:
        self.pass_counts.index_add_(0, indices, pass_counts)
        self.remaining_passes -= int(pass_counts.sum())
