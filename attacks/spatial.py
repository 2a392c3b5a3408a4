"""Rotations and translations (Engstrom et al., 2019, arXiv 1712.02779): a threat model, and its grid search."""

import math
import random
from dataclasses import dataclass
from itertools import product
from typing import override

import torch
from torch import Tensor, nn
from torch.nn.functional import grid_sample

from bench import Attack, Batch, ThreatModel, kit
from bench.utils.errors import check_range

from .settings import limit_passes

DEGREES_PER_PIXEL = 10
"""The distance of a shift by one pixel. At eps 30 it gives the paper's limits: 30 degrees and 3 pixels."""
MAX_DEGREES = 60
MAX_SHIFT = MAX_DEGREES // DEGREES_PER_PIXEL
MATCH_TOLERANCE = 1e-4
"""The largest difference in a pixel between two computations of one transform."""


def _rotate_images(images: Tensor, degrees: int, padding: int) -> Tensor:
    """Rotate `images` counterclockwise, with bilinear interpolation, onto a canvas with `padding` on each side."""
    height, width = images.shape[2:]
    rows = torch.arange(-padding, height + padding, device=images.device)[:, None] - (height - 1) / 2
    columns = torch.arange(-padding, width + padding, device=images.device) - (width - 1) / 2
    cosine, sine = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    grid = torch.stack([(cosine * columns - sine * rows) * 2 / width, (sine * columns + cosine * rows) * 2 / height], 2)
    return grid_sample(images, grid.expand(len(images), -1, -1, -1), align_corners=False).clamp(0, 1)


def transform_images(images: Tensor, degrees: int, down: int, right: int) -> Tensor:
    """Rotate `images` counterclockwise by `degrees`, then shift them by whole pixels. Uncovered pixels are black."""
    padding, (height, width) = max(abs(down), abs(right)), images.shape[2:]
    return _rotate_images(images, degrees, padding).narrow(2, padding - down, height).narrow(3, padding - right, width)


def compute_spatial_distance(images: Tensor, clean_images: Tensor) -> Tensor:
    """Return the size of the smallest transform that maps each clean image to its image, or infinity if none does.

    The size is the larger of the angle and `DEGREES_PER_PIXEL` times the shift along either axis.
    """
    height, width = images.shape[2:]
    offsets = torch.arange(-MAX_SHIFT, MAX_SHIFT + 1, device=images.device).abs()
    shift_distances = DEGREES_PER_PIXEL * offsets[:, None].maximum(offsets).to(images)
    distances = images.new_full([len(images)], torch.inf)
    probe_rows = images.diff(dim=3).abs().sum((1, 3)).argmax(1)
    for degrees in sorted(range(-MAX_DEGREES, MAX_DEGREES + 1), key=abs):
        indices = (distances > abs(degrees)).nonzero()[:, 0]
        if len(indices) == 0:
            break
        canvas = _rotate_images(clean_images[indices], degrees, MAX_SHIFT)
        windows = canvas.unfold(2, height, 1).unfold(3, width, 1)  # Image, channel, two shifts, row, column.
        # One row of each image rejects nearly all shifts, at a fraction of the cost of the whole image.
        rows, expected = probe_rows[indices], images[indices]
        positions = torch.arange(len(indices), device=images.device)
        errors = windows[positions, :, :, :, rows] - expected[positions, :, None, None, rows]
        positions, tops, lefts = (errors.abs_().amax((1, 4)) <= MATCH_TOLERANCE).nonzero().T
        is_match = (windows[positions, :, tops, lefts] - expected[positions]).abs().amax((1, 2, 3)) <= MATCH_TOLERANCE
        sizes = shift_distances[tops, lefts].clamp(min=abs(degrees))
        distances.scatter_reduce_(0, indices[positions[is_match]], sizes[is_match], "amin")
    return distances


SPATIAL = ThreatModel("spatial", compute_spatial_distance, eps=30, max_eps=MAX_DEGREES)
"""A rotation by at most eps whole degrees, then a shift by at most eps / 10 whole pixels along each axis."""


@dataclass(frozen=True)
class Spatial(Attack):
    """Tries every rotation and translation within eps, in random order, until an image is adversarial.

    Attributes:
        queries: The maximum number of transforms for each image. The default is all, which gives the exact rate.
    """

    access = "scores"
    threats = (SPATIAL,)
    in_pieces = True

    queries: int | None = None

    def __post_init__(self) -> None:
        check_range("queries", self.queries, at_least=1)

    @override
    def run(self, model: nn.Module, batch: Batch) -> Tensor:
        max_degrees, max_shift = int(batch.epsilon), int(batch.epsilon // DEGREES_PER_PIXEL)
        shifts = range(-max_shift, max_shift + 1)
        transforms = list(product(range(-max_degrees, max_degrees + 1), shifts, shifts))
        random.shuffle(transforms)
        result = batch.clean_images.clone()
        best_margins = kit.evaluate_margin(model, result, batch)
        for transform in transforms[: limit_passes(1 + (self.queries or len(transforms)), batch) - 1]:
            indices = (best_margins < kit.SUCCESS_MARGIN).nonzero()[:, 0]
            if len(indices) == 0:
                break
            candidates = transform_images(batch.clean_images[indices], *transform)
            margins = kit.evaluate_margin(model, candidates, batch[indices])
            is_better = margins > best_margins[indices]
            result[indices[is_better]], best_margins[indices[is_better]] = candidates[is_better], margins[is_better]
        return result
