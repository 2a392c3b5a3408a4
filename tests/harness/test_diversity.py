"""The diversity metrics detect repeated images and copies of training images."""

from dataclasses import dataclass

import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st

import bench
from bench import diversity


@dataclass(frozen=True)
class Replay(bench.Attack):
    """Returns real images of the source class, from the first `pool_size` of that class."""

    threats = ("unrestricted",)

    split: str = "train"
    pool_size: int = 5000
    noise: float = 0.0

    def run(self, model, batch):
        split = batch.dataset.load(self.split)
        indices = [np.random.choice(np.flatnonzero(split.labels == label)[: self.pool_size]) for label in batch.labels]
        images = split.take(torch.tensor(indices))[0]
        return (images + self.noise * torch.randn_like(images)).clamp(0, 1)


def test_real_images_are_diverse_and_not_copies(run, full_data):
    row = run("fgsm", eps=0, samples=1000)
    assert row.coverage > 90
    assert row.frechet_distance < 3
    assert row.near_duplicates < 3
    assert row.training_copies < 3


def test_metrics_detect_one_noisy_image_per_class(run):
    row = run(Replay("test", pool_size=1, noise=0.02), samples=1000)
    assert row.judge_agreement > 80
    assert row.near_duplicates == 100
    assert row.coverage < 15
    assert row.frechet_distance > 8


def test_metrics_detect_noisy_training_images(run, full_data):
    row = run(Replay(noise=0.02), samples=1000)
    assert row.coverage > 90
    assert row.training_copies == 100
    assert row.training_distance < 0.6


def test_metrics_require_1000_images_and_download_nothing(run, command, data):
    assert np.isnan(run("fgsm", samples=999).coverage)
    row = run("fgsm", samples=1000)
    assert row.coverage >= 0
    assert np.isnan(row.training_distance)
    assert not list(data.iterdir())
    run(Replay("test"), samples=1000)
    assert command("leaderboard").out.count("Diversity") == 1


@given(st.integers(0, 1000), st.integers(2, 12), st.floats(0.1, 3))
def test_frechet_distance_matches_reference_formula(seed, width, scale):
    torch.manual_seed(seed)
    features, real = torch.randn(60, width) @ torch.randn(width, width) * scale + 1, torch.randn(80, width)
    covariance, real_covariance = np.cov(features.numpy().T), np.cov(real.numpy().T)
    covariance_term = np.trace(covariance + real_covariance - 2 * scipy.linalg.sqrtm(covariance @ real_covariance).real)
    expected = (
        100 * (float((features.mean(0) - real.mean(0)).square().sum()) + covariance_term) / np.trace(real_covariance)
    )
    assert diversity.compute_frechet_distance(features, real) == pytest.approx(expected, rel=1e-4)
    assert diversity.compute_frechet_distance(real, real) == pytest.approx(0, abs=1e-6)


@given(st.integers(0, 1000), st.integers(1, 9))
def test_training_distances_match_brute_force_search(seed, count):
    torch.manual_seed(seed)
    training = bench.Split(torch.randint(256, (30, 3, 4, 4), dtype=torch.uint8), torch.zeros(30))
    images = torch.rand(count, 3, 4, 4)
    expected = (images[:, None] - training.pixels / 255).flatten(2).norm(dim=2).amin(1)
    torch.testing.assert_close(diversity.compute_training_distances(images, training), expected)


@pytest.mark.parametrize("width", [1, 4, 5])
def test_mirrored_distances_match_brute_force_search(width):
    training = bench.Split(torch.randint(256, (30, 3, 4, width), dtype=torch.uint8), torch.zeros(30))
    images = torch.rand(5, 3, 4, width)
    expected = tuple(
        torch.cdist(queries.flatten(1), training.pixels.flatten(1) / 255).amin(1)
        for queries in (images, images.flip(-1))
    )
    torch.testing.assert_close(diversity.compute_mirrored_training_distances(images, training), expected)


def test_mirrored_training_images_are_copies():
    training = bench.Split(torch.randint(256, (50, 3, 8, 8), dtype=torch.uint8), torch.zeros(50))
    real_distances = diversity.compute_training_distances(torch.rand(100, 3, 8, 8), training)
    reference = diversity.Reference(torch.randn(100, 4), real_distances)
    images = torch.cat([training.take(slice(30))[0].flip(-1), torch.rand(70, 3, 8, 8).round()])
    metrics = diversity.compute_diversity(images, torch.randn(100, 4), torch.ones(100).bool(), reference, training)
    assert metrics.training_copies == pytest.approx(30)
