import csv
import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from matplotlib.image import imread

import bench

RUN_COMMAND = "run --dataset mnist --target standard --samples 20"
EXPECTED_COLUMNS = """run_id dataset target attack settings backend family access threat eps goal samples seed
    clean_error success_rate ci_low ci_high valid_success_rate judged_success_rate judge_agreement
    forward_passes backward_passes fit_passes fit_seconds attack_seconds device"""


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--attack pdg", "Did you mean 'pgd'?"),
        ("--attack PGD", "Did you mean 'pgd'?"),
        ("--dataset cifar-10", "Did you mean 'cifar10'?"),
        ("--target robsut", "Did you mean 'robust'?"),
        ("--judge pannel", "Did you mean 'panel'?"),
        ("--attack pgd:step=3", "Did you mean 'steps'?"),
        ("--attack pgd:steps=many", "steps must be an integer, got 'many'"),
        ("--attack pgd:steps=0", "steps must be >= 1, got 0"),
        ("--attack pgd:steps", "write name=value"),
        ("--attack pgd:steps=1,steps=2", "given twice"),
        ("--attack pgd:loss=hinge", "one of ce, cw"),
        ("--attack pgd:step_size=2", "2/255"),
        ("--attack pgd:step_size=nan", "must be a number"),
        ("--attack missing.py:Mine", "there is no file missing.py"),
        ("--attack mine.py", "FILE.py:NAME"),
        ("--eps 8", "Did you mean 8/255?"),
        ("--eps -0.1", "negative"),
        ("--eps nan", "must be a number"),
        ("--eps 1/0", "must be a number"),
        ("--eps 0,3", "must be a number"),
        ("--attack cw --eps 0.3", "both linf and l2"),
        ("--attack cw --norm linf", "it supports l2"),
        ("--norm l3", "unknown norm 'l3'"),
        ("--samples 0", "samples must be from 1"),
        ("--samples 10001", "the size of the test set"),
        ("--samples many", "--samples"),
        ("--device cuda:99", "there is no GPU cuda:99"),
        ("--device gpu", "Choices: auto"),
        ("--out a-file/results", "cannot write to the directory a-file"),
        ("--csv a-file/out.csv", "cannot write to the directory a-file"),
        ("--csv data", "it is a directory"),
        ("--target-class ten", "unknown target class 'ten'"),
        ("--target-class 2 --untargeted", "contradict"),
        ("--target-class 2 --samples 9500", "only 8,968 test images are not of the target class"),
        ("--attack adaptive-gan:beta=2", "beta must be >= 0 and <= 1, got 2.0"),
        ("--attack adaptive-gan:gan=acgan", "no pretrained acgan is bundled for mnist"),
        ("--attack adaptive-gan:start=scratch,anchor=1", "start=scratch"),
        ("--attack adaptive-gan:generator=gan.safetensors", "there is no file gan.safetensors"),
        ("--attack lbfgs --untargeted", "it supports targeted"),
        ("--attack square --norm l2", "it supports linf"),
        ("--attack transfer:inner=cw --norm linf", "it supports l2"),
        ("--attack transfer:source=standrad", "Did you mean 'standard'?"),
        ("--attack transfer:inner=[pgd:steps=1,loss=cw", "a bracket is not closed"),
        ("--max-passes 0", "max-passes must be >= 2, got 0"),
        ("--suite papre", "Did you mean 'paper'?"),
        ("--workers 0", "workers must be >= 1 and <= 256, got 0"),
        ("--charts charts.txt", "must end in .png"),
        ("--sample 3", "--samples"),
    ],
)
def test_invalid_option_prints_one_line_before_any_work(command, options, cause):
    Path("a-file").touch()
    defaults = {"--dataset": "mnist", "--target": "standard", "--samples": "20"}
    default_options = " ".join(f"{name} {value}" for name, value in defaults.items() if name not in options.split())
    outcome = command(f"run {default_options} --attack fgsm {options}")
    assert (outcome.status, outcome.out) == (2, "")
    assert cause in outcome.err
    assert outcome.err.count("\n") == 1
    assert not list(Path().glob("results/runs/*"))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("return 3", "must return a torch.nn.Module or a function from images to logits, got int"),
        ("return 1 / 0", "could not be built: ZeroDivisionError"),
        ("return nn.Conv2d(3, 10, 28)", "fails on images of shape (1, 28, 28)"),
        ("return nn.Sequential(nn.Flatten(), nn.Linear(784, 7))", "shape (4, 10), but returned (4, 7)"),
        ("return nn.Sequential(nn.FractionalMaxPool2d(2, 20), nn.Flatten(), nn.Linear(400, 10))", "random outputs"),
        ("return (", "could not be imported: SyntaxError"),
    ],
)
def test_invalid_model_is_rejected_with_cause(command, body, cause):
    Path("model.py").write_text(f"from torch import nn\ndef load():\n    {body}\n")
    outcome = command("run --dataset mnist --samples 20 --attack fgsm --target model.py:load")
    assert outcome.status == 2
    assert cause in outcome.err


def test_table_csv_leaderboard_and_api_agree(command):
    attacks = ["fgsm", "pgd:steps=5", "cw:steps=10,searches=2"]
    outcome = command(f"{RUN_COMMAND} --csv deep/out.csv " + " ".join(f"--attack {attack}" for attack in attacks))
    assert outcome.status == 0
    csv_rows = pd.read_csv("deep/out.csv")
    assert list(csv_rows.columns[:26]) == EXPECTED_COLUMNS.split()
    assert csv_rows.fit_passes.isna().all()
    pd.testing.assert_frame_equal(bench.run(attacks, "mnist", "standard", samples=20), csv_rows, check_dtype=False)
    for row in csv_rows.itertuples():
        (line,) = [line for line in outcome.out.splitlines() if row.run_id in line]
        assert f"{row.success_rate:.2f}" in line
        assert ("*" in line) == (row.attack == "cw")
    assert "* l2 2.0, untargeted" in outcome.out
    assert sorted(row["run_id"] for row in command("leaderboard --format csv").rows) == sorted(csv_rows.run_id)


@pytest.mark.parametrize(
    ("body", "cause"), [("1 / 0", "ZeroDivisionError: division by zero"), ("raise SystemExit(0)", "SystemExit: 0")]
)
def test_one_failing_attack_does_not_stop_the_others(command, body, cause):
    Path("failing.py").write_text(
        f"import bench\nclass Failing(bench.Attack):\n    def run(self, model, batch): {body}\n"
    )
    outcome = command(f"{RUN_COMMAND} --attack failing.py:Failing --attack fgsm")
    assert outcome.status == 1
    assert "fgsm" in outcome.out
    assert outcome.err == f"Error: failing.py:Failing failed: {cause}\n"


def test_user_text_is_not_interpreted_as_markup(command):
    Path("=SUM(1).py").write_text(
        "import bench, dataclasses\n@dataclasses.dataclass\nclass A(bench.Attack):\n    note: str = ''\n"
        "    def run(self, model, batch): return batch.images\n",
        encoding="utf-8-sig",
        newline="\r\n",
    )
    outcome = command(RUN_COMMAND, "--csv", "out.csv", "--attack", '=SUM(1).py:A:note=[bold]"é$^$:smile:')
    assert '=SUM(1).py:A:note=[bold]"é$^$:smile:' in outcome.out
    (row,) = csv.DictReader(Path("out.csv").read_text(encoding="utf-8").splitlines())
    assert (row["attack"], row["settings"]) == ("'=SUM(1).py:A", 'note=[bold]"é$^$:smile:')
    assert command("show", row["run_id"]).status == 0


def test_leaderboard_separates_comparison_keys_and_filters(command, run):
    for options in ({}, {"samples": 30}, {"target": "robust"}, {"eps": 0.1}):
        run("fgsm", **options)
    assert command("leaderboard").out.count("samples: linf") == 3
    assert command("leaderboard").out.count("attack  eps  access") == 1
    assert [row["target"] for row in command("leaderboard --target robust --format csv").rows] == ["robust"]
    assert "Did you mean 'robust'?" in command("leaderboard --target robus").err
    assert command("leaderboard --format csv --output leaderboard.csv").out == ""
    assert len(pd.read_csv("leaderboard.csv")) == 4
    assert "no finished runs in nowhere" in command("leaderboard --out nowhere").err


def test_leaderboard_logs_and_skips_corrupt_or_newer_record(command, run):
    valid_path, corrupt_path, newer_path = (
        Path("results/runs", run("fgsm", seed=seed).run_id, "record.json") for seed in range(3)
    )
    corrupt_path.write_text(corrupt_path.read_text()[:99])
    newer_path.write_text(json.dumps({"format": 99}))
    outcome = command("leaderboard --format csv")
    assert [row["run_id"] for row in outcome.rows] == [valid_path.parent.name]
    assert f"{corrupt_path} is corrupt" in outcome.err
    assert f"{newer_path} has format 99, from a newer version" in outcome.err


@pytest.mark.parametrize("attack", ["fgsm", "adaptive-gan"])
def test_show_plots_run_by_id_prefix(command, run, attack):
    row = run(attack, target="robust", samples=7, targeted=True)
    assert command("show", row.run_id[:5], "--output", "figure.png").out == "figure.png\n"
    assert imread("figure.png").std() > 0.05
    assert imread(command("show", row.run_id, "--pairs").out.strip()).std() > 0.05
    assert "--judge other` computes one" in command("show", row.run_id, "--judge", "other").err
    assert "there is no run 'zzz'" in command("show zzz").err
    assert "must end in .png" in command("show", row.run_id, "--output", "figure.txt").err


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--help", "leaderboard"),
        ("--version", "bench 0."),
        ("list", "A conditional GAN"),
        ("list targets", "mnist/robust"),
    ],
)
def test_informational_commands_do_not_import_numerical_libraries(arguments, expected):
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "bench", *arguments.split()],
        capture_output=True,
        text=True,
        check=True,
    )
    assert expected in process.stdout
    assert not {line.split("|")[-1].strip() for line in process.stderr.splitlines()} & {"torch", "pandas", "numpy"}
