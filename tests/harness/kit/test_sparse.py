"""The L1 and L0 projections and steps, against independent solutions."""

from itertools import combinations

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bench import Batch, kit

SEEDS = st.integers(0, 2**16)
QUICK = settings(max_examples=25, deadline=None, derandomize=True)


def sample_batch(seed, norm, eps, shape=(4, 3, 2, 3)):
    """Return a batch with many values on the faces of the box, as in real images, and a random direction."""
    generator = torch.Generator().manual_seed(seed)
    images = (torch.rand(shape, generator=generator) * 1.6 - 0.3).clamp(0, 1)
    batch = Batch(images, torch.zeros(len(images), dtype=torch.long), eps=eps, norm=norm)
    return batch, torch.randn(shape, generator=generator)


def assert_feasible(images, batch):
    assert images.min() >= 0
    assert images.max() <= 1
    assert kit.compute_distance(images, batch.images, batch.norm).max() <= batch.eps + 1e-5 * max(1, batch.eps)


@QUICK
@given(SEEDS, st.floats(0, 12), st.sampled_from([0.01, 1, 30]))
def test_l1_projection_satisfies_the_optimality_condition(seed, eps, scale):
    batch, noise = sample_batch(seed, "l1", eps)
    points = batch.images + scale * noise
    projected = kit.project(points, batch)
    assert_feasible(projected, batch)
    # No point of a convex set is further along the residual than the projection is.
    residual = points - projected
    assert (residual * (kit.maximize_linear(residual, batch) - projected)).sum((1, 2, 3)).max() < 1e-4 * max(1, scale)


def test_l1_projection_spends_the_radius_on_values_that_can_move():
    clean_images = torch.tensor([0.9, 0.5, 0.0, 0.5]).view(1, 1, 2, 2)
    points = torch.tensor([5.0, 1.3, -4.0, 0.1]).view(1, 1, 2, 2)
    assert kit.project_l1(points, clean_images, 0.6).flatten().tolist() == pytest.approx([1, 0.95, 0, 0.45])


def test_l1_projection_of_a_dense_perturbation_is_not_rounded_out_of_the_ball():
    clean_images = torch.full((1, 3, 224, 224), 0.7)
    for eps in (0.007, 0.5, 1):
        assert kit.compute_distance(kit.project_l1(clean_images + 0.1, clean_images, eps), clean_images, "l1") <= eps


@QUICK
@given(SEEDS, st.integers(0, 5))
def test_l0_projection_and_step_match_exhaustive_search(seed, eps):
    batch, noise = sample_batch(seed, "l0", eps)
    masks = [torch.tensor([i in pixels for i in range(6)]).view(2, 3) for pixels in combinations(range(6), eps)]
    points = batch.images + noise
    projected, stepped = kit.project(points, batch), kit.maximize_linear(noise, batch)
    assert_feasible(projected, batch)
    assert_feasible(stepped, batch)
    distances = [kit.compute_distance(points.clamp(0, 1).where(mask, batch.images), points, "l2") for mask in masks]
    torch.testing.assert_close(kit.compute_distance(projected, points, "l2"), torch.stack(distances).amin(0))
    gains = [((noise > 0).float().where(mask, batch.images) * noise).sum((1, 2, 3)) for mask in masks]
    torch.testing.assert_close((stepped * noise).sum((1, 2, 3)), torch.stack(gains).amax(0))


@pytest.mark.parametrize("project", [kit.project_l1, kit.project_l0])
def test_projection_accepts_a_radius_for_each_image(project):
    batch, noise = sample_batch(0, "l1", 1)
    points = batch.images + noise
    expected = torch.stack([project(points, batch.images, eps)[eps] for eps in range(4)])
    torch.testing.assert_close(project(points, batch.images, torch.arange(4.0)), expected)


def test_l0_distance_counts_a_pixel_once_for_all_channels():
    images = torch.zeros(1, 3, 2, 2)
    others = images.clone()
    others[0, :, 0, 0], others[0, 1, 1, 1] = 1, 0.01
    assert kit.compute_distance(images, others, "l0").tolist() == [2]


@pytest.mark.parametrize("norm", ["l1", "l0"])
@pytest.mark.parametrize("sample", [kit.sample_random_start, kit.sample_random_corner])
def test_random_points_are_feasible_and_differ_from_the_clean_images(norm, sample):
    batch, _ = sample_batch(0, norm, 3, shape=(8, 3, 6, 6))
    points = sample(batch)
    assert_feasible(points, batch)
    assert kit.compute_distance(points, batch.images, norm).min() > 1


def test_sparse_direction_skips_values_that_the_box_blocks():
    images = torch.tensor([1.0, 0.5, 0.5, 0.5]).view(1, 1, 2, 2)
    gradient = torch.tensor([9.0, -3.0, 2.0, 1.0]).view(1, 1, 2, 2)
    assert kit.compute_sparse_direction(gradient, images, 2).flatten().tolist() == [0, -0.5, 0.5, 0]
