"""The choice of the default judge on CIFAR-10, and the labeling of the offline judge's rates."""

import numpy as np
import pytest
import torch

import bench
from bench.analysis.rows import ESTIMATE_WARNING
from bench.evaluation import judging
from bench.targets.datasets.cifar10 import CIFAR10

GENERATOR = "adaptive-gan:steps=0"


def test_dinov2_judges_a_command_only_if_it_has_a_generator(full_data, hub_models):
    assert bench.run("fgsm", dataset="cifar10", samples=10).judge.tolist() == ["panel"]
    rows = bench.run(["fgsm", GENERATOR], dataset="cifar10", samples=10)
    assert rows.judge.tolist() == ["dinov2"] * 2
    assert rows.warning.isna().all()


def test_without_dinov2_the_rates_are_labeled_as_estimates(command):
    outcome = command(f"run --dataset cifar10 --samples 10 --attack {GENERATOR}")
    assert outcome.status == 0
    assert "dinov2 is not available, so panel estimates its rates: could not download" in outcome.err
    assert ESTIMATE_WARNING in " ".join(outcome.out.split())
    (row,) = command("leaderboard --format csv").rows
    assert (row["judge"], row["warning"]) == ("panel", ESTIMATE_WARNING)


def test_a_named_judge_is_never_replaced(command):
    outcome = command(f"run --dataset cifar10 --samples 10 --attack {GENERATOR} --judge dinov2")
    assert (outcome.status, outcome.out, "could not download" in outcome.err) == (1, "", True)


def test_the_mnist_panel_is_no_estimate():
    (row,) = bench.run(GENERATOR, dataset="mnist", samples=10).itertuples()
    assert (row.judge, isinstance(row.warning, str)) == ("panel", False)


def test_verify_adds_dinov2_to_an_offline_run_and_examples_use_it(hub_models):
    run_id = bench.run(GENERATOR, dataset="cifar10", samples=30, judge="panel").run_id[0]
    (row,) = bench.verify(run_id).itertuples()
    examples = bench.load_examples(run_id)
    images, labels, accepted = (torch.as_tensor(examples[name]) for name in ("images", "labels", "accepted"))
    expected = judging.load_judge("dinov2", CIFAR10, images.device).predict_classes(images) == labels
    assert (row.judge, accepted.tolist()) == ("dinov2", expected.tolist())
    assert row.judge_agreement == pytest.approx(100 * np.mean(accepted.tolist()), abs=1e-3)
