"""A minimum-norm attack that divides a budget of passes among short searches.

The radius follows DDN (Rony et al., 2019, arXiv 1811.09600) and FMN (Pintor et al., 2021, arXiv 2102.12827).
The preconditioned projection follows PDPGD (Matyasko and Chau, 2021, arXiv 2106.01538).
"""

from dataclasses import dataclass
from itertools import cycle, islice
from typing import override

import torch
from torch import Tensor, nn

from bench import Attack, Batch, kit
from bench.core.attack import NORMS
from bench.utils.errors import check_range

from ..settings import limit_passes
from .geometry import GEOMETRIES
from .search import SearchResult, SearchSettings, run_search, select_nearest

DEFAULT_PASSES = 1000
PASSES_PER_SEARCH_STEP = 22
"""A search has one step for this many passes of the budget, so the budget covers eleven searches of every image."""
MIN_SEARCH_STEPS = 30
CLASS_SEARCH_FRACTION = 0.4
"""The maximum fraction of the budget for searches towards other classes."""
MIN_CLASS_SEARCHES = 2
MAX_CLASS_SEARCHES = 8
MAX_CLASS_DISTANCE_RATIO = 1.25
"""An image tries one more class if the previous one was within this factor of its best distance."""
RESTARTS = (
    SearchSettings(),
    SearchSettings(step_scale=2.5, reset_fraction=0.2, ranks_by_gradient=True),
    SearchSettings(step_scale=0.4, rate_scale=0.7),
)
"""The searches from the best image so far, in a cycle."""
MAX_RESTARTS = 9
TOLERANCE = 0.002
"""An image has converged when one cycle of `RESTARTS` has reduced its distance by less than this fraction."""
REFINEMENT = SearchSettings(step_scale=0.2, rate_scale=0.1, expands=False, ranks_by_gradient=True)


@dataclass(frozen=True)
class MinNorm(Attack):
    """The nearest adversarial image under linf, l2, l1 or l0, for a budget of passes.

    Attributes:
        passes: The maximum mean number of forward plus backward passes per image. The default is `--max-passes`, or
            else `DEFAULT_PASSES`.
    """

    threats = NORMS
    minimises = True
    in_pieces = True

    passes: int | None = None

    def __post_init__(self) -> None:
        check_range("passes", self.passes, at_least=2)

    @override
    def run(self, model: nn.Module, batch: Batch) -> Tensor:
        passes = limit_passes(self.passes or batch.max_passes or DEFAULT_PASSES, batch)
        logits, result = kit.predict_in_chunks(model, batch.clean_images), batch.clean_images.clone()
        indices = (~(kit.compute_margin(logits, batch) >= kit.SUCCESS_MARGIN)).nonzero()[:, 0]
        if len(indices) > 0:
            result[indices] = _Scheduler(model, batch[indices], passes - 1).run(logits[indices])
        return result


class _Scheduler:
    """Runs searches on the images that still improve, within the budget of the whole batch.

    Attributes:
        model: The target.
        batch: The images that do not meet the goal yet.
        remaining_steps: The remaining budget, in steps of one image.
        search_steps: The length of a search.
        best: The nearest adversarial images so far.
    """

    def __init__(self, model: nn.Module, batch: Batch, passes: int) -> None:
        self.model, self.batch = model, batch
        self.remaining_steps = passes // 2 * len(batch)
        self.search_steps = max(MIN_SEARCH_STEPS, passes // PASSES_PER_SEARCH_STEP)
        distances = batch.clean_images.new_full([len(batch)], torch.inf)
        self.best = SearchResult(batch.clean_images.clone(), distances, batch.labels.clone())

    def run(self, clean_logits: Tensor) -> Tensor:
        """Return the nearest adversarial images, or the clean image where none is found."""
        image_count, total_steps = len(self.batch), self.remaining_steps
        indices = torch.arange(image_count, device=clean_logits.device)
        if total_steps < 2 * self.search_steps * image_count:
            self._search(indices, total_steps // image_count, SearchSettings())
            return self.best.images
        self._search(indices, self.search_steps, SearchSettings())
        refinement_steps = self.search_steps // 2
        self.remaining_steps -= refinement_steps * image_count
        if self.batch.targets is None:
            self._search_other_classes(clean_logits, min(self.remaining_steps, CLASS_SEARCH_FRACTION * total_steps))
        self._restart_until_converged()
        self._search(self._select_improvable(self.best.distances.isfinite()), refinement_steps, REFINEMENT)
        return self.best.images

    def _search_other_classes(self, clean_logits: Tensor, max_steps: float) -> None:
        """Search from the clean images towards the classes not yet reached, in the order of `clean_logits`."""
        reached_classes = torch.stack([self.batch.labels, self.best.classes], 1)
        ranking = clean_logits.scatter(1, reached_classes, -torch.inf).argsort(dim=1, descending=True)
        indices = self._select_improvable(torch.ones_like(self.batch.labels, dtype=torch.bool))
        steps = self.search_steps * 3 // 4
        for rank in range(min(MAX_CLASS_SEARCHES, ranking.shape[1] - 2)):
            indices = indices[: int(max_steps // steps)]
            max_steps -= steps * len(indices)
            distances = self._search(indices, steps, SearchSettings(reset_fraction=1), ranking[indices, rank])
            ratios, order = (distances / self.best.distances[indices]).nan_to_num(1).sort()
            indices = indices[order[ratios < MAX_CLASS_DISTANCE_RATIO] if rank + 1 >= MIN_CLASS_SEARCHES else order]

    def _restart_until_converged(self) -> None:
        """Search from the best images. If the budget is short, the images that improved most take precedence."""
        history = [torch.full_like(self.best.distances, torch.inf)] * len(RESTARTS)
        for settings in islice(cycle(RESTARTS), MAX_RESTARTS):
            gains = (1 - self.best.distances / history[-len(RESTARTS)]).nan_to_num(2)  # NaN if there is no success.
            indices = self._select_improvable(gains > TOLERANCE)
            history.append(self.best.distances.clone())
            steps = min(self.search_steps, max(MIN_SEARCH_STEPS, self.remaining_steps // max(1, len(indices))))
            order = gains[indices].argsort(descending=True, stable=True)
            self._search(indices[order[: self.remaining_steps // steps]], steps, settings)

    def _select_improvable(self, mask: Tensor) -> Tensor:
        """Return the indices in `mask` of the images whose distance is above the smallest possible one."""
        return (mask & (self.best.distances > GEOMETRIES[self.batch.norm].min_distance)).nonzero()[:, 0]

    def _search(
        self, indices: Tensor, steps: int, settings: SearchSettings, candidate_classes: Tensor | None = None
    ) -> Tensor:
        """Run one search on the images at `indices`, update `best`, and return the distances of that search."""
        start = SearchResult(*(values[indices] for values in self.best))
        if len(indices) == 0:
            return start.distances
        self.remaining_steps -= steps * len(indices)
        result = run_search(self.model, self.batch[indices], start, steps, settings, candidate_classes)
        for values, nearest_values in zip(self.best, select_nearest(start, result), strict=True):
            values[indices] = nearest_values
        return result.distances
