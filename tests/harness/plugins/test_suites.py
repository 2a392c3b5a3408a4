"""The built-in suites, and custom suites in different encodings and TOML styles."""

import importlib.util
from pathlib import Path

import pytest

from bench.core.config import EvaluationConfig
from bench.evaluation import planning
from bench.plugins import suites
from bench.plugins.suites import SuiteEntry

SUITE_TEXT = '# Custom\nsamples = 12\nattack = ["fgsm", "pgd:steps=2"]\n'
RUN_COMMAND = "run --dataset mnist --target standard --suite"


@pytest.mark.parametrize("dataset", ["mnist", "cifar10"])
@pytest.mark.parametrize("name", list(suites.list_built_in_suites()))
def test_built_in_suite_plans_one_job_per_entry(full_data, name, dataset):
    if name == "min-norm" and not importlib.util.find_spec("adv_lib"):
        pytest.skip("needs the adv-lib extra")
    entries = suites.load_suite(name).get_entries(dataset)
    assert len(planning.plan_jobs(EvaluationConfig(dataset=dataset, samples=1), suites.load_suite(name))) == len(
        entries
    )


def test_full_suite_includes_every_built_in_attack(command):
    listed_names = {line.split()[0] for line in command("list attacks").out.splitlines() if "/" not in line.split()[0]}
    assert {entry.attack.partition(":")[0] for entry in suites.load_suite("full").get_entries("mnist")} == listed_names


@pytest.mark.parametrize(
    "content",
    [
        SUITE_TEXT.encode(),
        SUITE_TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        b"samples=12\nattacks = [\n\t'fgsm', # first\n\t'pgd:steps=2',\n]",
        b'samples = 12\n[[row]]\nattack = "fgsm"\n\n[[row]]\nattack = "pgd:steps=2"\n',
        b'samples = 12\nrows = [{attack = "fgsm"}, {attack = "pgd:steps=2"}]',
    ],
)
def test_load_suite_accepts_equivalent_encodings_and_styles(content):
    Path("custom suite.toml").write_bytes(content)
    suite = suites.load_suite("custom suite.toml")
    assert (suite.samples, suite.get_entries("mnist")) == (12, [SuiteEntry("fgsm"), SuiteEntry("pgd:steps=2")])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (SUITE_TEXT.encode("utf-16"), "save it as UTF-8"),
        ("attack = “fgsm”".encode(), "line 1"),
        (b'attack = "fgsm"\neps = 8/255', "line 2"),
        (b'atack = "fgsm"', "Did you mean 'attack'?"),
        (b'attack = "fgsm"\ntargeted = "yes"', "targeted must be true or false"),
        (b'[row]\nattack = "fgsm"', "[[row]]"),
        (b'[[row]]\nattack = "fgsm"\nsamples = 5', "belongs above the first [[row]]"),
        (b'attack = "fgsm"\ndataset = "cifar10"', "no attack for mnist"),
        (b'attack = ["fgsm", "cw"]\nnorm = "linf"', "it supports l2"),
        (b'attack = ["fgsm", 3]', "attack must be a quoted spec, or a list of them, got ['fgsm', 3]"),
        (b'attack = "fgsm"\nmax-passes = true', "max_passes must be an integer, got True"),
        (b'attack = "fgsm"\neps = true', "eps must be a number"),
        (b'attack = "fgsm"\npublished = 101', "published must be a percentage from 0 to 100, got 101"),
        (b'attack = "fgsm"\npublished = nan', "published must be a percentage from 0 to 100, got nan"),
        (b'attack = "fgsm"\nattacks = "pgd"', "attack is given twice"),
        (b"row = [1]", "row must be a list of tables"),
        (b"", "it needs attack"),
        pytest.param(b" " * 1_000_001, "too large", id="large"),
    ],
)
def test_invalid_suite_is_rejected_with_one_line(command, content, cause):
    Path("custom.toml").write_bytes(content)
    outcome = command(RUN_COMMAND, "custom.toml")
    assert (outcome.status, outcome.err.count("\n")) == (2, 1)
    assert cause in outcome.err


def test_failure_is_recorded_until_attack_succeeds(command):
    Path("project").mkdir()
    plugin_source = "import bench\nclass Custom(bench.Attack):\n    def run(self, model, batch): return {}\n"
    Path("project/custom.py").write_text(plugin_source.format("1 / 0"))
    Path("project/suite.toml").write_text('samples = 5\nattack = ["custom.py:Custom", "fgsm"]')
    outcome = command(RUN_COMMAND, "project/suite.toml", "--format", "csv")
    assert (outcome.status, [row["attack"] for row in outcome.rows]) == (1, ["fgsm"])
    assert "custom.py:Custom failed: ZeroDivisionError" in command("leaderboard").err
    Path("project/custom.py").write_text(plugin_source.format("batch.images"))
    assert command(RUN_COMMAND, "project/suite.toml").status == 0
    assert not command("leaderboard").err


def test_titled_suite_prints_published_table(command):
    Path("custom.toml").write_text(
        'note = "As reported."\n[[row]]\nattack = "fgsm"\ntitle = "One step"\npublished = 3.64\n'
        '[[row]]\nattack = "adaptive-gan"\ntitle = "Generator"\npublished = 64.2\n'
    )
    out = command("run --dataset mnist --samples 20 --suite custom.toml").out
    step_line, generator_line = (
        next(line for line in out.splitlines() if line.startswith(prefix)) for prefix in ("One step", "*Generator")
    )
    assert ("3.64" in step_line, "64.20" in generator_line, "As reported." in out) == (True, True, True)


def test_rows_inherit_and_override_top_level_options():
    Path("custom.toml").write_text(
        'eps = [1, "8/255"]\nmax-passes = 9\n[[row]]\nattack = "fgsm"\n[[row]]\nattack = "pgd"\nmax_passes = 5\n'
    )
    assert suites.load_suite("custom.toml").get_entries("mnist") == [
        SuiteEntry("fgsm", eps=[1, "8/255"], max_passes=9),
        SuiteEntry("pgd", eps=[1, "8/255"], max_passes=5),
    ]
