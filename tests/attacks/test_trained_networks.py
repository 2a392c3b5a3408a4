"""The generators and the judge that are trained on a dataset with no bundled ones."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import bench
from bench.attacks.gan.canvas import Canvas
from bench.attacks.gan.color_loss import ColorLoss
from bench.core import recipe
from bench.data.adaptation import map_labels
from bench.data.loading import load_dataset
from bench.models import validation
from bench.targets.judges import trained
from bench.targets.judges.outliers import shuffle_tiles

SHAPE = (3, 10, 18)
ADAPTIVE_GAN = "adaptive-gan:base_steps=60,steps=40,retouch=4,alpha=300"
LATENT_SEARCH = "latent-search:base_steps=60,steps=3,restarts=1"
MINIMAL = "latent-search:base_steps=3,steps=1,restarts=1"


@pytest.fixture(autouse=True)
def shorten_judge_training(monkeypatch, no_normalization_check):
    monkeypatch.setattr(trained, "STEPS", 40)
    monkeypatch.setattr(validation, "is_near_chance", lambda *arguments: False)


def build_split(count, seed, shape=SHAPE, class_count=3):
    """Return noisy images in which the channel of the class has a bright left half."""
    labels = torch.arange(count) % class_count
    images = 0.2 * torch.rand(count, *shape, generator=torch.Generator().manual_seed(seed))
    images[torch.arange(count), labels % shape[0], :, : shape[2] // 2] += 0.7
    return images, labels


def build_dataset(train_count=500, train_seed=0, **options):
    return {"train": build_split(train_count, train_seed, **options), "test": build_split(101, 1, **options)}


def build_model(outputs=(0, 1, 2), output_count=3):
    """Return a model that predicts `outputs[channel]` for the brightest channel."""
    layer = nn.Linear(3, output_count, bias=False).requires_grad_(False)
    layer.weight.zero_()[outputs, range(3)] = 20
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), layer)


def test_both_attacks_and_all_models_share_the_networks_and_keep_their_labels(caplog, data, command):
    dataset = build_dataset()
    rows = bench.run([ADAPTIVE_GAN, LATENT_SEARCH], dataset, build_model(), samples=60)
    class_map = {"0": 4, "1": 0, "2": 2}
    options = {"samples": 60, "class_map": class_map, "target_class": "0"}
    mapped = bench.run([ADAPTIVE_GAN, LATENT_SEARCH], dataset, build_model((4, 0, 2), 6), **options)

    assert (caplog.text.count("Training a judge"), caplog.text.count("Training a generator")) == (1, 1)
    assert "takes about 1 min" in caplog.text
    assert not list(data.glob("networks/*.checkpoint*"))
    for results in (rows, mapped):
        assert results.judge.tolist() == ["trained"] * 2
        assert results.violations.max() == 0
        assert results.clean_error.max() < 20
        assert results.success_rate[0] > 50
        assert results.fit_seconds.min() > 0.1
        assert results.real_acceptance.min() > 80
        assert results.outlier_acceptance.max() < 20
    examples = bench.load_examples(mapped.run_id[0])
    assert (examples["images"].shape[1:], set(examples["labels"].tolist())) == (SHAPE, {0, 2})
    assert f"The judge accepts {rows.real_acceptance[0]:.1f}% of the real" in command("leaderboard").out

    verified = bench.verify(rows.run_id[0])
    assert (verified.judge[0], verified.valid_success_rate[0]) == ("trained", rows.valid_success_rate[0])
    with pytest.raises(bench.UsageError, match="no copy of the training images"):
        bench.verify(rows.run_id[0], judge="trained")


def test_the_judge_predicts_the_outputs_of_the_model():
    class_map, model = {"0": 4, "1": 0, "2": 2}, build_model((4, 0, 2), 6)
    row = bench.run("noise", build_dataset(), model, eps=0, class_map=class_map, judge="trained").iloc[0]
    assert row.judge_agreement == pytest.approx(row.real_acceptance, abs=2)
    assert row.judge_agreement > 80


def test_bounded_attacks_train_no_judge(data):
    assert bench.run("noise", build_dataset(), build_model()).judge.isna().all()
    assert not (data / "networks").exists()


def test_a_plugin_generator_runs_without_a_judge_if_there_is_no_training_split():
    class Gray(bench.Attack):
        threats = ("unrestricted",)

        def run(self, model, batch):
            return torch.full((len(batch), *SHAPE), 0.5)

    dataset = load_dataset(build_dataset(), None)
    splits = {"test": bench.Split(dataset.load("test").pixels[:].byte(), dataset.load("test").labels)}
    row = bench.run(Gray(), replace(dataset, load=splits.__getitem__, find=None), build_model(), samples=6).iloc[0]
    assert (row.violations, np.isnan(row.valid_success_rate)) == (0, True)


def test_other_training_images_train_other_networks(data, monkeypatch):
    monkeypatch.setattr(trained, "STEPS", 2)
    rows = [bench.run(MINIMAL, build_dataset(train_seed=seed), build_model(), samples=6) for seed in (0, 2)]
    assert len(list(data.glob("networks/*.safetensors"))) == 4
    assert rows[0].run_id[0] != rows[1].run_id[0]


def test_interrupted_training_resumes_to_the_same_networks(data, monkeypatch, caplog):
    def read_networks():
        return {path.name: path.read_bytes() for path in data.glob("networks/*.safetensors")}

    def save_and_interrupt(context, next_step, components):
        save_checkpoint(context, next_step, components)
        if next_step == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(trained, "STEPS", 3)
    monkeypatch.setattr(recipe, "CHECKPOINT_INTERVAL_SECONDS", 0)
    arguments, save_checkpoint = (MINIMAL, build_dataset(), build_model()), recipe.Context._save_checkpoint
    bench.run(*arguments, samples=6)
    expected = read_networks()
    for path in [*data.glob("networks/*"), *data.glob("fits/*")]:
        path.unlink()
    monkeypatch.setattr(recipe.Context, "_save_checkpoint", save_and_interrupt)
    for _ in range(3):  # Each member of the judge, and then the GAN.
        with pytest.raises(KeyboardInterrupt):
            bench.run(*arguments, samples=6)
    bench.run(*arguments, samples=6)
    assert "Resuming from step 2" in caplog.text
    assert read_networks() == expected


def test_the_largest_dataset_runs_and_has_diversity_metrics(monkeypatch):
    monkeypatch.setattr(trained, "STEPS", 1)
    monkeypatch.setattr(trained, "MAX_MEASURED_COUNT", 20)
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1, 100))
    dataset = build_dataset(shape=(1, 64, 61), class_count=100)
    row = bench.run("adaptive-gan:base_steps=1,steps=1,retouch=2", dataset, model, samples=1000).iloc[0]
    assert row.violations == 0
    assert np.isfinite([row.coverage, row.near_duplicates, row.training_distance]).all()


@pytest.mark.parametrize(
    ("attack", "options", "message"),
    [
        ("adaptive-gan", {"train_count": 499}, "at least 500 training images.*got 499"),
        ("latent-search", {"shape": (3, 10, 65)}, "from 8 to 64 pixels, got 10x65"),
        ("adaptive-gan", {"class_count": 101}, "from 2 to 100 classes, got 101"),
        ("adaptive-gan:recipe=paper", {}, "recipe must be strong"),
        ("adaptive-gan:retouch=0", {}, "retouch must be >= 1"),
        ("latent-search:base_steps=0", {}, "base_steps must be >= 1"),
    ],
)
def test_an_unsupported_request_is_rejected_before_any_training(data, attack, options, message):
    model = build_model(output_count=options.get("class_count", 3))
    with pytest.raises(bench.UsageError, match=message):
        bench.run(attack, build_dataset(**options), model)
    assert not (data / "networks").exists()


@given(st.integers(8, 64), st.integers(8, 64), st.permutations(range(4)))
def test_the_canvas_preserves_images_and_labels(height, width, outputs):
    split = torch.randint(256, (3, 1, height, width), dtype=torch.uint8), torch.arange(3)
    dataset = load_dataset({"train": split, "test": split}, None)
    canvas = Canvas(map_labels(replace(dataset, classes=tuple("abcd")), outputs[:3]))
    pixels, labels = canvas.dataset.load("train")
    assert pixels.shape[2] == pixels.shape[3]
    assert torch.equal(canvas.crop_images(pixels), split[0][labels])
    model = canvas.convert_model(lambda images: torch.arange(4.0).expand(len(images), 4), pixels.device)
    assert model(pixels)[0].tolist() == list(outputs)


@given(st.integers(8, 64), st.integers(8, 64))
def test_tiles_are_shuffled_at_any_shape(height, width):
    images = torch.rand(2, 3, height, width)
    shuffled = shuffle_tiles(images)
    assert shuffled.shape == images.shape
    assert torch.isin(shuffled[0], images[0]).all()


def test_the_color_loss_is_finite_for_gray_images_and_a_missing_class():
    pixels = torch.randint(256, (40, 1, 8, 8), dtype=torch.uint8).expand(-1, 3, -1, -1)
    loss = ColorLoss(bench.Split(pixels, torch.arange(40) % 2), class_count=3)
    assert loss.compute_loss(torch.rand(3, 3, 8, 8), torch.randn(3, 64), torch.arange(3)) < 100
