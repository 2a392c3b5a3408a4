"""Runs and fits from released versions load without loss. The fixtures are never regenerated."""

import json
import lzma
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

import pytest

import bench
from bench.storage import run_directory

FIXTURES = Path(__file__).parents[2] / "fixtures" / "format-1"


@dataclass(frozen=True)
class Brighten(bench.Attack):
    version = "1"

    def fit(self, model, context):
        raise AssertionError("the stored fit was not found")

    def run(self, model, batch):
        return (batch.images + batch.state["amount"]).clamp(0, 1)


def test_format_1_run_is_listed_and_plotted(command):
    shutil.copytree(FIXTURES / "runs", "results/runs")
    (row,) = command("leaderboard --format csv").rows
    assert (row["attack"], row["samples"], row["eps"], row["judge"]) == ("Brighten", "3", "0.3", "panel")
    assert (row["success_rate"], row["fit_passes"]) == ("0.0", "2")
    assert command("show", row["run_id"]).status == 0
    assert command("show", row["run_id"], "--pairs").status == 0


def contains_recursively(actual, expected):
    if isinstance(expected, dict):
        return all(contains_recursively(actual[key], value) for key, value in expected.items())
    return actual == expected


def copy_run(version):
    """Copy the run in format `version` into `results`, decompress any `.xz` file, and return the run's directory."""
    (directory,) = Path(shutil.copytree(FIXTURES.with_name(f"format-{version}") / "runs", "results/runs")).iterdir()
    for path in directory.glob("*.xz"):
        path.with_suffix("").write_bytes(lzma.decompress(path.read_bytes()))
    return directory


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_earlier_format_loads_without_loss(command, version):
    directory = copy_run(version)
    before = json.loads((directory / "record.json").read_text())
    assert before.pop("format") == version
    assert contains_recursively(asdict(run_directory.RunDirectory(directory).read_record()), before)
    assert command("show", directory.name, "--pairs").status == 0


def test_verify_preserves_fields_of_format_1_run(command):
    (directory,) = Path(shutil.copytree(FIXTURES / "runs", "results/runs")).iterdir()
    before = json.loads((directory / "record.json").read_text())
    assert "confirms 3 of the 3" in command("verify", directory.name).err
    after = json.loads((directory / "record.json").read_text())
    assert {name for name, value in before.items() if after[name] != value} == {"format", "verdicts"}
    assert after["verdicts"]["panel"]["accepted"] == 3


def test_verify_adds_the_distinct_valid_rate_to_a_format_4_run(command):
    directory = copy_run(4)  # 1,000 images: one for each of 9 source classes, repeated.
    (before,) = command("leaderboard --format csv").rows
    assert (before["valid_success_rate"], before["near_duplicates"]) == ("55.5", "100.0")
    assert before["distinct_valid_rate"] == ""
    assert command("verify", directory.name).status == 0
    (after,) = command("leaderboard --format csv").rows
    assert (after["valid_success_rate"], after["distinct_valid_rate"]) == ("55.5", "0.5")


def test_format_1_fit_is_reused(run, stored, data):
    shutil.copytree(FIXTURES / "fits", data / "fits")
    row = run(Brighten(), samples=3)
    assert row.fit_passes == 2
    assert stored(row)["images"].min() == 0.125


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"samples": "many"}, "samples must be a valid integer, got 'many'"),
        ({"samples": 0}, "samples must be greater than 0, got 0"),
        ({"label": None}, "label must be a valid string, got None"),
        ({"successes": 1001}, "successes must be >= 0 and <= 1000, got 1001"),
        ({"verdicts": {"panel": {"digest": "a", "accepted": 1}}}, "verdicts.panel.successes is missing"),
        ({"color": "red"}, "color is not a known field"),
        ({"digests": {}}, "KeyError: 'source'"),
    ],
)
def test_leaderboard_names_invalid_record_field(command, changes, expected):
    path = copy_run(4) / "record.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    warning, _ = command("leaderboard").err.splitlines()
    assert f"{path} is corrupt ({expected});" in warning


@pytest.mark.parametrize(("encoding", "label"), [("utf-8-sig", "fgsm"), ("utf-8", "caf\udce9.py:Attack")])
def test_read_record_accepts_byte_order_mark_and_surrogates(encoding, label):
    run = run_directory.RunDirectory(copy_run(4))
    content = json.loads(run.record_path.read_text()) | {"label": label}
    run.record_path.write_text(json.dumps(content), encoding=encoding)
    assert run.read_record().label == label
