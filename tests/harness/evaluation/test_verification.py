"""`bench verify`, and the class-pair counts in a record."""

import json
from pathlib import Path

import numpy as np
import pytest

import bench

MODEL = "from bench.targets.classifiers.bundled import mnist_robust\ndef load(): return mnist_robust()\n"


def read_record(row):
    return json.loads(Path("results/runs", row.run_id, "record.json").read_text())


@pytest.mark.parametrize(
    ("attack", "options"),
    [("fgsm", {}), ("fgsm", {"target_class": 3}), ("cw:steps=10,searches=2", {}), ("adaptive-gan:steps=0", {})],
)
def test_verify_confirms_unmodified_run(run, caplog, attack, options):
    row = run(attack, **options)
    assert bench.verify(row.run_id[:6]).iloc[0].equals(row)
    assert "confirms 40 of the 40" in caplog.text


@pytest.mark.parametrize("modify", [lambda images: 1 - images, lambda images: images[::-1]])
def test_verify_rejects_modified_images(run, command, stored, modify):
    row = run("pgd:steps=10")
    arrays = stored(row)
    np.savez(f"results/runs/{row.run_id}/examples.npz", **arrays | {"images": modify(arrays["images"]).copy()})
    outcome = command("verify", row.run_id)
    assert outcome.status == 1
    assert "do not match its images" in outcome.err


def test_verify_rejects_modified_count_and_truncated_file(run, command):
    row = run("fgsm")
    run_directory = Path("results/runs", row.run_id)
    (run_directory / "record.json").write_text(json.dumps(read_record(row) | {"successes": 1}))
    assert "do not match examples.npz" in command("verify", row.run_id).err
    (run_directory / "examples.npz").write_bytes((run_directory / "examples.npz").read_bytes()[:999])
    assert "is corrupt" in command("verify", row.run_id).err


def test_verify_checks_custom_model_passed_as_target(run, command):
    Path("model.py").write_text(MODEL)
    row = run("fgsm", target="model.py:load")
    assert "are not verified" in command("verify", row.run_id).err
    assert "confirms 40" in command("verify", row.run_id, "--target", "model.py:load").err
    outcome = command("verify", row.run_id, "--target", "standard")
    assert outcome.status == 2
    assert "not the model that this run attacked" in outcome.err


def test_second_judge_adds_row_and_keeps_first(run, command, hub_models):
    row = run("adaptive-gan", "cifar10", "robust", judge="panel")
    assert "judge dinov2" in command("verify", row.run_id, "--judge", "dinov2").out
    rows = {entry["judge"]: entry for entry in command("leaderboard --format csv").rows}
    assert float(rows["panel"]["valid_success_rate"]) == row.valid_success_rate
    assert float(rows["dinov2"]["success_rate"]) == row.success_rate


@pytest.mark.parametrize("targeted", [True, False])
def test_record_counts_each_class_pair(run, stored, targeted):
    row = run("pgd:steps=5", samples=300, eps=0.2, targeted=targeted)
    record, arrays = read_record(row), stored(row)
    samples, successes = np.array(record["pair_samples"]), np.array(record["pair_successes"])
    judged = np.array(record["verdicts"]["panel"]["pair_successes"])
    assert np.array_equal(samples > 0, ~np.eye(10, dtype=bool))
    assert (judged <= successes).all()
    assert (successes <= samples).all()
    assert (successes.sum(), judged.sum()) == (round(3 * row.success_rate), round(3 * row.judged_success_rate))
    assert successes[4, 9] == (arrays["success"] & (arrays["labels"] == 4) & (arrays["predictions"] == 9)).sum() > 0


@pytest.mark.parametrize("attack", ["fgsm", "adaptive-gan:steps=0"])
def test_target_class_applies_to_all_other_classes(run, stored, command, attack):
    row = run(attack, samples=90, target_class="2")
    arrays = stored(row)
    assert set(arrays["targets"]) == {2}
    assert set(arrays["labels"]) == set(range(10)) - {2}
    assert run(attack, samples=90, targeted=True).run_id != row.run_id
    assert "targeted at 2: other threat model" in command("leaderboard").out
