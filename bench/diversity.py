"""Metrics of the diversity of a run's images, their similarity to real images, and copying of training images."""

from typing import NamedTuple

import torch
from torch import Tensor

from bench.core.dataset import Split
from bench.storage.records import Diversity

SAMPLE_COUNT = 1000
"""The number of images measured, from the start of a run. It is fixed because every metric depends on it."""
COVERAGE_NEIGHBOR_COUNT = 5
DUPLICATE_QUANTILE = 0.01
"""The quantile of real images' nearest-neighbor distances that is the near-duplicate threshold."""
TRAINING_CHUNK_SIZE = 1000


class Reference(NamedTuple):
    """Statistics of the real test images at `get_reference_indices`.

    Attributes:
        features: The judge's features of each image.
        training_distances: Each image's l2 distance to the nearest training image.
    """

    features: Tensor
    training_distances: Tensor


def compute_diversity(
    images: Tensor, features: Tensor, is_valid: Tensor, real: Reference, training: Split | None
) -> Diversity:
    """Compute every diversity metric.

    Args:
        images: The run's first `SAMPLE_COUNT` images.
        features: The judge's features of `images`.
        is_valid: A CPU mask of the valid successes among `images`.
        real: The judge's reference statistics.
        training: The training split, or None to omit the two metrics that need it.
    """
    training_distance = training_copies = None
    if training is not None:
        distances, mirrored_distances = compute_mirrored_training_distances(images, training)
        training_distance = float(distances.median())
        threshold = _compute_threshold(real.training_distances.cpu())
        training_copies = _compute_percentage(distances.minimum(mirrored_distances).cpu() <= threshold)
    features, real_features = features.cpu(), real.features.cpu()
    return Diversity(
        frechet_distance=compute_frechet_distance(features, real_features),
        coverage=compute_coverage(features, real_features),
        near_duplicates=compute_near_duplicate_rate(features, real_features),
        training_distance=training_distance,
        training_copies=training_copies,
        distinct_valid_rate=compute_distinct_valid_rate(features, is_valid, real_features),
    )


def get_reference_indices(test_size: int) -> slice:
    """Return the indices of the reference images in a test split of `test_size` images.

    They are evenly spaced and exclude the first `SAMPLE_COUNT` images, on which a bounded attack is measured.
    """
    stride = (test_size - SAMPLE_COUNT) // SAMPLE_COUNT
    return slice(SAMPLE_COUNT, SAMPLE_COUNT + stride * SAMPLE_COUNT, stride)


def _compute_percentage(mask: Tensor) -> float:
    return 100 * float(mask.double().mean())


def _compute_pairwise_distances(first: Tensor, second: Tensor) -> Tensor:
    return torch.cdist(first.double(), second.double())


def _compute_neighbor_distances(features: Tensor, rank: int) -> Tensor:
    """Return each row's distance to its `rank`-th nearest neighbor among the other rows."""
    return _compute_pairwise_distances(features, features).kthvalue(rank + 1).values


def _compute_covariance_factor(features: Tensor) -> Tensor:
    """Return the triangular `R` for which `R.T @ R` is the covariance of `features`."""
    centered = features.double() - features.double().mean(0)
    factor: Tensor = torch.linalg.qr(centered / (len(centered) - 1) ** 0.5, mode="r").R
    return factor


def compute_frechet_distance(features: Tensor, real_features: Tensor) -> float:
    """Return the squared distance between two fitted Gaussians, in percent of the total variance of `real_features`."""
    factor, real_factor = _compute_covariance_factor(features), _compute_covariance_factor(real_features)
    cross_trace = torch.linalg.svdvals(factor @ real_factor.T).sum()  # The trace of sqrt(covariance @ real_covariance).
    real_variance = real_factor.square().sum()
    mean_term = (features.mean(0) - real_features.mean(0)).square().sum()
    squared_distance = mean_term + factor.square().sum() + real_variance - 2 * cross_trace
    return 100 * max(0, float(squared_distance / real_variance))


def compute_coverage(features: Tensor, real_features: Tensor) -> float:
    """Return the percentage of real images that are covered (Naeem et al., 2020).

    A real image is covered if a row of `features` is closer to it than its fifth nearest real neighbor.
    """
    radii = _compute_neighbor_distances(real_features, COVERAGE_NEIGHBOR_COUNT)
    return _compute_percentage(_compute_pairwise_distances(real_features, features).amin(1) < radii)


def compute_near_duplicate_rate(features: Tensor, real_features: Tensor) -> float:
    """Return the percentage of `features` with a neighbor as close as only 1% of `real_features` have."""
    return _compute_percentage(_is_near_duplicate(_compute_neighbor_distances(features, 1), real_features))


def compute_distinct_valid_rate(features: Tensor, is_valid: Tensor, real_features: Tensor) -> float:
    """Return the percentage of images that are valid and not a near-duplicate of an earlier counted image.

    Args:
        features: The judge's features, one row per image, in the order of the run.
        is_valid: A mask of the valid successes. An invalid image is not counted and excludes no other image.
        real_features: The features of the real reference images, which set the near-duplicate threshold.
    """
    valid_features = features[is_valid]
    is_duplicate_pair = _is_near_duplicate(_compute_pairwise_distances(valid_features, valid_features), real_features)
    is_counted = torch.zeros(len(valid_features), dtype=torch.bool)
    for index, is_duplicate in enumerate(is_duplicate_pair):
        is_counted[index] = not (is_duplicate & is_counted).any()
    return 100 * int(is_counted.sum()) / len(features)


def _is_near_duplicate(distances: Tensor, real_features: Tensor) -> Tensor:
    """Return a mask of the feature `distances` within the near-duplicate threshold of `real_features`."""
    return distances <= _compute_threshold(_compute_neighbor_distances(real_features, 1))


def _compute_threshold(real_distances: Tensor) -> Tensor:
    """Return the `DUPLICATE_QUANTILE` quantile of `real_distances`."""
    return real_distances.kthvalue(round(DUPLICATE_QUANTILE * len(real_distances))).values


def compute_training_distances(images: Tensor, training: Split) -> Tensor:
    """Return each image's l2 distance, in pixel space, to the nearest image of `training`."""
    return compute_mirrored_training_distances(images, training)[0]


def compute_mirrored_training_distances(images: Tensor, training: Split) -> tuple[Tensor, Tensor]:
    """Return each image's l2 distance to the nearest image of `training`, and to the nearest horizontal mirror image.

    Mirroring negates only an image's antisymmetric part, so two products of half the size give both distances.
    """
    queries = images - 0.5  # Centering preserves small distances in float32.
    symmetric_queries, antisymmetric_queries = _split_by_symmetry(queries)
    if images.shape[-1] % 2 == 1:
        symmetric_queries[..., -1] /= 2  # The middle column is in both halves.
    min_scores = torch.full([2, len(queries)], torch.inf, device=queries.device)  # Squared distance minus |query|^2.
    for pixels in training.pixels.split(TRAINING_CHUNK_SIZE):
        chunk = pixels.to(queries).div_(255).sub_(0.5)
        symmetric_chunk, antisymmetric_chunk = _split_by_symmetry(chunk)
        squared_norms = chunk.square_().flatten(1).sum(1, keepdim=True)
        scores = _compute_inner_products(symmetric_chunk, -symmetric_queries).add_(squared_norms)
        products = _compute_inner_products(antisymmetric_chunk, antisymmetric_queries)
        min_scores = min_scores.minimum(torch.stack([(scores - products).amin(0), scores.add_(products).amin(0)]))
    distances, mirrored_distances = (min_scores + queries.flatten(1).square().sum(1)).clamp(min=0).sqrt()
    return distances, mirrored_distances


def _split_by_symmetry(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sum and the difference of the left half and the mirrored right half of each image."""
    half_width = (images.shape[-1] + 1) // 2
    left, right = images[..., :half_width], images[..., -half_width:].flip(-1)
    return left + right, left - right


def _compute_inner_products(first: Tensor, second: Tensor) -> Tensor:
    """Return the inner product of each pair of images. A convolution is PyTorch's fastest matrix product on a CPU."""
    return torch.conv2d(first.flatten(1)[None, None].permute(0, 3, 1, 2), second.flatten(1)[:, :, None, None])[
        0, :, 0
    ].T
