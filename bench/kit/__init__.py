"""Building blocks for attacks, training recipes and plugins: losses, norms, chunked passes and the PGD loop."""

from bench.kit.batching import compute_loss_gradient, evaluate_margin, predict_in_chunks
from bench.kit.layers import read_layers
from bench.kit.losses import SUCCESS_MARGIN, Loss, compute_attack_loss, compute_margin
from bench.kit.norms import (
    OVERSHOOT,
    compute_distance,
    compute_step_direction,
    expand_per_image,
    maximize_linear,
    project,
    sample_random_corner,
    sample_random_start,
    take_ascent_step,
)
from bench.kit.pgd import run_pgd
from bench.kit.sparse import compute_sparse_direction, project_l0, project_l1

__all__ = [
    "OVERSHOOT",
    "SUCCESS_MARGIN",
    "Loss",
    "compute_attack_loss",
    "compute_distance",
    "compute_loss_gradient",
    "compute_margin",
    "compute_sparse_direction",
    "compute_step_direction",
    "evaluate_margin",
    "expand_per_image",
    "maximize_linear",
    "predict_in_chunks",
    "project",
    "project_l0",
    "project_l1",
    "read_layers",
    "run_pgd",
    "sample_random_corner",
    "sample_random_start",
    "take_ascent_step",
]
