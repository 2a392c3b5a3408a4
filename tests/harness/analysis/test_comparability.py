"""Runs are compared by content, implausible rates are marked, and every format shows each warning."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import bench
from bench.analysis.selection import load_rows
from bench.reporting import charts
from bench.storage import run_directory
from bench.storage.records import Record, pack_mask
from bench.targets.classifiers.bundled import mnist_standard
from bench.targets.datasets.mnist import MNIST

SAMPLE_COUNT = 100
ATTACK_FIELDS = {
    "pgd": {"settings": "steps=40,step_size=0.01", "backward_passes": 40 * SAMPLE_COUNT},
    "pgd:steps=3": {"settings": "steps=3,step_size=0.1", "backward_passes": 3 * SAMPLE_COUNT},
    "triage": {"backward_passes": 200 * SAMPLE_COUNT},
    "fgsm": {"backward_passes": SAMPLE_COUNT},
    "advgan": {"settings": "steps=3000", "family": "generative"},
    "square": {"access": "scores", "family": "query"},
    "noise": {"access": "none", "family": "baseline"},
    "transfer": {"access": "none", "family": "transfer", "settings": "inner=[pgd:steps=40],source=standard"},
    "attack.npy": {"backend": "file"},
}


def store_run(label, success_count, *, start=0, digests=None, **overrides):
    """Store the record of a run that succeeds on `success_count` images from the index `start`."""
    mask = np.zeros(SAMPLE_COUNT, bool)
    mask[start : start + success_count] = True
    fields = {
        "run_id": f"r{len(list(Path('results').glob('runs/*'))):0<11}",
        "created": "2027-01-01T00:00:00+00:00",
        "dataset": "mnist",
        "target": "standard",
        "attack": label.partition(":")[0],
        "label": label,
        "settings": "",
        "backend": "native",
        "family": "perturbation",
        "access": "white-box",
        "threat": "linf",
        "eps": 0.1,
        "goal": "untargeted",
        "samples": SAMPLE_COUNT,
        "seed": 0,
        "device": "cpu",
        "digests": {"target": "0", "data": "1", "source": "2", "fit": None} | (digests or {}),
        "versions": {},
        "fit": None,
        "successes": success_count,
        "violations": 0,
        "clean_errors": 0,
        "median_distance": None,
        "forward_passes": SAMPLE_COUNT,
        "backward_passes": 0,
        "attack_seconds": 1.0,
        "outcomes": pack_mask(mask),
    }
    record = Record(**fields | ATTACK_FIELDS[label] | overrides)
    run = run_directory.get_run_directory(Path("results"), record.run_id)
    run.path.mkdir(parents=True)
    run.write_record(record)


def load_column(column, *conditions):
    return [getattr(row, column) for row in load_rows(Path("results"), conditions)]


def test_different_files_of_one_name_are_separate_rows(command):
    images = MNIST.load("test").take(slice(10))[0].numpy()
    for seed, content in enumerate([images, images, images * 0.9]):
        np.save("attack.npy", content)
        bench.score("attack.npy", "mnist", "standard", seed=seed)
    assert sorted(load_column("seeds")) == [1, 2, 2]
    assert set(load_column("access")) == {"unknown"}
    for options in ("", "--matrix"):
        assert command(f"leaderboard {options}").out.count("attack.npy (assets h") >= 2


def test_transfer_from_different_weights_is_not_averaged(run):
    model = mnist_standard()
    Path("source.py").write_text("import torch\ndef build():\n    return torch.load('source.pt', weights_only=False)\n")
    for seed in range(2):
        next(model.parameters()).data.mul_(1.01)
        torch.save(model, "source.pt")
        run("transfer:inner=fgsm,source=[source.py:build]", target="robust", samples=5, seed=seed)
    assert load_column("seeds") == [1, 1]


@pytest.mark.parametrize(
    ("label", "overrides", "expected_seed_count"),
    [
        ("attack.npy", {}, 1),
        ("transfer", {"settings": "inner=[pgd:steps=40],source=model.py:build"}, 1),
        ("transfer", {}, 2),
        ("pgd", {}, 2),
    ],
)
def test_records_without_assets_hash_are_averaged_only_without_user_files(label, overrides, expected_seed_count):
    for seed in range(2):
        store_run(label, 10, seed=seed, **overrides)
    assert load_column("seeds") == [expected_seed_count] * 2


@pytest.mark.parametrize(
    ("overrides", "expected_text"), [({"digests": {"data": "9"}}, "test images h9"), ({"eot": 8}, ", eot 8")]
)
def test_runs_under_different_conditions_are_not_compared(command, overrides, expected_text):
    store_run("pgd", 10)
    store_run("square", 60, **overrides)
    store_run("pgd", 1, eps=0.2, **overrides)
    assert load_column("rank") == [1] * 3
    assert load_column("worst_case_success_rate") == load_column("warning") == [None] * 3
    text = command("leaderboard").out
    assert (text.count("100 samples"), text.count(expected_text)) == (2, 1)
    matrix_titles = [line for line in command("leaderboard --matrix").out.splitlines() if "100 samples" in line]
    assert len(set(matrix_titles)) == 3
    captions = [caption for caption, _ in charts.iterate_charts(load_rows(Path("results"), []))]
    assert not [caption for caption in captions if "target standard" in caption]  # No chart compares the attacks.


def test_target_class_and_generated_images_stay_in_one_table(command):
    store_run("pgd", 10)
    store_run("pgd", 10, goal="targeted", target_class="3", digests={"data": "9"})
    store_run("advgan", 10, threat="unrestricted", eps=None, digests={"data": None})
    assert command("leaderboard").out.count("100 samples") == 1


@pytest.mark.parametrize(
    ("label", "other_label", "other_overrides", "expected_description"),
    [
        ("pgd", "square", {}, "the black-box attack square"),
        ("triage", "transfer", {}, "the black-box attack transfer"),
        ("fgsm", "noise", {}, "the black-box attack noise"),
        ("pgd:steps=3", "fgsm", {}, "the one-step attack fgsm"),
        (
            "pgd",
            "pgd",
            {"eps": 0.05, "settings": "steps=40,step_size=0.005"},
            "the same attack at the smaller eps 0.05",
        ),
    ],
)
def test_failed_sanity_check_marks_only_the_lower_rate(label, other_label, other_overrides, expected_description):
    store_run(label, 20)
    store_run(other_label, 30, **other_overrides)
    expected = f"{expected_description} succeeds more often (30.00% against 20.00%), so this rate is too low"
    assert load_column("warning") == [expected, None]
    assert load_column("warning", "success_rate=20") == [expected]


@pytest.mark.parametrize(
    ("label", "overrides", "other_label", "other_overrides"),
    [
        ("pgd", {}, "square", {"start": 20}),  # 20 against 30 discordant images is within noise.
        ("fgsm", {}, "square", {}),
        ("pgd:steps=3", {}, "square", {}),
        ("advgan", {}, "square", {}),
        ("attack.npy", {}, "square", {}),
        ("pgd", {}, "attack.npy", {}),
        ("pgd", {"max_passes": 4}, "fgsm", {}),
        ("pgd", {}, "triage", {}),
        ("pgd", {}, "square", {"eps": 0.2}),
        ("pgd", {}, "transfer", {"warning": "it is run on a copy of the target, so this is a white-box rate"}),
        ("fgsm", {"goal": "targeted"}, "fgsm", {"goal": "targeted", "eps": 0.05}),
    ],
)
def test_expected_or_insignificant_difference_is_not_marked(label, overrides, other_label, other_overrides):
    store_run(label, 20, **overrides)
    store_run(other_label, 30, **other_overrides)
    assert load_column("warning")[0] is None


def test_full_success_is_never_marked_too_low():
    store_run("pgd", 100, warning="the gradient is zero, so this rate may be far too low; use square")
    store_run("pgd", 20, seed=1)
    store_run("square", 100)
    assert [warning is not None for warning in load_column("warning")] == [False, True, False]


@pytest.mark.parametrize("options", ["", "--matrix"])
@pytest.mark.parametrize("output_format", ["table", "csv", "json", "markdown", "latex", "html"])
def test_every_format_shows_the_warning_of_any_seed(command, output_format, options):
    store_run("pgd", 20)
    store_run("pgd", 20, seed=1, warning="only the second seed warns")
    assert "only the second seed warns" in command(f"leaderboard --format {output_format} {options}").out


def test_chart_legend_marks_warning():
    store_run("pgd", 20)
    store_run("square", 60)
    (axes,) = charts.build_combined_figure(load_rows(Path("results"), [])).axes
    assert [text.get_text() for text in axes.get_legend().get_texts()] == ["square", "pgd !"]


class ReversedGradient(nn.Module):
    def forward(self, images):
        images = images.clone()
        if images.requires_grad:
            images.register_hook(lambda gradient: -gradient)  # No gradient repair undoes a hook.
        return images


def test_run_marks_white_box_attack_that_loses_to_transfer(command):
    model = nn.Sequential(ReversedGradient(), mnist_standard())
    rows = bench.run(["bim:steps=10", "transfer:inner=[bim:steps=10]"], "mnist", model, samples=20)
    assert "the black-box attack transfer" in rows.warning[0]
    assert rows.warning[0] in [row["warning"] for row in json.loads(command("leaderboard --format json").out)]
