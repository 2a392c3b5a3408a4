"""Allocates a pass budget by margin.

On a robust model most images have no adversarial example, and those that do have high margins after a few steps
towards the right class.
"""

import logging
import math
from dataclasses import dataclass
from functools import partial
from typing import override

import torch
from torch import Tensor, nn

from bench import Attack, Batch, kit
from bench.core.attack import NORMS
from bench.utils.errors import check_range

from ..settings import limit_passes
from ..square import Square
from .ascent import NO_CANDIDATE, Starts
from .state import SearchState
from .steps import INITIAL_RULE, ROUGH_RULE, SMOOTH_RULE, SPARSE_NORMS, SPARSE_RULE, StepRule

logger = logging.getLogger(__name__)

DEFAULT_BUDGET = 440
MAX_CONCENTRATION = 3
"""Without a `budget`, the search ends when the active images have had this many default budgets each, on average."""
EXTENSION_QUERIES = 5000
"""The queries per remaining image that follow the default budget under gradient masking, as in AutoAttack's Square."""
MIN_MASKED_COUNT = 5
"""The budget is extended only if queries outperform the gradient on at least this many images."""
MIN_QUERY_SUCCESS_FRACTION = 0.08
"""The gradient also counts as masked if queries succeed on this fraction of the images that the first ascent leaves."""
INITIAL_STEPS = 10
SWEEP_STEPS = 5
"""The length of the ascents that try every candidate class of every image."""
MAX_SWEEP_FRACTION = 0.4
"""The largest fraction of the remaining budget that those ascents take."""
ROUND_STEPS: dict[StepRule, int] = {SMOOTH_RULE: 16, ROUGH_RULE: 16, SPARSE_RULE: 32}
ROUND_QUERIES = 32
ROUND_FRACTION = 0.25
"""The number of starts in a round, as a fraction of the batch size."""
MIN_ROUND_SIZE = 32
FINAL_STEPS, FINAL_STEP_SCALE = 64, 0.1
"""The length of the ascents that follow the rounds of `ROUGH_RULE`, and the factor on their step size."""
FINAL_FRACTION = 0.03
"""The number of those ascents, as a fraction of the batch size."""
PROBE_SIZE = 32
"""The number of images on which two search methods are compared."""
MIN_IMPROVED_FRACTION = 0.15
"""Rounds include queries until they improve a smaller fraction of their images."""
MIN_ROUGH_FRACTION = 0.5
"""`ROUGH_RULE` is used if it outperforms `SMOOTH_RULE` on more than this fraction of a sample."""
MASKED_FRACTION, SPARSE_MASKED_FRACTION = 1 / 3, 0.9
"""The gradient is masked if queries outperform the initial ascent on more than this fraction of a sample.

The second value is for L1 and L0, where a few queries are competitive with a short ascent on an unmasked gradient.
"""
MAX_QUERY_ROUND_FRACTION, MIN_QUERY_ROUND_FRACTION = 0.5, 0.03
"""Under masking, the fraction of the active images in a round decays from the first to the second over the budget."""


@dataclass(frozen=True)
class Triage(Attack):
    """The strongest attack for its cost: it spends a budget on the images that are nearest to being adversarial.

    Attributes:
        budget: The forward plus backward passes per image, on average over a shard. By default it is at most 440,
            and a random search on the remaining images follows if the gradient is masked.
    """

    threats = NORMS
    in_pieces = True

    budget: int | None = None

    def __post_init__(self) -> None:
        check_range("budget", self.budget, at_least=10)

    @property
    @override
    def default_budget(self) -> int | None:
        return DEFAULT_BUDGET if self.budget is None else None

    @override
    def run(self, model: nn.Module, batch: Batch) -> Tensor:
        total_passes = limit_passes(self.budget or DEFAULT_BUDGET, batch) * len(batch)
        max_mean_passes = MAX_CONCENTRATION * DEFAULT_BUDGET if self.budget is None else math.inf
        state = SearchState(model, batch, total_passes)
        _run_initial_ascent(state)
        active_count = len(state.rank_active_images())
        is_sparse = batch.norm in SPARSE_NORMS
        masked_count, probe_size = _probe_masking(state)
        has_masked_gradients = masked_count > probe_size * (SPARSE_MASKED_FRACTION if is_sparse else MASKED_FRACTION)
        if has_masked_gradients:
            _run_query_rounds(state, total_passes, max_mean_passes)
        else:
            rule = _select_rule(state)
            if rule is SMOOTH_RULE:
                _sweep_classes(state, rule)
            final_count = _count_final_ascents(state) if rule is ROUGH_RULE else 0
            _run_gradient_rounds(state, rule, max_mean_passes, reserved_passes=2 * FINAL_STEPS * final_count)
            _run_final_ascents(state, final_count)
        loses_to_queries = state.query_success_count >= max(MIN_MASKED_COUNT, MIN_QUERY_SUCCESS_FRACTION * active_count)
        fails_probe = has_masked_gradients and masked_count >= MIN_MASKED_COUNT
        if self.budget is None and (fails_probe or (loses_to_queries and not is_sparse)):
            state.remaining_passes += (
                limit_passes(DEFAULT_BUDGET + EXTENSION_QUERIES, batch) * len(batch) - total_passes
            )
            _run_extension(state)
        return state.best_images


def _build_margin_starts(indices: Tensor, images: Tensor, step_scale: float = 1.0) -> Starts:
    """Return starts at `images` that maximize the margin, and not one class's logit."""
    return Starts(indices, images, images.new_full([len(indices)], step_scale), torch.full_like(indices, NO_CANDIDATE))


def _run_initial_ascent(state: SearchState) -> None:
    """Run a short ascent on the margin of every active image."""
    indices = state.rank_active_images()
    if not len(indices):
        return
    step_count = min(INITIAL_STEPS, (state.remaining_passes // len(indices) + 1) // 2)
    if step_count > 1:
        starts = _build_margin_starts(indices, kit.sample_random_start(state.batch[indices]))
        state.run_ascent(starts, step_count, SPARSE_RULE if state.batch.norm in SPARSE_NORMS else INITIAL_RULE)


def _sample_probe(state: SearchState, passes_per_image: int) -> Tensor:
    """Return active images that are evenly spaced in rank, and cost at most an eighth of the remaining budget."""
    indices = state.rank_active_images()
    return indices[:: max(1, len(indices) // PROBE_SIZE)][: state.remaining_passes // (8 * passes_per_image)]


def _probe_masking(state: SearchState) -> tuple[int, int]:
    """Return the number of sampled images on which queries outperform the initial ascent, and the sample's size."""
    indices = _sample_probe(state, ROUND_QUERIES)
    if not len(indices):
        return 0, 0
    improved_fraction = state.run_queries(indices, ROUND_QUERIES, kit.sample_random_start(state.batch[indices]))
    return round(improved_fraction * len(indices)), len(indices)


def _select_rule(state: SearchState) -> StepRule:
    """Return the step rule that reaches the higher losses on a sample, from the same starts."""
    if state.batch.norm in SPARSE_NORMS:
        return SPARSE_RULE
    step_count = ROUND_STEPS[SMOOTH_RULE]
    indices = _sample_probe(state, 4 * step_count)
    if not len(indices):
        return SMOOTH_RULE
    starts = state.sample_starts(indices, torch.ones_like(indices))
    smooth_losses, rough_losses = (state.run_ascent(starts, step_count, rule) for rule in (SMOOTH_RULE, ROUGH_RULE))
    rough_fraction = (rough_losses > smooth_losses + kit.SUCCESS_MARGIN).float().mean()
    return ROUGH_RULE if rough_fraction > MIN_ROUGH_FRACTION else SMOOTH_RULE


def _sweep_classes(state: SearchState, rule: StepRule) -> None:
    """Run a very short ascent towards each candidate class of each active image, the likeliest class first."""
    min_remaining_passes = round((1 - MAX_SWEEP_FRACTION) * state.remaining_passes)
    for arm in range(1, state.arm_classes.shape[1]):
        affordable_count = max(0, state.remaining_passes - min_remaining_passes) // (2 * SWEEP_STEPS)
        indices = state.rank_active_images()[:affordable_count]
        if not len(indices):
            return
        arms = torch.full_like(indices, arm)
        state.run_ascent(state.sample_starts(indices, arms), SWEEP_STEPS, rule, arms)


def _count_available_passes(state: SearchState, max_mean_passes: float, reserved_passes: int = 0) -> int:
    """Return the passes that remain until the budget is spent or the active images have had `max_mean_passes`.

    The result excludes `reserved_passes`.
    """
    pass_counts = state.pass_counts[state.rank_active_images()]
    if not len(pass_counts):
        return 0
    available_passes = min(state.remaining_passes, max_mean_passes * len(pass_counts) - int(pass_counts.sum()))
    return int(max(0, available_passes - reserved_passes))


def _run_gradient_rounds(state: SearchState, rule: StepRule, max_mean_passes: float, reserved_passes: int) -> None:
    """Spend all but `reserved_passes` on rounds of ascents on the most promising arms, with queries while they help.

    On a rough loss, queries keep raising margins slightly and rarely succeed. So under `ROUGH_RULE` they back off
    exponentially: the interval between rounds with queries doubles after each one without a success.
    """
    count_passes = partial(_count_available_passes, state, max_mean_passes, reserved_passes)
    step_count, uses_queries = ROUND_STEPS[rule], True
    round_size = max(MIN_ROUND_SIZE, round(ROUND_FRACTION * len(state.batch)))
    query_interval, rounds_since_queries = 1, 0
    while start_count := min(round_size, count_passes() // (2 * step_count)):
        indices, arms = state.select_arms(start_count)
        state.run_ascent(state.sample_starts(indices, arms), step_count, rule, arms)
        rounds_since_queries += 1
        if not uses_queries or rounds_since_queries < query_interval:
            continue
        indices = indices[state.best_margins[indices] < kit.SUCCESS_MARGIN].unique()[: count_passes() // ROUND_QUERIES]
        if len(indices):
            success_count = state.query_success_count
            uses_queries = state.run_queries(indices, ROUND_QUERIES) >= MIN_IMPROVED_FRACTION
            backs_off = rule is ROUGH_RULE and state.query_success_count == success_count
            query_interval, rounds_since_queries = 2 * query_interval if backs_off else 1, 0


def _count_final_ascents(state: SearchState) -> int:
    """Return the number of final ascents, which cost at most an eighth of the remaining budget."""
    return min(math.ceil(FINAL_FRACTION * len(state.batch)), state.remaining_passes // (8 * 2 * FINAL_STEPS))


def _run_final_ascents(state: SearchState, count: int) -> None:
    """Take short steps from the best iterates of the `count` active images with the highest margins.

    `ROUGH_RULE` finds a local maximum's neighborhood, but its noise and smoothing keep it from converging.
    """
    indices = state.rank_active_images()[:count]
    if len(indices):
        starts = _build_margin_starts(indices, state.best_images[indices], FINAL_STEP_SCALE)
        state.run_ascent(starts, FINAL_STEPS, SMOOTH_RULE)


def _run_query_rounds(state: SearchState, total_passes: int, max_mean_passes: float) -> None:
    """Spend the remaining budget on queries, on ever fewer of the active images with the highest margins."""
    query_count = 3 * ROUND_QUERIES
    while affordable_count := _count_available_passes(state, max_mean_passes) // query_count:
        indices = state.rank_active_images()
        progress = 1 - state.remaining_passes / total_passes
        fraction = MAX_QUERY_ROUND_FRACTION ** (1 - progress) * MIN_QUERY_ROUND_FRACTION**progress
        state.run_queries(indices[: min(affordable_count, math.ceil(fraction * len(indices)))], query_count)


def _run_extension(state: SearchState) -> None:
    """Spend the remaining budget on a long random search on every active image."""
    indices = state.rank_active_images()
    # One pass per image evaluates the result.
    query_count = min(EXTENSION_QUERIES, state.remaining_passes // max(1, len(indices)) - 1)
    if not len(indices) or query_count < 3 * ROUND_QUERIES:
        return
    logger.warning(
        "triage detected gradient masking, so it exceeds its default budget by up to %s queries on each of %s "
        "images. Set budget to limit it.",
        query_count,
        len(indices),
    )
    batch = state.batch[indices]
    if batch.norm in SPARSE_NORMS:
        for _ in range(query_count // ROUND_QUERIES):
            if len(indices := state.rank_active_images()):
                state.run_queries(indices, ROUND_QUERIES)
        return
    images = Square(query_count).run(state.model, batch)
    state.update_best(indices, images, kit.evaluate_margin(state.model, images, batch))
