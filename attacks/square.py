"""The Square attack (Andriushchenko et al., 2020, arXiv 1912.00049): random search on scores, with no gradient."""

from dataclasses import dataclass
from typing import override

import torch
from torch import Tensor, nn

from bench import Attack, Batch, kit
from bench.kit.batching import Model
from bench.utils.errors import check_range

HALVING_MILESTONES = (0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)
"""The fractions of the query budget after which the square's area halves."""
SYNC_INTERVAL = 10
"""The queries between two removals of adversarial images from the batch."""


@dataclass(frozen=True)
class Square(Attack):
    """Random search over squares of the image, which needs scores and no gradient.

    Attributes:
        queries: The maximum number of queries per image.
        area: The initial area of a square, as a fraction of the image.
    """

    family = "query"
    access = "scores"
    threats = ("linf",)
    in_pieces = True

    queries: int = 5000
    area: float = 0.8

    def __post_init__(self) -> None:
        check_range("queries", self.queries, at_least=2)
        check_range("area", self.area, above=0, at_most=1)

    @override
    def run(self, model: nn.Module, batch: Batch) -> Tensor:
        result = batch.clean_images.clone()
        indices = (kit.evaluate_margin(model, result, batch) < kit.SUCCESS_MARGIN).nonzero()[:, 0]
        if not len(indices):
            return result
        batch = batch[indices]
        vertical_stripes = torch.randn_like(batch.clean_images[:, :, :1]).sign()
        images = kit.project(batch.clean_images + batch.epsilon * vertical_stripes, batch)
        margins = kit.evaluate_margin(model, images, batch)
        progress = torch.arange(self.queries - 2, device=indices.device) / self.queries
        side_schedule = (self.area / 2 ** torch.bucketize(progress, progress.new_tensor(HALVING_MILESTONES))).sqrt()
        for side_fractions in side_schedule.split(SYNC_INTERVAL):
            keep_mask = margins < kit.SUCCESS_MARGIN
            if not keep_mask.all():
                result[indices] = images
                indices, batch = indices[keep_mask], batch[keep_mask]
                images, margins = images[keep_mask], margins[keep_mask]
            if not len(indices):
                break
            images, margins = search_squares(
                model, batch, images, margins, side_fractions[:, None].expand(-1, len(indices))
            )
        result[indices] = images
        return result


def _mask_interval(coordinates: Tensor, lengths: Tensor, samples: Tensor) -> Tensor:
    """Return the masks of intervals of `lengths` within `coordinates`, placed by `samples` from [0, 1)."""
    offsets = (samples * (len(coordinates) - lengths + 1)).floor()
    return (coordinates >= offsets) & (coordinates < offsets + lengths)


def search_squares(
    model: Model, batch: Batch, images: Tensor, margins: Tensor, side_fractions: Tensor
) -> tuple[Tensor, Tensor]:
    """Increase the margins of `images` by random search.

    A query sets one square of the perturbation to a random color, which is accepted unless the margin decreases.

    Args:
        model: The target.
        batch: The N clean images and their threat model.
        images: The starting images.
        margins: Their margins.
        side_fractions: Q x N. For each of Q queries, the square's side in each image, as a fraction of its shorter one.

    Returns:
        The best images and their margins.
    """
    image_count, channel_count, height, width = images.shape
    rows, columns = torch.arange(height, device=images.device), torch.arange(width, device=images.device)
    upper_bound = (batch.clean_images + batch.epsilon).clamp_(0, 1)
    lower_bound = (batch.clean_images - batch.epsilon).clamp_(0, 1)
    for sides in (min(height, width) * side_fractions).round().clamp(min=1)[:, :, None]:
        row_samples, column_samples = torch.rand(2, image_count, 1, device=images.device)
        # The masks are floating-point because `lerp` is faster than `where`.
        row_mask = _mask_interval(rows, sides, row_samples).to(images)
        column_mask = _mask_interval(columns, sides, column_samples).to(images)
        square_mask = (row_mask[:, :, None] * column_mask[:, None])[:, None]
        signs = torch.randn_like(images[:, :, :1, :1]).sign()
        if batch.norm == "linf":
            changes = lower_bound.lerp(upper_bound, signs.relu()).sub_(images).mul_(square_mask).abs_()
            is_unchanged = kit.expand_per_image(changes.flatten(1).amax(1) < 1e-6)
            signs = signs.where(~is_unchanged, -signs)
            candidates = images.lerp(lower_bound.lerp(upper_bound, signs.relu()), square_mask)
        else:  # The square's L2 norm is eps / 3.
            amplitudes = batch.epsilon / (3 * kit.expand_per_image(sides[:, 0]) * channel_count**0.5)
            candidates = kit.project(images + amplitudes * signs * square_mask, batch)
        candidate_margins = kit.evaluate_margin(model, candidates, batch)
        images = images.lerp(candidates, kit.expand_per_image(candidate_margins >= margins).to(images))
        margins = candidate_margins.fmax(margins)
    return images, margins
