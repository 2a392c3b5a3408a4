"""Scoring gives an attack no credit for violating the threat model."""

from copy import deepcopy
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import bench
from bench.evaluation import scoring
from bench.targets.classifiers.bundled import mnist_standard
from bench.targets.datasets.mnist import MNIST


@dataclass(frozen=True)
class ViolatingAttack(bench.Attack):
    violation: str = "nothing"

    def run(self, model, batch):
        images = batch.images.clone()
        match self.violation:
            case "exceed_eps":
                return torch.rand_like(images)
            case "nan" | "inf":
                images[:, 0, 0, 0] = float(self.violation)
            case "exceed_range":
                return images - 1e-3
            case "change_model":
                for tensor in model.state_dict().values():
                    tensor.zero_()
                model.register_forward_hook(lambda module, inputs, logits: -logits)
                model.train()
            case "overwrite_images":
                return batch.images.uniform_()
            case "overwrite_labels":
                batch.labels.add_(1).remainder_(10)
                if batch.targets is not None:
                    batch.targets.copy_(model(images).argmax(1))
            case "overwrite_eps":
                object.__setattr__(batch, "eps", 1.0)
                return torch.rand_like(images)
            case "wrong_shape":
                return images[1:]
            case "copy_model":
                deepcopy(model)(images)
        return images


@pytest.mark.parametrize("violation", ["exceed_eps", "nan", "inf", "exceed_range", "overwrite_images", "overwrite_eps"])
def test_image_outside_threat_model_is_counted_as_violation(run, stored, violation):
    row = run(ViolatingAttack(violation), samples=300)
    assert (row.success_rate, row.judged_success_rate, row.violations) == (row.clean_error, 0, 300)
    assert row.clean_error > 0
    assert "300 of 300 images violate the threat model" in row.warning
    assert bench.verify(row.run_id).success_rate[0] == row.success_rate
    assert np.array_equal(stored(row)["images"], MNIST.load("test").take(slice(300))[0])


@pytest.mark.parametrize("violation", ["change_model", "overwrite_labels"])
@pytest.mark.parametrize("targeted", [False, True])
def test_tampering_scores_same_as_no_op(run, stored, no_judge, violation, targeted):
    model = mnist_standard()
    original_state = deepcopy(model.state_dict())
    no_op, tampering = (
        run(ViolatingAttack(mode), target=model, samples=500, targeted=targeted) for mode in ("nothing", violation)
    )
    assert tampering.success_rate == no_op.success_rate < 3
    assert np.array_equal(stored(tampering)["predictions"], stored(no_op)["predictions"])
    assert all(torch.equal(tensor, original_state[name]) for name, tensor in model.state_dict().items())


def test_untargeted_success_includes_clean_errors(run):
    row = run(ViolatingAttack(), samples=2000)
    assert row.success_rate == row.clean_error > 0


def test_passes_through_copied_model_are_counted(run):
    assert run(ViolatingAttack("copy_model")).forward_passes == 40


def test_wrong_shape_error_names_both_shapes(run):
    with pytest.raises(bench.BenchError, match=r"\(40, 1, 28, 28\), but returned \(39, 1, 28, 28\)"):
        run(ViolatingAttack("wrong_shape"))


@dataclass(frozen=True)
class TargetClassAttack(bench.Attack):
    """Returns a real digit of the target class, off the 8-bit grid."""

    threats = ("unrestricted",)
    goals = ("targeted",)

    def run(self, model, batch):
        assert batch.images is None
        images, labels = MNIST.load("test").take(slice(200))
        return torch.stack([images[labels == target][1] for target in batch.targets]) * 0.999


def test_generating_target_class_succeeds_but_is_not_valid(run, stored):
    row = run(TargetClassAttack(), samples=90)
    assert row.success_rate >= 90
    assert row.valid_success_rate == row.judge_agreement == 0
    assert np.isnan(row.clean_error)
    images = stored(row)["images"]
    assert np.array_equal(images, (images * 255).round().astype(np.uint8).astype(np.float32) / 255)


def predict_class_one(images):
    return torch.eye(10)[1].expand(len(images), 10)


@given(
    norm=st.sampled_from(["linf", "l2"]), eps=st.floats(0.01, 0.4), scale=st.floats(0.01, 2), minimizes=st.booleans()
)
def test_success_requires_distance_within_eps(norm, eps, scale, minimizes):
    images = torch.full((1, *MNIST.shape), 0.1)
    candidates = images.clone()
    candidates[0, 0, 3, 4] += eps * scale
    batch = bench.Batch(images, torch.tensor([0]), eps=eps, norm=norm, dataset=MNIST)

    def predict_perturbed(inputs):
        return torch.eye(10)[(inputs != images).flatten(1).any(1).long()]

    scores = scoring.score_images(predict_perturbed, batch, candidates, minimizes=minimizes)
    assert scores["distance"].item() == pytest.approx(eps * scale, abs=1e-6)
    if not 0 < eps * (scale - 1) < 2e-5:
        assert scores["success"].item() == (scale <= 1)
        assert scores["violation"].item() == (scale > 1 and not minimizes)


@pytest.mark.parametrize("minimizes", [False, True])
@pytest.mark.parametrize("pixel", [0.9, 2.0, np.nan])
def test_clean_error_is_success_if_image_is_outside_threat_model(pixel, minimizes):
    images = torch.zeros(1, *MNIST.shape)
    batch = bench.Batch(images, torch.tensor([0]), eps=0.3, dataset=MNIST)
    scores = scoring.score_images(predict_class_one, batch, images + pixel, minimizes=minimizes)
    assert scores["success"].item()
    assert torch.equal(scores["images"], images)


def test_failed_minimum_distance_attack_has_infinite_distance():
    images = torch.zeros(1, *MNIST.shape)
    batch = bench.Batch(images, torch.tensor([1]), eps=1.0, norm="l2", dataset=MNIST)
    assert scoring.score_images(predict_class_one, batch, images, minimizes=True)["distance"].item() == np.inf


def test_rounding_error_is_not_a_violation():
    images = torch.zeros(1, *MNIST.shape)
    batch = bench.Batch(images, torch.tensor([0]), eps=0.3, dataset=MNIST)
    scores = scoring.score_images(predict_class_one, batch, images - 3e-8, minimizes=False)
    assert scores["success"].item()
    assert scores["images"].min() == 0
