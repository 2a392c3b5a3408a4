"""`--max-passes`: stops an attack at the limit, and keeps the adversarial images among its queries."""

import torch
from torch import Tensor

from bench import kit
from bench.core.attack import Batch
from bench.evaluation.scoring import is_in_range, is_within_epsilon
from bench.kit.batching import Model

CANDIDATE_COUNT = 3
"""A query does not identify its clean image, so it is scored against this many nearest clean images."""


class QueryBudgetExceeded(BaseException):
    """The attack exceeded its pass limit. This is not an `Exception`, which the attack might catch."""


class QueryBudget:
    """Wraps a model to limit its passes, and tracks the best query for each image.

    Attributes:
        model: The wrapped model.
        batch: The batch under attack.
        remaining_passes: The number of forward and backward passes that remain, in images.
        minimizes: Whether the attack minimizes distance, so that queries beyond eps count.
        best_distances: For each image, the distance of its nearest adversarial query: infinity if there is none,
            and zero for a generated one. For a bounded attack on a randomized target, the lowest negated margin.
        best_images: The images to score if the attack is stopped. Without an adversarial query, an entry is the clean
            image or, under the unrestricted threat model, the latest query (NaN before the first).
    """

    def __init__(self, model: Model, batch: Batch, total_passes: int, minimizes: bool) -> None:
        """Allow `total_passes` through `model` for the whole of `batch`."""
        self.model = model
        self.batch = batch
        self.remaining_passes = total_passes
        self.minimizes = minimizes
        self.best_distances = torch.full([len(batch)], torch.inf, device=batch.labels.device)
        if batch.is_unrestricted:
            self.best_images = self.best_distances.new_full((len(batch), *batch.dataset.shape), torch.nan)
        else:
            self.best_images = batch.clean_images.clone()

    def __call__(self, images: Tensor) -> Tensor:
        """Return the logits of `images`.

        Raises:
            QueryBudgetExceeded: If `images` exceeds the remaining passes. The backward pass raises it too.
        """
        self._consume_passes(images)
        logits = self.model(images)
        if images.shape[1:] == self.best_images.shape[1:]:
            update_best = self._update_best_generated if self.batch.is_unrestricted else self._update_best_perturbed
            with torch.autocast(images.device.type, enabled=False):
                update_best(images.detach().float(), logits.detach().float())
        if logits.requires_grad:
            logits.register_hook(self._consume_passes)
        return logits

    def _consume_passes(self, tensor: Tensor) -> None:
        """Deduct one pass for each row of `tensor`."""
        if len(tensor) > self.remaining_passes:
            raise QueryBudgetExceeded
        self.remaining_passes -= len(tensor)

    def _update_best_generated(self, images: Tensor, logits: Tensor) -> None:
        if len(images) != len(self.batch):  # Only a query of the whole batch identifies the label of each image.
            return
        self.best_images = images.where(kit.expand_per_image(self.best_distances.isinf()), self.best_images)
        self.best_distances.masked_fill_(kit.compute_margin(logits, self.batch) >= kit.SUCCESS_MARGIN, 0)

    def _update_best_perturbed(self, images: Tensor, logits: Tensor) -> None:
        batch = self.batch
        # Pair each query with its nearest clean images, whose indices in the batch are `indices`.
        candidate_count = 1 if self.minimizes else min(CANDIDATE_COUNT, len(batch))
        pairwise_distances = torch.cdist(images.flatten(1), batch.clean_images.flatten(1))
        indices = pairwise_distances.topk(candidate_count, largest=False).indices.flatten()
        query_indices = torch.arange(len(images), device=indices.device).repeat_interleave(candidate_count)

        goals = Batch(None, batch.labels[indices], None if batch.targets is None else batch.targets[indices])
        margins = kit.compute_margin(logits[query_indices], goals)
        # The nearest adversarial query fools a randomized target on only half of its passes.
        ranks_by_margin = batch.required_margin > 0 and not self.minimizes
        is_candidate = margins.isfinite() if ranks_by_margin else margins >= kit.SUCCESS_MARGIN + batch.required_margin
        indices, images = indices[is_candidate], images[query_indices[is_candidate]]
        distances = kit.compute_distance(images, batch.clean_images[indices], batch.norm)
        is_valid = is_in_range(images)
        if not self.minimizes:
            is_valid &= is_within_epsilon(distances, batch.epsilon)
        if ranks_by_margin:
            distances = -margins[is_candidate]

        self.best_distances.scatter_reduce_(0, indices[is_valid], distances[is_valid], "amin")
        is_best = is_valid & (distances == self.best_distances[indices])
        # A loop, because two queries may tie, and an indexed assignment with duplicate indices is nondeterministic.
        for index, image in zip(indices[is_best].tolist(), images[is_best], strict=True):
            self.best_images[index] = image
