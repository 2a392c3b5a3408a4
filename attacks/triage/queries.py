"""Gradient-free search under each norm."""

import torch
from torch import Tensor

from bench import Batch, kit
from bench.kit import expand_per_image, sparse
from bench.kit.batching import Model

from ..square import search_squares
from .steps import SPARSE_NORMS

MAX_SIZE, MIN_SIZE = 0.3, 0.06
"""The size of a query: a square's side as a fraction of the image's, or a fraction of a sparse perturbation."""


def run_random_search(
    model: Model, batch: Batch, images: Tensor, margins: Tensor, query_count: int
) -> tuple[Tensor, Tensor]:
    """Make `query_count` queries from each of `images`, which have `margins`. Return the best images and margins."""
    sizes = MIN_SIZE * (MAX_SIZE / MIN_SIZE) ** torch.rand(query_count, len(batch), device=images.device)
    search = search_pixels if batch.norm in SPARSE_NORMS else search_squares
    return search(model, batch, images, margins, sizes)


def search_pixels(
    model: Model, batch: Batch, images: Tensor, margins: Tensor, fractions: Tensor
) -> tuple[Tensor, Tensor]:
    """Increase `margins` under L1 or L0 by random search, like Sparse-RS (Croce et al., 2022, arXiv 2006.12834).

    A query restores some perturbed pixels, and sets others to random corners of the color cube.

    Args:
        model: The target.
        batch: The N clean images and their threat model.
        images: The starting images.
        margins: Their margins.
        fractions: Q x N. For each of Q queries, the fraction of each image's perturbation to replace.

    Returns:
        The best images and their margins.
    """
    clean_images = batch.clean_images
    channel_count = images.shape[1]
    pixel_budget = batch.epsilon if batch.norm == "l0" else batch.epsilon / channel_count
    for query_fractions in fractions:
        counts = (query_fractions * pixel_budget).round().clamp(min=1)
        keep_scores, add_scores = torch.rand(2, *images[:, :1].shape, device=images.device)
        if batch.norm == "l0":
            is_perturbed = (images != clean_images).any(1, keepdim=True)
            is_kept = sparse.select_largest(keep_scores + is_perturbed, batch.epsilon - counts)
        else:
            is_kept = keep_scores > expand_per_image(query_fractions)
        # A gray pixel moves to the further end of its range.
        colors = (torch.rand_like(images) if channel_count > 1 else 1 - clean_images).round()
        candidates = colors.where(sparse.select_largest(add_scores, counts), images.where(is_kept, clean_images))
        candidates = kit.project(candidates, batch)
        candidate_margins = kit.evaluate_margin(model, candidates, batch)
        images = candidates.where(expand_per_image(candidate_margins >= margins), images)
        margins = candidate_margins.fmax(margins)
    return images, margins
