"""The l1 and l0 threat models and those of plugins, through the commands."""

import pickle
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import bench
from bench import Attack, Batch, BenchError, ThreatModel, UsageError, kit
from bench.attacks.spatial import SPATIAL, transform_images
from bench.evaluation.scoring import score_images
from bench.plugins.suites import load_suite
from bench.targets.datasets.mnist import MNIST


def compute_brightness_distance(images, clean_images):
    return (images - clean_images).flatten(1).mean(1).abs()


BRIGHTNESS = ThreatModel("brightness", compute_brightness_distance, eps=0.2)


@dataclass(frozen=True)
class Brighten(Attack):
    threats = (BRIGHTNESS, "linf")

    amount: float = 0.1

    def run(self, model, batch):
        return (batch.images + self.amount).clamp(0, 1)


@pytest.mark.parametrize("norm", ["l1", "l0"])
def test_pgd_beats_fgsm_which_beats_noise(run, norm):
    rows = [run(attack, norm=norm) for attack in ("noise", "fgsm", "pgd:steps=10")]
    assert [row.violations for row in rows] == [0, 0, 0]
    assert rows[0].success_rate < rows[1].success_rate < rows[2].success_rate


def test_l0_scoring_ignores_rounding_but_not_one_more_pixel():
    images, labels = MNIST.load("test").take(slice(2))
    candidates = images + 1e-7
    candidates[0, 0, 0, :2], candidates[1, 0, 0, :3] = 1, 0.001
    batch = Batch(images, labels, eps=2, norm="l0", dataset=MNIST)
    scores = score_images(lambda inputs: inputs.flatten(1)[:, :10], batch, candidates, minimizes=False)
    assert scores["distance"].tolist() == [2, 3]
    assert scores["violation"].tolist() == [False, True]
    assert (scores["images"] != images).sum() == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--attack pgd --norm l0 --eps 2.5", "eps must be an integer < 784 under l0"),
        ("--attack pgd --norm l0 --eps 784", "eps must be an integer < 784 under l0"),
        ("--attack pgd --norm l1 --eps 784", "eps must be < 784 under l1"),
        ("--attack spatial --eps 61", "eps must be <= 60 under spatial"),
        ("--attack pgd --norm spatial", "pgd does not run under spatial"),
        ("--attack spatial --norm l2", "spatial does not run under l2"),
        ("--attack spatial --attack pgd --eps 0.1", "one --eps cannot apply"),
    ],
)
def test_invalid_bound_is_a_usage_error(command, options, message):
    outcome = command(f"run --dataset mnist --samples 2 {options}")
    assert outcome.status == 2
    assert message in outcome.err


@pytest.mark.parametrize(
    ("attack", "norm"), [("pgd:steps=5", "l1"), ("pgd:steps=5", "l0"), ("spatial:queries=5", "spatial")]
)
def test_run_survives_verify_export_and_score(run, command, attack, norm):
    row = run(attack, samples=12, norm=norm)
    assert row.success_rate > 0
    assert row.violations == 0
    assert bench.verify(row.run_id).iloc[0].success_rate == row.success_rate
    assert command("export", row.run_id, "--output", "attack.npy").status == 0
    np.save("attack.npy", np.load("attack.npy").astype(np.float64) * 255 * (1 + 1e-7))
    scored = bench.score("attack.npy", "mnist", "standard", norm=norm).iloc[0]
    assert (scored.threat, scored.success_rate, scored.violations) == (norm, row.success_rate, 0)


def test_plugin_threat_model_is_enforced(run):
    row = run(Brighten(), samples=5)
    assert (row.threat, row.eps, row.violations) == ("brightness", 0.2, 0)
    assert run(Brighten(0.5), samples=5, norm=" Brightness").violations == 5
    with pytest.raises(UsageError, match="'brightness' is not installed"):
        bench.verify(row.run_id)


def test_threat_model_keeps_its_distance_when_sent_to_a_worker():
    copy = pickle.loads(pickle.dumps(SPATIAL))
    assert (copy, copy.distance, copy.eps, copy.max_eps) == ("spatial", SPATIAL.distance, 30, 60)


def test_invalid_threat_model_is_reported():
    images = torch.zeros(2, 1, 2, 2)
    with pytest.raises(UsageError, match="got 'l2'"):
        ThreatModel("l2", compute_brightness_distance, 1)
    with pytest.raises(BenchError, match=r"shape \(2,\), got \(\)"):
        kit.compute_distance(images, images, ThreatModel("total", lambda *_: torch.tensor(0.0), 1))
    signed = ThreatModel("signed", lambda *_: torch.tensor([-1, torch.nan]), 1)
    assert kit.compute_distance(images, images, signed).tolist() == [torch.inf, torch.inf]
    with pytest.raises(BenchError, match="got brightness"):
        kit.project(images, Batch(images, torch.zeros(2), eps=1, norm=BRIGHTNESS))


def test_spatial_transform_matches_rot90_and_roll():
    images = torch.zeros(1, 3, 9, 9)
    images[:, :, 3:6, 3:6] = torch.rand(3, 3, 3)
    expected = images.rot90(1, (2, 3)).roll((2, -1), (2, 3))
    torch.testing.assert_close(transform_images(images, 90, 2, -1), expected)


@settings(max_examples=8)
@given(st.integers(-60, 60), st.integers(-6, 6), st.integers(-6, 6))
def test_spatial_distance_recovers_the_transform_and_rejects_other_changes(degrees, down, right):
    clean_images = torch.rand(2, 3, 20, 24, generator=torch.Generator().manual_seed(0))
    images = transform_images(clean_images, degrees, down, right).clone()
    images[1, 0, 0, 0] += 0.01
    expected = max(abs(degrees), 10 * abs(down), 10 * abs(right))
    assert kit.compute_distance(images, clean_images, SPATIAL).tolist() == [expected, torch.inf]


def test_spatial_attack_keeps_within_max_passes(run):
    row = run("spatial", samples=10, max_passes=8)
    assert row.success_rate > 0
    assert row.violations == 0
    assert row.forward_passes <= 80


def test_min_norm_suite_has_the_native_attack_in_every_norm():
    entries = load_suite("min-norm").get_entries("mnist")
    assert [entry.norm for entry in entries if entry.attack == "min-norm"] == ["linf", "l2", "l1", "l0"]
    assert {entry.max_passes for entry in entries} == {2000}


def test_spatial_passes_the_conformance_check(command):
    outcome = command("check spatial:queries=3")
    assert outcome.status == 0, outcome.out


def test_two_integers_are_a_sweep_under_l0():
    rows = bench.run("noise", "mnist", "standard", samples=2, norm="l0", eps="5,20")
    assert sorted(rows.eps) == [5, 20]
