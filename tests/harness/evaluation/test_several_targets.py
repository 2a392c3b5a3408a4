"""Several targets in one command, their names, `--fail-under`, repeated options and exports, from end to end."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import bench
from bench.evaluation import rounding
from bench.evaluation.conformance import build_linear_model
from bench.targets.datasets.mnist import MNIST

RUN_COMMAND = "run --attack fgsm --dataset mnist --samples 12"


@pytest.fixture(scope="module")
def model():
    return build_linear_model(MNIST)


@pytest.fixture(autouse=True)
def skip_judge(monkeypatch):
    monkeypatch.setattr("bench.evaluation.judging.select_judge", lambda *arguments: None)


def test_targets_get_their_names_in_order_and_renaming_keeps_the_runs(command):
    outcome = command(f"{RUN_COMMAND} --target standard --name Baseline --target robust --name AT --fail-under 50")
    assert (outcome.status, outcome.err.count("Failed: Baseline"), outcome.err.count("Failed")) == (3, 1, 1)
    assert [line.split()[1] for line in outcome.out.splitlines()[-3:-1]] == ["AT", "Baseline"]
    rows = bench.leaderboard()
    assert dict(zip(rows.target, rows.target_spec, strict=True)) == {"Baseline": "standard", "AT": "robust"}
    assert command(f"{RUN_COMMAND} --name Madry --fail-under 50").status == 0
    renamed = bench.leaderboard()
    assert (set(renamed.target), set(renamed.run_id)) == ({"Baseline", "Madry"}, set(rows.run_id))
    assert [list(bench.leaderboard(target=name).target) for name in ("Madry", "robust")] == [["Madry"]] * 2
    assert "target Madry" in command("verify", renamed.set_index("target").run_id["Madry"]).out


@dataclass(frozen=True)
class ShortestStep(bench.Attack):
    """Bisects the length of a signed gradient step, so that its images are barely adversarial."""

    minimises = True
    threats = ("linf",)

    def run(self, model, batch):
        _, gradient = bench.kit.compute_loss_gradient(model, batch.images, batch, bench.kit.compute_margin)
        low, high = torch.zeros(len(batch), 1, 1, 1), torch.ones(len(batch), 1, 1, 1)
        for _ in range(14):
            middle = (low + high) / 2
            margins = bench.kit.evaluate_margin(model, (batch.images + middle * gradient.sign()).clamp(0, 1), batch)
            is_adversarial = bench.kit.expand_per_image(margins > 1e-3)
            low, high = low.where(is_adversarial, middle), middle.where(is_adversarial, high)
        return (batch.images + high * gradient.sign()).clamp(0, 1)


def test_dict_of_models_gives_each_its_own_minimum_distance_sweep(model):
    rows = bench.run(ShortestStep(), "mnist", {"Linear": model, "CNN": "standard"}, samples=12, eps=[0.1, 0.3])
    assert list(zip(rows.target, rows.eps, strict=True)) == [
        ("Linear", 0.1),
        ("Linear", 0.3),
        ("CNN", 0.1),
        ("CNN", 0.3),
    ]
    alone = bench.run(ShortestStep(), "mnist", "standard", samples=12, eps=[0.1, 0.3], out="other")
    assert list(alone.run_id) == list(rows.run_id[2:])
    assert rows.median_distance[0] != rows.median_distance[2]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--target standard --target missing.py:load", "there is no file missing.py"),
        ("--target standard --target robust --name A", "once for each --target, got 1 for 2"),
        ("--target standard --name A --target robust --name A", "got 'A' more than once"),
        ("--target standard --target standard", "must be a different model"),
        ("--name=", "1 to 200 characters"),
        ("--samples 5", "--samples must be given at most once, got it 2 times"),
        ("--seed=1 --seed 1", "--seed must be given at most once"),
        ("--targeted --untargeted", "--targeted or --untargeted must be given at most once"),
        ("--fail-under much", "must be a percentage"),
    ],
)
def test_invalid_targets_and_repeated_options_are_rejected_before_any_attack(command, options, cause):
    outcome = command(f"{RUN_COMMAND} {options}")
    assert (outcome.status, outcome.err.count("\n")) == (2, 1)
    assert cause in outcome.err
    assert not list(Path().glob("results/runs/*"))


@pytest.mark.parametrize(
    "line", ["leaderboard", "show r", "verify r", "export r", "score a.npy --dataset mnist", "train mnist/robust"]
)
def test_every_command_rejects_a_repeated_option(command, line):
    assert "--out must be given at most once" in command(f"{line} --out a --out b").err


def test_fail_under_needs_a_bounded_attack(command):
    outcome = command("run --attack latent-search --dataset mnist --fail-under 30")
    assert (outcome.status, "needs a bounded attack" in outcome.err) == (2, True)


def test_record_and_arrays_give_the_same_accuracies(run, model):
    row = run("noise", target=model, samples=300)
    path = Path("results/runs", row.run_id, "record.json")
    content = json.loads(path.read_text())
    assert content.pop("clean_outcomes")
    path.write_text(json.dumps(content | {"minimizes": None}))
    columns = ["robust_accuracy", "success_rate_on_correct"]
    assert list(bench.leaderboard().iloc[0][columns]) == list(row[columns])
    assert row.robust_accuracy < min(row.clean_accuracy, 100 - row.success_rate)


def read_png_files(directory):
    index = pd.read_csv(Path(directory, "examples.csv"))
    pixels = np.stack([np.array(Image.open(Path(directory, name))) for name in index.file])
    return index, torch.from_numpy(pixels)[:, None] / 255


def test_export_counts_the_png_files_that_a_custom_model_classifies_correctly(command, run, model):
    row = run(ShortestStep(), target=model, samples=40)
    outcome = command("export --output images", row.run_id)
    index, images = read_png_files("images")
    lost_count = int((index.success & (model(images).argmax(1).numpy() == index.label)).sum())
    assert 0 < lost_count < index.success.sum()
    assert outcome.err.startswith(f"{lost_count} of the {index.success.sum()} adversarial images stop being")
    Path("results/runs", row.run_id, "rounding.json").unlink()
    assert "is unknown" in command("export --output images", row.run_id).err


def test_exports_hold_the_stored_arrays_and_replace_files_only_with_force(command, run, stored):
    first, second = (run("noise", samples=3, seed=seed) for seed in range(2))
    Path("images").mkdir()
    Path("images/notes.txt").write_text("mine")
    for output in ("a.npz", "a.PT", "images"):
        assert [command("export --output", output, first.run_id).status for _ in range(2)] == [0, 0]
        assert command("export --output", output, second.run_id).status == 2
    for content in (np.load("a.npz"), torch.load("a.PT"), bench.load_examples(first.run_id[:6])):
        np.testing.assert_equal({name: np.asarray(content[name]) for name in content}, stored(first))
    _, images = read_png_files("images")
    assert (images - MNIST.load("test").take(slice(3))[0]).abs().max() == pytest.approx(76 / 255)  # eps is 76.5 levels.
    assert command("export --force --output images", second.run_id).status == 0
    assert not read_png_files("images")[1].equal(images)
    assert (Path("images/notes.txt").read_text(), len(list(Path("images").iterdir()))) == ("mine", 5)
    assert "must end in .npy, .npz, .pt" in command("export --output a.png", first.run_id).err


class RandomImages(bench.Attack):
    threats = ("unrestricted",)

    def run(self, model, batch):
        return torch.rand(len(batch), *batch.dataset.shape)


def test_generated_images_are_exported_exactly(command, run):
    row = run(RandomImages(), samples=5)
    assert command("export --output images", row.run_id).err.startswith("0 of the ")
    index, images = read_png_files("images")
    assert images.equal(bench.load_examples(row.run_id)["images"])
    assert (list(index.label), index.distance.isna().all()) == ([0, 1, 2, 3, 4], True)


@pytest.mark.parametrize(("norm", "eps"), [("linf", 8 / 255), ("linf", 0.3), ("l2", 0.5)])
def test_rounding_stays_within_eps(norm, eps):
    clean_images = MNIST.load("test").take(slice(20))[0]
    batch = bench.Batch(clean_images, torch.zeros(20, dtype=torch.long), eps=eps, norm=norm, dataset=MNIST)
    images = bench.kit.sample_random_corner(batch)
    rounded = rounding.round_images(images, batch)
    assert rounded.equal((255 * rounded).round() / 255)
    assert (rounded - images).abs().max() < 1 / 255
    assert bench.kit.compute_distance(rounded, clean_images, norm).max() <= eps + 1e-5
