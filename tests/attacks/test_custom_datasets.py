"""The attacks that depend on a dataset's shape or classes, on non-square images of a few classes."""

import pytest
import torch
from torch import nn

import bench


def build_problem(output_count=3, shape=(3, 12, 20)):
    """Return a dataset of three classes, and a linear model that never predicts one of its further outputs."""
    images = torch.rand(200, *shape)
    layer = nn.Linear(images[0].numel(), output_count).requires_grad_(False)
    layer.bias.copy_(-layer.weight.sum(1) / 2)
    layer.bias[3:] -= 5
    model = nn.Sequential(nn.Flatten(), layer)
    labels = model(images).argmax(1)
    return {"test": (images[:20], labels[:20]), "train": (images, labels)}, model


@pytest.mark.parametrize(
    "attack",
    [
        "advgan:steps=10,width=4,network=unet",
        "advgan:steps=30,width=4",
        "substitute:queries=128,seeds=64,layers=4 pool 4 d8",
    ],
)
def test_learning_attack_runs_on_non_square_images(attack):
    row = bench.run(attack, *build_problem(), eps=0.2).iloc[0]
    assert row.violations == 0
    assert row.robust_accuracy < row.clean_accuracy == 100


@pytest.mark.parametrize(
    ("attack", "output_count", "expected_message"),
    [
        ("torchattacks/apgdt", 3, "needs at least 4 classes, got 3"),
        ("transfer", 3, "transfer needs source=MODEL"),
        ("advgan:network=unet", 300, "an image for each pair of classes"),
    ],
)
def test_unsupported_dataset_is_rejected(attack, output_count, expected_message):
    if attack.startswith("torchattacks"):
        pytest.importorskip("torchattacks")
    with pytest.raises(bench.UsageError, match=expected_message):
        bench.run(attack, *build_problem(output_count))


def test_class_count_is_that_of_the_model():
    pytest.importorskip("torchattacks")
    row = bench.run("torchattacks/apgdt:steps=5", *build_problem(output_count=5), eps=0.2).iloc[0]
    assert row.robust_accuracy == 0
