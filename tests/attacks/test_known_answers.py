"""Compares the attacks with exact solutions and with published results."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import bench
from bench import Batch, kit
from bench.attacks.bim import BIM
from bench.attacks.cw import CarliniWagner
from bench.attacks.fgsm import FGSM
from bench.attacks.lbfgs import LBFGS
from bench.attacks.pgd import PGD
from bench.targets.datasets.mnist import MNIST


def build_linear_problem(class_count, norm):
    """Return a linear model, mid-gray images, their labels, and the exact distance to every class's half-space."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, class_count)).requires_grad_(False)
    model[1].weight.normal_(std=0.5)
    model[1].bias.copy_(-0.5 * model[1].weight.sum(1))
    images = 0.4 + 0.2 * torch.rand(64, 1, 28, 28)
    logits = model(images)
    labels = logits.argmax(1)
    normals = model[1].weight[labels, None] - model[1].weight
    distances = (logits.amax(1, keepdim=True) - logits) / normals.norm(1 if norm == "linf" else 2, dim=2)
    return model, images, labels, distances.nan_to_num(torch.inf)


@pytest.mark.parametrize(
    "attack", [FGSM(), FGSM(loss="cw"), BIM(), PGD(), PGD(loss="cw", early_stop=False, restarts=2)]
)
@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("targeted", [False, True])
def test_attack_succeeds_exactly_within_eps_of_a_linear_boundary(attack, norm, targeted):
    model, images, labels, distances = build_linear_problem(2, norm)
    exact_distances = distances.amin(1)
    eps = exact_distances.median().item()
    batch = Batch(images, labels, 1 - labels if targeted else None, eps, norm)
    result = attack.resolve(MNIST, norm, eps).run(model, batch)
    is_adversarial = model(result).argmax(1) != labels
    assert kit.compute_distance(result, images, norm).max() <= eps + 1e-6
    assert is_adversarial[exact_distances < 0.97 * eps].all()
    assert not is_adversarial[exact_distances > 1.001 * eps].any()


@pytest.mark.parametrize("class_count", [2, 10])
def test_cw_finds_the_exact_distance_on_a_linear_model(class_count):
    model, images, labels, distances = build_linear_problem(class_count, "l2")
    result = CarliniWagner().resolve(MNIST, "l2", 2.0).run(model, Batch(images, labels, None, 2.0, "l2"))
    ratio = kit.compute_distance(result, images, "l2") / distances.amin(1)
    assert (model(result).argmax(1) != labels).all()
    assert ratio.min() >= 0.999
    assert ratio.median() <= 1.02


@pytest.mark.parametrize("class_count", [2, 10])
def test_lbfgs_is_within_10_percent_of_the_exact_distance_on_a_linear_model(class_count):
    model, images, labels, distances = build_linear_problem(class_count, "l2")
    exact_distances, targets = distances.min(1)
    result = LBFGS().run(model, Batch(images, labels, targets, 2.0, "l2"))
    ratio = kit.compute_distance(result, images, "l2") / exact_distances
    assert (model(result).argmax(1) == targets).all()
    assert ratio.min() >= 0.999
    assert ratio.quantile(0.95) <= 1.1


@pytest.mark.parametrize("targeted", [False, True])
def test_cw_moves_saturated_pixels_and_reports_its_median(run, stored, targeted):
    row = run("cw", samples=20, targeted=targeted)
    distance = stored(row)["distance"]
    assert (row.threat, row.eps) == ("l2", 2.0)
    assert distance.max() < 7
    assert row.median_distance == pytest.approx(np.median(distance))
    assert row.success_rate == pytest.approx(100 * np.mean(distance <= 2))


@pytest.mark.parametrize("restarts", [1, 3])
def test_early_stop_uses_fewer_passes_and_loses_no_success(run, stored, restarts):
    early, full = (
        run(PGD(steps=10, restarts=restarts, early_stop=stop), samples=200, eps=0.1) for stop in (True, False)
    )
    assert (stored(early)["success"] >= stored(full)["success"]).all()
    assert early.backward_passes < full.backward_passes


def load_sequential_model(path, *layers):
    return bench.load_into(nn.Sequential(*layers), path)


def test_pgd_reproduces_the_published_error_of_salman_et_al(run, shared, no_judge):
    layers = nn.Flatten(), nn.Linear(784, 100), nn.ReLU(), nn.Linear(100, 100), nn.ReLU(), nn.Linear(100, 10)
    model = load_sequential_model(shared / "checkpoints/mnist_salman_LPD_MLP_B_0.1.pth", *layers)
    row = run("bim:steps=40,step_size=0.01,early_stop=false", target=model, samples=10_000, eps=0.1)
    assert row.clean_error == 4.09
    assert row.success_rate == pytest.approx(13.39, abs=0.02)
    assert 13.39 <= run("pgd:loss=cw,steps=40", target=model, samples=10_000, eps=0.1).success_rate <= 14.45


@pytest.mark.parametrize("attack", ["fgsm", "triage:budget=100", "pgd:steps=40,restarts=3", "pgd:steps=40,loss=cw"])
def test_no_success_on_an_image_that_mipverify_proved_robust(run, stored, shared, no_judge, attack):
    layers = [nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()]
    layers += [nn.Flatten(), nn.Linear(1568, 100), nn.ReLU(), nn.Linear(100, 10)]
    model = load_sequential_model(shared / "checkpoints/mnist_wk17a_linf0.1.pth", *layers)
    proofs = pd.read_csv(shared / "checkpoints/mnist_wk17a_mip_first500.csv")
    robust_indices = proofs.sample_index[proofs.solve_status == "INFEASIBLE"] - 1
    success = stored(run(attack, target=model, samples=500, eps=0.1))["success"]
    assert len(robust_indices) == 475
    assert not success[robust_indices].any()
    assert success.sum() > 8, "expected more successes than the 8 clean errors"
